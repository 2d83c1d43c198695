"""The step that makes models ready to ship."""

from typing import Any, Literal

from vega.config.binding import Count, build
from vega.config.diagnostics import Diagnostics
from vega.config.node import Node
from vega.errors import RunFailed
from vega.execution.context import CheckContext, StepInfo
from vega.inference.export_folder import ExportSettings, exports_in, folder_name, has_data
from vega.networks.spec import stored_layers
from vega.steps.base import PipeStep
from vega.steps.inputs import check_inputs
from vega.steps.trial_check import check_sections
from vega.storage.files import remove

# Generous, since a budget cannot shorten this step.
_IMPORT_SECONDS, _SECONDS_A_FORM = 1.5, 1.0
_SECONDS_A_MAC, _SECONDS_AN_ITEM, _SECONDS_A_PARAMETER = 6e-11, 2e-5, 1e-7


class ExportPipeStep(PipeStep):
    """Write the best input model, or the first `models`, as a folder with a checked ONNX file, and hand all on."""

    settings_class = ExportSettings

    def __init__(self, name: str | None = None, models: Count | Literal["all"] = 1) -> None:
        super().__init__(name)
        self._count = None if models == "all" else models

    def do(self) -> None:
        from vega.inference.export import export_model  # which imports torch

        context, task = self._context, self.reports.folder
        assert task is not None
        if not self.inputs:
            raise RunFailed("it was handed no model to export")
        output, section = task.step_output(context.name), _data_section(context.info)
        for stale in exports_in(output):
            remove(stale.folder)
        for rank, model in enumerate(self.inputs[: self._count], start=1):
            export = export_model(model, section, output / folder_name(rank), self._settings, context.plugins)
            context.progress.note(f"[{context.name}] model {model.id} is in {export.folder}")

    def estimate_seconds(self) -> float:
        info, settings = self._context.info, self._settings
        trained = next((earlier for earlier in info.upstream if earlier.samples), info)
        items = min(trained.samples.get("val") or trained.samples.get("train", 0) // 10, settings.max_items)
        shape = next((candidate.trained_on for candidate in trained.candidates if candidate.trained_on), {})
        seconds = _IMPORT_SECONDS
        for model in self.inputs[: self._count]:
            described = stored_layers(model.desc, model.fitted_to or shape)
            size = vars(described[1]) if described else model.performance
            macs, parameters = size.get("macs") or 0, size.get("parameters") or 0
            each = _SECONDS_A_FORM + items * (_SECONDS_AN_ITEM + macs * _SECONDS_A_MAC)
            seconds += (each + parameters * _SECONDS_A_PARAMETER) * (1 + settings.onnx + settings.int8)
        return seconds

    @property
    def _settings(self) -> ExportSettings:
        return _read_settings(self._context.section, Diagnostics()) or ExportSettings()

    @classmethod
    def _check(cls, context: CheckContext) -> None:
        from vega.inference.export_validation import plan_scoring

        diagnostics, info, own = context.diagnostics, context.info, context.section["pipe_step"]
        check_sections(context, ["pipe_step", "dataset", "trainer"])
        if (settings := _read_settings(context.section, diagnostics)) and context.reads_data:
            with diagnostics.blaming(own):
                settings.require_packages()
        if (inputs := check_inputs(context)) is None:
            return diagnostics.error(own, "has nothing to export; put it after a training, or give models_folder")
        info.candidates = inputs
        if any(model.weights is None for model in (info.input_models or [])[:1]):
            diagnostics.error(own["models_folder"], "its best model has no weights")
        if info.upstream:
            info.objectives = info.upstream[0].objectives
            if not info.upstream[0].leaves_weights:
                diagnostics.error(own, f"step '{info.input_step}' hands on no weights; put a training between them")
        if not (section := _data_section(info)).given:
            diagnostics.error(
                context.section["dataset"], "is needed to check the export on, since no step before has one"
            )
        elif section is info.section and (plan := plan_scoring(section, {}, diagnostics)) and context.reads_data:
            dry_run = plan.try_on_data(diagnostics, context.cache)
            info.samples, info.digests = dry_run.samples, info.digests | dry_run.digests
        return None


def _read_settings(section: Node, diagnostics: Diagnostics) -> ExportSettings | None:
    others: Any = section["pipe_step"].entries  # the step itself reports unknown keys
    return build(ExportSettings, section["pipe_step"], diagnostics, elsewhere=others)


def _data_section(info: StepInfo) -> Node:
    """The step's own, or else that of the latest step which had data."""
    return next(filter(has_data, (each.section for each in (info, *info.upstream))), Node())
