"""Where a step's models and files come from: an earlier step of this task, or somewhere outside it."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from vega.config.attributes import read_mapping
from vega.config.diagnostics import blame, suggestion
from vega.config.dialect import where_to_get_weights
from vega.config.node import Node, Origin, flatten, typed
from vega.errors import InputError
from vega.execution.context import UNKNOWN_MODEL, CheckContext, InputInfo, StepContext
from vega.report.models import FITTED_KEY, Model, best_first, find_model, preprocessing_of
from vega.storage.files import file_digest
from vega.storage.layout import TaskFolder
from vega.storage.remote.downloads import with_local_paths
from vega.storage.remote.urls import scheme_of
from vega.trainer.job import Role
from vega.trainer.lineage import lineage_of
from vega.trainer.trial_config import Candidate, inheritable, resolve

FOLDER_KEYS = ("models_folder", "hps_folder")
_MODEL_ZERO = re.compile(r"(.*/(?:model|desc|hps)_)0(\.pth|\.json)")


def check_inputs(context: CheckContext) -> InputInfo:
    """Find where a step's models come from: the folder that `pipe_step` names, or else the step before it."""
    settings = context.section["pipe_step"]
    named = next((with_local_paths(settings[key], key) for key in FOLDER_KEYS if settings[key].given), None)
    if named is None:
        return _from_step(context, list(context.earlier)[-1]) if context.earlier else InputInfo()
    if _can_read_now(named, context):
        with context.diagnostics.blaming(named):
            if not (models := best_first(Path(named.as_text).absolute())):
                raise InputError(f"{named.as_text} holds no desc_N.json or hps_N.json")
            candidates = []
            for model in models:
                source, fitted = f"{named.as_text} (model {model.id})", preprocessing_of([model], model.weights)
                lineage = lineage_of([model], model.weights)
                candidates.append(Candidate.of(source, model.hps, model.desc, model.weights, fitted, lineage))
            return InputInfo(models=models, candidates=candidates, digests={"models_folder": models_digest(models)})
    elif step := _earlier_step_of(named, context):
        if Path(named.as_text).resolve() != context.folder.step_output(step).resolve():
            context.diagnostics.error(named, f"within this task, models come from {{local_base_path}}/output/{step}")
        return replace(_from_step(context, step), read_later=[named.origin])
    return InputInfo(candidates=[UNKNOWN_MODEL])


def check_files(context: CheckContext, section: Node, inputs: InputInfo) -> tuple[Node, InputInfo]:
    """Read the files that a step names and that exist already. Return its section, and `inputs` noting every file."""
    reads_steps, read_later, digests = list(inputs.reads_steps), list(inputs.read_later), dict(inputs.digests)

    def readable(node: Node) -> bool:
        if step := _earlier_step_of(node, context):
            reads_steps.append(step)
            read_later.append(node.origin)
        if not _can_read_now(node, context):
            return False
        if context.reads_data and (path := Path(node.as_text)).is_file():
            digests[node.origin.path.rpartition(".")[2]] = file_digest(path)[:16]
        return True

    section = _with_local_models(section)
    if (weights := section["model"]["pretrained_model_file"]).given:
        readable(weights)
    with context.diagnostics.blaming(section):
        section = _with_files(section, readable, lambda node: find_model(Path(node.as_text)))
    teacher = section["trainer"]["distill"]["teacher"]
    source = _earlier_step_of(teacher, context) if teacher.origin in read_later else None
    if source and not context.earlier[source].leaves_weights:
        context.diagnostics.error(teacher, f"step '{source}' hands on no weights to learn from")
    return section, replace(inputs, reads_steps=reads_steps, read_later=read_later, digests=digests)


def is_network_known(section: Node) -> bool:
    """Tell whether `check_files` has found the step's own network. It has not if its file is still to be written."""
    model = section["model"]
    return model["model_desc"].given or not (model["model_desc_file"].given or model["models_folder"].given)


def section_with_files(context: StepContext) -> Node:
    """Return a step's section with the network, hyperparameter and teacher files that it names resolved."""

    def best_in(node: Node) -> Model:
        path, task = Path(node.as_text), context.reports.folder
        if task and path.resolve().parent in (task.output.resolve(), task.workers.resolve()):
            return context.reports.models(path.resolve().name)[0]
        return find_model(path)

    def readable(node: Node) -> bool:
        """Tell whether a file can be read. A simulated step skips those that earlier steps are still to write."""
        return context.reports.folder is not None or node.origin not in context.info.inputs.read_later

    def renumbered(text: str) -> str:
        """Vega's files call a step's first model 0. Take such a path for the step's best model."""
        task, found = context.reports.folder, _MODEL_ZERO.fullmatch(text)
        step = _step_of(Node(text), task) if task and found and not Path(text).exists() else None
        return f"{found[1]}{context.reports.models(step)[0].id}{found[2]}" if found and step else text

    return _with_files(_with_local_models(context.section).map_text(renumbered), readable, best_in)


def going_on_from(section: Node, earlier: Sequence[Candidate]) -> tuple[Node, bool]:
    """Give a search or sweep without a network of its own the network and hyperparameters of its best input model.

    The second result says whether the section's network is known before the run.
    """
    if not earlier or section["model"]["model_desc"].given:
        return section, is_network_known(section)
    is_known = is_network_known(section) and earlier[0].desc is not None
    if (desc := earlier[0].desc) and desc.given:
        section = resolve(section, earlier[0], Role.TRAIN).section.with_path("model.model_desc", desc)
    return section, is_known


def going_on_from_best(context: StepContext, section: Node) -> tuple[StepContext, Node]:
    """Make a running step without a network of its own inherit its best input model's network and hyperparameters."""
    if not context.inputs or not (best := context.inputs[0]).desc or section["model"]["model_desc"].given:
        return context, section
    section = going_on_from(section, [Candidate.of(f"model {best.id}", best.hps, best.desc)])[0]
    return replace(context, inherited_hps=inheritable(best.hps)), section


def models_digest(models: Iterable[Model]) -> str:
    """Return a digest of models and their weights, by which a resume notices that a step's input has changed."""
    facts = [(m.id, m.desc, m.hps, m.weights and file_digest(m.weights)) for m in models]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]


def _with_local_models(section: Node) -> Node:
    """Replace the URLs of models by local paths, since the driver reads those. Each machine fetches its own data."""
    parts = {key: with_local_paths(section[key], key) for key in ("model", "trainer") if key in section}
    return section.with_entries(parts)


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
    """Tell whether a path can be read before the first step runs, and report it if it never can."""
    diagnostics, path = context.diagnostics, Path(node.as_text)
    if scheme_of(node.as_text):  # a check downloads nothing
        return False
    if (step := _step_of(node, context.folder)) is not None:
        if step not in context.earlier:
            advice = suggestion(step, context.earlier)
            diagnostics.error(node, f"'{step}' is not an earlier step of this pipeline{advice}")
        return False
    if not path.exists():
        report = diagnostics.error if context.reads_data else diagnostics.warn
        is_weights = node.origin.path.endswith(("pretrained_model_file", "init_model_file"))
        advice = f". {where_to_get_weights(path.name)}" if is_weights else ""
        report(node, f"{path.absolute()} does not exist{advice}")
    return path.exists()


def _from_step(context: CheckContext, name: str) -> InputInfo:
    source = context.earlier[name]
    upstream = [source, *source.inputs.upstream]
    return InputInfo(step=name, candidates=source.outputs, upstream=upstream, reads_steps=[name])


def _earlier_step_of(node: Node, context: CheckContext) -> str | None:
    step = _step_of(node, context.folder)
    return step if step in context.earlier else None


def _step_of(node: Node, folder: TaskFolder) -> str | None:
    """Return the step whose results a path in this task's folder stands for."""
    path = Path(node.as_text).resolve()
    for parent in (folder.output.resolve(), folder.workers.resolve()):
        if parent in path.parents:
            return path.relative_to(parent).parts[0]
    return None
