"""The result that `vega.compress` returns."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from vega.compression.algorithms import KEPT_LAYERS_KEY, WHOLE_KEY
from vega.html_report.summary import summary_html
from vega.inference.stored_model import StoredModel, load_module
from vega.pipeline.result import FitResult
from vega.report.answer import show_cost
from vega.report.server import ReportServer
from vega.storage.files import nearby

if TYPE_CHECKING:
    import polars as pl
    from torch import nn

ORIGINAL, PRUNE = "original", "prune"  # the steps that are read


@dataclass(frozen=True, kw_only=True, repr=False)
class CompressResult(FitResult):
    """The outcome of `vega.compress`: the smaller module, besides its file and all else that a `FitResult` has."""

    model: "nn.Module"
    kept_layers: dict[str, str]  # why each layer that cannot be narrowed keeps its outputs
    points: list[dict[str, Any]]  # the rows of `curve`

    @classmethod
    def of(cls, reports: ReportServer) -> "CompressResult":
        """Read the result of a task of `vega.compress`. Its network must be registered."""
        fit = FitResult.of(reports)
        metric, pruned = fit.metric or "score", fit.steps[PRUNE].trials

        def point(stage: str, performance: dict[str, Any]) -> dict[str, Any]:
            costs = {"size": performance.get("file_bytes"), "latency": performance.get("file_latency")}
            return {"stage": stage, metric: performance.get(metric), "parameters": performance["parameters"], **costs}

        whole = fit.steps[ORIGINAL].models[0].performance | pruned[0].extras[WHOLE_KEY]
        shipped = {metric: fit.score, "parameters": fit.parameters, "file_bytes": fit.size, "file_latency": fit.latency}
        by_size = sorted(pruned, key=lambda trial: -trial.performance["parameters"])
        points = [point("original", whole), *(point("pruned", trial.performance) for trial in by_size)]
        return cls(
            **vars(fit),
            model=load_module(StoredModel.of(fit.best)),
            kept_layers=pruned[0].extras[KEPT_LAYERS_KEY],
            points=[*points, point("shipped", shipped)],
        )

    @property
    def curve(self) -> "pl.DataFrame":
        """The trade: the original, some pruned networks before any fine-tuning, and the file that is shipped."""
        import polars as pl

        return pl.DataFrame(self.points)

    def table(self) -> tuple[str, list[str], list[list[object]]]:
        """Return the curve as a title, headers and rows for people to read."""
        stages = {"pruned": "pruned, not fine-tuned"}
        rows = [
            [stages.get(stage, stage), score, parameters, show_cost("size", size), show_cost("latency", latency)]
            for stage, score, parameters, size, latency in map(dict.values, self.points)
        ]
        headers = ["", f"validation {self.metric}", "parameters", "size", "latency"]
        return f"Ship this file: {nearby(self.onnx)}", headers, rows

    def _repr_html_(self) -> str:
        return summary_html(*self.table(), self._places)
