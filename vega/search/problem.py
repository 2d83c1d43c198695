"""Everything that an algorithm is told about a search."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from vega.config.bounds import Bound
from vega.report.records import Objectives, TrialRecord
from vega.search.space import Sample, Space
from vega.seeding import derive_seed


@dataclass(frozen=True, kw_only=True)
class SearchProblem:
    space: Space
    objectives: Objectives
    seed: int = 0
    epochs: int | None = 1  # a full training's; None if that varies from trial to trial
    constraints: Sequence[Bound] = ()  # on a trial's results
    admits: Callable[[Sample, dict[str, Any] | None], bool] = lambda sample, desc: True  # the quota on its network
    initial: Sequence[Sample] = ()  # to be tried first; what they leave out is drawn
    earlier: Sequence[TrialRecord] = ()  # another search's results, all within the space
    warn: Callable[[str], None] = lambda message: None

    def rng(self, *address: object) -> Random:
        return Random(derive_seed(self.seed, "proposal", *address))
