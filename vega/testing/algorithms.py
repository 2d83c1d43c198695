"""The contract suites for search algorithms and searchers. Results are made up, so nothing is trained."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from random import Random
from typing import Any

import pytest

from vega.pipeline.optimize import simulate
from vega.pipeline.result import RunResult
from vega.report.progress import Progress
from vega.report.records import SCHEDULE_KEY, Status, TrialRecord
from vega.search.searcher import Searcher
from vega.search.space import Sample, sample_key
from vega.search.space_reader import read_space
from vega.search.strategy import EpochResult, SearchProblem
from vega.trainer.job import Job

_Epochs = list[tuple[int, Sample, int]]  # the trial, hyperparameters and number of each epoch that ran

MIXED_SPACE: Mapping[str, object] = {
    "hyperparameters": [
        {"key": "x", "type": "FLOAT", "range": [-5, 5], "slice": 4},
        {"key": "kind", "type": "CATEGORY", "range": ["a", "b", "c"]},
        {"key": "count", "type": "INT_EXP", "range": [1, 50], "slice": 2},
        {"key": "rate", "type": "FLOAT_EXP", "range": [1e-4, 1], "slice": 2},
    ],
    "condition": [
        {"child": "count", "parent": "kind", "type": "NOT_EQUAL", "range": ["a"]},
        {"child": "rate", "parent": "count", "type": "IN", "range": [1, 9]},
    ],
    "forbidden": [{"kind": "b", "count": 1}],
}


class AlgorithmContract:
    """The tests that a search algorithm must pass. Set `algorithm` to its `search_algorithm` section."""

    algorithm: Mapping[str, object]
    space: Mapping[str, object] = MIXED_SPACE
    trials = 16
    is_random = True

    def loss(self, hps: Mapping[str, Any]) -> float:
        """Return the loss that a trial converges to. Override it if you set a `space` of your own."""
        return float((hps["x"] - 1) ** 2)

    def search(
        self, loss: Callable[[Job], float] | None = None, direction: str = "min", **options: Any
    ) -> tuple[RunResult, _Epochs]:
        """Run the algorithm on a simulated clock, and return its result and the epochs that ran."""
        ran: _Epochs = []

        def model(job: Job, epoch: int) -> tuple[float, dict[str, float]]:
            ran.append((job.trial, {key: value for key, value in job.hps.items() if key != SCHEDULE_KEY}, epoch))
            return 1 + job.trial % 3, {"loss": (loss(job) if loss else self.loss(job.hps)) + 1 / (epoch + 1)}

        section = {**self.algorithm, "trials": self.trials, "objective_keys": {"loss": direction}}
        return simulate(model, self.space, section, epochs=4, **options), ran

    def test_the_same_seed_gives_the_same_trials(self) -> None:
        first, again, other = (self.search(seed=seed, workers=3)[1] for seed in (1, 1, 2))
        assert first == again, "it must draw on the global generators alone"
        assert (first != other) == self.is_random

    @pytest.mark.parametrize("workers", [1, 5])
    def test_samples_are_in_the_space_and_no_epoch_runs_twice(self, workers: int) -> None:
        result, ran = self.search(workers=workers)
        space = read_space(self.space)
        for _, hps, _ in ran:
            assert space.contains({key: value for key, value in hps.items() if key != "trainer.epochs"}), hps
        assert len({(trial, epoch) for trial, _, epoch in ran}) == len(ran)
        assert len(result.trials) == self.trials
        assert {trial.status for trial in result.trials} <= {Status.FINISHED, Status.STOPPED}

    @pytest.mark.parametrize("direction", ["min", "max"])
    def test_results_that_are_not_finite_fail_and_go_no_further(self, direction: str) -> None:
        values = {2: math.nan, 3: math.inf, 5: -math.inf}
        result, ran = self.search(lambda job: values.get(job.trial, self.loss(job.hps)), direction)
        assert [trial.id for trial in result.trials if trial.status is Status.FAILED] == list(values)
        assert [trial for trial, _, _ in ran if trial in values] == list(values)
        assert result.best_value is not None
        assert math.isfinite(result.best_value)

    def test_an_interrupted_search_goes_on_as_an_unbroken_one(self, tmp_path: Path) -> None:
        unbroken = self.search()[0]
        with pytest.raises(KeyboardInterrupt):
            self.search(records=tmp_path, watcher=lambda executor: _Interruption(self.trials // 2))
        resumed = self.search(records=tmp_path)[0]
        assert [(t.hps, t.status, t.performance) for t in resumed.trials] == [
            (t.hps, t.status, t.performance) for t in unbroken.trials
        ]


class SearcherContract:
    """The tests that a `Searcher` must pass. Set `searcher` to its class, or to a static method that makes one."""

    searcher: Callable[[SearchProblem], Searcher]
    space: Mapping[str, object] = MIXED_SPACE
    trials = 10
    is_random = True

    def suggestions(self, seed: int = 0, bad: Sequence[float] = (), replayed: Sequence[Sample] = ()) -> list[Sample]:
        """Return a search's suggestions. Every other trial ends with a loss from `bad`; `replayed` mimics a resume."""
        problem = SearchProblem(space=read_space(self.space), objectives={"loss": "min"}, seed=seed, epochs=2)
        searcher = self.searcher(problem)
        losses = dict(zip(range(1, self.trials, 2), bad, strict=False))
        for trial in range(1, self.trials + 1):
            is_replayed = trial <= len(replayed)
            if is_replayed and searcher.suggest_is_stateful:
                searcher.suggest(problem.rng(trial))
            sample = replayed[trial - 1] if is_replayed else searcher.suggest(problem.rng(trial))
            assert sample is not None, f"it has nothing to suggest for trial {trial}"
            searcher.add_trial(trial, sample)
            if trial > 1:  # results lag behind, as they do with two workers
                _play_trial(searcher, trial - 1, losses.get(trial - 1))
        return list(searcher.samples.values())

    def test_the_same_seed_gives_the_same_suggestions(self) -> None:
        first, again, other = (self.suggestions(seed) for seed in (1, 1, 2))
        assert first == again, "it must draw on `rng` alone"
        assert (first != other) == self.is_random

    def test_suggestions_stay_in_the_space_after_failures_and_values_that_are_not_finite(self) -> None:
        space = read_space(self.space)
        for sample in self.suggestions(bad=[math.nan, math.inf, -math.inf, math.nan]):
            assert space.contains(sample), sample

    def test_a_replay_leads_to_the_same_suggestions(self) -> None:
        unbroken = self.suggestions()
        assert self.suggestions(replayed=unbroken[: self.trials * 2 // 3]) == unbroken, "its `suggest` keeps state"


def _play_trial(searcher: Searcher, trial: int, bad_loss: float | None) -> None:
    """Report a trial to a searcher as paused and then finished, or, given `bad_loss`, as failed or stopped."""
    sample = searcher.samples[trial]
    loss = Random(sample_key(sample)).random()
    ends = [(Status.PAUSED, loss + 1), (Status.FINISHED, loss)]
    if bad_loss is not None:
        ends = [(Status.FAILED if math.isnan(bad_loss) else Status.STOPPED, bad_loss)]
    for epoch, (status, value) in enumerate(ends):
        seconds = (epoch + 1) * (1 + loss)
        searcher.on_trial_result(EpochResult(trial, epoch, {"loss": value}, seconds))
        performance = {} if status is Status.FAILED else {"loss": value}
        searcher.on_trial_complete(
            TrialRecord(id=trial, status=status, hps=sample, performance=performance, epochs=epoch + 1, seconds=seconds)
        )


class _Interruption(Progress):
    """Interrupts a search, as Ctrl-C would, once the given number of trials has ended."""

    def __init__(self, trials: int) -> None:
        self._left = trials

    def trial_ended(self, step: str, trial: TrialRecord) -> None:
        self._left -= 1
        if not self._left:
            raise KeyboardInterrupt
