"""Checking a trial for the MindSpore engine, and trying it before it runs.

The plan's parts are torch's, which the engine translates. So the driver loads MindSpore only for a user's own Cell.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

import torch

from vega.config.binding import build, signature_of
from vega.config.diagnostics import Diagnostics, options
from vega.config.node import Node, typed
from vega.datasets.splits import Data
from vega.errors import InputError
from vega.networks.layers import DataShape
from vega.networks.mindspore.limits import check_network, extends, require_mindspore
from vega.networks.spec import NetworkSpec, is_described
from vega.registry.scope import running_scope
from vega.report.records import Metrics
from vega.trainer.batches import split_batch
from vega.trainer.cache import Cache
from vega.trainer.checking import plan_network_trial
from vega.trainer.distribution import Distribution
from vega.trainer.engine import LOOP_KEYS, Engine, EngineKeys, TrialData
from vega.trainer.engines.torch.trainer import Trainer
from vega.trainer.job import JobContext
from vega.trainer.latency import LATENCY
from vega.trainer.network_plan import NetworkPlan
from vega.trainer.parameter_groups import GROUPING_KEYS
from vega.trainer.parts import BoundComponent, CrossEntropyLabelSmooth, MixAuxiliaryLoss
from vega.trainer.settings import MindSporeSettings
from vega.trainer.trial_config import TrialConfig

OPTIMIZERS = tuple(getattr(torch.optim, name) for name in "SGD Adam AdamW Adamax RMSprop Adagrad Adadelta".split())  # noqa: SIM905
_TORCH_LOSSES = "CrossEntropyLoss NLLLoss MSELoss L1Loss SmoothL1Loss HuberLoss BCELoss BCEWithLogitsLoss"
LOSSES = (*(getattr(torch.nn, name) for name in _TORCH_LOSSES.split()), CrossEntropyLabelSmooth, MixAuxiliaryLoss)
_TORCH_ONLY = "is for the pytorch back end only"
_KEYS = EngineKeys(
    # `_check_values` narrows some of these. The keys for CUDA and `latency_threads` have nothing to act on here.
    honored=f"""{LOOP_KEYS}
        optimizer loss grad_clip grad_accumulation mixup distributed mesh syncbn use_amp cudnn_benchmark cuda_graphs
        load_weights_file model_statistics calc_latency execute_mode amp_level dataset_sink_mode export
        train_report_steps host_evaluator.evaluate_latency host_evaluator.latency_batch_size
        host_evaluator.latency_threads host_evaluator.latency_device""".split(),
    refusal=_TORCH_ONLY,
    lacking={
        **dict.fromkeys(("distill", "deterministic", "tf32", "device_evaluator"), _TORCH_ONLY),
        **dict.fromkeys(("average_weights", "calibrate", *GROUPING_KEYS), _TORCH_ONLY),
        "channels_last": "is torch's memory layout, which the MindSpore engine lacks",
    },
)


@dataclass(frozen=True, kw_only=True)
class MindSporePlan(NetworkPlan):
    """A checked trial that the MindSpore engine is to run."""

    options: MindSporeSettings = field(default_factory=MindSporeSettings)

    keys = _KEYS
    reads_dict_outputs = False

    @staticmethod
    def check_network_and_launcher(
        network: NetworkSpec | None, distribution: Distribution | None, trainer: Node, diagnostics: Diagnostics
    ) -> None:
        if network is not None:
            check_network(network, diagnostics)
        if distribution and distribution.engine != "mindspore":
            written = trainer["distributed"]["launcher"]
            reason = f"the launcher '{distribution.launcher}' starts torch's ranks; MindSpore's is 'mindspore'"
            diagnostics.error(written if written.given else trainer["distributed"], reason)

    def usable_gpus(self) -> int:
        return 0

    @contextmanager
    def running(self, context: JobContext) -> Iterator[None]:
        from vega.trainer.engines.mindspore.device import executing, spare_imports_from_collection, use_device

        use_device(context.setup.general.device_category)
        spare_imports_from_collection()
        with executing(self.options.execute_mode):
            yield

    def new_engine(self, data: TrialData, context: JobContext) -> Engine:
        from vega.trainer.engines.mindspore.engine import MindSporeEngine

        return MindSporeEngine(self, self.options, data, context)

    def cpu_loss(self, data: Data) -> object:
        if _base_loss(self.loss) in LOSSES:
            return super().cpu_loss(data)
        from vega.networks.mindspore.exchange import to_mindspore, to_torch
        from vega.trainer.engines.mindspore.cells import build_cell_loss

        _on_the_host()
        loss = build_cell_loss(self.loss, self.training_split(data), data.num_classes)
        return lambda output, target: to_torch(loss(to_mindspore(output), to_mindspore(target)))

    def cpu_module(self, network: NetworkSpec, shape: DataShape, inputs: object = None) -> torch.nn.Module:
        if is_described(network):
            return super().cpu_module(network, shape, inputs)
        from vega.networks.mindspore.builder import build_cell
        from vega.networks.mindspore.exchange import CellWeights

        _on_the_host()
        return CellWeights(build_cell(network, shape, inputs).set_train(False)).mirror()

    def measure_built(
        self, network: NetworkSpec, shape: DataShape, batch: object, names: set[str], cache: Cache
    ) -> Metrics:
        from vega.networks.mindspore.builder import build_cell
        from vega.networks.mindspore.exchange import call_cell, to_mindspore, to_torch
        from vega.trainer.engines.mindspore.device import cell_latency, cell_size, executing

        scope = running_scope()
        if LATENCY in names and scope and scope.general and scope.general.device_category == "NPU":
            raise InputError(
                "trials measure `latency` on their NPU, which the driver cannot use; "
                "limit it in search_algorithm.constraints instead of the quota"
            )
        _on_the_host()
        inputs = split_batch(batch)[0]
        with executing(self.options.execute_mode):
            cell = build_cell(network, shape, inputs).set_train(False)
            to_torch(call_cell(cell, to_mindspore(inputs)))
            parameters = sum(int(parameter.size) for parameter in cell.trainable_params())
            found = cell_size(cell, parameters, network, shape, batch, names)[0]
            if LATENCY in names:
                with cache.timing_lock.alone():
                    found[LATENCY] = cell_latency(cell, inputs)
            return found


def _on_the_host() -> None:
    """Keep the driver's MindSpore on the CPU, since an Ascend device serves only one process."""
    from vega.trainer.engines.mindspore.device import use_device

    with suppress(RuntimeError):  # the script that called us has chosen a device already
        use_device("CPU")


def plan_mindspore(trial_config: TrialConfig, diagnostics: Diagnostics) -> MindSporePlan | None:
    """Return the plan of a trial on MindSpore, or None after reporting every mistake."""
    errors, trainer = diagnostics.error_count, typed(trial_config.section["trainer"])
    with diagnostics.blaming(trainer["backend"]):
        require_mindspore()
    own = {key: trainer[key] for key in signature_of(MindSporeSettings).options if key in trainer}
    settings = build(MindSporeSettings, Node(own, trainer.origin), diagnostics)
    plan = plan_network_trial(MindSporePlan, Trainer, trial_config, diagnostics)
    if plan is None or settings is None:
        return None
    plan = replace(plan, options=settings)
    _check_parts(plan, diagnostics)
    _check_values(plan, trainer, diagnostics)
    return plan if diagnostics.error_count == errors else None


def _check_parts(plan: NetworkPlan, diagnostics: Diagnostics) -> None:
    if plan.optimizer.component not in OPTIMIZERS:
        known = options((known.__name__ for known in OPTIMIZERS), "It has")
        diagnostics.error(plan.optimizer.node["type"], f"is not an optimizer of the MindSpore engine. {known}")
    with diagnostics.blaming(plan.loss.node):
        if inspect.isclass(loss := _base_loss(plan.loss)) and loss not in LOSSES and not extends(loss, "mindspore"):
            known = options((known.__name__ for known in LOSSES), "It has")
            diagnostics.error(plan.loss.node["type"], f"is neither a Cell nor a loss of the MindSpore engine. {known}")


def _base_loss(loss: BoundComponent) -> object:
    return type(loss.build().base) if loss.component is MixAuxiliaryLoss else loss.component


def _check_values(plan: MindSporePlan, trainer: Node, diagnostics: Diagnostics) -> None:
    """Report values and combinations of honored keys that this engine cannot run."""
    if plan.settings.use_amp not in (False, "auto"):
        given = trainer["use_amp" if "use_amp" in trainer else "amp"]
        diagnostics.error(given, "is torch's mixed precision; on MindSpore write `amp_level: O2`, or `auto` here")
    if plan.host.latency_device == "GPU":
        given = plan.trial_config.section["evaluator"]["host_evaluator"]["latency_device"]
        diagnostics.error(given, "MindSpore has no GPUs to time a network on")
    if plan.settings.syncbn and plan.distribution and plan.distribution.size > 1:
        diagnostics.error(trainer["syncbn"], f"{_TORCH_ONLY}; here each rank normalizes its own batch")
    if any(callback.needs_torch for callback in plan.callbacks):
        reason = "this step's algorithm or callback is written for torch; set `pytorch` here"
        diagnostics.error(trainer["backend"], reason)
    if plan.options.formats and not plan.trial_config.role.inherits:
        diagnostics.error(trainer["export"], "only a fully-train or benchmark step exports its models")
    train = plan.data.splits["train"]
    if plan.options.dataset_sink_mode and not train.settings.drop_last:
        diagnostics.error(train.node["drop_last"], "must be true with dataset_sink_mode, whose batches have one shape")
    if plan.options.dataset_sink_mode and trainer["augment"].plain():
        diagnostics.error(trainer["augment"], "cannot go with dataset_sink_mode; list the operations in `transforms`")
