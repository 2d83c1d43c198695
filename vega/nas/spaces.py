"""The built-in search spaces of networks, and BackboneNas, which is Vega's search over ResNet backbones."""

from dataclasses import dataclass
from random import Random
from typing import Annotated, ClassVar, TypeVar, get_args

from pydantic import Field

from vega.config.binding import Count, Fraction, Index, signature_of
from vega.config.diagnostics import config_error
from vega.config.dialect import Treatment, vega_keys
from vega.config.node import Node
from vega.errors import InputError, SettingError
from vega.networks.families.cells import CUTS, EDGES, NONE, Operation
from vega.networks.families.mobilenet import Block
from vega.networks.families.resnet import Depth, flags_for
from vega.networks.layers import DataShape
from vega.networks.mark_finder import all_marks
from vega.networks.marks import CHOICES_KEY
from vega.networks.spec import FROM_DATA, Custom, require_network
from vega.report.ranking import pareto_front
from vega.report.records import TrialRecord
from vega.search.algorithms import Algorithm
from vega.search.searcher import RandomSearcher, Searcher
from vega.search.space import MAX_DRAWS, NeedsData, NetworkSpace, Sample, SpaceExpansion, categories, levels
from vega.search.strategy import SearchProblem

Option = TypeVar("Option")
Options = Annotated[tuple[Option, ...], Field(min_length=1)]
Changes = Annotated[int, Field(ge=0, le=6)]
_BLOCKS = get_args(Block)
CELL_KINDS = ("normal", "reduce")
_FLAG_KEYS = ("doublechannel", "downsample")
_ATTEMPTS = 50


@dataclass(frozen=True, kw_only=True)
class ResNetSpace(NetworkSpace):
    """Searches a ResNet's depth and width, and at which blocks it doubles its width and halves the image."""

    depths: Options[Depth] = (18, 34, 50)
    base_channels: Options[Count] = (16, 32, 48, 64)
    widenings: Changes = 3
    shrinkings: Changes = 3

    networks = ("ResNet",)

    def expand(self, network: Node, data: DataShape | None) -> SpaceExpansion:
        counts = {"widen_at": self.widenings, "shrink_at": self.shrinkings}
        places = [{"key": f"{key}.{n}", "type": "FLOAT", "range": [0, 1]} for key in counts for n in range(counts[key])]
        sizes = [levels("depth", self.depths), levels("base_channel", self.base_channels)]
        return SpaceExpansion(sizes + places, {key: [0.5] * count for key, count in counts.items()})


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

    def expand(self, network: Node, data: DataShape | None) -> SpaceExpansion:
        kinds = {"depth": "INT", "w0": "INT_EXP", "wa": "FLOAT_EXP", "wm": "FLOAT"}
        ranges = [{"key": key, "type": kind, "range": getattr(self, key)} for key, kind in kinds.items()]
        return SpaceExpansion([*ranges, levels("group_width", self.group_widths), levels("se_ratio", self.se_ratios)])


@dataclass(frozen=True, kw_only=True)
class InvertedResidualSpace(NetworkSpace):
    """Searches each stage's operation, kernel, expansion, width and depth. `widths` has a list for each stage."""

    operations: Options[Block] = _BLOCKS
    kernels: Options[Count] = (3, 5)
    expansions: Options[Count] = (1, 2, 4, 6)
    depths: Options[Count] = (1, 2, 3)
    widths: Options[Options[Count]] = ((8, 16, 24), (16, 24, 32, 48), (32, 48, 64, 96))

    networks = ("InvertedResidualNet",)

    def expand(self, network: Node, data: DataShape | None) -> SpaceExpansion:
        sizes, parameters = ("kernels", "expansions", "depths"), []
        for stage, widths in enumerate(self.widths):
            parameters += [categories(f"operations.{stage}", self.operations), levels(f"widths.{stage}", widths)]
            parameters += [levels(f"{key}.{stage}", getattr(self, key)) for key in sizes]
        places = {key: [getattr(self, key)[0]] * len(self.widths) for key in ("operations", *sizes)}
        return SpaceExpansion(parameters, places | {"widths": [widths[0] for widths in self.widths]})


@dataclass(frozen=True, kw_only=True)
class NasBench201Space(NetworkSpace):
    """Searches one of the `operations` for each of the cell's six edges, as long as a path leads through the cell."""

    operations: Options[Operation] = ("none", "skip_connect", "nor_conv_1x1", "nor_conv_3x3", "avg_pool_3x3")

    networks = ("NasBench201Network",)

    def __post_init__(self) -> None:
        _real_operations(self.operations)

    def expand(self, network: Node, data: DataShape | None) -> SpaceExpansion:
        parameters = [categories(f"edges.{index}", self.operations) for index in range(len(EDGES))]
        rules = [{f"edges.{index}": NONE for index in cut} for cut in CUTS if NONE in self.operations]
        return SpaceExpansion(parameters, {"edges": [_real_operations(self.operations)[-1]] * len(EDGES)}, rules)


@dataclass(frozen=True, kw_only=True)
class DartsSpace(NetworkSpace):
    """Searches two inputs, with an operation on each, for each of the `steps` nodes of DARTS's two kinds of cell."""

    operations: Options[Operation] = (
        "skip_connect", "max_pool_3x3", "avg_pool_3x3", "sep_conv_3x3", "sep_conv_5x5", "dil_conv_3x3", "dil_conv_5x5",
    )  # fmt: skip
    steps: Annotated[int, Field(ge=1, le=8)] = 4

    networks = ("DartsNetwork", "CARSDartsNetwork")

    def __post_init__(self) -> None:
        _real_operations(self.operations)

    def expand(self, network: Node, data: DataShape | None) -> SpaceExpansion:
        real, nodes = _real_operations(self.operations), range(2, self.steps + 2)
        expansion = SpaceExpansion([])
        for genotype in (f"cells.{kind}.genotype" for kind in CELL_KINDS):
            expansion.places[genotype] = [[real[-1], node, source] for node in nodes for source in (0, 1)]
            for node in nodes:
                first, second = (f"{genotype}.{2 * (node - 2) + slot}" for slot in (0, 1))
                expansion.parameters.extend(categories(f"{entry}.0", real) for entry in (first, second))
                if node > 2:
                    expansion.parameters.extend(categories(f"{entry}.2", range(node)) for entry in (first, second))
                    expansion.forbidden.extend({f"{first}.2": source, f"{second}.2": source} for source in range(node))
        return expansion


@dataclass(frozen=True, kw_only=True)
class MarkedChoices(NetworkSpace):
    """Searches whatever your own network marks with `vega.choose` and `vega.choose_layer`."""

    def expand(self, network: Node, data: DataShape | None) -> SpaceExpansion:
        spec = require_network(network) if network.given else None
        if isinstance(spec, Custom) and data is None and signature_of(spec.component).options.keys() & FROM_DATA:
            raise NeedsData
        if not isinstance(spec, Custom) or not (marks := all_marks(spec, data or DataShape())):
            reason = "MarkedChoices needs a network that calls vega.choose or vega.choose_layer"
            raise config_error(network.origin, reason)
        parameters = []
        for name, mark in marks.items():
            numeric = all(type(option) in (int, float) for option in mark.options)
            parameters.append((levels if numeric else categories)(f"{CHOICES_KEY}.{name}", mark.options))
        return SpaceExpansion(parameters)


def _real_operations(operations: tuple[Operation, ...]) -> list[Operation]:
    """Return the operations other than "none". Raises SettingError if there is no other."""
    if not (real := [name for name in operations if name != NONE]):
        raise SettingError("operations", f"needs one besides '{NONE}'")
    return real


@dataclass(frozen=True, kw_only=True)
class BackbonePolicy:
    """The `policy` of BackboneNas: the share of random trials, and how many blocks a mutation may span."""

    random_ratio: Fraction = 0.2
    num_mutate: Count = 10


@dataclass(frozen=True, kw_only=True)
class BackboneRange:
    """The `range` of BackboneNas: how many trials it runs, and how many of the first are random."""

    max_sample: Count = 100
    min_sample: Index = 10


@dataclass(frozen=True, kw_only=True)
class BackboneNas(Algorithm):
    """Evolve at which blocks a ResNet widens and shrinks. `doublechannel` and `downsample` are searched as counts."""

    policy: BackbonePolicy = BackbonePolicy()
    range: BackboneRange = BackboneRange()

    needs_network = True
    can_add_trials = False
    vega_keys: ClassVar[dict[str, Treatment]] = vega_keys(no_effect="codec pareto")

    def _searcher(self, problem: SearchProblem) -> Searcher:
        return _BackboneSearcher(problem, self)

    def _trial_count(self, problem: SearchProblem) -> int:
        return self.trials or self.range.max_sample


class _BackboneSearcher(RandomSearcher):
    """Alternates random draws with mutating where a ResNet on the Pareto front widens and downsamples."""

    def __init__(self, problem: SearchProblem, settings: BackboneNas) -> None:
        super().__init__(problem)
        self._settings = settings
        self._front: list[TrialRecord] = []
        self._keys = [key for key in problem.space.parameters if key.rpartition(".")[2] in _FLAG_KEYS]
        if not self._keys:
            raise InputError("BackboneNas needs network.backbone.doublechannel or .downsample as a hyperparameter")

    def on_trial_complete(self, trial: TrialRecord) -> None:
        constraints = [bound.text for bound in self.problem.constraints]
        self._front = pareto_front([*self._front, trial], self.problem.objectives, constraints)

    def suggest(self, rng: Random) -> Sample | None:
        warm = self._front and len(self.samples) >= self._settings.range.min_sample
        if warm and rng.random() >= self._settings.policy.random_ratio:
            for _ in range(_ATTEMPTS):
                if self.is_usable(child := self._mutated(self.samples[rng.choice(self._front).id], rng)):
                    return child
        # Try the usual boundaries between stages first, and random blocks once that network has been seen.
        for attempt in range(MAX_DRAWS):
            sample = self._mutated(self.problem.space.draw(rng), rng, at_random=attempt > 0, moves=False)
            if self.is_usable(sample):
                return sample
        return None

    def _mutated(self, parent: Sample, rng: Random, at_random: bool = False, moves: bool = True) -> Sample:
        """Expand each count of widenings or downsamplings to a 0/1 flag for each block. With `moves`, mutate them."""
        child = dict(parent)
        for key in (key for key in self._keys if key in parent):
            flags = parent[key]
            if not isinstance(flags, list):
                usual = self._usual_flags(key, parent)
                if at_random or flags != sum(usual):
                    ones = rng.sample(range(len(usual)), min(flags, len(usual)))
                    usual = [int(block in ones) for block in range(len(usual))]
                flags = usual
            child[key] = self._moved(flags, rng) if moves else flags
        return child

    def _usual_flags(self, key: str, sample: Sample) -> list[int]:
        module = key.rpartition(".")[0]
        network = self.problem.network(sample)
        for name in module.split(".")[1:]:
            network = network.get(name, {})
        is_whole = str(network.get("type")).lower() == "resnet"
        depth = network.get("depth", 18) if is_whole else network.get("base_depth", 50)
        return flags_for(int(depth), network.get("stages" if is_whole else "stage", 4))

    def _moved(self, flags: list[int], rng: Random) -> list[int]:
        """Mutate the blocks' flags and keep their sum: move a 1 to a random place, and swap a 0 with a nearby flag."""
        flags, reach = list(flags), max(1, self._settings.policy.num_mutate // 2)
        if 0 < sum(flags) < len(flags):
            del flags[rng.choice([place for place, flag in enumerate(flags) if flag])]
            flags.insert(rng.randint(0, len(flags)), 1)
            zero = rng.choice([place for place, flag in enumerate(flags) if not flag])
            other = min(max(zero + rng.randint(-reach, reach), 0), len(flags) - 1)
            flags[zero], flags[other] = flags[other], flags[zero]
        return flags
