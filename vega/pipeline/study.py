"""`Study`, a search in the caller's own process and without files: of a function, or by ask and tell."""

import time
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from vega.errors import InputError, TrialFailed, describe
from vega.execution.journal import Journal
from vega.execution.worker import InlineExecutor, JobRunner
from vega.pipeline.optimize import STEP, FunctionSearch, check_objective, search_section
from vega.pipeline.result import RunResult
from vega.registry.scope import entered
from vega.report.progress import Progress
from vega.report.records import BudgetedCounts, Status, TrialRecord
from vega.report.server import ReportServer
from vega.search.strategy import Idle, Strategy, TrialRequest
from vega.steps.search import strategy_for
from vega.trainer.function import FunctionPlan, as_result, best_epoch
from vega.trainer.job import EpochEnded
from vega.trainer.metrics import as_metrics, require_finite
from vega.trainer.objective import ObjectiveTrainer
from vega.trainer.plan import CommonSettings


@dataclass(frozen=True)
class Proposal:
    """A trial that `Study.ask` has handed out. Under a scheduler that pauses, the same `id` may come again."""

    id: int
    hps: dict[str, Any]
    seed: int
    epochs: range  # to run now


@dataclass
class _Open:
    """A trial that has been asked for, and not yet told."""

    record: TrialRecord
    stop: int
    counted_until: float = field(default_factory=time.monotonic)

    def timed(self) -> TrialRecord:
        """Return the record, with the time since it was last asked for."""
        before, self.counted_until = self.counted_until, time.monotonic()
        return replace(self.record, seconds=self.record.seconds + self.counted_until - before)


class Study:
    """A search that you drive yourself: `ask` for a trial, run it, and `tell` its result.

    The arguments are those of `vega.optimize`. The trials are kept in memory, and several may be open at once.
    """

    def __init__(
        self,
        space: object,
        *,
        direction: str | Mapping[str, str] | None = None,
        algorithm: str | Mapping[str, Any] | None = None,
        epochs: int | None = None,
        initial: Sequence[Mapping[str, Any]] | None = None,
        constraints: str | Sequence[str] | None = None,
        seed: int = 0,
    ) -> None:
        self._section = search_section(space, algorithm, direction, initial, constraints, epochs)
        self._epochs, self._seed, stack = epochs, seed, ExitStack()
        self._reports = stack.enter_context(ReportServer.writing(None))
        weakref.finalize(self, stack.close)
        self._search: FunctionSearch | None = None
        self._strategy: Strategy | None = None
        self._waiting: list[TrialRequest] = []
        self._open: dict[int, _Open] = {}

    def _checked(self, trials: int | None = None) -> FunctionSearch:
        counted = {"search_algorithm": self._section["search_algorithm"] | ({"trials": trials} if trials else {})}
        self._search = FunctionSearch(self._section | counted, self._reports, self._seed, self._epochs or 1)
        return self._search

    def ask(self) -> Proposal | None:
        """Return the trial to run next, or None if there is none until an open one is told, or none at all."""
        context = (self._search if self._search and self._strategy else self._checked()).context
        with entered(context.scope()):
            if self._strategy is None:
                self._strategy = strategy_for(replace(context, allotment=BudgetedCounts(endless=True)))
                if self._strategy.in_lockstep:
                    raise InputError("population-based training copies trials' files, which needs `vega.optimize`")
                self._journal = Journal(context, context.section)
                self._waiting = self._journal.replay(self._strategy, retry_failed=False)
            is_new = not self._waiting
            request = self._strategy.ask() if is_new else self._waiting.pop(0)
        if isinstance(request, Idle):
            if request is not Idle.DONE:
                self._journal.note_wait()
            return None
        record = self._journal.begin(request, is_new, before_retry=lambda trial: None)
        record = replace(record, total_epochs=request.total_epochs or self._epochs or 1)
        self._open[record.id] = trial = _Open(record, request.pause_at or record.total_epochs or 1)
        return Proposal(record.id, dict(record.hps), record.seed, range(record.epochs, trial.stop))

    def report(self, trial: Proposal | int, epoch: int, value: object = None, /, **metrics: object) -> bool:
        """Record the result of an epoch, counted from 0. Returns True if the trial is to stop, which then ends it."""
        own, strategy = self._opened(trial)
        results = as_metrics(metrics) | as_result(value, self._objectives)
        own.record = self._journal.note_epoch(own.timed(), EpochEnded(epoch, results), strategy)
        if is_stopped := own.record.status is Status.STOPPED:
            strategy.tell(self._open.pop(own.record.id).record)
        return is_stopped

    def tell(self, trial: Proposal | int, value: object = None, /, **metrics: object) -> None:
        """End a trial with its result, which by default is its best epoch. An exception as the value makes it fail."""
        known = self._reports.store.trial(STEP, getattr(trial, "id", trial))  # type: ignore[arg-type]
        if known and known.status is Status.STOPPED:  # so that a loop which breaks off needs no other ending
            return
        own, strategy = self._opened(trial)
        history, total = self._journal.history(own.record), own.record.total_epochs or 1
        pauses = own.stop < total and len(history) >= own.stop
        outcome: dict[str, Any] = {"status": Status.PAUSED if pauses else Status.FINISHED}
        if isinstance(value, BaseException):
            outcome = {"status": Status.FAILED, "error": describe(value)}
        else:
            reported = history[max(history)] if pauses else best_epoch(history, self._objectives)
            try:
                outcome["performance"] = reported | as_metrics(metrics) | as_result(value, self._objectives)
                if missing := [name for name in self._objectives if name not in outcome["performance"]]:
                    raise InputError(f"trial {own.record.id} has no result for '{missing[0]}'")
                require_finite(outcome["performance"], list(self._objectives))
            except TrialFailed as error:
                outcome = {"status": Status.FAILED, "error": str(error)}
        strategy.tell(self._journal.end(replace(own.timed(), **outcome)))
        del self._open[own.record.id]

    def _opened(self, trial: Proposal | int) -> tuple[_Open, Strategy]:
        number = trial.id if isinstance(trial, Proposal) else trial
        if number not in self._open or self._strategy is None:
            raise InputError(f"trial {number} is not open: `ask` has not given it, or it has ended already")
        return self._open[number], self._strategy

    @property
    def _objectives(self) -> Any:
        assert self._search is not None
        return self._search.context.info.objectives

    def optimize(
        self, objective: Callable[..., object], trials: int | None = None, progress: Progress | None = None
    ) -> RunResult:
        """Run so many more trials of an objective, as `vega.optimize` does, and return the result of all so far."""
        if self._open:
            raise InputError(f"trial {next(iter(self._open))} is still open; `tell` its result first")
        check_objective(objective, self._epochs)
        before = sum(self._reports.store.trial_counts(STEP).values())
        search, self._strategy = self._checked(trials if trials is None else before + trials), None
        trainer, settings = ObjectiveTrainer(objective), CommonSettings(epochs=self._epochs or 1)
        runner = JobRunner(search.setup, lambda config: FunctionPlan(config, trainer, {}, settings))
        search.run(InlineExecutor(runner), progress or Progress())
        result = self.result
        if failed := [trial for trial in result.trials[before:] if trial.status is Status.FAILED]:
            count = f"{len(failed)} of {len(result.trials) - before}"
            warnings.warn(f"{count} trials failed, the first with: {failed[0].error}", stacklevel=3)
        return result

    @property
    def result(self) -> RunResult:
        """The trials so far, and the best of them. Raises RunFailed if none has finished within the constraints."""
        return (self._search or self._checked()).result()
