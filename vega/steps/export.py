"""The step that exports models for deployment, as safetensors and ONNX files."""

from dataclasses import replace
from typing import Literal

from vega.config.binding import Count, build
from vega.config.diagnostics import Diagnostics
from vega.config.node import Node
from vega.errors import RunFailed
from vega.execution.context import CheckContext, DataInfo, StepInfo
from vega.inference.export_folder import ExportSettings, exports_in, folder_name, has_data
from vega.networks.spec import stored_layers
from vega.steps.base import PipeStep
from vega.steps.inputs import check_inputs
from vega.steps.trial_check import check_sections
from vega.storage.files import remove

# The forecast of an export. It is generous, since a budget cannot shorten this step.
_IMPORT_SECONDS, _SECONDS_A_FORMAT = 1.5, 1.0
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
        trained = next((earlier for earlier in info.inputs.upstream if earlier.data.samples), info)
        samples = trained.data.samples
        items = min(samples.get("val") or samples.get("train", 0) // 10, settings.max_items)
        shape = next((model.trained_on for model in trained.outputs if model.trained_on), {})
        seconds, formats = _IMPORT_SECONDS, 1 + sum([settings.onnx, settings.int8])
        for model in self.inputs[: self._count]:
            described = stored_layers(model.desc, model.fitted_to or shape)
            size = vars(described[1]) if described else model.performance
            macs, parameters = size.get("macs") or 0, size.get("parameters") or 0
            each = _SECONDS_A_FORMAT + items * (_SECONDS_AN_ITEM + macs * _SECONDS_A_MAC)
            seconds += (each + parameters * _SECONDS_A_PARAMETER) * formats
        return seconds

    @property
    def _settings(self) -> ExportSettings:
        return _read_settings(self._context.section, Diagnostics()) or ExportSettings()

    @classmethod
    def _check(cls, context: CheckContext) -> StepInfo:
        from vega.inference.export_validation import plan_scoring

        diagnostics, own = context.diagnostics, context.section["pipe_step"]
        check_sections(context, ["pipe_step", "dataset", "trainer"])
        if (settings := _read_settings(context.section, diagnostics)) and context.reads_data:
            with diagnostics.blaming(own):
                settings.require_packages()
        if not (inputs := check_inputs(context)).candidates:
            diagnostics.error(own, "has nothing to export; put it after a training, or give models_folder")
            return StepInfo(section=context.section)
        if inputs.models and inputs.models[0].weights is None:
            diagnostics.error(own["models_folder"], "its best model has no weights")
        source = inputs.upstream[0] if inputs.upstream else StepInfo()
        if not source.leaves_weights:
            diagnostics.error(own, f"step '{inputs.step}' hands on no weights; put a training between them")
        info = StepInfo(section=context.section, inputs=inputs, objectives=source.objectives, outputs=inputs.candidates)
        if not (section := _data_section(info)).given:
            diagnostics.error(info.section["dataset"], "is needed to check the export on, since no step before has one")
        elif section is info.section and (plan := plan_scoring(section, {}, diagnostics)) and context.reads_data:
            dry_run = plan.try_on_data(diagnostics, context.cache)
            return replace(info, data=DataInfo(samples=dry_run.samples, digests=dry_run.digests))
        return info


def _read_settings(section: Node, diagnostics: Diagnostics) -> ExportSettings | None:
    others = section["pipe_step"].entries  # the step itself reports unknown keys
    return build(ExportSettings, section["pipe_step"], diagnostics, elsewhere=others)


def _data_section(info: StepInfo) -> Node:
    """Return the section of the step itself if it has data, or else that of the latest step which had."""
    return next(filter(has_data, (each.section for each in (info, *info.inputs.upstream))), Node())
