"""Progressive resizing: a training sees its images smaller at first, where a step costs less, and whole at its end."""

import math

from torch import Tensor
from torch.nn import functional

_STAGES = ((0.5, 0.7), (0.75, 0.85))  # until this part of the schedule, this part of each side
_STRIDE = 16  # of the usual networks, whose last layers gain nothing from a side between its multiples
LEAST_SCALE = _STAGES[0][1]


def can_resize(inputs: object, target: object) -> bool:
    """Tell whether a batch is of images whose targets do not lie on them, as masks and boxes do."""
    is_images = isinstance(inputs, Tensor) and inputs.dim() == 4 and inputs.is_floating_point()
    return is_images and isinstance(target, Tensor) and target.dim() <= 2


def scale_at(progress: float) -> float:
    """Return the part of each side that images keep, once this part of the learning-rate schedule has passed."""
    return next((scale for until, scale in _STAGES if progress < until), 1.0)


def usual_scale() -> float:
    """Return the scale at which an image has its mean number of pixels over the whole training."""
    return math.sqrt(sum(scale_at(percent / 100) ** 2 for percent in range(100)) / 100)


def resized(images: Tensor, scale: float) -> Tensor:
    """Return a batch of images at a scale."""
    if scale == 1:
        return images
    return functional.interpolate(images, [_scaled(side, scale) for side in images.shape[2:]], mode="bilinear")


def _scaled(side: int, scale: float) -> int:
    step = _STRIDE if side >= 6 * _STRIDE else 1
    return max(1, round(side * scale / step) * step)
