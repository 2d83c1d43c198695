"""The networks that one trial has found, by sharing weights among them."""

from collections.abc import Sequence
from dataclasses import dataclass

from vega.report.records import Metrics, TrialRecord
from vega.search.space import Sample
from vega.storage.files import copy_file
from vega.storage.layout import TaskFolder, weights_name

FINDS_KEY = "finds"  # in a trial's notes


@dataclass(frozen=True)
class Find:
    hps: Sample
    performance: Metrics
    weights: str | None = None  # a file in the folder of the trial that found it


def find_weights_name(place: int) -> str:
    return f"checkpoint_find_{place}.pth"  # so it goes when that trial's checkpoints do


def hand_out_weights(task: TaskFolder | None, step: str, records: Sequence[TrialRecord], finds: Sequence[Find]) -> None:
    """Done before the finds are on record: after a crash it is done again."""
    for record, find in zip(records, finds, strict=True):
        if task and find.weights:
            task.trial(step, record.id).mkdir(parents=True, exist_ok=True)
            copy_file(
                task.trial(step, records[0].id) / find.weights, task.trial(step, record.id) / weights_name(record.id)
            )
