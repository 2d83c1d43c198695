"""Running one job in this process, as a worker would."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from vega.config.general import GeneralSettings
from vega.config.node import Node
from vega.report.records import Metrics, Objectives
from vega.storage.layout import TaskFolder
from vega.trainer.job import Ending, EpochEnded, Failed, Finished, Job, Message, Role, StepSetup
from vega.workers.runner import JobRunner

STEP = "step"


def one_trial(
    section: Mapping[str, Any],
    role: Role = Role.TRAIN,
    objectives: Objectives | None = None,
    folder: str | Path = "here",
    on_epoch: Callable[[int], object] | None = None,
    **job: Any,
) -> tuple[Ending, dict[int, Metrics]]:
    """Return the job's ending and the epochs that it reported. It is told to stop when `on_epoch` returns True."""
    setup = StepSetup(
        name=STEP,
        role=role,
        section=Node.of(section),
        general=GeneralSettings(device_category="CPU"),
        objectives=objectives or {},
        folder=TaskFolder(Path(folder).absolute()),
    )
    epochs: dict[int, Metrics] = {}

    def send(message: Message) -> bool:
        if not isinstance(message, EpochEnded):
            return False
        stops = on_epoch is not None and on_epoch(message.epoch) is True
        epochs[message.epoch] = message.metrics
        return stops

    return JobRunner(setup).run(Job(**{"trial": 1, "seed": 5, **job}), send), epochs


def finished(ending: Ending) -> Finished:
    assert isinstance(ending, Finished), (ending.traceback or ending.error) if isinstance(ending, Failed) else ending
    return ending
