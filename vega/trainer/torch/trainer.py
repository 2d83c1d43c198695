"""The built-in trainer."""

import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vega.config.findings import Findings
from vega.datasets.loaders import Loader, make_loader, to_device
from vega.datasets.splits import Split
from vega.errors import TrialFailed
from vega.networks.assembly import build_module, call, item_shape
from vega.networks.blueprint import DataShape
from vega.networks.weights import load_weights, snapshot_weights, write_tensors
from vega.report.records import Metrics
from vega.seeding import derive_seed, seed_globals
from vega.trainer.job import Finished, Role, as_metrics
from vega.trainer.loop import TrainerBase
from vega.trainer.metrics import MetricSet
from vega.trainer.plan import TrialPlan
from vega.trainer.recipe import Recipe
from vega.trainer.torch import checkpoint
from vega.trainer.torch.batches import batch_length, compute_loss, split_batch
from vega.trainer.torch.device import autocast_type, choose_device, synchronize, to_channels_last, try_channels_last
from vega.trainer.torch.evaluator import measure_latency
from vega.trainer.torch.parts import build_loss, build_optimizer
from vega.trainer.torch.plan import TorchPlan, plan_torch
from vega.trainer.torch.schedule import Schedule
from vega.trainer.torch.statistics import SIZE_METRICS, model_size
from vega.trainer.torch.threads import governor

_VEGAS_MIXUP_ALPHA = 0.1


class Trainer(TrainerBase):
    """Trains a torch module. Subclasses may override `build`, `_train_epoch` and `_valid_epoch`."""

    _plan: TorchPlan
    _schedule: Schedule

    def __init__(
        self, model: Any = None, id: Any = None, hps: Any = None, model_desc: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(model, id, hps, model_desc, **kwargs)
        self.device = choose_device(self._context.setup.general.device_category)
        self._stopwatch.switch("data")
        self._data = self._plan.open_data(self._context.cache)
        self._stopwatch.switch("setup")
        self._sample = self._loader(self._data.train).sample()
        self._shape = DataShape(
            input_shape=item_shape(split_batch(self._sample)[0]), num_classes=self._data.num_classes
        )
        self._amp = autocast_type(self._settings.use_amp, self.device)
        self._scaler = torch.amp.GradScaler(self.device.type, enabled=self._amp is torch.float16)
        self._channels_last = False
        self._prepared: Any = None
        self._described: Any = None
        self._configured_groups: list[dict[str, Any]] = []
        self._accumulating, self._step_due = 1, True

    @classmethod
    def plan(cls, recipe: Recipe, findings: Findings) -> TrialPlan | None:
        return plan_torch(cls, recipe, findings)

    def _loader(self, split: Split, training: bool = False) -> Loader:
        return make_loader(split, training=training, seed=self.seed, device=self.device)

    def _build_model(self) -> None:
        inputs = split_batch(self._sample)[0]
        if self.model is None and self._plan.network is not None:
            seed_globals(derive_seed(self.seed, "model"))
            self.model = self._described = build_module(
                self._plan.network, self._shape, to_device(inputs, torch.device("cpu"))
            )
        if self.model is None or self.model is self._prepared:
            return
        if weights := self._plan.initial_weights:
            load_weights(self.model, weights, self._plan.model.head_prefixes)
        if self._prepared is not None and self.optimizer is not None and not self._optimizes(self.model):
            self.optimizer = self.lr_scheduler = None  # they were made for the model that this one replaces
        self._prepared = self.model.to(self.device)
        self._channels_last = self._settings.channels_last and try_channels_last(self.model, inputs)

    def _optimizes(self, model: torch.nn.Module) -> bool:
        own = {id(parameter) for group in self.optimizer.param_groups for parameter in group["params"]}
        return any(id(parameter) in own for parameter in model.parameters())

    def _build_missing(self) -> None:
        self._build_model()
        plan, data = self._plan, self._data
        if self.train_loader is None:
            self.train_loader = self._loader(data.refit if self._settings.refit else data.train, training=True)
        if self.valid_loader is None and not self._settings.refit:
            self.valid_loader = self._loader(data.val)
        if self.loss is None:
            self.loss = build_loss(plan.loss, data.train_labels, data.num_classes, self.device)
        if self.optimizer is None and plan.trains and self.model is not None:
            self.optimizer = build_optimizer(plan.optimizer, self.model)
        if self.lr_scheduler is None and self.optimizer is not None:
            self._configured_groups = [dict(group) for group in self.optimizer.param_groups]
            self.lr_scheduler = plan.schedule.build_scheduler(
                self.optimizer, self._schedule_epochs, self._steps_per_epoch
            )

    @property
    def _steps_per_epoch(self) -> int:
        return -(-self._train_batches // self._settings.grad_accumulation)

    def _retune(self, params: Mapping[str, Any]) -> None:
        state = self._schedule.state_dict()
        for index, group in enumerate(self.optimizer.param_groups):
            if self._configured_groups:
                group.clear()
                group.update(self._configured_groups[index])
            group.update({key: value for key, value in params.items() if key in group})
        if self._configured_groups:  # else the scheduler is the user's own, which we cannot make anew
            self._schedule.close()
            self.lr_scheduler = self._plan.schedule.build_scheduler(
                self.optimizer, self._schedule_epochs, self._steps_per_epoch
            )
            self._schedule = Schedule(self._plan.schedule, self.optimizer, self.lr_scheduler, self._steps_per_epoch)
            self._schedule.load_state_dict(state)

    def _start_schedule(self) -> None:
        if self.model is None:
            raise TrialFailed("there is no network: give model.model_desc, or assign trainer.model")
        # A scheduler that we made for an optimiser which has since been replaced would steer nothing.
        if getattr(self.lr_scheduler, "optimizer", self.optimizer) is not self.optimizer:
            self.lr_scheduler = None
        self._build_missing()
        self._schedule = Schedule(self._plan.schedule, self.optimizer, self.lr_scheduler, self._steps_per_epoch)

    def _catch_up(self, epochs: float) -> None:
        self._schedule.catch_up(int(epochs * self._steps_per_epoch + 1e-6))

    def _synchronize(self) -> None:
        synchronize(self.device)

    def make_batch(self, batch: Any) -> Any:
        return to_device(batch, self.device)

    def _step_method(self, name: str) -> Callable[[Any], Any]:
        return self.callbacks.replacement(name) or getattr(self, name)

    def _train_epoch(self) -> Metrics | None:
        self.model.train()
        make_batch, train_step = self._step_method("make_batch"), self._step_method("train_step")
        count, group, schedule = self._train_batches, self._settings.grad_accumulation, self._schedule
        total: Any = 0.0
        threads = governor(self._context.cache) if self._context.job.on_the_clock else None
        index = 0
        for index, raw in enumerate(itertools.islice(self.train_loader, count)):
            if threads:
                threads.check()
            batch = make_batch(raw)
            self._accumulating = min(group, count - index // group * group)
            self._step_due = (index + 1) % group == 0 or index + 1 == count or self._pacer.finished
            self.callbacks.fire("before_train_step", index, {"train_batch": batch})
            logs = {"train_batch": batch, "lr": self.optimizer.param_groups[0]["lr"], **train_step(batch)}
            # Summed on the device, since reading the value would wait for it.
            total = total + (logs["loss"].detach() if isinstance(logs["loss"], Tensor) else logs["loss"])
            self.callbacks.fire("after_train_step", index, logs)
            if self._step_due:
                schedule.after_step()
        return {"train_loss": float(total) / (index + 1)}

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
        self.model.eval()
        make_batch, valid_step = self._step_method("make_batch"), self._step_method("valid_step")
        own_steps = any(map(self.callbacks.replacement, ("train_step", "valid_step")))  # so the loss may not apply
        metrics.reset()
        total: Any = 0.0
        items = 0
        with torch.no_grad():
            for index, raw in enumerate(itertools.islice(loader, batches)):
                batch = make_batch(raw)
                if hooks:
                    self.callbacks.fire("before_valid_step", index, {"valid_batch": batch})
                logs = {"valid_batch": batch, **valid_step(batch)}
                output, target = logs["valid_batch_output"], split_batch(batch)[1]
                output = output.float() if self._amp and isinstance(output, Tensor) else output
                metrics(output, target)
                if not own_steps:
                    weight = 1 if getattr(self.loss, "reduction", None) == "sum" else batch_length(batch)
                    total = total + compute_loss(self.loss, output, target).double() * weight
                    items += batch_length(batch)
                if hooks:
                    self.callbacks.fire("after_valid_step", index, logs)
        results = metrics.results
        return results | {"loss": float(total) / items} if items and "loss" not in results else results

    def _autocast(self) -> Any:
        return torch.autocast(self.device.type, self._amp, enabled=self._amp is not None)

    def _forward(self, inputs: Any) -> Any:
        return call(self.model, self._laid_out(inputs))

    def _laid_out(self, inputs: Any) -> Any:
        return to_channels_last(inputs) if self._channels_last else inputs

    def _after_epoch(self, validation: Metrics | None) -> None:
        watched = None
        if self._schedule.watches_metric and validation:
            by_loss = self.lr_scheduler.mode == "min" and "loss" in validation
            watched = validation["loss" if by_loss else next(iter(self._criterion(self.performance or {})))]
        self._schedule.after_epoch(watched)

    def _copy_weights(self) -> Any:
        return snapshot_weights(self.model)

    def _load_weights(self, weights: Any) -> None:
        self.model.load_state_dict(weights)

    def _stateful(self) -> dict[str, Any]:
        """In the order of loading: replaying the schedule moves the rates, which the optimiser's state then fixes."""
        parts = {"weight": self.model, "lr_scheduler": self._schedule, "optimizer": self.optimizer}
        loss = {"loss": self.loss} if isinstance(self.loss, torch.nn.Module) else {}
        return parts | {"scaler": self._scaler} | loss

    def _write_checkpoint(self, path: Path, progress: dict[str, Any]) -> None:
        checkpoint.write(path, self._stateful(), progress)

    def _read_checkpoint(self, path: Path) -> dict[str, Any]:
        return checkpoint.read(path, self._stateful())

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
            loader = self._sampled(self.valid_loader, self._valid_batches)
            performance |= self._score(loader, plan.new_metrics(searching), self._valid_batches)
        if not searching:
            self._stopwatch.switch("data")
            loader = self._loader(self._data.test)
            self._stopwatch.switch("ending")
            scores = self._score(self._sampled(loader, len(loader)), plan.new_metrics(with_evaluator=True))
            performance |= {f"test_{name}": value for name, value in scores.items()}
        costs, notes = self._measure_costs()
        if (settings.save_checkpoint or not searching) and not self._paused:
            write_tensors(Path(self.weights_file), snapshot_weights(self.model))
            self._stopwatch.note_size("weights_bytes", Path(self.weights_file).stat().st_size)
        if self.device.type == "cuda":
            self._stopwatch.note_size("device_bytes", torch.cuda.max_memory_reserved(self.device))
        return Finished(performance | costs, self._shape.to_json(), notes, self._paused)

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
