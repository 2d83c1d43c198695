"""PruneEA and QuantEA, which search how many channels or bits to take from each part of a trained network."""

import bisect
import itertools
import operator
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random
from typing import Annotated, Any, ClassVar

from pydantic import Field

from vega.config.binding import Count, Index
from vega.config.diagnostics import Diagnostics, config_error
from vega.config.dialect import Treatment, vega_keys
from vega.config.node import Node, typed
from vega.errors import InputError
from vega.nas.dialect import moved, with_callbacks, with_described_space
from vega.networks.channels import ChannelMap, Group
from vega.networks.layers import DataShape
from vega.networks.measure import FLOAT_BITS, INPUT_BITS_KEY, WEIGHT_BITS_KEY, weighted_layers
from vega.networks.spec import (
    COMPRESSION_KEYS,
    KEPT_KEY,
    BitWidth,
    NetworkSpec,
    describe_layers,
    is_described,
    plan_network,
)
from vega.registry.scope import running_scope
from vega.report.records import Metrics
from vega.search.algorithms import Algorithm
from vega.search.evolution import EvolutionSearcher
from vega.search.scheduler import FullLength
from vega.search.searcher import Searcher
from vega.search.space import Sample, Space, SpaceExpansion, levels, with_expansion
from vega.search.strategy import FixedTrials, SearchProblem, Strategy, TrialRequest
from vega.trainer.planning import plan_metrics_only

# Among the extras of a `ModulePruning`'s winner: why some layers keep their outputs, and the whole network's file.
KEPT_LAYERS_KEY, WHOLE_KEY = "kept_layers", "whole_network"
TICKS = 10  # the trial of a `ModulePruning` reports its progress as so many epochs
_UNSUITED = ("scheduler", "warm_start", "screen", "initial", "constraints")
_CALLBACKS = ("PruneTrainerCallback", "QuantTrainerCallback")
_PRUNING_LEVELS = 8
_ATTEMPTS = 100
_Excess = Callable[[Metrics], float]  # by how much a network of some size misses the target


@dataclass(frozen=True, kw_only=True)
class CompressionPolicy:
    """The `policy` of PruneEA and QuantEA: the number of random trials, then the size and number of generations."""

    random_samples: Count = 16
    num_individual: Count = 8
    num_generation: Index = 4

    vega_keys: ClassVar[dict[str, Treatment]] = vega_keys(no_effect="length")


@dataclass(frozen=True, kw_only=True)
class _Compression(Algorithm):
    """The base of PruneEA and QuantEA, which derive a search space from a network and evolve within a size target."""

    policy: CompressionPolicy = CompressionPolicy()

    needs_network = inherits_weights = True
    _cost_metric: ClassVar[str]  # the second objective, where there is no target
    vega_keys: ClassVar[dict[str, Treatment]] = vega_keys(no_effect="codec")

    def translated(self, step: Node) -> Node:
        step = with_described_space(step)
        if (own := typed(step["trainer"])["init_model_file"]).given:
            path = Node(own.as_text.removesuffix(".pth") + ".pth", own.origin)
            step = step.with_path("trainer.init_model_file", path)
            step = moved(step, "trainer", "init_model_file", "model.pretrained_model_file")
        return with_callbacks(step, dropped=_CALLBACKS)

    def shaped(self, step: Node, with_space: Callable[[Node], Node], data: DataShape | None) -> Node:
        step = with_callbacks(with_space(step), added=_CALLBACKS[:1])
        step = step.with_path("trainer.load_weights_file", Node(False, step["trainer"].origin))  # the callback does
        step = self._with_objectives(step)
        # Without a spec, the network is not known yet, or its mistakes are reported with the trial's.
        if (spec := _spec_of(step)) is None or data is None:
            return step
        return with_expansion(step, self._expand(spec, data))

    def _with_objectives(self, step: Node) -> Node:
        algorithm = typed(step["search_algorithm"]).with_entries({"objective_keys": self._objectives(step)})
        return step.with_entries({"search_algorithm": algorithm})

    def smallest(self, space: Space) -> Sample:
        return space.complete({key: own[0] for key, own in _levels_of(space).items()}, Random(0))

    def _objectives(self, step: Node) -> Node:
        if (given := typed(step["search_algorithm"])["objective_keys"]).given:
            return given
        known = plan.metrics() if (plan := plan_metrics_only(step)) else {}
        main = "accuracy" if "accuracy" in known or not known else next(iter(known))
        has_limits = (
            (scope := running_scope()) and scope.general.limits and self.needs_weights and _is_users_module(step)
        )
        return Node.of([main] if self._target or has_limits else [main, self._cost_metric], given.origin)

    def _searcher(self, problem: SearchProblem) -> Searcher:
        excess = self._excess(problem)
        if excess and self._target and (size := problem.size(self.smallest(problem.space))) and excess(size) > 0:
            least = self._target + excess(size)
            raise InputError(f"the target of {self._target:g} is out of reach: the least is {least:.3g}")
        return _CompressionSearcher(problem, self.policy, excess)

    def _trial_count(self, problem: SearchProblem) -> int:
        is_expanded = bool(problem.space.parameters)  # false in a check that lacks the data or the model
        return super()._trial_count(problem) if is_expanded else self.trials or self._usual_trials()

    def _usual_trials(self) -> int:
        return self.policy.random_samples + self.policy.num_individual * self.policy.num_generation

    @property
    @abstractmethod
    def _target(self) -> float | None: ...

    @abstractmethod
    def _expand(self, spec: NetworkSpec, data: DataShape) -> SpaceExpansion:
        """Return the hyperparameters to search for a network, such as each layer's bit width."""

    @abstractmethod
    def _excess(self, problem: SearchProblem) -> _Excess | None:
        """Return a function that gives by how much a network's size exceeds the target, or None without a target."""


@dataclass(frozen=True, kw_only=True)
class PruneEA(_Compression):
    """Prune the channels of a trained network. With `macs_ratio`, every trial has at most that part of its MACs."""

    macs_ratio: Annotated[float, Field(gt=0, le=1)] | None = None
    plans_tuning: bool = False  # a module of your own is handed on with trainer keys that suit its damage

    needs_weights = True
    _cost_metric = "flops"

    @property
    def _target(self) -> float | None:
        return self.macs_ratio

    def shaped(self, step: Node, with_space: Callable[[Node], Node], data: DataShape | None) -> Node:
        if not _is_users_module(step):
            return super().shaped(step, with_space, data)
        algorithm, trainer = typed(step["search_algorithm"]), typed(step["trainer"])
        refused = [*(algorithm[key] for key in _UNSUITED), *(trainer[key] for key in ("type", "distributed", "mesh"))]
        if node := next((node for node in [step["search_space"]["hyperparameters"], *refused] if node.given), None):
            raise config_error(node.origin, "PruneEA searches a module of your own within one trial; remove this")
        step = self._with_objectives(step).with_path("search_algorithm.type", Node("_ModulePruning", algorithm.origin))
        own = Node.of({"type": ModulePruning.own_trainer, "epochs": TICKS}, algorithm.origin)
        return step.with_entries({"trainer": trainer.with_entries(own.entries)})

    def _expand(self, spec: NetworkSpec, data: DataShape) -> SpaceExpansion:
        if not (groups := ChannelMap(describe_layers(spec, data)[0], data.input_shape or ()).groups):
            raise config_error(spec.node.origin, "this network has no channels that could be cut")
        parameters = [levels(f"{KEPT_KEY}.{place}", _channel_counts(group)) for place, group in enumerate(groups)]
        return SpaceExpansion(parameters, {KEPT_KEY: [group.width for group in groups]})

    def _excess(self, problem: SearchProblem) -> _Excess | None:
        if (ratio := self.macs_ratio) is None or (whole := problem.size({})) is None:
            return None
        return lambda size: size["macs"] / whole["macs"] - ratio


@dataclass(frozen=True, kw_only=True)
class ModulePruning(PruneEA):
    """What PruneEA becomes for a user's own module: one trial, which discovers the pruned networks."""

    can_add_trials = False
    discovers_several = counts_time_as_epochs = True
    own_trainer = "_Pruning"

    def strategy(self, problem: SearchProblem, scheduler: FullLength | None = None) -> Strategy:
        return FixedTrials([TrialRequest(trial=1)])


def _spec_of(step: Node) -> NetworkSpec | None:
    desc = typed(step["model"]["model_desc"])
    return plan_network(desc, Diagnostics()) if desc.given else None


def _is_users_module(step: Node) -> bool:
    return (spec := _spec_of(step)) is not None and not is_described(spec)


def _channel_counts(group: Group) -> set[int]:
    """Return the widths to try for a group: in fours or eights where possible, since kernels are fastest with those."""
    usual = next(step for step, least in ((8, 64), (4, 16), (1, 0)) if group.width >= least)
    step = group.unit if group.unit > 1 else usual
    spaced = (step * round(group.width * level / _PRUNING_LEVELS / step) for level in range(1, _PRUNING_LEVELS))
    return {group.width, *(min(max(count, step), group.width) for count in spaced)}


@dataclass(frozen=True, kw_only=True)
class QuantEA(_Compression):
    """Search each layer's bit widths for weights and inputs. With `mean_bits`, weights average at most so many."""

    bits: Annotated[list[BitWidth], Field(min_length=1)] = field(default_factory=lambda: [2, 3, 4, 6, 8])
    input_bits: Annotated[list[BitWidth], Field(min_length=1)] | None = None  # else as `bits`; 8 with `mean_bits`
    mean_bits: Annotated[float, Field(ge=1, le=32)] | None = None

    _cost_metric = "bit_operations"

    @property
    def _target(self) -> float | None:
        return self.mean_bits

    def translated(self, step: Node) -> Node:
        step = step.with_entries({"search_algorithm": typed(step["search_algorithm"])})
        return moved(super().translated(step), "search_space", "bit_candidates", "search_algorithm.bits")

    def _objectives(self, step: Node) -> Node:
        """Read the objectives `flops` and `params`, which quantization does not change, as their costs in bits."""
        meant, given = {"flops": "bit_operations", "params": "weight_bits"}, super()._objectives(step)
        if _is_users_module(step):  # whose operations are not counted layer by layer
            meant = dict.fromkeys([*meant, "bit_operations"], "weight_bits")
        return given.map_text(lambda name: meant.get(name, name))

    def _expand(self, spec: NetworkSpec, data: DataShape) -> SpaceExpansion:
        desc, usual_inputs = spec.node, [8] if self.mean_bits else self.bits
        if is_described(spec):
            count = len(weighted_layers(describe_layers(spec, data)[0]))
        else:
            from vega.networks.assembly import build_module  # which imports torch
            from vega.networks.quantization import quantizable_layers

            count, usual_inputs = len(quantizable_layers(build_module(spec, data))), [32]
        if not count:
            raise config_error(desc.origin, "this network has no Conv2d and no Linear layer that could be quantized")
        widths = {WEIGHT_BITS_KEY: self.bits, INPUT_BITS_KEY: self.input_bits or usual_inputs}
        parameters = [levels(f"{key}.{place}", set(widths[key])) for key in widths for place in range(count)]
        return SpaceExpansion(parameters, {key: desc[key].plain() or [FLOAT_BITS] * count for key in widths})

    def _excess(self, problem: SearchProblem) -> _Excess | None:
        if (most := self.mean_bits) is not None and most < min(self.bits):
            raise InputError(f"mean_bits is {most:g}, but the fewest of `bits` is {min(self.bits)}")
        return None if most is None else lambda size: size["weight_bits"] - most


def _levels_of(space: Space) -> dict[str, list[Any]]:
    prefixes = tuple(f"network.{key}." for key in COMPRESSION_KEYS)
    return {key: list(parameter.values()) for key, parameter in space.parameters.items() if key.startswith(prefixes)}


class _CompressionSearcher(EvolutionSearcher):
    """Evolves channel counts or bit widths, and resizes each suggestion to lie just within the target and quota."""

    def __init__(self, problem: SearchProblem, policy: CompressionPolicy, excess: _Excess | None) -> None:
        super().__init__(problem, policy.random_samples, policy.num_individual)
        self._excess = excess
        self._levels = _levels_of(problem.space)

    def suggest(self, rng: Random) -> Sample | None:
        evolves = len(self.samples) >= self._random_samples and self._members
        for attempt in range(_ATTEMPTS):
            sample = self._child(rng) if evolves else self._spread(rng, is_first=not (self.samples or attempt))
            if (fitted := self._fitted(sample, rng)) is None:
                return None
            if self.is_usable(fitted):
                return fitted
        return None

    def _spread(self, rng: Random, is_first: bool) -> Sample:
        """Draw all genes near one random level, so that samples vary in cost. The first sample is the largest."""
        height, scatter = (1.0, 0.0) if is_first else (rng.uniform(0.3, 1.0), rng.uniform(0.05, 0.3))
        places = {key: min(max(rng.gauss(height, scatter), 0.0), 1.0) for key in self._levels}
        genes = {key: own[round(places[key] * (len(own) - 1))] for key, own in self._levels.items()}
        return self.problem.space.complete(genes, rng)

    def _fits(self, sample: Sample) -> bool:
        if self._excess and (size := self.problem.size(sample)) and self._excess(size) > 0:
            return False
        return self.problem.admits(sample, None)

    def _fitted(self, sample: Sample, rng: Random) -> Sample | None:
        """Lower all genes in proportion until the sample fits. If it fits, raise them as far as a target allows."""
        if not self._fits(sample):
            steps = self._steps(sample, -1, rng)
            first = bisect.bisect_left(steps, True, key=self._fits)
            return steps[first] if first < len(steps) else None
        if self._excess:
            steps = [sample, *self._steps(sample, 1, rng)]
            sample = steps[bisect.bisect_left(steps, True, key=lambda step: not self._fits(step)) - 1]
        return sample

    def _steps(self, sample: Sample, way: int, rng: Random) -> list[Sample]:
        """Return ever smaller (`way` -1) or larger (1) samples, one gene at a time, moving all genes in proportion."""
        moves = []
        for key, own in self._levels.items():
            ordered, phase = own[::way], rng.random()
            ahead = ordered[ordered.index(sample[key]) + 1 :]
            moves += [((number + phase) / len(ahead), key, value) for number, value in enumerate(ahead)]
        changes = ({key: value} for _, key, value in sorted(moves))
        return list(itertools.accumulate(changes, operator.or_, initial=sample))[1:]
