"""Cutting items in two, so that groups stay whole and each side gets its share of every class."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vega.datasets.base import FIRST, data_preparation

Indices = NDArray[np.int64]


def first_part(count: int, portion: float, labels: NDArray[Any] | None, groups: Indices | None) -> NDArray[np.bool_]:
    """Mark floor(portion * count) items, or as near to that as whole groups allow. The choice is always the same.

    `labels` holds each item's class, or a row of zeros and ones. The part is the start of one fixed order of the
    groups, so that a smaller portion is a subset of a larger one.
    """
    member = np.arange(count) if groups is None else np.unique(groups, return_inverse=True)[1]
    sizes = np.bincount(member)
    # RandomState's stream is frozen across NumPy versions, unlike Generator's.
    order = np.random.RandomState(0).permutation(len(sizes))
    if labels is not None and count:
        items, classes = _memberships(labels)
        order = _spread(order, _strata(member[items], classes)[order], sizes[order])
        if data_preparation() != FIRST:
            order = _every_class_first(order, member[items], classes)
    wanted = math.floor(portion * count + 1e-9)  # 0.29 * 100 falls just short of 29
    taken = int(np.abs(np.cumsum([0, *sizes[order].tolist()]) - wanted).argmin())
    if 0 < wanted < count and len(sizes) > 1:  # large groups must not leave a side empty
        taken = min(max(taken, 1), len(sizes) - 1)
    return np.isin(member, order[:taken])


def connected(count: int, first: Indices, second: Indices) -> Indices:
    """Return for each of `count` items the lowest item that a chain of the pairs (first[i], second[i]) links it to."""
    roots = np.arange(count)
    while (roots[first] != roots[second]).any():
        ends = roots[first], roots[second]
        np.minimum.at(roots, np.maximum(*ends), np.minimum(*ends))
        while (roots[roots] != roots).any():
            roots = roots[roots]
    return roots


def first_equal(values: NDArray[Any]) -> Indices:
    """Return for each value the position at which it first occurs."""
    _, firsts, inverse = np.unique(values, return_index=True, return_inverse=True)
    return firsts[inverse]


def _memberships(labels: NDArray[Any]) -> tuple[Indices, Indices]:
    """Return each pair of an item and a class that it has. Having none of several labels counts as a class."""
    if labels.ndim == 1:
        return np.arange(len(labels)), np.unique(labels, return_inverse=True)[1]
    items, classes = np.nonzero(np.column_stack([labels, ~labels.any(1)]))
    return items, classes


def _strata(groups: Indices, classes: Indices) -> Indices:
    """Return for each group the class of which it holds the largest share, since that class depends most on it."""
    totals = np.bincount(classes)
    pairs, counts = np.unique(groups * len(totals) + classes, return_counts=True)
    groups, classes = np.divmod(pairs, len(totals))
    largest_first = np.lexsort((-counts / totals[classes], groups))
    return classes[largest_first][np.unique(groups[largest_first], return_index=True)[1]]


def _spread(order: Indices, strata: Indices, sizes: Indices) -> Indices:
    """Reorder groups so that each stratum is spread evenly from the start to the end."""
    totals, by_stratum = np.bincount(strata, sizes), np.argsort(strata, kind="stable")
    ends = np.empty(len(order))
    ends[by_stratum] = np.cumsum(sizes[by_stratum]) - (np.cumsum(totals) - totals)[strata[by_stratum]]
    return order[np.argsort((ends - sizes / 2) / totals[strata], kind="stable")]


def _every_class_first(order: Indices, groups: Indices, classes: Indices) -> Indices:
    """Move the earliest group of each class to the front, so that even a small portion trains on every class."""
    earliest = np.full(classes.max() + 1, len(order))
    np.minimum.at(earliest, classes, np.argsort(order)[groups])
    return order[np.argsort(~np.isin(np.arange(len(order)), earliest), kind="stable")]
