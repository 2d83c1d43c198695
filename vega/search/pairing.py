"""Every built-in algorithm is a searcher paired with a scheduler."""

from dataclasses import replace

from vega.report.records import Metrics, TrialRecord
from vega.search.problem import SearchProblem
from vega.search.schedulers.base import Scheduler
from vega.search.searcher import Searcher
from vega.search.space import Sample
from vega.search.strategy import Idle, Order, Strategy


class Pairing(Strategy):
    def __init__(self, problem: SearchProblem, searcher: Searcher, scheduler: Scheduler, trials: int) -> None:
        self._problem, self._searcher, self._scheduler = problem, searcher, scheduler
        self.planned_trials = self._limit = trials
        self.in_lockstep = scheduler.in_lockstep
        self._started = 0
        self._exhausted = False
        # By identity, since a screen under a budget may give another list after a resume.
        self._initial = {problem.identity(sample): sample for sample in complete_initial(problem)}
        self._initial_count = len(self._initial)
        for number, record in enumerate(problem.earlier, start=1):
            searcher.adopt(-number, record.hps)
            searcher.observe(replace(record, id=-number))

    def ask(self) -> Order | Idle:
        can_start = self.may_start and self._started < self._limit and not self._exhausted
        self._scheduler.out_of_time = self.out_of_time
        order = self._scheduler.continuation(can_start)
        if order is None and can_start:
            if (sample := self._propose()) is None:
                self._exhausted = True
                self._problem.warn(
                    f"after {self._started} trials, no untried configuration is allowed and within the quota"
                )
                return self.ask()
            order = self._scheduler.start(self._started + 1, sample)
        if order is None:
            return Idle.DONE
        self._note(order)
        return order

    def finish_leader(self) -> Order | None:
        if order := self._scheduler.finish_leader():
            self._note(order)
        return order

    def recall(self, answer: Order | Idle) -> None:
        if isinstance(answer, Order):
            if answer.trial > self._started and self._searcher.proposing_changes_it:
                self._propose()
            self._note(answer)

    def retry_of(self, order: Order) -> Order:
        return self._scheduler.retry_of(order)

    def watches(self, epoch: int) -> bool:
        return self._scheduler.watches(epoch)

    def should_stop(self, trial: int, epoch: int, metrics: Metrics) -> bool:
        return self._scheduler.should_stop(trial, epoch, metrics)

    def tell(self, trial: TrialRecord) -> None:
        self._searcher.observe(trial)
        self._scheduler.observe(trial)

    def _propose(self) -> Sample | None:
        if self._started < self._initial_count:
            return next(iter(self._initial.values()))
        return self._searcher.propose(self._problem.rng(self._started + 1))

    def _note(self, order: Order) -> None:
        if order.trial > self._started:
            self._started = order.trial
            sample = {key: value for key, value in order.hps.items() if key in self._problem.space.parameters}
            self._searcher.adopt(order.trial, sample)
            if self._started < self._initial_count:
                self._initial.pop(self._problem.identity(sample), None)
        self._scheduler.note(order)


def complete_initial(problem: SearchProblem) -> list[Sample]:
    found: dict[str, Sample] = {}
    for number, given in enumerate(problem.initial, start=1):
        rng = problem.rng("initial", number)
        tries = (problem.space.complete(given, rng) for _ in range(100))
        if sample := next((s for s in tries if not problem.space.is_forbidden(s) and problem.admits(s, None)), None):
            found.setdefault(problem.identity(sample), sample)
        else:
            problem.warn(f"the initial configuration {given} is forbidden or outside the quota, and is left out")
    return list(found.values())
