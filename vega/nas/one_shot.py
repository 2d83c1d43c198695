"""The one-shot algorithms, which search within one training by sharing weights: DARTS, supernet search and CARS.

This module holds their settings, which need no torch. Their trainers are in `darts` and `supernet_trainer`.
"""

import re
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

from pydantic import Field

from vega.config.binding import Count, Fraction, Index, Positive
from vega.config.diagnostics import Diagnostics, config_error
from vega.config.dialect import Treatment, vega_keys
from vega.config.node import Node, typed
from vega.errors import InputError
from vega.execution.journal import network_part
from vega.nas.dialect import moved, read_template, with_callbacks, with_described_space
from vega.nas.spaces import CELL_KINDS, DartsSpace
from vega.networks.families.cells import NONE, SKIP
from vega.networks.layers import DataShape
from vega.networks.marks import CHOICES_KEY
from vega.search.algorithms import Algorithm
from vega.search.parameters import Choice
from vega.search.scheduler import FullLength
from vega.search.space import Sample, Space, unwrapped
from vega.search.space_reader import SpaceReader
from vega.search.strategy import FixedTrials, SearchProblem, Strategy, TrialRequest

Weighting = Mapping[str, Mapping[str, float]]  # the softmax share of each operation, by edge and operation
_Options = dict[str, list[Any]]  # the choices of each parameter

_ONE_OPERATION = re.compile(rf"network\.(?:.+\.)?(edges\.\d+|{CHOICES_KEY}\.[^.]+)")
_GENOTYPE = re.compile(r"network\.((?:.+\.)?)cells\.(normal|reduce)\.genotype\.(\d+)\.([02])")
SEARCHED_KEY = "searched network"  # a step's key for the network that is trained, before `scale_up`
_CALLBACKS = ("DartsTrainerCallback", "CARSTrainerCallback")
_NOT_FOR_ONE_TRAINING = ("scheduler", "warm_start", "screen")
_TYPICAL_OF = 9  # the typical network is the median of so many draws


@dataclass(frozen=True, kw_only=True)
class _OneShot(Algorithm):
    """The base of the one-shot algorithms, in which a single trial runs a whole search with a special trainer."""

    scale_up: Node = field(default_factory=Node)  # overrides for the description of each output model

    can_add_trials = False
    needs_network = True

    def translated(self, step: Node) -> Node:
        step = with_callbacks(with_described_space(step), _CALLBACKS)
        step = step.with_entries({"search_algorithm": typed(step["search_algorithm"])})
        if (template := step["trainer"]["darts_template_file"]).given:
            step = step.with_path("search_algorithm.scale_up", read_template(template))
        return step.with_entries({"trainer": step["trainer"].without("darts_template_file")})

    def shaped(self, step: Node, with_space: Callable[[Node], Node], data: DataShape | None) -> Node:
        name, trainer = type(self).__name__, step["trainer"]
        if trainer["type"].given and trainer["type"].as_text.lower() != "trainer":
            raise config_error(trainer["type"].origin, f"{name} has a trainer of its own; a callback can add to it")
        unsuited = _NOT_FOR_ONE_TRAINING if self.discovers_several else (*_NOT_FOR_ONE_TRAINING, "initial")
        for key in unsuited:
            if (node := step["search_algorithm"][key]).given:
                raise config_error(node.origin, f"{name} searches within one training; remove this")
        step = with_space(_with_cell_space(step)).with_path("trainer.type", Node(self.own_trainer, trainer.origin))
        if (space := SpaceReader(Diagnostics()).read(step["search_space"])) is None:
            return step  # its mistakes are reported when it is read again
        if others := space.parameters.keys() - network_part(dict(space.parameters)).keys():
            raise InputError(f"{name} trains once, so it cannot search '{min(others)}'; leave that to another step")
        desc = typed(step["model"]["model_desc"])
        step = step.with_entries({SEARCHED_KEY: self._searched(desc, space)})
        if self.scale_up.given:
            step = step.with_path(f"model.model_desc.{unwrapped(desc)[0]}".rstrip("."), self.scale_up)
        return step

    @property
    def leaves_weights(self) -> bool:
        return self.discovers_several and not self.scale_up.given

    def strategy(self, problem: SearchProblem, scheduler: FullLength | None = None) -> Strategy:
        """Request the trials, each with a network of median MACs as a placeholder for forecasting their time."""
        searcher = self._searcher(problem)
        drawn = list(filter(None, (searcher.suggest(problem.rng("typical", n)) for n in range(_TYPICAL_OF))))
        if not drawn:
            raise InputError("no network of the space is allowed and within the quota")
        typical = sorted(drawn, key=lambda sample: (problem.size(sample) or {}).get("macs", 0))[len(drawn) // 2]
        return FixedTrials(TrialRequest(trial=number + 1, hps=typical) for number in range(self._trainings))

    def _searched(self, desc: Node, space: Space) -> Node:
        return desc

    @property
    @abstractmethod
    def _trainings(self) -> int: ...


@dataclass(frozen=True, kw_only=True)
class DifferentialAlgorithm(_OneShot):
    """DARTS: learn a weighting of each edge's operations by gradient descent on the validation data.

    To prevent a collapse into skip connections, only network weights learn during `warm_up`, each edge has an extra
    shortcut that fades out (Chu and others, 2021), and a cell keeps at most `max_skips` skip connections.
    """

    second_order: bool = False
    arch_optim: Node = field(default_factory=Node)
    warm_up: Fraction = 0.2
    fading_shortcut: bool = True
    max_skips: Index | None = 2
    sample_num: Count = 1

    own_trainer = "_Darts"
    vega_keys: ClassVar[dict[str, Treatment]] = vega_keys(no_effect="codec criterion momentum weight_decay")

    def translated(self, step: Node) -> Node:
        return moved(super().translated(step), "trainer", "unrolled", "search_algorithm.second_order")

    def _searched(self, desc: Node, space: Space) -> Node:
        return relax(space).mixed(desc)

    @property
    def _trainings(self) -> int:
        return self.trials or self.sample_num


@dataclass(frozen=True, kw_only=True)
class SupernetSearch(_OneShot):
    """Train one random network of the space at each step, all on shared weights; then evolve `trials` of them.

    Each is scored with the weights that it inherits and recalibrated batch norms (Guo and others, 2020).
    """

    population: Annotated[int, Field(ge=2)] = 20

    own_trainer = "_Supernet"
    discovers_several = True
    ending_share_of_budget = 0.2
    _trainings = 1

    @property
    def candidates(self) -> int:
        """How many networks are scored on the shared weights."""
        return self.trials or 100


@dataclass(frozen=True, kw_only=True)
class CarsPolicy:
    """The `policy` of CARS. The first `warmup` epochs, or else the first half, train random networks."""

    num_individual: Annotated[int, Field(ge=2)] = 8
    num_generation: Count = 1
    warmup: Index | None = None
    start_ga_epoch: Index = 0
    ga_interval: Count = 1
    expand: Positive = 1.0
    pareto_model_num: Count | None = None
    sample_num: Count = 1

    vega_keys: ClassVar[dict[str, Treatment]] = vega_keys(
        no_effect="num_individual_per_iter select_method nsga_method arch_optim criterion momentum weight_decay"
    )

    @property
    def generation_size(self) -> int:
        """How many networks a generation scores: the population and its children."""
        return self.num_individual + max(1, round(self.expand * self.num_individual))

    def generations_after(self, epoch: int, epochs: int) -> int:
        """Return how many generations evolve after this epoch, counted from 0, of a training of `epochs`."""
        start = max(self.start_ga_epoch, epochs // 2 if self.warmup is None else self.warmup)
        since = epoch + 1 - max(1, epochs // 2 if start >= epochs else start)  # a warm-up may not take every epoch
        return self.num_generation if since >= 0 and since % self.ga_interval == 0 and epoch + 1 < epochs else 0


@dataclass(frozen=True, kw_only=True)
class CARSAlgorithm(_OneShot):
    """As SupernetSearch, but a population evolves between the epochs, and they train it (Yang and others, 2020)."""

    policy: CarsPolicy = CarsPolicy()

    own_trainer = "_Supernet"
    discovers_several = True
    ending_share_of_budget = 0.05  # most of its scoring comes between the epochs
    vega_keys: ClassVar[dict[str, Treatment]] = vega_keys(no_effect="codec")

    def default_hand_on(self) -> int | None:
        return self.policy.pareto_model_num

    @property
    def _trainings(self) -> int:
        return self.trials or self.policy.sample_num


def _with_cell_space(step: Node) -> Node:
    """Give a DartsNetwork with no search space a DartsSpace, of the operations that its genotypes list, if any."""
    space, network = step["search_space"], unwrapped(typed(step["model"]["model_desc"]))[1]
    is_plain = space["type"].as_text.lower() in ("none", "searchspace") and "hyperparameters" not in space
    if not is_plain or network["type"].as_text not in DartsSpace.networks:
        return step
    edges = [edge.items for kind in CELL_KINDS for edge in network["cells"][kind]["genotype"].items]
    listed = [name.as_text for edge in edges if edge and edge[0].is_list for name in edge[0].items]
    options: dict[str, object] = {"type": "DartsSpace"}
    if listed:
        options["operations"] = list(dict.fromkeys(listed))
    if targets := [edge[1].value for edge in edges if len(edge) > 1 and isinstance(edge[1].value, int)]:
        options["steps"] = max(targets) - 1
    return step.with_entries({"search_space": space.with_entries(Node.of(options, network.origin).entries)})


def count_skips(sample: Sample) -> int:
    """Return the largest number of skip connections in any one cell of a sample."""
    cells = [key.partition(".genotype")[0] if ".genotype" in key else "" for key in sample if sample[key] == SKIP]
    return max(map(cells.count, cells), default=0)


class _Operations:
    """DARTS's continuous relaxation of a space in which each hyperparameter chooses one operation."""

    def __init__(self, options: _Options) -> None:
        self._options = options

    def mixed(self, desc: Node) -> Node:
        """Return the description in which every searched edge mixes all of its operations."""
        for key, options in self._options.items():
            desc = desc.with_path(key.removeprefix("network."), Node.of(options, desc.origin))
        return desc

    def strongest(self, weighting: Weighting) -> Sample:
        """Return the sample that keeps the operations with the largest learnt weights."""
        sample = {}
        for key, options in self._options.items():
            shares = next((shares for own, shares in weighting.items() if key.endswith(f".{own}")), {})
            sample[key] = max(options, key=lambda option: shares.get(option, 0.0))
        return sample


class _Edges:
    """The relaxation of DARTS cells: each node mixes all nodes before it, and keeps its two strongest edges."""

    def __init__(self, options: _Options) -> None:
        self._options = options
        matches = [match for key in self._options if (match := _GENOTYPE.fullmatch(key))]
        self._prefix, self._kinds = matches[0][1], list(dict.fromkeys(match[2] for match in matches))
        self._nodes = range(2, 3 + max(int(match[3]) for match in matches) // 2)
        self._operations = self._options[next(match[0] for match in matches if match[4] == "0")]

    def mixed(self, desc: Node) -> Node:
        edges = [[[NONE, *self._operations], node, source] for node in self._nodes for source in range(node)]
        for kind in self._kinds:
            desc = desc.with_path(f"{self._prefix}cells.{kind}.genotype", Node.of(edges, desc.origin))
        return desc

    def strongest(self, weighting: Weighting) -> Sample:
        sample: Sample = {}
        for kind in self._kinds:
            for node in self._nodes:
                shares = [weighting.get(f"{kind}.{node}.{source}", {}) for source in range(node)]
                best = [self._strongest_operation(own) for own in shares]
                for slot, source in enumerate(sorted(sorted(range(node), key=best.__getitem__)[-2:])):
                    entry = f"network.{self._prefix}cells.{kind}.genotype.{2 * (node - 2) + slot}"
                    sample |= {f"{entry}.0": best[source][1], f"{entry}.2": source}
        return {key: sample[key] for key in self._options}

    def _strongest_operation(self, shares: Mapping[str, float]) -> tuple[float, str]:
        """Return an edge's top share and operation. An edge of a cell that the network lacks avoids being a skip."""
        if not shares:
            return 0.0, next((name for name in self._operations if name != SKIP), SKIP)
        return max((shares.get(name, 0.0), name) for name in self._operations)


def relax(space: Space) -> _Operations | _Edges:
    """Return DARTS's continuous relaxation of a space. Raises InputError if its choices cannot be mixed."""
    pattern = _GENOTYPE if any(map(_GENOTYPE.fullmatch, space.parameters)) else _ONE_OPERATION
    for key, parameter in space.parameters.items():
        if not (pattern.fullmatch(key) and isinstance(parameter, Choice)) or key in space.conditions:
            raise InputError(f"DARTS mixes operations on edges, and '{key}' is not one; SupernetSearch can search it")
    options = {key: list(parameter.values()) for key, parameter in space.parameters.items()}
    return _Edges(options) if pattern is _GENOTYPE else _Operations(options)
