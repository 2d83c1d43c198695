"""Formatting numbers, durations and tables as text for the terminal, the log and the HTML report."""

import math
import re
from collections.abc import Mapping, Sequence

from vega.report.records import SCHEDULE_KEY, Metrics, TimeLeft

_FRACTIONS = ("accuracy", "balanced_accuracy", "top_", "mean_ap", "miou", "iou_", "map50")


def shown_metrics(metrics: Metrics) -> Metrics:
    """Return metrics for display, without duplicates such as `params` when `parameters` is there too."""
    metrics = {name: value for name, value in metrics.items() if not name.startswith(SCHEDULE_KEY)}
    if metrics.keys() & {"miou", "test_miou"}:  # the report has a table of the classes
        metrics = {name: value for name, value in metrics.items() if not re.fullmatch(r"(test_)?iou_\d+", name)}
    repeats = {"params": "parameters", "flops": "macs"}
    originals = {name: repeats.get(name, re.sub(r"_top\d+(_std)?$", "", name)) for name in metrics}
    return {name: metrics[name] for name, original in originals.items() if original == name or original not in metrics}


def show_values(values: Mapping[str, object]) -> str:
    """Return values on one line, as in `loss=0.25 accuracy=0.9`."""
    return " ".join(f"{name}={show_value(value)}" for name, value in shown_metrics(dict(values)).items())


def shown_hps(hps: Mapping[str, object]) -> dict[str, object]:
    """Return hyperparameters for display, with a list of transforms as a short text such as `Resize(96x96)>Cutout`."""
    shown = shown_metrics(dict(hps))
    for key, value in shown.items():
        if key.endswith("transforms") and isinstance(value, list):
            shown[key] = ">".join(map(_show_transform, value))
    return shown


def resized_to(transforms: object) -> str | None:
    """Return the size that the first `Resize` in a list of transforms gives, as in `96x96`."""
    for name, arguments in map(_transform_parts, transforms if isinstance(transforms, list) else ()):
        size = arguments.get("size") if isinstance(arguments, dict) else arguments
        if name == "Resize" and size:
            return "x".join(map(str, size)) if isinstance(size, list) else str(size)
    return None


def _show_transform(entry: object) -> str:
    size = resized_to([entry])
    return _transform_parts(entry)[0] + (f"({size})" if size else "")


def _transform_parts(entry: object) -> tuple[str, object]:
    """Return the name and the arguments of a transform, in any of the ways in which a file may write one."""
    if isinstance(entry, dict) and "type" in entry:
        return str(entry["type"]), entry.get("params", entry)
    if isinstance(entry, dict) and len(entry) == 1:
        return next((str(name), arguments) for name, arguments in entry.items())
    return str(entry), None


def show_hps(hps: Mapping[str, object]) -> str:
    """Return hyperparameters on one line. The keys for the entries of one list are joined, as in `widths=8/16`."""
    hps = shown_hps(hps)
    joined: dict[str, list[str]] = {}
    for key in hps:
        joined.setdefault(re.sub(r"(\.\d+)+$", "", key), []).append(key)
    shown: dict[str, object] = {}
    for name, keys in joined.items():
        shown |= {name: "/".join(show_value(hps[key]) for key in keys)} if len(keys) > 1 else {keys[0]: hps[keys[0]]}
    return show_values(shown)


def show_value(value: object) -> str:
    """Return a value as text: a float with four significant digits, and None as `n/a`."""
    if isinstance(value, float):
        return f"{value:.4g}"
    return "n/a" if value is None else str(value)


def is_fraction(metric: str, value: object) -> bool:
    """Tell whether a metric's value is the share that a model gets right, so that the rest is its error."""
    name = metric.removeprefix("test_")
    return (name.startswith(_FRACTIONS) or name == "map") and isinstance(value, float) and 0 <= value <= 1


def show_metric(metric: str, value: object) -> str:
    """Return a metric's value as text, in percent for an accuracy."""
    if is_fraction(metric, value):
        return f"{value:.2%}"
    if isinstance(value, float) and 1e3 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value:,}" if type(value) is int else show_value(value)[:80]


def show_seconds(seconds: float) -> str:
    """Return a duration as text, such as `4.2s`, `3m07s` or `2h05m`."""
    if seconds < 60:
        return f"{seconds:.1f}s"
    hours, minutes = divmod(int(seconds) // 60, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{int(seconds) % 60:02}s"


def show_left(left: TimeLeft) -> str:
    """Return the time left as text, such as `about 3m07s left`."""
    own = f" ({show_seconds(left.step)} in this step)" if left.run > left.step else ""
    return f"{'about' if left.whole else 'at least'} {show_seconds(left.run)} left{own}"


def show_bytes(size: float) -> str:
    """Return a size as text, such as `1.5 MB`."""
    unit = min(max(int(math.log(max(size, 1), 1000)), 1), 4)
    decimals = 1 if size < 10 * 1000**unit else 0
    return f"{size / 1000**unit:.{decimals}f} {'kMGT'[unit - 1]}B"


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return the rows of a table as indented lines, with their columns lined up."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def printable(text: str) -> str:
    """Escape control characters, so that users' text cannot steer a terminal."""
    return re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def counted(number: int, noun: str) -> str:
    """Return a number with its noun, as in `1 trial` or `1,000 trials`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
