"""Pareto ranking of rows of costs, in which lower is better."""

import numpy as np
from numpy.typing import NDArray


def non_dominated(costs: NDArray[np.float64]) -> NDArray[np.int64]:
    """Return the indices of the rows that no other row beats, one of each group of equals."""
    left, front = np.lexsort(costs.T[::-1]), []
    while len(left):
        front.append(left[0])
        left = left[(costs[left] < costs[left[0]]).any(1)]
    return np.array(front, np.int64)


def best_first(costs: NDArray[np.float64], count: int) -> list[int]:
    """Return the indices of `count` rows in NSGA-II's order: front by front, and in each the least crowded first."""
    left, order = np.arange(len(costs)), list[int]()
    while len(left) and len(order) < count:
        front = left[non_dominated(costs[left])]
        room = np.zeros(len(front))
        for column in costs[front].T:
            ranks = np.argsort(column, kind="stable")
            room[ranks[1:-1]] += (column[ranks[2:]] - column[ranks[:-2]]) / (np.ptp(column) or 1)
            room[ranks[[0, -1]]] = np.inf
        order += front[np.argsort(-room, kind="stable")].tolist()
        left = np.setdiff1d(left, front)
    return order[:count]
