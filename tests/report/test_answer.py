"""The answer of a task: the file to ship, its costs against the limits, and its score."""

from pathlib import Path

import pytest
from helpers import digits, run, status, write
from recorded_fit import COSTS, FITTED, answer, write_fit
from scipy.stats import binomtest

from vega.report.intervals import mean_recall_interval
from vega.report.status import status_rows
from vega.report.text import show_hps

QUANTIZED = FITTED | {"quantization": {"form": "int8"}}


def test_a_model_that_trained_on_the_test_items_has_the_figures_of_the_one_before_and_says_so():
    write_fit(limits={"size": "500kB", "latency": "1ms"})
    assert answer().score.interval == pytest.approx(mean_recall_interval([45, 27, 3], [50, 30, 3]))
    assert answer().lines() == [
        "Ship this file: tasks/t/export/model.onnx",
        "  The model comes from the pretrained mobilenetv3_small_100, cut after block 8, and sees images at "
        "96 x 96 pixels. The file computes in int8.",
        "  Parameters 312,345, size 342 kB (within the limit of 500 kB), latency 1.25 ms (over the limit of 1 ms)",
        "  Test balanced accuracy 93.33% (95% interval 64.2% to 97.6%)",
        "  Measured on 83 test items. Each class counts equally, and the rarest has only 3. "
        "Always giving the same answer would score 33.33%.",
        "  The test figures are those of the model after the step 'train'. It then trained on the test items too, "
        "so none are left to score the final model on.",
        "  It began from the public weights timm/mobilenetv3_small_100.lamb_in1k at revision 0123456789ab "
        "(https://huggingface.co/timm/mobilenetv3_small_100.lamb_in1k), under the license apache-2.0.",
    ]


def test_a_quantization_after_the_last_score_is_named():
    seen = {"seen": {"test": "0"}}
    quantized = {"performance": COSTS | {"same_class": 0.98}, "fitted_to": QUANTIZED | seen}
    write_fit(later={"refit": {"performance": COSTS, "fitted_to": FITTED | seen}, "quantize": quantized})
    assert answer().score.step == "train"
    assert answer().caveat.endswith("it was quantized, which changed its answer on 2.0% of the items checked.")


def test_a_quantized_model_with_a_score_of_its_own_shows_that_with_an_interval_around_it():
    page = write_fit(later={"quantize": {"performance": {"test_balanced_accuracy": 0.5}, "fitted_to": QUANTIZED}})
    score = answer().score
    assert (score.value, score.step, answer().caveat) == (0.5, "quantize", None)
    assert 0.1 < score.interval[0] < 0.5 < score.interval[1] < 0.9
    assert "before the model was quantized" in page


@pytest.mark.usefixtures("inline")
def test_a_real_training_has_an_interval_with_or_without_its_results_by_item():
    write("", train=digits(epochs=1))
    accuracy, items = run().best.performance["test_accuracy"], status()["steps"][0]["samples"]["test"]
    wanted = pytest.approx(tuple(binomtest(round(accuracy * items), items).proportion_ci()))
    score = answer().score
    assert (score.value, score.items, score.interval) == (accuracy, items, wanted)
    assert score.baseline == max(score.results.support) / items
    Path("tasks/t/output/train/test_items_1.json").write_text("{")
    score = answer().score
    assert (score.items, score.interval, score.baseline, score.results) == (items, wanted, None, None)


@pytest.mark.usefixtures("inline")
def test_a_model_that_only_ever_trained_on_everything_has_no_figure():
    write("", train=digits(epochs=1, refit="all"))
    run()
    assert (answer().score, answer().file) == (None, None)
    assert "so it has no test figure" in Path("tasks/t/report.html").read_text()


def test_the_status_of_a_search_in_stages_lists_its_best_with_the_fine_tuned_first():
    write_fit()
    title, rows = status_rows(status()["steps"][0], 8)
    assert title == "The best 8 trials; --json has them all"
    assert [row["id"] for row in rows[:6]] == [1, 6, 5, 4, 3, 2]
    assert [row["status"] for row in rows] == ["finished, tuned", *["stopped, tuned"] * 5, *["stopped, probe"] * 2]


@pytest.mark.parametrize(
    "resize",
    [{"Resize": [8, 6]}, {"type": "Resize", "size": [8, 6]}, {"type": "Resize", "params": {"size": [8, 6]}}],
)
def test_a_list_of_transforms_is_shown_by_its_names(resize):
    hps = {"dataset.transforms": [resize, "ToTensor", {"type": "Normalize", "mean": [0.5]}]}
    assert show_hps(hps) == "dataset.transforms=Resize(8x6)>ToTensor>Normalize"
