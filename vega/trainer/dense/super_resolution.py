"""PSNR and SSIM as papers on super-resolution give them: on the luma of 8-bit images, inside a border."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from vega.config.binding import Index
from vega.datasets.tensors import constant
from vega.trainer.batches import main_output
from vega.trainer.metrics import MetricBase

_LUMA, _BLACK = [65.481 / 255, 128.553 / 255, 24.966 / 255], 16  # of ITU-R BT.601, which runs from 16 to 235
_LEAST_ERROR = 255**2 / 1e10  # so that a perfect image scores 100 dB, and a mean stays finite
_WINDOW, _SIGMA, _STABILIZERS = 11, 1.5, ((0.01 * 255) ** 2, (0.03 * 255) ** 2)


class _OnLuma(MetricBase, ABC):
    """The mean of a figure for each image. The border is `scale` pixels wide, by default as the data's scale."""

    objective = "MAX"

    def __init__(self, scale: Index = 0) -> None:
        self._border = scale
        self.reset()

    def reset(self) -> None:
        self._total: Tensor | float = 0.0
        self._items = 0

    def __call__(self, output: object, target: Tensor) -> None:
        figures = self.of_each(main_output(output), target)
        self._total, self._items = self._total + figures.double().sum(), self._items + len(figures)

    def of_each(self, images: Tensor, target: Tensor) -> Tensor:
        """Return the figure of each image of a batch, whose values run from 0 to 1."""
        if images.shape != target.shape or images.dim() != 4:
            raise ValueError(f"the network gives {list(images.shape[1:])} for an image of {list(target.shape[1:])}")
        return self._compare(self._luma(images), self._luma(target))

    def summary(self) -> float:
        return float(self._total) / self._items

    def _luma(self, images: Tensor) -> Tensor:
        (rows, columns), border = images.shape[2:], self._border
        pixels = (images[..., border : rows - border, border : columns - border] * 255).round().clamp(0, 255)
        return (
            torch.einsum("nchw,c->nhw", pixels, constant(_LUMA, pixels)) + _BLACK
            if len(pixels[0]) == 3
            else pixels[:, 0]
        )

    @abstractmethod
    def _compare(self, found: Tensor, true: Tensor) -> Tensor: ...


class Psnr(_OnLuma):
    """The peak signal-to-noise ratio in dB, of the luma and without a border as wide as the scale."""

    __metric_name__ = "psnr"

    def _compare(self, found: Tensor, true: Tensor) -> Tensor:
        return 10 * (255**2 / (found - true).square().mean((1, 2)).clamp_min(_LEAST_ERROR)).log10()


class Ssim(_OnLuma):
    """The structural similarity (Wang and others, 2004), of the luma and without a border as wide as the scale."""

    __metric_name__ = "ssim"

    def _compare(self, found: Tensor, true: Tensor) -> Tensor:
        side = min(_WINDOW, *found.shape[1:])
        bell = (-((torch.arange(side, device=found.device) - (side - 1) / 2) ** 2) / (2 * _SIGMA**2)).softmax(0)
        first, second = found.float() - 128, true.float() - 128  # centered, so that the variances keep their digits
        maps = torch.stack([first, second, first * first, second * second, first * second], 1)
        for shape in ((side, 1), (1, side)):
            maps = nn.functional.conv2d(maps, bell.view(shape).expand(5, 1, *shape), groups=5)
        mean, others, square, others_square, product = maps.unbind(1)
        variances, covariance = square - mean**2 + others_square - others**2, product - mean * others
        mean, others = mean + 128, others + 128
        luminance = (2 * mean * others + _STABILIZERS[0]) / (mean**2 + others**2 + _STABILIZERS[0])
        similarity: Tensor = luminance * (2 * covariance + _STABILIZERS[1]) / (variances + _STABILIZERS[1])
        return similarity.mean((1, 2))
