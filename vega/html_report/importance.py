"""Hyperparameter importance for the HTML report. It uses only NumPy, since more imports would cost a run a second."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from vega.report.mean_ranks import mean_ranks
from vega.report.ranking import is_finite
from vega.report.records import TrialRecord
from vega.report.text import shown_hps

Matrix = NDArray[np.float64]
FEWEST_TRIALS = 8
_MOST_TRIALS, _MOST_PARAMETERS, _MOST_CHOICES = 1500, 30, 12
_TRIALS_A_POWER = 40
_RIDGE = 1.0


def importances(trials: Sequence[TrialRecord], metric: str) -> dict[str, float]:
    """Return each hyperparameter's importance, highest first: the R² lost without it in a regression on the ranking.

    The ridge regression is scored by leave-one-out cross-validation, so a parameter that only fits noise gets 0.
    """
    trials = trials[:: math.ceil(len(trials) / _MOST_TRIALS)] if trials else trials
    if len(trials) < FEWEST_TRIALS:
        return {}
    target = _ranks(np.array([trial.performance[metric] for trial in trials], float))
    samples = [shown_hps(trial.hps) for trial in trials]
    names = dict.fromkeys(name for sample in samples for name in sample)
    blocks = {name: _columns([sample.get(name) for sample in samples]) for name in names}
    blocks = {name: block for name, block in blocks.items() if block.any()}
    if not blocks or not target.any():
        return {}
    alone = {name: _predicted([block], target) for name, block in blocks.items()}
    # Few trials can only weigh a few parameters against each other.
    most = min(_MOST_PARAMETERS, max(len(trials) // 5, 2))
    kept = sorted(alone, key=alone.__getitem__, reverse=True)[:most]
    whole = _predicted([blocks[name] for name in kept], target)
    found = {name: whole - _predicted([blocks[other] for other in kept if other != name], target) for name in kept}
    shares = {name: min(max(found.get(name, 0.0), 0.0), max(whole, 0.0)) for name in blocks}
    return dict(sorted(shares.items(), key=lambda item: -item[1]))


def _ranks(values: Matrix) -> Matrix:
    """Return the values' ranks, scaled to run from -1 to 1. Equal values have equal ranks."""
    return (2 * mean_ranks(values) - 1) / len(values) - 1


def _columns(values: Sequence[object]) -> Matrix:
    """Encode a hyperparameter's values as features: polynomials of the rank for numbers, and one-hot otherwise."""
    present = np.array([value is not None for value in values])
    given = [value for value in values if value is not None]
    if given and all(map(is_finite, given)):
        ranks = np.zeros(len(values))
        ranks[present] = _ranks(np.array(given, float))
        powers = min(len(set(given)) - 1, 2 + len(values) // _TRIALS_A_POWER, 6)
        columns = np.column_stack([np.polynomial.legendre.legvander(ranks, powers)[:, 1:], present])
    else:
        texts = np.array([repr(value) for value in values])
        columns = np.column_stack([texts == text for text, _ in Counter(texts).most_common(_MOST_CHOICES)])
    columns = columns[:, np.ptp(columns.astype(float), axis=0) > 0]
    centred: Matrix = columns - columns.mean(0)
    return centred


def _predicted(blocks: list[Matrix], target: Matrix) -> float:
    """Return the share of the variance that ridge regression predicts, leaving out one trial at a time."""
    count = len(target)
    inputs = np.column_stack([np.empty((count, 0)), *blocks])
    solved = np.linalg.solve(inputs.T @ inputs + _RIDGE * np.eye(inputs.shape[1]), inputs.T)
    leverage = np.einsum("ij,ji->i", inputs, solved) + 1 / count
    errors = (target - inputs @ (solved @ target)) / (1 - leverage)
    return float(1 - (errors**2).sum() / ((target * count / (count - 1)) ** 2).sum())
