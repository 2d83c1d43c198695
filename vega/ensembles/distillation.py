"""Distilling an ensemble into one small network, which also learns the ensemble's answers on made-up rows."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from vega.models.base import Array, TrainingData
from vega.models.tabular.mlp import RealMLP

Teacher = Callable[[Array], Array]

_LABELING_PART = 0.25  # of the time
_MADE_UP_TIMES, _MOST_ROWS, _ROWS_AT_ONCE = 40, 400_000, 4096
_MOST_SWAPPED, _NOISE = 0.3, 0.1
_STEPS = 4000  # at most; the time may allow fewer
_TRUTH = 0.25  # the weight of a real row's own target, beside the teacher's answer


def student_settings(most_parameters: float, most_bytes: float) -> dict[str, object]:
    """Return the description of a network that is to learn from an ensemble, in so much room."""
    limits = {"max_parameters": most_parameters, "max_bytes": most_bytes}
    own = {"width": 256, "dropout": 0.0, "weight_decay": 0.01, "batch_size": 512}
    return own | {key: max(int(most), 1) for key, most in limits.items() if most < np.inf}


def distilled(settings: dict[str, object], teachers: Sequence[Teacher], data: TrainingData) -> RealMLP:
    """Fit a network to the answers of teachers, which take turns, on the data's rows and on variations of them."""
    begun, rng = time.monotonic(), np.random.default_rng(data.seed)
    real = rng.permutation(len(data.inputs))[:_MOST_ROWS]
    wanted, inputs, targets = min(len(real) * (1 + _MADE_UP_TIMES), _MOST_ROWS), list[Array](), list[Array]()
    # Real rows and made-up ones take turns, so that there are both when the time for this is up.
    pending = np.array_split(real, len(real) // _ROWS_AT_ONCE + 1)
    while sum(map(len, inputs)) < wanted and (not inputs or time.monotonic() - begun < _LABELING_PART * data.seconds):
        teacher = teachers[len(inputs) % len(teachers)]
        if pending and (len(inputs) % 3 == 0 or sum(map(len, [*inputs, *pending])) >= wanted):
            inputs.append(data.inputs[rows := pending.pop()])
            targets.append((1 - _TRUTH) * _answers(teacher(inputs[-1]), data) + _TRUTH * _truth(data, rows))
        else:
            inputs.append(_made_up(data, rng, min(_ROWS_AT_ONCE, wanted)))
            targets.append(_answers(teacher(inputs[-1]), data))
    inputs += [data.inputs[rows] for rows in pending]
    targets += [_truth(data, rows) for rows in pending]
    count = sum(map(len, inputs))
    student = RealMLP(**settings, epochs=max(1, min(_STEPS * 512 // count, 30)))  # type: ignore[arg-type]
    data = replace(data, inputs=np.concatenate(inputs), targets=np.concatenate(targets).astype(np.float32))
    student.fit(replace(data, validation=None, seconds=data.seconds - (time.monotonic() - begun)))
    return student


def _made_up(data: TrainingData, rng: np.random.Generator, count: int) -> Array:
    """Return rows of which some cells are another row's, and whose numbers lean a little toward a third's."""
    own, other, third = (data.inputs[rng.integers(len(data.inputs), size=count)] for _ in range(3))
    is_swapped = rng.random(own.shape, np.float32) < rng.random((count, 1), np.float32) * _MOST_SWAPPED
    rows: Array = np.where(is_swapped, other, own)
    numbers = rows.shape[1] - len(data.categories)
    # A column of few values, such as a flag or an hour, keeps to them.
    is_smooth = np.array([len(np.unique(column)) > count**0.5 for column in own[:, :numbers].T], bool)
    leaning = rng.standard_normal((count, numbers), np.float32) * rng.random((count, 1), np.float32) * _NOISE
    rows[:, :numbers] += (third - rows)[:, :numbers] * leaning * is_smooth
    return rows


def _answers(outputs: Array, data: TrainingData) -> Array:
    if data.problem.target == "quantity":
        return outputs
    others = np.logaddexp(0, outputs)
    if data.problem.target == "class":
        others = np.logaddexp.reduce(outputs, 1, keepdims=True)
    probabilities: Array = np.exp(outputs - others)
    return probabilities


def _truth(data: TrainingData, rows: Array) -> Array:
    targets = data.targets[rows].reshape(len(rows), -1)
    return targets == np.arange(data.output_size or 2) if data.problem.target == "class" else targets
