"""95% confidence intervals for scores on test items. They stay wide where a class is tiny or there is no mistake."""

import math
from collections.abc import Sequence

from vega.report.item_results import ItemResults

Interval = tuple[float, float]
_TAIL, _DEVIATIONS = 0.025, 1.96
_RESAMPLES, _MOST_SCORES, _FEWEST_ITEMS = 200, 20_000, 200  # these bound the time that a bootstrap takes


def proportion_interval(correct: float, items: int) -> Interval:
    """Return the Clopper-Pearson interval for the fraction of items that are answered correctly."""
    return mean_recall_interval([correct], [items])


def mean_recall_interval(correct: Sequence[float], support: Sequence[int]) -> Interval:
    """Return an interval for the mean of the classes' recalls, which is balanced accuracy. Empty classes are left out.

    It extends Clopper-Pearson to items of unequal weight, and equals it for classes of equal size. The bootstrap and
    the normal approximation would both take a class with three items and no mistake for certain.
    """
    weights = [1 / items for items in support if items]
    right = [hits for hits, items in zip(correct, support, strict=True) if items]
    wrong = [items - hits for hits, items in zip(correct, support, strict=True) if items]
    return _lowest_share(right, wrong, weights), 1 - _lowest_share(wrong, right, weights)


def mean_ap_interval(value: float, results: ItemResults) -> Interval:
    """Return an approximate interval for a mean average precision: the wider of two on each side.

    The bootstrap over items sees that labels err together, but collapses without mistakes. Taking each label's average
    precision for a recall over its positive items does the opposite.
    """
    low, high = mean_recall_interval([value * count for count in results.support], results.support)
    margin = _DEVIATIONS * _bootstrap_deviation(results)
    return max(min(low, value - margin), 0.0), min(max(high, value + margin), 1.0)


def _bootstrap_deviation(results: ItemResults) -> float:
    """Return the standard error of the mean average precision, from a sample of the items and scaled to them all."""
    import numpy as np

    most = max(_MOST_SCORES // len(results.classes), _FEWEST_ITEMS)
    if not (sample := results.sample[:: max(math.ceil(len(results.sample) / most), 1)]):
        return 0.0
    scores = np.array([item.probabilities for item in sample])
    truth = np.zeros(scores.shape, bool)
    for row, item in enumerate(sample):
        truth[row, item.true] = True
    draws = np.random.default_rng(0).multinomial(len(sample), [1 / len(sample)] * len(sample), _RESAMPLES)
    totals, labels = np.zeros(_RESAMPLES), np.zeros(_RESAMPLES)
    for label in np.flatnonzero(truth.any(0)):
        order = np.argsort(-scores[:, label], kind="stable")
        ranked, is_positive = draws[:, order], truth[order, label]
        hits = ranked[:, is_positive]
        precisions = hits.cumsum(1) / np.maximum(ranked.cumsum(1)[:, is_positive], 1)
        totals += (precisions * hits).sum(1) / np.maximum(hits.sum(1), 1)
        labels += hits.any(1)
    means = totals[labels > 0] / labels[labels > 0]
    return float(means.std()) * math.sqrt(len(sample) / results.items) if len(means) else 0.0


def _lowest_share(counts: Sequence[float], others: Sequence[float], weights: Sequence[float]) -> float:
    """Return the lower bound of the weighted share of `counts`, as if one more of the heaviest items were an other."""
    from scipy.special import betaincinv

    if not any(counts):
        return 0.0
    shape, scale = _gamma(counts, weights)
    other_shape, other_scale = _gamma([*others, 1], [*weights, max(weights)])
    share = float(betaincinv(shape, other_shape, _TAIL))
    return scale * share / (scale * share + other_scale * (1 - share))


def _gamma(counts: Sequence[float], weights: Sequence[float]) -> tuple[float, float]:
    """Return the shape and scale of the gamma distribution with the mean and variance of a weighted sum of counts."""
    mean = sum(count * weight for count, weight in zip(counts, weights, strict=True))
    variance = sum(count * weight**2 for count, weight in zip(counts, weights, strict=True))
    return mean**2 / variance, variance / mean
