"""The figures with which the page opens."""

from dataclasses import dataclass
from typing import Any

from vega.report.ranking import is_finite
from vega.report.text import show_bytes, show_value, shown_metrics
from vega.results.answer import Answer
from vega.results.export_folder import ONNX

_FRACTIONS = ("accuracy", "top_")
_COSTS = ("parameters", "macs", "latency")
_MOST_FURTHER = 12


@dataclass(frozen=True)
class Figure:
    value: str
    name: str
    detail: str = ""


def main_figures(answer: Answer) -> list[Figure]:
    performance, found = answer.model.performance, []
    if (main := answer.main_metric) in performance and main:
        split = "" if main.startswith("test_") or not answer.model.fitted_to else "on validation data"
        found.append(Figure(show_metric(main, performance[main]), main.replace("test_", "test ", 1), split))
    if is_finite(parameters := performance.get("parameters")):
        macs = performance.get("macs")
        found.append(Figure(f"{parameters:,}", "parameters", f"{macs:,} MACs" if is_finite(macs) else ""))
    if answer.export and (onnx := answer.export.card["files"].get(ONNX)):
        found.append(Figure(show_bytes(onnx["bytes"]), "size", "of the ONNX file"))
    elif answer.model.weights:
        found.append(Figure(show_bytes(answer.model.weights.stat().st_size), "size", "of the weights"))
    if latency := answer.latency:
        found.append(Figure(f"{latency[0]:.3g} ms", "latency", latency[1]))
    return found


def further_metrics(answer: Answer) -> dict[str, str]:
    """The test split's first."""
    metrics = shown_metrics(answer.model.performance)
    names = sorted(metrics.keys() - {answer.main_metric, *_COSTS}, key=lambda n: (not n.startswith("test_"), n))
    return {name: show_metric(name, metrics[name]) for name in names[:_MOST_FURTHER]}


def show_metric(name: str, value: Any) -> str:
    is_fraction = name.removeprefix("test_").startswith(_FRACTIONS) and isinstance(value, float) and 0 <= value <= 1
    return f"{value:.2%}" if is_fraction else f"{value:,}" if type(value) is int else show_value(value)[:80]
