"""Which way of preparing images and tables a task uses.

A model only works on data that is prepared as its training data was. So a task keeps the way with which it began, in
`general.data_preparation`, and a model of images stores it as the `version` of its preprocessing.

Version 1 keeps the middle square of a long image, takes 65535 for the white of every 16-bit image, lays every
transparent image on white, scores twins, and takes nothing from the configuration of pretrained weights. In a table,
it takes a column with a slip such as `05` for categories, keeps spellings such as `yes` and `yes.` apart, and reads a
row of dashes as missing values.
"""

from vega.registry.scope import running_scope

FIRST, LATEST = 1, 2


def data_preparation() -> int:
    """Return the version of the running task. Outside a task it is the latest."""
    scope = running_scope()
    return int(getattr(scope and scope.general, "data_preparation", LATEST))
