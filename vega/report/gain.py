"""What a step's best model gains over its baselines, and whether that is more than noise."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from vega.report.ranking import is_finite, main_metric
from vega.report.records import BASELINE_KEY, REPEAT_KEY, Direction, Status, StepRecord, TrialRecord
from vega.report.store import RecordStore
from vega.report.text import counted, show_value

Verdict = Literal["better", "worse", "within noise", "unknown"]
_CONFIDENCE = 0.95
_BASELINE_NAMES = {"own": "the file's own model", "random": "random picks from the space"}


@dataclass(frozen=True, kw_only=True)
class Group:
    """The trainings of one model, or of one kind of baseline."""

    name: str
    baseline: str | None
    values: list[float]
    failed: int
    gain: float | None = None  # of the best model over this baseline; above 0 is better
    margin: float | None = None  # of that, either way
    verdict: Verdict | None = None

    @property
    def summary(self) -> str:
        failures = f", {self.failed} failed" if self.failed else ""
        if not self.values:
            return f"no result{failures}"
        spread = f" ± {statistics.stdev(self.values):.2g}" if len(self.values) > 1 else ""
        return (
            f"{show_value(statistics.fmean(self.values))}{spread} ({counted(len(self.values), 'training')}{failures})"
        )

    @property
    def sentence(self) -> str:
        if self.gain is None:
            return f"Against {self.name}, there is nothing to compare."
        gain = f"Against {self.name}, the gain is {self.gain:+.3g}"
        if self.margin is None:
            advice = "the others failed" if self.failed else "set pipe_step.seeds to 3 or more"
            return f"{gain}. A single training cannot tell that from noise; {advice}."
        endings = {"better": "the search was worth it", "worse": "the baseline is better"}
        ending = endings.get(self.verdict or "", "that is within noise")
        return f"{gain} ± {self.margin:.2g} ({_CONFIDENCE:.0%} interval): {ending}."


@dataclass(frozen=True)
class Comparison:
    metric: str
    groups: list[Group]  # the best model's first

    @property
    def baselines(self) -> list[Group]:
        return [group for group in self.groups if group.baseline]

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Comparison":
        return cls(stored["metric"], [Group(**group) for group in stored["groups"]])

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def comparison_of(store: RecordStore, step: StepRecord) -> Comparison | None:
    """None unless the step has trained a baseline, or used several seeds. The best model was chosen on validation."""
    settings = step.basis.get("config", {}).get("pipe_step")
    if not (step.best and isinstance(settings, dict) and settings.keys() & {"baseline", "seeds"}):
        return None
    members: dict[int | str, list[TrialRecord]] = {model: [] for model in step.best}
    for trial in store.trials(step.name):
        key = trial.extras.get(BASELINE_KEY) or trial.extras.get(REPEAT_KEY, trial.id)
        if key in members or key in _BASELINE_NAMES:
            members.setdefault(key, []).append(trial)
    if all(len(trials) == 1 and key in step.best for key, trials in members.items()):
        return None
    if (main := main_metric(members[step.best[0]][0].performance, step.objectives)) is None:
        return None
    metric, way = main
    best, groups = _values(members[step.best[0]], metric), []
    for key, trials in members.items():
        values, failed = _values(trials, metric), sum(trial.status is Status.FAILED for trial in trials)
        if isinstance(key, int):
            groups.append(Group(name=f"model {key}", baseline=None, values=values, failed=failed))
        else:
            judged = judge(best, values, way)
            groups.append(Group(name=_BASELINE_NAMES[key], baseline=key, values=values, failed=failed, **judged))
    return Comparison(metric, groups)


def judge(ours: Sequence[float], theirs: Sequence[float], way: Direction) -> dict[str, Any]:
    """Welch's interval for the difference of the means."""
    if not ours or not theirs:
        return {"verdict": "unknown"}
    gain = (statistics.fmean(ours) - statistics.fmean(theirs)) * (1 if way == "max" else -1) + 0.0
    if min(len(ours), len(theirs)) < 2:
        return {"gain": gain, "verdict": "unknown"}
    from scipy.special import stdtrit

    parts = [(statistics.variance(values) / len(values), len(values) - 1) for values in (ours, theirs)]
    variance, margin = sum(part for part, _ in parts), 0.0
    if variance:
        freedom = 1 / sum((part / variance) ** 2 / degrees for part, degrees in parts)
        margin = float(stdtrit(freedom, (1 + _CONFIDENCE) / 2)) * math.sqrt(variance)
    verdict = "within noise" if abs(gain) <= margin + 1e-12 else "better" if gain > 0 else "worse"
    return {"gain": gain, "margin": margin, "verdict": verdict}


def _values(trials: Sequence[TrialRecord], metric: str) -> list[float]:
    found: Any = (trial.performance.get(metric) for trial in trials if trial.status is Status.FINISHED)
    return [float(value) for value in found if is_finite(value)]
