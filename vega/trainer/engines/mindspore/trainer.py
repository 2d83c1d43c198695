"""The built-in trainer on MindSpore.

Writing a trained cell in MindSpore's own formats.
"""

import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np
import torch

from vega.config.diagnostics import Diagnostics
from vega.datasets.loaders import Loader
from vega.errors import TrialFailed
from vega.networks.mindspore.builder import build_cell, require_cell
from vega.networks.mindspore.cells import Drop
from vega.networks.mindspore.exchange import CellWeights, to_mindspore, to_torch
from vega.networks.spec import NetworkSpec
from vega.report.records import Metrics
from vega.seeding import derive_seed, seed_globals
from vega.storage.files import copy_file
from vega.trainer import checkpoint
from vega.trainer.batches import compute_loss, split_batch
from vega.trainer.callbacks import REPLACEMENTS
from vega.trainer.engines.mindspore.cells import Backward, Forward, LossScale
from vega.trainer.engines.mindspore.device import cell_latency, cell_size, use_device
from vega.trainer.engines.mindspore.optimizers import FlatOptimizer
from vega.trainer.engines.mindspore.plan import MindSporePlan, plan_mindspore
from vega.trainer.engines.mindspore.settings import ExportFormat
from vega.trainer.engines.mindspore.sink import SunkLoader
from vega.trainer.engines.torch import parallel
from vega.trainer.job import Finished, Role
from vega.trainer.plan import TrialPlan
from vega.trainer.supervised import SupervisedTrainer
from vega.trainer.trial_config import TrialConfig

_ENGINE = "mindspore"


def export(cell: Any, weights: CellWeights, inputs: Any, kind: ExportFormat, target: Path) -> None:
    """`inputs` is a batch. The MindIR graph takes one of any size."""
    # MindSpore refuses a path with a space in it, and writes nothing atomically.
    with tempfile.TemporaryDirectory(prefix="vega-") as scratch:
        path = Path(scratch, f"model.{kind}")
        if kind == "ckpt":
            weights.save_checkpoint(path)
        elif isinstance(inputs, ms.Tensor):
            any_batch = ms.Tensor(shape=[None, *inputs.shape[1:]], dtype=inputs.dtype)
            ms.export(cell.set_train(False), any_batch, file_name=str(path.with_suffix("")), file_format="MINDIR")
        else:
            raise TrialFailed("export to MindIR needs a network whose input is one tensor")
        if not path.is_file():
            raise TrialFailed("the model is too large for one MindIR file; export it as ckpt")
        copy_file(path, target)


class MindSporeTrainer(SupervisedTrainer):
    """Trains a Cell. Callbacks see MindSpore's tensors; metrics get torch's."""

    _plan: MindSporePlan
    _gradient: Any = None  # of the batches since the last step
    _latest_loss: Any = None
    _backward: Any = None
    _translated: Any = None
    _sunk: SunkLoader | None = None

    @classmethod
    def plan(cls, trial_config: TrialConfig, diagnostics: Diagnostics) -> TrialPlan | None:
        return plan_mindspore(trial_config, diagnostics)

    def _claim_device(self) -> torch.device:
        self.device = use_device(self._context.setup.general.device_category)
        self._amp_level = self._plan.amp_level(self.device)
        self._scale = LossScale(self._amp_level != "O0")
        return torch.device("cpu")

    def _build_model(self) -> None:
        if self.model is None and self._plan.network is not None:
            self.model = self._described = self._new_cell(self._plan.network)
        if self.model is None or self.model is self._prepared:
            return
        require_cell(self.model)
        if self._prepared is not None:
            self.optimizer = self.lr_scheduler = None  # they were made for the model that this one replaces
        self._prepared, self._weights = self.model, CellWeights(self.model)
        mirror = self._weights.mirror()
        self._parameter_count = sum(parameter.numel() for parameter in mirror.parameters())
        self._plan.prepare(mirror, self._plan.initial_weights if self.is_chief else None)
        if self.world_size > 1:
            parallel.copy_from_rank_zero(list(mirror.state_dict().values()), self._ranks)
        self._weights.follow(mirror)
        self._drops = [part for _, part in self.model.cells_and_names() if isinstance(part, Drop)]
        for number, drop in enumerate(self._drops):
            drop.reserve(self._data.train.plan.settings.batch_size, f"masks {number}")
        self._network = ms.amp.auto_mixed_precision(self.model, self._amp_level)
        self._forward, self._backward = Forward(self._network), None

    def _new_cell(self, network: NetworkSpec) -> Any:
        ms.set_seed(seed := derive_seed(self.seed, "model"))
        seed_globals(seed)
        return build_cell(network, self._shape, split_batch(self._sample)[0])

    def _new_loss(self) -> Any:
        loss = self._plan.build_cell_loss(self._data)
        if self._plan.has_torchs_loss:
            self._translated, self._original_loss = loss, self._plan.trial_loss(self._data)
        return loss

    def _new_optimizer(self) -> Any:
        trained = [parameter for parameter in self._weights.parameters.values() if parameter.requires_grad]
        return FlatOptimizer(self._plan.optimizer, trained, self._settings.grad_clip)

    def _start_schedule(self) -> None:
        if self.optimizer is not None and not isinstance(self.optimizer, FlatOptimizer):
            raise TrialFailed("on MindSpore the trainer builds the optimiser; change its `param_groups` instead")
        super()._start_schedule()
        self._compile_validation()
        if self._plan.engine.dataset_sink_mode:
            self.train_loader = self._sunk = SunkLoader(
                self.train_loader, self._train_batches, self.epochs, self.device
            )

    def _compile_validation(self) -> None:
        """Now, or a forecast would count it in every epoch."""
        loader, standard = self.valid_loader, not any(map(self.callbacks.replacement, REPLACEMENTS))
        if (
            self._settings.validates
            and isinstance(loader, Loader)
            and self._plan.engine.execute_mode == "graph"
            and standard
        ):
            whole, rest = divmod(loader.items, loader.batch_size)
            for items in filter(None, [loader.batch_size * bool(whole), rest * (whole < self._valid_batches)]):
                self._forward.set_train(False).compile(_variable(to_mindspore(split_batch(loader.sample(items))[0])))

    def train_process(self) -> Any:
        try:
            return super().train_process()
        finally:
            if self._sunk:
                self._sunk.close()

    def _run_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        # Not NumPy's global one, which a loader may reseed from the data pipeline's thread.
        self._generator = np.random.default_rng(derive_seed(self.seed, "noise", epoch, self.rank))
        super()._run_epoch(epoch)

    def _set_training(self, training: bool) -> None:
        self._forward.set_train(training)
        self._reported = -1, time.perf_counter()

    def make_batch(self, batch: Any) -> Any:
        return to_mindspore(batch)

    def _train_batch(self, raw: Any, index: int, count: int) -> Any:
        self._latest_loss = loss = super()._train_batch(raw, index, count)
        if self.is_chief and ((index + 1) % self._plan.engine.train_report_steps == 0 or index + 1 == count):
            value, (earlier, since), now = float(loss), self._reported, time.perf_counter()
            each, self._reported = (now - since) * 1000 / (index - earlier), (index, now)
            print(f"epoch {self._epoch + 1} step {index + 1}/{count}: loss {value:.6g}, {each:.2f} ms a step")
        return loss

    def train_step(self, batch: Any) -> dict[str, Any]:
        inputs, target = split_batch(batch)
        if self._backward is None or self._backward.with_loss.loss is not self.loss:
            self._backward = Backward(self._network, self.loss, self.optimizer.parameters, bool(self._settings.mixup))
            self._backward.set_train(True)
        for drop in self._drops:
            drop.draw(self._generator)
        scale, share = self._scale.value, self._mixup_share(self._generator) if self._settings.mixup else 1.0
        numbers = ms.Tensor(np.array([scale / self._accumulating, share], np.float32))
        loss, output, gradient = self._backward(_variable(inputs), target, numbers)
        self._gradient = gradient if self._gradient is None else self._gradient + gradient
        if self._step_due:
            gradient, self._gradient = self._ranks.total(self._gradient), None
            if self._scale.accepts(gradient):
                self.optimizer.step(gradient, 1 / (scale * self.world_size))
        return {"loss": loss, "train_batch_output": output}

    def valid_step(self, batch: Any) -> dict[str, Any]:
        return {"valid_batch_output": self._forward(_variable(split_batch(batch)[0]))}

    def _for_metrics(self, value: Any) -> Any:
        return to_torch(value)

    def _scoring_loss(self, output: Any, target: Any) -> Any:
        if self.loss is self._translated:  # the outputs come to the host anyway, and this spares a compilation
            return float(compute_loss(self._original_loss, to_torch(output), to_torch(target)))
        return float(self.loss(_variable(output), target))

    def _synchronize(self) -> None:
        if self.device != "CPU":
            ms.runtime.synchronize()
        elif isinstance(self._latest_loss, ms.Tensor):  # the CPU has no such call, though it too runs ahead
            self._latest_loss.asnumpy()

    def _merge_ranks(self, metrics: Metrics) -> Metrics:
        if self.world_size > 1:  # batch norm's statistics, so that all ranks score and resume the model that is saved
            kept = {name: own for name, own in self._weights.parameters.items() if ".running_" in f".{name}"}
            for name, value in self._ranks.agree(to_torch(kept)).items():
                kept[name].set_data(to_mindspore(value))
        return super()._merge_ranks(metrics)

    def _copy_weights(self) -> Any:
        return self._weights.state_dict()

    def _load_weights(self, weights: Any) -> None:
        self._weights.load_state_dict(weights)

    def _stateful(self) -> dict[str, Any]:
        """In the order of loading: replaying the schedule moves the rates, which the optimiser's state then fixes."""
        return {
            "weight": self._weights,
            "lr_scheduler": self._schedule,
            "optimizer": self.optimizer,
            "scaler": self._scale,
        }

    def _write_checkpoint(self, path: Path, progress: dict[str, Any]) -> None:
        checkpoint.write(path, self._stateful(), progress | {"backend": _ENGINE}, self.is_chief)

    def _read_checkpoint(self, path: Path) -> dict[str, Any]:
        return checkpoint.read(path, self._stateful(), _ENGINE)

    def _size(self, network: NetworkSpec | None, needed: set[str]) -> tuple[Metrics, dict[str, str]]:
        return cell_size(self.model, self._parameter_count, network, self._shape, self._sample, needed)

    def _latency(self, inputs: Any) -> tuple[float, str]:
        return cell_latency(self._network, inputs), "CPU" if self.device == "CPU" else "NPU"

    def _conclude(self) -> Finished:
        finished = super()._conclude()
        if self.device != "CPU":
            self._stopwatch.note_size("device_bytes", ms.runtime.max_memory_reserved())
        if self.is_chief and self._plan.engine.formats and self._plan.trial_config.role is not Role.SEARCH:
            cell, weights = self.model, self._weights
            if self._plan.network is not None and cell is self._described:  # without masks and casts
                weights = CellWeights(cell := self._new_cell(self._plan.network))
                weights.load_state_dict(self._copy_weights())
            inputs = to_mindspore(split_batch(self._loader(self._data.test).sample())[0])
            for kind in self._plan.engine.formats:
                export(cell, weights, inputs, kind, Path(self.weights_file).with_suffix(f".{kind}"))
        return finished


def _variable(value: Any) -> Any:
    """Graph mode would compile a list or dict of tensors in as a constant."""
    return ms.mutable(value) if isinstance(value, list | tuple | Mapping) else value
