"""Running a checked trial of a network: once, or on each fold of a cross-validation."""

import statistics
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Protocol

from vega.config.attributes import Config
from vega.config.binding import signature_of
from vega.config.diagnostics import Diagnostics
from vega.config.quota import read_quota
from vega.registry.scope import current_scope, entered
from vega.report.ranking import is_finite
from vega.report.records import Metrics
from vega.report.views import nested_hps
from vega.seeding import derive_seed, seed_globals
from vega.storage.files import remove
from vega.trainer import dry_run
from vega.trainer.evaluator import SIZE_METRICS
from vega.trainer.job import Finished, Job, JobContext, Role, StepSetup
from vega.trainer.latency import LATENCY
from vega.trainer.learner import Learner
from vega.trainer.spec import TrainingSpec
from vega.trainer.state import Assignment
from vega.trainer.timing import Stopwatch


class RunningTrainer(Protocol):
    """The methods and attributes of `vega.Trainer`, or of a user's subclass, that `NetworkPlan` uses."""

    vega_learner: Learner

    def build(self) -> None:
        """Create the model, loaders, loss, optimizer and scheduler."""

    def train_process(self) -> object:
        """Train, and return the model."""


@dataclass(frozen=True, kw_only=True)
class NetworkPlan(TrainingSpec):
    """A checked trial of a network, which can be tried on its data, measured, forecast and run."""

    workload = dry_run.workload_of
    try_on_data = dry_run.try_on_data
    measure = dry_run.measure_untrained

    def run(self, context: JobContext, seed: int, total_epochs: int) -> Finished:
        if self.folds > 1:
            return self._cross_validate(context, seed, total_epochs)
        return self._run_fold(context, seed, total_epochs)

    def build_trainer(self, job: Job) -> RunningTrainer:
        """Build the trainer that the file names, with those of Vega's arguments that its constructor takes."""
        signature = signature_of(self.trainer.component)
        offered = {"model": None, "id": job.trial, "hps": Config(nested_hps(job.hps, job.desc)), "model_desc": job.desc}
        taken = {key: value for key, value in offered.items() if key in signature or signature.takes_any_keyword}
        trainer: RunningTrainer = self.trainer.build(**taken)
        return trainer

    def _run_fold(self, context: JobContext, seed: int, total_epochs: int) -> Finished:
        context.folder.mkdir(parents=True, exist_ok=True)
        with (
            self.running(context),
            entered(replace(current_scope(), job=Assignment(context, self, seed, total_epochs))),
            context.timing_lock.working() if self._step_times_networks(context.setup) else nullcontext(),
        ):
            seed_globals(derive_seed(seed, "start"))
            trainer = self.build_trainer(context.job)
            trainer.train_process()
            return trainer.vega_learner.conclude()

    def _step_times_networks(self, setup: StepSetup) -> bool:
        """Tell whether a trial or the driver measures latency in this step, for which the other trials must pause."""
        bounds = read_quota(setup.general.quota, Diagnostics()).bounds
        return self.reports_latency(setup) or any(bound.name == LATENCY for bound in bounds)

    def _cross_validate(self, context: JobContext, seed: int, total_epochs: int) -> Finished:
        """Return the first fold's model, with the mean and the `_std` of each validation metric over all folds.

        The first fold is the trial proper. Once it has finished, the others train without reports or files.
        """
        job, limit = context.job, context.job.time_limit
        share = limit.for_fold(0.0, self.folds) if limit else None
        first = self._run_fold(replace(context, job=replace(job, time_limit=share)), seed, total_epochs)
        if first.paused or job.probe:
            return first
        scratch, begun = context.folder / "folds", context.stopwatch.elapsed
        setup = replace(context.setup, role=Role.SEARCH)  # so that no further fold reads the test split
        candidate = replace(self.trial_config.candidate, weights=None)  # they have seen those folds' validation items
        trial_config = replace(self.trial_config, role=Role.SEARCH, candidate=candidate)
        settings = replace(self.settings, save_checkpoint=False, model_statistics=False)
        scores = [first.performance]
        try:
            for fold in range(1, self.folds):
                share = limit.for_fold(context.stopwatch.elapsed, self.folds - fold) if limit else None
                fresh = replace(job, attempt=1, history={}, pause_at=None, time_limit=share)
                silent = JobContext(setup, fresh, lambda message: False, context.cache, Stopwatch(), scratch=scratch)
                other = replace(self, trial_config=trial_config, settings=settings, fold=fold)
                scores.append(other._run_fold(silent, seed, total_epochs).performance)
        finally:
            remove(scratch)
        context.stopwatch.move(begun - context.stopwatch.elapsed, None, "ending")  # a forecast counts the folds itself
        means: Metrics = {}
        for name in scores[-1]:
            values: list[Any] = [score.get(name) for score in scores]
            if name not in (*SIZE_METRICS, LATENCY) and all(map(is_finite, values)):
                means |= {name: statistics.mean(values), f"{name}_std": statistics.stdev(values)}
        return replace(first, performance=first.performance | means)
