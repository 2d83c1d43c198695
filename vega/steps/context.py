"""What a step is given when it is checked and when it runs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from vega.config.findings import Findings
from vega.config.general import GeneralSettings
from vega.config.node import Node, Origin
from vega.config.quota import Quota
from vega.networks.layers import DataShape
from vega.registry.plugins import Plugin
from vega.registry.scope import Scope
from vega.report.models import Model
from vega.report.progress import Progress
from vega.report.records import Allotment, Direction, Objectives
from vega.report.server import ReportServer
from vega.steps.timekeeper import Timekeeper
from vega.storage.layout import TaskFolder
from vega.trainer.distribution import Distribution
from vega.trainer.recipe import Candidate
from vega.workers.pool import Spares

if TYPE_CHECKING:
    from vega.steps.search_setup import SearchSetup
    from vega.steps.work import Work

UNKNOWN_MODEL = Candidate(desc=None)


@dataclass(kw_only=True)
class Outlook:
    """What the check of a step learnt. The checks of later steps, the run and a resume all use it."""

    candidates: list[Candidate] = field(default_factory=lambda: [UNKNOWN_MODEL])  # like those it will hand on
    section: Node = field(default_factory=Node)  # a search's as its space and algorithm have completed it
    has_own_network: bool = False  # in its section, rather than from an earlier step
    objectives: Objectives = field(default_factory=dict)
    target_direction: Direction | None = None  # of the metric that general.quota.target names
    constraints: list[str] = field(default_factory=list)
    limited: list[str] = field(default_factory=list)
    search: "SearchSetup | None" = None
    data_shape: DataShape | None = None  # if the space depends on it
    leaves_weights: bool = True
    runs_trials: bool = False
    usable_gpus: int | None = None  # by its trials' engine; None if the user's code decides
    distributions: list[Distribution] = field(default_factory=list)  # that its trials may ask for
    epochs: int | None = 1
    planned_trials: int | None = None
    samples: dict[str, int] = field(default_factory=dict)
    data_facts: dict[str, Any] = field(default_factory=dict)  # sizes and shapes, so that a forecast need not read data
    digests: dict[str, str] = field(default_factory=dict)  # of the data and files that it reads
    quota: list[Any] | None = None  # the parts of general.quota that apply to it
    limits: list[Any] | None = None
    reads_steps: list[str] = field(default_factory=list)
    read_later: list[Origin] = field(default_factory=list)  # the keys that name those steps' files
    budget_seconds: float = math.inf  # of the whole run
    input_step: str | None = None
    upstream: list["Outlook"] = field(default_factory=list)  # of the steps that its models come through, nearest first
    input_models: list[Model] | None = None  # from a folder outside the task


@dataclass(frozen=True, kw_only=True)
class CheckContext:
    name: str
    section: Node
    general: GeneralSettings
    quota: Quota
    folder: TaskFolder
    findings: Findings
    reads_data: bool  # false for `vega check`
    earlier: Mapping[str, Outlook]
    cache: dict[str, Any]
    stored_objectives: Objectives | None = None  # if the step goes on from a stored task
    outlook: Outlook = field(default_factory=Outlook)  # for the step to fill in


@dataclass(frozen=True, kw_only=True)
class StepContext:
    name: str
    section: Node
    general: GeneralSettings
    seed: int  # the step's own
    outlook: Outlook
    inputs: Sequence[Model]
    reports: ReportServer
    progress: Progress
    plugins: Sequence[Plugin] = ()
    inherited_hps: Mapping[str, Any] = field(default_factory=dict)  # under every trial's own
    retry_failed: bool = False
    quota: Quota = field(default_factory=Quota)
    allotment: Allotment = field(default_factory=Allotment)
    spares: Spares | None = None
    keeper_for: Callable[["Work", int], Timekeeper] = lambda work, workers: Timekeeper()
    pipeline: Node | None = None  # the whole file

    def scope(self) -> Scope:
        """Return what the step's plug-ins see of it."""
        root = self.reports.folder.root if self.reports.folder else None
        return Scope(
            self.name, self.section.plain(), root, self.reports, self, general=self.general, pipeline=self.pipeline
        )
