"""A step's writes to the records, and the journal of orders and results from which a resume rebuilds its strategy.

The networks that one trial has found, by sharing weights among them.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from vega.config.node import Node
from vega.execution.context import StepContext
from vega.registry import ClassFactory, ClassType
from vega.report.records import Metrics, Status, TrialRecord
from vega.search.plugin import space_method
from vega.search.space import Sample
from vega.search.strategy import Idle, Strategy, TrialRequest
from vega.seeding import derive_seed
from vega.storage.files import copy_file
from vega.storage.layout import TaskFolder, weights_name
from vega.storage.plain_data import plain
from vega.trainer.job import EpochEnded
from vega.trainer.trial_config import Candidate, compose_desc

DISCOVERED_KEY = "finds"  # in a trial's notes
# A trial's row shows only its latest state, so the journal keeps these of each earlier one.
_RESULT_FIELDS = ("id", "status", "performance", "epochs", "total_epochs", "seconds", "error")
_WORTH_A_SYNC_SECONDS = 1.0


@dataclass(frozen=True)
class DiscoveredCandidate:
    hps: Sample
    performance: Metrics
    weights: str | None = None  # a file in the folder of the trial that found it


def find_weights_name(place: int) -> str:
    return f"checkpoint_find_{place}.pth"  # so it goes when that trial's checkpoints do


def hand_out_weights(
    task: TaskFolder | None, step: str, records: Sequence[TrialRecord], discovered: Sequence[DiscoveredCandidate]
) -> None:
    """Done before the finds are on record: after a crash it is done again."""
    for record, find in zip(records, discovered, strict=True):
        if task and find.weights:
            task.trial(step, record.id).mkdir(parents=True, exist_ok=True)
            copy_file(
                task.trial(step, records[0].id) / find.weights, task.trial(step, record.id) / weights_name(record.id)
            )


class Journal:
    def __init__(self, context: StepContext, section: Node) -> None:
        self._store, self._step, self._seed, self._section = context.reports.store, context.name, context.seed, section
        self._inherited = dict(context.inherited_hps)
        self.trial_count = sum(self._store.trial_counts(self._step).values())

    def trials(self) -> Iterator[TrialRecord]:
        return self._store.trials(self._step)

    def history(self, trial: TrialRecord) -> dict[int, Metrics]:
        return self._store.epochs(self._step, trial.id) if trial.epochs else {}

    def seconds_so_far(self) -> float:
        return self._store.step(self._step).seconds

    def save_seconds(self, seconds: float) -> None:
        with self._store.transaction():
            self._store.save_step(replace(self._store.step(self._step), seconds=seconds))

    def note_wait(self) -> None:
        with self._store.transaction():
            self._store.append_journal(self._step, "wait", None)

    def begin(self, request: TrialRequest, is_new: bool, before_retry: Callable[[int], None]) -> TrialRecord:
        """Record that an order is being carried out. A trial that had failed starts from nothing."""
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
        record = replace(
            record,
            hps=self._inherited | request.hps,
            desc=desc_of(self._section, request),
            extras=request.extras | cloned,
        )
        with store.transaction():
            if is_new:
                store.append_journal(step, "order", vars(request))
            if retried or (is_new and cloned):
                store.forget_epochs(step, request.trial)
            if is_new and request.clone_from is not None:
                for epoch, metrics in store.epochs(step, request.clone_from).items():
                    store.save_epoch(step, request.trial, epoch, metrics)
            store.save_trial(step, record)
        self.trial_count += earlier is None
        return record

    def note_epoch(self, trial: TrialRecord, ended: EpochEnded, strategy: Strategy) -> TrialRecord:
        """Record an epoch and, in the same commit, the strategy's decision to stop the trial there."""
        store, step = self._store, self._step
        with store.transaction():
            store.save_epoch(step, trial.id, ended.epoch, ended.metrics)
            before, trial = trial.epochs, replace(trial, epochs=store.epoch_count(step, trial.id))
            if trial.epochs > before and strategy.watches(ended.epoch):
                entry: dict[str, Any] = {"trial": trial.id, "epoch": ended.epoch, "metrics": ended.metrics}
                store.append_journal(step, "epoch", entry)
                if strategy.should_stop(**entry):
                    return self._write_result(replace(trial, status=Status.STOPPED, performance=ended.metrics))
            store.save_trial(step, trial)
        return trial

    def records_of(
        self, finder: TrialRecord, discovered: Sequence[DiscoveredCandidate], planned: int
    ) -> list[TrialRecord]:
        """The first find is the finder's own result. The others get ids that no planned trial will need."""
        last = max(planned, *(trial.id for trial in self.trials()))
        records = []
        for place, find in enumerate(discovered):
            other = TrialRecord(
                id=last + place, status=Status.FINISHED, seed=finder.seed, extras={"found_by": finder.id}
            )
            own = (
                replace(other, started=time.time(), ended=time.time(), fitted_to=finder.fitted_to) if place else finder
            )
            desc = desc_of(self._section, TrialRequest(trial=own.id, hps=find.hps))
            records.append(replace(own, hps=self._inherited | find.hps, desc=desc, performance=find.performance))
        return records

    def end(self, trial: TrialRecord, discovered: Sequence[TrialRecord] = ()) -> TrialRecord:
        with self._store.transaction(sync=trial.seconds > _WORTH_A_SYNC_SECONDS):
            for find in discovered:
                self._store.save_trial(self._step, find)
            return self._write_result(trial)

    def stop_paused(self) -> list[TrialRecord]:
        """Close the trials that were never continued."""
        if Status.PAUSED not in self._store.trial_counts(self._step):
            return []
        with self._store.transaction(sync=True):
            return [
                self._write_result(replace(t, status=Status.STOPPED))
                for t in self.trials()
                if t.status is Status.PAUSED
            ]

    def replay(self, strategy: Strategy, retry_failed: bool) -> list[TrialRequest]:
        """Bring a fresh strategy up to date, and return the orders that are still to be carried out."""
        trials = {trial.id: trial for trial in self.trials()}
        latest: dict[int, TrialRequest] = {}
        for kind, entry in self._store.journal(self._step):
            if kind == "order":
                latest[entry["trial"]] = request = TrialRequest(**entry)
                strategy.recall(request)
            elif kind == "result":
                request = latest[entry["id"]]
                facts = entry | {
                    "status": Status(entry["status"]),
                    "hps": self._inherited | request.hps,
                    "extras": request.extras,
                }
                strategy.tell(replace(trials[request.trial], **facts))
                if facts["status"] is Status.FAILED:
                    latest[request.trial] = strategy.retry_of(request)
            elif kind == "epoch":
                strategy.should_stop(**entry)
            else:
                strategy.recall(Idle.WAIT)
        to_run = {Status.RUNNING, Status.INTERRUPTED} | ({Status.FAILED} if retry_failed else set())
        return [request for trial, request in latest.items() if trials[trial].status in to_run]

    def _write_result(self, trial: TrialRecord) -> TrialRecord:
        trial = replace(trial, ended=time.time())
        self._store.save_trial(self._step, trial)
        self._store.append_journal(self._step, "result", {name: getattr(trial, name) for name in _RESULT_FIELDS})
        return trial


def desc_of(section: Node, request: TrialRequest) -> dict[str, Any]:
    if not request.desc and (describe := users_describer(section)):
        return dict(plain(describe(dict(request.hps))))
    hps = Candidate.of(f"trial {request.trial}", network_part(request.hps), {}).hps
    return request.desc or compose_desc(section, hps).plain() or {}


def network_part(sample: Sample) -> Sample:
    return {key: value for key, value in sample.items() if key.partition(".")[0] == "network"}


def users_describer(section: Node) -> Callable[[Sample], Any] | None:
    """Return the `to_desc` of the step's search space, if that is a user's class with one."""
    name = section["search_space"]["type"]
    if not (name.given and ClassFactory.is_exists(ClassType.SEARCHSPACE, name.as_text)):
        return None
    maker = ClassFactory.get_cls(ClassType.SEARCHSPACE, name.as_text)
    return space_method(maker, "to_desc") if hasattr(maker, "to_desc") else None
