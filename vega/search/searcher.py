"""The `Searcher` interface, which suggests what to try, and the random, grid and Optuna searchers."""

import itertools
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from random import Random
from typing import TYPE_CHECKING

from vega.config.binding import signature_of
from vega.config.diagnostics import suggestion
from vega.errors import InputError, SettingError
from vega.lazy import is_installed, require_extra
from vega.report.ranking import costs
from vega.report.records import Status, TrialRecord
from vega.search.parameters import Choice, Interval, position
from vega.search.space import MAX_DRAWS, Sample, Space
from vega.search.strategy import EpochResult, SearchProblem

if TYPE_CHECKING:
    import optuna

MAX_CELLS = 100_000
_MAX_LISTED = 200_000
_RECENT_SAMPLES = 100
_OPTUNA_ATTEMPTS = 10


class Searcher(ABC):
    """Suggests the configurations to try, and learns from their results. A scheduler decides how long each trains.

    Define `suggest`, and those `on_trial_` methods that you need. A registered subclass is a `type` of
    `search_algorithm`, whose keys are the constructor's arguments after `problem`. A searcher is never stored: a resume
    makes a new one and repeats every call, so it must not read the clock, or draw on any generator but `rng`.
    """

    suggest_is_stateful = True  # clear it if `suggest` changes nothing, and a resume will skip those calls
    _repeats = False

    def __init__(self, problem: SearchProblem) -> None:
        self.problem = problem
        self.samples: dict[int, Sample] = {}  # by trial id; the trials of a warm start have negative ids
        self._taken: set[str] = set()

    @abstractmethod
    def suggest(self, rng: Random) -> Sample | None:
        """Return the hyperparameters of the next trial by their dotted keys, or None to start no more trials."""

    def on_trial_start(self, trial: int, sample: Sample) -> None:  # noqa: B027
        """Learn that a new trial starts, with a suggested sample or one that the user gave."""

    def on_trial_result(self, result: EpochResult) -> None:  # noqa: B027
        """Learn from one epoch of a running trial. Only a searcher that overrides this pays for the calls."""

    def on_trial_complete(self, trial: TrialRecord) -> None:  # noqa: B027
        """Learn that a trial has finished, failed, been stopped or paused. A continued trial is reported again.

        The record has `id`, `status`, `hps`, `performance`, `epochs`, `total_epochs`, `error`, and in `seconds` the
        trial's whole cost so far.
        """

    def add_trial(self, trial: int, sample: Sample) -> None:
        """Mark a sample as tried by a trial. The search calls this; subclasses override `on_trial_start`."""
        self.samples[trial] = sample
        self._taken.add(self.problem.identity(sample))
        self.on_trial_start(trial, sample)

    def is_usable(self, sample: Sample) -> bool:
        """Tell whether a sample is untried, not forbidden, and within the quota."""
        is_new = self._repeats or self.problem.identity(sample) not in self._taken
        return is_new and not self.problem.space.is_forbidden(sample) and self.problem.admits(sample, None)

    def suggest_random(self, rng: Random) -> Sample | None:
        """Return a random sample that is untried, allowed and within the quota, or None if none can be found."""
        space = self.problem.space
        listable = space.size() <= _MAX_LISTED
        for _ in range(int(min(MAX_DRAWS, 10 * space.size())) if listable else MAX_DRAWS):
            if self.is_usable(sample := space.draw(rng)):
                return sample
        if not listable:
            return next(filter(self.is_usable, self._last_resorts(rng)), None)
        # Nearly all are taken, so look for the rest one by one.
        left = list(filter(self.is_usable, space.samples()))
        return rng.choice(left) if left else None

    def _last_resorts(self, rng: Random) -> Iterator[Sample]:
        """Yield samples that may pass a tight quota: neighbors of recent trials, or at first the check's own draws."""
        space, as_in_the_check = self.problem.space, Random(0)
        recent = list(self.samples.values())[-_RECENT_SAMPLES:]
        for _ in range(MAX_DRAWS):
            yield space.mutate(rng.choice(recent), rng) if recent else space.draw(as_in_the_check)


class RandomSearcher(Searcher):
    """Suggests random samples, which are all different unless `repeats` is set."""

    suggest_is_stateful = False

    def __init__(self, problem: SearchProblem, repeats: bool = False) -> None:
        super().__init__(problem)
        self._repeats = repeats

    def suggest(self, rng: Random) -> Sample | None:
        return self.suggest_random(rng)


class GridSearcher(RandomSearcher):
    """Suggests the cells of the space's grid in order, and skips those that are taken or outside the quota."""

    def __init__(self, problem: SearchProblem) -> None:
        super().__init__(problem)
        self._cells = itertools.islice(problem.space.grid(), MAX_CELLS)
        self._next = next(self._cells, None)

    def suggest(self, rng: Random) -> Sample | None:
        while self._next is not None and not self.is_usable(self._next):
            self._next = next(self._cells, None)
        return self._next


def count_cells(space: Space, most: int | None) -> int:
    """Count the cells of a grid, up to `most`. Raise InputError if it has no end or is too large."""
    for key, parameter in space.parameters.items():
        if parameter.grid_size() == math.inf:
            raise InputError(f"a grid needs a number of points for '{key}'; give it a `slice`")
    cells = sum(1 for _ in itertools.islice(space.grid(), min(most or MAX_CELLS + 1, MAX_CELLS + 1)))
    if cells > MAX_CELLS:
        raise InputError(f"the grid has more than {MAX_CELLS:,} cells; make it coarser, or use AutoSearch")
    return cells


class OptunaSearcher(Searcher):
    """Lets an Optuna sampler choose. It sees choices as indices and objectives as costs; lists are drawn at random."""

    def __init__(self, problem: SearchProblem, sampler: str, params: dict[str, object]) -> None:
        super().__init__(problem)
        require_extra("optuna", "OptunaSearch", "optuna")
        import optuna

        self._states = optuna.trial.TrialState
        names = {name.lower(): name for name in optuna.samplers.__all__ if name.endswith("Sampler")}
        if (name := names.get(sampler.lower().removesuffix("sampler") + "sampler")) is None:
            raise SettingError("sampler", f"Optuna has no sampler '{sampler}'{suggestion(sampler, names.values())}")
        if name == "CmaEsSampler" and not is_installed("cmaes"):
            raise SettingError("sampler", "needs a further package; run: pip install cmaes")
        cls = getattr(optuna.samplers, name)
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            seed = {"seed": problem.seed} if "seed" in signature_of(cls) else {}
            directions = [optuna.study.StudyDirection.MINIMIZE] * len(problem.objectives)
            self._study = optuna.create_study(sampler=cls(**seed | params), directions=directions)
        # Samplers that run out call this, which works only within `optimize`. Their repeats tell us the same.
        self._study.stop = lambda: None  # type: ignore[method-assign]
        self._asked: tuple[optuna.Trial, Sample] | None = None
        self._open: dict[int, optuna.Trial] = {}

    def suggest(self, rng: Random) -> Sample | None:
        for _ in range(_OPTUNA_ATTEMPTS):
            self._asked = self._ask(rng)
            if self.is_usable(self._asked[1]):
                return self._asked[1]
            self._drop_asked()
        return self.suggest_random(rng)

    def on_trial_start(self, trial: int, sample: Sample) -> None:
        if self._asked is None or self._asked[1] != sample:  # not the sampler's own, so make it take this one
            self._drop_asked()
            self._study.enqueue_trial({k: c for k, v in sample.items() if (c := self._code(k, v)) is not None})
            self._asked = self._ask(Random(0))
        self._open[trial] = self._asked[0]
        self._asked = None

    def on_trial_complete(self, trial: TrialRecord) -> None:
        if trial.status is Status.PAUSED or (asked := self._open.pop(trial.id, None)) is None:
            return
        found = costs(trial.performance, self.problem.objectives)
        if trial.status is Status.FINISHED and found:
            self._study.tell(asked, list(found))
            return
        if found and len(found) == 1:
            asked.report(found[0], trial.epochs)
        self._study.tell(asked, state=self._states.PRUNED if trial.status is Status.STOPPED else self._states.FAIL)

    def _ask(self, rng: Random) -> tuple["optuna.Trial", Sample]:
        asked = self._study.ask()
        sample: Sample = {}
        for key, parameter in self.problem.space.parameters.items():
            if not self.problem.space.is_active(key, sample):
                continue
            if isinstance(parameter, Interval) and parameter.whole:
                sample[key] = asked.suggest_int(key, int(parameter.low), int(parameter.high), log=parameter.log)
            elif isinstance(parameter, Interval):
                sample[key] = asked.suggest_float(key, parameter.low, parameter.high, log=parameter.log)
            elif isinstance(parameter, Choice) and parameter.ordered:
                sample[key] = parameter.choices[asked.suggest_int(key, 0, len(parameter.choices) - 1)]
            elif isinstance(parameter, Choice):
                sample[key] = parameter.choices[asked.suggest_categorical(key, range(len(parameter.choices)))]
            else:
                sample[key] = parameter.draw(rng)
        return asked, sample

    def _code(self, key: str, value: object) -> object:
        parameter = self.problem.space.parameters[key]
        if isinstance(parameter, Choice):
            return position(value, parameter.choices)
        return value if isinstance(parameter, Interval) else None

    def _drop_asked(self) -> None:
        if self._asked is not None:
            self._study.tell(self._asked[0], state=self._states.FAIL)
            self._asked = None
