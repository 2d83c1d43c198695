"""The names that `--metric` takes for each kind of target, and what they mean for the trainer."""

import re

from vega.config.diagnostics import options
from vega.errors import InputError
from vega.problems.base import TARGETS

_FOR_TARGET = {
    "class": ("accuracy", "balanced_accuracy", "auc", "f1", "log_loss", "loss"),
    "quantity": ("rmse", "mse", "mae", "r2score", "loss"),
    "labels": ("mean_ap", "loss"),
    "mask": ("miou", "loss"),
    "boxes": ("map", "map50", "loss"),
    "image": ("psnr", "ssim", "loss"),
}
_OTHER_NAMES = {"logloss": "log_loss", "roc_auc": "auc", "r2": "r2score", "r²": "r2score", "map": "mean_ap"}
_OTHER_NAMES |= {"iou": "miou", "mean_iou": "miou", "map@0.5": "map50", "map_50": "map50"}
_PREDICTING = TARGETS | {"class": "classes"}


def chosen_metric(written: str | None, target: str) -> str | None:
    """Return our name for the user's metric, if there is one. `target` is a value of `ProblemType.target`."""
    if written is None:
        return None
    name = re.sub(r"[\s-]+", "_", written.strip().lower())
    if name not in _FOR_TARGET[target] and (name := _OTHER_NAMES.get(name, name)) not in _FOR_TARGET[target]:
        choices = options(_FOR_TARGET[target], "The choices")
        raise InputError(f"--metric: {written!r} is no metric for predicting {_PREDICTING[target]}. {choices}")
    return name


def trainer_metrics(objective: str, *others: str) -> list[str]:
    """Return `trainer.metric`, which begins with the objective. The loss is reported without being listed."""
    return [name for name in dict.fromkeys([objective, *others]) if name != "loss"]
