"""The built-in algorithms: a searcher each, which the key `scheduler` can pair with any scheduler.

Every built-in algorithm is a searcher paired with a scheduler.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

from vega.config.binding import Count, Index
from vega.config.node import Node
from vega.report.records import Metrics, TrialRecord
from vega.search.evolution import EvolutionSearcher
from vega.search.optuna_searcher import OptunaSearcher
from vega.search.scheduler import EarlyStopping, FullLength, Scheduler
from vega.search.searcher import GridSearcher, RandomSearcher, Searcher, count_cells
from vega.search.space import Sample, Space
from vega.search.strategy import Idle, SearchProblem, Strategy, TrialRequest

if TYPE_CHECKING:
    from vega.networks.layers import DataShape

_USUAL_TRIALS = 50
_FEWEST_EPOCHS_TO_STOP = 3


class ScheduledSearch(Strategy):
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

    def ask(self) -> TrialRequest | Idle:
        can_start = self.may_start and self._started < self._limit and not self._exhausted
        self._scheduler.out_of_time = self.out_of_time
        request = self._scheduler.continuation(can_start)
        if request is None and can_start:
            if (sample := self._propose()) is None:
                self._exhausted = True
                self._problem.warn(
                    f"after {self._started} trials, no untried configuration is allowed and within the quota"
                )
                return self.ask()
            request = self._scheduler.start(self._started + 1, sample)
        if request is None:
            return Idle.DONE
        self._note(request)
        return request

    def finish_leader(self) -> TrialRequest | None:
        if request := self._scheduler.finish_leader():
            self._note(request)
        return request

    def recall(self, answer: TrialRequest | Idle) -> None:
        if isinstance(answer, TrialRequest):
            if answer.trial > self._started and self._searcher.proposing_changes_it:
                self._propose()
            self._note(answer)

    def retry_of(self, request: TrialRequest) -> TrialRequest:
        return self._scheduler.retry_of(request)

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

    def _note(self, request: TrialRequest) -> None:
        if request.trial > self._started:
            self._started = request.trial
            sample = {key: value for key, value in request.hps.items() if key in self._problem.space.parameters}
            self._searcher.adopt(request.trial, sample)
            if self._started < self._initial_count:
                self._initial.pop(self._problem.identity(sample), None)
        self._scheduler.note(request)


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


@dataclass(frozen=True, kw_only=True)
class Algorithm(ABC):
    """Its fields are its keys in `search_algorithm`."""

    trials: Count | None = None
    can_go_on: ClassVar[bool] = True  # past its usual count, to fill a budget
    sets_epochs: ClassVar[bool] = False  # with a scheduler of its own, whatever trainer.epochs says
    needs_network: ClassVar[bool] = False  # so it cannot tune a function
    inherits_weights: ClassVar[bool] = False  # its trials start from those of the step's input model
    needs_weights: ClassVar[bool] = False
    own_trainer: ClassVar[str | None] = None  # the registered name of one that it puts in place of the step's
    endings_share: ClassVar[float] = 1.0  # the most of a short budget that is kept for what follows the epochs
    finds_several: ClassVar[bool] = False  # networks in one trial

    def translated(self, step: Node) -> Node:
        """Return the step's sections with what Vega's files say elsewhere in its place here."""
        return step

    def shaped(self, step: Node, with_space: Callable[[Node], Node], data: "DataShape | None") -> Node:
        """Return the step's sections as its trials need them. `with_space` spells out a built-in space.

        `data` is None in a check that reads none.
        """
        return with_space(step)

    @property
    def leaves_weights(self) -> bool:
        return True

    def smallest(self, space: Space) -> Sample | None:
        """Return a sample that it can reach, though random draws hardly would."""
        return None

    def hands_on(self) -> int | None:
        """Return how many models to hand on if the file does not say; None for the Pareto front."""
        return None

    def strategy(self, problem: SearchProblem, scheduler: FullLength | None = None) -> Strategy:
        """Raises InputError if the algorithm cannot search this problem."""
        chosen = scheduler.scheduler(problem) if scheduler else self._scheduler(problem)
        return ScheduledSearch(problem, self._searcher(problem), chosen, self._trial_count(problem))

    @abstractmethod
    def _searcher(self, problem: SearchProblem) -> Searcher: ...

    def _scheduler(self, problem: SearchProblem) -> Scheduler:
        return Scheduler()

    def _trial_count(self, problem: SearchProblem) -> int:
        return int(min(self.trials or self._usual_trials(), problem.space.size()))

    def _usual_trials(self) -> int:
        return _USUAL_TRIALS


def model_searcher(problem: SearchProblem, warm_up: int | None = None) -> Searcher:
    from vega.search.model_searcher import ModelSearcher  # SciPy is slow to import

    return ModelSearcher(problem, warm_up)


@dataclass(frozen=True, kw_only=True)
class AutoSearch(Algorithm):
    """The one to use: a Gaussian process chooses the trials, and weak ones are stopped early if they have epochs."""

    def _searcher(self, problem: SearchProblem) -> Searcher:
        return model_searcher(problem)

    def _scheduler(self, problem: SearchProblem) -> Scheduler:
        # With several objectives, a small network that lags in accuracy may be just what is wanted.
        stoppable = (problem.epochs or 0) >= _FEWEST_EPOCHS_TO_STOP and len(problem.objectives) == 1
        return (EarlyStopping() if stoppable else FullLength()).scheduler(problem)


@dataclass(frozen=True, kw_only=True)
class RandomPolicy:
    num_sample: Count = 10


@dataclass(frozen=True, kw_only=True)
class RandomSearch(Algorithm):
    """Draw each trial at random. No configuration comes twice unless `repeats` is set."""

    repeats: bool = False
    policy: RandomPolicy = RandomPolicy()

    def _searcher(self, problem: SearchProblem) -> Searcher:
        return RandomSearcher(problem, self.repeats)

    def _trial_count(self, problem: SearchProblem) -> int:
        return (self.trials or self._usual_trials()) if self.repeats else super()._trial_count(problem)

    def _usual_trials(self) -> int:
        return self.policy.num_sample


@dataclass(frozen=True, kw_only=True)
class GridSearch(Algorithm):
    """Try every combination, or the first `trials` of them. FLOAT axes need `slice`."""

    can_go_on = False

    def _searcher(self, problem: SearchProblem) -> Searcher:
        return GridSearcher(problem)

    def _trial_count(self, problem: SearchProblem) -> int:
        cells = count_cells(problem.space, self.trials) + len(problem.initial)
        return min(cells, self.trials or cells)


@dataclass(frozen=True, kw_only=True)
class EvolutionPolicy:
    random_samples: Count = 32
    num_individual: Count = 8
    num_generation: Index = 4


@dataclass(frozen=True, kw_only=True)
class EvolutionAlgorithm(Algorithm):
    """After `random_samples` random trials: regularised evolution for one objective, NSGA-II for several."""

    policy: EvolutionPolicy = EvolutionPolicy()

    def _searcher(self, problem: SearchProblem) -> Searcher:
        # Ageing must not drop the random trials before any of them has had children.
        ageing = self.policy.random_samples if len(problem.objectives) == 1 else 0
        return EvolutionSearcher(problem, self.policy.random_samples, max(self.policy.num_individual, ageing))

    def _usual_trials(self) -> int:
        return self.policy.random_samples + self.policy.num_individual * self.policy.num_generation


@dataclass(frozen=True, kw_only=True)
class OptunaSearch(Algorithm):
    """Let a sampler of `optuna.samplers` choose, built with `params`. Needs the extra `optuna`."""

    sampler: str = "TPESampler"
    params: dict[str, Any] = field(default_factory=dict)

    def _searcher(self, problem: SearchProblem) -> Searcher:
        return OptunaSearcher(problem, self.sampler, self.params)
