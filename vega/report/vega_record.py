"""A trial in the shape that Vega's plug-ins and `reports.json` use."""

import copy
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from vega.config.dotted import nest
from vega.report.ranking import costs
from vega.report.records import Objectives, Status, TrialRecord
from vega.storage.layout import TaskFolder, weights_name

_FIELDS = """step_name worker_id status message start_time end_time desc hps performance objectives objective_keys
    rewards original_rewards current_epoch num_epochs epoch runtime weights_file checkpoint_path model_path
    multi_task""".split()  # noqa: SIM905
_STATUS = {Status.PENDING: "unstarted", Status.FAILED: "error", Status.INTERRUPTED: "stopped", Status.PAUSED: "stopped"}


class ReportRecord:
    """A copy: changing it changes nothing that is stored."""

    def __init__(self, **fields: Any) -> None:
        vars(self).update(dict.fromkeys(_FIELDS), **fields)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"a record has no field {name!r}")

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(vars(self))

    serialize = to_dict

    def load_dict(self, fields: Mapping[str, Any]) -> "ReportRecord":
        vars(self).update(copy.deepcopy(dict(fields)))
        return self

    def __repr__(self) -> str:
        return f"ReportRecord({self.step_name!r}, {self.worker_id}, {self.status}, {self.performance})"


def vega_fields(step: str, trial: TrialRecord, objectives: Objectives, task: TaskFolder | None) -> dict[str, Any]:
    cost = None if trial.status is Status.FAILED else costs(trial.performance, objectives)
    weights = task.weights_folder(step, trial.id) / weights_name(trial.id) if task and trial.fitted_to else None
    return (
        dict.fromkeys(_FIELDS)
        | trial.extras
        | {
            "step_name": step,
            "worker_id": trial.id,
            "status": vega_status(trial.status),
            "message": trial.error,
            "start_time": vega_time(trial.started),
            "end_time": vega_time(trial.ended),
            "desc": copy.deepcopy(trial.desc),
            "hps": nested_hps(trial.hps, trial.desc),
            "performance": dict(trial.performance),
            "objectives": {name: way.upper() for name, way in objectives.items()},
            "objective_keys": list(objectives),
            "rewards": _scalar_or_list([-value for value in cost]) if cost else None,
            "original_rewards": _scalar_or_list([trial.performance[name] for name in objectives]) if cost else None,
            "current_epoch": trial.epochs,
            "epoch": trial.epochs,
            "num_epochs": trial.total_epochs,
            "runtime": trial.seconds / 3600,
            "weights_file": str(weights) if weights and weights.is_file() else None,
        }
    )


def nested_hps(hps: Mapping[str, Any], desc: Mapping[str, Any]) -> dict[str, Any]:
    """Return hyperparameters as Vega keeps them: nested, and without those that went into the description."""
    return nest({key: value for key, value in hps.items() if not (desc and key.startswith("network."))})


def vega_status(status: Status) -> str:
    return _STATUS.get(status, status.value)


def vega_time(timestamp: float | None) -> str | None:
    return None if timestamp is None else datetime.fromtimestamp(timestamp).isoformat(" ", "seconds")


def _scalar_or_list(values: list[float]) -> float | list[float]:
    return values[0] if len(values) == 1 else values
