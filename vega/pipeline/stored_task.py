"""Exporting or predicting with a stored task's model, with the user's plug-ins and the data paths of its run."""

import shlex
from collections.abc import Sequence
from contextlib import chdir
from pathlib import Path
from typing import TYPE_CHECKING

from vega.config.diagnostics import Diagnostics, suggestion
from vega.config.general import GeneralSettings
from vega.config.node import Node, Origin
from vega.datasets.base import FIRST
from vega.errors import InputError
from vega.inference import stored_model
from vega.inference.export_folder import CONTENTS, DRAFT, Export, ExportSettings, has_data, own_section
from vega.pipeline.load import expand_paths, load_plugins, with_data_at
from vega.registry.plugins import Plugin
from vega.registry.scope import Scope, entered
from vega.report.models import Model
from vega.report.records import StepRecord
from vega.report.server import ReportServer
from vega.storage.remote.urls import scheme_of

if TYPE_CHECKING:
    from vega.inference.predict import Predictor


def import_plugins(names: Sequence[str]) -> tuple[Plugin, ...]:
    """Import the files and modules that `--plugin` names."""
    return load_plugins(Node.of(list(names), Origin("--plugin")), Path.cwd(), Diagnostics())


def open_predictor(model: Path, plugins: Sequence[str] = ()) -> "Predictor":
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
    settings.require_packages()
    with ReportServer(task_dir) as reports:
        assert reports.folder is not None
        task, step = reports.folder, _step(reports, step_name)
        model = _model(reports, step, model_id)
        section = own_section(_data_section(reports, step), model.hps)
        run = reports.store.last_run()
    stored_model.require_weights(saved := stored_model.StoredModel.of(model, run))
    folder = (folder or task.export).expanduser().absolute()
    is_taken = folder.is_dir() and any(path.name != DRAFT for path in folder.iterdir())
    if folder.is_file() or (is_taken and not _is_only_an_export(folder)):
        raise InputError(f"{folder} holds something other than an export; name another place with -o")
    home, working_directory = (Path(run.get(key) or Path.cwd()) for key in ("home", "working_directory"))
    loaded = import_plugins(plugins)
    stored_model.require_imported(saved, *stored_model.MODEL_KINDS, *stored_model.DATA_KINDS)
    if data:
        section = with_data_at(section, Node(data if scheme_of(data) else str(Path(data).absolute()), Origin("--data")))
    section = section.map_text(lambda text: expand_paths(text, home, task))
    scope = Scope(step.name, {}, general=GeneralSettings(data_preparation=run.get("data_preparation", FIRST)))

    from vega.inference.export import export_model

    try:
        with chdir(working_directory if working_directory.is_dir() else Path.cwd()), entered(scope):
            return export_model(model, section, folder, settings, loaded)
    except InputError as error:
        advice = ""
        if "data_path" in str(error) and not data:
            advice = "\nIf the data has moved, say where with --data."
        elif not plugins and (flags := stored_model.plugin_flags(saved)):  # its dataset or metric may be in them
            advice = f"\nThe task's plug-ins are not run unasked. If you trust them, add {shlex.join(flags)}"
        raise InputError(f"{str(error).removeprefix('error: ')}{advice}") from error
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror or error}") from error


def _is_only_an_export(folder: Path) -> bool:
    try:
        Export.read(folder)
    except InputError:
        return False
    return {path.name for path in folder.iterdir()} <= {*CONTENTS, DRAFT}


def _step(reports: ReportServer, name: str | None) -> StepRecord:
    steps = {step.name: step for step in reports.store.steps()}
    if name is not None and name not in steps:
        raise InputError(f"the task has no step '{name}'{suggestion(name, steps)}")
    if (step := steps[name] if name else reports.final_step()) is None or not step.best:
        who = f"step {name!r} has not" if name else "no step of this task has"
        raise InputError(f"{who} chosen a model yet")
    return step


def _model(reports: ReportServer, step: StepRecord, wanted: int | None) -> Model:
    if wanted is not None and wanted not in step.best:
        raise InputError(f"step '{step.name}' has no model {wanted}{suggestion(str(wanted), map(str, step.best))}")
    return reports.models(step.name)[0 if wanted is None else step.best.index(wanted)]


def _data_section(reports: ReportServer, step: StepRecord) -> Node:
    steps = {each.name: each for each in reports.store.steps()}
    source: StepRecord | None = step
    while source:
        section = Node.of(source.basis["config"], Origin(f"step '{source.name}'"))
        if has_data(section):
            return section
        source = steps.get(source.input_step or "")
    raise InputError(f"step '{step.name}' has no data set to check an export on")
