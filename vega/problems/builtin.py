"""Classification, regression and multi-label classification."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vega.errors import RunFailed
from vega.problems.base import Columns, ProblemType, Target

_FLOAT32_DIGITS = 7
_PROBABILITY_DECIMALS = 6
_MOST_NAMES_SHOWN = 20


class Classification(ProblemType):
    """Each item belongs to one class. A model gives a logit for each class, or one logit for the second of two."""

    target = "class"
    loss = "CrossEntropyLoss"
    metrics = ("accuracy",)

    def decode(self, outputs: NDArray[Any], target: Target, every_class: bool) -> Columns:
        logits = _class_logits(outputs)
        if logits.ndim > 2:
            raise RunFailed(f"a classifier must give one score for each class, and this gives {list(logits.shape[1:])}")
        weights = np.exp(logits - logits.max(1, keepdims=True))
        probabilities = (weights / weights.sum(1, keepdims=True)).round(_PROBABILITY_DECIMALS)
        names = target.names(logits.shape[1])
        chosen = [names[best] for best in logits.argmax(1)]
        columns: Columns = {"prediction": chosen, "probability": probabilities.max(1).tolist()}
        return columns | (_probability_columns(probabilities, names) if every_class else {})

    def check_outputs(self, shape: Sequence[int], size: int) -> None:
        if len(shape) > 1:
            raise ValueError(f"the network gives {' x '.join(map(str, shape))} values an item; does it lack a head?")
        if shape and 1 < shape[0] < size:
            raise ValueError(f"the network gives {shape[0]} scores an item, but the data has {size} classes")

    def agreement(self, outputs: NDArray[Any], reference: NDArray[Any]) -> dict[str, float]:
        is_same = _class_logits(outputs).argmax(1) == _class_logits(reference).argmax(1)
        return {"same_class": float(is_same.mean())}

    def panel(self, target: Target) -> dict[str, str]:
        return {f"{len(target.classes):,} classes": listed(target.classes)} if target.classes else {}


class Regression(ProblemType):
    """Each item has one quantity to predict, or several."""

    target = "quantity"
    standardizes_target = True
    loss = "MSELoss"
    metrics = ("r2score", "mse")

    def decode(self, outputs: NDArray[Any], target: Target, every_class: bool) -> Columns:
        values = outputs.reshape(len(outputs), -1) * target.std + target.mean
        # The model gives the distance from the mean, so a large mean adds digits in front of the model's own.
        digits = _FLOAT32_DIGITS + int(math.log10(max(abs(target.mean) / target.std, 1)))
        headers = ["prediction", *(f"prediction_{number}" for number in range(2, values.shape[1] + 1))]
        rounded = ([float(f"{value:.{digits}g}") for value in column] for column in values.T.tolist())
        return dict(zip(headers, rounded, strict=True))

    def panel(self, target: Target) -> dict[str, str]:
        if (target.mean, target.std) == (0, 1):
            return {}
        return {"target": f"mean {target.mean:.6g} and standard deviation {target.std:.6g} in the training rows"}


class MultiLabel(ProblemType):
    """Any number of labels may apply to an item. Its target has a 0 or 1 for each, and a model gives a logit."""

    target = "labels"
    loss = "BCEWithLogitsLoss"
    metrics = ("mean_ap",)

    def decode(self, outputs: NDArray[Any], target: Target, every_class: bool) -> Columns:
        logits = outputs.reshape(len(outputs), -1)
        probabilities = np.exp(-np.logaddexp(0, -logits)).round(_PROBABILITY_DECIMALS)
        names = target.names(logits.shape[1])
        chosen = [";".join(names[number] for number in np.flatnonzero(row > 0)) for row in logits]
        return {"prediction": chosen} | _probability_columns(probabilities, names)

    def panel(self, target: Target) -> dict[str, str]:
        return {f"{len(target.classes):,} labels": listed(target.classes)} if target.classes else {}


def _class_logits(outputs: NDArray[Any]) -> NDArray[Any]:
    if outputs.size == len(outputs):
        return np.stack([np.zeros(len(outputs)), outputs.reshape(-1)], 1)
    return outputs


def _probability_columns(probabilities: NDArray[Any], names: Sequence[str]) -> Columns:
    columns: Columns = {}
    for number, name in enumerate(names):
        header = f"probability_{name}"
        while header in columns:  # two classes may have one name, as ImageNet's two cranes do
            header += f"_{number}"
        columns[header] = probabilities[:, number].tolist()
    return columns


def listed(names: Sequence[str]) -> str:
    """Return the first few names as text, with the count of the others."""
    further = len(names) - _MOST_NAMES_SHOWN
    return ", ".join(names[:_MOST_NAMES_SHOWN]) + (f" and {further:,} more" if further > 0 else "")
