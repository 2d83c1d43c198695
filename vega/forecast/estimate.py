"""What `vega estimate` gives."""

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class StepEstimate:
    """If `unknown` gives a reason, the figures are None."""

    name: str
    seconds: float | None = None
    low: float | None = None
    high: float | None = None
    epoch_seconds: float | None = None
    trials: int | None = None
    epochs: int | None = None  # of its longest trial
    workers: int | None = None
    peak_memory_bytes: int | None = None  # of the driver and one machine's workers
    peak_device_bytes: int | None = None  # of one worker's GPU
    disk_bytes: int | None = None  # the most that the task folder holds while the step runs
    budget_seconds: float | None = None
    measured: dict[str, float] = field(default_factory=dict)  # mean seconds in the tiny run, by part
    unknown: str | None = None


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """If a step is unknown, `seconds` and `low` cover the others, and `high` is None."""

    seconds: float
    low: float
    high: float | None
    steps: list[StepEstimate]
    peak_memory_bytes: int
    disk_bytes: int
    budget_seconds: float | None
    assumptions: list[str]
    warnings: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)
