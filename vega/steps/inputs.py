"""Where a step's models and files come from: an earlier step of this task, or somewhere outside it."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from vega.config.attributes import read_mapping
from vega.config.diagnostics import blame, suggestion
from vega.config.node import Node, Origin, flatten, typed
from vega.errors import InputError
from vega.execution.context import UNKNOWN_MODEL, CheckContext, StepContext
from vega.report.models import FITTED_KEY, Model, best_first, find_model, preprocessing_of
from vega.storage.files import file_digest
from vega.storage.layout import TaskFolder
from vega.storage.remote.downloads import with_local_paths
from vega.storage.remote.urls import scheme_of
from vega.trainer.job import Role
from vega.trainer.trial_config import Candidate, inheritable, resolve

FOLDER_KEYS = ("models_folder", "hps_folder")
_MODEL_ZERO = re.compile(r"(.*/(?:model|desc|hps)_)0(\.pth|\.json)")


def check_inputs(context: CheckContext) -> list[Candidate] | None:
    """Return stand-ins for the step's input models, or None if it is a first step without a folder."""
    info, settings = context.info, context.section["pipe_step"]
    named = next((with_local_paths(settings[key], key) for key in FOLDER_KEYS if settings[key].given), None)
    if named is None:
        info.input_step = next(reversed(list(context.earlier)), None)
        if info.input_step is None:
            return None
        info.reads_steps.append(info.input_step)
    elif _can_read_now(named, context):
        with context.diagnostics.blaming(named):
            info.input_models = best_first(Path(named.as_text).absolute())
            if not info.input_models:
                raise InputError(f"{named.as_text} holds no desc_N.json or hps_N.json")
            info.digests["models_folder"] = models_digest(info.input_models)
            return [
                Candidate.of(
                    f"{named.as_text} (model {m.id})", m.hps, m.desc, m.weights, preprocessing_of([m], m.weights)
                )
                for m in info.input_models
            ]
    elif (step := _step_of(named, context.folder)) in context.earlier:
        info.input_step = step
        if Path(named.as_text).resolve() != context.folder.step_output(step or "").resolve():
            context.diagnostics.error(named, f"within this task, models come from {{local_base_path}}/output/{step}")
    if info.input_step is None:
        return [UNKNOWN_MODEL]
    source = context.earlier[info.input_step]
    info.upstream = [source, *source.upstream]
    return source.candidates


def check_files(context: CheckContext) -> tuple[Node, bool]:
    """Return the section with its files read in where that is possible yet, and whether its own network is known."""

    def readable(node: Node) -> bool:
        if not _can_read_now(node, context):
            return False
        if context.reads_data and (path := Path(node.as_text)).is_file():
            context.info.digests[node.origin.path.rpartition(".")[2]] = file_digest(path)[:16]
        return True

    section = _with_local_models(context.section)
    model = section["model"]
    if model["pretrained_model_file"].given:
        readable(model["pretrained_model_file"])
    with context.diagnostics.blaming(section):
        section = _with_files(section, readable, lambda node: find_model(Path(node.as_text)))
    teacher = section["trainer"]["distill"]["teacher"]
    source = _step_of(teacher, context.folder) if teacher.origin in context.info.read_later else None
    if source and not context.earlier[source].leaves_weights:
        context.diagnostics.error(teacher, f"step '{source}' hands on no weights to learn from")
    names_a_file = model["model_desc_file"].given or model["models_folder"].given
    return section, section["model"]["model_desc"].given or not names_a_file


def section_with_files(context: StepContext) -> Node:
    """Return the section with its files read in, now that the earlier steps have written theirs."""

    def best_in(node: Node) -> Model:
        path, task = Path(node.as_text), context.reports.folder
        step = task and _step_of(node, task)
        is_its_own = task and path.resolve().parent in (task.output.resolve(), task.workers.resolve())
        return context.reports.models(step)[0] if step and is_its_own else find_model(path)

    def readable(node: Node) -> bool:
        """A simulated step does without what earlier steps are still to write."""
        return context.reports.folder is not None or node.origin not in context.info.read_later

    def renumbered(text: str) -> str:
        """Vega's first training is model 0, and ours is not."""
        task, found = context.reports.folder, _MODEL_ZERO.fullmatch(text)
        step = _step_of(Node(text), task) if task and found and not Path(text).exists() else None
        return f"{found[1]}{context.reports.models(step)[0].id}{found[2]}" if found and step else text

    return _with_files(_with_local_models(context.section).map_text(renumbered), readable, best_in)


def going_on_from(section: Node, earlier: Candidate) -> Node:
    """A search or sweep without a network of its own goes on from the best model before it."""
    if section["model"]["model_desc"].given or earlier.desc is None or not earlier.desc.given:
        return section
    return resolve(section, earlier, Role.TRAIN).section.with_path("model.model_desc", earlier.desc)


def going_on_from_best(context: StepContext, section: Node) -> tuple[StepContext, Node]:
    if not context.inputs or not (best := context.inputs[0]).desc or section["model"]["model_desc"].given:
        return context, section
    section = going_on_from(section, Candidate.of(f"model {best.id}", best.hps, best.desc))
    return replace(context, inherited_hps=inheritable(best.hps)), section


def models_digest(models: Iterable[Model]) -> str:
    facts = [(m.id, m.desc, m.hps, m.weights and file_digest(m.weights)) for m in models]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]


def _with_local_models(section: Node) -> Node:
    """The driver reads these files, or passes them on. Data is left to each node."""
    return section.with_entries(
        {key: with_local_paths(section[key], key) for key in ("model", "trainer") if key in section}
    )


def _with_files(section: Node, readable: Callable[[Node], bool], best_in: Callable[[Node], Model]) -> Node:
    model, hps_file = section["model"], typed(section["trainer"])["hps_file"]
    desc_file = next((model[key] for key in ("models_folder", "model_desc_file") if model[key].given), None)
    if desc_file and not model["model_desc"].given and readable(desc_file):
        with blame(desc_file):
            path = Path(desc_file.as_text)
            desc = Node.of(best_in(desc_file).desc if path.is_dir() else read_mapping(path), Origin(str(path)))
        section = section.with_path("model.model_desc", desc.without(FITTED_KEY))
    if hps_file.given and readable(hps_file):
        with blame(hps_file):
            path = Path(hps_file.as_text)
            hps = best_in(hps_file).hps if path.is_dir() else flatten(read_mapping(path))
        section = resolve(section, Candidate.of(str(path), hps, {}), Role.TRAIN).section
    if isinstance((teacher := section["trainer"]["distill"]["teacher"]).value, str) and readable(teacher):
        with blame(teacher):
            path = Path(teacher.as_text)
            if (weights := (best_in(teacher) if path.is_dir() else find_model(path)).weights) is None:
                raise InputError(f"{path} has no weights to learn from")
        section = section.with_path("trainer.distill.teacher", Node(str(weights.absolute()), teacher.origin))
    return section


def _can_read_now(node: Node, context: CheckContext) -> bool:
    """Tell whether a path can be read before step one, and report it if it never can."""
    diagnostics = context.diagnostics
    if scheme_of(node.as_text):  # a check downloads nothing
        return False
    if (step := _step_of(node, context.folder)) is not None:
        if step in context.earlier:
            context.info.reads_steps.append(step)
            context.info.read_later.append(node.origin)
        else:
            diagnostics.error(
                node, f"'{step}' is not an earlier step of this pipeline{suggestion(step, context.earlier)}"
            )
        return False
    if Path(node.as_text).exists():
        return True
    (diagnostics.error if context.reads_data else diagnostics.warn)(
        node, f"{Path(node.as_text).absolute()} does not exist"
    )
    return False


def _step_of(node: Node, folder: TaskFolder) -> str | None:
    """Return the step whose results a path in this task's folder stands for."""
    path = Path(node.as_text).resolve()
    for parent in (folder.output.resolve(), folder.workers.resolve()):
        if parent in path.parents:
            return path.relative_to(parent).parts[0]
    return None
