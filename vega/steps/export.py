"""The step that exports models for deployment, as safetensors and ONNX files."""

from collections.abc import Sequence
from typing import Literal

from vega.config.binding import Count
from vega.config.diagnostics import Diagnostics
from vega.config.node import Node
from vega.errors import RunFailed
from vega.execution.context import CheckContext, StepInfo
from vega.inference.best_model import earlier_test_scores
from vega.inference.export_folder import ExportSettings, exports_in, folder_name, is_replaceable
from vega.models.base import names_an_estimator
from vega.problems.choice import PROBLEM_KEY
from vega.steps import shipping
from vega.steps.base import PipeStep
from vega.storage.files import remove

# The forecast of an export. It is generous, since a budget can shorten only its checks.
_START_SECONDS, _SECONDS_A_FORMAT, _TRACING_SECONDS, _SECONDS_A_PARAMETER = 0.5, 0.3, 2.0, 5e-8
_TRACING_A_PARAMETER = 4e-7
_TRANSFORMER_SECONDS = 4.0  # an estimator's size is not known beforehand, and one for text may be large


class ExportPipeStep(PipeStep):
    """Write the best input model, or the first `models`, as a folder with a checked ONNX file, and hand all on."""

    settings_class = ExportSettings

    def __init__(self, name: str | None = None, models: Count | Literal["all"] = 1, ship: bool | None = None) -> None:
        super().__init__(name)
        self._count = None if models == "all" else models
        self._ships = ship

    def do(self) -> None:
        from vega.inference.export import copy_export, export_model  # which imports torch

        context, task, settings = self._context, self.reports.folder, self._settings
        assert task is not None
        if not self.inputs:
            raise RunFailed("it was handed no model to export")
        output, section = task.step_output(context.name), shipping.data_section(context.info)
        for stale in exports_in(output):
            remove(stale.folder)
        models = self.inputs[: self._count]
        for rank, model in enumerate(models, start=1):
            remarks = earlier_test_scores(self.reports.store, context.info.inputs.step, model)
            folder, limits = output / folder_name(rank), context.general.limits
            seconds = context.seconds_left() / (len(models) - rank + 1)
            export = export_model(
                model, section, folder, settings, context.plugins, limits=limits, remarks=remarks, seconds=seconds
            )
            if rank == 1 and self._ships_its_best:
                if not is_replaceable(task.export):
                    raise RunFailed(f"{task.export} holds something other than an export; move that away, and resume")
                export = copy_export(export, task.export)
            context.progress.note(f"[{context.name}] model {model.id} is in {export.folder}")

    def estimate_seconds(self) -> float:
        info, settings = self._context.info, self._settings
        items = min(shipping.sample_counts(info)["val"], settings.items)
        # Estimators have their graphs, and their step has imported all that an export needs.
        are_graphs = all(model.desc and names_an_estimator(Node.of(model.desc)) for model in self.inputs)
        seconds, formats = 0.0 if are_graphs else _START_SECONDS, 1 + sum([settings.onnx, settings.int8])
        if are_graphs and any((each.preprocessing or {}).get("texts") for each in info.outputs):
            seconds += _TRANSFORMER_SECONDS
        for model in self.inputs[: self._count]:
            size = shipping.likely_size(model, info)
            each = _SECONDS_A_FORMAT + items * shipping.inference_seconds(size) + size.parameters * _SECONDS_A_PARAMETER
            is_traced = settings.onnx and model.desc and not size.layers and not names_an_estimator(Node.of(model.desc))
            seconds += each * formats + (
                _TRACING_SECONDS + size.parameters * _TRACING_A_PARAMETER if is_traced else 0.0
            )
        return seconds

    def _stored_bytes(self, weights: Sequence[float]) -> float:
        settings = self._settings
        exported = [*weights[: self._count], *(weights[:1] if self._ships_its_best else ())]
        return sum(weights) + sum(exported) * (1 + settings.onnx + settings.int8 / 4)

    @property
    def _ships_its_best(self) -> bool:
        return self._settings.end_to_end if self._ships is None else self._ships

    @property
    def _settings(self) -> ExportSettings:
        return shipping.read_settings(ExportSettings, self._context.section)

    @classmethod
    def _check(cls, context: CheckContext) -> StepInfo:
        own, limits = context.section["pipe_step"], context.general.limits
        errors = context.diagnostics.error_count
        settings = shipping.read_settings(ExportSettings, context.section, context.diagnostics)
        info = shipping.check_step(context, "export")
        if context.diagnostics.error_count > errors:
            return info
        if not settings.onnx and (limits.size or limits.latency):
            context.diagnostics.error(own["onnx"], "general.limits are on the ONNX file, so that must be written")
        if settings.end_to_end:
            _check_end_to_end(context, info)
        if settings.form not in (None, "float32"):
            shipping.require_networks(context, info)
        is_quantized = any(shipping.is_of_type(each.section, "QuantizePipeStep") for each in info.inputs.upstream)
        if not (is_quantized or info.inputs.models):  # a stored model may be quantized too
            shipping.check_limits(context, info, settings.form or "float32")
        return info


def _check_end_to_end(context: CheckContext, info: StepInfo) -> None:
    """Refuse data, transforms and problems that cannot be written in ONNX, as far as the data has been read."""
    from vega.inference.end_to_end import EndToEnd
    from vega.inference.export_validation import plan_scoring

    known = [model.fitted_to for model in info.inputs.models if model.fitted_to.get("preprocessing")]
    if tried := [candidate for candidate in info.outputs if candidate.trained_on]:
        plan = plan_scoring(
            shipping.data_section(info), {key: node.plain() for key, node in tried[0].hps.items()}, Diagnostics()
        )
        problem = {PROBLEM_KEY: plan.data.problem.to_json()} if plan and plan.data.problem else {}
        known += [{**(each.trained_on or {}), "preprocessing": each.preprocessing, **problem} for each in tried]
    with context.diagnostics.blaming(context.section["pipe_step"]["end_to_end"]):
        for fitted_to in known:
            EndToEnd.of(fitted_to)
