"""Vega's hyperparameter algorithms and their keys, as pairings of our searchers and schedulers."""

import bisect
import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, ClassVar

from pydantic import Field

from vega.config.binding import Count
from vega.config.dialect import Treatment, vega_keys
from vega.config.node import Node
from vega.errors import SettingError
from vega.registry.builtins import POLICY_OPERATIONS
from vega.search.algorithms import Algorithm, model_searcher
from vega.search.population import Rounds
from vega.search.scheduler import Eta, FullLength, Halving, Scheduler
from vega.search.searcher import Searcher
from vega.search.strategy import SearchProblem, Strategy

_TotalEpochs = Annotated[int, Field(ge=-1, le=10**9)]
_NO_BUDGET = -1
_MODEL_KEYS = vega_keys(no_effect="tuner prob_crossover prob_mutatation")
_RANGES = {"probability": [tenths / 10 for tenths in range(11)], "level": list(range(11))}


@dataclass(frozen=True, kw_only=True)
class _SetsEpochs(Algorithm):
    """An algorithm whose rungs or rounds decide the number of epochs, as they did in Vega."""

    sets_epochs = True

    def strategy(self, problem: SearchProblem, scheduler: FullLength | None = None) -> Strategy:
        if problem.epochs is None and scheduler is None:
            problem.warn(f"{type(self).__name__} sets the epochs itself, so searching trainer.epochs has no effect")
        return super().strategy(problem, scheduler)


@dataclass(frozen=True, kw_only=True)
class AshaPolicy:
    """The `policy` of `AshaHpo`. `total_epochs`, the sum over all trials, decides the counts unless it is -1."""

    total_epochs: _TotalEpochs = 50
    max_epochs: Count = 81
    num_samples: Count = 9
    eta: Eta = 3

    vega_keys: ClassVar[dict[str, Treatment]] = vega_keys(no_effect="config_count")

    def __post_init__(self) -> None:
        if self.total_epochs == 0:
            raise SettingError("total_epochs", "must be 1 or more, or -1 to go by num_samples and max_epochs")

    @property
    def added_epochs(self) -> list[int]:
        """The number of epochs that each rung of successive halving adds to a trial."""

        def fits(rung: int) -> bool:
            if self.total_epochs == _NO_BUDGET:
                return bool(self.eta**rung <= self.max_epochs)
            return bool(self.eta**rung * (rung + 1) <= self.total_epochs)

        return [self.eta**rung for rung in itertools.takewhile(fits, itertools.count())]

    @property
    def trials(self) -> int:
        """The number of trials to start, which is the most that `total_epochs` can pay for."""
        if self.total_epochs == _NO_BUDGET:
            return self.num_samples
        added = self.added_epochs
        counts = range(1, self.total_epochs + 1)
        return bisect.bisect_right(counts, self.total_epochs, key=lambda count: sum(count // a * a for a in added))


@dataclass(frozen=True, kw_only=True)
class AshaHpo(_SetsEpochs):
    """Draw trials at random, and train the best ones longer by asynchronous successive halving."""

    policy: AshaPolicy = AshaPolicy()

    def _scheduler(self, problem: SearchProblem) -> Scheduler:
        # A bracket of a set size keeps to `total_epochs`, which does not apply if the user or a budget sets the counts.
        size = math.inf if self.trials or problem.most_epochs else self.policy.trials
        rungs = list(itertools.accumulate(self.policy.added_epochs))
        return Halving(problem, rungs, self.policy.eta, [(0, size)], thrifty=True)

    def _usual_trials(self) -> int:
        return self.policy.trials


@dataclass(frozen=True, kw_only=True)
class BohbPolicy:
    """The `policy` of `BohbHpo`. `total_epochs`, the sum over all trials, decides the counts unless it is -1."""

    total_epochs: _TotalEpochs = 81
    min_epochs: Count = 1
    max_epochs: Count = 81
    num_samples: Count = 40
    repeat_times: Count = 1
    eta: Eta = 3

    vega_keys: ClassVar[dict[str, Treatment]] = vega_keys(no_effect="config_count")

    def __post_init__(self) -> None:
        if self.min_epochs > self.max_epochs:
            raise SettingError("min_epochs", f"is above max_epochs, {self.max_epochs}")
        if self.total_epochs != _NO_BUDGET and self.total_epochs < (least := self.min_epochs * self.repeat_times):
            raise SettingError("total_epochs", f"must be {least} or more, or -1 to go by num_samples")

    @cached_property
    def group(self) -> int:
        """The number of trials in each of the `repeat_times` passes."""
        if self.total_epochs == _NO_BUDGET:
            return math.ceil(self.num_samples / self.repeat_times)
        budget = self.total_epochs // self.repeat_times
        # Cost does not always grow with the count, so look a little past the edge that bisection finds.
        edge = bisect.bisect_right(range(1, budget + 1), budget, key=self._cost)
        return max(count for count in range(max(edge, 1), edge + 200) if self._cost(count) <= budget)

    def schedule(self, count: int) -> tuple[list[int], list[tuple[int, int]]]:
        """Return the rungs' epochs and each bracket's first rung and size, for brackets of 1, eta, eta²... trials."""
        sizes: list[int] = []
        while (left := count - sum(sizes)) > 0:
            sizes.append(min(self.eta ** len(sizes), left))
        longest = self.max_epochs if self.total_epochs == _NO_BUDGET else self.total_epochs
        rungs = sorted({min(self.min_epochs * self.eta**level, longest) for level in range(len(sizes))})
        return rungs, [(min(level, len(rungs) - 1), size) for level, size in enumerate(sorted(sizes, reverse=True))]

    def _cost(self, count: int) -> int:
        rungs, brackets = self.schedule(count)
        total = 0
        for first, size in brackets:
            for step, (before, after) in enumerate(itertools.pairwise([0, *rungs[first:]])):
                total += max(1, size // self.eta**step) * (after - before)
        return total


@dataclass(frozen=True, kw_only=True)
class BohbHpo(_SetsEpochs):
    """A Gaussian process chooses the trials, and Hyperband decides how long each trains."""

    policy: BohbPolicy = BohbPolicy()
    random_samples: Count | None = None

    vega_keys: ClassVar[dict[str, Treatment]] = _MODEL_KEYS

    def _searcher(self, problem: SearchProblem) -> Searcher:
        return model_searcher(problem, self.random_samples)

    def _scheduler(self, problem: SearchProblem) -> Scheduler:
        rungs, brackets = self.policy.schedule(self.policy.group)
        return Halving(problem, rungs, self.policy.eta, brackets, thrifty=True)

    def _usual_trials(self) -> int:
        policy = self.policy
        return policy.num_samples if policy.total_epochs == _NO_BUDGET else policy.group * policy.repeat_times


@dataclass(frozen=True, kw_only=True)
class BossPolicy(BohbPolicy):
    """The `policy` of `BossHpo`, which makes two passes by default."""

    repeat_times: Count = 2


@dataclass(frozen=True, kw_only=True)
class BossHpo(BohbHpo):
    """Run BohbHpo's search in two passes. Rungs promote by halving, where Vega's used sub-sampling."""

    policy: BossPolicy = BossPolicy()


@dataclass(frozen=True, kw_only=True)
class BayesSearch(Algorithm):
    """After `warmup_count` random trials, let a Gaussian process choose. Every trial runs to its end."""

    num_samples: Count = 32
    warmup_count: Count = 16

    vega_keys: ClassVar[dict[str, Treatment]] = _MODEL_KEYS

    def _searcher(self, problem: SearchProblem) -> Searcher:
        return model_searcher(problem, self.warmup_count)

    def _usual_trials(self) -> int:
        return self.num_samples


@dataclass(frozen=True, kw_only=True)
class PbtPolicy:
    """The `policy` of `PBTHpo`: the size of the population, the epochs of a round, and the number of rounds."""

    config_count: Count = 16
    each_epochs: Count = 3
    total_rungs: Count = 200


@dataclass(frozen=True, kw_only=True)
class PBTHpo(_SetsEpochs):
    """Population-based training. A later fully-train step replays the winner's schedule of optimizer values."""

    policy: PbtPolicy = PbtPolicy()

    def _scheduler(self, problem: SearchProblem) -> Scheduler:
        return Rounds(problem, self.policy.each_epochs, self.policy.each_epochs * self.policy.total_rungs)

    def _usual_trials(self) -> int:
        return self.policy.config_count


@dataclass(frozen=True, kw_only=True)
class PbaPolicy(PbtPolicy):
    """The `policy` of `PBAHpo`, which has the keys of `PBTHpo`'s."""

    vega_keys: ClassVar[dict[str, Treatment]] = vega_keys(no_effect="total_epochs")


@dataclass(frozen=True, kw_only=True)
class PBAHpo(PBTHpo):
    """Population-based training of `trainer.augment`, for the operations in `search_space.transformers`, or all.

    This is population-based augmentation (Ho, Liang, Stoica, Abbeel and Chen, 2019).
    """

    policy: PbaPolicy = PbaPolicy()
    needs_network = True

    def translated(self, step: Node) -> Node:
        space, listed = step["search_space"], step["search_space"]["transformers"]
        names = _switched_on(listed) if listed.given else dict.fromkeys(POLICY_OPERATIONS, listed)
        entries = [
            Node.of({"key": f"trainer.augment.{name}.{key}", "type": "ORDINAL", "range": values}, place.origin)
            for name, place in names.items()
            for key, values in _RANGES.items()
        ]
        searched = Node((*space["hyperparameters"].items, *entries), listed.origin)
        space = space.without("transformers").with_entries({"hyperparameters": searched})
        return step.with_entries({"search_space": space})


def _switched_on(listed: Node) -> dict[str, Node]:
    """Return the operations that are on, from names, mappings of names to true or false, or a list of either."""
    switches = [item.entries if item.is_mapping else {item.as_text: item} for item in listed.items]
    return {name: node for switch in switches for name, node in switch.items() if node.value}
