"""The names that `--metric` takes for each kind of target, and what they mean for the trainer."""

import re

from vega.config.diagnostics import options
from vega.errors import InputError

_FOR_TARGET = {
    "class": ("accuracy", "balanced_accuracy", "auc", "f1", "log_loss", "loss"),
    "quantity": ("rmse", "mse", "mae", "r2score", "loss"),
    "labels": ("mean_ap", "loss"),
}
_OTHER_NAMES = {"logloss": "log_loss", "roc_auc": "auc", "r2": "r2score", "r²": "r2score", "map": "mean_ap"}
_PREDICTING = {"class": "classes", "quantity": "a number", "labels": "several labels"}


def chosen_metric(written: str | None, target: str) -> str | None:
    """Return our name for the user's metric, if there is one. `target` is a value of `ProblemType.target`."""
    if written is None:
        return None
    name = re.sub(r"[\s-]+", "_", written.strip().lower())
    if (name := _OTHER_NAMES.get(name, name)) not in _FOR_TARGET[target]:
        choices = options(_FOR_TARGET[target], "The choices")
        raise InputError(f"--metric: {written!r} is no metric for predicting {_PREDICTING[target]}. {choices}")
    return name


def trainer_metrics(objective: str, *others: str) -> list[str]:
    """Return `trainer.metric`, which begins with the objective. The loss is reported without being listed."""
    return [name for name in dict.fromkeys([objective, *others]) if name != "loss"]
