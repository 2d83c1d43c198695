"""What a search algorithm promises. Trials run on a simulated clock, so nothing is trained."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest

from vega.pipeline.optimize import simulate
from vega.pipeline.result import RunResult
from vega.report.progress import Progress
from vega.report.records import SCHEDULE_KEY, Status, TrialRecord
from vega.search.plugin import SearchSpace
from vega.trainer.job import Job

Ran = list[tuple[int, dict[str, Any], int]]  # trial, values and epoch

MIXED_SPACE: Mapping[str, Any] = {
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


class _Interruption(Progress):
    def __init__(self, trials: int) -> None:
        self._left = trials

    def trial_ended(self, step: str, trial: TrialRecord) -> None:
        self._left -= 1
        if not self._left:
            raise KeyboardInterrupt


class AlgorithmContract:
    """Set `algorithm` to a `search_algorithm` section. For a `space` of your own, override `loss` too."""

    algorithm: Mapping[str, Any]
    space: Mapping[str, Any] = MIXED_SPACE
    trials = 16
    is_random = True

    def loss(self, hps: Mapping[str, Any]) -> float:
        return float((hps["x"] - 1) ** 2)

    def search(
        self, loss: Callable[[Job], float] | None = None, direction: str = "min", **options: Any
    ) -> tuple[RunResult, Ran]:
        ran: Ran = []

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
        space = SearchSpace(self.space)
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
        unbroken, before = self.search()[0], None
        with suppress(KeyboardInterrupt):
            before = self.search(records=tmp_path, watcher=lambda executor: _Interruption(self.trials // 2))
        assert before is None
        resumed = self.search(records=tmp_path)[0]
        assert [(t.hps, t.status, t.performance) for t in resumed.trials] == [
            (t.hps, t.status, t.performance) for t in unbroken.trials
        ]
