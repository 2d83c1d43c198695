"""The validated settings of a trial that trains a network, and the methods that each engine's plan must define."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
from torch import nn

from vega.config.diagnostics import Diagnostics, blame
from vega.config.node import Node
from vega.datasets.loader import Loader
from vega.datasets.plan import DataPlan
from vega.datasets.pretrained import ExpectedImages, with_expected_images
from vega.datasets.splits import Data, SourceCache, Split
from vega.errors import InputError
from vega.networks.assembly import build_module
from vega.networks.families.backbone import Backbone
from vega.networks.families.encoder_decoder import EncoderDecoder
from vega.networks.hub import expected_images, find_weights
from vega.networks.inheritance import adapt_norms
from vega.networks.layers import DataShape, Family
from vega.networks.measure import PRECISION_METRICS
from vega.networks.public_weights import (
    INHERITANCE_IMAGES,
    INHERITANCE_PIXELS,
    load_encoder,
    load_public,
    origin_of,
    source_of,
)
from vega.networks.published import IMAGENET_MEAN, IMAGENET_SIDE, IMAGENET_STD
from vega.networks.spec import BuiltIn, NetworkSpec, is_described, is_quantized
from vega.networks.weights import freeze, load_weights
from vega.registry import ClassFactory, ClassType
from vega.report.ranking import DeclaredDirections
from vega.report.records import Metrics
from vega.trainer.cache import Cache
from vega.trainer.callbacks import Callback
from vega.trainer.class_balance import labels_of
from vega.trainer.distillation import Distillation
from vega.trainer.distribution import Distribution
from vega.trainer.engine import Engine, EngineKeys, TrialData
from vega.trainer.evaluator import FILE_METRICS, SIZE_METRICS, HostEvaluator
from vega.trainer.job import JobContext, Role, StepSetup
from vega.trainer.latency import DEVICE_LATENCY, LATENCY
from vega.trainer.metrics import MetricSet
from vega.trainer.parts import BoundComponent, build_loss
from vega.trainer.schedule import SchedulePlan
from vega.trainer.settings import ModelSettings, TrainerSettings
from vega.trainer.state import LoopPlan
from vega.trainer.trial_config import TrialConfig
from vega.users_code import is_built_in

Extension = TypeVar("Extension", bound="TrainingSpec")


@dataclass(frozen=True, kw_only=True)
class TrainingSpec(LoopPlan):
    """What to train, on which data, and how. Dry runs, learners and engines read it; `NetworkPlan` runs it."""

    trial_config: TrialConfig
    trainer: BoundComponent
    settings: TrainerSettings
    model: ModelSettings
    data: DataPlan
    network: NetworkSpec | None  # None if it is not known yet, or a user's trainer brings its own
    optimizer: BoundComponent
    schedule: SchedulePlan
    loss: BoundComponent
    metric_parts: tuple[BoundComponent, ...]
    callbacks: tuple[type[Callback], ...]
    evaluator: HostEvaluator | None
    evaluator_metrics: tuple[BoundComponent, ...]
    device_evaluator: BoundComponent | None
    distillation: Distillation | None
    distribution: Distribution | None
    fold: int = 0
    lineage: Mapping[str, Any] = field(default_factory=dict)  # of the weights that it starts from

    needs_weights = True

    @property
    def runs_users_code(self) -> bool:  # type: ignore[override]
        """Whether the trainer, a callback, a metric or the device evaluator is a plug-in."""
        parts = filter(None, [self.trainer, *self.metric_parts, *self.evaluator_metrics, self.device_evaluator])
        return not all(map(is_built_in, [*self.callbacks, *(part.component for part in parts)]))

    @property
    def can_be_shortened(self) -> bool:  # type: ignore[override]
        """Whether the loops over epochs and batches are the built-in ones, which a budget can end early."""
        loops = (getattr(self.trainer.component, name) for name in ("train_process", "_train_epoch", "_valid_epoch"))
        return all(map(is_built_in, loops))

    @property
    def host(self) -> HostEvaluator:
        """The settings for timing the network on this host, also where the step has no evaluator."""
        return self.evaluator or HostEvaluator()

    @property
    def trains(self) -> bool:  # type: ignore[override]
        """Whether the trial trains its model, and does not only score it."""
        return self.settings.with_train and self.trial_config.role is not Role.EVALUATE

    @property
    def is_sharded(self) -> bool:
        """Whether each rank holds only a part of the model's parameters."""
        return self.distribution is not None and self.distribution.shards > 1

    @property
    def folds(self) -> int:
        """How many trainings the trial's cross-validation takes, or 1 without any."""
        return self.data.splits["train"].settings.folds if self.trains else 1

    @property
    def backbone(self) -> Backbone | None:
        """The settings of the public network, or the part of one, that the network is or has as its encoder."""
        family = self._family.backbone if isinstance(self._family, EncoderDecoder) else self._family
        return family if isinstance(family, Backbone) else None

    @property
    def _family(self) -> Family | None:
        return self.network.family if isinstance(self.network, BuiltIn) else None

    @property
    def pretrained_source(self) -> str | None:
        """The path or the name on the hub that `model.pretrained` stands for, if the network is known well enough."""
        if self.model.pretrained is not True:
            return self.model.pretrained or None
        if self.backbone is None and self.network is not None:
            raise InputError("`true` suits a Backbone, Segmenter or Detector; for others, name a file or a hub's model")
        return source_of(self.backbone.published) if self.backbone else None

    @property
    def origin(self) -> dict[str, str] | None:
        """The credit and the license of the public weights that the trial starts from, if it does."""
        starts_from_them = self.model.pretrained is True and self.settings.load_weights_file
        return origin_of(self.backbone.published) if starts_from_them and self.backbone else None

    @property
    def initial_weights(self) -> Path | None:
        """The file of weights to start from. Asking for it may download pretrained ones."""
        if not self.settings.load_weights_file:
            return None
        if self.trial_config.candidate.weights:
            return self.trial_config.candidate.weights
        with blame(self.trial_config.section["model"]["pretrained"]):
            if source := self.pretrained_source:
                return find_weights(source)
        return Path(self.model.pretrained_model_file) if self.model.pretrained_model_file else None

    def prepare(self, module: nn.Module, weights: Path | None, data: TrialData | None = None) -> None:
        """Load the weights to start from into a module, and freeze the layers that are not to train."""
        model, head = self.model, self.model.head_prefixes
        if weights and model.pretrained and self.trial_config.candidate.weights:
            load_weights(module, weights)  # an earlier step has trained the new head already
        elif weights and model.pretrained and self.backbone and data:
            pixels = math.prod((data.shape.input_shape or ())[1:])
            is_dense = isinstance(self._family, EncoderDecoder)  # and then a few large images have pixels enough
            images = data.some_inputs(max(4, INHERITANCE_PIXELS // pixels) if is_dense else INHERITANCE_IMAGES).cpu()
            if isinstance(self._family, EncoderDecoder):
                load_encoder(module, self._family, data.shape, weights, lambda: images)
            else:
                load_public(module, self.backbone, data.shape, weights, lambda: images)
            if self.trains:
                adapt_norms(module, images)
        elif weights:
            by_order = bool(not model.pretrained and self.network and is_described(self.network))
            load_weights(module, weights, head, any_classes=bool(model.pretrained), by_order=by_order)
        if model.freeze:
            with blame(self.trial_config.section["model"]["freeze"]):
                freeze(module, model.frozen_prefixes, head)

    def extended(self, kind: type[Extension], **more: Any) -> Extension:
        """Return this plan as an instance of a subclass, which has the further fields in `more`."""
        return kind(**{each.name: getattr(self, each.name) for each in fields(self)}, **more)

    def new_metrics(self, with_evaluator: bool = False) -> MetricSet:
        """Build the trainer's metrics afresh, and if asked those of the evaluator too."""
        parts = self.metric_parts + self.evaluator_metrics if with_evaluator else self.metric_parts
        return MetricSet([part.build() for part in parts])

    def metrics(self) -> DeclaredDirections:
        found: DeclaredDirections = {}
        if self.settings.validates or not self.trains or self.evaluator is not None:
            found = {**self.new_metrics(with_evaluator=True).directions(), "loss": "min"}
        costs = ["train_loss", *SIZE_METRICS, *FILE_METRICS, LATENCY]
        if self.device_evaluator:
            costs.append(DEVICE_LATENCY)
        if self.network is None or is_described(self.network):
            costs += PRECISION_METRICS
        elif is_quantized(self.network):
            costs.append("weight_bits")
        found |= dict.fromkeys(costs, "min")
        found |= dict.fromkeys(ClassFactory.names(ClassType.SCORE), "max")
        return found

    def open_data(self, cache: Cache) -> Data:
        """Return the splits of this trial's fold. A process reads each source only once."""
        data, candidate = self.data, self.trial_config.candidate
        if not (data.fitted or candidate.weights or candidate.preprocessing):
            # This may ask the hub, so it waits until data is read: a check without data downloads nothing.
            with blame(self.trial_config.section["model"]["pretrained"]):
                data = with_expected_images(data, self._expected_images)
        return Data(data, cache.get(SourceCache, SourceCache), self.fold)

    def _expected_images(self) -> ExpectedImages | None:
        if self.origin:
            return ExpectedImages(mean=list(IMAGENET_MEAN), std=list(IMAGENET_STD), size=(IMAGENET_SIDE,) * 2)
        source = self.pretrained_source if self.settings.load_weights_file else None
        return expected_images(source, self.trial_config.desc)

    def splits_of(self, data: Data) -> dict[str, Split]:
        """Return the splits that the trial reads, by name. A search never reads the test split."""
        splits = {"train": self.training_split(data)} | ({} if self.settings.refit else {"val": data.val})
        is_tested = self.trial_config.role is not Role.SEARCH and data.has_test and "test" not in self.joining(data)
        return splits | {"test": data.test} if is_tested else splits

    def joining(self, data: Data) -> tuple[str, ...]:
        """Return the held-out splits that `refit` adds to the training. A user's own test set is never among them."""
        if not (self.settings.refit and self.trains):
            return ()
        return ("val", "test") if self.settings.refit == "all" and data.is_test_carved else ("val",)

    def training_split(self, data: Data) -> Split:
        """Return the items that the trial trains on."""
        if "test" in self.joining(data):
            return data.everything
        return data.refit if self.settings.refit else data.train

    def timed_batch(self, validation: Loader) -> object:
        """Return the batch on which latency is measured."""
        size = self.host.latency_batch_size
        return validation.sample(size) if size else next(iter(validation))

    def reports_latency(self, setup: StepSetup) -> bool:
        """Tell whether the trial times its network, because the step or the file asks for that."""
        needed = LATENCY in {*setup.objectives, *setup.limited}
        return needed or self.settings.calc_latency or bool(self.evaluator and self.evaluator.evaluate_latency)

    # Each engine's subclass defines the rest, and must be importable without the engine's framework.

    keys: ClassVar[EngineKeys]
    reads_dict_outputs: ClassVar[bool] = True  # whether the built-in losses find the scores in a dict

    @staticmethod
    @abstractmethod
    def check_network_and_launcher(
        network: NetworkSpec | None, distribution: Distribution | None, trainer: Node, diagnostics: Diagnostics
    ) -> None:
        """Report a network that the engine cannot build, and a launcher that starts another engine's ranks."""

    @abstractmethod
    def running(self, context: JobContext) -> AbstractContextManager[object]:
        """Return a context in which the framework's process-wide settings are this trial's."""

    def loader_device(self, context: JobContext) -> torch.device:
        """Return the device on which loaders are to put their batches."""
        return torch.device("cpu")

    @abstractmethod
    def new_engine(self, data: TrialData, context: JobContext) -> Engine:
        """Return an engine for this trial. It has built nothing yet."""

    @abstractmethod
    def measure_built(
        self, network: NetworkSpec, shape: DataShape, batch: object, names: set[str], cache: Cache
    ) -> Metrics:
        """Build an untrained network, and return its size and any latency that `names` asks for."""

    def cpu_module(self, network: NetworkSpec, shape: DataShape, inputs: object = None) -> nn.Module:
        """Return the network as a dry run tries it: on the CPU, and taking torch's tensors."""
        return build_module(network, shape, inputs)

    def cpu_loss(self, data: Data) -> object:
        """Return the loss as a dry run tries it: on the CPU, and taking torch's tensors."""
        return build_loss(self.loss, labels_of(self.training_split(data)), data.num_classes, torch.device("cpu"))
