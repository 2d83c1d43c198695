"""Cutting a data set in two, the same way in every step and task."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

TRAIN_PORTION = 0.9  # when no validation split is given
NON_TEST_PORTION = 0.8  # when no test split is given


def cut(indices: Indices, labels: NDArray[Any] | None, portion: float) -> tuple[Indices, Indices]:
    """Return floor(portion * n) of the indices and the rest, each class in proportion.

    Smaller portions are subsets of larger ones, so what validates one step never trained an earlier, smaller one.
    """
    # RandomState's stream is frozen across NumPy versions, unlike Generator's.
    order = indices[np.random.RandomState(0).permutation(len(indices))]
    if labels is not None:
        _, classes, counts = np.unique(labels[order], return_inverse=True, return_counts=True)
        by_class = np.argsort(classes, kind="stable")
        place_in_class = np.empty(len(order))
        place_in_class[by_class] = np.arange(len(order)) - np.repeat(np.cumsum(counts) - counts, counts)
        order = order[np.argsort((place_in_class + 0.5) / counts[classes], kind="stable")]
    first = math.floor(portion * len(order) + 1e-9)  # 0.29 * 100 falls just short of 29
    return np.sort(order[:first]), np.sort(order[first:])
