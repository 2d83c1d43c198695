"""A trial of an estimator: one call of its `fit`, and then scoring."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vega.config.binding import build
from vega.config.diagnostics import Diagnostics
from vega.config.node import Node, typed
from vega.datasets.loaders import make_loader
from vega.datasets.splits import Data, Split
from vega.errors import InputError, TrialFailed
from vega.models.base import Array, Estimator, Inputs, Predict, TrainingData, build_estimator
from vega.models.network import as_arrays
from vega.problems.choice import trained_problem
from vega.report.ranking import DeclaredDirections
from vega.report.records import Metrics
from vega.seeding import seed_globals
from vega.storage.layout import weights_name
from vega.trainer.batches import split_batch
from vega.trainer.cache import Cache
from vega.trainer.dry_run import shape_of
from vega.trainer.evaluator import torch_threads
from vega.trainer.item_scoring import ItemRecorder
from vega.trainer.job import Finished, JobContext
from vega.trainer.latency import LATENCY, median_milliseconds
from vega.trainer.learner import fitted_to
from vega.trainer.lineage import after_training, has_seen
from vega.trainer.metrics import MetricSet, as_metrics
from vega.trainer.network_plan import NetworkPlan
from vega.trainer.plan import CommonSettings, DryRun, TrialPlan
from vega.trainer.timing import Workload
from vega.trainer.trial_config import TrialConfig

_CHECKED_ITEMS = 64
_HONORED_KEYS = {
    "trainer": ("type", "epochs", "seed", "timeout", "metric", "refit", "hps_file", "backend"),
    "model": ("model_desc", "model_desc_file", "models_folder", "pretrained_model_file"),
    "evaluator": (),
}


@dataclass(frozen=True)
class EstimatorPlan(TrialPlan):
    """A checked trial of an estimator. Its data and metrics are planned as those of a network are."""

    desc: Node
    estimator: Estimator
    scoring: NetworkPlan  # which has no network
    settings: CommonSettings

    needs_weights = True

    def metrics(self) -> DeclaredDirections:
        return self.scoring.new_metrics().directions() | {"parameters": "min", LATENCY: "min"}

    def main_metric(self) -> str | None:
        return self.scoring.main_metric()

    def try_on_data(self, diagnostics: Diagnostics, cache: Cache) -> DryRun:
        dry_run = self.scoring.try_on_data(diagnostics, cache)
        if dry_run.data_shape is None:
            return dry_run
        problem = trained_problem(self.scoring.data.problem, None, dry_run.data_shape["num_classes"])
        if problem.target not in self.estimator.targets:
            reason = f"its `targets` do not list '{problem.target}'"
            diagnostics.error(self.desc["type"], f"cannot learn a {type(problem).__name__} problem, since {reason}")
        if dry_run.data_shape["input_shape"] is None:
            diagnostics.error(self.desc["type"], "takes one array as its input, and this data's items have several")
        return dry_run

    def measure(self, names: set[str], cache: Cache) -> Metrics:
        raise InputError("an estimator's size is known only once it is fitted; use search_algorithm.constraints")

    def workload(self, cache: Cache) -> Workload:
        return Workload(epochs=1)

    def run(self, context: JobContext, seed: int, total_epochs: int) -> Finished:
        estimator, scoring, stopwatch = self.estimator, self.scoring, context.stopwatch
        stopwatch.switch("data")
        data = scoring.open_data(context.cache)
        splits, shape = scoring.splits_of(data), shape_of(data)
        problem = trained_problem(data.plan.problem, None, shape.num_classes)
        # An estimator that is fitted again keeps nothing of the input model.
        lineage = after_training({}, data, scoring.joining(data)) if scoring.trains else dict(scoring.lineage)
        splits = {name: split for name, split in splits.items() if not has_seen(lineage, data, name)}
        fitted = fitted_to(data, shape, problem, self.desc) | lineage
        if scoring.trains:
            inputs, targets = _whole(splits["train"], data)
            stopwatch.switch("train", lap=True)
            seed_globals(seed)
            estimator.fit(TrainingData(inputs, targets, problem, shape.num_classes, shape.categories, seed))
        elif scoring.initial_weights:
            estimator.load(scoring.initial_weights)
        else:
            raise InputError("there is no fitted model to evaluate")

        stopwatch.switch("ending")
        context.folder.mkdir(parents=True, exist_ok=True)
        estimator.save(weights := context.folder / weights_name(context.job.trial))
        stopwatch.note_size("weights_bytes", weights.stat().st_size)
        self._check_fitted(weights, data, shape.num_classes)
        performance = self._score(splits["val"], data) if "val" in splits else {}
        if scoring.trains:
            context.report(0, performance, total_epochs=1)
        if "test" in splits:
            recorder = ItemRecorder(splits["test"], problem)
            scores = self._score(splits["test"], data, recorder if context.setup.role.inherits else None)
            performance |= {f"test_{name}": value for name, value in scores.items()}
            recorder.store(weights, fitted)
        if scoring.reports_latency(context.setup):
            batch = as_arrays(split_batch(next(iter(make_loader(data.val, training=False))))[0])
            performance[LATENCY] = latency_on_one_thread(estimator.predict, batch)
        if not isinstance(cost := estimator.cost(), Mapping):
            raise TrialFailed(f'{type(estimator).__name__}.cost must return a dict, such as {{"parameters": 100}}')
        return Finished(performance | as_metrics(cost), fitted)

    def _check_fitted(self, weights: Path, data: Data, output_size: int | None) -> None:
        """Fail the trial if its scores would be meaningless, or would not be those of the stored model."""
        name = type(self.estimator).__name__
        inputs = split_batch(make_loader(data.train, training=False).sample(_CHECKED_ITEMS))[0].numpy()
        outputs = np.asarray(self.estimator.predict(inputs))
        if output_size and outputs.shape != (len(inputs), output_size):
            raise TrialFailed(
                f"{name}.predict gives an array of shape {outputs.shape} for {len(inputs)} items. It must have a row "
                f"for each item, with a logit for each class or with each value to predict: {len(inputs), output_size}"
            )
        loaded = build_estimator(self.desc, Diagnostics())
        assert loaded is not None
        loaded.load(weights)
        if not np.allclose(loaded.predict(inputs), outputs, rtol=1e-4, atol=1e-5, equal_nan=True):
            raise TrialFailed(f"{name} predicts differently once it is loaded; check state_dict and load_state_dict")

    def _score(self, split: Split, data: Data, recorder: ItemRecorder | None = None) -> Metrics:
        batches = map(split_batch, make_loader(split, training=False))
        return evaluate(self.estimator.predict, batches, data, self.scoring.new_metrics().observed_by(recorder)).metrics


def plan_estimator(
    trial_config: TrialConfig, diagnostics: Diagnostics, plan_scoring: Callable[[TrialConfig], TrialPlan | None]
) -> EstimatorPlan | None:
    """Check a trial whose `model_desc` names an estimator. `plan_scoring` plans a trial that has no network."""
    errors, section, desc = diagnostics.error_count, trial_config.section, typed(trial_config.desc or Node())
    for name, honored in _HONORED_KEYS.items():
        for node in typed(section[name]).without(*honored).entries.values():
            diagnostics.error(node, f"is for networks, and {desc['type'].as_text} is an estimator, which fits itself")
    trainer = typed(section["trainer"])
    settings = build(CommonSettings, trainer, diagnostics, elsewhere=trainer.entries)
    if settings and settings.epochs != 1:
        diagnostics.error(trainer["epochs"], "must be 1, since an estimator is fitted in one call")
    estimator = build_estimator(desc, diagnostics)
    if settings is None or estimator is None or diagnostics.error_count > errors:
        return None
    section = section.with_entries({"trainer": trainer.without("backend")})  # an estimator runs on no engine
    scoring = plan_scoring(replace(trial_config, section=section, desc=None))
    if not isinstance(scoring, NetworkPlan):
        return None
    if scoring.folds > 1:
        diagnostics.error(scoring.data.splits["train"].node["folds"], "is for networks; an estimator has one fold")
        return None
    return EstimatorPlan(desc, estimator, scoring, settings)


@dataclass(frozen=True)
class Evaluation:
    """A fitted model's outputs for some items, and its metrics on them."""

    outputs: Tensor
    metrics: Metrics


def evaluate(predict: Predict, batches: Iterable[tuple[Any, Any]], data: Data, metrics: MetricSet) -> Evaluation:
    """Score a fitted model on batches of inputs and targets. The metrics see quantities in the target's own units."""
    in_own_units = data.train.parts[0].source.in_own_units
    outputs = []
    metrics.reset()
    for inputs, targets in batches:
        outputs.append(torch.tensor(predict(as_arrays(inputs))))
        metrics(in_own_units(outputs[-1]), in_own_units(targets))
    return Evaluation(torch.cat(outputs), metrics.results)


def latency_on_one_thread(predict: Predict, inputs: Inputs) -> float:
    """Return the median milliseconds that a fitted model takes for these inputs."""
    from threadpoolctl import threadpool_limits

    with torch_threads(1), threadpool_limits(1):
        return median_milliseconds(lambda: predict(inputs))


def _whole(split: Split, data: Data) -> tuple[Array, Array]:
    """Read a split into memory. Its items get the transforms of validation, since each is seen only once."""
    loader = make_loader(Split(split.parts, data.plan.splits["val"]), training=False)
    inputs, targets = zip(*map(split_batch, loader), strict=True)
    return torch.cat(inputs).numpy(), torch.cat(targets).numpy()
