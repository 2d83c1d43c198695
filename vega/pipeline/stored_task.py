"""Exporting or predicting with a stored task's model, with the user's plug-ins and the data paths of its run."""

import shlex
from collections.abc import Sequence
from contextlib import chdir
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from vega.config.diagnostics import Diagnostics, suggestion
from vega.config.general import GeneralSettings
from vega.config.limits import Limits
from vega.config.node import Node, Origin
from vega.datasets.base import FIRST
from vega.errors import InputError
from vega.inference import stored_model
from vega.inference.best_model import earlier_test_scores
from vega.inference.export_folder import FORM_KEY, Export, ExportSettings, has_data, is_replaceable, own_section
from vega.pipeline.load import expand_paths, load_plugins, with_data_at
from vega.registry.plugins import Plugin
from vega.registry.scope import Scope, entered
from vega.report.models import Model
from vega.report.records import StepRecord
from vega.report.server import ReportServer
from vega.storage.remote.urls import scheme_of

if TYPE_CHECKING:
    from vega.inference.image_predictions import ImagePredictor
    from vega.inference.predict import Predictor

_MOST_IDS_SHOWN = 30


def import_plugins(names: Sequence[str]) -> tuple[Plugin, ...]:
    """Import the files and modules that `--plugin` names."""
    return load_plugins(Node.of(list(names), Origin("--plugin")), Path.cwd(), Diagnostics())


def open_predictor(model: Path, plugins: Sequence[str] = ()) -> "Predictor | ImagePredictor":
    """Import the plug-ins, and open a stored model or an export for predictions."""
    from vega.inference.predict import Predictor

    import_plugins(plugins)
    return Predictor.open(model)


def export_from_task(
    task_dir: Path,
    folder: Path | None,
    settings: ExportSettings,
    *,
    step_name: str | None = None,
    model_id: int | None = None,
    data: str | None = None,
    plugins: Sequence[str] = (),
) -> Export:
    """Export a model of a stored task. Raises InputError before any work, and RunFailed if the export is wrong."""
    with ReportServer(task_dir) as reports:
        assert reports.folder is not None
        task, step = reports.folder, _step(reports, step_name, needs_a_choice=model_id is None)
        model = _model(reports, step, model_id)
        trial = reports.store.trial(step.name, model.id)
        if trial and settings.end_to_end and not settings.form:  # so that the file costs what the search has said
            settings = replace(settings, form=trial.extras.get(FORM_KEY))
        remarks = earlier_test_scores(reports.store, step.name, model)
        section = own_section(_data_section(reports, step), model.hps)
        run = reports.store.last_run()
    stored_model.require_weights(saved := stored_model.StoredModel.of(model, run))
    folder = (folder or task.export).expanduser().absolute()
    if not is_replaceable(folder):
        raise InputError(f"{folder} holds something other than an export; name another place with -o")
    home, working_directory = (Path(run.get(key) or Path.cwd()) for key in ("home", "working_directory"))
    loaded = import_plugins(plugins)
    stored_model.require_imported(saved, *stored_model.MODEL_KINDS, *stored_model.DATA_KINDS)
    if data:
        section = with_data_at(section, Node(data if scheme_of(data) else str(Path(data).absolute()), Origin("--data")))
    section = section.map_text(lambda text: expand_paths(text, home, task))
    scope = Scope(step.name, {}, general=GeneralSettings(data_preparation=run.get("data_preparation", FIRST)))
    limits = Limits(**(run.get("config", {}).get("general") or {}).get("limits") or {})

    from vega.inference.export import export_model

    try:
        with chdir(working_directory if working_directory.is_dir() else Path.cwd()), entered(scope):
            return export_model(
                model, section, folder, settings, loaded, limits=limits, enforce_limits=False, remarks=remarks
            )
    except InputError as error:
        advice = ""
        if "data_path" in str(error) and not data:
            advice = "\nIf the data has moved, say where with --data."
        elif not plugins and (flags := stored_model.plugin_flags(saved)):  # its dataset or metric may be in them
            advice = f"\nThe task's plug-ins are not run unasked. If you trust them, add {shlex.join(flags)}"
        raise InputError(f"{str(error).removeprefix('error: ')}{advice}") from error
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror or error}") from error


def _step(reports: ReportServer, name: str | None, needs_a_choice: bool) -> StepRecord:
    steps = {step.name: step for step in reports.store.steps()}
    if name is not None and name not in steps:
        raise InputError(f"the task has no step '{name}'{suggestion(name, steps)}")
    if (step := steps[name] if name else reports.final_step()) is None or (needs_a_choice and not step.best):
        who = f"step {name!r} has not" if name else "no step of this task has"
        raise InputError(f"{who} chosen a model yet")
    return step


def _model(reports: ReportServer, step: StepRecord, wanted: int | None) -> Model:
    """Return one of a step's chosen models, or any other of its trials whose weights have been kept."""
    if wanted is None or wanted in step.best:
        return reports.models(step.name)[0 if wanted is None else step.best.index(wanted)]
    assert reports.folder is not None
    task, trials = reports.folder, reports.store.trials(step.name)
    models = (Model.of(trial, task.weights_folder(step.name, trial.id)) for trial in trials)
    kept = {model.id: model for model in models if model.weights and model.desc}
    if wanted not in kept:
        listed = f"; these have them: {', '.join(map(str, list(kept)[:_MOST_IDS_SHOWN]))}" if kept else ""
        raise InputError(f"step '{step.name}' has no model {wanted} with weights{listed}")
    return kept[wanted]


def _data_section(reports: ReportServer, step: StepRecord) -> Node:
    steps = {each.name: each for each in reports.store.steps()}
    source: StepRecord | None = step
    while source:
        section = Node.of(source.basis["config"], Origin(f"step '{source.name}'"))
        if has_data(section):
            return section
        source = steps.get(source.input_step or "")
    raise InputError(f"step '{step.name}' has no data set to check an export on")
