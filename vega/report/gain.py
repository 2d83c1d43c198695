"""What a step's best model gains over its baselines, and whether that is more than noise."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from vega.config.node import Node
from vega.config.reader import as_number
from vega.report.ranking import is_finite, main_metric
from vega.report.records import BASELINE_KEY, REPEAT_KEY, Direction, Status, StepRecord, TrialRecord
from vega.report.store import RecordStore
from vega.report.text import counted, show_value

Verdict = Literal["better", "worse", "within noise", "unknown"]
_CONFIDENCE = 0.95
_LONGEST_CAUSE = 200
_BASELINE_NAMES = {"own": "the file's own model", "random": "random picks from the space"}


@dataclass(frozen=True, kw_only=True)
class Group:
    """The scores of one model trained with several seeds, or of one kind of baseline, for a comparison."""

    name: str
    baseline: str | None
    values: list[float]
    failed: int  # the trainings that gave no value, whether they failed, gave NaN or had no time to run
    cause: str | None = None  # why the first of those gave none
    gain: float | None = None  # of the best model over this baseline; above 0 is better
    margin: float | None = None  # half the width of the gain's confidence interval
    verdict: Verdict | None = None
    best_failures: str | None = None  # if trainings of the model that this baseline is compared with have failed

    def failures(self, whose: str) -> str:
        """Say how many of the trainings failed, and why the first did. `whose` is a word such as "its"."""
        return f"{self.failed} of {whose} {counted(self.failed + len(self.values), 'training')} failed ({self.cause})"

    @property
    def summary(self) -> str:
        """The mean and standard deviation of the values, with their number, as text."""
        failures = f", {self.failed} failed" if self.failed else ""
        if not self.values:
            return f"no result{failures}"
        spread = f" ± {statistics.stdev(self.values):.2g}" if len(self.values) > 1 else ""
        mean = show_value(statistics.fmean(self.values))
        return f"{mean}{spread} ({counted(len(self.values), 'training')}{failures})"

    @property
    def sentence(self) -> str:
        """A sentence that says whether the best model beats this baseline by more than noise."""
        failures = self.failures("its") if self.failed else self.best_failures
        if self.gain is None:
            reason = failures or "the metric has no value, or no known direction"
            return f"Against {self.name}, there is no verdict: {reason}."
        gain = f"Against {self.name}, the gain is {self.gain:+.3g}"
        if self.margin is not None:
            gain += f" ± {self.margin:.2g} ({_CONFIDENCE:.0%} interval)"
        if failures:
            return f"{gain}, but that is no verdict: {failures}, and the gain is over the others alone."
        if self.margin is None:
            return f"{gain}. A single training cannot tell that from noise; set pipe_step.seeds to 3 or more."
        endings = {"better": "the search was worth it", "worse": "the baseline is better"}
        return f"{gain}: {endings.get(self.verdict or '', 'that is within noise')}."


@dataclass(frozen=True)
class Comparison:
    """A step's models and baselines side by side, in one metric."""

    metric: str
    groups: list[Group]  # the best model's first

    @property
    def baselines(self) -> list[Group]:
        """The groups that the best model is compared with."""
        return [group for group in self.groups if group.baseline]

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Comparison":
        """Read a comparison back from the form that `vega status --json` gives it."""
        return cls(stored["metric"], [Group(**group) for group in stored["groups"]])


def comparison_of(store: RecordStore, step: StepRecord) -> Comparison | None:
    """Compare a step's best model, chosen on validation data, with its baselines or over its seeds, if it has any."""
    settings = step.basis.get("config", {}).get("pipe_step")
    if not (step.best and isinstance(settings, dict) and settings.keys() & {"baseline", "seeds"}):
        return None
    seeds = int(as_number(settings.get("seeds")) or 1)
    named = {item.as_text.strip().lower() for item in Node.of(settings.get("baseline")).items}
    if seeds == 1 and not named:
        return None
    members: dict[int | str, list[TrialRecord]] = {model: [] for model in step.best}
    for trial in store.trials(step.name):
        key = trial.extras.get(BASELINE_KEY) or trial.extras.get(REPEAT_KEY, trial.id)
        if key in members or key in _BASELINE_NAMES:
            members.setdefault(key, []).append(trial)
    members |= {kind: [] for kind in _BASELINE_NAMES if kind in named and kind not in members}  # none of them began
    if (main := main_metric(members[step.best[0]][0].performance, step.objectives)) is None:
        return None
    metric, way = main
    groups = [_group(key, trials, metric, seeds) for key, trials in members.items()]
    return Comparison(metric, [judge(group, groups[0], way) if group.baseline else group for group in groups])


def _group(key: int | str, trials: Sequence[TrialRecord], metric: str, planned: int) -> Group:
    values, causes = [], []
    for trial in trials:
        if trial.status is Status.FINISHED and is_finite(trial.performance.get(metric)):
            values.append(float(trial.performance[metric]))
        else:
            error = (trial.error or f"it gave no finite {metric}").partition("\n")[0]
            causes.append(f"trial {trial.id}: {error[:_LONGEST_CAUSE]}")
    causes += ["it was never started"] * (planned - len(trials))
    name, baseline = (f"model {key}", None) if isinstance(key, int) else (_BASELINE_NAMES[key], key)
    return Group(name=name, baseline=baseline, values=values, failed=len(causes), cause=next(iter(causes), None))


def judge(baseline: Group, best: Group, way: Direction | None) -> Group:
    """Return `baseline` with the best model's gain over it, that gain's 95% margin (Welch), and a verdict."""
    best_failures = best.failures("the best model's") if best.failed else None
    judged = replace(baseline, verdict="unknown", best_failures=best_failures)
    if not (way and best.values and baseline.values):
        return judged
    ours, theirs = statistics.fmean(best.values), statistics.fmean(baseline.values)
    gain = ours - theirs if way == "max" else theirs - ours
    if min(len(best.values), len(baseline.values)) < 2:
        return replace(judged, gain=gain)
    margin = _welch_margin(best.values, baseline.values)
    if best.failed or baseline.failed:  # what is missing could have turned the result either way
        return replace(judged, gain=gain, margin=margin)
    winner: Verdict = "better" if gain > 0 else "worse"
    return replace(judged, gain=gain, margin=margin, verdict="within noise" if abs(gain) <= margin + 1e-12 else winner)


def _welch_margin(*samples: Sequence[float]) -> float:
    """Return half the width of Welch's confidence interval for the difference of two samples' means."""
    from scipy.special import stdtrit

    parts = [(statistics.variance(values) / len(values), len(values) - 1) for values in samples]
    if not (variance := sum(part for part, _ in parts)):
        return 0.0
    freedom = 1 / sum((part / variance) ** 2 / degrees for part, degrees in parts)
    return float(stdtrit(freedom, (1 + _CONFIDENCE) / 2)) * math.sqrt(variance)
