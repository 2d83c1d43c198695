"""Cutting a data set in two, the same way in every step and task."""

import math
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

TRAIN_PORTION = 0.9  # when no validation split is given
NON_TEST_PORTION = 0.8  # when no test split is given
_SPLIT_WORDS = {
    split: re.compile(f"({words})(set|data)?")
    for split, words in {
        "train": "train|training",
        "val": "val|valid|validation|dev|eval",
        "test": "test|testing",
    }.items()
}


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


def cut_groups(indices: Indices, groups: NDArray[Any], portion: float) -> tuple[Indices, Indices]:
    """As `cut`, but a group stays whole. With two groups or more, each side gets one."""
    _, member, sizes = np.unique(groups[indices], return_inverse=True, return_counts=True)
    place = np.random.RandomState(0).permutation(len(sizes))
    return _cut_runs(indices, place[member], portion)


def cut_in_time(indices: Indices, times: NDArray[Any], portion: float) -> tuple[Indices, Indices]:
    """Return the earlier items and the later. Those of one moment stay together."""
    return _cut_runs(indices, np.unique(times[indices], return_inverse=True)[1], portion)


def _cut_runs(indices: Indices, ranks: Indices, portion: float) -> tuple[Indices, Indices]:
    if not 0 < portion < 1:
        return (indices, indices[:0]) if portion else (indices[:0], indices)
    ends = np.cumsum(np.bincount(ranks))
    last = int(np.abs(ends[:-1] - portion * len(indices)).argmin()) if len(ends) > 1 else 0
    return indices[ranks <= last], indices[ranks > last]


def names_split(name: str, split: str) -> bool:
    """Tell whether a file's or folder's name has a word for this split, as `seg_train` has and `latest` has not."""
    return any(_SPLIT_WORDS[split].fullmatch(word) for word in re.findall("[a-z]+", name.lower()))
