"""RegNets (Radosavovic, Kosaraju, Girshick, He and Dollár, 2020), from the few numbers that generate them."""

import itertools
import math
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from vega.config.binding import Count, Fraction, NonNegative
from vega.networks import layers as nn
from vega.networks.families import IMAGENET, add_preset, classifier, conv_unit
from vega.networks.layers import Chain, DataShape, Family, Layer, Shape, chain
from vega.networks.measure import require_image

# depth, w0, wa, wm and group width, as published with pycls
_PUBLISHED = {
    "regnet_x_200mf": (13, 24, 36.44, 2.49, 8),
    "regnet_x_400mf": (22, 24, 24.48, 2.54, 16),
    "regnet_x_600mf": (16, 48, 36.97, 2.24, 24),
    "regnet_x_800mf": (16, 56, 35.73, 2.28, 16),
    "regnet_x_1_6gf": (18, 80, 34.01, 2.25, 24),
    "regnet_x_3_2gf": (25, 88, 26.31, 2.25, 48),
    "regnet_x_4_0gf": (23, 96, 38.65, 2.43, 40),
    "regnet_x_6_4gf": (17, 184, 60.83, 2.07, 56),
    "regnet_x_8_0gf": (23, 80, 49.56, 2.88, 120),
    "regnet_x_12gf": (19, 168, 73.36, 2.37, 112),
    "regnet_x_16gf": (22, 216, 55.59, 2.1, 128),
    "regnet_x_32gf": (23, 320, 69.86, 2.0, 168),
    "regnet_y_200mf": (13, 24, 36.44, 2.49, 8),
    "regnet_y_400mf": (16, 48, 27.89, 2.09, 8),
    "regnet_y_600mf": (15, 48, 32.54, 2.32, 16),
    "regnet_y_800mf": (14, 56, 38.84, 2.4, 16),
    "regnet_y_1_6gf": (27, 48, 20.71, 2.65, 24),
    "regnet_y_3_2gf": (21, 80, 42.63, 2.66, 24),
    "regnet_y_4_0gf": (22, 96, 31.41, 2.24, 64),
    "regnet_y_6_4gf": (25, 112, 33.22, 2.27, 72),
    "regnet_y_8_0gf": (17, 192, 76.82, 2.19, 56),
    "regnet_y_12gf": (19, 168, 73.36, 2.37, 112),
    "regnet_y_16gf": (18, 200, 106.23, 2.48, 112),
    "regnet_y_32gf": (20, 232, 115.89, 2.53, 232),
}
_Y_SE_RATIO = 0.25
_WIDTH_STEP = 8


@dataclass(frozen=True, kw_only=True)
class RegNet(Family):
    """A RegNet, whose block j is about `w0` + `wa` * j wide, rounded to `w0` times a power of `wm`."""

    depth: Annotated[int, Field(ge=1, le=1000)] = 13
    w0: Annotated[int, Field(ge=8)] = 24
    wa: NonNegative = 36.44
    wm: Annotated[float, Field(gt=1)] = 2.49
    group_width: Count = 8
    se_ratio: Fraction = 0.0
    stem_width: Count = 32
    num_classes: Count | None = None

    usual_data = IMAGENET

    def stages(self) -> list[tuple[int, int, int]]:
        """Return each stage's width, group width and depth. The published sizes need ties rounded to even."""
        powers = (round(math.log(1 + self.wa * block / self.w0) / math.log(self.wm)) for block in range(self.depth))
        widths = (_WIDTH_STEP * round(self.w0 * self.wm**power / _WIDTH_STEP) for power in powers)
        found = []
        for width, blocks in itertools.groupby(widths):
            group = min(self.group_width, width)
            found.append((group * round(width / group), group, len(list(blocks))))
        return found

    def layers(self, shape: Shape, data: DataShape) -> Chain:
        require_image(shape, "RegNet")
        stages: dict[str, Layer] = {}
        incoming = self.stem_width
        for number, (width, group, depth) in enumerate(self.stages(), start=1):
            rest = [self._block(width, width, group, 1)] * (depth - 1)
            stages[f"stage{number}"] = chain(self._block(incoming, width, group, 2), *rest)
            incoming = width
        stem = conv_unit(nn.Conv(self.stem_width, 3, 2))
        return chain(stem=stem, **stages, pool=nn.GlobalPool(), fc=classifier(self.num_classes, data))

    def _block(self, incoming: int, width: int, group: int, stride: int) -> nn.Residual:
        squeeze = chain(
            pool=nn.AveragePool(1),
            fc1=nn.Conv(max(1, round(self.se_ratio * incoming)), 1, bias=True),
            act=nn.Activation(),
            fc2=nn.Conv(width, 1, bias=True),
            gate=nn.Activation("sigmoid"),
        )
        body = chain(
            conv1=conv_unit(nn.Conv(width, 1)),
            conv2=conv_unit(nn.Conv(width, 3, stride, groups=width // group)),
            se=nn.Gate(squeeze) if self.se_ratio else None,
            conv3=conv_unit(nn.Conv(width, 1), None),
        )
        return nn.Residual(body, conv_unit(nn.Conv(width, 1, stride), None) if stride > 1 else None, nn.Activation())


for _name, _numbers in _PUBLISHED.items():
    _kind, _flops = _name.removeprefix("regnet_").upper().split("_", 1)
    _settings = dict(zip(("depth", "w0", "wa", "wm", "group_width"), _numbers, strict=True))
    _summary = f"The published RegNet{_kind} of {_flops.replace('_', '.')}."
    add_preset(RegNet, _name, _summary, **_settings, se_ratio=_Y_SE_RATIO if _kind == "Y" else 0.0)
