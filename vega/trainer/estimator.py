"""A trial of an estimator: one call of its `fit` for each fold, and then scoring."""

import importlib
import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from vega.config.binding import build
from vega.config.diagnostics import Diagnostics
from vega.config.node import Node, typed
from vega.datasets.loaders import make_loader
from vega.datasets.splits import Data, Split
from vega.errors import InputError, TrialFailed
from vega.models.base import Estimator, Inputs, Predict, build_estimator, write_arrays
from vega.models.ensemble import Bag, Ensemble, load_estimator
from vega.models.network import as_arrays
from vega.models.tabular.base import TableEstimator
from vega.problems.choice import trained_problem
from vega.report.ranking import DeclaredDirections
from vega.report.records import Metrics
from vega.seeding import seed_globals
from vega.storage.layout import weights_name
from vega.trainer.batches import split_batch
from vega.trainer.cache import Cache
from vega.trainer.dry_run import shape_of
from vega.trainer.evaluator import torch_threads
from vega.trainer.fitted_to import fitted_to
from vega.trainer.folds import Folds, training_data
from vega.trainer.item_scoring import ItemRecorder
from vega.trainer.job import Finished, JobContext
from vega.trainer.latency import LATENCY, median_milliseconds
from vega.trainer.lineage import ORIGIN, after_training, has_seen
from vega.trainer.metrics import MetricSet, as_metrics
from vega.trainer.network_plan import NetworkPlan
from vega.trainer.plan import CommonSettings, DryRun, TrialPlan
from vega.trainer.timing import Workload
from vega.trainer.trial_config import TrialConfig

_CHECKED_ITEMS, _PROBED_ITEMS = 64, 2000
_LEAST_SECONDS = 2.0  # that `time_share` leaves a trial, if the step has them
_ENDING_SECONDS, _ENDING_PART = 0.15, 0.02
_HONORED_KEYS = {
    "trainer": ("type", "epochs", "seed", "timeout", "metric", "refit", "hps_file", "backend", "time_share"),
    "model": ("model_desc", "model_desc_file", "models_folder", "pretrained_model_file"),
    "evaluator": (),
}
_KEPT_PIXELS, _PRIME_STEP = 2048, 7919  # such a step spreads them over all rows and columns


@dataclass(frozen=True, kw_only=True)
class EstimatorSettings(CommonSettings):
    """The keys of `trainer` that are for an estimator itself."""

    time_share: Annotated[float, Field(gt=0, le=1)] = 1.0  # of the time that is left to the step, under a budget


@dataclass(frozen=True)
class EstimatorPlan(TrialPlan):
    """A checked trial of an estimator. Its data and metrics are planned as those of a network are."""

    desc: Node
    estimator: Estimator
    scoring: NetworkPlan  # which has no network
    settings: EstimatorSettings

    needs_weights = True

    @property
    def can_be_shortened(self) -> bool:  # type: ignore[override]
        """Whether the estimator is known to end on time."""
        return isinstance(self.estimator, TableEstimator)

    def usable_gpus(self) -> int | None:
        return 0 if isinstance(self.estimator, TableEstimator) else None

    def metrics(self) -> DeclaredDirections:
        return self.scoring.new_metrics().directions() | {"parameters": "min", LATENCY: "min"}

    def main_metric(self) -> str | None:
        return self.scoring.main_metric()

    def try_on_data(self, diagnostics: Diagnostics, cache: Cache) -> DryRun:
        scoring = self.scoring
        deciding = [scoring.data.node.plain(), scoring.data.fitted, scoring.data.is_pooled, scoring.lineage]
        key = json.dumps([*deciding, scoring.settings.refit, scoring.trial_config.role], default=str)
        dry_run = cache.get((EstimatorPlan, key), lambda: scoring.try_on_data(diagnostics, cache))
        if dry_run.data_shape is None:
            return dry_run
        problem = trained_problem(scoring.data.problem, None, dry_run.data_shape["num_classes"])
        if problem.target not in self.estimator.targets:
            reason = f"its `targets` do not list '{problem.target}'"
            diagnostics.error(self.desc["type"], f"cannot learn a {type(problem).__name__} problem, since {reason}")
        if dry_run.data_shape["input_shape"] is None:
            diagnostics.error(self.desc["type"], "takes one array as its input, and this data's items have several")
        if isinstance(self.estimator, TableEstimator) and scoring.trains:
            with diagnostics.blaming(self.desc["type"]):
                self.estimator.require_fit_for(dry_run.preprocessing)
        return dry_run

    def measure(self, names: set[str], cache: Cache) -> Metrics:
        raise InputError("an estimator's size is known only once it is fitted; use search_algorithm.constraints")

    def workload(self, cache: Cache) -> Workload:
        return Workload(epochs=1)

    def run(self, context: JobContext, seed: int, total_epochs: int) -> Finished:
        scoring, stopwatch = self.scoring, context.stopwatch
        stopwatch.switch("data")
        for module in getattr(self.estimator, "modules", ()) if self.can_be_shortened else ():
            importlib.import_module(module)
        data = scoring.open_data(context.cache)
        splits, shape = scoring.splits_of(data), shape_of(data)
        problem = trained_problem(data.plan.problem, None, shape.num_classes)
        lineage = self._lineage(data)
        fitted = fitted_to(data, shape, problem, self.desc) | lineage
        stopwatch.switch("train" if scoring.trains else "setup", lap=True)
        seed_globals(seed)
        performance: Metrics = {}
        if not scoring.trains:
            if not scoring.initial_weights:
                raise InputError("there is no fitted model to evaluate")
            estimator = load_estimator(self.desc, scoring.initial_weights)
        elif scoring.settings.refit:
            whole = training_data(splits["train"], data, shape, problem, seed)
            (estimator := self.estimator).fit(replace(whole, seconds=self._seconds(context)))
        elif scoring.folds == 1 and not self.can_be_shortened:
            (estimator := self.estimator).fit(Folds.of(data, shape, problem, seed).fold(0, self._seconds(context)))
        else:
            estimator, performance = self._bagged(Folds.of(data, shape, problem, seed), data, context)

        stopwatch.switch("ending")
        context.folder.mkdir(parents=True, exist_ok=True)
        weights = context.folder / weights_name(context.job.trial)
        state = estimator.trial_state() if isinstance(estimator, Bag) else estimator.state_dict()
        write_arrays(state, weights, type(self.estimator).__name__)
        folds = scoring.folds if context.job.probe and scoring.trains else 1  # of which a probe fits one
        stopwatch.note_size("weights_bytes", weights.stat().st_size * folds)
        if not isinstance(self.estimator, TableEstimator | Ensemble):
            self._check_fitted(estimator, weights, data, shape.num_classes)
        if not performance and "val" in splits and not has_seen(lineage, data, "val"):
            performance = self._score(estimator, splits["val"], data)
        if scoring.trains:
            context.report(0, performance, total_epochs=1)
        if "test" in splits and not has_seen(lineage, data, "test"):
            recorder = ItemRecorder(splits["test"], problem)
            scores = self._score(estimator, splits["test"], data, recorder if context.setup.role.inherits else None)
            performance |= {f"test_{name}": value for name, value in scores.items()}
            recorder.store(weights, fitted)
            stopwatch.note_size("results_bytes", recorder.likely_bytes())
        if scoring.reports_latency(context.setup):
            batch = as_arrays(split_batch(next(iter(make_loader(data.val, training=False))))[0])
            performance[LATENCY] = latency_on_one_thread(estimator.predict, batch)
        if not isinstance(cost := estimator.cost(), Mapping):
            raise TrialFailed(f'{type(estimator).__name__}.cost must return a dict, such as {{"parameters": 100}}')
        return Finished(performance | as_metrics(cost), fitted)

    def _lineage(self, data: Data) -> dict[str, Any]:
        """Return the model's lineage. An estimator that is fitted again keeps nothing of the input model."""
        if not self.scoring.trains:
            return dict(self.scoring.lineage)
        origin = {ORIGIN: dict(self.estimator.origin)} if self.estimator.origin else {}
        return after_training(origin, data, ("val",) if self.scoring.folds > 1 else self.scoring.joining(data))

    def _seconds(self, context: JobContext) -> float:
        """Return the time for fitting."""
        if context.job.probe:
            return context.job.probe.seconds
        left = context.seconds_left * (1 - _ENDING_PART) - _ENDING_SECONDS
        return min(left, max(left * self.settings.time_share, _LEAST_SECONDS))

    def _bagged(self, folds: Folds, data: Data, context: JobContext) -> tuple[Bag, Metrics]:
        """Fit the estimator on each fold. Return the bag, and its metrics on all the held-out items together."""
        whole = folds
        if context.job.probe:
            train, val = (rows[:: math.ceil(len(rows) / _PROBED_ITEMS)] for rows in folds.rows[0])
            folds = replace(folds, rows=[(train, val[:_CHECKED_ITEMS])])
        bag = folds.bag(self._unfitted, self._seconds(context))
        assert bag.held_out is not None
        batch = bag.held_out, torch.from_numpy(folds.everything.targets[folds.held_out])
        metrics = evaluate(np.asarray, [batch], data, self.scoring.new_metrics()).metrics
        if context.job.probe:
            self._add_skipped_time(bag, sum(len(train) for train, _ in whole.rows) / len(folds.rows[0][0]), context)
            metrics = dict.fromkeys(metrics, 0.0)  # so few items may leave one undefined
        return bag, metrics

    def _add_skipped_time(self, bag: Bag, times: float, context: JobContext) -> None:
        """Count a probe's time as that of the whole trial, which has so many times the items."""
        context.stopwatch.switch("ending")
        spent, budget = context.stopwatch.seconds("train"), context.setup.general.budget_seconds
        seconds = max(spent, getattr(bag.members[0], "full_seconds", 0.0)) * times
        if budget and self.can_be_shortened:
            seconds = min(seconds, max(spent, budget * self.settings.time_share / 4))
        context.stopwatch.move(seconds - spent, None, "train")

    def _unfitted(self) -> Estimator:
        estimator = build_estimator(self.desc, Diagnostics())
        assert estimator is not None
        return estimator

    def _check_fitted(self, estimator: Estimator, weights: Path, data: Data, output_size: int | None) -> None:
        """Fail the trial if its scores would be meaningless, or would not be those of the stored model."""
        name = type(self.estimator).__name__
        inputs = split_batch(make_loader(data.train, training=False).sample(_CHECKED_ITEMS))[0].numpy()
        outputs = np.asarray(estimator.predict(inputs))
        if output_size and outputs.shape != (len(inputs), output_size):
            raise TrialFailed(
                f"{name}.predict gives an array of shape {outputs.shape} for {len(inputs)} items. It must have a row "
                f"for each item, with a logit for each class or with each value to predict: {len(inputs), output_size}"
            )
        loaded = load_estimator(self.desc, weights)
        if not np.allclose(loaded.predict(inputs), outputs, rtol=1e-4, atol=1e-5, equal_nan=True):
            raise TrialFailed(f"{name} predicts differently once it is loaded; check state_dict and load_state_dict")

    def _score(self, estimator: Estimator, split: Split, data: Data, recorder: ItemRecorder | None = None) -> Metrics:
        batches = map(split_batch, make_loader(split, training=False))
        return evaluate(estimator.predict, batches, data, self.scoring.new_metrics().observed_by(recorder)).metrics


def plan_estimator(
    trial_config: TrialConfig, diagnostics: Diagnostics, plan_scoring: Callable[[TrialConfig], TrialPlan | None]
) -> EstimatorPlan | None:
    """Check a trial whose `model_desc` names an estimator. `plan_scoring` plans a trial that has no network."""
    errors, section, desc = diagnostics.error_count, trial_config.section, typed(trial_config.desc or Node())
    for name, honored in _HONORED_KEYS.items():
        for node in typed(section[name]).without(*honored).entries.values():
            diagnostics.error(node, f"is for networks, and {desc['type'].as_text} is an estimator, which fits itself")
    trainer = typed(section["trainer"])
    settings = build(EstimatorSettings, trainer, diagnostics, elsewhere=trainer.entries)
    if settings and settings.epochs != 1:
        diagnostics.error(trainer["epochs"], "must be 1, since an estimator is fitted in one call")
    estimator = build_estimator(desc, diagnostics)
    if settings is None or estimator is None or diagnostics.error_count > errors:
        return None
    section = section.with_entries(
        {"trainer": trainer.without("backend", "time_share")}
    )  # an estimator runs on no engine
    scoring = plan_scoring(replace(trial_config, section=section, desc=None))
    if not isinstance(scoring, NetworkPlan):
        return None
    if isinstance(estimator, Ensemble) and scoring.trains:
        diagnostics.error(desc["type"], "is made by an EnsemblePipeStep, and cannot be trained")
        return None
    if scoring.folds > 1 or isinstance(estimator, TableEstimator):
        scoring = replace(scoring, data=replace(scoring.data, is_pooled=True))
    return EstimatorPlan(desc, estimator, scoring, settings)


@dataclass(frozen=True)
class Evaluation:
    """A fitted model's outputs for some items, and its metrics on them."""

    outputs: Tensor  # of a map, only some pixels, as one column
    metrics: Metrics


def evaluate(predict: Predict, batches: Iterable[tuple[Any, Any]], data: Data, metrics: MetricSet) -> Evaluation:
    """Score a fitted model on batches of inputs and targets. The metrics see quantities in the target's own units."""
    in_own_units = data.train.parts[0].source.in_own_units
    outputs = []
    metrics.reset()
    for inputs, targets in batches:
        output = torch.tensor(predict(as_arrays(inputs)))
        metrics(in_own_units(output), in_own_units(targets))
        if data.plan.problem and data.plan.problem.is_dense:  # whole maps differ in size, and would fill the memory
            pixels = output.flatten(2)
            output = pixels[..., torch.arange(_KEPT_PIXELS) * _PRIME_STEP % pixels.shape[2], None]
        outputs.append(output)
    return Evaluation(torch.cat(outputs), metrics.results)


def latency_on_one_thread(predict: Predict, inputs: Inputs) -> float:
    """Return the median milliseconds that a fitted model takes for these inputs."""
    from threadpoolctl import threadpool_limits

    with torch_threads(1), threadpool_limits(1):
        return median_milliseconds(lambda: predict(inputs))
