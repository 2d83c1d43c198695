"""Everything that an algorithm is told about a search."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from vega.config.bounds import Bound
from vega.report.ranking import costs, is_finite
from vega.report.records import Metrics, Objectives, TrialRecord
from vega.search.space import Sample, Space, sample_key
from vega.seeding import derive_seed

_INFEASIBLE = 1e300


@dataclass(frozen=True, kw_only=True)
class SearchProblem:
    space: Space
    objectives: Objectives
    seed: int = 0
    epochs: int | None = 1  # a full training's; None if that varies from trial to trial
    most_epochs: int | None = None  # set if a budget is too short for the whole search
    constraints: Sequence[Bound] = ()  # on a trial's results
    admits: Callable[[Sample, dict[str, Any] | None], bool] = lambda sample, desc: True  # the quota on its network
    identity: Callable[[Sample], str] = sample_key  # equal for samples that would train the same thing
    network: Callable[[Sample], dict[str, Any]] = lambda sample: {}  # its description
    size: Callable[[Sample], Metrics | None] = lambda sample: None  # of a network of built-in parts, by arithmetic
    initial: Sequence[Sample] = ()  # to be tried first; what they leave out is drawn
    earlier: Sequence[TrialRecord] = ()  # another search's results, all within the space
    warn: Callable[[str], None] = lambda message: None

    def standing(self, metrics: Metrics) -> tuple[float, ...] | None:
        """Return costs by which to rank a trial under way. One that breaks a constraint comes after all that do not.

        A bound on an objective is left out, since that is expected to improve; so is one not measured yet.
        """
        found = costs(metrics, self.objectives)
        known = (b for b in self.constraints if b.name not in self.objectives and is_finite(metrics.get(b.name)))
        excesses = [bound.excess(metrics[bound.name]) for bound in known if not bound.holds(metrics[bound.name])]
        return (_INFEASIBLE * (1 + math.log1p(sum(excesses))),) * len(found) if found and excesses else found

    def rng(self, *address: object) -> Random:
        return Random(derive_seed(self.seed, "proposal", *address))
