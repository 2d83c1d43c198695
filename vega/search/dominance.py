"""Pareto ranking of rows of costs, in which lower is better."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from vega.report.ranking import costs as costs_of
from vega.report.ranking import pareto_front
from vega.report.records import Objectives, TrialRecord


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


def best_trials(
    trials: Sequence[TrialRecord], objectives: Objectives, constraints: Sequence[str], count: int
) -> list[TrialRecord]:
    """Return up to `count` finished trials, front by front, and of the last front those that lie furthest apart."""
    chosen: list[TrialRecord] = []
    while len(chosen) < count and (front := pareto_front(trials, objectives, constraints)):
        spread = best_first(np.array([costs_of(trial.performance, objectives) for trial in front]), count - len(chosen))
        chosen += [front[index] for index in sorted(spread)]
        taken = {trial.id for trial in front}
        trials = [trial for trial in trials if trial.id not in taken]
    return chosen
