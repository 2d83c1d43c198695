"""Random changes of colour."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from vega.datasets.augmentations import Span, between
from vega.datasets.devices import constant
from vega.datasets.transforms import BatchTransform, brightness, like
from vega.errors import SettingError

_TO_YIQ = ((0.299, 0.587, 0.114), (0.596, -0.274, -0.322), (0.211, -0.523, 0.312))
_FROM_YIQ = tuple(map(tuple, torch.tensor(_TO_YIQ).inverse().tolist()))


@dataclass(frozen=True, kw_only=True)
class ColorJitter(BatchTransform):
    """Scale brightness, contrast and saturation by 1 ± so much, in that order, and shift the hue by up to `hue`."""

    brightness: Span = 0
    contrast: Span = 0
    saturation: Span = 0
    hue: Span = 0

    draws = 4

    def __post_init__(self) -> None:
        if max(map(abs, self.hue if isinstance(self.hue, tuple) else [self.hue])) > 0.5:
            raise SettingError("hue", "is a part of a full turn, at most 0.5")

    def __call__(self, images: Tensor, uniform: Tensor) -> Tensor:
        top = 255 if images.dtype == torch.uint8 else 1
        changed = (images * _factor(uniform[:, 0], self.brightness)).clamp_(0, top)
        if self.contrast:
            mean = brightness(changed).mean((2, 3), keepdim=True)
            changed = torch.lerp(mean, changed, _factor(uniform[:, 1], self.contrast)).clamp_(0, top)
        if (self.saturation or self.hue) and images.shape[1] == 3:
            # Both act on the plane of colours that is at right angles to brightness, so one matrix does the two.
            angle, scale = (
                between(uniform[:, 3], self.hue) * 2 * math.pi,
                _factor(uniform[:, 2], self.saturation).view(-1),
            )
            cos, sin, zero = angle.cos() * scale, angle.sin() * scale, torch.zeros_like(angle)
            turn = torch.stack([zero + 1, zero, zero, zero, cos, sin, zero, -sin, cos], 1).view(-1, 3, 3)
            there_and_back = constant(_FROM_YIQ, uniform) @ turn @ constant(_TO_YIQ, uniform)
            changed = (there_and_back @ changed.flatten(2)).view(images.shape).clamp_(0, top)
        return like(changed, images)


def _factor(uniform: Tensor, span: float | tuple[float, float]) -> Tensor:
    return between(uniform, span if isinstance(span, tuple) else (max(0, 1 - span), 1 + span)).view(-1, 1, 1, 1)
