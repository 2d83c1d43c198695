"""Passes over labelled batches, and a trial's conclusion. An engine takes the single steps."""

import itertools
from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vega.datasets.loaders import to_device
from vega.networks.assembly import main_tensor
from vega.networks.measure import PRECISION_METRICS
from vega.networks.spec import NetworkSpec
from vega.networks.weights import write_tensors
from vega.problems.choice import PROBLEM_KEY, trained_problem
from vega.registry import ClassType
from vega.registry.factory import is_users_name
from vega.report.records import Metrics
from vega.seeding import derive_seed, seed_globals
from vega.trainer import sharding
from vega.trainer.assembled import AssembledTrainer
from vega.trainer.batches import batch_length, split_batch
from vega.trainer.job import Finished, Role
from vega.trainer.latency import LATENCY, TIMED_ON_KEY
from vega.trainer.measuring import SIZE_METRICS, score_names
from vega.trainer.metrics import MetricSet, as_metrics
from vega.trainer.pacing import Metered

_VEGAS_MIXUP_ALPHA = 0.1


class SupervisedTrainer(AssembledTrainer):
    _accumulating = 1
    _step_due = True  # false while gradients only accumulate
    _samples = 0  # trained in this job

    def _step_method(self, name: str) -> Callable[[Any], Any]:
        return self.callbacks.replacement(name) or getattr(self, name)

    def _train_epoch(self) -> Metrics | None:
        self._set_training(True)
        count, index = self._train_batches, 0
        total: Any = 0.0  # summed on the device, since reading the value would wait for it
        for index, raw in enumerate(itertools.islice(self.train_loader, count)):
            total = total + self._train_batch(raw, index, count)
        return {"train_loss": float(total) / (index + 1)}

    def _train_batch(self, raw: Any, index: int, count: int) -> Any:
        """Return the loss."""
        self._timing_lock.give_way()
        batch, group = self._step_method("make_batch")(raw), self._settings.grad_accumulation
        self._accumulating = min(group, count - index // group * group)
        self._step_due = (index + 1) % group == 0 or index + 1 == count or self._pacer.finished
        self.callbacks.fire("before_train_step", index, {"train_batch": batch})
        logs = {
            "train_batch": batch,
            "lr": self.optimizer.param_groups[0]["lr"],
            **self._step_method("train_step")(batch),
        }
        self.callbacks.fire("after_train_step", index, logs)
        if self._step_due:
            self._schedule.after_step()
        if self._plan.trial_config.role is Role.SWEEP:
            self._samples += batch_length(raw) * self.world_size
        return logs["loss"].detach() if isinstance(logs["loss"], Tensor) else logs["loss"]

    def _valid_epoch(self) -> Metrics | None:
        return self._score(self.valid_loader, self.valid_metrics, self._valid_batches, hooks=True)

    def _score(self, loader: Any, metrics: MetricSet, batches: int | None = None, hooks: bool = False) -> Metrics:
        """The ranks take the batches in turn, and each one's metrics see all of them."""
        self._set_training(False)
        metrics.reset()
        own, turns = sharding.for_scoring(
            loader.unmetered if isinstance(loader, Metered) else loader, batches, self._ranks
        )
        in_own_units = self._data.train.parts[0].source.in_own_units
        total: Any = 0.0
        items = 0
        with torch.no_grad():
            for turn, raw in enumerate(itertools.islice(self._sampled(own, turns), turns)):
                scored = self._score_batch(raw, turn * self.world_size + self.rank, hooks)
                if self.world_size > 1:
                    scored = to_device(scored, torch.device("cpu"))
                for output, target, loss, count in filter(None, self._ranks.gather(scored)):
                    own_target = in_own_units(target)
                    metrics(output if own_target is target else in_own_units(main_tensor(output)), own_target)
                    total, items = total + loss, items + count
        results = metrics.results
        return results | {"loss": float(total) / items} if items and "loss" not in results else results

    def _score_batch(self, raw: Any, index: int, hooks: bool) -> tuple[Any, Any, Any, int] | None:
        """Return output, target, summed loss, and the number of items in that sum."""
        if raw is None:
            return None
        self._timing_lock.give_way()
        batch = self._step_method("make_batch")(raw)
        if hooks:
            self.callbacks.fire("before_valid_step", index, {"valid_batch": batch})
        logs = {"valid_batch": batch, **self._step_method("valid_step")(batch)}
        output, target = logs["valid_batch_output"], split_batch(batch)[1]
        if hooks:
            self.callbacks.fire("after_valid_step", index, logs)
        if any(map(self.callbacks.replacement, ("train_step", "valid_step"))):  # so the loss may not apply
            return self._for_metrics(output), self._for_metrics(target), 0.0, 0
        weight = 1 if getattr(self.loss, "reduction", None) == "sum" else batch_length(batch)
        loss = self._scoring_loss(output, target) * weight
        return self._for_metrics(output), self._for_metrics(target), loss, batch_length(batch)

    def _conclude(self) -> Finished:
        """Score and measure the final model, and save its weights."""
        plan, settings, searching = self._plan, self._settings, self._plan.trial_config.role is Role.SEARCH
        performance = as_metrics(self.performance or self.best_performance or {})
        if self.model is None:  # a subclass that does everything itself
            return Finished(performance)
        self._build_missing()
        seed_globals(derive_seed(self.seed, "conclusion"))
        evaluator_adds = searching and plan.evaluator and (plan.evaluator_metrics or not settings.validates)
        if (evaluator_adds or not plan.trains) and self.valid_loader is not None:
            performance |= self._score(self.valid_loader, plan.new_metrics(searching), self._valid_batches)
        if not searching:
            self._stopwatch.switch("data")
            loader = self._loader(self._data.test)
            self._stopwatch.switch("ending")
            scores = self._score(loader, plan.new_metrics(with_evaluator=True))
            performance |= {f"test_{name}": value for name, value in scores.items()}
        costs, notes = self._measure_costs()
        if (settings.save_checkpoint or not searching) and not self._paused:
            weights = self._copy_weights()
            if self.is_chief:
                write_tensors(Path(self.weights_file), weights)
                self._stopwatch.note_size("weights_bytes", Path(self.weights_file).stat().st_size)
        if self._samples:
            costs["samples_per_second"] = self._samples / self._stopwatch.seconds("train")
            costs |= {"ranks": self.world_size} if plan.distribution else {}
        return Finished(performance | costs, self._fitted_to(), notes, self._paused)

    def _fitted_to(self) -> dict[str, Any]:
        preprocessing = self._data.preprocessing
        problem = trained_problem(self._data.plan.problem, self.loss, self._shape.num_classes)
        desc = self._plan.trial_config.desc
        named = {
            ClassType.NETWORK: [node["type"].as_text for node in desc.walk() if "type" in node] if desc else [],
            ClassType.TRANSFORM: [entry["type"] for entry in preprocessing.get("transforms", ())],
        }
        own = [[kind, name] for kind, names in named.items() for name in names if is_users_name(kind, name)]
        further = {"preprocessing": preprocessing, PROBLEM_KEY: problem.to_json(), "plugged_in": own}
        return self._shape.to_json() | {key: value for key, value in further.items() if value}

    def _measure_costs(self) -> tuple[Metrics, dict[str, str]]:
        plan, setup = self._plan, self._context.setup
        needed = {*setup.objectives, *setup.limited}
        costs: Metrics = {}
        notes: dict[str, str] = {}
        if self._settings.model_statistics or needed & {*SIZE_METRICS, *PRECISION_METRICS}:
            network = plan.network if self.model is self._described else None
            costs, notes = self._size(network, needed)
        if plan.reports_latency(setup):
            inputs = self._timed_inputs
            with self._timing_lock.alone():
                costs[LATENCY], notes[TIMED_ON_KEY] = self._latency(inputs)
        if scores := score_names(needed):
            costs |= {
                name: value for name, value in plan.measure(scores, self._context.cache).items() if name in scores
            }
        return costs, notes

    @cached_property
    def _timed_inputs(self) -> Any:
        return split_batch(self._plan.timed_batch(self._loader(self._data.val)))[0]

    def _mixup_share(self, generator: Any = np.random) -> float:
        """Draw how much of each item stays, beside its neighbour."""
        alpha = _VEGAS_MIXUP_ALPHA if self._settings.mixup is True else self._settings.mixup
        return float(generator.beta(alpha, alpha))

    @abstractmethod
    def make_batch(self, batch: Any) -> Any:
        """Return a loader's batch as the engine's tensors."""

    @abstractmethod
    def train_step(self, batch: Any) -> dict[str, Any]:
        """Return at least `loss`."""

    @abstractmethod
    def valid_step(self, batch: Any) -> dict[str, Any]:
        """Return at least `valid_batch_output`."""

    @abstractmethod
    def _set_training(self, training: bool) -> None: ...

    @abstractmethod
    def _for_metrics(self, value: Any) -> Any:
        """Return the engine's tensors as torch's."""

    @abstractmethod
    def _scoring_loss(self, output: Any, target: Any) -> Any:
        """Return a number, or a tensor of doubles."""

    @abstractmethod
    def _size(self, network: NetworkSpec | None, needed: set[str]) -> tuple[Metrics, dict[str, str]]:
        """Return the size metrics, and for any that could not be measured the reason."""

    @abstractmethod
    def _latency(self, inputs: Any) -> tuple[float, str]:
        """Return the milliseconds of a forward pass, and the kind of device that took them."""
