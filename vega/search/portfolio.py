"""`PortfolioSearch`: settings that are good on most tables come first, and then changes to those that did best."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from vega.config.binding import Count
from vega.config.diagnostics import config_error
from vega.config.node import Node, typed
from vega.errors import SettingError
from vega.report.ranking import costs
from vega.report.records import Objectives, Status, TrialRecord
from vega.search.algorithms import Algorithm
from vega.search.evolution import best_trials
from vega.search.scheduler import FullLength
from vega.search.space import Sample, sample_key
from vega.search.strategy import Idle, SearchProblem, Strategy, TrialRequest

if TYPE_CHECKING:
    from vega.networks.layers import DataShape

Learner = Literal["LightGBM", "CatBoost", "RealMLP", "TabM", "LinearModel", "MiniLM"]
TABLE_LEARNERS: tuple[Learner, ...] = ("LightGBM", "RealMLP", "CatBoost", "LinearModel", "TabM")
_TYPE, _TIME_SHARE, _SIZE_KEYS = "network.type", "trainer.time_share", ("max_parameters", "max_bytes")


@dataclass(frozen=True)
class _Entry:
    """One configuration of the portfolio."""

    learner: Learner
    time_share: float
    settings: dict[str, Any] = field(default_factory=dict)
    size_share: float | None = None  # of the limits, if there are any. With None it may teach a smaller model
    needs_limits: bool = False  # without any it would repeat another entry
    minds_skew: bool = True  # whether it takes the Poisson loss for a skewed target


_PORTFOLIO = (
    _Entry("LightGBM", 0.2),
    _Entry("RealMLP", 0.6),
    _Entry("LinearModel", 0.1, size_share=1.0),
    _Entry("MiniLM", 0.85, size_share=0.8),
    _Entry("CatBoost", 0.4, size_share=1.0),
    _Entry("LightGBM", 0.35, {"leaves": 127, "min_rows": 5, "column_share": 0.5, "rate": 0.03}),
    _Entry("RealMLP", 0.4, size_share=0.5, needs_limits=True),
    _Entry("LightGBM", 0.3, {"leaves": 6, "min_rows": 10, "column_share": 0.4, "bins": 1023}, size_share=0.5),
    _Entry("LinearModel", 0.2, {"l2": 10.0, "knots": 4}, size_share=0.2),
    _Entry("RealMLP", 0.6, {"embedding": "periodic", "frequency": 0.1, "width": 128, "epochs": 40}),
    _Entry("CatBoost", 0.5, {"depth": 4}, size_share=0.5, minds_skew=False),
    _Entry("LightGBM", 0.4, {"leaves": 63, "min_rows": 3, "column_share": 0.7, "extra_trees": True}, minds_skew=False),
    _Entry("RealMLP", 0.7, {"embedding": "periodic", "frequency": 3.0}, minds_skew=False),
    _Entry("TabM", 0.7),
    _Entry("MiniLM", 0.85, {"depth": 3, "rate": 3e-4}, size_share=0.8),
    _Entry("CatBoost", 0.7, {"depth": 8, "rate": 0.04}),
    _Entry("RealMLP", 0.9, {"width": 256, "epochs": 200}),
)
# Each key that the search changes, with the default of its estimator and the values that it may get, in order.
_CHOICES: dict[str, dict[str, tuple[Any, list[Any]]]] = {
    "LightGBM": {
        "rate": (0.05, [0.01, 0.02, 0.03, 0.05, 0.1]),
        "leaves": (31, [2, 3, 6, 15, 31, 63, 127, 255]),
        "min_rows": (20, [1, 3, 5, 10, 20, 50, 100]),
        "column_share": (0.8, [0.15, 0.25, 0.4, 0.5, 0.7, 0.8, 1.0]),
        "row_share": (0.8, [0.5, 0.8, 1.0]),
        "l2": (1.0, [0.0, 0.1, 1.0, 10.0, 50.0]),
        "extra_trees": (False, [False, True]),
    },
    "CatBoost": {
        "rate": (0.05, [0.02, 0.04, 0.05, 0.1]),
        "depth": (6, [2, 3, 4, 5, 6, 7, 8, 9]),
        "l2": (3.0, [1.0, 3.0, 10.0, 30.0]),
        "randomness": (1.0, [0.2, 1.0, 5.0]),
    },
    "RealMLP": {
        "width": (192, [64, 128, 192, 256, 384, 512]),
        "depth": (3, [1, 2, 3, 4]),
        "embedding": ("piecewise", ["none", "periodic", "piecewise"]),
        "frequency": (1.0, [0.03, 0.1, 0.3, 1.0, 3.0, 10.0]),
        "dropout": (0.0, [0.0, 0.05, 0.15, 0.3]),
        "rate": (0.01, [0.003, 0.01, 0.02]),
        "weight_decay": (0.5, [0.02, 0.1, 0.5, 1.5]),
        "epochs": (100, [20, 40, 100, 200, 400]),
    },
    "TabM": {
        "width": (128, [64, 128, 256]),
        "depth": (2, [1, 2, 3]),
        "embedding": ("periodic", ["none", "periodic", "piecewise"]),
        "dropout": (0.0, [0.0, 0.05, 0.15, 0.3]),
        "rate": (0.01, [0.003, 0.01, 0.02]),
        "epochs": (50, [20, 50, 100, 200]),
    },
    "LinearModel": {"l2": (1.0, [0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0]), "knots": (0, [0, 2, 4, 8])},
    "MiniLM": {
        "depth": (6, [1, 2, 3, 4, 6]),
        "vocabulary": (32_000, [2000, 4000, 8000, 16_000, 32_000]),
        "rate": (1.5e-4, [5e-5, 1e-4, 1.5e-4, 3e-4]),
        "epochs": (4, [2, 4, 8]),
    },
}
_LATER_TIME_SHARE = 0.7
_HALVING_GAP = 0.03  # a learner whose best loss is so much above the best of all gets half of the time
_USUAL_SECONDS = 1.0  # of a trial, until its learner has ended one
_MOST_TRIALS, _ATTEMPTS = 300, 20
_PARENTS = 3
_HANDED_ON, _HANDED_ON_LIMITED = 4, 2  # of each learner, and of each learner and size
_UNSUITED = ("scheduler", "warm_start", "screen", "initial")


@dataclass(frozen=True, kw_only=True)
class PortfolioSearch(Algorithm):
    """Fit estimators that are good on most tables, and then vary the best, giving time to the learners that repay it.

    It hands on the best few of each learner, for an `EnsemblePipeStep`.
    """

    learners: Annotated[list[Learner], Field(min_length=1)] = field(default_factory=lambda: list(TABLE_LEARNERS))
    skewed_target: bool = False  # if so, most trials learn its logarithm, by the Poisson loss
    max_parameters: Count | None = None  # these two are for one fold's model, in some of the trials
    max_bytes: Count | None = None

    needs_network = True

    def shaped(self, step: Node, with_space: Callable[[Node], Node], data: "DataShape | None") -> Node:
        algorithm = typed(step["search_algorithm"])
        refused = {
            "chooses the models itself, so it comes first and has no `model`": [step["model"]["model_desc"]],
            "has a space of its own; narrow it with `learners`": [step["search_space"]],
            "decides the order and the length of its trials; remove this": [algorithm[key] for key in _UNSUITED],
        }
        for reason, nodes in refused.items():
            if node := next((node for node in nodes if node.given), None):
                raise config_error(node.origin, f"PortfolioSearch {reason}")
        learners = {"key": _TYPE, "type": "CATEGORY", "range": list(dict.fromkeys(self.learners))}  # for the check
        return step.with_entries({"search_space": Node.of({"hyperparameters": [learners]}, algorithm.origin)})

    def strategy(self, problem: SearchProblem, scheduler: FullLength | None = None) -> Strategy:
        if len(problem.objectives) > 1:
            raise SettingError("objective_keys", "takes one metric here; put size and latency into general.limits")
        has_limits = bool(self.max_parameters or self.max_bytes)
        entries = [entry for entry in _PORTFOLIO if entry.learner in self.learners and has_limits >= entry.needs_limits]
        samples = [self._sample(entry, "mae" in problem.objectives) for entry in entries]
        return _Portfolio(problem, samples, min(self.trials or len(samples), _MOST_TRIALS))

    def choose(self, trials: Sequence[TrialRecord], objectives: Objectives, bounds: Sequence[str]) -> list[TrialRecord]:
        groups: dict[tuple[object, ...], list[TrialRecord]] = {}
        for trial in trials:
            groups.setdefault(_group(trial.hps), []).append(trial)
        counts = {group: _HANDED_ON_LIMITED if any(group[1:]) else _HANDED_ON for group in groups}
        chosen = [
            trial for group, own in groups.items() for trial in best_trials(own, objectives, bounds, counts[group])
        ]
        return best_trials(chosen, objectives, bounds, len(chosen))

    def _sample(self, entry: _Entry, minds_median: bool) -> Sample:
        settings = {"type": entry.learner, **entry.settings}
        if minds_median and entry.minds_skew:
            settings["loss"] = "absolute"
        elif self.skewed_target and entry.minds_skew:
            settings["loss"] = "poisson"
        for key in _SIZE_KEYS:
            if entry.size_share and (most := getattr(self, key)):
                settings[key] = max(1, int(most * entry.size_share))
        return {f"network.{key}": value for key, value in settings.items()} | {_TIME_SHARE: entry.time_share}


def _group(sample: Sample) -> tuple[object, ...]:
    return sample.get(_TYPE), *(sample.get(f"network.{key}") for key in _SIZE_KEYS)


class _Portfolio(Strategy):
    """Runs the portfolio in its order. Each later trial changes a few keys of one of a learner's best."""

    def __init__(self, problem: SearchProblem, portfolio: list[Sample], trials: int) -> None:
        self._problem, self._portfolio, self.planned_trials = problem, portfolio, trials
        self._asked: dict[int, Sample] = {}
        self._seconds: dict[int, float] = {}
        self._losses: dict[int, float] = {}

    def ask(self) -> TrialRequest | Idle:
        number = len(self._asked) + 1
        if not self.may_start or number > (self.planned_trials or 0):
            return Idle.DONE
        sample = self._portfolio[number - 1] if number <= len(self._portfolio) else self._varied(number)
        if sample is None:
            return Idle.DONE
        self.recall(request := TrialRequest(trial=number, hps=sample))
        return request

    def recall(self, answer: TrialRequest | Idle) -> None:
        if isinstance(answer, TrialRequest):
            self._asked[answer.trial] = answer.hps

    def tell(self, trial: TrialRecord) -> None:
        self._seconds[trial.id] = trial.seconds
        if trial.status is Status.FINISHED and (found := costs(trial.performance, self._problem.objectives)):
            self._losses[trial.id] = found[0]

    def _varied(self, number: int) -> Sample | None:
        """Return an untried neighbor of a good trial, of the learner that has had least time for how good it is."""
        rng, tried = self._problem.rng(number), {_identity(sample) for sample in self._asked.values()}
        best_first = sorted(self._losses, key=self._losses.__getitem__)
        learners = dict.fromkeys(self._asked[trial][_TYPE] for trial in best_first)
        for learner in sorted(learners, key=self._charged_seconds):
            parents = [self._asked[trial] for trial in best_first if self._asked[trial][_TYPE] == learner][:_PARENTS]
            for _ in range(_ATTEMPTS):
                if _identity(sample := _neighbor(rng.choice(parents), rng)) not in tried:
                    return sample | {_TIME_SHARE: _LATER_TIME_SHARE}
        return None

    def _charged_seconds(self, learner: object) -> float:
        """Return a learner's seconds with its next trial, counted several times over if it lags behind the best."""
        own = [trial for trial, sample in self._asked.items() if sample[_TYPE] == learner]
        known = [self._seconds[trial] for trial in own if trial in self._seconds]
        usual = sum(known) / len(known) if known else _USUAL_SECONDS
        best = min(self._losses.values())
        error = abs(best) if best >= 0 else 1 + best  # a score to maximize, such as the AUC, is at best 1
        gap = (min(self._losses[trial] for trial in own if trial in self._losses) - best) / max(abs(error), 1e-9)
        return usual * (len(own) + 1) * (1 + gap / _HALVING_GAP)


def _identity(sample: Sample) -> str:
    defaults = {f"network.{key}": default for key, (default, _) in _CHOICES[str(sample[_TYPE])].items()}
    return sample_key(defaults | sample | {_TIME_SHARE: None})


def _neighbor(parent: Sample, rng: Random) -> Sample:
    sample, choices = dict(parent), _CHOICES[str(parent[_TYPE])]
    for key in rng.sample(list(choices), min(len(choices), rng.randint(1, 3))):
        default, values = choices[key]
        place = values.index(sample.get(f"network.{key}", default)) + rng.choice([-2, -1, -1, 1, 1, 2])
        sample[f"network.{key}"] = values[min(max(place, 0), len(values) - 1)]
    return sample
