"""Running jobs: the runner that any process can use, the main loop of a worker, and an executor without workers."""

import faulthandler
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from vega.config.diagnostics import raising
from vega.errors import DiskFull, RunFailed, TrialFailed, describe, describe_with_place
from vega.execution.executor import Executor, Listener
from vega.execution.snapshot import NextStep, read, start_from
from vega.registry.scope import Scope, entered
from vega.report.records import Metrics
from vega.seeding import PrivateRandomness, seed_torch_on_import
from vega.storage.files import is_disk_full
from vega.trainer import job as messages
from vega.trainer.cache import Cache
from vega.trainer.distribution import Collectives
from vega.trainer.job import Ending, Job, JobContext, Message, Role, StepSetup, TrialStopped
from vega.trainer.metrics import require_finite
from vega.trainer.plan import TrialPlan
from vega.trainer.planning import plan_trial
from vega.trainer.timing import JobCleaner, Stopwatch, peak_memory, reset_peak_memory
from vega.trainer.trial_config import Candidate, TrialConfig, resolve

Planner = Callable[[TrialConfig], TrialPlan]


class JobRunner:
    """Runs a step's jobs one after another in this process, and keeps the data that they have read."""

    def __init__(self, setup: StepSetup, planner: Planner | None = None, ranks: Collectives | None = None) -> None:
        self._setup = setup
        self._planner = planner or _plan
        self._ranks = ranks or Collectives()
        self._cache = Cache()
        self._cleaner = JobCleaner()

    def run(self, job: Job, send: Callable[[Message], bool]) -> Ending:
        """Run one job, passing its progress to `send`, and return its final message, which is `Failed` on an error."""
        if self._setup.role is Role.SWEEP:
            reset_peak_memory()
        with self._cleaner.around_job():
            return self._run(job, send)

    def _run(self, job: Job, send: Callable[[Message], bool]) -> Ending:
        setup = self._setup
        root = setup.folder.root if setup.folder else None
        stopwatch = Stopwatch(job.probe.seconds if job.probe else None, self._ranks.agree)
        try:
            candidate = Candidate.of(
                f"trial {job.trial}", job.hps, job.desc, job.weights, job.preprocessing, job.lineage
            )
            trial_config = resolve(setup.section, candidate, setup.role)
            scope = Scope(setup.name, trial_config.section.plain(), root, general=setup.general, trial=job.trial)
            with entered(scope):
                plan = self._planner(trial_config)
                seed = job.seed if plan.settings.seed is None else plan.settings.seed
                total_epochs = job.length(plan.settings.epochs)
                timeout = plan.settings.timeout or setup.general.worker.timeout
                if job.probe:
                    timeout = None if plan.can_be_shortened else job.probe.patience
                send(messages.Started(seed, total_epochs, timeout))
                context = JobContext(setup, job, send, self._cache, stopwatch, self._ranks)
                finished = plan.run(context, seed, total_epochs)
            finished = _with_reported(finished, scope.reported)
            require_finite(finished.performance, _required(setup, finished.performance))
        except TrialStopped:
            return messages.Stopped()
        except (Exception, SystemExit) as error:
            if is_disk_full(error, root):
                return messages.Halted(DiskFull())
            ours = isinstance(error, TrialFailed) and error.__cause__ is None
            return messages.Failed(describe(error), None if ours else traceback.format_exc())
        timing = stopwatch.timing()
        memory = {"peak_memory_bytes": int(timing.device_bytes or peak_memory())} if setup.role is Role.SWEEP else {}
        return replace(finished, performance=finished.performance | memory, timing=timing)


def _with_reported(finished: messages.Finished, reported: dict[str, Any]) -> messages.Finished:
    """Add what a plug-in has reported through Vega's `ReportClient` to a result."""
    notes = {key: value for key, value in reported.items() if key not in ("performance", "desc")}
    performance = finished.performance | reported.get("performance", {})
    return replace(finished, performance=performance, notes=finished.notes | notes, desc=reported.get("desc"))


def _required(setup: StepSetup, performance: Metrics) -> list[str]:
    """Return the names of the metrics that must be finite. Outside a search they may be missing, but not NaN."""
    if setup.role is Role.SEARCH:
        return list(setup.objectives)
    return [name for name in setup.objectives or performance if isinstance(performance.get(name), float)]


def _plan(trial_config: TrialConfig) -> TrialPlan:
    with raising() as diagnostics:
        plan = plan_trial(trial_config, diagnostics)
    assert plan is not None
    return plan


class InlineExecutor(Executor):
    """Runs one job at a time in the caller's own process, during `wait`."""

    def __init__(self, runner: JobRunner) -> None:
        self._runner = runner
        self._job: Job | None = None

    def has_room(self) -> bool:
        return self._job is None

    def submit(self, job: Job) -> int:
        self._job = job
        return 0

    def wait(self, seconds: float, listener: Listener) -> None:
        job, self._job = self._job, None
        if job is not None:
            with PrivateRandomness(job.seed).active():
                ending = self._runner.run(job, lambda message: listener(job.trial, message))
            listener(job.trial, ending)


def serve(descriptor: int, snapshot: str, born: float | None) -> None:
    """Run a worker's main loop: load the snapshot, then run jobs from the socket until the driver hangs up.

    `born` is when the process started, on the monotonic clock. The time since then counts as the first job's.
    """
    os.set_inheritable(descriptor, False)
    driver = Connection(descriptor)
    seed_torch_on_import()
    faulthandler.enable()  # a segfault then leaves its Python stack in the trial's log

    def send(message: Message) -> bool:
        try:
            driver.send(message)
            return isinstance(message, messages.EpochEnded) and driver.recv()
        except (EOFError, OSError):
            os._exit(0)  # the driver is gone, and the trial must not go on to catch this and write files

    def load_step(snapshot: Path) -> tuple[StepSetup, JobRunner]:
        try:
            setup = start_from(read(snapshot))
        except (Exception, SystemExit) as error:
            send(messages.Halted(RunFailed(f"a worker could not start: {describe_with_place(error)}")))
            sys.exit()
        return setup, JobRunner(setup)

    setup, runner = load_step(Path(snapshot))
    home = Path.cwd()
    with suppress(EOFError, ConnectionError):
        while True:
            job = driver.recv()
            os.chdir(home)
            if isinstance(job, NextStep):
                _switch_to(job)
                setup, runner = load_step(job.snapshot)
                continue
            job, born = job.charged_for_start_up(born), None
            assert setup.folder is not None
            try:
                with _output_to(setup.folder.trial_log(setup.name, job.trial)):
                    ending = runner.run(job, send)
            except OSError as error:
                cause = DiskFull() if is_disk_full(error, setup.folder.root) else RunFailed(describe(error))
                ending = messages.Halted(cause)
            send(ending)


def use_threads(count: int) -> None:
    """Set the thread counts of the libraries that are loaded already, and so will not read the environment again."""
    threadpool_limits(count)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(count)


def _switch_to(step: NextStep) -> None:
    os.environ.update(step.environment)
    use_threads(step.threads)
    with step.log.open("ab") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)


@contextmanager
def _output_to(log: Path) -> Iterator[None]:
    """Send all that a trial prints, from Python or from C, to its log. A log that stays empty is not kept."""
    with log.open("ab") as file:
        earlier = os.dup(1)
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
        try:
            yield
        finally:
            for stream, buffered in ((1, sys.stdout), (2, sys.stderr)):
                buffered.flush()
                os.dup2(earlier, stream)
            os.close(earlier)
            if os.fstat(file.fileno()).st_size == 0:
                log.unlink(missing_ok=True)
