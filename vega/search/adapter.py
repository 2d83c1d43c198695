"""Runs an algorithm that speaks Vega's protocol as a strategy.

Its state is never stored. On resume its calls are made again, so it gets global generators of its own.
"""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from vega.config.dotted import flatten
from vega.errors import RunFailed
from vega.report.records import TrialRecord
from vega.search.problem import SearchProblem
from vega.search.strategy import Idle, Order, Strategy
from vega.seeding import PrivateRandomness, derive_seed
from vega.storage.plain_data import plain


class PluginStrategy(Strategy):
    uses_trial_folders = True

    def __init__(
        self,
        problem: SearchProblem,
        create: Callable[[], Any],
        trials: int | None,
        as_record: Callable[[TrialRecord], dict[str, Any]],
    ) -> None:
        self._problem, self._limit, self._as_record = problem, trials, as_record
        self._randomness = PrivateRandomness(derive_seed(problem.seed, "algorithm"))
        self._waiting: deque[Order] = deque()
        self._epochs_done: dict[int, int] = {}
        self._running: set[int] = set()
        self._strayed = False
        with self._randomness.active():
            self._algorithm = create()
            self.planned_trials = trials or getattr(self._algorithm, "max_samples", None)

    def ask(self) -> Order | Idle:
        if not self.may_start or (self._limit is not None and len(self._epochs_done) >= self._limit):
            return Idle.DONE
        answer = self._next_answer()
        if isinstance(answer, Order) and answer.trial in self._running:
            raise RunFailed(f"the search algorithm proposed worker_id {answer.trial} while that trial is running")
        if isinstance(answer, Order) and answer.trial in self._epochs_done and "trainer.epochs" not in answer.hps:
            raise RunFailed(
                f"the search algorithm proposed worker_id {answer.trial} again; give each sample a new one, "
                "or continue a trial by giving in 'trainer.epochs' how many epochs to add"
            )
        if isinstance(answer, Order) and not self._problem.admits(answer.hps, answer.desc):
            return Idle.AGAIN
        self._note(answer)
        return answer

    def recall(self, answer: Order | Idle) -> None:
        # Whatever it said then, a recorded wait may stand for a proposal that was outside the quota.
        if self._next_answer() != answer and isinstance(answer, Order) and not self._strayed:
            self._strayed = True
            self._problem.warn(
                "the search algorithm answers differently when its calls are replayed, so it draws on something other "
                "than the global generators and its results. Recorded trials stand, but later ones will differ from an "
                "unbroken run's"
            )
        self._note(answer)

    def tell(self, trial: TrialRecord) -> None:
        self._running.discard(trial.id)
        self._epochs_done[trial.id] = trial.epochs
        if hasattr(self._algorithm, "update"):
            with self._randomness.active():
                self._algorithm.update(self._as_record(trial))

    def _note(self, answer: Order | Idle) -> None:
        if isinstance(answer, Order):
            self._running.add(answer.trial)
            self._epochs_done.setdefault(answer.trial, 0)

    def _next_answer(self) -> Order | Idle:
        if not self._waiting:
            with self._randomness.active():
                completed = self._algorithm.is_completed
                if completed() if callable(completed) else completed:
                    return Idle.DONE
                found = self._algorithm.search()
                samples = found if isinstance(found, list) else [found]
                self._waiting.extend(self._order(sample) for sample in samples if sample is not None)
        if not self._waiting:
            return Idle.WAIT
        order = self._waiting.popleft()
        if done := self._epochs_done.get(order.trial):  # Vega's rungs: the same id again, for so many more epochs
            return replace(order, total_epochs=done + int(order.hps.get("trainer.epochs", done)))
        return order

    def _order(self, sample: Any) -> Order:
        decoded = hasattr(self._algorithm, "decode")
        if decoded:
            sample = self._algorithm.decode(sample)
        if isinstance(sample, Mapping) and {"worker_id", "encoded_desc"} <= sample.keys():
            extras = {key: value for key, value in sample.items() if key not in ("worker_id", "encoded_desc")}
            sample = (sample["worker_id"], sample["encoded_desc"], None, extras)
        if not (isinstance(sample, tuple) and 2 <= len(sample) <= 4 and str(sample[0]).isdecimal()):
            raise RunFailed(
                f"the search algorithm proposed {sample!r:.200}; expected {{'worker_id': number, 'encoded_desc': "
                "mapping}, (number, desc) or (number, desc, hps)"
            )
        desc, hps, extras = (plain(part or {}) for part in (*sample[1:], None, None)[:3])
        whole = bool(desc) and (decoded or "modules" in desc)
        return Order(
            trial=int(sample[0]),
            hps=self._flat(hps) if whole else self._flat(desc) | self._flat(hps),
            desc=desc if whole else None,
            extras=extras,
        )

    def _flat(self, nested: dict[str, Any]) -> dict[str, Any]:
        """Flatten, but leave a declared parameter's value whole even if it is a mapping."""
        flat: dict[str, Any] = {}
        for key, value in nested.items():
            flat |= {key: value} if key in self._problem.space.parameters else flatten({key: value})
        return flat
