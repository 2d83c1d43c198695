"""The classes that a user's search algorithm builds on, as Vega defined them.

Samples as rows of numbers, for a user's algorithm.

A number stands for itself and a choice for its position. A list of bits or choices is given by the seed that draws it.
Runs an algorithm that speaks Vega's protocol as a strategy.

Its state is never stored. On resume its calls are made again, so it gets global generators of its own.
"""

import inspect
import itertools
import random
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from random import Random
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vega.config.attributes import Config, private_config
from vega.config.node import flatten
from vega.errors import InputError, RunFailed
from vega.registry import ClassFactory, ClassType
from vega.registry.scope import current_scope
from vega.report.records import TrialRecord
from vega.search.parameters import Choice, Interval, Parameter, position
from vega.search.space import MAX_DRAWS, Sample, Space
from vega.search.space_reader import read_space
from vega.search.strategy import Idle, SearchProblem, Strategy, TrialRequest
from vega.seeding import PrivateRandomness, derive_seed
from vega.storage.layout import TaskOps
from vega.storage.plain_data import plain

MAX_GRID_ROWS = 100_000


def random_rows(space: Space, count: int, rng: Random) -> NDArray[np.float64]:
    def allowed_row() -> list[float]:
        for _ in range(MAX_DRAWS):
            row = [_drawn(parameter, rng) for parameter in space.parameters.values()]
            if not space.is_forbidden(sample_of(space, row)):
                return row
        raise InputError(f"{MAX_DRAWS:,} random rows in a row were forbidden")

    return np.array([allowed_row() for _ in range(count)], float)


def grid_rows(space: Space) -> NDArray[np.float64]:
    """An inactive hyperparameter has its first point."""
    for key, parameter in space.parameters.items():
        if not isinstance(parameter, Choice | Interval) or parameter.grid_size() == float("inf"):
            raise InputError(f"'{key}' has no grid of numbers; a range needs `slice`")
    if len(samples := list(itertools.islice(space.grid(), MAX_GRID_ROWS + 1))) > MAX_GRID_ROWS:
        raise InputError(f"the grid has more than {MAX_GRID_ROWS:,} rows")
    firsts = {key: next(parameter.grid()) for key, parameter in space.parameters.items()}
    return np.array([[_number(space.parameters[k], v) for k, v in (firsts | own).items()] for own in samples], float)


def sample_of(space: Space, row: Sequence[float]) -> Sample:
    """Take the nearest value where a number has none."""
    if len(row) != len(space.parameters):
        raise InputError(f"a row needs {len(space.parameters)} numbers, and this has {len(row)}")
    values = {
        key: _value(part, float(number)) for (key, part), number in zip(space.parameters.items(), row, strict=True)
    }
    return space.complete(values, Random(0))


def _drawn(parameter: Parameter, rng: Random) -> float:
    return _number(parameter, parameter.draw(rng)) if isinstance(parameter, Choice | Interval) else rng.getrandbits(32)


def _number(parameter: Parameter, value: Any) -> float:
    if isinstance(parameter, Choice):
        return position(value, parameter.choices)
    return float(value)


def _value(parameter: Parameter, number: float) -> Any:
    if isinstance(parameter, Choice):
        return list(parameter.values())[min(max(round(number), 0), len(parameter.choices) - 1)]
    if isinstance(parameter, Interval):
        within = min(max(number, parameter.low), parameter.high)
        return round(within) if parameter.whole else within
    return parameter.draw(Random(round(number)))


class SearchSpace(Config):
    """The `search_space` section, with attribute access and sampling."""

    def __init__(self, desc: Mapping[str, Any] | None = None) -> None:
        super().__init__(desc or {})

    @cached_property
    def _space(self) -> Space:
        return read_space(self)

    def sample(self) -> Sample:
        """Return a flat mapping of the active keys, drawn with Python's global generator."""
        return self._space.draw(random.Random(random.getrandbits(64)))

    def size(self) -> int:
        """Return the number of hyperparameters."""
        return len(self._space.parameters)

    def contains(self, sample: Mapping[str, Any]) -> bool:
        """Tell whether a sample has exactly the active keys, within their ranges, and is not forbidden."""
        return self._space.contains(dict(sample))

    def get_hp_names(self) -> list[str]:
        return list(self._space.parameters)

    def get_hp(self, name: str) -> Config:
        """Return a hyperparameter's entry, with its key also as `name`."""
        return {entry.name: entry for entry in self.params()}[name]

    def params(self) -> list[Config]:
        return [Config(entry, name=entry["key"]) for entry in self["hyperparameters"]]

    def get_sample_space(self, n: int = 1000, gridding: bool = False) -> Any:
        """Return `n` random rows of numbers, or the grid's, as a NumPy array with a column for each hyperparameter."""

        return (
            grid_rows(self._space) if gridding else random_rows(self._space, n, random.Random(random.getrandbits(64)))
        )

    def decode(self, row: Sequence[float]) -> Sample:

        return sample_of(self._space, row)


def space_method(maker: Any, name: str) -> Callable[[Any], Any]:
    """Return a method of a user's search space class, be it of the class or of an instance."""
    is_of_instances = inspect.isfunction(inspect.getattr_static(maker, name))
    method: Callable[[Any], Any] = getattr(maker() if is_of_instances else maker, name)
    return method


class SearchAlgorithm(TaskOps):
    """Define `search` and `is_completed`, and perhaps `update`. `self.config` holds the algorithm's section."""

    config: Any = None
    search_space_list: list[dict[str, Any]] | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> "SearchAlgorithm":
        # Here, since Vega fills `config` before the constructor runs.
        algorithm = super().__new__(cls)
        try:
            scope = current_scope()
        except LookupError:
            algorithm.config = private_config(cls.config, {k: v for k, v in kwargs.items() if k != "search_space"})
        else:
            algorithm.config = private_config(cls.config, scope.section.get("search_algorithm"))
            algorithm.search_space_list = [model.desc for model in scope.step.inputs] if scope.step else None
        return algorithm

    def __init__(self, search_space: Any = None, **kwargs: Any) -> None:
        self.search_space = search_space
        if codec := self.config.get("codec"):
            self.codec = ClassFactory.get_cls(ClassType.CODEC, codec)(search_space=search_space)

    def search(self) -> Any:
        """Return `{"worker_id", "encoded_desc"}`, `(id, desc)`, `(id, desc, hps)`, a list of these, or None."""
        raise NotImplementedError(f"{type(self).__name__} must define search()")

    def update(self, record: dict[str, Any]) -> None:
        """Learn from an ended trial. Its `rewards` are None if it failed."""

    @property
    def is_completed(self) -> bool:
        raise NotImplementedError(f"{type(self).__name__} must define the property is_completed")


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
        self._waiting: deque[TrialRequest] = deque()
        self._epochs_done: dict[int, int] = {}
        self._running: set[int] = set()
        self._strayed = False
        with self._randomness.active():
            self._algorithm = create()
            self.planned_trials = trials or getattr(self._algorithm, "max_samples", None)

    def ask(self) -> TrialRequest | Idle:
        if not self.may_start or (self._limit is not None and len(self._epochs_done) >= self._limit):
            return Idle.DONE
        answer = self._next_answer()
        if isinstance(answer, TrialRequest) and answer.trial in self._running:
            raise RunFailed(f"the search algorithm proposed worker_id {answer.trial} while that trial is running")
        if (
            isinstance(answer, TrialRequest)
            and answer.trial in self._epochs_done
            and "trainer.epochs" not in answer.hps
        ):
            raise RunFailed(
                f"the search algorithm proposed worker_id {answer.trial} again; give each sample a new one, "
                "or continue a trial by giving in 'trainer.epochs' how many epochs to add"
            )
        if isinstance(answer, TrialRequest) and not self._problem.admits(answer.hps, answer.desc):
            return Idle.AGAIN
        self._note(answer)
        return answer

    def recall(self, answer: TrialRequest | Idle) -> None:
        # Whatever it said then, a recorded wait may stand for a proposal that was outside the quota.
        if self._next_answer() != answer and isinstance(answer, TrialRequest) and not self._strayed:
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

    def _note(self, answer: TrialRequest | Idle) -> None:
        if isinstance(answer, TrialRequest):
            self._running.add(answer.trial)
            self._epochs_done.setdefault(answer.trial, 0)

    def _next_answer(self) -> TrialRequest | Idle:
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
        request = self._waiting.popleft()
        if done := self._epochs_done.get(request.trial):  # Vega's rungs: the same id again, for so many more epochs
            return replace(request, total_epochs=done + int(request.hps.get("trainer.epochs", done)))
        return request

    def _order(self, sample: Any) -> TrialRequest:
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
        return TrialRequest(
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
