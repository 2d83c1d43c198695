"""The built-in algorithms: a searcher each, which the key `scheduler` can pair with any scheduler."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from vega.config.node import Node
from vega.config.values import Count, Index
from vega.search.evolution import EvolutionSearcher
from vega.search.grid import GridSearcher, count_cells
from vega.search.optuna_searcher import OptunaSearcher
from vega.search.pairing import Pairing
from vega.search.problem import SearchProblem
from vega.search.schedulers.base import FullLength, Scheduler
from vega.search.schedulers.stopping import EarlyStopping
from vega.search.searcher import RandomSearcher, Searcher
from vega.search.space import Sample, Space
from vega.search.strategy import Strategy

if TYPE_CHECKING:
    from vega.networks.layers import DataShape

_USUAL_TRIALS = 50
_FEWEST_EPOCHS_TO_STOP = 3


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
        return Pairing(problem, self._searcher(problem), chosen, self._trial_count(problem))

    @abstractmethod
    def _searcher(self, problem: SearchProblem) -> Searcher: ...

    def _scheduler(self, problem: SearchProblem) -> Scheduler:
        return Scheduler()

    def _trial_count(self, problem: SearchProblem) -> int:
        return int(min(self.trials or self._usual_trials(), problem.space.size()))

    def _usual_trials(self) -> int:
        return _USUAL_TRIALS


def model_searcher(problem: SearchProblem, warm_up: int | None = None) -> Searcher:
    from vega.search.model.searcher import ModelSearcher  # SciPy is slow to import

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
