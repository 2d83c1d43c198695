"""The intervals on test figures hold the true value about 95 times in 100, also where simple ones do not."""

import numpy as np
import pytest
from scipy.stats import binomtest

from vega.report.intervals import mean_ap_interval, mean_recall_interval, proportion_interval
from vega.report.item_results import Item, ItemResults


@pytest.mark.parametrize(("correct", "items"), [(0, 7), (1, 1), (20, 20), (331, 367)])
def test_a_proportion_has_the_exact_interval(correct, items):
    assert proportion_interval(correct, items) == pytest.approx(tuple(binomtest(correct, items).proportion_ci()))


def test_classes_of_one_size_count_as_one_sample_and_empty_ones_do_not_count():
    assert mean_recall_interval([9, 0, 4, 10], [10, 0, 10, 10]) == pytest.approx(proportion_interval(23, 30))


def test_a_tiny_class_without_a_mistake_is_not_taken_for_certain():
    low, high = mean_recall_interval([3, 500], [3, 500])
    assert low < (proportion_interval(3, 3)[0] + 1) / 2
    assert high == 1


@pytest.mark.parametrize(
    ("support", "recalls", "widest"),
    [
        ([3, 100, 100, 100, 100, 100], [0.6, 1, 1, 1, 1, 1], 0.3),
        ([12, 9, 6, 3, 10, 95], [0.7, 0.95, 0.8, 0.9, 0.6, 0.98], 0.3),
        ([2] * 136, [0.9, 0.5] * 68, 0.12),
        ([1, 1, 40], [0.5, 0.9, 0.9], 0.95),
    ],
)
def test_the_interval_of_balanced_accuracy_covers_the_truth(support, recalls, widest):
    draws = np.random.default_rng(0).binomial(support, recalls, (400, len(support)))
    low, high = np.array([mean_recall_interval(hits, support) for hits in draws.tolist()]).T
    assert ((low <= np.mean(recalls)) & (np.mean(recalls) <= high)).mean() >= 0.94
    assert (high - low).mean() < widest


def labeled(rng, count, separation=1.5):
    """Six labels that mostly apply together and err together, with their mean average precision."""

    def noise():
        return 0.95 * rng.normal(size=(count, 1)) + 0.3 * rng.normal(size=(count, 6))

    truth = noise() > 0.5
    scores = separation * truth + noise()
    ranked = np.take_along_axis(truth, np.argsort(-scores, 0), 0)
    precisions = ranked.cumsum(0) / np.arange(1, count + 1)[:, None]
    value = ((precisions * ranked).sum(0) / ranked.sum(0)).mean()
    sample = [Item("", np.flatnonzero(row).tolist(), [], own) for row, own in zip(truth, scores.tolist(), strict=True)]
    counts = dict.fromkeys(("support", "predicted", "correct"), truth.sum(0).tolist())
    empty = {"confusions": [], "mistakes": []}
    return value, ItemResults(target="labels", items=count, classes=list("abcdef"), sample=sample, **counts, **empty)


def test_the_interval_of_mean_ap_covers_the_truth_when_labels_err_together_and_has_a_width_without_mistakes():
    rng = np.random.default_rng(0)
    truth = labeled(rng, 20_000)[0]
    low, high = np.array([mean_ap_interval(*labeled(rng, 150)) for _ in range(60)]).T
    assert ((low <= truth) & (truth <= high)).mean() >= 0.88
    assert (high - low).mean() < 0.3
    value, results = labeled(rng, 40, separation=100)
    assert (value, mean_ap_interval(value, results)[0] < 0.97) == (1, True)
