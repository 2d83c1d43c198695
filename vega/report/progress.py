"""What a run tells whoever watches it."""

import math
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from vega.report.records import SCHEDULE_KEY, Metrics, Status, StepRecord, TimeLeft, TrialRecord

_LEFT_SECONDS = 15  # between lines that give the time left


class Progress:
    """Ignores everything; displays override what they show."""

    def note(self, text: str) -> None: ...

    def warning(self, text: str) -> None: ...

    def task_started(self, folder: Path, log_level: str) -> None: ...

    def step_started(self, step: StepRecord, earlier: Iterable[TrialRecord]) -> None: ...

    def trial_started(self, step: str, trial: TrialRecord) -> None: ...

    def epoch_ended(self, step: str, trial: TrialRecord, metrics: Metrics) -> None: ...

    def trial_ended(self, step: str, trial: TrialRecord) -> None: ...

    def time_left(self, step: str, left: TimeLeft) -> None: ...

    def step_ended(self, step: StepRecord) -> None: ...


class Everyone(Progress):
    """Passes each event on to several displays."""

    def __init__(self, *displays: Progress) -> None:
        for event in (name for name in vars(Progress) if not name.startswith("_")):
            setattr(self, event, self._calling([getattr(display, event) for display in displays]))

    @staticmethod
    def _calling(methods: list[Callable[..., None]]) -> Callable[..., None]:
        def call(*arguments: Any) -> None:
            for method in methods:
                method(*arguments)

        return call


class Lines(Progress):
    """Plain lines, for a pipe or the log. With `brief`, only warnings and failures."""

    def __init__(self, write: Callable[[str], object], brief: bool = False) -> None:
        self._write = write
        self._brief = brief
        self._left_shown = 0.0
        self._errors_seen: dict[tuple[str, str], int] = {}

    def task_started(self, folder: Path, log_level: str) -> None:
        self._brief = self._brief or log_level not in ("debug", "info")

    def note(self, text: str) -> None:
        if not self._brief:
            self._write(printable(text))

    def warning(self, text: str) -> None:
        self._write(printable(text))

    def epoch_ended(self, step: str, trial: TrialRecord, metrics: Metrics) -> None:
        self.note(f"[{step}] trial {trial.id} epoch {trial.epochs}/{trial.total_epochs}: {show_values(metrics)}")

    def trial_ended(self, step: str, trial: TrialRecord) -> None:
        label, settings = (
            f"[{step}] trial {trial.id} {trial.status}",
            f" | {show_hps(trial.hps)}" if trial.hps else "",
        )
        if trial.status is Status.FAILED:
            first = self._errors_seen.setdefault((step, trial.error or ""), trial.id)
            reason = (trial.error or "").partition("\n")[0] if first == trial.id else f"as trial {first} did"
            self.warning(f"{label}: {reason}{settings}")
        else:
            self.note(f"{label} in {show_seconds(trial.seconds)}: {show_values(trial.performance)}{settings}")

    def time_left(self, step: str, left: TimeLeft) -> None:
        if time.time() - self._left_shown > max(_LEFT_SECONDS, left.run / 50):
            self._left_shown = time.time()
            self.note(f"[{step}] {show_left(left)}")

    def step_ended(self, step: StepRecord) -> None:
        self.note(f"[{step.name}] {step.status} after {show_seconds(step.seconds)}")


def shown_metrics(metrics: Metrics) -> Metrics:
    """Leave out what the built-in trainer reports twice over, such as `params` beside `parameters`."""
    metrics = {name: value for name, value in metrics.items() if not name.startswith(SCHEDULE_KEY)}
    repeats = {"params": "parameters", "flops": "macs"}
    return {
        k: v
        for k, v in metrics.items()
        if repeats.get(k, re.sub(r"_top\d+(_std)?$", "", k)) not in metrics.keys() - {k}
    }


def show_values(values: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={show_value(value)}" for name, value in shown_metrics(dict(values)).items())


def show_hps(hps: Mapping[str, Any]) -> str:
    """A space of networks has a key for each entry of a list, and those are shown as one."""
    joined: dict[str, list[str]] = {}
    for key in hps:
        joined.setdefault(re.sub(r"(\.\d+)+$", "", key), []).append(key)
    shown: dict[str, Any] = {}
    for name, keys in joined.items():
        shown |= {name: "/".join(show_value(hps[key]) for key in keys)} if len(keys) > 1 else {keys[0]: hps[keys[0]]}
    return show_values(shown)


def show_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return "n/a" if value is None else str(value)


def show_seconds(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f}s"
    hours, minutes = divmod(int(seconds) // 60, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{int(seconds) % 60:02}s"


def show_left(left: TimeLeft) -> str:
    own = f" ({show_seconds(left.step)} in this step)" if left.run > left.step else ""
    return f"{'about' if left.whole else 'at least'} {show_seconds(left.run)} left{own}"


def show_bytes(size: float) -> str:
    unit = min(max(int(math.log(max(size, 1), 1000)), 1), 4)
    return f"{size / 1000**unit:.{int(size < 10 * 1000**unit)}f} {'kMGT'[unit - 1]}B"


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def printable(text: str) -> str:
    """Keep users' text from steering a terminal."""
    return re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
