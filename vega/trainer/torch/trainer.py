"""The built-in trainer."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from vega.config.findings import Findings
from vega.datasets.loaders import to_device
from vega.errors import TrialFailed
from vega.networks.assembly import build_module, call
from vega.networks.blueprint import Blueprint, is_described
from vega.report.records import ITEM_LATENCY_KEY, OUTLINE_KEY, Metrics
from vega.trainer.job import Finished, Role
from vega.trainer.plan import TrialPlan
from vega.trainer.recipe import Recipe
from vega.trainer.torch.batches import compute_loss, first_items, in_full_precision, split_batch
from vega.trainer.torch.building import BuiltTrainer
from vega.trainer.torch.checking import plan_torch
from vega.trainer.torch.device import to_channels_last, try_channels_last
from vega.trainer.torch.evaluator import measure_latency, measure_on_device
from vega.trainer.torch.statistics import model_size, outline
from vega.trainer.torch.threads import governor


class Trainer(BuiltTrainer):
    """Trains a torch module. Subclasses may override `build`, `_train_epoch` and `_valid_epoch`."""

    @classmethod
    def plan(cls, recipe: Recipe, findings: Findings) -> TrialPlan | None:
        return plan_torch(cls, recipe, findings)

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
        if (key := f"teacher {distillation.teacher}") not in self._context.cache:
            self._context.cache[key] = distillation.load_teacher(self._shape).to(self.device)
        teacher: torch.nn.Module = self._context.cache[key]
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

    def _size(self, network: Blueprint | None, needed: set[str]) -> tuple[Metrics, dict[str, str]]:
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
            with self._quiet.in_turn("device"), self._ranks.working_alone():
                found = measure_on_device(evaluator, self.model, self._timed_inputs, self._context.cache)
        return costs | self._ranks.agree(found), notes

    def _conclude(self) -> Finished:
        if self._plan.recipe.role is not Role.SEARCH:
            self._amp = None  # the test split scores the model as it will be used
        finished = super()._conclude()
        if self._plan.recipe.role.inherits and self.model is not None and not self._sharded:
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
        with suppress(Exception), self._quiet.alone_if_others_pause():  # a user's network may refuse a batch of one
            item = self._laid_out(first_items(split_batch(self._sample)[0], 1))
            return {ITEM_LATENCY_KEY: {self.device.type: measure_latency(self.model, item, self.device, threads=1)}}
        return {}
