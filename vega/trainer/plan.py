"""The plan of a trial, which holds its validated settings. The check before a run and the worker build the same one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from vega.config.binding import Count, Index, Positive
from vega.config.diagnostics import Diagnostics
from vega.errors import InputError
from vega.report.ranking import DeclaredDirections
from vega.report.records import Metrics
from vega.trainer.cache import Cache
from vega.trainer.distribution import Distribution
from vega.trainer.job import Finished, JobContext
from vega.trainer.timing import Workload
from vega.trainer.trial_config import TrialConfig

SCRIPT_DIGEST = "script"  # the key of a script's code among a dry run's digests


@dataclass(frozen=True, kw_only=True)
class CommonSettings:
    """The keys that every trainer takes."""

    epochs: Count = 1
    seed: Index | None = None
    timeout: Positive | None = None


@dataclass(frozen=True, kw_only=True)
class DryRun:
    """The findings of trying a trial on its real data without training: split sizes, digests, shapes and errors."""

    samples: dict[str, int] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)
    data_shape: dict[str, Any] | None = None
    preprocessing: dict[str, Any] = field(default_factory=dict)
    lineage: dict[str, Any] = field(default_factory=dict)  # that the trained weights will have
    misfits: Diagnostics = field(default_factory=Diagnostics)  # of this network only; another sample may be fine


class TrialPlan(ABC):
    """A trial whose sections have passed the check. There is a subclass for each kind of trainer."""

    settings: CommonSettings
    runs_users_code = True  # such code may read any hyperparameter and give any metric
    distribution: Distribution | None = None
    needs_weights = False  # a model without weights cannot be evaluated
    can_be_shortened = False  # if so, a probe (a timing run) is certain to end early, and needs no timeout

    def usable_gpus(self) -> int | None:
        """Return how many of this host's GPUs the trial's engine can use, or None if the user's code decides that."""
        return None

    def metrics(self) -> DeclaredDirections:
        """Return the metrics that the trial is known to report, with their directions, the main one first."""
        return {}

    def main_metric(self) -> str | None:
        """Return the validation metric by which a training step ranks its models, if the trial is known to give one."""
        metrics = self.metrics()
        return next(iter(metrics)) if "loss" in metrics else None

    def try_on_data(self, diagnostics: Diagnostics, cache: Cache) -> DryRun:
        """Read the data and try the network on it, without training."""
        return DryRun()

    def measure(self, names: set[str], cache: Cache) -> Metrics:
        """Return at least the size and latency metrics in `names`, without training. Raises for an invalid network."""
        raise InputError("a function trainer has no network that a quota could measure")

    @abstractmethod
    def workload(self, cache: Cache) -> Workload:
        """Return how much work the trial is, for a forecast."""

    @abstractmethod
    def run(self, context: JobContext, seed: int, total_epochs: int) -> Finished:
        """Run one job of the trial, and return its result."""


class TrainerBase(ABC):
    """A registered trainer that checks its own sections, unlike a function or a script."""

    trainer_keys: ClassVar[Sequence[str]] = ()  # further keys of the trainer section that it reads from `config`

    @classmethod
    @abstractmethod
    def plan(cls, trial_config: TrialConfig, diagnostics: Diagnostics) -> TrialPlan | None:
        """Return the plan of a trial, or None after reporting every mistake."""
