"""The MindSpore engine, with its data sink and its export formats."""

import copy
import itertools
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np
import torch

from vega.datasets.loader import Loader
from vega.errors import TrialFailed
from vega.networks.mindspore.builder import Drop, build_cell, require_cell
from vega.networks.mindspore.exchange import CellWeights, as_array, to_mindspore, to_torch
from vega.networks.spec import NetworkSpec
from vega.report.records import Metrics
from vega.seeding import derive_seed, seed_globals
from vega.storage.files import copy_file
from vega.trainer.batches import compute_loss, split_batch
from vega.trainer.engine import Engine, TrialData
from vega.trainer.engines.mindspore.cells import Backward, Forward, LossScale, build_cell_loss, is_translated
from vega.trainer.engines.mindspore.device import cell_latency, cell_size, use_device
from vega.trainer.engines.mindspore.optimizers import FlatOptimizer
from vega.trainer.engines.torch.parallel import copy_from_rank_zero
from vega.trainer.job import Finished, JobContext, Role
from vega.trainer.settings import ExportFormat, MindSporeSettings
from vega.trainer.spec import TrainingSpec
from vega.trainer.state import Loaders, Stateful


class MindSporeEngine(Engine):
    """Trains a MindSpore Cell on the CPU or an Ascend device. Callbacks see MindSpore's tensors."""

    backend = "mindspore"
    device: str

    def __init__(self, plan: TrainingSpec, options: MindSporeSettings, data: TrialData, context: JobContext) -> None:
        super().__init__(data, context)
        self._plan, self._options = plan, options
        self._settings, self._ranks = plan.settings, context.ranks
        self.device = use_device(context.setup.general.device_category)
        self._amp_level = options.amp_level
        if plan.settings.use_amp == "auto" and options.amp_level == "O0" and self.device == "Ascend":
            self._amp_level = "O2"
        self._scale = LossScale(self._amp_level != "O0")
        self._prepared: object = None
        self._translated_loss: object = None
        self._latest_loss: object = None
        self._gradient: ms.Tensor | None = None  # summed over the batches since the optimizer's last step
        self._backward: Backward | None = None

    def build_model(self) -> None:
        if self.model is None and self._plan.network is not None:
            self.model = self._new_cell(self._plan.network)
            self.built = self.model, self._plan.network
        if self.model is not None and self.model is not self._prepared:
            self._prepare_model()
        if self.optimizer is not None and not isinstance(self.optimizer, FlatOptimizer):
            raise TrialFailed("on MindSpore the trainer builds the optimizer; change its `param_groups` instead")

    def _new_cell(self, network: NetworkSpec) -> ms.nn.Cell:
        ms.set_seed(seed := derive_seed(self.data.seed, "model"))
        seed_globals(seed)
        return build_cell(network, self.data.shape, self.data.sample_inputs)

    def _prepare_model(self) -> None:
        """Load, freeze and share the weights through a torch module that mirrors them."""
        require_cell(self.model)
        if self._prepared is not None:
            self.optimizer = self.lr_scheduler = None  # they belonged to the replaced model
        self._prepared = self.model
        self._weights = CellWeights(self.model)
        mirror = self._weights.mirror()
        self._parameter_count = sum(parameter.numel() for parameter in mirror.parameters())
        self._plan.prepare(mirror, self._plan.initial_weights if self._ranks.rank == 0 else None, self.data)
        if self._ranks.size > 1:
            copy_from_rank_zero(list(mirror.state_dict().values()), self._ranks)
        self._weights.follow(mirror)
        self._drops = [part for _, part in self.model.cells_and_names() if isinstance(part, Drop)]
        for number, drop in enumerate(self._drops):
            drop.reserve(self.data.splits.train.plan.settings.batch_size, f"masks {number}")
        self._cast_model = ms.amp.auto_mixed_precision(self.model, self._amp_level)
        self._forward = Forward(self._cast_model)
        self._backward = None

    def new_loss(self) -> object:
        loss = build_cell_loss(
            self._plan.loss, self._plan.training_split(self.data.splits), self.data.splits.num_classes
        )
        if is_translated(loss):
            self._translated_loss = loss
            self._torch_loss = self._plan.cpu_loss(self.data.splits)
        return loss

    def new_optimizer(self) -> torch.optim.Optimizer:
        trained = [parameter for parameter in self._weights.parameters.values() if parameter.requires_grad]
        return FlatOptimizer(self._plan.optimizer, trained, self._settings.grad_clip)

    def training(self, loaders: Loaders, epochs: int, takes_the_steps: bool) -> AbstractContextManager[object]:
        compiles = self._settings.validates and self._options.execute_mode == "graph" and takes_the_steps
        if compiles and isinstance(loaders.valid, Loader):
            self._compile_validation(loaders.valid, loaders.batches("valid"))
        if not self._options.dataset_sink_mode:
            return nullcontext()
        loaders.train = _SinkLoader(loaders.train, loaders.batches("train"), epochs, self.device)
        return closing(loaders.train)

    def _compile_validation(self, loader: Loader, batches: int) -> None:
        """Compile for each size of batch beforehand, or a forecast would count that time in every epoch."""
        whole, rest = divmod(loader.items, loader.batch_size)
        sizes = [loader.batch_size] if whole else []
        if rest and whole < batches:
            sizes.append(rest)
        for size in sizes:
            self._forward.set_train(False).compile(_variable(to_mindspore(split_batch(loader.sample(size))[0])))

    def begin_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        # Not NumPy's global generator, which a loader may reseed from the data pipeline's thread.
        self._generator = np.random.default_rng(derive_seed(self.data.seed, "noise", epoch, self._ranks.rank))

    def set_training(self, training: bool) -> None:
        self._forward.set_train(training)
        self._last_logged = -1, time.perf_counter()

    def make_batch(self, batch: object) -> object:
        return to_mindspore(batch)

    def train_step(self, batch: object) -> dict[str, Any]:
        inputs, target = split_batch(batch)
        alpha, scale = self._settings.mixup_alpha, self._scale.value
        if self._backward is None or self._backward.with_loss.loss is not self.loss:
            self._backward = Backward(self._cast_model, self.loss, self.optimizer.parameters, mixes=bool(alpha))
            self._backward.set_train(True)
        for drop in self._drops:
            drop.draw(self._generator)
        share = self._generator.beta(alpha, alpha) if alpha else 1.0
        numbers = ms.Tensor(np.array([scale / self.accumulating, share], np.float32))
        loss, output, gradient = self._backward(_variable(inputs), target, numbers)
        self._gradient = gradient if self._gradient is None else self._gradient + gradient
        if self.step_due:
            gradient = self._ranks.total(self._gradient)
            self._gradient = None
            if self._scale.accepts(gradient):
                self.optimizer.step(gradient, 1 / (scale * self._ranks.size))
        return {"loss": loss, "train_batch_output": output}

    def after_batch(self, index: int, count: int, loss: Any) -> None:
        self._latest_loss = loss
        if self._ranks.rank == 0 and ((index + 1) % self._options.train_report_steps == 0 or index + 1 == count):
            value = float(loss)  # first, since it waits for the device
            earlier, since = self._last_logged
            self._last_logged = index, time.perf_counter()
            each = (self._last_logged[1] - since) * 1000 / (index - earlier)
            print(f"epoch {self._epoch + 1} step {index + 1}/{count}: loss {value:.6g}, {each:.2f} ms a step")

    def share_buffers(self) -> None:
        running = {name: own for name, own in self._weights.parameters.items() if ".running_" in f".{name}"}
        for name, value in self._ranks.agree(to_torch(running)).items():
            running[name].set_data(to_mindspore(value))

    def valid_step(self, batch: object) -> dict[str, Any]:
        return {"valid_batch_output": self._forward(_variable(split_batch(batch)[0]))}

    def valid_loss(self, output: object, target: object) -> float:
        if self.loss is self._translated_loss:  # the outputs come to the host anyway, and this spares a compilation
            return float(compute_loss(self._torch_loss, to_torch(output), to_torch(target)))
        return float(self.loss(_variable(output), target))

    def to_torch(self, value: object) -> object:
        return to_torch(value)

    @property
    def weights(self) -> Stateful:
        return self._weights

    def optimizer_state(self) -> dict[str, Stateful]:
        return {"optimizer": self.optimizer, "scaler": self._scale}

    def synchronize(self) -> None:
        if self.device != "CPU":
            ms.runtime.synchronize()
        elif isinstance(self._latest_loss, ms.Tensor):  # the CPU is asynchronous too, but has no such call
            self._latest_loss.asnumpy()

    def size(self, needed: set[str]) -> tuple[Metrics, dict[str, str]]:
        return cell_size(self.model, self._parameter_count, self.network, self.data.shape, self.data.sample, needed)

    def latency(self, inputs: object) -> tuple[float, str]:
        return cell_latency(self._cast_model, inputs), "CPU" if self.device == "CPU" else "NPU"

    def finish(self, result: Finished, weights_file: Path) -> Finished:
        if self.device != "CPU":
            self.context.stopwatch.note_size("device_bytes", ms.runtime.max_memory_reserved())
        if self._ranks.rank == 0 and self._options.formats and self._plan.trial_config.role is not Role.SEARCH:
            cell, weights = self.model, self._weights
            if self.network is not None:  # built again, without dropout's masks and mixed precision's casts
                cell = self._new_cell(self.network)
                weights = CellWeights(cell)
                weights.load_state_dict(self._weights.state_dict())
            splits = self.data.splits
            held_out = splits.test if splits.has_test else splits.val
            inputs = to_mindspore(split_batch(self.data.loader(held_out).sample())[0])
            for kind in self._options.formats:
                _export(cell, weights, inputs, kind, weights_file.with_suffix(f".{kind}"))
        return result


def _variable(value: object) -> object:
    """Mark a list or dict of tensors as an input, which graph mode would otherwise compile in as a constant."""
    return ms.mutable(value) if isinstance(value, list | tuple | Mapping) else value


def _export(cell: ms.nn.Cell, weights: CellWeights, inputs: object, kind: ExportFormat, target: Path) -> None:
    """Write a cell in one of MindSpore's formats. The MindIR graph takes batches like `inputs`, of any size."""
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


class _SinkLoader:
    """Feeds batches through MindSpore's data pipeline, which runs ahead of the training (`dataset_sink_mode`).

    On Ascend the pipeline ends in a queue on the device. The CPU has none, so there it ends on the host.
    """

    def __init__(self, loader: object, batches: int, epochs: int, device: str) -> None:
        if not (isinstance(loader, Loader) and isinstance(sample := loader.sample(), list | tuple)):
            raise TrialFailed("dataset_sink_mode needs the trainer's own loader, and items that are tuples of tensors")
        self._loader, self._batches, self._epochs, self._device = loader, batches, epochs, device
        self._columns = [f"column{number}" for number in range(len(sample))]
        self._fetch: Callable[[], Iterable[object]] | None = None
        self._dataset: Any = None
        self._first = 0
        self.batch_size = loader.batch_size

    def set_epoch(self, epoch: int) -> None:
        self._first = epoch  # this matters only until the pipeline has started

    def __len__(self) -> int:
        return self._batches

    def __iter__(self) -> Iterator[object]:
        self._fetch = self._fetch or self._start()
        return (tuple(self._fetch()) for _ in range(self._batches))

    def _start(self) -> Callable[[], Iterable[object]]:
        source = _Epochs(self._loader, range(self._first, self._epochs), self._batches)
        self._dataset = ms.dataset.GeneratorDataset(source, self._columns, shuffle=False, python_multiprocessing=False)
        if self._device == "CPU":
            self._iterator = self._dataset.create_tuple_iterator(num_epochs=1)
            return lambda: next(self._iterator)
        fetch: Callable[[], Iterable[object]] = ms.data_sink(_as_they_are, self._dataset)
        return fetch

    def close(self) -> None:
        if transfer := getattr(self._dataset, "__transfer_dataset__", None):
            transfer.stop_send()
            transfer.release()
        elif self._dataset is not None:
            self._iterator.stop()


class _Epochs:
    """The batches of several epochs in a row. MindSpore starts it more than once, to learn their shapes."""

    def __init__(self, loader: Loader, epochs: range, batches: int) -> None:
        self._loader, self._epochs, self._batches = loader, epochs, batches

    def __len__(self) -> int:
        return len(self._epochs) * self._batches

    def __iter__(self) -> Iterator[tuple[object, ...]]:
        loader = copy.copy(self._loader)
        for epoch in self._epochs:
            loader.set_epoch(epoch)
            for batch in itertools.islice(loader, self._batches):
                yield tuple(map(as_array, batch))

    def __deepcopy__(self, memo: object) -> "_Epochs":
        return self  # or the data would be copied


def _as_they_are(*columns: object) -> object:
    return columns
