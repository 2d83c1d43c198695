"""What a trainer reports, as plain metrics that are checked."""

from typing import Any

from vega.errors import TrialFailed
from vega.report.ranking import is_finite
from vega.report.records import Metrics
from vega.storage.plain_data import plain


def as_metrics(values: Any) -> Metrics:
    """Return a trainer's results as plain data; a tensor of one element becomes a number."""
    sized = {name: value.item() if _has_one_element(value) else value for name, value in values.items()}
    return dict(plain(sized))


def require_finite(metrics: Metrics, names: list[str], when: str = "") -> None:
    for name in names:
        if name not in metrics:
            raise TrialFailed(
                f"the trial gave no '{name}', which is an objective; it gave: {', '.join(metrics) or 'nothing'}"
            )
        if not is_finite(metrics[name]):
            raise TrialFailed(f"{name} is {metrics[name]!r}{when}, not a finite number")


def _has_one_element(value: Any) -> bool:
    return hasattr(value, "item") and all(side == 1 for side in getattr(value, "shape", ()))
