"""Applying `trainer.augment`, and replaying the schedules that population-based training found."""

from dataclasses import dataclass
from typing import Any

from vega.config.binding import Fraction, build, expect_mapping
from vega.config.diagnostics import Diagnostics, raising, suggestion
from vega.config.node import Node, Origin, flatten, nest
from vega.datasets.augmentations import Cutout
from vega.datasets.operations import Level, Policy
from vega.errors import TrialFailed
from vega.registry import ClassFactory, ClassType
from vega.registry.builtins import POLICY_OPERATIONS
from vega.trainer.callbacks import Callback, Logs
from vega.trainer.job import Role


@dataclass(frozen=True, kw_only=True)
class _Entry:
    """The keys of one operation in `trainer.augment`."""

    probability: Fraction = 0.5
    level: Level = 5


def read_policy(section: Node, diagnostics: Diagnostics) -> Policy | None:
    """Return the augmentation policy of a `trainer.augment` section, or None if it is empty."""
    expect_mapping(section, diagnostics)
    entries = []
    for name, node in sorted(section.entries.items()):
        if name not in POLICY_OPERATIONS:
            diagnostics.error(node, f"there is no operation '{name}'{suggestion(name, POLICY_OPERATIONS)}")
        elif entry := build(_Entry, node, diagnostics):
            kind = ClassFactory.get_cls(ClassType.TRANSFORM, name)
            operation = Cutout(length=round(entry.level)) if name == "Cutout" else kind(level=entry.level)
            entries.append((operation, entry.probability))
    return Policy(entries) if entries else None


def _values_in(epoch: int, trainer: Any, prefix: str) -> dict[str, object] | None:
    """Return the hyperparameters under `prefix` for an epoch. The rounds of `all_configs` share the epochs equally."""
    if not (rounds := trainer.config.get("all_configs")):
        return None
    current = sorted(rounds, key=int)[min(epoch * len(rounds) // trainer.epochs, len(rounds) - 1)]
    return {key.removeprefix(prefix): v for key, v in flatten(rounds[current]).items() if key.startswith(prefix)}


class PbtTrainerCallback(Callback):
    """Replay the optimizer's values in `trainer.all_configs`. Added by itself where needed."""

    _values: dict[str, object] | None = None

    def before_epoch(self, epoch: int, logs: Logs = None) -> None:
        if (values := _values_in(epoch, self.trainer, "trainer.optimizer.params.")) != self._values:
            self._values = values
            self.trainer.vega_learner.retune(values)


class PbaTrainerCallback(Callback):
    """Apply `trainer.augment`, or replay its schedule in `trainer.all_configs`. Added by itself where needed."""

    def before_epoch(self, epoch: int, logs: Logs = None) -> None:
        trainer = self.trainer
        replays = trainer.vega_learner.plan.trial_config.role is Role.TRAIN
        scheduled = _values_in(epoch, trainer, "trainer.augment.") if replays else None
        section = Node.of(trainer.config.get("augment")).merged(Node.of(nest(scheduled or {})))
        with raising() as diagnostics:
            policy = read_policy(Node.of(section.plain(), Origin(path="trainer.augment")), diagnostics)
        if policy and not hasattr(trainer.train_loader, "augment_first"):
            raise TrialFailed("trainer.augment needs the step's own loader, and this trainer has assigned another")
        if policy:
            trainer.train_loader.augment_first(policy)
