"""The interface of an engine, which takes the single steps of training and evaluation on one framework.

Loaders, learning-rate schedulers, metrics and stored weights are torch's, whichever engine they serve.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import torch

from vega.config.diagnostics import Diagnostics
from vega.config.node import Node
from vega.datasets.loader import Loader
from vega.datasets.loaders import make_loader
from vega.datasets.splits import Data, Split
from vega.networks.layers import DataShape
from vega.networks.spec import NetworkSpec
from vega.problems.base import ProblemType
from vega.problems.choice import trained_problem
from vega.report.records import Metrics
from vega.trainer.batches import split_batch
from vega.trainer.job import Finished, JobContext
from vega.trainer.state import Loaders, Stateful

# The settings that the loop itself implements, so that every engine honors them.
LOOP_KEYS = """
    epochs seed timeout backend task callbacks metric lr_scheduler augment all_configs hps_file multi_task refit
    with_train with_valid valid_interval max_train_steps max_valid_steps perfs_cmp_key perfs_cmp_mode save_checkpoint
    keep_checkpoint_max host_evaluator.metric"""


@dataclass(frozen=True)
class EngineKeys:
    """The keys of the `trainer` and `evaluator` sections that an engine honors. It refuses any other."""

    honored: Collection[str]
    refusal: str  # the message for any other key
    lacking: Mapping[str, str] = field(default_factory=dict)  # features that may be switched off, with their messages
    harmless: Collection[str] = ()  # keys that would not change the result, and so get only a warning

    def check(self, key: str, node: Node, is_off: bool, diagnostics: Diagnostics) -> None:
        """Report an error, or a warning if `key` is harmless, for a setting that this engine does not support."""
        if key in self.harmless:
            diagnostics.warn(node, self.refusal)
        elif key not in self.honored and not (is_off and key in self.lacking):
            diagnostics.error(node, self.lacking.get(key, self.refusal))


@dataclass(frozen=True)
class TrialData:
    """The data of a running trial: its splits, their shape, and a small batch to try a network on."""

    splits: Data
    shape: DataShape
    sample: object
    device: torch.device  # where loaders put their batches
    seed: int
    most_inputs: int | None = None  # that `some_inputs` gives, however many are asked for

    @property
    def sample_inputs(self) -> object:
        """The inputs of the sample batch, without its target."""
        return split_batch(self.sample)[0]

    def some_inputs(self, count: int) -> torch.Tensor:
        """Return the inputs of up to `count` training items, drawn from the whole split and the same in every trial."""
        loader, count = make_loader(self.splits.train, training=True), min(count, self.most_inputs or count)
        batches = itertools.islice(loader, -(-count // loader.batch_size))
        return torch.cat([split_batch(batch)[0] for batch in batches])[:count]

    def loader(self, split: Split, training: bool = False, share: tuple[int, int] = (0, 1)) -> Loader:
        """Return a loader with the trial's seed and device. `share` is this rank, and the number of ranks."""
        return make_loader(split, training=training, seed=self.seed, device=self.device, share=share)


class Engine(ABC):
    """Holds a model with its loss and optimizer, and takes one training or evaluation step at a time.

    A user's code may assign `model`, `loss`, `optimizer` and `lr_scheduler`. `vega.testing.EngineContract` tests what
    every engine promises, and its plan declares the keys that it honors.
    """

    backend: ClassVar[str]
    device: object

    def __init__(self, data: TrialData, context: JobContext) -> None:
        self.data, self.context = data, context
        self.model: Any = None
        self.loss: Any = None
        self.optimizer: Any = None
        self.lr_scheduler: Any = None
        self.built: tuple[object, NetworkSpec] | None = None  # the model that the engine built, and from what
        self.accumulating = 1  # how many batches make up the optimizer's next step
        self.schedule_progress = 0.0  # the part of the learning-rate schedule that has passed
        self.step_due = True  # false while gradients only accumulate

    @property
    def network(self) -> NetworkSpec | None:
        """The description of `model`, or None if a user's code has put another model in its place."""
        return self.built[1] if self.built and self.built[0] is self.model else None

    @property
    def problem(self) -> ProblemType:
        """The kind of problem that the model learns."""
        return trained_problem(self.data.splits.plan.problem, self.loss, self.data.shape.num_classes)

    @abstractmethod
    def build_model(self) -> None:
        """Build the model unless one is assigned. Load a new model's initial weights, and place it on its devices."""

    @abstractmethod
    def new_loss(self) -> object:
        """Build the loss that the trainer section names."""

    @abstractmethod
    def new_optimizer(self) -> torch.optim.Optimizer:
        """Build the optimizer that the trainer section names. The schedule steers it through its `param_groups`."""

    @abstractmethod
    def set_training(self, training: bool) -> None:
        """Switch layers such as dropout and batch norm between training and evaluation."""

    @abstractmethod
    def make_batch(self, batch: object) -> object:
        """Return a loader's batch as the engine's tensors, on its device."""

    @abstractmethod
    def train_step(self, batch: object) -> dict[str, Any]:
        """Add a batch's gradients, step the optimizer if `step_due`, and return `loss` and `train_batch_output`."""

    @abstractmethod
    def valid_step(self, batch: object) -> dict[str, Any]:
        """Return the model's output for a batch, as `valid_batch_output`."""

    @abstractmethod
    def valid_loss(self, output: object, target: object) -> float | torch.Tensor:
        """Return the loss of a validation batch in double precision, for summing."""

    @abstractmethod
    def to_torch(self, value: object) -> object:
        """Convert an output or a target to torch tensors in full precision, as metrics need them."""

    @property
    @abstractmethod
    def weights(self) -> Stateful:
        """The model's weights under torch's names, as one device would hold them."""

    @abstractmethod
    def optimizer_state(self) -> dict[str, Stateful]:
        """Return the optimizer, loss scaler and other state to checkpoint besides weights and schedule, by key."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait until the device has done its queued work."""

    @abstractmethod
    def size(self, needed: set[str]) -> tuple[Metrics, dict[str, str]]:
        """Return the model's size metrics, and for any that could not be measured the reason."""

    @abstractmethod
    def latency(self, inputs: object) -> tuple[float, str]:
        """Return the milliseconds of a forward pass, and the kind of device that took them."""

    # The remaining hooks are optional.

    def training(self, loaders: Loaders, epochs: int, takes_the_steps: bool) -> AbstractContextManager[object]:
        """Return a context manager around all epochs. `takes_the_steps` is false if a callback replaces a step."""
        return nullcontext()

    def begin_epoch(self, epoch: int) -> None:  # noqa: B027
        """Get ready for an epoch, once the callbacks have made their changes."""

    def after_batch(self, index: int, count: int, loss: object) -> None:  # noqa: B027
        """Run after each training batch, even if a callback or a subclass took the step."""

    def share_buffers(self) -> None:  # noqa: B027
        """Overwrite this rank's running statistics with those of rank 0."""

    def use_full_precision(self) -> None:  # noqa: B027
        """Turn off mixed precision, so that the final scores are those of the saved model."""

    def divide_scores(self, temperature: float) -> None:  # noqa: B027
        """Change the weights so that the model's scores are divided by a number. Needed for the key `calibrate`."""

    def finish(self, result: Finished, weights_file: Path) -> Finished:
        """Write the engine's own files beside the weights, and return the result with the engine's notes."""
        return result
