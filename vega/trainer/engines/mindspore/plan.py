"""Checking a trial for MindSpore: all that is checked for torch, and then what this engine cannot honour."""

import inspect
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any

import torch

from vega.config.binding import build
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
from vega.trainer.engines.mindspore.settings import MindSporeSettings
from vega.trainer.engines.torch.trainer import Trainer
from vega.trainer.job import Finished, Job, JobContext
from vega.trainer.latency import LATENCY
from vega.trainer.measuring import SampleBatches
from vega.trainer.network_plan import NetworkPlan
from vega.trainer.parts import BoundComponent, CrossEntropyLabelSmooth, MixAuxiliaryLoss
from vega.trainer.trial_config import TrialConfig

OPTIMIZERS = tuple(getattr(torch.optim, name) for name in "SGD Adam AdamW Adamax RMSprop Adagrad Adadelta".split())  # noqa: SIM905
_TORCHS_LOSSES = "CrossEntropyLoss NLLLoss MSELoss L1Loss SmoothL1Loss HuberLoss BCELoss BCEWithLogitsLoss"
LOSSES = (*(getattr(torch.nn, name) for name in _TORCHS_LOSSES.split()), CrossEntropyLabelSmooth, MixAuxiliaryLoss)
_KEYS = [field.name for field in fields(MindSporeSettings)]


@dataclass(frozen=True, kw_only=True)
class MindSporePlan(NetworkPlan):
    """Its parts are still torch's: the engine translates them. The driver loads MindSpore only for a user's cell."""

    engine: MindSporeSettings

    reads_dict_outputs = False

    @property
    def has_torchs_loss(self) -> bool:
        return _base_loss(self.loss) in LOSSES

    def usable_gpus(self) -> int:
        return 0

    def amp_level(self, device: str) -> str:
        left_to_us = self.settings.use_amp == "auto" and self.engine.amp_level == "O0"
        return "O2" if left_to_us and device == "Ascend" else self.engine.amp_level

    def build_trainer(self, job: Job) -> Any:
        from vega.trainer.engines.mindspore.trainer import MindSporeTrainer

        return MindSporeTrainer()

    def run_once(self, context: JobContext, seed: int, total_epochs: int) -> Finished:
        from vega.trainer.engines.mindspore.device import executing, spare_imports_from_collection, use_device

        use_device(context.setup.general.device_category)
        spare_imports_from_collection()
        with executing(self.engine.execute_mode):
            return super().run_once(context, seed, total_epochs)

    def build_cell_loss(self, data: Data) -> Any:
        from vega.trainer.engines.mindspore.cells import FunctionLoss, translate_loss

        if not inspect.isclass(self.loss.component):
            return FunctionLoss(self.loss.component, self.loss.arguments)
        return translate_loss(super().trial_loss(data))

    def trial_loss(self, data: Data) -> Any:
        if self.has_torchs_loss:
            return super().trial_loss(data)
        from vega.networks.mindspore.exchange import to_mindspore, to_torch

        _on_the_host()
        loss = self.build_cell_loss(data)
        return lambda output, target: to_torch(loss(to_mindspore(output), to_mindspore(target)))

    def trial_module(self, network: NetworkSpec, shape: DataShape, inputs: Any = None) -> torch.nn.Module:
        if is_described(network):
            return super().trial_module(network, shape, inputs)
        from vega.networks.mindspore.builder import build_cell
        from vega.networks.mindspore.exchange import CellWeights

        _on_the_host()
        return CellWeights(build_cell(network, shape, inputs).set_train(False)).mirror()

    def measure_built(self, network: NetworkSpec, probes: SampleBatches, names: set[str], cache: Cache) -> Metrics:
        from vega.networks.mindspore.builder import build_cell
        from vega.networks.mindspore.exchange import call_cell, to_mindspore, to_torch
        from vega.trainer.engines.mindspore.device import cell_latency, cell_size, executing

        general = (scope := running_scope()) and scope.general
        if LATENCY in names and general and general.device_category == "NPU":
            raise InputError(
                "trials measure `latency` on their NPU, which the driver cannot use; "
                "limit it in search_algorithm.constraints instead of the quota"
            )
        _on_the_host()
        shape, batch, inputs = probes.shape, probes.timed, split_batch(probes.timed)[0]
        with executing(self.engine.execute_mode):
            cell = build_cell(network, shape, inputs).set_train(False)
            to_torch(call_cell(cell, to_mindspore(inputs)))
            parameters = sum(int(parameter.size) for parameter in cell.trainable_params())
            found = cell_size(cell, parameters, network, shape, batch, names)[0]
            if LATENCY in names:
                with cache.timing_lock.alone():
                    found[LATENCY] = cell_latency(cell, inputs)
            return found


def _on_the_host() -> None:
    """A device serves one process, which must not be the driver."""
    from vega.trainer.engines.mindspore.device import use_device

    with suppress(RuntimeError):  # the script that called us has chosen
        use_device("CPU")


def plan_mindspore(trial_config: TrialConfig, diagnostics: Diagnostics) -> MindSporePlan | None:
    errors, trainer = diagnostics.error_count, typed(trial_config.section["trainer"])
    with diagnostics.blaming(trainer["backend"]):
        require_mindspore()
    engine = build(MindSporeSettings, Node({k: trainer[k] for k in _KEYS if k in trainer}, trainer.origin), diagnostics)
    plan = plan_network_trial(Trainer, trial_config, diagnostics, engine_keys=_KEYS)
    if plan is None or engine is None:
        return None
    _check_parts(plan, diagnostics)
    _check_settings(plan, engine, trainer, diagnostics)
    if plan.network is not None:
        check_network(plan.network, diagnostics)
    if diagnostics.error_count > errors:
        return None
    return plan.extended(MindSporePlan, engine=engine)


def _check_parts(plan: NetworkPlan, diagnostics: Diagnostics) -> None:
    if plan.optimizer.component not in OPTIMIZERS:
        known = options((known.__name__ for known in OPTIMIZERS), "It has")
        diagnostics.error(plan.optimizer.node["type"], f"is not an optimiser of the MindSpore engine. {known}")
    with diagnostics.blaming(plan.loss.node):
        if inspect.isclass(loss := _base_loss(plan.loss)) and loss not in LOSSES and not extends(loss, "mindspore"):
            known = options((known.__name__ for known in LOSSES), "It has")
            diagnostics.error(plan.loss.node["type"], f"is neither a Cell nor a loss of the MindSpore engine. {known}")


def _base_loss(loss: BoundComponent) -> Any:
    return type(loss.build().base) if loss.component is MixAuxiliaryLoss else loss.component


def _check_settings(plan: NetworkPlan, engine: MindSporeSettings, trainer: Node, diagnostics: Diagnostics) -> None:
    if plan.settings.use_amp not in (False, "auto"):
        given = trainer["use_amp" if "use_amp" in trainer else "amp"]
        diagnostics.error(given, "is torch's mixed precision; on MindSpore write `amp_level: O2`, or `auto` here")
    if trainer["channels_last"].given and plan.settings.channels_last:
        diagnostics.error(trainer["channels_last"], "is torch's memory layout, which the MindSpore engine lacks")
    evaluator = plan.trial_config.section["evaluator"]
    for node in (trainer["distill"], trainer["deterministic"], trainer["tf32"], evaluator["device_evaluator"]):
        if node.plain():
            diagnostics.error(node, "is for the pytorch back end only")
    if plan.host.latency_device == "GPU":
        diagnostics.error(evaluator["host_evaluator"]["latency_device"], "MindSpore has no GPUs to time a network on")
    if plan.settings.syncbn and plan.distribution and plan.distribution.size > 1:
        diagnostics.error(
            trainer["syncbn"], "is for the pytorch back end only; here each rank normalises its own batch"
        )
    if any(callback.needs_torch for callback in plan.callbacks):
        diagnostics.error(
            trainer["backend"], "this step's algorithm or callback is written for torch; set `pytorch` here"
        )
    if engine.formats and not plan.trial_config.role.inherits:
        diagnostics.error(trainer["export"], "only a fully-train or benchmark step exports its models")
    train = plan.data.splits["train"]
    if engine.dataset_sink_mode and not train.settings.drop_last:
        diagnostics.error(train.node["drop_last"], "must be true with dataset_sink_mode, whose batches have one shape")
    if engine.dataset_sink_mode and trainer["augment"].plain():
        diagnostics.error(trainer["augment"], "cannot go with dataset_sink_mode; list the operations in `transforms`")
    if plan.distribution and plan.distribution.engine != "mindspore":
        written = trainer["distributed"]["launcher"]
        reason = f"the launcher '{plan.distribution.launcher}' starts torch's ranks; MindSpore's is 'mindspore'"
        diagnostics.error(written if written.given else trainer["distributed"], reason)
