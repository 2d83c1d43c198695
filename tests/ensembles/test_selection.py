"""Choosing, calibrating and judging a blend of held-out outputs."""

import numpy as np
import pytest
from sklearn import metrics

from vega.ensembles.assessing import Assessor
from vega.ensembles.selection import Selector
from vega.problems.base import Target


def two_classes(rows, shift=0.0):
    """Return calibrated logits of (item, class), and the classes."""
    rng = np.random.default_rng(0)
    logits = rng.normal(shift, 1.5, rows)
    return np.column_stack([0 * logits, logits]).astype(np.float32), (logits + rng.logistic(size=rows) > 0).astype(int)


def test_models_that_err_differently_share_the_blend_and_a_bad_one_is_left_out():
    rng = np.random.default_rng(0)
    true = rng.normal(size=4000).astype(np.float32)
    errors = rng.normal(size=(3, 4000)) * [[1], [2**0.5], [20]]
    outputs = (true + errors)[..., None].astype(np.float32)
    blend = Selector("quantity", "rmse").choose(outputs, true)
    np.testing.assert_allclose(blend.weights, [2 / 3, 1 / 3, 0], atol=0.05)  # by the inverse of their variances
    assert Selector("quantity", "rmse").choose(outputs, true, lambda chosen: 0 not in chosen).members == [1]


def test_an_overconfident_model_is_calibrated():
    logits, classes = two_classes(20_000)
    assert Selector("class", "auc").choose(2 * logits[None], classes).weights == pytest.approx([0.5], rel=0.08)


@pytest.mark.parametrize(
    ("metric", "score"), [("f1", metrics.f1_score), ("balanced_accuracy", metrics.balanced_accuracy_score)]
)
def test_the_likeliest_class_is_the_best_answer_for_the_metric(metric, score):
    logits, classes = two_classes(8000, shift=-3)
    blend = Selector("class", metric).choose(logits[None], classes)
    best = max(score(classes, logits[:, 1] > cut) for cut in np.linspace(-4, 1, 21))
    assert (
        score(classes, blend.applied(logits[None]).argmax(1)) > best - 0.015 > score(classes, logits.argmax(1)) + 0.05
    )
    assert 0.05 < blend.threshold < 0.3


def test_choosing_among_useless_models_does_not_flatter_the_score():
    rng = np.random.default_rng(0)
    outputs, classes = rng.normal(size=(40, 200, 2)).astype(np.float32), rng.integers(2, size=200)
    selector = Selector("class", "auc")
    flattered, honest = selector.choose(outputs, classes).applied(outputs), selector.cross_fitted(outputs, classes)
    assert metrics.roc_auc_score(classes, np.diff(flattered)) > 0.62 > metrics.roc_auc_score(classes, np.diff(honest))


def test_an_interval_has_the_usual_width_and_the_curves_are_those_of_the_outputs():
    logits, classes = two_classes(5000)

    def log_loss(outputs, targets):
        return float(np.mean(np.logaddexp.reduce(outputs, 1) - outputs[np.arange(len(targets)), targets]))

    found = Assessor(Selector("class", "log_loss"), log_loss, Target()).assess(logits, classes, classes, split="test")
    error = np.logaddexp(0, logits[:, 1] * (1 - 2 * classes)).std() / 5000**0.5
    assert np.diff(found.interval)[0] == pytest.approx(2 * 1.96 * error, rel=0.25)
    assert found.baseline == pytest.approx(np.log(2), abs=1e-3)
    assert metrics.auc(*np.transpose(found.roc)) == pytest.approx(
        metrics.roc_auc_score(classes, logits[:, 1]), abs=2e-3
    )
    np.testing.assert_allclose(*np.transpose(found.calibration), atol=0.06)
