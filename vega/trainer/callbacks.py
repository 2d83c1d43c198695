"""Hooks into the training loop, and the list that calls them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from vega.config.attributes import declared_config, private_config

Logs = dict[str, Any] | None

REPLACEMENTS = ("make_batch", "train_step", "valid_step")


class Callback:
    """The base class of callbacks. Override any hook; indices start at 0, and `self.trainer` is the running trainer.

    One callback of a trainer may also define `make_batch(batch)`, `train_step(batch)` or `valid_step(batch)`.
    """

    priority: int = 100  # lower runs first
    trainer_keys: ClassVar[Sequence[str]] = ()  # keys of the trainer section that it reads from `trainer.config`
    needs_torch: ClassVar[bool] = False  # if so, it is refused on another back end
    disable_callbacks: ClassVar[Sequence[str]] = ()  # class names of callbacks that this one turns off
    enable_callbacks: ClassVar[Sequence[str]] = ()  # if given, only these registered callbacks run with this one
    trainer: Any = None

    def set_trainer(self, trainer: Any) -> None:
        """Receive the running trainer, before any other hook."""
        self.trainer = trainer

    def state_dict(self) -> dict[str, Any]:
        """Return the callback's state for a checkpoint, as numbers, text, tensors, lists and dicts."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the state that `state_dict` returned."""

    def init_trainer(self, logs: Logs = None) -> None:
        """Run first, before the trainer builds anything."""

    def before_train(self, logs: Logs = None) -> None:
        """Run once the model, loaders, loss and optimizer exist."""

    def before_epoch(self, epoch: int, logs: Logs = None) -> None:
        """Run before an epoch. `logs` has `train_num_batches` and `valid_num_batches`."""

    def before_train_step(self, batch_index: int, logs: Logs = None) -> None:
        """Run before each training step. `logs` has `train_batch`."""

    def after_train_step(self, batch_index: int, logs: Logs = None) -> None:
        """Run after each training step. `logs` also has `loss`, `lr` and `train_batch_output`."""

    def before_valid(self, logs: Logs = None) -> None:
        """Run before each pass over the validation split."""

    def before_valid_step(self, batch_index: int, logs: Logs = None) -> None:
        """Run before each validation step. `logs` has `valid_batch`."""

    def after_valid_step(self, batch_index: int, logs: Logs = None) -> None:
        """Run after each validation step. `logs` also has `valid_batch_output`."""

    def after_valid(self, logs: Logs = None) -> None:
        """Run after a validation. `logs` has `cur_valid_perfs`, `best_valid_perfs` and `best_changed`."""

    def after_epoch(self, epoch: int, logs: Logs = None) -> None:
        """Run after an epoch, before its checkpoint. `logs` has `summary_perfs`."""

    def after_train(self, logs: Logs = None) -> None:
        """Run last. Unless the trial only pauses, the model has its best weights. `logs` has `summary_perfs`."""


class CallbackList:
    """A trainer's callbacks, in the order of their priority."""

    def __init__(self, classes: Sequence[type[Callback]] = (), settings: Mapping[str, object] | None = None) -> None:
        """Build the callbacks, filling each one's own `config` from `settings`, the trainer section."""
        self.callbacks = sorted((_configured(cls, settings) for cls in classes), key=lambda callback: callback.priority)

    def fire(self, hook: str, *arguments: object) -> None:
        """Call one hook of every callback."""
        for callback in self.callbacks:
            getattr(callback, hook)(*arguments)

    def replacement(self, name: str) -> Callable[[object], object] | None:
        """Return a callback's own `make_batch`, `train_step` or `valid_step`, if one defines it."""
        for callback in self.callbacks:
            if hasattr(callback, name):
                return getattr(callback, name)  # type: ignore[no-any-return]
        return None

    def state_dict(self) -> list[dict[str, object]]:
        """Return the state of each callback, for a checkpoint."""
        return [callback.state_dict() for callback in self.callbacks]

    def load_state_dict(self, states: list[dict[str, object]]) -> None:
        """Restore the state that `state_dict` returned."""
        for callback, state in zip(self.callbacks, states, strict=True):
            callback.load_state_dict(state)


def _configured(cls: type[Callback], settings: Mapping[str, object] | None) -> Callback:
    """Build a callback whose `config` is filled before its constructor runs, as Vega does."""
    callback = cls.__new__(cls)
    if template := declared_config(cls):
        vars(callback)["config"] = private_config(template, settings)
    cls.__init__(callback)
    return callback
