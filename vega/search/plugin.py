"""Support for search algorithms written for Vega's interface: their base classes, and the strategy that runs them."""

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
from vega.registry.scope import running_scope
from vega.report.records import TrialRecord
from vega.search.parameters import Choice, Interval, Parameter, position
from vega.search.space import MAX_DRAWS, Sample, Space
from vega.search.space_reader import read_space
from vega.search.strategy import Idle, SearchProblem, Strategy, TrialRequest
from vega.seeding import PrivateRandomness, derive_seed
from vega.storage.layout import TaskOps
from vega.storage.plain_data import plain

_MAX_GRID_ROWS = 100_000
AsRecord = Callable[[TrialRecord], dict[str, Any]]  # puts a trial into the form that Vega's plug-ins expect


class SearchAlgorithm(TaskOps):
    """The base of a search algorithm in Vega's protocol, which names its own trials and decides their lengths.

    Define `search` and `is_completed`, and perhaps `update`. `self.config` holds the algorithm's section.
    """

    config: Any = None
    search_space_list: list[dict[str, Any]] | None = None

    def __new__(cls, *args: object, **kwargs: object) -> "SearchAlgorithm":
        # Vega fills `config` before the constructor runs, and subclasses count on that.
        algorithm = super().__new__(cls)
        if scope := running_scope():
            algorithm.config = private_config(cls.config, scope.section.get("search_algorithm"))
            algorithm.search_space_list = [model.desc for model in scope.step.inputs] if scope.step else None
        else:
            algorithm.config = private_config(cls.config, {k: v for k, v in kwargs.items() if k != "search_space"})
        return algorithm

    def __init__(self, search_space: Any = None, **kwargs: object) -> None:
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
        """Whether the algorithm has nothing more to propose."""
        raise NotImplementedError(f"{type(self).__name__} must define the property is_completed")


class SearchSpace(Config):
    """The `search_space` section, with attribute access and sampling."""

    def __init__(self, desc: Mapping[str, object] | None = None) -> None:
        super().__init__(desc or {})

    @cached_property
    def _space(self) -> Space:
        return read_space(self)

    def sample(self) -> Sample:
        """Draw a random value for each active hyperparameter, by dotted key, seeded from Python's global generator."""
        return self._space.draw(Random(random.getrandbits(64)))

    def size(self) -> int:
        """Return the number of hyperparameters."""
        return len(self._space.parameters)

    def contains(self, sample: Mapping[str, object]) -> bool:
        """Tell whether a sample has exactly the active keys, within their ranges, and is not forbidden."""
        return self._space.contains(dict(sample))

    def get_hp_names(self) -> list[str]:
        """Return the keys of the hyperparameters, in the order of a row's columns."""
        return list(self._space.parameters)

    def get_hp(self, name: str) -> Config:
        """Return a hyperparameter's entry, with its key also as `name`."""
        return {entry.name: entry for entry in self.params()}[name]

    def params(self) -> list[Config]:
        """Return the entries of `hyperparameters`, each with its key also as `name`."""
        return [Config(entry, name=entry["key"]) for entry in self["hyperparameters"]]

    def get_sample_space(self, n: int = 1000, gridding: bool = False) -> NDArray[np.float64]:
        """Return `n` random rows of numbers, or the grid's, with a column for each hyperparameter.

        A number stands for itself, a choice for its position, and a list of bits or choices for the seed that draws it.
        """
        if gridding:
            return np.array(self._grid_rows(), float)
        rng = Random(random.getrandbits(64))
        return np.array([self._random_row(rng) for _ in range(n)], float)

    def decode(self, row: Sequence[float]) -> Sample:
        """Return the sample that a row of numbers stands for, with the nearest value where a number has none."""
        parameters = self._space.parameters
        if len(row) != len(parameters):
            raise InputError(f"a row needs {len(parameters)} numbers, and this has {len(row)}")
        values = {key: _value(parameters[key], float(number)) for key, number in zip(parameters, row, strict=True)}
        return self._space.complete(values, Random(0))

    def _random_row(self, rng: Random) -> list[float]:
        for _ in range(MAX_DRAWS):
            row = [_drawn(parameter, rng) for parameter in self._space.parameters.values()]
            if not self._space.is_forbidden(self.decode(row)):
                return row
        raise InputError(f"{MAX_DRAWS:,} random rows in a row were forbidden")

    def _grid_rows(self) -> list[list[float]]:
        parameters = self._space.parameters
        for key, parameter in parameters.items():
            if not isinstance(parameter, Choice | Interval) or parameter.grid_size() == float("inf"):
                raise InputError(f"'{key}' has no grid of numbers; a range needs `slice`")
        if len(cells := list(itertools.islice(self._space.grid(), _MAX_GRID_ROWS + 1))) > _MAX_GRID_ROWS:
            raise InputError(f"the grid has more than {_MAX_GRID_ROWS:,} rows")
        firsts = {key: next(parameter.grid()) for key, parameter in parameters.items()}  # for those that are inactive
        return [[_number(parameters[key], value) for key, value in (firsts | cell).items()] for cell in cells]


class PluginStrategy(Strategy):
    """Runs a `SearchAlgorithm` in the trial loop.

    Its state is never stored. A resume makes its calls again, so it gets global random generators of its own.
    """

    uses_trial_folders = True

    def __init__(
        self, problem: SearchProblem, create: Callable[[], Any], trials: int | None, as_record: AsRecord
    ) -> None:
        self._problem, self._limit, self._as_record = problem, trials, as_record
        self._randomness = PrivateRandomness(derive_seed(problem.seed, "algorithm"))
        self._waiting: deque[TrialRequest] = deque()
        self._epochs_done: dict[int, int] = {}
        self._running: set[int] = set()
        self._has_warned = False
        with self._randomness.active():
            self._algorithm = create()
            self.planned_trials = trials or getattr(self._algorithm, "max_samples", None)

    def ask(self) -> TrialRequest | Idle:
        if not self.may_start or (self._limit is not None and len(self._epochs_done) >= self._limit):
            return Idle.DONE
        answer = self._next_answer()
        if isinstance(answer, Idle):
            return answer
        if answer.trial in self._running:
            raise RunFailed(f"the search algorithm proposed worker_id {answer.trial} while that trial is running")
        if answer.trial in self._epochs_done and "trainer.epochs" not in answer.hps:
            raise RunFailed(
                f"the search algorithm proposed worker_id {answer.trial} again; give each sample a new one, "
                "or continue a trial by giving in 'trainer.epochs' how many epochs to add"
            )
        if not self._problem.admits(answer.hps, answer.desc):
            return Idle.AGAIN
        self._note(answer)
        return answer

    def recall(self, answer: TrialRequest | Idle) -> None:
        # Only requests are compared, since a recorded wait may stand for a proposal that was outside the quota.
        if self._next_answer() != answer and isinstance(answer, TrialRequest) and not self._has_warned:
            self._has_warned = True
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
                self._waiting.extend(self._as_request(sample) for sample in samples if sample is not None)
        if not self._waiting:
            return Idle.WAIT
        request = self._waiting.popleft()
        if done := self._epochs_done.get(request.trial):  # Vega's rungs: the same id again, for so many more epochs
            return replace(request, total_epochs=done + int(request.hps.get("trainer.epochs", done)))
        return request

    def _as_request(self, sample: Any) -> TrialRequest:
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
        if desc and (decoded or "modules" in desc):  # a whole network, and not values for some of its keys
            return TrialRequest(trial=int(sample[0]), hps=self._flat(hps), desc=desc, extras=extras)
        return TrialRequest(trial=int(sample[0]), hps=self._flat(desc) | self._flat(hps), extras=extras)

    def _flat(self, nested: Sample) -> Sample:
        """Flatten, but leave a declared parameter's value whole even if it is a mapping."""
        flat: Sample = {}
        for key, value in nested.items():
            flat |= {key: value} if key in self._problem.space.parameters else flatten({key: value})
        return flat


def space_method(maker: type, name: str) -> Callable[[Sample], object]:
    """Return a callable method of a user's search space class, creating an instance if the method needs one."""
    is_of_instances = inspect.isfunction(inspect.getattr_static(maker, name))
    method: Callable[[Sample], object] = getattr(maker() if is_of_instances else maker, name)
    return method


def _drawn(parameter: Parameter, rng: Random) -> float:
    return _number(parameter, parameter.draw(rng)) if isinstance(parameter, Choice | Interval) else rng.getrandbits(32)


def _number(parameter: Parameter, value: Any) -> float:
    return position(value, parameter.choices) if isinstance(parameter, Choice) else float(value)


def _value(parameter: Parameter, number: float) -> object:
    if isinstance(parameter, Choice):
        return list(parameter.values())[min(max(round(number), 0), len(parameter.choices) - 1)]
    if isinstance(parameter, Interval):
        within = min(max(number, parameter.low), parameter.high)
        return round(within) if parameter.whole else within
    return parameter.draw(Random(round(number)))
