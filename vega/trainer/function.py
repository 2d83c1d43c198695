"""A plain function, or a class with `__call__(trial)`, as a trainer: the `Trial` that it is handed, and its plan."""

import copy
import inspect
import math
import operator
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, overload

from vega.config.attributes import Config
from vega.config.binding import bind, signature_of
from vega.config.diagnostics import Diagnostics
from vega.config.node import Node
from vega.errors import TrialFailed
from vega.report.ranking import rank_key
from vega.report.records import Metrics, Objectives
from vega.seeding import derive_seed, seed_globals
from vega.storage.files import partial_path, remove, replacing, sync
from vega.trainer.cache import Cache
from vega.trainer.distribution import written_distribution
from vega.trainer.job import Finished, JobContext
from vega.trainer.metrics import as_metrics
from vega.trainer.plan import CommonSettings, TrialPlan
from vega.trainer.timing import Workload
from vega.trainer.trial_config import TrialConfig

STATE_FOLDER = ".state"
_CLOCK_GRAIN_SECONDS = 2  # a file this young can change without its time stamp changing
_COMMON_KEYS = list(signature_of(CommonSettings).options)


class Trial:
    """The argument of a function trainer, from which it reads its settings and through which it reports metrics.

    id, seed: the trial's number, and a seed that depends only on the task's seed, the step and that number.
    hps, desc: the flat hyperparameters, and the network description if the step has one.
    weights: the file that an earlier step left for this model, or None.
    epochs: the epochs to run now, out of `total_epochs`. After a pause or an interruption they start above 0.
    """

    def __init__(self, context: JobContext, section: Node, seed: int, total_epochs: int) -> None:
        job = context.job
        self.id, self.seed, self.weights = job.trial, seed, job.weights
        self.hps: dict[str, Any] = copy.deepcopy(job.hps)
        self.desc: dict[str, Any] = copy.deepcopy(job.desc)
        self.total_epochs = total_epochs
        self._asked_epochs = math.inf if job.most_epochs == total_epochs else total_epochs
        self._context, self._section = context, section
        self._state = _SavedState(context.folder) if context.setup.folder else None
        # The last epoch always runs, since what follows the loop may need its variables.
        self._stop = min(job.pause_at or total_epochs, total_epochs)
        start = max(job.history, default=-1) + 1
        if start == self._stop:
            start -= 1
        if self._state and job.attempt > 1:
            start = self._state.restore(start)
        self._history: dict[int, Metrics] = {epoch: m for epoch, m in job.history.items() if epoch < start}
        self._start = start
        self._timed, self._lap_ended = start - 1, 0.0  # the latest epoch that has been timed, and when it ended
        if job.time_limit:
            planned = job.time_limit.epochs_to_plan(context.stopwatch.elapsed, self._stop - start)
            self._stop = self.total_epochs = start + planned
        self.epochs = Epochs(range(start, self._stop), seed, self._goes_on)

    @cached_property
    def dir(self) -> Path:
        """The trial's folder. After an interruption it is as it was at the last `report`."""
        self._context.folder.mkdir(parents=True, exist_ok=True)
        return self._context.folder

    @cached_property
    def config(self) -> Config:
        """The step's sections, with this trial's hyperparameters in place."""
        return Config(self._section.plain())

    @property
    def is_whole(self) -> bool:
        """Whether `epochs` reach the end of the training, which a pause or a budget may prevent."""
        return self._stop == self._asked_epochs

    def report(self, epoch: int, *result: object, **metrics: object) -> None:
        """Record an epoch's metrics. Save any state in `dir` first. Does not return if the trial is stopped.

        A `result` without a name is read like the function's own: as a mapping, or as the objectives in order.
        """
        objectives = self._context.setup.objectives
        self._report(epoch, metrics | as_result(result[0] if len(result) == 1 else result or None, objectives))

    def _report(self, epoch: int, metrics: Metrics) -> None:
        if (epoch := operator.index(epoch)) < 0:
            raise ValueError(f"epochs count from 0, got {epoch}")
        if self.epochs._current == epoch - 1:  # counted from 1, which must not make a resume skip an epoch
            epoch -= 1
        if epoch >= self.total_epochs and self.total_epochs < self._asked_epochs:
            raise _CutShort
        self._history[epoch] = as_metrics(metrics)
        saved = self._state is not None and epoch + 1 != self._stop and self._state.save(epoch + 1)
        self._goes_on(epoch)
        self._context.report(epoch, self._history[epoch], self.total_epochs)
        if saved and self._state:
            self._state.forget_before(epoch + 1)

    def _goes_on(self, epoch: int) -> bool:
        """Time an epoch that has ended, and tell whether there is to be another."""
        stopwatch, job = self._context.stopwatch, self._context.job
        if epoch > self._timed:
            elapsed = stopwatch.elapsed
            lap = elapsed - self._lap_ended
            self._timed, self._lap_ended = epoch, elapsed
            laps = epoch + 1 - self._start
            # Reports beyond the epochs that the function was given do not count as further epochs.
            stopwatch.switch("train", lap=laps <= max(self.total_epochs - self._start, 1))
            if laps == 1:
                stopwatch.move(lap, "setup", "train")
            elif laps == 2:  # only now can the first epoch be told from the function's own setting up
                stopwatch.move(max(0.0, self._lap_ended - 2 * lap), "train", "setup")
            if job.probe and stopwatch.has_seen_enough and (laps > 1 or lap > job.probe.patience / 3):
                self._stop = self.total_epochs = min(epoch + 1, self.total_epochs)
            if job.time_limit and (wanted := self._stop - epoch - 1) > 0:
                # A function that counts its epochs itself can be stopped only at the report after its last.
                overruns = self.epochs._current is None
                to_go = job.time_limit.epochs_to_go(elapsed, wanted, lap, is_first=laps == 1, overruns=overruns)
                self._stop = self.total_epochs = epoch + 1 + to_go
        return epoch + 1 < self._stop

    def _close(self) -> tuple[dict[int, Metrics], bool]:
        """Once the function has returned, return every epoch's metrics and whether the trial has only paused."""
        stopwatch = self._context.stopwatch
        stopwatch.switch("ending")
        if self._timed >= self._start:
            stopwatch.move(stopwatch.elapsed - self._lap_ended, "train", "ending")
        if self._context.job.probe:
            kept = sum(path.stat().st_size for path in self._context.folder.glob("*") if path.is_file())
            stopwatch.note_size("weights_bytes", kept)
            stopwatch.note_size("checkpoint_bytes", kept if self._timed > self._start else 0)
        done = max([*self._history, -1 if self.epochs._current is None else self.epochs._current]) + 1
        paused = self._stop <= done < self.total_epochs  # not if it ignored `epochs`, or broke off
        if self._state and done and (paused or self._context.job.may_continue):
            self._state.save(done)
        return self._history, paused


@dataclass(frozen=True)
class FunctionPlan(TrialPlan):
    """A trial that calls a user's function, with the arguments that its `trainer` section gives."""

    trial_config: TrialConfig
    component: Callable[..., Any]
    arguments: Mapping[str, object]
    settings: CommonSettings

    def workload(self, cache: Cache) -> Workload:
        return Workload(epochs=self.settings.epochs)

    def run(self, context: JobContext, seed: int, total_epochs: int) -> Finished:
        trial = Trial(context, self.trial_config.section, seed, total_epochs)
        seed_globals(seed)
        function = partial(self.component, **self.arguments)
        try:
            returned = function()(trial) if inspect.isclass(function.func) else function(trial)
        except _CutShort:
            returned = None
        objectives = context.setup.objectives
        history, paused = trial._close()
        reported = history[max(history)] if paused and history else best_epoch(history, objectives)
        return Finished(reported | as_result(returned, objectives), paused=paused)


def plan_function(
    component: Callable[..., Any],
    trial_config: TrialConfig,
    diagnostics: Diagnostics,
    kind: type[FunctionPlan] = FunctionPlan,
) -> FunctionPlan | None:
    """Check a function trainer against its section, and return its plan, or None after reporting the mistakes."""
    errors, section = diagnostics.error_count, trial_config.section["trainer"]
    options = list(signature_of(component).options)
    is_class = inspect.isclass(component)
    if inspect.isclass(component) and not any("__call__" in vars(base) for base in component.__mro__):
        diagnostics.error(section["type"], "a trainer class must extend vega.Trainer or define __call__(self, trial)")
    elif not is_class and not options:
        diagnostics.error(section["type"], "a trainer function takes the trial as its first argument")
    if written_distribution(section):
        reason = "needs the built-in trainer or a subclass; a function runs as one process"
        diagnostics.error(section["distributed"], reason)
        section = section.without("distributed", "mesh")
    # The search space may use any keys, whether or not the function declares them.
    sampled = [key.split(".")[1] for key in trial_config.candidate.hps if key.startswith("trainer.")]
    settings = bind(CommonSettings, section, diagnostics, elsewhere=section.entries)
    known = ["type", "distributed", *_COMMON_KEYS, *sampled]
    arguments = bind(component, section, diagnostics, supplied=[] if is_class else options[:1], elsewhere=known)
    if diagnostics.error_count > errors:
        return None
    return kind(trial_config, component, arguments, CommonSettings(**settings))


def best_epoch(history: dict[int, Metrics], objectives: Objectives) -> Metrics:
    """Return the metrics of the epoch that is best by the objectives reported, and of equals the latest."""
    reported = {name: way for name, way in objectives.items() if any(name in metrics for metrics in history.values())}
    return min(reversed(history.values()), key=lambda metrics: rank_key(metrics, reported), default={})


def as_result(returned: object, objectives: Objectives) -> Metrics:
    """Read a function's return value: a mapping of metrics, or the value of each objective in order."""
    if returned is None or isinstance(returned, Mapping):
        return as_metrics(returned or {})
    values = list(returned) if isinstance(returned, list | tuple) else [returned]
    names = list(objectives) or ["value"]
    if len(values) != len(names):
        wanted = ", ".join(names)
        raise TrialFailed(f"the function returned {returned!r:.80}; return a mapping of {wanted} to numbers")
    return as_metrics(dict(zip(names, values, strict=True)))


class _CutShort(BaseException):
    """Raised by `report` when time is up, to stop a function that does not loop over `trial.epochs`."""


class Epochs(Sequence[int]):
    """A range that seeds the global generators as each epoch begins, so a resumed epoch draws the same numbers."""

    def __init__(self, numbers: range, seed: int, goes_on: Callable[[int], bool]) -> None:
        self._numbers, self._seed, self._goes_on = numbers, seed, goes_on
        self.start, self.stop = numbers.start, numbers.stop
        self._current: int | None = None

    def __iter__(self) -> Iterator[int]:
        for epoch in self._numbers:
            seed_globals(derive_seed(self._seed, "epoch", epoch))
            self._current = epoch
            yield epoch
            if not self._goes_on(epoch):
                return

    def __len__(self) -> int:
        return len(self._numbers)

    def __contains__(self, epoch: object) -> bool:
        return epoch in self._numbers

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> range: ...
    def __getitem__(self, index: int | slice) -> int | range:
        return self._numbers[index]

    def __eq__(self, other: object) -> bool:
        return self._numbers == getattr(other, "_numbers", other)

    def __repr__(self) -> str:
        return repr(self._numbers)


class _SavedState:
    """Backups of a function trainer's folder, one made at each report, from which an interrupted trial resumes.

    A kill can land while the function rewrites its state, or between that and its report. Going back to the copy makes
    the folder agree with the records again.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._copies = folder / STATE_FOLDER
        self._settled: dict[Path, tuple[tuple[int, int], Path]] = {}  # each old file's size and time, and its copy

    def save(self, next_epoch: int) -> bool:
        """Copy the folder as it is before an epoch, and return False if there was nothing to copy."""
        if not self._folder.is_dir() or not any(self._folder.iterdir()):
            return False
        target = self._copies / str(next_epoch)
        earlier, self._settled = self._settled, {}

        def copy(source: str, destination: str) -> None:
            status = Path(source).stat()
            stamp = (status.st_size, status.st_mtime_ns)
            known, twin = earlier.get(Path(source), (None, None))
            if not (known == stamp and twin and _link(twin, destination)):
                shutil.copy2(source, destination)
                sync(Path(destination))
            if time.time() - status.st_mtime > _CLOCK_GRAIN_SECONDS:
                self._settled[Path(source)] = stamp, target / Path(destination).relative_to(draft)

        with replacing(target, durable=True) as draft:
            shutil.copytree(self._folder, draft, True, shutil.ignore_patterns(STATE_FOLDER), copy)
            remove(target)
        return True

    def forget_before(self, epoch: int) -> None:
        """Delete the copies that would resume at an earlier epoch than this one."""
        for number in self._numbers():
            if number < epoch:
                self._discard(number)

    def restore(self, next_epoch: int) -> int:
        """Put the folder back as it was before an epoch, and return the epoch from which to go on."""
        if not self._folder.is_dir():
            return next_epoch
        numbers = self._numbers()
        usable = max((number for number in numbers if number <= next_epoch), default=None)
        for path in list(self._folder.iterdir()):
            if path != self._copies:
                remove(path)
        if usable is not None:
            shutil.copytree(self._copies / str(usable), self._folder, symlinks=True, dirs_exist_ok=True)
            start = usable
        else:  # with only later copies, either the first is not on record yet or a power cut took the last records
            start = 0 if numbers else next_epoch
        for number in numbers:
            if start > 0 and number > next_epoch:
                self._discard(number)
        return start

    def _numbers(self) -> list[int]:
        return [int(path.name) for path in self._copies.glob("*") if path.name.isdecimal()]

    def _discard(self, number: int) -> None:
        doomed = partial_path(self._copies / str(number))  # renamed first, so that no half copy has a number
        remove((self._copies / str(number)).rename(doomed))


def _link(existing: Path, new: str) -> bool:
    try:
        os.link(existing, new)
    except OSError:
        return False
    return True
