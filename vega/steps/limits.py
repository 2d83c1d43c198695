"""The parts of a quota that end a search: its duration, its trials and its target."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from vega.config.quota import Quota
from vega.report.ranking import pareto_front
from vega.report.records import TrialRecord
from vega.steps.context import Outlook


@dataclass
class Limits:
    """When a search starts no more trials."""

    seconds: float = math.inf
    trials: float = math.inf
    target: tuple[str, float, bool] | None = None  # metric, value, and whether lower is better
    constraints: Sequence[str] = ()
    target_met: bool = False

    @classmethod
    def of(cls, quota: Quota, step: str, outlook: Outlook) -> "Limits":
        target = None
        if quota.target:
            name, goal = quota.target
            target = name, goal, outlook.target_direction == "min"
        return cls(
            quota.hours.get(step, math.inf) * 3600, quota.trials.get(step, math.inf), target, outlook.constraints
        )

    def observe(self, trial: TrialRecord) -> None:
        if self.target and pareto_front([trial], {self.target[0]: "min"}, self.constraints):  # that is, it could win
            name, goal, lower_is_better = self.target
            self.target_met |= trial.performance[name] <= goal if lower_is_better else trial.performance[name] >= goal

    def reached(self, seconds: float, trials: int) -> str | None:
        """Name the limit that has been reached. The first trial always starts."""
        limits = {"target": self.target_met, "duration": seconds >= self.seconds, "trial count": trials >= self.trials}
        return next((name for name, reached in limits.items() if reached and trials), None)
