"""Putting a trainer's parts together. Loaders and schedules are torch's, whichever engine they feed."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import torch

from vega.datasets.loaders import Loader, make_loader
from vega.datasets.splits import Split
from vega.errors import TrialFailed
from vega.report.records import Metrics
from vega.trainer import sharding
from vega.trainer.dry_run import shape_of
from vega.trainer.loop import TrainerBase
from vega.trainer.network_plan import NetworkPlan
from vega.trainer.schedule import Schedule


class AssembledTrainer(TrainerBase):
    """Has data and a schedule, and asks its engine for a model, a loss and an optimiser."""

    _plan: NetworkPlan
    _schedule: Schedule

    def __init__(
        self, model: Any = None, id: Any = None, hps: Any = None, model_desc: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(model, id, hps, model_desc, **kwargs)
        self._loading_to = self._claim_device()
        self._stopwatch.switch("data")
        self._data = self._plan.open_data(self._context.cache)
        self._sample = self._loader(self._data.train).sample()
        self._stopwatch.switch("setup")
        self._shape = shape_of(self._data)
        self._prepared: Any = None
        self._described: Any = None
        self._configured_groups: list[dict[str, Any]] = []

    def _loader(self, split: Split, training: bool = False) -> Loader:
        share = (self.rank, self.world_size) if training else (0, 1)
        return make_loader(split, training=training, seed=self.seed, device=self._loading_to, share=share)

    def _build_missing(self) -> None:
        self._build_model()
        plan, data = self._plan, self._data
        if self.train_loader is None:
            self.train_loader = self._loader(data.refit if self._settings.refit else data.train, training=True)
        self.train_loader = sharding.for_training(self.train_loader, self._ranks, self.seed)
        if self.valid_loader is None and not self._settings.refit:
            self.valid_loader = self._loader(data.val)
        if self.loss is None:
            self.loss = self._new_loss()
        if self.optimizer is None and plan.trains and self.model is not None:
            self.optimizer = self._new_optimizer()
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

    def _after_epoch(self, validation: Metrics | None) -> None:
        watched = None
        if self._schedule.watches_metric and validation:
            key, way = next(iter(self._criterion(self.performance or {}).items()))
            if self.lr_scheduler.mode == "min" and "loss" in validation:
                key, way = "loss", "min"
            watched = _turned(validation[key]) if way != self.lr_scheduler.mode else validation[key]
        self._schedule.after_epoch(watched)

    @abstractmethod
    def _claim_device(self) -> torch.device:
        """Set `device`, and return where the loaders are to put their batches."""

    @abstractmethod
    def _new_loss(self) -> Any: ...

    @abstractmethod
    def _new_optimizer(self) -> Any:
        """Return one with `param_groups`, which the schedule steers."""


def _turned(value: float) -> float:
    """Reverse the order and stay positive, since a plateau's threshold is relative."""
    return 1 / (1 + value) if value >= 0 else 1 - value
