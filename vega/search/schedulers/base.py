"""The scheduler that runs every trial to its end, which the others extend."""

from dataclasses import dataclass

from vega.errors import InputError
from vega.report.records import Metrics, TrialRecord
from vega.search.problem import SearchProblem
from vega.search.space import Sample
from vega.search.strategy import Order


class Scheduler:
    """Only `note`, `observe` and `should_stop` may change what a scheduler later answers."""

    out_of_time = False
    in_lockstep = False

    def continuation(self, can_start: bool) -> Order | None:
        """Return an order for a paused trial, if one should go before a new trial."""
        return None

    def finish_leader(self) -> Order | None:
        return None

    def start(self, trial: int, sample: Sample) -> Order:
        return Order(trial=trial, hps=sample)

    def note(self, order: Order) -> None: ...

    def observe(self, trial: TrialRecord) -> None: ...

    def retry_of(self, order: Order) -> Order:
        """Return the order by which a trial runs again from its start, once its failure has been observed."""
        return order

    def watches(self, epoch: int) -> bool:
        return False

    def should_stop(self, trial: int, epoch: int, metrics: Metrics) -> bool:
        return False


@dataclass(frozen=True, kw_only=True)
class FullLength:
    """Run every trial to its end."""

    def scheduler(self, problem: SearchProblem) -> Scheduler:
        return Scheduler()


def full_length(problem: SearchProblem) -> int:
    if problem.epochs is None:
        raise InputError("this scheduler compares trials after equal epochs, so `trainer.epochs` cannot be searched")
    return min(problem.epochs, problem.most_epochs or problem.epochs)


def is_worth_a_rung(epochs: int, length: int) -> bool:
    """A rung just short of the end would save next to nothing."""
    return epochs * 1.5 <= length and epochs < length


def rungs_up_to(length: int, first: int, eta: int) -> list[int]:
    """Return epoch counts that grow `eta`-fold from `first`, the last being the whole length."""
    rungs = []
    while is_worth_a_rung(first, length):
        rungs.append(first)
        first *= eta
    return [*rungs, length]
