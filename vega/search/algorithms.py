"""The built-in search algorithms. Each pairs a searcher, which picks trials, with a scheduler, which sets epochs."""

from abc import ABC
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from random import Random
from typing import TYPE_CHECKING, Any, ClassVar

from vega.config.binding import Count, Index, bind, build
from vega.config.diagnostics import Diagnostics
from vega.config.node import Node
from vega.errors import RunFailed
from vega.report.ranking import pareto_front
from vega.report.records import Metrics, Objectives, TrialRecord
from vega.search.evolution import EvolutionSearcher
from vega.search.scheduler import CurveRacing, FullLength, Scheduler
from vega.search.searcher import GridSearcher, OptunaSearcher, RandomSearcher, Searcher, count_cells
from vega.search.space import Sample, Space
from vega.search.strategy import EpochResult, Idle, SearchProblem, Strategy, TrialRequest
from vega.storage.plain_data import plain
from vega.users_code import is_built_in

if TYPE_CHECKING:
    from vega.networks.layers import DataShape

_USUAL_TRIALS = 50
_ATTEMPTS = 100
_TOLD_FIELDS = ("id", "status", "hps", "performance", "epochs", "total_epochs", "seconds", "error")
_FEWEST_EPOCHS_TO_STOP = 3


@dataclass(frozen=True, kw_only=True)
class Algorithm(ABC):  # noqa: B024 (subclasses have abstract methods)
    """The settings of a search algorithm, from which its strategy is made. Fields are keys of `search_algorithm`."""

    trials: Count | None = None
    can_add_trials: ClassVar[bool] = True  # it may run more than its usual number of trials, to fill a budget
    sets_epochs: ClassVar[bool] = False  # its own scheduler decides the epochs, and not `trainer.epochs`
    needs_network: ClassVar[bool] = False  # it cannot tune a function
    inherits_weights: ClassVar[bool] = False  # its trials start from the weights of the step's input model
    needs_weights: ClassVar[bool] = False  # that model must have been trained
    own_trainer: ClassVar[str | None] = None  # the registered name of a trainer that replaces the step's
    ending_share_of_budget: ClassVar[float] = 1.0  # the most of a short budget that is kept for work after the epochs
    counts_time_as_epochs: ClassVar[bool] = False  # its trial's epochs only show how much of its time has passed
    discovers_several: ClassVar[bool] = False  # one trial discovers several networks

    def translated(self, step: Node) -> Node:
        """Return the step with settings moved from where Vega's pipeline files keep them to where we read them."""
        return step

    def shaped(self, step: Node, with_space: Callable[[Node], Node], data: "DataShape | None") -> Node:
        """Return the step with its search space expanded, and any other settings that this algorithm's trials need.

        `with_space` expands a built-in space into hyperparameters. `data` is None in a check that reads no data.
        """
        return with_space(step)

    @property
    def leaves_weights(self) -> bool:
        """Whether the models that the search hands on have trained weights."""
        return True

    def smallest(self, space: Space) -> Sample | None:
        """Return the smallest network's sample, or None. It shows that a quota can be met if random draws cannot."""
        return None

    def default_hand_on(self) -> int | None:
        """Return how many models the next step gets if the file does not say, or None for the Pareto front."""
        return None

    def choose(self, trials: Sequence[TrialRecord], objectives: Objectives, bounds: Sequence[str]) -> list[TrialRecord]:
        """Return the trials within the `bounds` to hand on, best first, if no count of them is set."""
        return pareto_front(trials, objectives, bounds)

    def strategy(self, problem: SearchProblem, scheduler: FullLength | None = None) -> Strategy:
        """Return a fresh strategy, with `scheduler` in place of its own. Raise InputError if the problem is unfit."""
        chosen = scheduler.scheduler(problem) if scheduler else self._scheduler(problem)
        return ScheduledSearch(problem, self._searcher(problem), chosen, self._trial_count(problem))

    def _searcher(self, problem: SearchProblem) -> Searcher:
        return RandomSearcher(problem)

    def _scheduler(self, problem: SearchProblem) -> Scheduler:
        return Scheduler()

    def _trial_count(self, problem: SearchProblem) -> int:
        return int(min(self.trials or self._usual_trials(), problem.space.size()))

    def _usual_trials(self) -> int:
        return _USUAL_TRIALS


def model_searcher(problem: SearchProblem, warm_up: int | None = None) -> Searcher:
    """Return the Gaussian-process searcher, which starts to model after `warm_up` results."""
    from vega.search.model_searcher import ModelSearcher  # SciPy is slow to import

    return ModelSearcher(problem, warm_up)


@dataclass(frozen=True, kw_only=True)
class AutoSearch(Algorithm):
    """The default: a Gaussian process chooses the trials, and weak ones are stopped early if they have epochs."""

    def strategy(self, problem: SearchProblem, scheduler: FullLength | None = None) -> Strategy:
        if problem.own and not problem.earlier:
            # The user has not asked for this trial, so it is no news if the quota rules it out.
            own = complete_initial(replace(problem, initial=[problem.own], warn=lambda message: None))
            problem = replace(problem, initial=[*problem.initial, *own])
        return super().strategy(problem, scheduler)

    def _searcher(self, problem: SearchProblem) -> Searcher:
        return model_searcher(problem)

    def _scheduler(self, problem: SearchProblem) -> Scheduler:
        # With several objectives, a small network that lags in accuracy may be just what is wanted.
        stoppable = (problem.epochs or 0) >= _FEWEST_EPOCHS_TO_STOP and len(problem.objectives) == 1
        return CurveRacing().scheduler(problem) if stoppable else Scheduler()


@dataclass(frozen=True, kw_only=True)
class RandomPolicy:
    """The `policy` of `RandomSearch`, with Vega's key for the number of trials."""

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

    can_add_trials = False

    def _searcher(self, problem: SearchProblem) -> Searcher:
        return GridSearcher(problem)

    def _trial_count(self, problem: SearchProblem) -> int:
        cells = count_cells(problem.space, self.trials) + len(problem.initial)
        return min(cells, self.trials or cells)


@dataclass(frozen=True, kw_only=True)
class EvolutionPolicy:
    """The `policy` of `EvolutionAlgorithm`: the random trials, then the size and number of the generations."""

    random_samples: Count = 32
    num_individual: Count = 8
    num_generation: Index = 4


@dataclass(frozen=True, kw_only=True)
class EvolutionAlgorithm(Algorithm):
    """After `random_samples` random trials: regularized evolution for one objective, NSGA-II for several."""

    policy: EvolutionPolicy = EvolutionPolicy()

    def _searcher(self, problem: SearchProblem) -> Searcher:
        # Aging must not drop the random trials before any of them has had children.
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


@dataclass(frozen=True, kw_only=True)
class _CustomSearch(Algorithm):
    """Runs a user's `Searcher`, with all the keys that built-in algorithms share."""

    make_searcher: Callable[[SearchProblem], Searcher]

    def _searcher(self, problem: SearchProblem) -> Searcher:
        return self.make_searcher(problem)


def algorithm_class(component: object) -> type[Algorithm] | None:
    """Return the class that runs a registered search algorithm, or None for one written for Vega's interface."""
    if isinstance(component, type) and issubclass(component, Searcher):
        return _CustomSearch
    return component if isinstance(component, type) and issubclass(component, Algorithm) else None


def build_algorithm(
    component: Callable[..., Searcher], section: Node, diagnostics: Diagnostics, elsewhere: Iterable[str] = ()
) -> Algorithm | None:
    """Build a registered `Algorithm` or `Searcher` from its section. `elsewhere` are the keys that the step reads."""
    if (cls := algorithm_class(component)) is not _CustomSearch:
        return build(cls, section, diagnostics, elsewhere=elsewhere) if cls else None
    arguments = bind(component, section, diagnostics, supplied=["problem"], elsewhere=[*elsewhere, "trials"])
    shared = bind(Algorithm, section, diagnostics, elsewhere=section.entries)
    return _CustomSearch(make_searcher=partial(component, **arguments), **shared)


class ScheduledSearch(Strategy):
    """The strategy in which a searcher chooses each new trial, and a scheduler decides how long it trains."""

    def __init__(self, problem: SearchProblem, searcher: Searcher, scheduler: Scheduler, trials: int) -> None:
        self._problem, self._searcher, self._scheduler = problem, searcher, scheduler
        self.planned_trials = self._limit = trials
        self.in_lockstep = scheduler.in_lockstep
        self.listens_to_epochs = type(searcher).on_trial_result is not Searcher.on_trial_result
        self._started = 0
        self._exhausted = False
        # Keyed by identity and not by position, since screening under a budget may give another list after a resume.
        self._initial = {problem.identity(sample): sample for sample in complete_initial(problem)}
        self._initial_count = len(self._initial)
        for number, record in enumerate(problem.earlier, start=1):
            searcher.add_trial(-number, record.hps)
            searcher.on_trial_complete(replace(record, id=-number))

    def ask(self) -> TrialRequest | Idle:
        can_start = self.may_start and self._started < self._limit and not self._exhausted
        self._scheduler.out_of_time = self.out_of_time
        request = self._scheduler.continuation(can_start)
        if request is None and can_start:
            if (sample := self._suggest()) is None:
                return self._end_suggestions()
            request = self._scheduler.start(self._started + 1, sample)
        if request is None:
            return Idle.DONE
        self._on_request(request)
        return request

    def finish_leader(self) -> TrialRequest | None:
        if request := self._scheduler.finish_leader():
            self._on_request(request)
        return request

    def recall(self, answer: TrialRequest | Idle) -> None:
        if isinstance(answer, TrialRequest):
            if answer.trial > self._started and self._searcher.suggest_is_stateful:
                self._suggest()
            self._on_request(answer)
        else:  # the searcher had no suggestion
            self._exhausted = self._suggest() is None

    def retry_of(self, request: TrialRequest) -> TrialRequest:
        return self._scheduler.retry_of(request)

    def watches(self, epoch: int) -> bool:
        return self._scheduler.watches(epoch)

    def should_stop(self, trial: int, epoch: int, metrics: Metrics) -> bool:
        return self._scheduler.should_stop(trial, epoch, metrics)

    def tell_epoch(self, result: EpochResult) -> None:
        self._searcher.on_trial_result(result)

    def tell(self, trial: TrialRecord) -> None:
        # The other fields are not in the journal, so a replay could not give them as they were at the time.
        result = TrialRecord(**{name: getattr(trial, name) for name in _TOLD_FIELDS})
        self._searcher.on_trial_complete(result)
        self._scheduler.on_trial_complete(result)

    def for_simulation(self) -> Strategy:
        if is_built_in(self._searcher):
            return self
        # A user's searcher may count on metrics or files that a forecast does not make up.
        return ScheduledSearch(self._problem, RandomSearcher(self._problem), self._scheduler, self._limit)

    def _suggest(self) -> Sample | None:
        if self._started < self._initial_count:
            return next(iter(self._initial.values()))
        rng = self._problem.rng(self._started + 1)
        return self._searcher.suggest(rng) if is_built_in(self._searcher) else _checked_suggestion(self._searcher, rng)

    def _end_suggestions(self) -> TrialRequest | Idle:
        self._exhausted = True
        if is_built_in(self._searcher):
            reason = "no untried configuration is allowed and within the quota"
            self._problem.warn(f"after {self._started} trials, {reason}")
            return self.ask()
        self._problem.warn(f"after {self._started} trials, {type(self._searcher).__name__} has no more suggestions")
        return Idle.AGAIN  # this answer is journaled, so that a resume asks at the same point, and not later

    def _on_request(self, request: TrialRequest) -> None:
        if request.trial > self._started:
            self._started = request.trial
            sample = {key: value for key, value in request.hps.items() if key in self._problem.space.parameters}
            self._searcher.add_trial(request.trial, sample)
            if self._started < self._initial_count:
                self._initial.pop(self._problem.identity(sample), None)
        self._scheduler.on_request(request)


def _checked_suggestion(searcher: Searcher, rng: Random) -> Sample | None:
    """Validate a user's suggestion against the space and the quota. If many in a row are unusable, draw at random."""
    space = searcher.problem.space
    for _ in range(_ATTEMPTS):
        if (given := plain(searcher.suggest(rng))) is None:
            return None
        if not (isinstance(given, dict) and space.has_values(given)):
            raise RunFailed(f"{type(searcher).__name__} suggested {given!r:.200}, which is not in the search space")
        if searcher.is_usable(sample := space.complete(given, rng)):
            return sample
    return searcher.suggest_random(rng)


def complete_initial(problem: SearchProblem) -> list[Sample]:
    """Return the initial configurations that can be used, with their missing values drawn."""
    found: dict[str, Sample] = {}
    for number, given in enumerate(problem.initial, start=1):
        rng = problem.rng("initial", number)
        tries = (problem.space.complete(given, rng) for _ in range(_ATTEMPTS))
        if sample := next((s for s in tries if not problem.space.is_forbidden(s) and problem.admits(s, None)), None):
            found.setdefault(problem.identity(sample), sample)
        else:
            problem.warn(f"the initial configuration {given} is forbidden or outside the quota, and is left out")
    return list(found.values())
