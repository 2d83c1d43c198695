"""A checked trial. The check before a run and the worker that runs it build the same plan."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from vega.config.binding import Count, Index, Positive
from vega.config.diagnostics import Diagnostics
from vega.errors import InputError
from vega.report.ranking import DeclaredDirections
from vega.report.records import Metrics
from vega.trainer.cache import Cache
from vega.trainer.distribution import Distribution
from vega.trainer.job import Finished, JobContext
from vega.trainer.timing import Workload

SCRIPT_DIGEST = "script"  # among a rehearsal's digests, the one that is of code


@dataclass(frozen=True, kw_only=True)
class CommonSettings:
    """The keys that every trainer takes."""

    epochs: Count = 1
    seed: Index | None = None
    timeout: Positive | None = None


@dataclass(frozen=True, kw_only=True)
class DryRun:
    """What trying a plan on its real data showed."""

    samples: dict[str, int] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)
    data_shape: dict[str, Any] | None = None
    preprocessing: dict[str, Any] = field(default_factory=dict)
    misfits: Diagnostics = field(default_factory=Diagnostics)  # of this network only; another sample may be fine


class TrialPlan(ABC):
    settings: CommonSettings
    runs_users_code = True  # which may read any hyperparameter and give any metric
    distribution: Distribution | None = None
    needs_weights = False  # to be evaluated
    can_be_shortened = False  # for certain, so that a probe need not be given up on

    def usable_gpus(self) -> int | None:
        """Return how many of this host's GPUs the trial's engine can use, or None if the user's code decides that."""
        return None

    def metrics(self) -> DeclaredDirections:
        """Return the metrics that are known to come, with their directions, the main one first."""
        return {}

    def try_on_data(self, diagnostics: Diagnostics, cache: Cache) -> DryRun:
        """Read the data and try the network on it, without training."""
        return DryRun()

    def measure(self, names: set[str], cache: Cache) -> Metrics:
        """Return at least these of the network's size and latency, without training. Raises if it is not valid."""
        raise InputError("a function trainer has no network that a quota could measure")

    @abstractmethod
    def workload(self, cache: Cache) -> Workload: ...

    @abstractmethod
    def run(self, context: JobContext, seed: int, total_epochs: int) -> Finished: ...
