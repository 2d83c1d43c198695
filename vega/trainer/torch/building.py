"""Setting a torch trainer up, and saving and restoring it."""

from pathlib import Path
from typing import Any

import torch

from vega.datasets.loaders import to_device
from vega.errors import TrialFailed
from vega.networks.assembly import build_module
from vega.networks.narrow_shortcuts import guard_narrow_shortcuts
from vega.networks.weights import snapshot_weights
from vega.report.records import Metrics
from vega.seeding import derive_seed, seed_globals
from vega.trainer.supervised import SupervisedTrainer
from vega.trainer.torch import checkpoint, parallel
from vega.trainer.torch.batches import split_batch
from vega.trainer.torch.device import autocast_type, choose_device, synchronize, try_channels_last
from vega.trainer.torch.parts import build_loss, build_optimizer
from vega.trainer.torch.sync_batch_norm import synchronize_batch_norms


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
