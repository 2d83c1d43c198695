"""The plan of a trial that runs on the torch engine."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

from vega.config.diagnostics import Diagnostics
from vega.config.node import Node
from vega.datasets.tensors import to_device
from vega.networks.assembly import call, evaluating
from vega.networks.layers import DataShape
from vega.networks.mindspore.limits import users_cells
from vega.networks.spec import NetworkSpec
from vega.report.records import Metrics
from vega.trainer.batches import first_items, split_batch
from vega.trainer.cache import Cache
from vega.trainer.distribution import Distribution
from vega.trainer.engine import LOOP_KEYS, Engine, EngineKeys, TrialData
from vega.trainer.engines.torch import device as devices
from vega.trainer.engines.torch.device import to_channels_last, try_channels_last
from vega.trainer.engines.torch.engine import TorchEngine
from vega.trainer.evaluator import measure_latency, measure_on_device, model_size
from vega.trainer.job import JobContext
from vega.trainer.latency import DEVICE_LATENCY, LATENCY
from vega.trainer.network_plan import NetworkPlan

_KEYS = EngineKeys(
    honored=f"""{LOOP_KEYS}
        optimizer loss grad_clip grad_accumulation mixup distill distributed mesh syncbn use_amp compile
        progressive_resizing cache_features channels_last deterministic cudnn_benchmark cuda_graphs tf32
        load_weights_file model_statistics calc_latency
        device_evaluator average_weights calibrate layer_lr_ratio relative_lr lr_factor decay_weights_only
        keep_norm_statistics host_evaluator.evaluate_latency host_evaluator.latency_batch_size
        host_evaluator.latency_threads host_evaluator.latency_device""".split(),
    refusal="is for the mindspore back end only",
    harmless=("execute_mode", "dataset_sink_mode"),
)


@dataclass(frozen=True, kw_only=True)
class TorchPlan(NetworkPlan):
    """A checked trial that the torch engine is to run."""

    keys = _KEYS

    @staticmethod
    def check_network_and_launcher(
        network: NetworkSpec | None, distribution: Distribution | None, trainer: Node, diagnostics: Diagnostics
    ) -> None:
        for cell in users_cells(network) if network else ():
            diagnostics.error(cell.node["type"], "is a MindSpore Cell, which needs `backend: mindspore`")
        if distribution and distribution.engine != "torch":
            reason = f"the launcher '{distribution.launcher}' needs `backend: mindspore`"
            diagnostics.error(trainer["distributed"], reason)

    def usable_gpus(self) -> int:
        return torch.cuda.device_count() if torch.cuda.is_available() else 0

    def running(self, context: JobContext) -> AbstractContextManager[object]:
        return devices.gpu_arithmetic(self.settings)

    def loader_device(self, context: JobContext) -> torch.device:
        return devices.choose_device(context.setup.general.device_category)

    def new_engine(self, data: TrialData, context: JobContext) -> Engine:
        return TorchEngine(self, data, context)

    def measure_built(
        self, network: NetworkSpec, shape: DataShape, batch: object, names: set[str], cache: Cache
    ) -> Metrics:
        if not names & {LATENCY, DEVICE_LATENCY}:
            batch = first_items(batch, 2)
        inputs = split_batch(batch)[0]
        with evaluating(model := self.cpu_module(network, shape, inputs)):
            call(model, inputs)
        found = model_size(model, network, shape, batch, names)[0]
        if DEVICE_LATENCY in names and self.device_evaluator:
            with cache.timing_lock.in_turn("device"):
                found |= measure_on_device(self.device_evaluator, model, inputs, cache)
        if LATENCY in names:
            device = self.host.timing_device()
            model, inputs = model.to(device), to_device(inputs, device)
            if self.settings.channels_last and try_channels_last(model, inputs):
                inputs = to_channels_last(inputs)
            with cache.timing_lock.alone():
                found[LATENCY] = measure_latency(model, inputs, device, self.host.latency_threads)
        return found
