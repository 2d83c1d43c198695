"""The contract suite for keeping a budget. Whole pipelines run on a simulated clock, so nothing trains or sleeps."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest

from vega.budget.cost_model import StepCosts
from vega.execution.context import StepPlan
from vega.execution.simulated import JobShape, SimulatedClock, SimulatedExecutor
from vega.pipeline.options import Options, Source
from vega.pipeline.run import Machine, run_pipeline
from vega.registry import ClassFactory, ClassType
from vega.report.progress import Progress
from vega.report.records import Metrics, Status, TrialRecord
from vega.report.server import ReportServer
from vega.search.space import Sample
from vega.trainer.job import Job

TRAINER = "simulated_trainer"  # the `trainer.type` to write in a pipeline that a SimulatedMachine runs
_TICK_SECONDS = 5e-4  # for each reading of the clock, so that the driver's own work takes time, and the same each run


def simulated_trainer(trial: object) -> None:
    """Stand in for a trainer in the checks of a pipeline whose workers are simulated."""
    raise RuntimeError(f"{TRAINER} runs only on a SimulatedMachine")


@dataclass(kw_only=True)
class SimulatedMachine:
    """Runs the real pipeline, forecasts and budget controller, on workers that only pretend to train.

    `epoch_seconds` takes a trial's hyperparameters and the time, so the machine may slow down. Each trial reports a
    loss that falls toward `loss(hps)`. Ctrl-C strikes after the first epoch past `interrupt_at`.
    """

    epoch_seconds: Callable[[Sample, float], float] = lambda hps, now: 1.0
    loss: Callable[[Sample], float] = lambda hps: (hps.get("x", 0) - 1) ** 2
    startup: float = 0.5  # of a worker
    keeps_time_limits: bool = True  # false for a trainer that cannot be shortened
    interrupt_at: float = math.inf
    clock: SimulatedClock = field(default_factory=lambda: SimulatedClock(tick=_TICK_SECONDS))

    def __post_init__(self) -> None:
        if not ClassFactory.is_exists(ClassType.TRAINER, TRAINER):
            ClassFactory.register(ClassType.TRAINER)(simulated_trainer)
        self.machine = Machine(self.clock, self._workers)

    def run(self, pipeline: Source, display: Progress | None = None, **options: Any) -> dict[str, list[TrialRecord]]:
        """Run or resume a pipeline with the options of `vega.run`, and return each step's trials."""
        task = run_pipeline(pipeline, Options(begun=self.clock(), **options), display or Progress(), self.machine)
        with ReportServer(task) as reports:
            return {step.name: list(reports.store.trials(step.name)) for step in reports.store.steps()}

    def _workers(self, plan: StepPlan, count: int) -> SimulatedExecutor:
        costs = StepCosts(None)

        def shape(job: Job) -> JobShape:
            epochs = costs.predict(plan, job.hps, job.desc)[0].epochs
            return JobShape(epochs, keeps_time_limit=self.keeps_time_limits)

        return SimulatedExecutor(count, shape, plan.setup.objectives, self._epoch, self.startup, clock=self.clock)

    def _epoch(self, job: Job, epoch: int) -> tuple[float, Metrics]:
        if self.clock.time > self.interrupt_at:
            self.interrupt_at = math.inf
            raise KeyboardInterrupt
        return self.epoch_seconds(job.hps, self.clock.time), {"loss": self.loss(job.hps) + 1 / (epoch + 1)}


class BudgetContract:
    """The tests that a search must pass under a budget. Set `algorithm` to its `search_algorithm` section.

    The pipeline is that search and then a training of its winner, and asks for many times what the budget allows.
    """

    algorithm: Mapping[str, object]
    space: Mapping[str, object] = {"hyperparameters": [{"key": "x", "type": "FLOAT", "range": [-5, 5], "slice": 200}]}
    budget = 60.0  # simulated seconds, of which an epoch takes one

    def pipeline(self) -> Source:
        """Return the pipeline to run. Override it to add steps of your own, each with a `TRAINER` if it trains."""
        search = {
            "pipe_step": {"type": "SearchPipeStep"},
            "search_algorithm": {"trials": 100, **self.algorithm, "objective_keys": {"loss": "min"}},
            "search_space": self.space,
            "trainer": {"type": TRAINER, "epochs": 9},
        }
        train = {"pipe_step": {"type": "TrainPipeStep"}, "trainer": {"type": TRAINER, "epochs": 100}}
        return {"general": {"workers": 2}, "pipeline": ["search", "train"], "search": search, "train": train}

    def test_it_ends_in_time_with_a_result_though_the_machine_slows_down(self, tmp_path: Path) -> None:
        slows_at = self.budget / 6
        self._finish(SimulatedMachine(epoch_seconds=lambda hps, now: 1.0 if now < slows_at else 3.0), tmp_path)

    def test_it_ends_in_time_with_a_result_after_a_resume(self, tmp_path: Path) -> None:
        machine = SimulatedMachine(interrupt_at=self.budget / 5)
        with pytest.raises(KeyboardInterrupt):
            self._finish(machine, tmp_path)
        self._finish(machine, tmp_path)

    def _finish(self, machine: SimulatedMachine, folder: Path) -> None:
        steps = machine.run(self.pipeline(), budget=self.budget, task_id="task", output=folder, resume=True)
        assert machine.clock.time <= self.budget
        assert len(next(iter(steps.values()))) > 1, "the search must have compared something"
        for name, trials in steps.items():
            assert any(trial.status is Status.FINISHED for trial in trials), f"step '{name}' has no result"
