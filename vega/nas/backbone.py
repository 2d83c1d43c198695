"""Vega's search over ResNet backbones."""

from dataclasses import dataclass, field
from random import Random
from typing import Any, ClassVar

from vega.config.dialect import Treatment, vega_keys
from vega.config.values import Count, Fraction, Index
from vega.errors import InputError
from vega.networks.resnet import flags_for
from vega.report.ranking import pareto_front
from vega.report.records import TrialRecord
from vega.search.algorithms import Algorithm
from vega.search.problem import SearchProblem
from vega.search.searcher import RandomSearcher, Searcher
from vega.search.space import MAX_DRAWS, Sample

_FLAG_KEYS = ("doublechannel", "downsample")
_ATTEMPTS = 50


@dataclass(frozen=True, kw_only=True)
class BackbonePolicy:
    random_ratio: Fraction = 0.2
    num_mutate: Count = 10


@dataclass(frozen=True, kw_only=True)
class BackboneRange:
    max_sample: Count = 100
    min_sample: Index = 10


@dataclass(frozen=True, kw_only=True)
class BackboneNas(Algorithm):
    """Evolve at which blocks a ResNet widens and shrinks. `doublechannel` and `downsample` are searched as counts."""

    policy: BackbonePolicy = BackbonePolicy()
    range: BackboneRange = BackboneRange()

    needs_network = True
    can_go_on = False
    vega_keys: ClassVar[dict[str, Treatment]] = vega_keys(no_effect="codec pareto")

    def _searcher(self, problem: SearchProblem) -> Searcher:
        return _BackboneSearcher(problem, self)

    def _trial_count(self, problem: SearchProblem) -> int:
        return self.trials or self.range.max_sample


@dataclass(eq=False)
class _BackboneSearcher(RandomSearcher):
    problem: SearchProblem
    settings: BackboneNas
    _samples: dict[int, Sample] = field(default_factory=dict)
    _front: list[TrialRecord] = field(default_factory=list)

    def __post_init__(self) -> None:
        super().__init__(self.problem)
        self._keys = [key for key in self.problem.space.parameters if key.rpartition(".")[2] in _FLAG_KEYS]
        if not self._keys:
            raise InputError(
                "BackboneNas needs network.backbone.doublechannel or .downsample among the hyperparameters"
            )

    def adopt(self, trial: int, sample: Sample) -> None:
        super().adopt(trial, sample)
        self._samples[trial] = sample

    def observe(self, trial: TrialRecord) -> None:
        constraints = [bound.text for bound in self.problem.constraints]
        self._front = pareto_front([*self._front, trial], self.problem.objectives, constraints)

    def propose(self, rng: Random) -> Sample | None:
        warm = self._front and len(self._samples) >= self.settings.range.min_sample
        if warm and rng.random() >= self.settings.policy.random_ratio:
            for _ in range(_ATTEMPTS):
                if self.is_usable(child := self._mutated(self._samples[rng.choice(self._front).id], rng)):
                    return child
        # The usual boundaries come first, and other places once those are taken.
        for attempt in range(MAX_DRAWS):
            sample = self._mutated(self.problem.space.draw(rng), rng, at_random=attempt > 0, moves=False)
            if self.is_usable(sample):
                return sample
        return None

    def _mutated(self, parent: Sample, rng: Random, at_random: bool = False, moves: bool = True) -> Sample:
        child = dict(parent)
        for key in (key for key in self._keys if key in parent):
            flags: Any = parent[key]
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
        """Take a one out, put one in, and swap a zero with a neighbour."""
        flags, reach = list(flags), max(1, self.settings.policy.num_mutate // 2)
        if 0 < sum(flags) < len(flags):
            del flags[rng.choice([place for place, flag in enumerate(flags) if flag])]
            flags.insert(rng.randint(0, len(flags)), 1)
            zero = rng.choice([place for place, flag in enumerate(flags) if not flag])
            other = min(max(zero + rng.randint(-reach, reach), 0), len(flags) - 1)
            flags[zero], flags[other] = flags[other], flags[zero]
        return flags
