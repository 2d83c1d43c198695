"""The one loop that runs trials: ask the strategy, dispatch to the executor, record, tell the strategy.

Everything is on record before anything acts on it, so the journal alone says what is still to do.
"""

import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vega.errors import RunFailed
from vega.report.models import Model
from vega.report.records import Status, TrialRecord
from vega.report.views import has_model_files, write_model_files
from vega.search.strategy import Idle, Order, Strategy
from vega.seeding import derive_seed
from vega.steps import journal
from vega.steps.cleanup import remove_checkpoints
from vega.steps.context import StepContext
from vega.steps.failures import FailureWatch
from vega.storage.files import remove
from vega.trainer.job import EpochEnded, Failed, Finished, Halted, Job, Killed, Message, Role, Started, StepSetup
from vega.trainer.recipe import Candidate, compose_desc
from vega.workers.executor import Executor

_TICK_SECONDS = 1.0
_MAX_KILLS_WITHOUT_PROGRESS = 3
_MAX_IDLE_ANSWERS = 1000


@dataclass
class _Running:
    order: Order
    record: TrialRecord
    counted_until: float | None = None  # None until the worker has started on it
    deadline: float | None = None
    timeout: float | None = None


class TrialLoop:
    def __init__(
        self,
        context: StepContext,
        setup: StepSetup,
        strategy: Strategy,
        executor: Executor,
        weights: Mapping[int, Path],
    ) -> None:
        self._context, self._setup, self._strategy, self._executor = context, setup, strategy, executor
        self._step, self._store, self._progress = context.name, context.reports.store, context.progress
        self._weights = weights
        self._queue: deque[Order] = deque()
        self._running: dict[int, _Running] = {}
        self._ended: deque[TrialRecord] = deque()
        self._kills: dict[int, int] = {}
        self._failures = FailureWatch(
            context.general, setup.role, Status.FINISHED in self._store.trial_counts(self._step)
        )

    def run(self) -> None:
        """Run until the strategy is done, taking up whatever an earlier driver left."""
        self._queue.extend(journal.replay(self._store, self._step, self._strategy, self._context.retry_failed))
        self._write_missing_files()
        try:
            self._loop()
        finally:
            self._tidy_up()

    def _loop(self) -> None:
        seconds_before = self._store.step(self._step).seconds
        begun = saved = self._executor.now()
        idle_answers = 0
        while (idle := self._fill()) is not Idle.DONE or self._running:
            self._tidy_up()
            idle_answers = 0 if self._running else idle_answers + 1
            if idle_answers > _MAX_IDLE_ANSWERS:
                raise RunFailed(
                    f"the search algorithm proposed nothing {_MAX_IDLE_ANSWERS:,} times in a row, yet is not completed"
                )
            deadlines = [run.deadline - self._executor.now() for run in self._running.values() if run.deadline]
            pause = _TICK_SECONDS if self._running or idle is None else idle_answers * 1e-5
            self._executor.wait(max(0.0, min([pause, *deadlines])), self._receive)
            self._enforce_deadlines()
            if (now := self._executor.now()) - saved > _TICK_SECONDS:  # so that a kill does not lose the step's time
                saved = now
                with self._store.transaction():
                    self._store.save_step(replace(self._store.step(self._step), seconds=seconds_before + now - begun))

    def _fill(self) -> Idle | None:
        """Give every free worker a job, and say why if that cannot be done."""
        while self._executor.has_room():
            if self._queue:
                self._dispatch(self._queue.popleft(), is_new=False)
            elif isinstance(answer := self._strategy.ask(), Order):
                self._dispatch(answer, is_new=True)
            else:
                if answer is Idle.WAIT:
                    with self._store.transaction():
                        journal.note_answer(self._store, self._step, answer)
                return answer
        return None

    def _dispatch(self, order: Order, is_new: bool) -> None:
        earlier = self._store.trial(self._step, order.trial)
        fresh = earlier is None or earlier.status is Status.FAILED
        record = TrialRecord(id=order.trial, seed=derive_seed(self._context.seed, order.trial), started=time.time())
        if earlier and not fresh:
            record = replace(earlier, status=Status.RUNNING, attempt=earlier.attempt + 1, performance={}, ended=None)
        elif earlier and self._setup.folder:
            remove(self._setup.folder.trial(self._step, order.trial))
        record = replace(record, hps=order.hps, desc=self._desc(order), extras=order.extras)
        with self._store.transaction():
            if is_new:
                journal.note_answer(self._store, self._step, order)
            if earlier and fresh:
                self._store.forget_epochs(self._step, order.trial)
            self._store.save_trial(self._step, record)
        job = Job(
            trial=order.trial,
            seed=record.seed,
            attempt=record.attempt,
            hps=record.hps,
            desc=record.desc,
            weights=self._weights.get(order.trial),
            total_epochs=order.total_epochs,
            may_continue=self._strategy.uses_trial_folders,
            history={} if fresh else self._store.epochs(self._step, order.trial),
        )
        self._running[order.trial] = _Running(order, replace(record, worker=self._executor.submit(job)))

    def _desc(self, order: Order) -> dict[str, Any]:
        if order.desc:
            return order.desc
        network = {key: value for key, value in order.hps.items() if key.startswith("network.")}
        return compose_desc(self._setup.section, Candidate.of(f"trial {order.trial}", network, {}).hps).plain() or {}

    def _receive(self, trial: int, message: Message) -> None:
        run = self._running[trial]
        self._count_time(run)
        match message:
            case Started():
                run.counted_until, run.timeout = self._executor.now(), message.timeout
                run.deadline = message.timeout and run.counted_until + message.timeout - run.record.seconds
                run.record = replace(run.record, seed=message.seed, total_epochs=message.total_epochs)
                self._progress.trial_started(self._step, run.record)
            case EpochEnded():
                self._kills.pop(trial, None)
                with self._store.transaction():
                    self._store.save_epoch(self._step, trial, message.epoch, message.metrics)
                    run.record = replace(run.record, epochs=self._store.epoch_count(self._step, trial))
                    self._store.save_trial(self._step, run.record)
                self._progress.epoch_ended(self._step, run.record, message.metrics)
            case Finished():
                extras = run.record.extras | message.notes
                self._end(
                    run, Status.FINISHED, performance=message.performance, fitted_to=message.fitted_to, extras=extras
                )
            case Failed():
                self._end(run, Status.FAILED, error=message.error, traceback=message.traceback)
            case Killed():
                self._try_again(run, message.error)
            case Halted():
                raise message.error

    def _count_time(self, run: _Running) -> None:
        if run.counted_until is not None:
            now = self._executor.now()
            run.record, run.counted_until = (
                replace(run.record, seconds=run.record.seconds + now - run.counted_until),
                now,
            )

    def _try_again(self, run: _Running, cause: str) -> None:
        """A kill from outside cannot be told from the kernel's for lack of memory, except that the latter repeats."""
        trial = run.record.id
        self._kills[trial] = self._kills.get(trial, 0) + 1
        if self._kills[trial] >= _MAX_KILLS_WITHOUT_PROGRESS:
            self._end(
                run, Status.FAILED, error=f"{cause} {self._kills[trial]} times in a row; it is probably out of memory"
            )
        else:
            self._progress.warning(f"[{self._step}] trial {trial}: {cause}; continuing on a new worker")
            self._queue.appendleft(self._running.pop(trial).order)

    def _enforce_deadlines(self) -> None:
        for run in [run for run in self._running.values() if run.deadline and run.deadline <= self._executor.now()]:
            self._count_time(run)
            self._executor.abort(run.record.id)
            self._end(run, Status.FAILED, error=f"timeout: the trial ran past its limit of {run.timeout:g} seconds")

    def _end(self, run: _Running, status: Status, **result: Any) -> None:
        record = replace(run.record, status=status, ended=time.time(), **result)
        with self._store.transaction(sync=record.seconds > _TICK_SECONDS):
            self._store.save_trial(self._step, record)
            journal.note_result(self._store, self._step, record)
        del self._running[record.id]
        self._ended.append(record)
        if self._strategy.uses_trial_folders:
            self._tidy_up()
        self._strategy.tell(record)
        self._failures.observe(record)

    def _tidy_up(self) -> None:
        """Do what can wait until the workers are busy again: files that are views, and the display."""
        while self._ended:
            record = self._ended.popleft()
            self._progress.trial_ended(self._step, record)
            self._write_files(record)

    def _write_files(self, record: TrialRecord) -> None:
        if (setup := self._setup).folder:
            folder = setup.folder.trial(self._step, record.id)
            spent = setup.role is Role.SEARCH and setup.general.clean_worker_dir
            if spent and record.epochs and not self._strategy.uses_trial_folders:
                remove_checkpoints(folder)
            write_model_files(folder, Model.of(record, None))

    def _write_missing_files(self) -> None:
        for record in self._store.trials(self._step) if (task := self._setup.folder) else ():
            if record.ended and task and not has_model_files(task.trial(self._step, record.id), record.id):
                self._write_files(record)
