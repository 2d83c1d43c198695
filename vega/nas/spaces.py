"""The built-in spaces of networks."""

from dataclasses import dataclass
from typing import Annotated, TypeVar, get_args

from pydantic import Field

from vega.config.findings import raising, refusal
from vega.config.node import Node
from vega.config.signature import signature_of
from vega.config.values import Count
from vega.errors import SettingError
from vega.networks.blueprint import FROM_DATA, Custom, plan_network
from vega.networks.cells.nas_bench import CUTS, EDGES
from vega.networks.cells.operations import NONE, Operation
from vega.networks.inverted import Block
from vega.networks.layers import DataShape
from vega.networks.mark_finder import all_marks
from vega.networks.marks import CHOICES_KEY
from vega.networks.resnet import Depth
from vega.search.network_space import NeedsData, NetworkSpace, Spelling, categories, levels

Option = TypeVar("Option")
Options = Annotated[tuple[Option, ...], Field(min_length=1)]
Changes = Annotated[int, Field(ge=0, le=6)]
_BLOCKS = get_args(Block)
CELL_KINDS = ("normal", "reduce")


@dataclass(frozen=True, kw_only=True)
class ResNetSpace(NetworkSpace):
    """A ResNet's depth and width, and at which blocks it widens and shrinks the image, so many times each."""

    depths: Options[Depth] = (18, 34, 50)
    base_channels: Options[Count] = (16, 32, 48, 64)
    widenings: Changes = 3
    shrinkings: Changes = 3

    networks = ("ResNet",)

    def spell(self, network: Node, data: DataShape | None) -> Spelling:
        counts = {"widen_at": self.widenings, "shrink_at": self.shrinkings}
        places = [{"key": f"{key}.{n}", "type": "FLOAT", "range": [0, 1]} for key in counts for n in range(counts[key])]
        sizes = [levels("depth", self.depths), levels("base_channel", self.base_channels)]
        return Spelling(sizes + places, {key: [0.5] * count for key, count in counts.items()})


@dataclass(frozen=True, kw_only=True)
class RegNetSpace(NetworkSpace):
    """RegNet's design space. `depth`, `w0`, `wa` and `wm` are ranges, which by default suit small networks."""

    depth: tuple[Count, Count] = (4, 16)
    w0: tuple[Annotated[int, Field(ge=8)], Count] = (8, 64)
    wa: tuple[float, float] = (4.0, 48.0)
    wm: tuple[float, float] = (2.0, 3.0)
    group_widths: Options[Count] = (4, 8, 16)
    se_ratios: Options[float] = (0.0, 0.25)

    networks = ("RegNet",)

    def spell(self, network: Node, data: DataShape | None) -> Spelling:
        kinds = {"depth": "INT", "w0": "INT_EXP", "wa": "FLOAT_EXP", "wm": "FLOAT"}
        ranges = [{"key": key, "type": kind, "range": getattr(self, key)} for key, kind in kinds.items()]
        return Spelling([*ranges, levels("group_width", self.group_widths), levels("se_ratio", self.se_ratios)])


@dataclass(frozen=True, kw_only=True)
class InvertedResidualSpace(NetworkSpace):
    """Each stage's operation, kernel, expansion, width and depth. `widths` has a list for each stage."""

    operations: Options[Block] = _BLOCKS
    kernels: Options[Count] = (3, 5)
    expansions: Options[Count] = (1, 2, 4, 6)
    depths: Options[Count] = (1, 2, 3)
    widths: Options[Options[Count]] = ((8, 16, 24), (16, 24, 32, 48), (32, 48, 64, 96))

    networks = ("InvertedResidualNet",)

    def spell(self, network: Node, data: DataShape | None) -> Spelling:
        stages, parameters = range(len(self.widths)), []
        for stage in stages:
            parameters += [
                categories(f"operations.{stage}", self.operations),
                levels(f"widths.{stage}", self.widths[stage]),
            ]
            parameters += [levels(f"{key}.{stage}", getattr(self, key)) for key in ("kernels", "expansions", "depths")]
        places = {
            key: [getattr(self, key)[0]] * len(stages) for key in ("operations", "kernels", "expansions", "depths")
        }
        return Spelling(parameters, places | {"widths": [widths[0] for widths in self.widths]})


@dataclass(frozen=True, kw_only=True)
class NasBench201Space(NetworkSpace):
    """One of the `operations` on each of the cell's six edges, as long as some path leads through it."""

    operations: Options[Operation] = ("none", "skip_connect", "nor_conv_1x1", "nor_conv_3x3", "avg_pool_3x3")

    networks = ("NasBench201Network",)

    def __post_init__(self) -> None:
        _require_real(self.operations)

    def spell(self, network: Node, data: DataShape | None) -> Spelling:
        parameters = [categories(f"edges.{index}", self.operations) for index in range(len(EDGES))]
        rules = [{f"edges.{index}": NONE for index in cut} for cut in CUTS if NONE in self.operations]
        return Spelling(parameters, {"edges": [_require_real(self.operations)[-1]] * len(EDGES)}, rules)


@dataclass(frozen=True, kw_only=True)
class DartsSpace(NetworkSpace):
    """For each of `steps` nodes in the normal and in the reducing cell: two earlier nodes, and an operation on each."""

    operations: Options[Operation] = (
        "skip_connect",
        "max_pool_3x3",
        "avg_pool_3x3",
        "sep_conv_3x3",
        "sep_conv_5x5",
        "dil_conv_3x3",
        "dil_conv_5x5",
    )
    steps: Annotated[int, Field(ge=1, le=8)] = 4

    networks = ("DartsNetwork", "CARSDartsNetwork")

    def __post_init__(self) -> None:
        _require_real(self.operations)

    def spell(self, network: Node, data: DataShape | None) -> Spelling:
        real, nodes = _require_real(self.operations), range(2, self.steps + 2)
        spelling = Spelling([])
        for kind in CELL_KINDS:
            spelling.places[f"cells.{kind}.genotype"] = [
                [real[-1], node, source] for node in nodes for source in (0, 1)
            ]
            for node in nodes:
                first, second = (f"cells.{kind}.genotype.{2 * (node - 2) + slot}" for slot in (0, 1))
                spelling.parameters.extend(categories(f"{entry}.0", real) for entry in (first, second))
                if node > 2:
                    spelling.parameters.extend(categories(f"{entry}.2", range(node)) for entry in (first, second))
                    spelling.forbidden.extend({f"{first}.2": source, f"{second}.2": source} for source in range(node))
        return spelling


@dataclass(frozen=True, kw_only=True)
class MarkedChoices(NetworkSpace):
    """Whatever your own network marks with `vega.choose` and `vega.choose_layer`."""

    def spell(self, network: Node, data: DataShape | None) -> Spelling:
        with raising() as findings:
            blueprint = plan_network(network, findings) if network.given else None
        if (
            isinstance(blueprint, Custom)
            and data is None
            and signature_of(blueprint.component).options.keys() & FROM_DATA
        ):
            raise NeedsData
        if not isinstance(blueprint, Custom) or not (marks := all_marks(blueprint, data or DataShape())):
            raise refusal(network.origin, "MarkedChoices needs a network that calls vega.choose or vega.choose_layer")
        parameters = []
        for name, mark in marks.items():
            numeric = all(type(option) in (int, float) for option in mark.options)
            parameters.append((levels if numeric else categories)(f"{CHOICES_KEY}.{name}", mark.options))
        return Spelling(parameters)


def _require_real(operations: tuple[Operation, ...]) -> list[Operation]:
    if not (real := [name for name in operations if name != NONE]):
        raise SettingError("operations", f"needs one besides '{NONE}'")
    return real
