"""Checks every step of a pipeline before the first one runs, and downloads the files that their URLs name."""

import copy
import importlib.metadata
import inspect
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from packaging.requirements import Requirement

from vega.config.binding import bind, find_component, signature_of
from vega.config.diagnostics import Diagnostics, blame, suggestion
from vega.config.node import Node, typed
from vega.execution.context import CheckContext, StepInfo
from vega.execution.placement import check_machines
from vega.lazy import require_extra
from vega.pipeline.defaults import warn_of_unused_keys, with_defaults
from vega.pipeline.load import Pipeline, Step
from vega.registry import ClassType
from vega.registry.scope import Scope, entered
from vega.report.progress import Progress
from vega.report.text import counted, show_bytes, show_seconds
from vega.steps.base import PipeStep, StepArguments
from vega.steps.export import ExportPipeStep
from vega.steps.inputs import FOLDER_KEYS
from vega.storage.remote.downloads import RUN_VARIABLE, fetching_for_a_run, local_path
from vega.storage.remote.transfers import DownloadProgress
from vega.storage.remote.urls import file_urls
from vega.trainer.cache import Cache

_LINE_SECONDS = 5.0


@dataclass(frozen=True)
class CheckedStep:
    """A step that has been checked, with all that is needed to create and run it."""

    name: str
    written: Node  # as in the file, with paths not expanded
    section: Node  # with paths expanded and defaults filled in
    component: type[PipeStep]
    arguments: StepArguments
    info: StepInfo


def check_steps(pipeline: Pipeline, diagnostics: Diagnostics, reads_data: bool) -> list[CheckedStep]:
    """Report every mistake, and return the steps that could be checked."""
    quota, names = pipeline.general.quota, [step.name for step in pipeline.steps]
    for name, child in (item for key in ("duration", "trials") for item in quota["restrict"][key].entries.items()):
        if name not in names:
            diagnostics.error(child, f"is not a step of the pipeline{suggestion(name, names)}")
    _check_requirements(pipeline.root["general"]["requires"], diagnostics, before_a_run=reads_data)
    if reads_data:
        check_machines(pipeline.general, pipeline.root["general"], diagnostics)
    if reads_data and pipeline.general.tensorboard:
        with diagnostics.blaming(pipeline.root["general"]["tensorboard"]):
            require_extra("tensorboard", "logging for TensorBoard", "tensorboard")
    infos: dict[str, StepInfo] = {}
    cache = Cache()
    checked = []
    for step in pipeline.steps:
        section = step.section or Node()
        context = CheckContext(
            name=step.name,
            section=section.with_entries({"pipe_step": typed(section["pipe_step"])}),
            general=pipeline.general,
            quota=pipeline.quota,
            folder=pipeline.folder,
            diagnostics=diagnostics,
            reads_data=reads_data,
            earlier=dict(infos),
            cache=cache,
            stored_objectives=pipeline.stored_objectives.get(step.name),
        )
        if found := _check_step(step, context, pipeline):
            checked.append(found)
        infos[step.name] = found.info if found else StepInfo()
    warn_of_unused_keys([step.section for step in checked], pipeline.root["general"], diagnostics)
    has_export = any(issubclass(step.component, ExportPipeStep) for step in checked)
    if pipeline.general.limits and not has_export and len(checked) == len(names):
        advice = "nothing measures a shipped file against these; add an ExportPipeStep"
        diagnostics.warn(pipeline.root["general"]["limits"], advice)
    return checked


def _check_step(step: Step, context: CheckContext, pipeline: Pipeline) -> CheckedStep | None:
    diagnostics, settings = context.diagnostics, context.section["pipe_step"]
    if step.written is None:
        return None
    if not settings.given:
        diagnostics.error(settings, "is required, as in pipe_step: {type: SearchPipeStep}")
        return None
    if (component := find_component(ClassType.PIPE_STEP, settings, diagnostics)) is None:
        return None
    if not (inspect.isclass(component) and issubclass(component, PipeStep)):
        diagnostics.error(settings["type"], "a step must extend vega.PipeStep")
        return None
    further = signature_of(component.settings_class).options if component.settings_class else ()
    known = ["type", *FOLDER_KEYS, "load_weights", *further]
    arguments = bind(component, settings, diagnostics, supplied=["name"], elsewhere=known)
    section = with_defaults(context.section, component, context.general, pipeline.root["general"])
    scope = Scope(step.name, section.plain(), context.folder.root, general=context.general, pipeline=pipeline.root)
    with entered(scope):
        info = component._check(replace(context, section=section))
    named = {"name": step.name} if "name" in signature_of(component) else {}
    return CheckedStep(step.name, step.written, section, component, arguments | named, info)


def _check_requirements(listed: Node, diagnostics: Diagnostics, before_a_run: bool) -> None:
    """Check the packages that `general.requires` names. `vega check` only warns, as it may run on another machine."""
    for item in listed.items:
        with diagnostics.blaming(item):
            requirement = Requirement(item.as_text)
            applies = requirement.marker is None or requirement.marker.evaluate()
            if requirement.name in sys.stdlib_module_names or not applies:
                continue
            try:
                installed = importlib.metadata.version(requirement.name)
            except importlib.metadata.PackageNotFoundError:
                report = diagnostics.error if before_a_run else diagnostics.warn
                report(item, f"{requirement.name} is not installed; run: pip install '{requirement}'")
                continue
            if not requirement.specifier.contains(installed, prereleases=True):
                diagnostics.warn(item, f"asks for {requirement}, but {installed} is installed")


class DownloadLines:
    """Reports the progress of one download as lines of text."""

    def __init__(self, url: str, display: Progress) -> None:
        self._url, self._display = url, display
        self._begun: float | None = None
        self._shown = 0.0

    def __call__(self, done: DownloadProgress) -> None:
        now, files = time.monotonic(), counted(done.all_files, "file")
        size = f"{show_bytes(done.all_bytes)} in " if done.all_bytes else ""
        if self._begun is None:
            self._begun = self._shown = now
            self._display.note(f"downloading {self._url}: {size}{files}")
        elif done.files == done.all_files:
            self._display.note(f"downloaded {self._url} in {show_seconds(now - self._begun)}")
        elif now - self._shown > _LINE_SECONDS:
            self._shown = now
            self._display.note(f"  {show_bytes(done.bytes)} and {done.files:,} of {files} so far")

    def waiting(self) -> None:
        """Say that another process is downloading the same URL."""
        self._display.note(f"waiting for another process that is fetching {self._url}")


@contextmanager
def with_inputs_fetched(pipeline: Pipeline, diagnostics: Diagnostics, display: Progress) -> Iterator[Pipeline]:
    """Download the files at the pipeline's URLs, and yield it. URLs stay, since each machine resolves them itself."""
    general = pipeline.general
    urls = [url for step in pipeline.steps if step.section for url in file_urls(step.section)]
    if urls:  # a mistake in the file should not have to wait for a download
        beforehand = copy.deepcopy(diagnostics)
        check_steps(pipeline, beforehand, reads_data=False)
        beforehand.raise_errors()
        general = replace(general, worker=replace(general.worker, env=[*general.worker.env, RUN_VARIABLE]))
    with fetching_for_a_run(general.task.download_path):
        for url in urls:
            with blame(url):
                lines = DownloadLines(url.value, display)
                local_path(url.value, lines, lines.waiting)
        yield replace(pipeline, general=general)
