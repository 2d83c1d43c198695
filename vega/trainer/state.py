"""What `fit` works on: a job's `Assignment`, its `TrainState` and `Loaders`, and the `Trainable` that it trains."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, Literal, Protocol, TypeVar

from vega.report.records import Metrics
from vega.trainer.job import JobContext
from vega.trainer.metrics import MetricSet
from vega.trainer.pacing import CheckpointTimer, Pacer
from vega.trainer.plan import TrialPlan
from vega.trainer.settings import TrainerSettings

DEFAULT_BACKEND = "pytorch"  # its checkpoints have no key `backend`


class Stateful(Protocol):
    """A part that a checkpoint stores, such as a model or an optimizer."""

    def state_dict(self) -> object:
        """Return the part's state as tensors and plain data."""

    def load_state_dict(self, state: Any, /) -> object:
        """Restore the state that `state_dict` returned."""


class LoopPlan(TrialPlan):
    """A checked trial that `fit` can run."""

    settings: TrainerSettings
    trains = True  # false for a trial that only scores its model


Plan_co = TypeVar("Plan_co", bound=LoopPlan, covariant=True)


@dataclass(frozen=True)
class Assignment(Generic[Plan_co]):
    """A job with its plan, seed and epochs. A trainer reads it from `current_scope()`, not from its arguments."""

    context: JobContext
    plan: Plan_co
    seed: int
    total_epochs: int

    @cached_property
    def schedule_epochs(self) -> int:
        """The length of the learning-rate schedule. A budget that cuts the epochs runs through it faster."""
        return max(self.total_epochs, self.plan.settings.epochs) if self.context.job.most_epochs else self.total_epochs

    @cached_property
    def pacer(self) -> Pacer:
        """The pacer that fits the schedule into the epochs and the time that the job may use."""
        return Pacer(self.context, self.total_epochs, self.schedule_epochs)

    @cached_property
    def checkpoint_timer(self) -> CheckpointTimer:
        """The timer that keeps checkpoints from taking much of a final training's time limit."""
        return CheckpointTimer(self.context, self.plan.settings.keep_checkpoint_max)


@dataclass
class TrainState:
    """The progress of a training: its metrics so far and its best weights. A checkpoint stores it for resuming."""

    epochs: int  # of the whole trial; a time limit may lower it
    pause_at: int | None = None  # this job ends once this number of epochs is done
    history: dict[int, Metrics] = field(default_factory=dict)
    performance: Metrics | None = None  # the latest validation's, and after `fit` the trial's result
    best_performance: Metrics | None = None
    best_weights: object = None
    should_stop: bool = False  # a callback sets it to end after this epoch

    @property
    def last_epoch(self) -> int:
        """The index of the last epoch that this job runs."""
        return min(self.pause_at or self.epochs, self.epochs) - 1

    @property
    def paused(self) -> bool:
        """Whether this job has run its epochs, and left the rest to a later one."""
        return 0 < len(self.history) < self.epochs and self.last_epoch in self.history and not self.should_stop


@dataclass
class Loaders:
    """The batches to train and validate on. Callbacks may assign any sized iterable as a loader."""

    max_train_steps: int | None = None
    max_valid_steps: int | None = None
    train: Any = None
    valid: Any = None

    def batches(self, split: Literal["train", "valid"]) -> int:
        """Return how many batches one pass takes from a loader."""
        loader, limit = (self.train, self.max_train_steps) if split == "train" else (self.valid, self.max_valid_steps)
        return 0 if loader is None else min(len(loader), limit or len(loader))


class Trainable(ABC):
    """What `fit` trains: a `Learner` with one network on its engine, or several learners that take turns."""

    assignment: Assignment[LoopPlan]
    valid_metrics: MetricSet
    backend = DEFAULT_BACKEND

    @property
    def validates(self) -> bool:
        """Whether the validation split is scored between epochs."""
        return self.assignment.plan.settings.validates

    @abstractmethod
    def training(self) -> AbstractContextManager[object]:
        """Start the learning-rate schedule, and return the context in which the epochs run."""

    @abstractmethod
    def after_resume(self, is_clone: bool) -> None:
        """Run after a checkpoint is loaded. `is_clone`: a trial with other hyperparameters wrote it, as in PBT."""

    def begin_epoch(self, epoch: int) -> None:  # noqa: B027
        """Get ready for an epoch, once the callbacks have made their changes."""

    @abstractmethod
    def train_epoch(self) -> Metrics | None:
        """Make one pass over the training loader, and return metrics such as `train_loss`."""

    def share_buffers(self) -> None:  # noqa: B027
        """Give every rank the same running statistics, so that all score and resume the model that is saved."""

    def averaged(self) -> AbstractContextManager[object]:
        """Return a context in which the model has the moving average of its weights, if one is kept."""
        return nullcontext()

    def load_average(self) -> None:  # noqa: B027
        """Give the model the moving average of its weights, if one is kept."""

    @abstractmethod
    def valid_epoch(self) -> Metrics | None:
        """Make one pass over the validation loader, and return its metrics."""

    def end_epoch(self, metrics: Metrics | None) -> None:  # noqa: B027
        """Step the learning-rate schedule. `metrics` is None after an epoch without validation."""

    @abstractmethod
    def catch_up(self, epochs: float) -> None:
        """Skip the learning-rate schedule ahead to the position `epochs`, so that it ends within the budget."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait until the device has done its queued work."""

    @abstractmethod
    def copy_weights(self) -> object:
        """Return a copy of the weights, to be restored if this epoch stays the best."""

    @abstractmethod
    def load_weights(self, weights: Any) -> None:
        """Restore the weights that `copy_weights` returned."""

    @abstractmethod
    def stateful(self) -> dict[str, Stateful]:
        """Return the parts that a checkpoint stores, by their keys and in the order of loading."""
