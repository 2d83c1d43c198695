"""The built-in trainer."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vega.config.findings import Findings
from vega.datasets.loaders import to_device
from vega.networks.assembly import call
from vega.networks.weights import write_tensors
from vega.report.records import Metrics
from vega.seeding import derive_seed, seed_globals
from vega.trainer.job import Finished, Role, as_metrics
from vega.trainer.metrics import MetricSet
from vega.trainer.pacing import Metered
from vega.trainer.plan import TrialPlan
from vega.trainer.recipe import Recipe
from vega.trainer.torch import dealing
from vega.trainer.torch.batches import batch_length, compute_loss, split_batch
from vega.trainer.torch.building import BuiltTrainer
from vega.trainer.torch.device import to_channels_last
from vega.trainer.torch.evaluator import measure_latency
from vega.trainer.torch.plan import plan_torch
from vega.trainer.torch.statistics import SIZE_METRICS, model_size
from vega.trainer.torch.threads import governor

_VEGAS_MIXUP_ALPHA = 0.1


class Trainer(BuiltTrainer):
    """Trains a torch module. Subclasses may override `build`, `_train_epoch` and `_valid_epoch`."""

    _accumulating = 1
    _samples = 0  # trained in this job

    @classmethod
    def plan(cls, recipe: Recipe, findings: Findings) -> TrialPlan | None:
        return plan_torch(cls, recipe, findings)

    def make_batch(self, batch: Any) -> Any:
        return to_device(batch, self.device)

    def _step_method(self, name: str) -> Callable[[Any], Any]:
        return self.callbacks.replacement(name) or getattr(self, name)

    def _train_epoch(self) -> Metrics | None:
        self.model.train()
        count, index = self._train_batches, 0
        total: Any = 0.0  # summed on the device, since reading the value would wait for it
        for index, raw in enumerate(itertools.islice(self.train_loader, count)):
            total = total + self._train_batch(raw, index, count)
        return {"train_loss": float(total) / (index + 1)}

    def _train_batch(self, raw: Any, index: int, count: int) -> Any:
        """Return the loss."""
        if self._context.job.on_the_clock and self.world_size == 1:
            governor(self._context.cache).check()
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
        if self._plan.recipe.role is Role.SWEEP:
            self._samples += batch_length(raw) * self.world_size
        return logs["loss"].detach() if isinstance(logs["loss"], Tensor) else logs["loss"]

    def train_step(self, batch: Any) -> dict[str, Any]:
        inputs, target = split_batch(batch)
        share = 1.0
        if mixup := self._settings.mixup:
            alpha = _VEGAS_MIXUP_ALPHA if mixup is True else mixup
            share = float(np.random.beta(alpha, alpha))
            inputs = torch.lerp(inputs.roll(1, 0), inputs, share)
        result: dict[str, Any] = {}

        def backward() -> Tensor:
            with self._autocast():
                output = self._forward(inputs)
                loss = compute_loss(self.loss, output, target)
                if mixup:
                    loss = share * loss + (1 - share) * compute_loss(self.loss, output, target.roll(1, 0))
            self._scaler.scale(loss / self._accumulating if self._accumulating > 1 else loss).backward()
            result.update(loss=loss.detach(), train_batch_output=output)
            return loss

        if isinstance(self.optimizer, torch.optim.LBFGS):  # it evaluates the loss as often as it likes
            self.optimizer.step(lambda: (self.optimizer.zero_grad(), backward())[1])
            return result
        backward()
        if self._step_due:
            if self._settings.grad_clip:
                self._scaler.unscale_(self.optimizer)
                torch.nn.utils.clip_grad_norm_(self.model.parameters(), self._settings.grad_clip)
            self._scaler.step(self.optimizer)
            self._scaler.update()
            self.optimizer.zero_grad()
        return result

    def valid_step(self, batch: Any) -> dict[str, Any]:
        with self._autocast():
            return {"valid_batch_output": self._forward(split_batch(batch)[0])}

    def _valid_epoch(self) -> Metrics | None:
        return self._score(self.valid_loader, self.valid_metrics, self._valid_batches, hooks=True)

    def _score(self, loader: Any, metrics: MetricSet, batches: int | None = None, hooks: bool = False) -> Metrics:
        """The ranks take the batches in turn, and each one's metrics see all of them."""
        self.model.eval()
        metrics.reset()
        own, turns = dealing.for_scoring(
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
                    self._synchronize()
                for output, target, loss, count in filter(None, self._ranks.gather(scored)):
                    metrics(in_own_units(output), in_own_units(target))
                    total, items = total + loss, items + count
        results = metrics.results
        return results | {"loss": float(total) / items} if items and "loss" not in results else results

    def _score_batch(self, raw: Any, index: int, hooks: bool) -> tuple[Any, Any, Any, int] | None:
        """Return output, target, summed loss, and the number of items in that sum."""
        if raw is None:
            if self._sharded:  # the others need this rank's shards
                self._forward(split_batch(self._sample)[0])
            return None
        batch = self._step_method("make_batch")(raw)
        if hooks:
            self.callbacks.fire("before_valid_step", index, {"valid_batch": batch})
        logs = {"valid_batch": batch, **self._step_method("valid_step")(batch)}
        output, target = logs["valid_batch_output"], split_batch(batch)[1]
        output = output.float() if self._amp and isinstance(output, Tensor) else output
        if hooks:
            self.callbacks.fire("after_valid_step", index, logs)
        if any(map(self.callbacks.replacement, ("train_step", "valid_step"))):  # so the loss may not apply
            return output, target, 0.0, 0
        weight = 1 if getattr(self.loss, "reduction", None) == "sum" else batch_length(batch)
        return output, target, compute_loss(self.loss, output, target).double() * weight, batch_length(batch)

    def _autocast(self) -> Any:
        return torch.autocast(self.device.type, self._amp, enabled=self._amp is not None)

    def _forward(self, inputs: Any) -> Any:
        return call(self.model, self._laid_out(inputs))

    def _laid_out(self, inputs: Any) -> Any:
        return to_channels_last(inputs) if self._channels_last else inputs

    def _conclude(self) -> Finished:
        """Score and measure the final model, and save its weights."""
        plan, settings, searching = self._plan, self._settings, self._plan.recipe.role is Role.SEARCH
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
        if self.device.type == "cuda":
            self._stopwatch.note_size("device_bytes", torch.cuda.max_memory_reserved(self.device))
        if self._samples:
            costs["samples_per_second"] = self._samples / self._stopwatch.seconds("train")
            costs |= {"ranks": self.world_size} if plan.distribution else {}
        preprocessing = self._data.train.parts[0].source.preprocessing
        fitted_to = self._shape.to_json() | ({"preprocessing": preprocessing} if preprocessing else {})
        return Finished(performance | costs, fitted_to, notes, self._paused)

    def _measure_costs(self) -> tuple[Metrics, dict[str, str]]:
        plan, setup = self._plan, self._context.setup
        needed = {*setup.objectives, *setup.limited}
        costs: Metrics = {}
        notes: dict[str, str] = {}
        if self._settings.model_statistics or needed & set(SIZE_METRICS):
            network = plan.network if self.model is self._described else None
            costs, notes = model_size(self.model, network, self._shape, self._sample, needed)
        if self._settings.calc_latency or "latency" in needed or (plan.evaluator and plan.evaluator.evaluate_latency):
            inputs = split_batch(next(iter(self._loader(self._data.val))))[0]
            costs["latency"] = measure_latency(self.model, self._laid_out(inputs), self.device)
        return costs, notes
