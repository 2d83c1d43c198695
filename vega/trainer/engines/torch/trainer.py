"""The built-in trainer.

Setting a torch trainer up, and saving and restoring it.
"""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vega.config.diagnostics import Diagnostics
from vega.datasets.loaders import to_device
from vega.errors import TrialFailed
from vega.networks.assembly import build_module, call
from vega.networks.narrow_shortcuts import guard_narrow_shortcuts
from vega.networks.spec import NetworkSpec, is_described
from vega.networks.weights import snapshot_weights
from vega.report.records import ITEM_LATENCY_KEY, OUTLINE_KEY, Metrics
from vega.seeding import derive_seed, seed_globals
from vega.trainer import checkpoint
from vega.trainer.batches import compute_loss, first_items, in_full_precision, split_batch
from vega.trainer.checking import plan_network_trial
from vega.trainer.engines.torch import parallel
from vega.trainer.engines.torch.device import (
    autocast_type,
    choose_device,
    governor,
    synchronize,
    to_channels_last,
    try_channels_last,
)
from vega.trainer.engines.torch.parallel import synchronize_batch_norms
from vega.trainer.evaluator import measure_latency, measure_on_device
from vega.trainer.job import Finished, Role
from vega.trainer.measuring import model_size, outline
from vega.trainer.parts import build_loss, build_optimizer
from vega.trainer.plan import TrialPlan
from vega.trainer.supervised import SupervisedTrainer
from vega.trainer.trial_config import TrialConfig


class BuiltTrainer(SupervisedTrainer):
    """Has a model, data, a loss, an optimiser and a schedule, but takes no steps."""

    _averager: parallel.GradientAverager | None = None

    def __init__(
        self, model: Any = None, id: Any = None, hps: Any = None, model_desc: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(model, id, hps, model_desc, **kwargs)
        self._amp = autocast_type(self._settings.use_amp, self.device)
        self._scaler = torch.amp.GradScaler(self.device.type, enabled=self._amp is torch.float16)
        self._channels_last = False

    def _claim_device(self) -> torch.device:
        self.device = choose_device(self._context.setup.general.device_category)
        self._timing_device = self._plan.host.timing_device()  # now, so that a missing GPU costs no training
        return self.device

    def _new_loss(self) -> Any:
        return build_loss(self._plan.loss, self._data.train_labels, self._data.num_classes, self.device)

    def _new_optimizer(self) -> Any:
        return build_optimizer(self._plan.optimizer, self.model)

    def _build_model(self) -> None:
        inputs = split_batch(self._sample)[0]
        if self.model is None and self._plan.network is not None:
            seed_globals(derive_seed(self.seed, "model"))
            self.model = self._described = build_module(
                self._plan.network, self._shape, to_device(inputs, torch.device("cpu"))
            )
        if self.model is None or self.model is self._prepared:
            return
        self._plan.prepare(self.model, self._plan.initial_weights if self.is_chief else None)
        if self._prepared is not None and self.optimizer is not None and not self._optimizes(self.model):
            self.optimizer = self.lr_scheduler = None  # they were made for the model that this one replaces
        self._prepared = guard_narrow_shortcuts(self.model.to(self.device))
        self._channels_last = (
            self._settings.channels_last and not self._sharded and try_channels_last(self.model, inputs)
        )
        if self.world_size > 1:
            self._spread_model()

    @property
    def _sharded(self) -> bool:
        return self._plan.distribution is not None and self._plan.distribution.shards > 1

    def _spread_model(self) -> None:
        parallel.copy_from_rank_zero([*self.model.parameters(), *self.model.buffers()], self._ranks)
        if syncbn := self._settings.syncbn:
            synchronize_batch_norms(self.model, self._ranks)
        if not self._sharded:
            self._averager = parallel.GradientAverager(self.model, self._ranks, lambda: self._step_due, not syncbn)
        elif self.optimizer is not None:
            raise TrialFailed("a mesh replaces the model's parameters, so leave the optimiser for the trainer to build")
        elif self._plan.distribution:
            parallel.shard(self.model, self._plan.distribution.axes, self.device)

    def _begin_epoch(self) -> None:
        if self._averager:
            self._averager.follow(self.model)

    def _merge_ranks(self, metrics: Metrics) -> Metrics:
        if self.world_size > 1:  # batch norm's statistics, so that all ranks score and resume the model that is saved
            parallel.copy_from_rank_zero(list(self.model.buffers()), self._ranks)
        return super()._merge_ranks(metrics)

    def _optimizes(self, model: torch.nn.Module) -> bool:
        own = {id(parameter) for group in self.optimizer.param_groups for parameter in group["params"]}
        return any(id(parameter) in own for parameter in model.parameters())

    def _synchronize(self) -> None:
        synchronize(self.device)

    def _copy_weights(self) -> Any:
        return snapshot_weights(self._weights)

    def _load_weights(self, weights: Any) -> None:
        self._weights.load_state_dict(weights)

    @property
    def _weights(self) -> Any:
        return parallel.WholeModel(self.model) if self._sharded else self.model

    def _stateful(self) -> dict[str, Any]:
        """In the order of loading: replaying the schedule moves the rates, which the optimiser's state then fixes."""
        optimizer = parallel.WholeOptimizer(self.optimizer) if self._sharded else self.optimizer
        parts = {"weight": self._weights, "lr_scheduler": self._schedule, "optimizer": optimizer}
        # The tensors of built-in losses are settings, which a clone must not take from its donor.
        has_state = isinstance(self.loss, torch.nn.Module) and not type(self.loss).__module__.startswith(
            ("torch.", "vega.")
        )
        loss = {"loss": self.loss} if has_state else {}
        return parts | {"scaler": self._scaler} | loss

    def _write_checkpoint(self, path: Path, progress: dict[str, Any]) -> None:
        checkpoint.write(path, self._stateful(), progress, self.is_chief)

    def _read_checkpoint(self, path: Path) -> dict[str, Any]:
        return checkpoint.read(path, self._stateful())


class Trainer(BuiltTrainer):
    """Trains a torch module. Subclasses may override `build`, `_train_epoch` and `_valid_epoch`."""

    @classmethod
    def plan(cls, trial_config: TrialConfig, diagnostics: Diagnostics) -> TrialPlan | None:
        return plan_network_trial(cls, trial_config, diagnostics)

    def make_batch(self, batch: Any) -> Any:
        return to_device(batch, self.device)

    def _set_training(self, training: bool) -> None:
        self.model.train(training)

    def _train_batch(self, raw: Any, index: int, count: int) -> Any:
        if self._context.job.on_the_clock and self.world_size == 1:
            governor(self._context.cache).check()
        return super()._train_batch(raw, index, count)

    def train_step(self, batch: Any) -> dict[str, Any]:
        inputs, target = split_batch(batch)
        share = 1.0
        if mixup := self._settings.mixup:
            share = self._mixup_share()
            inputs = torch.lerp(inputs.roll(1, 0), inputs, share)
        result: dict[str, Any] = {}

        def backward() -> Tensor:
            with self._autocast():
                output = self._forward(inputs)
            loss = self._loss_of(output, target)
            if mixup:
                loss = share * loss + (1 - share) * self._loss_of(output, target.roll(1, 0))
            if distillation := self._plan.distillation:
                with self._autocast(), torch.no_grad():
                    taught = call(self._teacher, self._laid_out(inputs))
                loss = distillation.blend(loss, output, taught)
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

    @cached_property
    def _teacher(self) -> torch.nn.Module:
        distillation = self._plan.distillation
        assert distillation is not None
        key = ("teacher", distillation.teacher)
        teacher = self._context.cache.get(key, lambda: distillation.load_teacher(self._shape).to(self.device))
        if self._channels_last:
            try_channels_last(teacher, split_batch(self._sample)[0])
        return teacher

    def valid_step(self, batch: Any) -> dict[str, Any]:
        with self._autocast():
            return {"valid_batch_output": self._forward(split_batch(batch)[0])}

    def _score_batch(self, raw: Any, index: int, hooks: bool) -> tuple[Any, Any, Any, int] | None:
        if raw is None and self._sharded:  # the others need this rank's shards
            self._forward(split_batch(self._sample)[0])
        return super()._score_batch(raw, index, hooks)

    def _for_metrics(self, value: Any) -> Any:
        return in_full_precision(value) if self._amp else value

    def _scoring_loss(self, output: Any, target: Any) -> Any:
        return self._loss_of(output, target).double()

    def _loss_of(self, output: Any, target: Any) -> Tensor:
        """To be called outside autocast, which refuses some losses on a GPU and would round others."""
        return compute_loss(self.loss, self._for_metrics(output), target)

    def _autocast(self) -> Any:
        return torch.autocast(self.device.type, self._amp, enabled=self._amp is not None)

    def _forward(self, inputs: Any) -> Any:
        return call(self.model, self._laid_out(inputs))

    def _laid_out(self, inputs: Any) -> Any:
        return to_channels_last(inputs) if self._channels_last else inputs

    def _size(self, network: NetworkSpec | None, needed: set[str]) -> tuple[Metrics, dict[str, str]]:
        return model_size(self.model, network, self._shape, self._sample, needed)

    def _latency(self, inputs: Any) -> tuple[float, str]:
        host, device, model = self._plan.host, self._timing_device, self.model
        inputs = to_device(inputs, device)
        if self._sharded and device != self.device:  # shards cannot move, and the time does not depend on the weights
            if self._plan.network is None or model is not self._described:
                raise TrialFailed("a sharded model of your own can only be timed with `latency_device: GPU`")
            model = build_module(self._plan.network, self._shape, inputs)
        moves = model is self.model and device != self.device
        try:
            timed, agree = model.to(device) if moves else model, self._ranks.agree
            return measure_latency(
                timed, self._laid_out(inputs), device, host.latency_threads, agree
            ), host.latency_device
        finally:
            if moves:
                model.to(self.device)

    def _measure_costs(self) -> tuple[Metrics, dict[str, str]]:
        costs, notes = super()._measure_costs()
        if (evaluator := self._plan.device_evaluator) is None:
            return costs, notes
        found: Metrics = {}
        if self.is_chief:
            with self._timing_lock.in_turn("device"), self._ranks.working_alone():
                found = measure_on_device(evaluator, self.model, self._timed_inputs, self._context.cache)
        return costs | self._ranks.agree(found), notes

    def _conclude(self) -> Finished:
        if self._plan.trial_config.role is not Role.SEARCH:
            self._amp = None  # the test split scores the model as it will be used
        finished = super()._conclude()
        if self._plan.trial_config.role.inherits and self.model is not None and not self._sharded:
            finished = replace(finished, notes=finished.notes | self._outline(), clocked=self._item_latency())
        if self.device.type == "cuda":
            self._stopwatch.note_size("device_bytes", torch.cuda.max_memory_reserved(self.device))
        return finished

    def _outline(self) -> dict[str, Any]:
        """A report draws a built-in network from its description."""
        network = self._plan.network if self.model is self._described else None
        return {} if network and is_described(network) else {OUTLINE_KEY: outline(self.model)}

    def _item_latency(self) -> dict[str, Any]:
        """For the report. It is not among the metrics, since those repeat exactly."""
        with (
            suppress(Exception),
            self._timing_lock.alone_if_others_pause(),
        ):  # a user's network may refuse a batch of one
            item = self._laid_out(first_items(split_batch(self._sample)[0], 1))
            return {ITEM_LATENCY_KEY: {self.device.type: measure_latency(self.model, item, self.device, threads=1)}}
        return {}
