"""Hooks into the training loop."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from vega.config.attributes import declared_config, private_config

Logs = dict[str, Any] | None

REPLACEMENTS = ("make_batch", "train_step", "valid_step")


class Callback:
    """Override any hook. Indices start at 0, and `self.trainer` is the running trainer.

    One callback of a trainer may also define `make_batch(batch)`, `train_step(batch)` or `valid_step(batch)`.
    """

    priority: int = 100  # lower runs first
    trainer_keys: ClassVar[Sequence[str]] = ()  # keys of the trainer section that it reads from `trainer.config`
    needs_torch: ClassVar[bool] = False  # so it is refused on another back end
    disable_callbacks: ClassVar[Sequence[str]] = ()  # class names of others that are to be left out
    enable_callbacks: ClassVar[Sequence[str]] = ()  # registered names of those that run in place of the others
    trainer: Any = None

    def set_trainer(self, trainer: Any) -> None:
        self.trainer = trainer

    def state_dict(self) -> dict[str, Any]:
        """Return what must survive an interruption, as numbers, text, tensors, lists and dicts."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def init_trainer(self, logs: Logs = None) -> None: ...

    def before_train(self, logs: Logs = None) -> None: ...

    def before_epoch(self, epoch: int, logs: Logs = None) -> None: ...

    def before_train_step(self, batch_index: int, logs: Logs = None) -> None: ...

    def after_train_step(self, batch_index: int, logs: Logs = None) -> None: ...

    def before_valid(self, logs: Logs = None) -> None: ...

    def before_valid_step(self, batch_index: int, logs: Logs = None) -> None: ...

    def after_valid_step(self, batch_index: int, logs: Logs = None) -> None: ...

    def after_valid(self, logs: Logs = None) -> None: ...

    def after_epoch(self, epoch: int, logs: Logs = None) -> None: ...

    def after_train(self, logs: Logs = None) -> None: ...


def _configured(cls: type[Callback], settings: dict[str, Any]) -> Callback:
    """Vega fills `config` before the constructor runs."""
    callback = cls.__new__(cls)
    if template := declared_config(cls):
        vars(callback)["config"] = private_config(template, settings)
    cls.__init__(callback)
    return callback


class CallbackList:
    def __init__(self, classes: Sequence[type[Callback]], trainer: Any) -> None:
        made = (_configured(cls, trainer._given_settings) for cls in classes)
        self.callbacks = sorted(made, key=lambda callback: callback.priority)
        for callback in self.callbacks:
            callback.set_trainer(trainer)

    def fire(self, hook: str, *arguments: Any) -> None:
        for callback in self.callbacks:
            getattr(callback, hook)(*arguments)

    def replacement(self, name: str) -> Callable[[Any], Any] | None:
        return next((getattr(callback, name) for callback in self.callbacks if hasattr(callback, name)), None)

    def state_dict(self) -> list[dict[str, Any]]:
        return [callback.state_dict() for callback in self.callbacks]

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        for callback, state in zip(self.callbacks, states, strict=True):
            callback.load_state_dict(state)
