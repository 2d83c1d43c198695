"""Recording a step's trials, with a journal of requests and results that a resume replays to rebuild the search."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict, cast

from vega.config.node import Node
from vega.execution.context import StepContext
from vega.registry import ClassFactory, ClassType
from vega.report.records import Metrics, Status, TrialRecord
from vega.search.plugin import space_method
from vega.search.space import Sample
from vega.search.strategy import EpochResult, Idle, Strategy, TrialRequest
from vega.seeding import derive_seed
from vega.storage.files import copy_file
from vega.storage.layout import TaskFolder, weights_name
from vega.storage.plain_data import plain
from vega.trainer.job import EpochEnded
from vega.trainer.trial_config import Candidate, compose_desc

DISCOVERED_KEY = "finds"  # the note in which a trial returns its DiscoveredCandidates
FINDINGS_KEY = "findings"  # a note with lines for the user, on what a search within one trial has found
_WORTH_A_SYNC_SECONDS = 1.0


@dataclass(frozen=True)
class DiscoveredCandidate:
    """A network that a weight-sharing trial has found and scored. It goes on record as a trial of its own."""

    hps: Sample
    performance: Metrics
    weights: str | None = None  # a file in the folder of the trial that found it
    fitted_to: dict[str, Any] | None = None  # if it differs from that trial's
    extras: dict[str, Any] = field(default_factory=dict)
    is_stopped: bool = False  # it has lost in an early round, so its scores cannot be set against the winner's
    desc: dict[str, Any] | None = None  # if it does not follow from `hps`


class _Order(TypedDict):
    """The stored entry "order": a new request of the strategy. An entry "wait" has no keys, and stands for `Idle`."""

    trial: int
    hps: Sample
    desc: dict[str, Any] | None
    total_epochs: int | None
    pause_at: int | None
    clone_from: int | None
    extras: dict[str, object]


class _Epoch(TypedDict):
    """The stored entry "epoch": an epoch after which the strategy was asked whether to stop the trial."""

    trial: int
    epoch: int
    metrics: Metrics


class _Report(_Epoch):
    """The stored entry "report": an epoch that was told to a strategy which listens to all of them."""

    seconds: float


class _Result(TypedDict):
    """The stored entry "result": how a request ended. The trial's own row shows only its latest state."""

    id: int
    status: str
    performance: Metrics
    epochs: int
    total_epochs: int | None
    seconds: float
    error: str | None


class Journal:
    """Records a step's trials, and logs their requests and results so that a resume can replay the search."""

    def __init__(self, context: StepContext, section: Node) -> None:
        self._store, self._section = context.reports.store, section
        self._step, self._seed = context.name, context.seed
        self._inherited = dict(context.inherited_hps)
        self.trial_count = sum(self._store.trial_counts(self._step).values())

    def trials(self) -> Iterator[TrialRecord]:
        """Yield the step's trials as they are on record, in the order of their ids."""
        return self._store.trials(self._step)

    def history(self, trial: TrialRecord) -> dict[int, Metrics]:
        """Return a trial's recorded metrics, by epoch."""
        return self._store.epochs(self._step, trial.id) if trial.epochs else {}

    def seconds_so_far(self) -> float:
        """Return the step's recorded running time, which includes that of earlier runs."""
        return self._store.step(self._step).seconds

    def save_seconds(self, seconds: float) -> None:
        """Record the step's running time, so that a kill does not lose it."""
        with self._store.transaction():
            self._store.save_step(replace(self._store.step(self._step), seconds=seconds))

    def note_wait(self) -> None:
        """Record that the search strategy had no trial to propose, since a replay must repeat that call too."""
        with self._store.transaction():
            self._store.append_journal(self._step, "wait", None)

    def begin(self, request: TrialRequest, is_new: bool, before_retry: Callable[[int], None]) -> TrialRecord:
        """Record a requested trial as running, and return its record. A trial that had failed starts from scratch."""
        store, step = self._store, self._step
        earlier = store.trial(step, request.trial)
        retried = earlier is not None and earlier.status is Status.FAILED
        if earlier is None or retried:
            record = TrialRecord(id=request.trial, seed=derive_seed(self._seed, request.trial), started=time.time())
        else:
            record = replace(earlier, status=Status.RUNNING, attempt=earlier.attempt + 1, performance={}, ended=None)
        if retried:
            before_retry(request.trial)
        cloned = {"cloned_from": request.clone_from} if request.clone_from is not None else {}
        hps = self._inherited | request.hps
        record = replace(record, hps=hps, desc=desc_of(self._section, request), extras=request.extras | cloned)
        with store.transaction():
            if is_new:
                store.append_journal(step, "order", _order_entry(request))
            if retried or (is_new and cloned):
                store.forget_epochs(step, request.trial)
            if is_new and request.clone_from is not None:
                for epoch, metrics in store.epochs(step, request.clone_from).items():
                    store.save_epoch(step, request.trial, epoch, metrics)
            store.save_trial(step, record)
        self.trial_count += earlier is None
        return record

    def note_epoch(self, trial: TrialRecord, ended: EpochEnded, strategy: Strategy) -> TrialRecord:
        """Record an epoch's metrics, pass them to the search strategy, and record any early stop, in one commit."""
        store, step = self._store, self._step
        with store.transaction():
            store.save_epoch(step, trial.id, ended.epoch, ended.metrics)
            count = store.epoch_count(step, trial.id)
            is_new = count > trial.epochs  # a trial that continues after a crash may send an epoch again
            trial = replace(trial, epochs=count)
            if is_new and strategy.listens_to_epochs:
                report = _Report(trial=trial.id, epoch=ended.epoch, metrics=ended.metrics, seconds=trial.seconds)
                store.append_journal(step, "report", report)
                strategy.tell_epoch(EpochResult(**report))
            if is_new and strategy.watches(ended.epoch):
                entry = _Epoch(trial=trial.id, epoch=ended.epoch, metrics=ended.metrics)
                store.append_journal(step, "epoch", entry)
                if strategy.should_stop(**entry):
                    return self._write_result(replace(trial, status=Status.STOPPED, performance=ended.metrics))
            store.save_trial(step, trial)
        return trial

    def records_of(
        self, finder: TrialRecord, discovered: Sequence[DiscoveredCandidate], planned: int
    ) -> list[TrialRecord]:
        """Make trial records for the networks that trial `finder` discovered. The first keeps the id of `finder`."""
        last = max(planned, *(trial.id for trial in self.trials()))
        records = []
        for place, candidate in enumerate(discovered):
            own = finder
            if place:
                status = Status.STOPPED if candidate.is_stopped else Status.FINISHED
                own = TrialRecord(id=last + place, status=status, seed=finder.seed)
                own = replace(own, extras={"found_by": finder.id}, started=time.time(), ended=time.time())
            desc = desc_of(self._section, TrialRequest(trial=own.id, hps=candidate.hps, desc=candidate.desc))
            hps = self._inherited | candidate.hps
            fitted_to = candidate.fitted_to or ({} if candidate.is_stopped else finder.fitted_to)
            own = replace(own, fitted_to=fitted_to, extras=own.extras | candidate.extras)
            records.append(replace(own, hps=hps, desc=desc, performance=candidate.performance))
        return records

    def end(self, trial: TrialRecord, discovered: Sequence[TrialRecord] = ()) -> TrialRecord:
        """Record the result of a trial's job, together with any networks that the trial discovered."""
        with self._store.transaction(sync=trial.seconds > _WORTH_A_SYNC_SECONDS):
            for candidate in discovered:
                self._store.save_trial(self._step, candidate)
            return self._write_result(trial)

    def stop_paused(self) -> list[TrialRecord]:
        """Mark the paused trials that were never continued as stopped, and return them."""
        if Status.PAUSED not in self._store.trial_counts(self._step):
            return []
        with self._store.transaction(sync=True):
            paused = [trial for trial in self.trials() if trial.status is Status.PAUSED]
            return [self._write_result(replace(trial, status=Status.STOPPED)) for trial in paused]

    def replay(self, strategy: Strategy, retry_failed: bool) -> list[TrialRequest]:
        """Replay the journal into a new search strategy for a resume, and return the requests that are still to run."""
        trials = {trial.id: trial for trial in self.trials()}
        latest: dict[int, TrialRequest] = {}
        for kind, entry in self._store.journal(self._step):
            if kind == "order":
                request = TrialRequest(**cast(_Order, entry))
                latest[request.trial] = request
                strategy.recall(request)
            elif kind == "result":
                request = latest[entry["id"]]
                requested = {"hps": self._inherited | request.hps, "extras": request.extras}
                record = replace(trials[request.trial], **entry | requested | {"status": Status(entry["status"])})
                strategy.tell(record)
                if record.status is Status.FAILED:
                    latest[request.trial] = strategy.retry_of(request)
            elif kind == "report":
                strategy.tell_epoch(EpochResult(**cast(_Report, entry)))
            elif kind == "epoch":
                strategy.should_stop(**cast(_Epoch, entry))
            else:
                strategy.recall(Idle.WAIT)
        to_run = {Status.RUNNING, Status.INTERRUPTED}
        if retry_failed:
            to_run.add(Status.FAILED)
        return [request for trial, request in latest.items() if trials[trial].status in to_run]

    def _write_result(self, trial: TrialRecord) -> TrialRecord:
        trial = replace(trial, ended=time.time())
        self._store.save_trial(self._step, trial)
        entry = _Result(
            id=trial.id, status=trial.status.value, performance=trial.performance, epochs=trial.epochs,
            total_epochs=trial.total_epochs, seconds=trial.seconds, error=trial.error,
        )  # fmt: skip
        self._store.append_journal(self._step, "result", entry)
        return trial


def _order_entry(request: TrialRequest) -> _Order:
    return _Order(
        trial=request.trial, hps=request.hps, desc=request.desc, total_epochs=request.total_epochs,
        pause_at=request.pause_at, clone_from=request.clone_from, extras=request.extras,
    )  # fmt: skip


def desc_of(section: Node, request: TrialRequest) -> dict[str, Any]:
    """Return the description of the network that a request trains in a step with this section."""
    if not request.desc and (describe := users_to_desc(section)):
        return dict(plain(describe(dict(request.hps))))
    hps = Candidate.of(f"trial {request.trial}", network_part(request.hps), {}).hps
    return request.desc or compose_desc(section, hps).plain() or {}


def network_part(sample: Sample) -> Sample:
    """Return the hyperparameters under `network`, which are those that describe the architecture."""
    return {key: value for key, value in sample.items() if key.partition(".")[0] == "network"}


def users_to_desc(section: Node) -> Callable[[Sample], object] | None:
    """Return the `to_desc` of the step's search space, if that is a user's class with one."""
    name = section["search_space"]["type"]
    if not (name.given and ClassFactory.is_exists(ClassType.SEARCHSPACE, name.as_text)):
        return None
    maker = ClassFactory.get_cls(ClassType.SEARCHSPACE, name.as_text)
    return space_method(maker, "to_desc") if hasattr(maker, "to_desc") else None


def candidate_weights_name(place: int) -> str:
    """Return the name of the file in which a trial leaves the weights of one discovered candidate."""
    return f"checkpoint_find_{place}.pth"  # named so that it is deleted with the trial's checkpoints


def copy_candidate_weights(
    task: TaskFolder | None, step: str, records: Sequence[TrialRecord], discovered: Sequence[DiscoveredCandidate]
) -> None:
    """Copy each candidate's weights to its own trial's folder. Call it before recording them, so a crash repeats it."""
    for record, candidate in zip(records, discovered, strict=True):
        if task and candidate.weights:
            folder = task.trial(step, record.id)
            folder.mkdir(parents=True, exist_ok=True)
            copy_file(task.trial(step, records[0].id) / candidate.weights, folder / weights_name(record.id))
