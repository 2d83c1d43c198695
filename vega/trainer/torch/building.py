"""Setting a torch trainer up, and saving and restoring it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from vega.datasets.loaders import Loader, make_loader, to_device
from vega.datasets.splits import Split
from vega.errors import TrialFailed
from vega.networks.assembly import build_module
from vega.networks.weights import snapshot_weights
from vega.report.records import Metrics
from vega.seeding import derive_seed, seed_globals
from vega.trainer.loop import TrainerBase
from vega.trainer.torch import checkpoint, dealing, parallel
from vega.trainer.torch.batches import split_batch
from vega.trainer.torch.device import autocast_type, choose_device, synchronize, try_channels_last
from vega.trainer.torch.parts import build_loss, build_optimizer
from vega.trainer.torch.plan import TorchPlan
from vega.trainer.torch.schedule import Schedule
from vega.trainer.torch.workload import shape_of


class BuiltTrainer(TrainerBase):
    """Has a model, data, a loss, an optimiser and a schedule, but takes no steps."""

    _plan: TorchPlan
    _schedule: Schedule
    _averager: parallel.GradientAverager | None = None
    _step_due = True  # false while gradients only accumulate

    def __init__(
        self, model: Any = None, id: Any = None, hps: Any = None, model_desc: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(model, id, hps, model_desc, **kwargs)
        self.device = choose_device(self._context.setup.general.device_category)
        self._stopwatch.switch("data")
        self._data = self._plan.open_data(self._context.cache)
        self._sample = self._loader(self._data.train).sample()
        self._stopwatch.switch("setup")
        self._shape = shape_of(self._data)
        self._amp = autocast_type(self._settings.use_amp, self.device)
        self._scaler = torch.amp.GradScaler(self.device.type, enabled=self._amp is torch.float16)
        self._channels_last = False
        self._prepared: Any = None
        self._described: Any = None
        self._configured_groups: list[dict[str, Any]] = []

    def _loader(self, split: Split, training: bool = False) -> Loader:
        share = (self.rank, self.world_size) if training else (0, 1)
        return make_loader(split, training=training, seed=self.seed, device=self.device, share=share)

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
        self._prepared = self.model.to(self.device)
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
        if not self._sharded:
            self._averager = parallel.GradientAverager(self.model, self._ranks, lambda: self._step_due)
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

    def _build_missing(self) -> None:
        self._build_model()
        plan, data = self._plan, self._data
        if self.train_loader is None:
            self.train_loader = self._loader(data.refit if self._settings.refit else data.train, training=True)
        self.train_loader = dealing.for_training(self.train_loader, self._ranks, self.seed)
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

    def _after_epoch(self, validation: Metrics | None) -> None:
        watched = None
        if self._schedule.watches_metric and validation:
            by_loss = self.lr_scheduler.mode == "min" and "loss" in validation
            watched = validation["loss" if by_loss else next(iter(self._criterion(self.performance or {})))]
        self._schedule.after_epoch(watched)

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
        loss = {"loss": self.loss} if isinstance(self.loss, torch.nn.Module) else {}
        return parts | {"scaler": self._scaler} | loss

    def _write_checkpoint(self, path: Path, progress: dict[str, Any]) -> None:
        checkpoint.write(path, self._stateful(), progress, self.is_chief)

    def _read_checkpoint(self, path: Path) -> dict[str, Any]:
        return checkpoint.read(path, self._stateful())
