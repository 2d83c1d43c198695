"""What a trial has to do, and what that was measured to take."""

from dataclasses import dataclass
from typing import Any

SECONDS = ("setup", "train", "valid", "checkpoint", "ending")
BYTES = ("checkpoint_bytes", "weights_bytes")


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Known without running. The network's figures are 0 where only building it would tell."""

    epochs: int = 1
    folds: int = 1
    ranks: int = 1  # the counts below are each rank's
    train_batches: int = 0  # of an epoch
    train_items: int = 0
    valid_batches: int = 0
    valid_items: int = 0
    valid_interval: int = 1  # 0: never
    ending_items: int = 0  # scored after the last epoch
    layers: int = 0
    parameters: int = 0
    macs: int = 0
    activations: int = 0  # values that the layers put out for one item

    @property
    def footprint(self) -> float:
        """Orders trials by the memory that they need."""
        return self.activations * self.train_items / max(self.train_batches, 1) + 4 * self.parameters

    def validates(self, epoch: int, last: int) -> bool:
        return self.valid_interval > 0 and (epoch % self.valid_interval == 0 or epoch == last)


@dataclass(frozen=True, kw_only=True)
class Timing:
    """Seconds and bytes. A part that has not been measured yet is 0."""

    data: float = 0.0  # reading it, which a worker does once
    setup: float = 0.0  # until training runs at full speed
    train: float = 0.0  # of an epoch, as are the next two
    valid: float = 0.0
    checkpoint: float = 0.0
    ending: float = 0.0  # final scores and weights
    checkpoint_bytes: float = 0.0
    weights_bytes: float = 0.0
    memory_bytes: float = 0.0  # the worker's peak so far
    device_bytes: float = 0.0

    def epoch(self, valid_interval: int = 1) -> float:
        return self.train + self.checkpoint + (self.valid / valid_interval if valid_interval else 0.0)

    def trial(self, workload: Workload, epochs: int | None = None) -> float:
        epochs = workload.epochs if epochs is None else epochs
        return self.setup + epochs * self.epoch(workload.valid_interval) + self.ending + self.folds(workload, epochs)

    def folds(self, workload: Workload, epochs: int) -> float:
        """Return the time of the further folds, which train once the first has finished."""
        return (workload.folds - 1) * (self.setup + epochs * (self.epoch(workload.valid_interval) - self.checkpoint))


@dataclass(frozen=True)
class Observation:
    hps: dict[str, Any]
    workload: Workload
    timing: Timing

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Observation":
        return cls(stored["hps"], Workload(**stored["workload"]), Timing(**stored["timing"]))
