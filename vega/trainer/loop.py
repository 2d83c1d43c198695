"""The loop over epochs: `fit`, the `TrainState` that it advances, and the checkpoint that stores that state.

The loop does no arithmetic, and imports torch only to read or write a checkpoint.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar

import numpy as np

from vega.config.diagnostics import suggestion
from vega.errors import InputError, TrialFailed
from vega.report.ranking import DeclaredDirections, is_finite, known_direction, rank_key
from vega.report.records import Metrics, Objectives
from vega.seeding import derive_seed, seed_globals
from vega.storage.files import copy_file
from vega.trainer.callbacks import CallbackList
from vega.trainer.distribution import Collectives
from vega.trainer.job import JobContext, Role
from vega.trainer.metrics import MetricSet, as_metrics, require_finite
from vega.trainer.pacing import CheckpointTimer, Metered, Pacer
from vega.trainer.plan import TrialPlan
from vega.trainer.settings import TrainerSettings

CHECKPOINT_NAME = "checkpoint.pth"
AVERAGE_KEY = "average"  # of the averaged weights in a checkpoint
_CHECKPOINT_FORMAT = 1
_DEFAULT_BACKEND = "pytorch"  # its checkpoints have no key `backend`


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
    backend = _DEFAULT_BACKEND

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


class Passes(NamedTuple):
    """The two passes of an epoch. `valid` may also assign `state.performance`, or only feed `valid_metrics`."""

    train: Callable[[], Metrics | None]
    valid: Callable[[], Metrics | None]


def fit(
    state: TrainState, learner: Trainable, data: Loaders, callbacks: CallbackList, passes: Passes | None = None
) -> None:
    """Run the job's epochs, from the trial's checkpoint if it has one, and leave the best epoch's weights loaded.

    `passes` replace the learner's own. That is how a subclass of `vega.Trainer` brings its own loop over batches.
    """
    context = learner.assignment.context
    passes = passes or Passes(learner.train_epoch, learner.valid_epoch)
    callbacks.fire("before_train", {})
    if learner.assignment.plan.trains:
        with learner.training():
            for epoch in range(_resume(state, learner, callbacks), state.last_epoch + 1):
                if state.should_stop:
                    break
                state.history[epoch] = _run_epoch(epoch, state, learner, data, callbacks, passes)
                state.should_stop = any(context.ranks.gather(state.should_stop))
                # Save before reporting: a resume can resend a lost report from the checkpoint, but not the reverse.
                context.stopwatch.switch("checkpoint", lap=True)
                is_last = state.should_stop or epoch >= state.last_epoch
                if is_last or learner.assignment.checkpoint_timer.is_due():
                    with learner.assignment.checkpoint_timer.timing():
                        save_checkpoint(epoch, state, learner, callbacks)
                context.stopwatch.switch("train")
                context.report(epoch, state.history[epoch], state.epochs)
                state.should_stop |= context.stopwatch.has_seen_enough
    context.stopwatch.switch("ending")
    if state.best_weights is not None and not state.paused:
        learner.load_weights(state.best_weights)
    elif state.history and not state.paused:
        learner.load_average()
    if state.history:
        latest = state.history[max(state.history)]
        state.performance = latest if state.paused else state.best_performance or latest
    callbacks.fire("after_train", {"summary_perfs": _summary(state)})


def _run_epoch(
    epoch: int, state: TrainState, learner: Trainable, data: Loaders, callbacks: CallbackList, passes: Passes
) -> Metrics:
    """Train for one epoch, validate if that is due, and return the metrics of both."""
    context, settings, pacer = learner.assignment.context, learner.assignment.plan.settings, learner.assignment.pacer
    context.stopwatch.switch("train", lap=True)
    address = (epoch, context.ranks.rank) if context.ranks.rank else (epoch,)  # rank 0 draws as a lone process does
    seed_globals(derive_seed(learner.assignment.seed, "epoch", *address))
    if hasattr(data.train, "set_epoch"):
        data.train.set_epoch(epoch)
    sizes = {"train_num_batches": data.batches("train"), "valid_num_batches": data.batches("valid")}
    callbacks.fire("before_epoch", epoch, sizes)
    learner.begin_epoch(epoch)
    with _wrapped(data, "train", _paced(learner, data, epoch)):
        metrics = as_metrics(passes.train() or {})
    learner.share_buffers()
    metrics = _mean_over_ranks(metrics, context.ranks)
    if pacer.epochs != state.epochs and context.job.time_limit:
        state.epochs = max(pacer.epochs, epoch + 1)
    state.should_stop |= pacer.finished and bool(pacer.skipped)
    if not is_finite(loss := metrics.get("train_loss", 0)):
        context.report(epoch, metrics)
        raise TrialFailed(f"the training loss is {loss} in epoch {epoch + 1}; is the learning rate too high?")
    summary = {"loss_avg": metrics.get("train_loss"), "cur_train_perfs": dict(metrics), "cur_valid_perfs": None}
    validates = learner.validates and (epoch % settings.valid_interval == 0 or epoch == state.last_epoch)
    if validates:
        with learner.averaged():
            logs = _validate(metrics, state, learner, data, callbacks, passes)
        summary |= logs
        metrics |= logs["cur_valid_perfs"]
    learner.end_epoch(metrics if validates else None)
    callbacks.fire("after_epoch", epoch, sizes | {"summary_perfs": _summary(state, metrics) | summary})
    return metrics


def _validate(
    training: Metrics, state: TrainState, learner: Trainable, data: Loaders, callbacks: CallbackList, passes: Passes
) -> dict[str, Any]:
    """Validate, keep the weights if they are the best so far, and return the logs of `after_valid`."""
    context = learner.assignment.context
    callbacks.fire("before_valid", {})
    state.performance = None
    learner.valid_metrics.reset()
    context.stopwatch.switch("valid", lap=True)
    with _wrapped(data, "valid", timed(learner, data.valid, data.batches("valid"))):
        scores = context.ranks.agree(as_metrics(passes.valid() or state.performance or learner.valid_metrics.results))
    context.stopwatch.switch("train")
    state.performance = scores
    criterion = best_epoch_criterion(learner, scores)
    improved = rank_key(scores, criterion) < rank_key(state.best_performance or {}, criterion)
    if improved:
        state.best_performance, state.best_weights = training | scores, learner.copy_weights()
    logs = {"cur_valid_perfs": scores, "best_valid_perfs": state.best_performance, "best_changed": improved}
    callbacks.fire("after_valid", logs)
    if improved:  # again, with anything that a callback has added to the scores
        state.best_performance = training | as_metrics(scores)
    return logs | {"cur_valid_perfs": as_metrics(scores)}


def best_epoch_criterion(learner: Trainable, scores: Metrics) -> Objectives:
    """Return what makes an epoch the best: the chosen metric and, to break ties, the validation loss."""
    plan, objectives = learner.assignment.plan, learner.assignment.context.setup.objectives
    preferred = [name for name in objectives if name in scores]
    key = plan.settings.perfs_cmp_key or next(iter([*preferred, *scores]), "")
    if key not in scores:
        raise TrialFailed(f"perfs_cmp_key '{key}' is not a validation metric{suggestion(key, scores)}")
    require_finite(scores, [key])
    declared: DeclaredDirections = {"loss": "min", **plan.metrics(), **objectives}
    direction = plan.settings.perfs_cmp_mode or declared.get(key)
    direction = direction or learner.valid_metrics.directions(with_results=True).get(key) or known_direction(key)
    if direction is None:
        raise TrialFailed(f"it is not known whether a lower or a higher '{key}' is better; set perfs_cmp_mode")
    breaks_ties = key != "loss" and is_finite(scores.get("loss"))
    return {key: direction, "loss": "min"} if breaks_ties else {key: direction}


def _summary(state: TrainState, *latest: Metrics) -> dict[str, object]:
    """Return the `summary_perfs` that Vega gives to callbacks."""
    epochs = [*state.history.values(), *latest]
    last = epochs[-1] if epochs else {}
    return {
        "loss_avg": last.get("train_loss"),
        "cur_train_perfs": last,
        "best_train_perfs": min(epochs, key=lambda metrics: metrics.get("train_loss", 0), default={}),
        "cur_valid_perfs": last,
        "best_valid_perfs": state.best_performance,
        "best_changed": False,
    }


def _mean_over_ranks(metrics: Metrics, ranks: Collectives) -> Metrics:
    if len(each := ranks.gather(metrics)) == 1:
        return metrics
    numeric = (name for name in each[0] if all(isinstance(own.get(name), float) for own in each))
    return each[0] | {name: sum(own[name] for own in each) / len(each) for name in numeric}


def timed(learner: Trainable, loader: Any, count: int) -> Any:
    """Return the loader, wrapped so that its batches are timed if the job is a probe (a timing run) or a sweep."""
    context = learner.assignment.context
    if loader is None or not (context.job.probe or context.setup.role is Role.SWEEP):
        return loader
    return Metered(loader, lambda batches: context.stopwatch.sample(batches, count, learner.synchronize))


def _paced(learner: Trainable, data: Loaders, epoch: int) -> object:
    """Return the training loader, wrapped under a budget so that the pacer can end the epoch early."""
    pacer, count = learner.assignment.pacer, data.batches("train")
    if data.train is None or not pacer.active or learner.assignment.context.job.probe:
        return timed(learner, data.train, count)
    return Metered(data.train, lambda batches: pacer.pace(batches, count, epoch, learner.catch_up))


@contextmanager
def _wrapped(data: Loaders, split: Literal["train", "valid"], wrapper: object) -> Iterator[None]:
    """Put a wrapper in a loader's place for one pass, so that a subclass's own loop is paced and timed too."""
    loader = getattr(data, split)
    setattr(data, split, wrapper)
    try:
        yield
    finally:
        if getattr(data, split) is wrapper:  # else the pass has assigned a loader of its own
            setattr(data, split, loader)


def save_checkpoint(epoch: int, state: TrainState, learner: Trainable, callbacks: CallbackList) -> None:
    """Store the state after an epoch. Every rank must call it, since gathering sharded weights needs them all."""
    from vega.networks.weights import write_tensors

    context, settings = learner.assignment.context, learner.assignment.plan.settings
    pauses_here = state.last_epoch == epoch < state.epochs - 1
    if not (settings.save_checkpoint or pauses_here):
        return
    stored = {
        "format": _CHECKPOINT_FORMAT,
        "epoch": epoch,
        "hps": context.job.hps,
        "history": state.history,
        "best_performance": state.best_performance,
        "best_weight": state.best_weights,
        "should_stop": state.should_stop,
        "skipped": learner.assignment.pacer.skipped,
        "callbacks": callbacks.state_dict(),
    }
    if learner.backend != _DEFAULT_BACKEND:
        stored["backend"] = learner.backend
    stored |= {key: part.state_dict() for key, part in learner.stateful().items()}
    if context.ranks.rank != 0:
        return
    stored |= {key: _loadable(stored[key], key) for key in stored if key.endswith(("optimizer", "callbacks"))}
    write_tensors(path := context.folder / CHECKPOINT_NAME, stored)
    context.stopwatch.note_size("checkpoint_bytes", path.stat().st_size * settings.checkpoints_kept)
    if (keep := settings.keep_checkpoint_max) > 1:
        path.with_stem(f"checkpoint_{epoch - keep}").unlink(missing_ok=True)
        copy_file(path, path.with_stem(f"checkpoint_{epoch}"))


def _resume(state: TrainState, learner: Trainable, callbacks: CallbackList) -> int:
    """Load the trial's checkpoint, if it has one, and return the next epoch to run."""
    from vega.networks.weights import read_tensors

    context = learner.assignment.context
    path = context.folder / CHECKPOINT_NAME
    if context.job.attempt == 1 or not path.exists():
        return 0
    stored = read_tensors(path)
    if stored["format"] > _CHECKPOINT_FORMAT:
        raise InputError(f"{path} was written in format {stored['format']} by a newer vega-nas; upgrade to resume it")
    if (other := stored.get("backend", _DEFAULT_BACKEND)) != learner.backend:
        raise InputError(f"{path} was written by the {other} back end; go back to it, or start afresh with --from-step")
    for key, part in learner.stateful().items():
        if key in stored or key != AVERAGE_KEY:  # a clone may average its weights although its source did not
            part.load_state_dict(stored[key])
    state.history, state.should_stop = stored["history"], stored["should_stop"]
    state.best_performance, state.best_weights = stored["best_performance"], stored["best_weight"]
    callbacks.load_state_dict(stored["callbacks"])
    learner.assignment.pacer.skipped = stored["skipped"]
    learner.after_resume(is_clone=stored["hps"] != context.job.hps)
    for epoch in sorted(state.history.keys() - context.job.history.keys()):
        context.report(epoch, state.history[epoch])
    return int(stored["epoch"]) + 1


def _loadable(value: object, place: str) -> object:
    """Return state as tensors and plain data. Raise now, not at a resume, for a value that would need unpickling."""
    import torch

    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, dict):
        return {key: _loadable(item, f"{place}.{key}") for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_loadable(item, place) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if value is not None and not isinstance(value, (torch.Tensor, torch.dtype, int, float, str, bytes)):
        raise TrialFailed(f"{place} holds a {type(value).__name__}; a checkpoint takes tensors and plain data only")
    return value
