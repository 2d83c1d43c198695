"""The records of trials and steps. Their fields are stored by name, so those names never change."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal, TypedDict

Direction = Literal["min", "max"]
Objectives = dict[str, Direction]
Metrics = dict[str, Any]

SCHEDULE_KEY = "trainer.all_configs"  # population-based training's hyperparameters, round by round
# Among a trial's extras:
ITEM_LATENCY_KEY = "item_latency"  # milliseconds for one item, by kind of device
OUTLINE_KEY = "outline"  # the layers of a user's own network
REPEAT_KEY = "repeat_of"  # the model that it trains again, with another seed
BASELINE_KEY = "baseline"  # which kind of baseline it is
FOUND_BY_KEY = "found_by"  # the trial that discovered it
STAGE_KEY = "stage"  # how a discovered trial was scored: PROBE or TUNED
EXPORTABLE_KEY = "exportable"  # its weights are kept, although it was not chosen

PROBE, TUNED = "probe", "tuned"  # by a linear classifier on frozen features, or after a short fine-tuning

PASSED_ON = "handed on the models that it was given"  # opens the message of a step that made none


class Status(StrEnum):
    """The state of a trial, a step or a task."""

    PENDING = "pending"
    RUNNING = "running"
    PAUSED = "paused"
    STOPPED = "stopped"
    INTERRUPTED = "interrupted"
    FINISHED = "finished"
    FAILED = "failed"


@dataclass(frozen=True, kw_only=True)
class TrialRecord:
    """All that is on record of one trial: what it tried, how far it has come, and its result."""

    id: int
    status: Status = Status.RUNNING
    seed: int = 0
    attempt: int = 1
    hps: dict[str, Any] = field(default_factory=dict)
    desc: dict[str, Any] = field(default_factory=dict)
    fitted_to: dict[str, Any] = field(default_factory=dict)  # facts of its data, such as the input shape
    performance: Metrics = field(default_factory=dict)
    extras: dict[str, Any] = field(default_factory=dict)  # an algorithm's own notes, such as a rung
    epochs: int = 0
    total_epochs: int | None = None
    seconds: float = 0.0
    worker: int | None = None
    error: str | None = None
    traceback: str | None = None
    started: float | None = None
    ended: float | None = None
    stints: list[list[Any]] = field(default_factory=list)  # each of its jobs: worker, start and end


def passed_on(message: str | None) -> bool:
    """Tell from a step's message whether it only handed on the models that it was given."""
    return (message or "").startswith(PASSED_ON)


def only_compares(extras: Mapping[str, object]) -> bool:
    """Tell whether a trial is a baseline or a repeat with another seed, and so is never an output model."""
    return REPEAT_KEY in extras or BASELINE_KEY in extras


@dataclass(frozen=True, kw_only=True)
class BudgetedCounts:
    """The limits on epochs and trials that a time budget has set for a search. A resume must keep the same ones."""

    epochs: int | None = None  # of one trial, at most
    trials: int | None = None  # at most
    endless: bool = False  # the search has no trial count, and runs until its share of the budget is spent


class ResumeSignature(TypedDict, total=False):
    """The settings, data and code behind a step's results, which a resume compares to detect changes."""

    config: dict[str, Any]  # the step's sections as written
    engines: list[str]
    quota: list[str] | None  # the bounds on a search's networks
    limits: Sequence[object] | None  # a search's hours, trials and target
    data: dict[str, str]  # digests of the data and files that it reads
    code: dict[str, str | None]  # digests of the user's components
    inputs: dict[str, str]  # digests of the models of the steps that it reads, added when it starts


@dataclass(frozen=True, kw_only=True)
class StepRecord:
    """All that is on record of one step, apart from its trials."""

    name: str
    type: str
    position: int
    status: Status = Status.PENDING
    message: str | None = None
    seconds: float = 0.0
    started: float | None = None
    ended: float | None = None
    objectives: Objectives = field(default_factory=dict)
    constraints: list[str] = field(default_factory=list)
    planned_trials: int | None = None
    samples: dict[str, int] = field(default_factory=dict)
    best: list[int] = field(default_factory=list)  # the published models, best first
    basis: ResumeSignature = field(default_factory=lambda: ResumeSignature())  # the stored name of its signature
    allotment: dict[str, Any] | None = None  # the fields of its BudgetedCounts
    probed: dict[str, Any] | None = None  # what a budget's probe run measured

    @property
    def searches(self) -> bool:
        """Whether the step is a search: a `SearchPipeStep`, or any step with a `search_algorithm` section."""
        return self.type == "SearchPipeStep" or "search_algorithm" in self.basis.get("config", {})

    @property
    def sweeps(self) -> bool:
        """Whether the step is a sweep, which trains the combinations of settings in its matrix."""
        return self.type == "SweepPipeStep"

    @property
    def input_step(self) -> str | None:
        """The name of the step from which this step's input models came, if any."""
        return next(iter(self.basis.get("inputs", ())), None)


@dataclass(frozen=True, kw_only=True)
class TimeLeft:
    """The seconds that the step and the whole run still need, as forecast at the time `at`."""

    step: float
    run: float
    whole: bool  # false if a later step cannot be forecast, and `run` leaves it out
    at: float

    def now(self) -> "TimeLeft":
        """Return the forecast less the time that has passed since it was made."""
        passed = min(max(0.0, time.time() - self.at), self.step)
        return TimeLeft(step=self.step - passed, run=self.run - passed, whole=self.whole, at=time.time())
