"""A checked trial of the torch trainer, and what can be done with it.

Scoring a trial on k folds. The first is the trial proper; once that has finished, the others train beside it.
"""

import statistics
from contextlib import nullcontext
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from vega.config.attributes import Config
from vega.config.binding import signature_of
from vega.config.diagnostics import Diagnostics, blame
from vega.config.node import Node
from vega.config.quota import read_quota
from vega.datasets.loaders import Loader
from vega.datasets.plan import DataPlan
from vega.datasets.pretrained import with_expected_images
from vega.datasets.splits import Data, SourceCache, Split
from vega.networks.assembly import build_module
from vega.networks.hub import expected_images, find_weights
from vega.networks.layers import DataShape
from vega.networks.measure import PRECISION_METRICS
from vega.networks.spec import NetworkSpec, is_described
from vega.networks.weights import freeze, load_weights
from vega.registry import ClassFactory, ClassType
from vega.registry.scope import current_scope, entered
from vega.report.ranking import DeclaredDirections, is_finite
from vega.report.records import Metrics
from vega.report.views import nested_hps
from vega.seeding import derive_seed, seed_globals
from vega.storage.files import remove
from vega.trainer.cache import Cache
from vega.trainer.callbacks import Callback
from vega.trainer.distillation import Distillation
from vega.trainer.distribution import Distribution
from vega.trainer.dry_run import try_on_data, workload_of
from vega.trainer.engines.torch.device import gpu_arithmetic
from vega.trainer.evaluator import HostEvaluator
from vega.trainer.job import Finished, Job, JobContext, Role, StepSetup
from vega.trainer.latency import DEVICE_LATENCY, LATENCY
from vega.trainer.loop import Assignment
from vega.trainer.measuring import SIZE_METRICS, SampleBatches, measure_module, measure_untrained
from vega.trainer.metrics import MetricSet
from vega.trainer.parts import BoundComponent, build_loss, plan_part
from vega.trainer.plan import DryRun, TrialPlan
from vega.trainer.schedule import SchedulePlan
from vega.trainer.settings import ModelSettings, TrainerSettings
from vega.trainer.timing import Stopwatch, Workload
from vega.trainer.trial_config import TrialConfig
from vega.users_code import is_built_in

Extension = TypeVar("Extension", bound="NetworkPlan")


def cross_validate(plan: "NetworkPlan", context: JobContext, seed: int, total_epochs: int) -> Finished:
    """Return the first fold's model, with the mean of each validation metric and its `_std`."""
    job, time_limit = context.job, context.job.time_limit
    own = replace(time_limit, seconds=time_limit.seconds / plan.folds) if time_limit else None
    first = plan.run_once(replace(context, job=replace(job, time_limit=own)), seed, total_epochs)
    if first.paused or job.probe:
        return first
    scratch, begun = context.folder / "folds", context.stopwatch.elapsed
    setup = replace(context.setup, role=Role.SEARCH)
    # Inherited weights have seen the other folds' validation items. No fold needs the test split, or any file.
    trial_config = replace(
        plan.trial_config, role=Role.SEARCH, candidate=replace(plan.trial_config.candidate, weights=None)
    )
    settings, scores = replace(plan.settings, save_checkpoint=False, model_statistics=False), [first.performance]
    try:
        for fold in range(1, plan.folds):
            share = replace(own, seconds=context.seconds_left / (plan.folds - fold)) if own else None
            fresh = replace(job, attempt=1, history={}, pause_at=None, time_limit=share)
            silent = JobContext(setup, fresh, lambda message: False, context.cache, Stopwatch(), scratch=scratch)
            other = replace(plan, trial_config=trial_config, settings=settings, fold=fold)
            scores.append(other.run_once(silent, seed, total_epochs).performance)
    finally:
        remove(scratch)
    context.stopwatch.move(begun - context.stopwatch.elapsed, None, "ending")  # a forecast counts the folds itself
    means: dict[str, float] = {}
    for name in (name for name in scores[-1] if name not in (*SIZE_METRICS, "latency")):
        values: list[Any] = [score.get(name) for score in scores]
        if all(map(is_finite, values)):
            means |= {name: statistics.mean(values), f"{name}_std": statistics.stdev(values)}
    return replace(first, performance=first.performance | means)


@dataclass(frozen=True, kw_only=True)
class NetworkPlan(TrialPlan):
    trial_config: TrialConfig
    trainer: BoundComponent
    settings: TrainerSettings
    model: ModelSettings
    data: DataPlan
    network: NetworkSpec | None  # None if it is not known yet, or a user's trainer brings its own
    optimizer: BoundComponent
    schedule: SchedulePlan
    loss: BoundComponent
    metric_parts: tuple[BoundComponent, ...]
    callbacks: tuple[type[Callback], ...]
    evaluator: HostEvaluator | None
    evaluator_metrics: tuple[BoundComponent, ...]

    device_evaluator: BoundComponent | None
    distillation: Distillation | None
    distribution: Distribution | None
    fold: int = 0

    needs_weights = True
    reads_dict_outputs = True  # with its built-in losses

    @property
    def runs_users_code(self) -> bool:  # type: ignore[override]
        parts = filter(None, [self.trainer, *self.metric_parts, *self.evaluator_metrics, self.device_evaluator])
        return not all(map(is_built_in, [*self.callbacks, *(part.component for part in parts)]))

    @property
    def host(self) -> HostEvaluator:
        return self.evaluator or HostEvaluator()

    @property
    def can_be_shortened(self) -> bool:  # type: ignore[override]
        loops = (getattr(self.trainer.component, name) for name in ("train_process", "_train_epoch", "_valid_epoch"))
        return all(map(is_built_in, loops))

    @property
    def trains(self) -> bool:
        return self.settings.with_train and self.trial_config.role is not Role.EVALUATE

    @property
    def initial_weights(self) -> Path | None:
        if not self.settings.load_weights_file:
            return None
        if self.trial_config.candidate.weights or not self.model.pretrained:
            own = self.model.pretrained_model_file
            return self.trial_config.candidate.weights or (Path(own) if own else None)
        with blame(self.trial_config.section["model"]["pretrained"]):
            return find_weights(self.model.pretrained)

    def usable_gpus(self) -> int:
        return torch.cuda.device_count() if torch.cuda.is_available() else 0

    def prepare(self, module: nn.Module, weights: Path | None) -> None:
        """Load the weights to start from, and freeze what is to stay."""
        model, head = self.model, self.model.head_prefixes
        if weights and model.pretrained and self.trial_config.candidate.weights:
            load_weights(module, weights)  # an earlier step has trained the new head already
        elif weights:
            by_order = bool(not model.pretrained and self.network and is_described(self.network))
            load_weights(module, weights, head, any_classes=bool(model.pretrained), by_order=by_order)
        if model.freeze:
            with blame(self.trial_config.section["model"]["freeze"]):
                listed = [model.freeze] if isinstance(model.freeze, str) else model.freeze
                freeze(module, None if listed is True else listed, head)

    def extended(self, kind: type[Extension], **more: Any) -> Extension:
        """Return this plan as one of a subclass."""
        return kind(**{field.name: getattr(self, field.name) for field in fields(self)}, **more)

    def new_metrics(self, with_evaluator: bool = False) -> MetricSet:
        return MetricSet([part.build() for part in self.metric_parts + self.evaluator_metrics * with_evaluator])

    def metrics(self) -> DeclaredDirections:
        scored = self.settings.validates or not self.trains or self.evaluator is not None
        found: DeclaredDirections = (
            {**self.new_metrics(with_evaluator=True).directions(), "loss": "min"} if scored else {}
        )
        costs = ["train_loss", *SIZE_METRICS, LATENCY, *[DEVICE_LATENCY] * bool(self.device_evaluator)]
        costs += PRECISION_METRICS if self.network is None or is_described(self.network) else ()
        found |= dict.fromkeys(costs, "min")
        found |= dict.fromkeys(ClassFactory.names(ClassType.SCORE), "max")
        return found

    def open_data(self, cache: Cache) -> Data:
        data, candidate = self.data, self.trial_config.candidate
        if not (data.fitted or candidate.weights or candidate.preprocessing):
            # This may ask the hub, so it waits until data is read: a check without data downloads nothing.
            pretrained = self.model.pretrained if self.settings.load_weights_file else None
            with blame(self.trial_config.section["model"]["pretrained"]):
                data = with_expected_images(data, lambda: expected_images(pretrained, self.trial_config.desc))
        return Data(data, cache.get(SourceCache, SourceCache), self.fold)

    def splits_of(self, data: Data) -> dict[str, Split]:
        splits = {"train": data.refit} if self.settings.refit else {"train": data.train, "val": data.val}
        return splits if self.trial_config.role is Role.SEARCH else splits | {"test": data.test}

    def workload(self, cache: Cache) -> Workload:
        return workload_of(self, cache)

    def try_on_data(self, diagnostics: Diagnostics, cache: Cache) -> DryRun:
        return try_on_data(self, diagnostics, cache)

    def measure(self, names: set[str], cache: Cache) -> Metrics:
        return measure_untrained(self, names, cache)

    def measure_built(self, network: NetworkSpec, probes: SampleBatches, names: set[str], cache: Cache) -> Metrics:
        return measure_module(self, network, probes, names, cache)

    def timed_batch(self, validation: Loader) -> Any:
        size = self.host.latency_batch_size
        return validation.sample(size) if size else next(iter(validation))

    def trial_module(self, network: NetworkSpec, shape: DataShape, inputs: Any = None) -> nn.Module:
        """Return the network as a rehearsal tries it: on the CPU, and taking torch's tensors."""
        return build_module(network, shape, inputs)

    def trial_loss(self, data: Data) -> Any:
        """As `trial_module`."""
        return build_loss(self.loss, data.train_labels, data.num_classes, torch.device("cpu"))

    @property
    def folds(self) -> int:
        return self.data.splits["train"].settings.folds if self.trains else 1

    def run(self, context: JobContext, seed: int, total_epochs: int) -> Finished:
        return (
            cross_validate(self, context, seed, total_epochs)
            if self.folds > 1
            else self.run_once(context, seed, total_epochs)
        )

    def build_trainer(self, job: Job) -> Any:
        signature = signature_of(self.trainer.component)
        offered = {"model": None, "id": job.trial, "hps": Config(nested_hps(job.hps, job.desc)), "model_desc": job.desc}
        return self.trainer.build(**{k: v for k, v in offered.items() if k in signature or signature.takes_any_keyword})

    def reports_latency(self, setup: StepSetup) -> bool:
        needed = LATENCY in {*setup.objectives, *setup.limited}
        return needed or self.settings.calc_latency or bool(self.evaluator and self.evaluator.evaluate_latency)

    def _is_timed(self, setup: StepSetup) -> bool:
        """Tell whether a trial or the driver is to time a network in this step, for which the others must pause."""
        bounds = read_quota(setup.general.quota, Diagnostics()).bounds
        return self.reports_latency(setup) or any(bound.name == LATENCY for bound in bounds)

    def run_once(self, context: JobContext, seed: int, total_epochs: int) -> Finished:
        context.folder.mkdir(parents=True, exist_ok=True)
        seed_globals(derive_seed(seed, "start"))
        with (
            entered(replace(current_scope(), job=Assignment(context, self, seed, total_epochs))),
            context.timing_lock.working() if self._is_timed(context.setup) else nullcontext(),
            gpu_arithmetic(self.settings),
        ):
            trainer = self.build_trainer(context.job)
            trainer.train_process()
            finished: Finished = trainer._conclude()
        return finished


def plan_metrics(sections: tuple[Node, ...], diagnostics: Diagnostics) -> tuple[BoundComponent, ...]:
    parts = [part for section in sections if (part := plan_part(ClassType.METRIC, section, diagnostics, "accuracy"))]
    for part in parts:
        with diagnostics.blaming(part.node["params"]):
            if not all(hasattr(part.component, method) for method in ("reset", "summary")):
                raise TypeError("a metric must be a class with __call__, reset and summary; see vega.MetricBase")
            part.build()
    return tuple(parts)
