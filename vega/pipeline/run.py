"""Running a pipeline: check everything, claim the task folder, then take the steps in order."""

import importlib.metadata
import itertools
import math
import os
import platform
import sqlite3
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

import yaml

from vega.budget.controller import BudgetController
from vega.budget.cost_model import StepCosts
from vega.budget.forecaster import Forecaster
from vega.budget.sharing import screening_limit
from vega.config.diagnostics import Diagnostics
from vega.config.node import Node, typed
from vega.config.quota import budget_on_resume
from vega.errors import DiskFull, InputError, RunFailed, UploadFailed, VegaError, describe
from vega.execution.context import StepContext, StepPlan
from vega.execution.executor import Executor
from vega.execution.forking import ForkServer, needs_torch
from vega.execution.ranks.copies import leading_the_copies
from vega.execution.ray.executor import own_session
from vega.execution.resources import usable_cores
from vega.execution.timekeeper import Clock
from vega.html_report.page import write_page
from vega.pipeline.backup import open_backup
from vega.pipeline.check import CheckedStep, check_steps, with_inputs_fetched
from vega.pipeline.load import Pipeline, load_pipeline
from vega.pipeline.options import Options, Source
from vega.pipeline.resume import apply_resume_plan, finish_moving, plan_resume, set_aside
from vega.registry.scope import entered
from vega.report.progress import LineProgress, Progress, ProgressGroup, TensorBoardLog
from vega.report.records import Status, StepRecord
from vega.report.server import ReportServer
from vega.report.views import write_reports_json
from vega.seeding import PrivateRandomness, derive_seed
from vega.steps.base import record_handover
from vega.steps.inputs import models_digest
from vega.storage.files import exclusive, is_disk_full, remove, remove_leftovers, write_text
from vega.storage.layout import TaskFolder
from vega.storage.plain_data import to_json
from vega.version import VERSION

_PACKAGES = "torch numpy scipy scikit-learn pillow polars mindspore horovod ray optuna onnx onnxruntime"


@dataclass(frozen=True)
class Machine:
    """The clock that a run reads, and where its workers come from. A test of budgets simulates both."""

    clock: Clock = time.monotonic
    simulated_workers: Callable[[StepPlan, int], Executor] | None = None
    fork_server: ForkServer | None = None


REAL = Machine()


@leading_the_copies()
def run_pipeline(source: Source, options: Options, display: Progress, machine: Machine = REAL) -> Path:
    """Run or resume a pipeline, and return its task's folder. Raises InputError before any work, RunFailed after."""
    return run_as_driver(source, options, display, machine)


@own_session()
def run_as_driver(
    source: Source,
    options: Options,
    display: Progress,
    machine: Machine = REAL,
    *,
    has_new_folder: bool = False,
) -> Path:
    """Do the work of `run_pipeline`, in the one process that is known to be the driver.

    With `has_new_folder`, the caller has made the task's folder, and what lies there is the task's own.
    """
    diagnostics = Diagnostics(options.strict)
    pipeline = load_pipeline(source, options, diagnostics)
    folder = pipeline.folder
    with ExitStack() as stack:
        machine = stack.enter_context(with_fork_server(machine, pipeline))
        backup = None if diagnostics.error_count else open_backup(pipeline, options.resumes, display)
        if exists := _task_exists(folder, options, has_new_folder):
            stack.enter_context(exclusive(folder.lock))
            diagnostics.resuming = True
            pipeline = _as_it_began(pipeline, options.from_step)
        pipeline = stack.enter_context(with_inputs_fetched(pipeline, diagnostics, display))
        steps = check_steps(pipeline, diagnostics, reads_data=True)
        diagnostics.raise_errors()
        with ReportServer(folder.root) if exists else nullcontext() as stored:
            plan = plan_resume(pipeline, steps, options, stored.store if stored else None, diagnostics)
            diagnostics.raise_errors()
            finished = {s.name: stored.models(s.name) for s in plan.steps if stored and s.status is Status.FINISHED}
        forecasters, origin = forecasters_of(pipeline, steps, plan.seed, machine), options.begun - plan.spent
        controller = BudgetController(pipeline.budget, forecasters, plan.steps, finished, origin, machine.clock)
        stack.callback(controller.close)
        controller.plan(folder, display)
        stack.enter_context(_naming_a_full_disk(folder))
        if not exists:
            _create(folder, stack)
        for subfolder in (folder.logs, folder.output):
            subfolder.mkdir(exist_ok=True)
        progress = ProgressGroup(display, stack.enter_context(_log(folder)), backup or Progress())
        if pipeline.general.tensorboard:
            progress = ProgressGroup(progress, stack.enter_context(closing(TensorBoardLog(folder.visual, progress))))
        reports = stack.enter_context(ReportServer.writing(folder))
        progress.task_started(folder.root, pipeline.general.logger.level)
        for problem in diagnostics.problems:
            progress.warning(str(problem))
        fresh = "nothing to resume, so starting" if options.resumes else "starting"
        progress.note(f"{'resuming' if exists else fresh} task {folder.root}")
        if backup:  # it ends last, so that the outcome is uploaded too
            stack.enter_context(_recording_a_failed_upload(reports))
            stack.enter_context(backup.following(reports.store, progress))
        stack.enter_context(_recording_the_outcome(reports, folder, progress))
        remove_leftovers(folder.root, "**/*")
        apply_resume_plan(plan, reports)
        _save_config(pipeline, reports, controller.running_time, options.fit_arguments)
        controller.open(reports, progress)
        runner = _StepRunner(pipeline, plan.seed, options.retry_failed, reports, progress, controller, machine)
        for step in steps:
            runner.run(step)
    return folder.root


@contextmanager
def with_fork_server(machine: Machine, pipeline: Pipeline) -> Iterator[Machine]:
    """Give a machine a fork server for the block. It imports on a spare core while the pipeline is checked."""
    with closing(machine.fork_server or ForkServer()) as server:
        sections = (step.section or Node() for step in pipeline.steps)
        local = [section for section in sections if not section["trainer"]["distributed"].plain()]
        # A process that has torch already ends its check too soon to gain, as after an earlier run in a notebook.
        if local and usable_cores() > 1 and "torch" not in sys.modules and not pipeline.general.cluster.ray_address:
            server.warm_up(any(map(needs_torch, local)))
        yield replace(machine, fork_server=server)


@dataclass(frozen=True)
class _StepRunner:
    """Runs one step after another, skips those that finished earlier, and records how each ended."""

    pipeline: Pipeline
    seed: int
    retry_failed: bool
    reports: ReportServer
    progress: Progress
    controller: BudgetController
    machine: Machine

    def run(self, step: CheckedStep) -> None:
        store, record = self.reports.store, self._record_for_current_inputs(step)
        if record.status is Status.FINISHED:
            self.progress.note(f"[{step.name}] finished earlier")
            return
        store.interrupt_trials(step.name)
        store.update_step(step.name, status=Status.RUNNING, message=None, started=record.started or time.time())
        begun = self.machine.clock()

        def close(status: Status, **changes: str) -> None:
            store.interrupt_trials(step.name)
            self.controller.leave()
            seconds = record.seconds + self.machine.clock() - begun
            ended = store.update_step(step.name, status=status, seconds=seconds, ended=time.time(), **changes)
            self.progress.step_ended(ended)

        try:
            self._do(step, record)
        except BaseException as error:
            if not _is_failure(error, self.pipeline.folder):
                with suppress(OSError, sqlite3.Error):
                    close(Status.INTERRUPTED)
                raise
            reason = describe(error)
            if not isinstance(error, VegaError):
                reason += f"\n\n{traceback.format_exc().rstrip()}"
            with suppress(OSError, sqlite3.Error):
                close(Status.FAILED, message=reason)
            raise RunFailed(f"step '{step.name}' failed: {reason}") from error
        close(Status.FINISHED)
        if step.name != self.pipeline.steps[-1].name:  # after the last, it is written with the task's outcome
            write_reports_json(store, self.pipeline.folder)

    def _do(self, step: CheckedStep, record: StepRecord) -> None:
        source = step.info.inputs
        inputs = self.reports.models(source.step) if source.step else source.models
        context = step_context(self.pipeline, step, self.seed, self.reports, self.machine)
        context = replace(context, inputs=inputs, progress=self.progress, retry_failed=self.retry_failed)
        context = self.controller.enter(context, record)
        with entered(context.scope()), PrivateRandomness(context.seed).active():
            record_handover(context, step.component(**step.arguments).do())

    def _record_for_current_inputs(self, step: CheckedStep) -> StepRecord:
        """Return the step's record, or a fresh one if earlier steps now hand it other models."""
        record, progress = self.reports.store.step(step.name), self.progress
        inputs = {name: models_digest(self.reports.models(name)) for name in step.info.inputs.reads_steps}
        if stale := record.basis.get("inputs", inputs) != inputs:
            progress.note(f"[{step.name}] its input has changed, so it runs again; the old results move to earlier/")
            kept = ("name", "type", "position", "objectives", "constraints", "samples", "basis", "probed")
            record = StepRecord(**{name: getattr(record, name) for name in kept})
        record = replace(record, basis=record.basis | {"inputs": inputs})
        with self.reports.store.transaction(sync=True):
            set_aside(self.reports.store, [step.name] if stale else [])
            self.reports.store.save_step(record)
        finish_moving(self.reports)
        return record


def step_context(
    pipeline: Pipeline, step: CheckedStep, seed: int, reports: ReportServer, machine: Machine = REAL
) -> StepContext:
    """Return the `StepContext` in which a step runs. The caller adds its input models and progress display."""
    budget_seconds = pipeline.budget.seconds if pipeline.budget else math.inf
    return StepContext(
        name=step.name,
        section=step.section,
        general=pipeline.general,
        quota=pipeline.quota,
        seed=derive_seed(seed, step.name),
        info=step.info,
        inputs=[],
        reports=reports,
        progress=Progress(),
        plugins=pipeline.plugins,
        pipeline=pipeline.root,
        clock=machine.clock,
        simulated_workers=machine.simulated_workers,
        fork_server=machine.fork_server,
        has_budget=budget_seconds < math.inf,
        screening_limit=screening_limit(budget_seconds),
    )


def forecasters_of(pipeline: Pipeline, steps: Sequence[CheckedStep], seed: int, machine: Machine) -> list[Forecaster]:
    """Make each step's forecaster, which builds on the costs of the latest search with the same trainer."""
    found, latest = [], dict[str, StepCosts]()
    with ReportServer.writing(None) as nowhere:  # each simulation brings records of its own
        for step in steps:
            trainer = typed(step.section["trainer"])["type"]
            name = trainer.as_text.lower() if trainer.given else "trainer"
            if step.info.search and (algorithm := step.info.search.setup.built_in):
                name = algorithm.own_trainer or name
            context = step_context(pipeline, step, seed, nowhere, machine)
            found.append(Forecaster(step.component, step.arguments, context, latest.get(name)))
            if found[-1].searches or name not in latest:
                latest[name] = found[-1].costs
    return found


def _is_failure(error: BaseException, folder: TaskFolder) -> bool:
    """Tell a failure from an interruption, which a signal or a full disk causes."""
    return isinstance(error, Exception | SystemExit) and not is_disk_full(error, folder.root)


def _task_exists(folder: TaskFolder, options: Options, has_new_folder: bool) -> bool:
    if folder.database.exists():
        if options.resumes:
            return True
        raise InputError(f"{folder.root}: this task exists already; add --resume to continue it, or choose another id")
    if options.from_step is not None:
        raise InputError(f"{folder.root}: there is no such task to go on from")
    if has_new_folder:
        return False
    # Only these can be there if a driver was killed before it had made the records.
    leftovers = {"logs", "output"}
    if folder.root.is_dir() and any(p.name[0] != "." and p.name not in leftovers for p in folder.root.iterdir()):
        raise InputError(f"{folder.root}: this folder holds other files and is not a task; choose another id")
    if folder.output.is_dir() and any(folder.output.iterdir()):
        raise InputError(f"{folder.root}: this folder holds results but no {folder.database.name}; choose another id")
    return False


def _as_it_began(pipeline: Pipeline, from_step: str | None) -> Pipeline:
    """Restore a resumed task's `--budget`, its objectives' directions (min or max) and its `data_preparation`."""
    # A step that runs afresh does not keep its directions.
    going_on = set(itertools.takewhile(lambda name: name != from_step, (step.name for step in pipeline.steps)))
    with ReportServer(pipeline.folder.root) as stored:
        facts, general = stored.store.task(), pipeline.general
        objectives = {step.name: step.objectives for step in stored.store.steps() if step.name in going_on}
    if runs := facts.get("runs"):  # so that no model is trained in one way and then in another
        general = replace(general, data_preparation=runs[0].get("data_preparation", 1))
    budget = budget_on_resume(pipeline.budget, facts.get("budget_flag"))
    return replace(pipeline, general=general, budget=budget, stored_objectives=objectives)


def _create(folder: TaskFolder, stack: ExitStack) -> None:
    try:
        folder.root.mkdir(parents=True, exist_ok=True)
        stack.enter_context(exclusive(folder.lock))
    except OSError as error:
        raise InputError(f"cannot create the task folder {folder.root}: {error.strerror}") from error
    if folder.database.exists():
        raise InputError(f"{folder.root}: another process has just created this task")


def _save_config(pipeline: Pipeline, reports: ReportServer, spent: float, fit_arguments: Sequence[str]) -> None:
    config = pipeline.root.plain()
    as_json = pipeline.file_name.lower().endswith(".json")
    text = to_json(config, indent=2) if as_json else yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
    write_text(pipeline.folder.output / pipeline.file_name, text)
    run = {
        "started": time.time(),
        "spent": spent,
        "data_preparation": pipeline.general.data_preparation,
        "config": config,
        "file": pipeline.file_name,
        "source": pipeline.source_name,
        "home": str(pipeline.home),
        "working_directory": str(Path.cwd()),
        "plugins": [str(plugin.path or plugin.module) for plugin in pipeline.plugins],
        **_describe_environment(),
    }
    earlier = reports.store.task().get("runs", [])
    if words := list(fit_arguments) or (earlier and earlier[0].get("fit_arguments")):
        run["fit_arguments"] = words
    reports.store.update_task(runs=[*earlier, run])


def _describe_environment() -> dict[str, object]:
    """Return the software versions and the machine's description, which are recorded for reproducibility."""
    packages = {}
    for name in _PACKAGES.split():
        with suppress(importlib.metadata.PackageNotFoundError):
            packages[name] = importlib.metadata.version(name)
    machine = f"{platform.system()} on {platform.machine()}, {os.cpu_count()} cores"
    return {"version": VERSION, "python": platform.python_version(), "packages": packages, "machine": machine}


@contextmanager
def _log(folder: TaskFolder) -> Iterator[Progress]:
    with (folder.logs / "pipeline.log").open("ab", buffering=0) as file:

        def write(line: str) -> None:
            with suppress(OSError):  # the records matter; the log is not worth stopping for
                file.write(f"{datetime.now().isoformat(' ', 'seconds')} {line}\n".encode())

        try:
            yield LineProgress(write)
        except BaseException as error:
            write(describe(error).encode(errors="backslashreplace").decode())
            raise


@contextmanager
def _recording_the_outcome(reports: ReportServer, folder: TaskFolder, progress: Progress) -> Iterator[None]:
    def record(status: Status, message: str | None) -> None:
        remove(folder.temp)
        write_reports_json(reports.store, folder)
        reports.store.update_task(status=status, message=message, sync=True)
        reports.store.merge_log()  # or a small task would need almost twice its room, for the log and the page
        try:
            write_page(reports, has_driver=False)
        except Exception as error:  # it is only a view, and `vega report` writes it again
            progress.warning(f"warning: {folder.page} was not written: {describe(error)}")

    try:
        yield
    except BaseException as error:
        with suppress(OSError, sqlite3.Error):  # without a driver, "running" reads as "interrupted" anyway
            if _is_failure(error, folder):
                record(Status.FAILED, describe(error))
            else:
                record(Status.INTERRUPTED, None)
        raise
    record(Status.FINISHED, None)


@contextmanager
def _recording_a_failed_upload(reports: ReportServer) -> Iterator[None]:
    try:
        yield
    except UploadFailed as error:
        with suppress(OSError, sqlite3.Error):
            reports.store.update_task(status=Status.FAILED, message=str(error), sync=True)
        raise


@contextmanager
def _naming_a_full_disk(folder: TaskFolder) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_disk_full(error, folder.root):
            advice = "nothing is lost, so make room and resume"
            raise DiskFull(f"the disk that holds {folder.root} is full; {advice}") from error
        if not isinstance(error, OSError | sqlite3.Error):
            raise
        raise RunFailed(f"cannot write to {folder.root}: {describe(error)}") from error
