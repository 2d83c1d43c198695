"""Finding which changes to an image keep its target, and so may augment the training, by linear probes."""

from collections.abc import Callable

import torch
from torch import Tensor

from vega.nas.subnetworks.probe import Probe, Task
from vega.nas.subnetworks.recipe import Augmentation

View = Callable[[Tensor], Tensor]  # of a batch with values from 0 to 1

# The part of a probe's lead over guessing that each change may cost. The crop also changes the scale, which costs some.
_UPSIDE_DOWN_TOLERANCE, _DIMMING_TOLERANCE, _CROP_TOLERANCE = 0.02, 0.05, 0.15
_HANDEDNESS_TOLERANCE = 0.03  # of the loss of guessing
_CLASS_TOLERANCE, _FEWEST_TO_JUDGE = 0.4, 6  # the same for any one class with so many images


def harmless_changes(
    features_of: Callable[[View | None], Tensor], probe_of: Callable[[Tensor], Probe], task: Task
) -> Augmentation:
    """Try mirroring, cropping and dimming on one network's features, and return those that seem to keep the targets."""
    plain = features_of(None)
    probe = probe_of(plain)
    lead = task.guessing_loss - probe.loss

    def costs_at_most(features: Tensor, tolerance: float) -> bool:
        return task.loss(probe.outputs_for(features)) - probe.loss <= tolerance * lead

    def is_symmetric(mirrored: Tensor) -> bool:
        return not _reveals_targets(probe_of(plain - mirrored), task)

    horizontal = vertical = is_symmetric(features_of(lambda images: images.flip(3)))
    if horizontal:
        upside_down = features_of(lambda images: images.flip(2))
        vertical = costs_at_most(upside_down, _UPSIDE_DOWN_TOLERANCE) and is_symmetric(upside_down)
    return Augmentation(
        horizontal_mirror=horizontal,
        vertical_mirror=vertical,
        crop=costs_at_most(features_of(_corners), _CROP_TOLERANCE),
        brightness=costs_at_most(features_of(lambda images: images * 0.8), _DIMMING_TOLERANCE),
    )


def _reveals_targets(probe: Probe, task: Task) -> bool:
    """Tell whether a probe on the differences between images and their mirror images does better than guessing.

    A pretrained network has learnt to ignore mirroring, so a probe hardly suffers on mirrored letters. But if mirroring
    keeps the target, an image is as likely as its mirror image, and the difference between the two can predict nothing.
    """
    if probe.loss < (1 - _HANDEDNESS_TOLERANCE) * task.guessing_loss:
        return True
    if task.kind != "class":
        return False
    # One class among many, such as a left arrow among traffic signs, hardly moves the mean.
    ours, guessed = (task.losses(outputs) @ task.values for outputs in (probe.outputs, task.guesses))
    return bool(((task.values.sum(0) >= _FEWEST_TO_JUDGE) & (ours < (1 - _CLASS_TOLERANCE) * guessed)).any())


def _corners(images: Tensor) -> Tensor:
    """Cut a sixth off two sides of each image, going round the four corners."""
    rows, columns = images.shape[2:]
    down, across = rows // 6, columns // 6
    corners = [(down * (number % 2), across * (number // 2 % 2)) for number in range(len(images))]
    cut = (
        image[:, top : top + rows - down, left : left + columns - across]
        for image, (top, left) in zip(images, corners, strict=True)
    )
    return torch.stack(list(cut))
