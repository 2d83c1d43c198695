"""The one loop that runs trials: ask the strategy, dispatch to the executor, record, tell the strategy.

Each request and result is recorded before it is acted on, so a resume needs only the records to know what is left.
"""

import re
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from vega.config.general import GeneralSettings
from vega.errors import RunFailed
from vega.execution.context import Limits, StepContext, Weights
from vega.execution.executor import Executor
from vega.execution.journal import DISCOVERED_KEY, DiscoveredCandidate, Journal, copy_candidate_weights
from vega.execution.timekeeper import Admission, Timekeeper
from vega.execution.trial_folders import TrialFolders
from vega.report.models import preprocessing_of
from vega.report.records import Status, TrialRecord
from vega.search.parameters import same
from vega.search.strategy import Idle, Strategy, TrialRequest
from vega.trainer.job import EpochEnded, Failed, Finished, Halted, Job, Killed, Message, Role, Started, StepSetup
from vega.trainer.lineage import lineage_of

_TIMEOUT = "timeout:"  # opens the error of a trial that ran too long
_PATIENCE_WITH_A_SUSPECT = 4  # times as many failures are allowed if they share a hyperparameter's value
_SAVE_SECONDS = 1.0
_POLL_SECONDS = 0.25
_MAX_KILLS_WITHOUT_PROGRESS = 3
_MAX_IDLE_ANSWERS = 1000


@dataclass
class _Running:
    """The state of a trial whose job is on a worker."""

    request: TrialRequest
    record: TrialRecord
    counted_until: float | None = None  # None until the worker has started on it
    timeout: float | None = None


class TrialLoop:
    """Runs the trials that a search strategy proposes on an executor and records them, within the time budget."""

    def __init__(
        self,
        context: StepContext,
        setup: StepSetup,
        strategy: Strategy,
        executor: Executor,
        weights: Weights | None = None,
        limits: Limits | None = None,
        timekeeper: Timekeeper | None = None,
    ) -> None:
        self._context, self._strategy, self._executor = context, strategy, executor
        self._step, self._progress = context.name, context.progress
        self._timekeeper = timekeeper or Timekeeper()
        self._weights, self._limits = weights, limits or Limits()
        self._journal = Journal(context, setup.section)
        self._folders = TrialFolders(setup, keep_checkpoints=strategy.uses_trial_folders)
        self._failures = _FailureWatch(context.general, setup.role)
        self._queue: deque[TrialRequest] = deque()
        self._running: dict[int, _Running] = {}
        self._timeouts: dict[int, float] = {}
        self._ended: deque[TrialRecord] = deque()
        self._kills: dict[int, int] = {}
        self._idle_answers = 0
        self._begun = executor.now() - self._journal.seconds_so_far()

    def run(self) -> None:
        """Run trials until the strategy is done, first resuming those that an interrupted run left unfinished."""
        self._queue.extend(self._journal.replay(self._strategy, self._context.retry_failed))
        for record in self._journal.trials():
            self._timekeeper.recall(record)
            self._limits.observe(record)
            self._failures.recall(record)
            self._folders.repair(record)
        try:
            self._loop()
            for record in self._journal.stop_paused():
                self._ended.append(record)
                self._strategy.tell(record)
        finally:
            self._tidy_up()

    def _loop(self) -> None:
        saved = time.monotonic()
        while (idle := self._fill()) is not Idle.DONE or self._running:
            self._tidy_up()
            pause = _POLL_SECONDS if self._running else self._idle_answers * 1e-5
            until_timeout = min(self._timeouts.values(), default=float("inf")) - self._executor.now()
            self._executor.wait(0.0 if idle is Idle.AGAIN else max(0.0, min(pause, until_timeout)), self._receive)
            self._enforce_timeouts()
            self._timekeeper.tick()
            if time.monotonic() - saved > _SAVE_SECONDS:  # so that a kill does not lose the step's time
                saved = time.monotonic()
                self._journal.save_seconds(self._executor.now() - self._begun)

    def _fill(self) -> Idle | None:
        """Give every free worker a job. Return None once all are busy, or else the reason why no job is available."""
        while self._executor.has_room():
            if self._queue:
                self._dispatch(self._queue.popleft(), is_new=False)
                continue
            admission = self._timekeeper.admission()
            if admission in (Admission.LEADER_ONLY, Admission.NONE):
                if admission is Admission.NONE or (request := self._strategy.finish_leader()) is None:
                    return Idle.DONE
                self._dispatch(request, is_new=True)
                continue
            if admission is Admission.NO_NEW_TRIALS:
                self._strategy.may_start, self._strategy.out_of_time = False, True
            if self._strategy.may_start and (limit := self._limits.reached(self._journal.trial_count)):
                self._progress.note(f"[{self._step}] the quota's {limit} is reached, so no more trials start")
                self._strategy.may_start = False
            if isinstance(answer := self._strategy.ask(), Idle):
                return self._note_idle(answer)
            self._idle_answers = 0
            self._dispatch(answer, is_new=True)
        return None

    def _note_idle(self, answer: Idle) -> Idle:
        if answer is not Idle.DONE:
            self._journal.note_wait()
            if not self._running:
                self._idle_answers += 1
        if self._idle_answers > _MAX_IDLE_ANSWERS:
            what = "only networks outside the quota" if answer is Idle.AGAIN else "nothing"
            often = f"{_MAX_IDLE_ANSWERS:,} times in a row"
            raise RunFailed(f"the search algorithm proposed {what} {often}, yet is not completed")
        return answer

    def _dispatch(self, request: TrialRequest, is_new: bool) -> None:
        if is_new and request.clone_from is not None:
            self._folders.clone(request.clone_from, request.trial)
        record = self._journal.begin(request, is_new, before_retry=self._folders.clear)
        weights = self._weights(request.trial) if self._weights else None
        job = Job(
            trial=request.trial,
            seed=record.seed,
            attempt=record.attempt,
            hps=record.hps,
            desc=record.desc,
            weights=weights,
            preprocessing=preprocessing_of(self._context.inputs, weights),
            lineage=lineage_of(self._context.inputs, weights),
            total_epochs=request.total_epochs,
            pause_at=request.pause_at,
            may_continue=self._strategy.uses_trial_folders,
            history=self._journal.history(record),
            most_epochs=self._context.allotment.epochs,
        )
        job = self._timekeeper.prepare(job)
        self._running[request.trial] = _Running(request, replace(record, worker=self._executor.submit(job)))

    def _receive(self, trial: int, message: Message) -> bool:
        """Act on a worker's message, and return whether its trial is to stop."""
        run = self._running[trial]
        self._count_time(run)
        if isinstance(message, Halted):
            raise message.error
        if run.record.status is Status.STOPPED:  # it is on record as that, however its worker now gets out of it
            if not isinstance(message, EpochEnded):
                self._release(trial)
        elif isinstance(message, Started):
            run.counted_until, run.timeout = self._executor.now(), message.timeout
            if message.timeout:
                self._timeouts[trial] = run.counted_until + message.timeout - run.record.seconds
            stints = [*run.record.stints, [run.record.worker, _timestamp(), _timestamp()]]
            run.record = replace(run.record, seed=message.seed, total_epochs=message.total_epochs, stints=stints)
            self._timekeeper.started(run.record)
            self._progress.trial_started(self._step, run.record)
        elif isinstance(message, EpochEnded):
            self._kills.pop(trial, None)
            planned = replace(run.record, total_epochs=message.total_epochs or run.record.total_epochs)
            run.record = self._journal.note_epoch(planned, message, self._strategy)
            self._timekeeper.timed(run.record, message.timing)
            self._progress.epoch_ended(self._step, run.record, message.metrics)
            if run.record.status is Status.STOPPED:
                self._take_result(run.record)
        elif isinstance(message, Finished):
            self._timekeeper.timed(run.record, message.timing)
            self._finish(run, message)
        elif isinstance(message, Failed):
            self._end(run, Status.FAILED, error=message.error, traceback=message.traceback)
        elif isinstance(message, Killed):
            self._try_again(run, message.error)
        return run.record.status is Status.STOPPED

    def _finish(self, run: _Running, message: Finished) -> None:
        """Record a result. A trial that discovered networks becomes the best of them, and the rest further trials."""
        notes = dict(message.notes)
        discovered = [DiscoveredCandidate(**entry) for entry in notes.pop(DISCOVERED_KEY, ())]
        extras = run.record.extras | notes | message.clocked
        run.record = replace(run.record, performance=message.performance, fitted_to=message.fitted_to, extras=extras)
        run.record = replace(run.record, desc=message.desc or run.record.desc)
        others: list[TrialRecord] = []
        if discovered:
            run.record, *others = self._journal.records_of(run.record, discovered, self._strategy.planned_trials or 0)
            copy_candidate_weights(self._context.reports.folder, self._step, [run.record, *others], discovered)
        self._end(run, Status.PAUSED if message.paused else Status.FINISHED, others)
        for record in others:
            self._folders.settle(record)

    def _count_time(self, run: _Running) -> None:
        if run.counted_until is not None:
            now = self._executor.now()
            *earlier, (worker, start, _) = run.record.stints
            seconds = run.record.seconds + now - run.counted_until
            run.record = replace(run.record, seconds=seconds, stints=[*earlier, [worker, start, _timestamp()]])
            run.counted_until = now

    def _try_again(self, run: _Running, cause: str) -> None:
        """Queue a killed job again, unless that keeps happening, as when the kernel kills it for lack of memory."""
        trial = run.record.id
        kills = self._kills[trial] = self._kills.get(trial, 0) + 1
        if kills >= _MAX_KILLS_WITHOUT_PROGRESS:
            self._end(run, Status.FAILED, error=f"{cause} {kills} times in a row; it is probably out of memory")
        else:
            self._progress.warning(f"[{self._step}] trial {trial}: {cause}; continuing on a new worker")
            self._queue.appendleft(self._release(trial).request)

    def _enforce_timeouts(self) -> None:
        for trial in [trial for trial, due in self._timeouts.items() if due <= self._executor.now()]:
            self._executor.abort(trial)
            limit = self._running[trial].timeout
            self._receive(trial, Failed(f"{_TIMEOUT} the trial ran past its limit of {limit:g} seconds"))
        for trial in self._timekeeper.overdue():
            if (run := self._running.get(trial)) and run.record.status is not Status.STOPPED:
                self._executor.abort(trial)
                self._count_time(run)
                history = self._journal.history(run.record)
                self._end(run, Status.STOPPED, performance=history[max(history)] if history else {})

    def _release(self, trial: int) -> _Running:
        self._timeouts.pop(trial, None)
        return self._running.pop(trial)

    def _end(self, run: _Running, status: Status, discovered: Sequence[TrialRecord] = (), **result: Any) -> None:
        record = self._journal.end(replace(run.record, status=status, **result), discovered)
        self._release(record.id)
        self._take_result(record)

    def _take_result(self, record: TrialRecord) -> None:
        self._ended.append(record)
        self._timekeeper.ended(record)
        if self._strategy.uses_trial_folders:
            self._tidy_up()
        self._strategy.tell(record)
        self._limits.observe(record)
        self._failures.observe(record)

    def _tidy_up(self) -> None:
        """Show ended trials and write their result files, which can wait until the workers are busy again."""
        while self._ended:
            record = self._ended.popleft()
            self._progress.trial_ended(self._step, record)
            self._folders.settle(record)


def _timestamp() -> float:
    return round(time.time(), 3)


def timed_out(trial: TrialRecord) -> bool:
    """Tell whether a trial failed by running past its timeout."""
    return (trial.error or "").startswith(_TIMEOUT)


class _FailureWatch:
    """Decides when failed trials are a reason to stop the step."""

    def __init__(self, general: GeneralSettings, role: Role) -> None:
        self._general = general
        self._watching = role is Role.SEARCH and general.stop_after_failures > 0
        self._failed: list[TrialRecord] = []

    def recall(self, trial: TrialRecord) -> None:
        """On a resume, note a trial that is on record. Its failure does not count again, but its success does."""
        self._watching &= trial.status in (Status.FAILED, Status.RUNNING, Status.INTERRUPTED)

    def observe(self, trial: TrialRecord) -> None:
        """Raise RunFailed if the step should not go on."""
        failed = trial.status is Status.FAILED
        if failed and not self._general.skip_trainer_error:
            raise RunFailed(f"a trial failed, and general.skip_trainer_error is false. {explain(trial)}")
        self._watching = self._watching and failed and all(_kind(other) == _kind(trial) for other in self._failed[:1])
        if not self._watching:
            return
        self._failed.append(trial)
        # A value that all of them share, as a grid's first cells do, may be the cause; other values may yet work.
        suspect = any(all(same(other.hps.get(k), v) for other in self._failed) for k, v in trial.hps.items())
        limit = self._general.stop_after_failures
        if len(self._failed) >= limit * (_PATIENCE_WITH_A_SUSPECT if suspect and limit > 1 else 1):
            raise RunFailed(
                f"0 of {len(self._failed)} succeeded, and all failed alike, so the search stopped early "
                f"(general.stop_after_failures: 0 would go on). {explain(self._failed[0])}"
            )


def require_success(trials: Sequence[TrialRecord], of_all: bool) -> None:
    """Raise RunFailed if no trial ran or failures left no result, or with `of_all` if any trial failed."""
    failed = [trial for trial in trials if trial.status is Status.FAILED]
    if not trials:
        raise RunFailed("no trial ran")
    finished = sum(trial.status is Status.FINISHED for trial in trials)
    if failed and (of_all or not finished):
        raise RunFailed(f"{finished} of {len(trials)} succeeded. {explain(failed[0])}")


def explain(trial: TrialRecord) -> str:
    """Return a failed trial's error, with its traceback, for a message."""
    error = f"Trial {trial.id} failed: {trial.error}"
    return f"{error}\n\n{trial.traceback.rstrip()}" if trial.traceback else error


def _kind(trial: TrialRecord) -> str:
    """Return the first line of a trial's error without its numbers, which is equal for failures that are alike."""
    return re.sub(r"[-+]?\d[\d.e+-]*", "", (trial.error or "").partition("\n")[0])
