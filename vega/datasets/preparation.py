"""Which way of preparing images a task uses.

A model only works on images that are prepared as its training images were. So a task keeps the way with which it
began, in `general.image_preparation`, and a model stores it as the `version` of its preprocessing.

Version 1 keeps the middle square of a long image, takes 65535 for the white of every 16-bit image, lays every
transparent image on white, scores twins, and takes nothing from the configuration of pretrained weights.
"""

from vega.registry.scope import running_scope

FIRST, LATEST = 1, 2


def image_preparation() -> int:
    """Return the version of the running task. Outside a task it is the latest."""
    scope = running_scope()
    return int(getattr(scope and scope.general, "image_preparation", LATEST))
