"""Unequal classes, refits, calibration, averaged weights, parameter groups, teachers and the results on items."""

import base64
import io
import math
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import digits, finished, one_trial, open_data, run, step_problems, trials, write
from PIL import Image
from sklearn import metrics as reference
from torch import nn

import vega
from vega.config.diagnostics import Diagnostics
from vega.config.node import Node
from vega.datasets.loaders import make_loader
from vega.errors import InputError
from vega.networks.assembly import build_alone
from vega.networks.layers import DataShape
from vega.networks.torch_folding import folded, folding_frozen_norms
from vega.problems.builtin import Classification, MultiLabel
from vega.report.item_results import read_item_results
from vega.report.models import Model
from vega.report.views import write_model_files
from vega.trainer.averaging import WeightAverage
from vega.trainer.builtin_metrics import BalancedAccuracy, BalancedLogLoss
from vega.trainer.calibration import TemperatureFit, output_weights
from vega.trainer.class_balance import BalancedSoftmaxLoss, labels_of
from vega.trainer.distillation import Distillation, StoredScores, Teacher
from vega.trainer.item_scoring import ItemRecorder
from vega.trainer.job import Role
from vega.trainer.lineage import lineage_in, seen_splits
from vega.trainer.parts import build_loss, build_optimizer, plan_loss, plan_optimizer
from vega.trainer.schedule import plan_schedule

NET = {"type": "ConvNet", "stages": 1, "widths": 8, "head": "flatten"}
QUICK = {"max_train_steps": 8, "optimizer": {"params": {"lr": 0.01}}}
STILL = {"max_train_steps": 1, "optimizer": {"type": "SGD", "params": {"lr": 0.0}}}
MLP = {"type": "MLP", "widths": 16, "batch_norm": False}


def train(folder, start=None, role=Role.TRAIN, desc=MLP, dataset=None, job=None, **trainer):
    """Run a trial, from a model if one is given, and return its model."""
    handed = {"weights": start.weights, "lineage": lineage_in(start.fitted_to)} if start else {}
    section = digits(desc=desc, dataset=dataset, **QUICK | trainer)
    result = finished(one_trial(section, role, folder=folder, **handed, **job or {})[0])
    weights = Path(folder, "workers/step/1/model_1.pth").absolute()
    return Model(id=1, desc=desc, performance=result.performance, weights=weights, fitted_to=result.fitted_to)


def outputs(model, split):
    inputs, targets = map(torch.cat, zip(*make_loader(split, training=False), strict=True))
    with torch.no_grad():
        return vega.load_model(model)(inputs), targets


def watch(**hooks):
    vega.ClassFactory.register_cls(type("Watch", (vega.Callback,), hooks), "trainer.callback")
    return {"callbacks": "Watch"}


def test_balanced_metrics_are_means_over_the_classes_that_occur():
    scores, classes = torch.randn(50, 5, generator=torch.manual_seed(0)), torch.tensor([0] * 40 + [1] * 7 + [4] * 3)
    accuracy, loss = BalancedAccuracy(), BalancedLogLoss()
    for metric in (accuracy, loss):
        for batch in zip(scores.split(16), classes.split(16), strict=True):
            metric(*batch)
    recall = reference.recall_score(classes, scores.argmax(1), labels=[0, 1, 4], average="macro")
    each = [nn.functional.cross_entropy(scores[classes == k], classes[classes == k]) for k in (0, 1, 4)]
    assert (accuracy.summary(), loss.summary()) == pytest.approx((recall, float(sum(each)) / 3))


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_balanced_softmax_is_least_at_the_balanced_posterior_and_smoothing_favors_no_class(smoothing):
    part = plan_loss(Node.of({"type": "BalancedSoftmaxLoss", "params": {"label_smoothing": smoothing}}), Diagnostics())
    loss = build_loss(part, np.repeat([0, 1, 2], [900, 99, 1]), 3, torch.device("cpu"))
    classes = torch.tensor([0] * 8 + [1] * 2)  # of ten items that look the same
    likelihoods = torch.tensor([0.8 / 0.9, 0.2 / 0.099, 0.0])
    best = ((1 - smoothing) * likelihoods + smoothing + 1e-9).log().requires_grad_()
    loss(best.expand(10, 3), classes).backward()
    assert best.grad.abs().max() < 1e-6


@pytest.mark.parametrize(("refit", "split"), [(False, "train"), (True, "refit"), ("all", "everything")])
def test_the_prior_and_the_batches_are_of_the_items_that_are_trained_on(refit, split):
    seen = []
    hooks = watch(before_train=lambda self, logs: seen.extend([self.trainer.loss, self.trainer.train_loader]))
    model = train("a", loss={"type": "BalancedSoftmaxLoss", "params": {"label_smoothing": 0.1}}, refit=refit, **hooks)
    data = open_data({"type": "Digits"})
    assert seen[0].counts.tolist() == np.bincount(labels_of(getattr(data, split))).tolist()
    assert len(seen[1]._split) == len(getattr(data, split))
    assert model.fitted_to["balanced"]
    assert ("test_accuracy" in model.performance) == (refit != "all")
    if not refit:
        (expected := BalancedLogLoss())(*outputs(model, data.val))
        assert model.performance["loss"] == pytest.approx(expected.summary(), rel=1e-5)


def register_points(name, splits, seed=0):
    @vega.ClassFactory.register("dataset", alias=name)
    class Points(torch.utils.data.TensorDataset):
        def __init__(self, mode):
            inputs = torch.randn(100, 4, generator=torch.Generator().manual_seed(seed + len(mode)))
            super().__init__(inputs, (inputs[:, 0] > 0).long())

    Points.splits = splits
    return {"type": name}


def test_no_later_trial_scores_items_that_the_weights_were_trained_on():
    def scored(model):
        return {name for name in model.performance if name.endswith("accuracy") and "top" not in name}

    carved, own = register_points("Carved", ("train",)), register_points("Own", ("train", "test"))
    first = train("a", dataset=carved, refit=True)
    assert scored(train("b", first, dataset=carved)) == {"test_accuracy"}
    last = train("c", first, dataset=carved, refit="all")
    assert seen_splits(last.fitted_to, open_data(carved)) == {"val", "test"}
    later = train("d", last, dataset=carved)
    assert scored(last) == scored(later) == scored(train("e", later, Role.EVALUATE, dataset=carved)) == set()
    assert read_item_results(later.weights.parent, 1) is None
    # The same training items with a test set of their own, and other items altogether.
    assert scored(train("f", last, Role.EVALUATE, dataset=own)) == {"test_accuracy"}
    assert scored(train("g", last, dataset=register_points("New", ("train",), 9))) == {"accuracy", "test_accuracy"}
    assert train("h", dataset=own, refit="all").performance == train("i", dataset=own, refit=True).performance


def test_a_pipeline_hands_on_the_origin_and_what_was_seen_and_says_so(inline):
    first = train("a")
    write_model_files(
        first.weights.parent, Model(**vars(first) | {"fitted_to": first.fitted_to | {"origin": {"name": "x"}}})
    )
    steps = [digits(desc=MLP, refit="all", calibrate=True, **QUICK), digits("BenchmarkPipeStep", MLP)]
    steps[0]["pipe_step"]["models_folder"] = str(first.weights.parent)
    warnings = step_problems(*steps, reads_data=True, severity="warning")
    assert "refitted on the test items, so this step gives no test scores" in str(warnings)
    write(refit=steps[0], score=steps[1])
    run()
    refitted, scored = (vega.report.models.read_models(Path("tasks/t/output", step))[0] for step in ("refit", "score"))
    assert lineage_in(scored.fitted_to) == lineage_in(refitted.fitted_to)
    assert scored.fitted_to["origin"] == {"name": "x"}
    assert scored.fitted_to.keys() >= {"seen", "temperature"}
    assert not any("accuracy" in name for name in trials(1)[0]["performance"])


def temperature(scores, targets, has_labels=False, is_balanced=False):
    fit = TemperatureFit(has_labels, is_balanced)
    for batch in zip(scores.split(700), targets.split(700), strict=True):
        fit(*batch)
    return fit.temperature()


def test_the_temperature_that_made_the_scores_is_found(monkeypatch):
    logits = 2 * torch.randn(6000, 4, generator=torch.manual_seed(0))
    classes = logits.softmax(1).multinomial(1)[:, 0]
    assert temperature(logits * 3, classes) == pytest.approx(3, rel=0.05)
    assert temperature(logits / 2, logits.sigmoid().bernoulli(), has_labels=True) == pytest.approx(0.5, rel=0.05)
    assert temperature(logits[:, :1] * 2, logits[:, 0].sigmoid().bernoulli().long()) == pytest.approx(2, rel=0.05)
    # Where one class is rare, only the balanced fit sees that these scores suit equally frequent classes.
    pair = logits[:, 0].sigmoid().bernoulli().long()
    kept = (pair == 0) | (torch.rand(6000) < 0.1)
    assert temperature(logits[kept, :1], pair[kept], is_balanced=True) == pytest.approx(1, rel=0.1)
    kept = torch.cat([torch.arange(6000), (pair == 1).nonzero()[:, 0], (pair == 1).nonzero()[:, 0]])
    shifted = logits[kept, :1] + 1
    assert temperature(shifted, pair[kept], is_balanced=True) > 1.2 * temperature(shifted, pair[kept])
    monkeypatch.setattr("vega.trainer.calibration._MOST_SCORES", 8000)
    assert temperature(logits * 3, classes) == temperature(logits[::4] * 3, classes[::4])


def test_a_few_items_without_a_mistake_give_no_certainty():
    classes = torch.arange(30) % 3
    scores = 3.0 * nn.functional.one_hot(classes)
    assert 0.9 < (scores / temperature(scores, classes)).softmax(1).max() < 31 / 32
    assert temperature(scores[:1], classes[:1]) < 2


def test_calibration_is_in_the_saved_weights_and_never_counts_twice():
    data, plain, scaled = open_data({"type": "Digits"}), train("plain"), train("scaled", calibrate=True)
    found = scaled.fitted_to["temperature"]
    assert found == pytest.approx(temperature(*outputs(plain, data.val)), rel=1e-3)
    assert found < 0.7
    assert scaled.performance["test_loss"] < plain.performance["test_loss"]
    on_test = temperature(*outputs(plain, data.test))
    refitted = train("a", scaled, refit=True, calibrate=True, **STILL)
    for model, expected in [
        (scaled, found),
        (refitted, found),
        (train("b", refitted, refit=True, calibrate=True, **STILL), found),  # with no unseen items left
        (train("c", refitted, refit="all", calibrate=True, **STILL), on_test),
        (train("d", scaled, Role.EVALUATE), found),
        (train("e", scaled, **STILL), 1),
    ]:
        assert model.fitted_to.get("temperature", 1) == pytest.approx(expected, rel=1e-3)
        torch.testing.assert_close(
            outputs(model, data.val)[0] * expected, outputs(plain, data.val)[0], atol=2e-3, rtol=0
        )


def test_what_cannot_be_done_is_refused_before_training():
    assert output_weights(nn.Sequential(nn.Conv2d(1, 3, 1), nn.AdaptiveAvgPool2d(1)), torch.ones(2, 1, 2, 2)) == [
        "0.weight",
        "0.bias",
    ]
    with pytest.raises(InputError, match="do not come straight from one"):
        output_weights(nn.Sequential(nn.Linear(2, 3), nn.LogSoftmax(1)), torch.ones(2, 2))
    for settings, message in [
        ({"refit": True, "calibrate": True}, "needs trained weights"),
        ({"refit": "everything"}, "refit"),
        ({"average_weights": 0.999}, "average_weights"),
        ({"optimizer": "LBFGS", "layer_lr_ratio": 0.1}, "cannot go with LBFGS"),
    ]:
        assert message in str(step_problems(digits(**settings)))


@pytest.mark.parametrize("steps", [60, 5000])
def test_the_averages_mean_age_is_the_same_fraction_of_any_training(steps):
    weights = {"step": torch.zeros(1), "count": torch.tensor(7)}
    average = WeightAverage(lambda: weights, 0.1)
    for _ in range(steps):
        weights["step"] += 1
        average.step()
    assert float(average.weights()["step"]) == pytest.approx(0.9 * steps, rel=0.015)
    assert average.weights()["count"] == 7


@pytest.mark.parametrize("refit", [False, True])
def test_the_average_is_validated_and_saved_but_not_trained_on(refit):
    states = []
    hooks = watch(
        after_train_step=lambda self, *_: states.append(
            {k: v.clone() for k, v in self.trainer.model.state_dict().items()}
        )
    )
    settings = {"desc": NET, "epochs": 2, "refit": refit, "max_train_steps": 4}
    model, plain = train("a", average_weights=0.25, **settings, **hooks), train("b", **settings)
    assert model.performance["train_loss"] == plain.performance["train_loss"]
    for name, value in torch.load(model.weights).items():
        if value.is_floating_point():
            expected = sum(state[name] * (n**3 - (n - 1) ** 3) / 8**3 for n, state in enumerate(states, 1))
            torch.testing.assert_close(value, expected)
    if not refit:
        assert model.performance["loss"] == train("c", model, Role.EVALUATE, desc=NET).performance["loss"]


@pytest.mark.parametrize("refit", [False, "all"])
def test_a_resumed_trial_equals_an_unbroken_one(refit):
    start = train("start", desc=NET, calibrate=True)
    settings = {"desc": NET, "epochs": 3, "refit": refit, "calibrate": True, "average_weights": 0.5}
    settings |= {"loss": "BalancedSoftmaxLoss", "layer_lr_ratio": 0.1, "decay_weights_only": True, "relative_lr": True}
    settings |= {"optimizer": "AdamW", "lr_scheduler": "OneCycleLR"}
    whole = train("whole", start, **settings)
    train("broken", start, job={"pause_at": 2}, **settings)
    resumed = train("broken", start, job={"attempt": 2}, **settings)
    assert (resumed.performance, resumed.fitted_to) == (whole.performance, whole.fitted_to)
    torch.testing.assert_close(torch.load(resumed.weights), torch.load(whole.weights), rtol=0, atol=0)


@pytest.mark.parametrize("depth", [3, 40])
@pytest.mark.parametrize("params", [{}, {"max_lr": 0.01}])
def test_rates_fall_geometrically_toward_the_input_and_only_weights_decay(depth, params):
    model = nn.Sequential(*(part for _ in range(depth) for part in (nn.Linear(2, 2), nn.BatchNorm1d(2))))
    part = plan_optimizer(Node.of({"type": "AdamW", "params": {"lr": 0.01, "weight_decay": 0.3}}), Diagnostics())
    optimizer = build_optimizer(part, model, layer_lr_ratio=0.04, decay_weights_only=True)
    plan_schedule(Node.of({"type": "OneCycleLR", "params": params}), Diagnostics()).build_scheduler(optimizer, 2, 5)
    groups = {weight: group for group in optimizer.param_groups for weight in group["params"]}
    rates = [groups[layer.weight]["max_lr"] for layer in model]
    assert rates[::2] == rates[1::2] == sorted(rates[::2])
    assert (rates[0], rates[-1]) == pytest.approx((0.0004, 0.01))
    assert rates[depth] == pytest.approx(0.002, rel=0.3)
    assert [groups[weight]["weight_decay"] for weight in model.parameters()] == [0.3, 0, 0, 0] * depth
    assert len(optimizer.param_groups) <= 16
    assert optimizer.defaults["fused"]


def test_relative_rates_go_with_the_size_of_each_kernel():
    model = nn.Sequential(*(nn.Conv2d(1, 1, 3) for _ in range(5)), nn.Linear(1, 1))
    for layer, size in zip(model, [0.025, 0.0, 0.21, 0.19, 1e-9, 5.0], strict=True):
        nn.init.constant_(layer.weight, -size)
    optimizer = build_optimizer(plan_optimizer(Node.of("AdamW"), Diagnostics()), model, relative_lr=True)
    rates = {weight: group["lr"] / 0.001 for group in optimizer.param_groups for weight in group["params"]}
    assert [rates[layer.weight] for layer in model] == pytest.approx([0.25, 1, 2, 2, 1 / 16, 1])
    assert {rates[layer.bias] for layer in model} == {1}
    assert len(optimizer.param_groups) == 4


def test_a_folded_copy_gives_the_same_outputs_and_leaves_the_original_alone():
    network = build_alone(Node.of({"type": "MobileNetV3Small", "width_mult": 0.25}), {})
    for norm in (part for part in network.modules() if isinstance(part, nn.BatchNorm2d)):
        norm.momentum = 1
    network(images := torch.randn(8, 3, 32, 32))
    copy = folded(network)
    assert network.training
    assert not any(isinstance(part, nn.BatchNorm2d) for part in copy.modules())
    assert any(isinstance(part, nn.Hardswish) and part.inplace for part in copy.modules())
    torch.testing.assert_close(copy(images), network.eval()(images), atol=1e-3, rtol=1e-3)
    with folding_frozen_norms(network.requires_grad_(False)):
        assert torch.equal(folded(network)(images), copy(images))
        before = network(images)
        network.load_state_dict({name: value * 0.9 for name, value in network.state_dict().items()})
        after = network(images)
    assert not torch.allclose(before, after, atol=1e-2)
    torch.testing.assert_close(after, network(images), atol=1e-3, rtol=1e-3)


def test_frozen_norms_are_folded_in_training_without_changing_the_result(monkeypatch):
    start, calls, batch_norm = train("start", desc=NET), [], nn.functional.batch_norm
    monkeypatch.setattr(nn.functional, "batch_norm", lambda *given: calls.append(1) or batch_norm(*given))
    section = digits(desc=NET, epochs=2, average_weights=True, **QUICK)
    section["model"]["freeze"] = True
    quick = finished(one_trial(section, folder="a", weights=start.weights)[0])
    fewer = len(calls)
    monkeypatch.setattr("vega.networks.torch_folding._can_fold", lambda *pair: False)
    plain = finished(one_trial(section, folder="b", weights=start.weights)[0])
    assert len(calls) - fewer >= fewer + 16
    assert quick.performance == pytest.approx(plain.performance, abs=1e-4)
    ours, theirs = (torch.load(f"{folder}/workers/step/1/model_1.pth") for folder in "ab")
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)


def test_a_teacher_gets_its_own_size_and_normalization_and_has_its_batch_norms_folded():
    def fitted(side, mean, std):
        transforms = [{"type": "Normalize", "mean": mean, "std": std}]
        return {"input_shape": [3, side, side], "num_classes": 2, "preprocessing": {"transforms": transforms}}

    desc = {"type": "ConvNet", "stages": 2, "widths": 8, "block": "residual", "head": "flatten"}
    own, students = fitted(16, [0.1, 0.2, 0.3], 0.5), fitted(8, 0.5, [0.2, 0.3, 0.4])
    original = build_alone(Node.of(desc), own)
    original(torch.randn(4, 3, 16, 16))  # which moves its running statistics
    torch.save(original.eval().state_dict(), "model_1.pth")
    write_model_files(Path(), Model(id=1, desc=desc, fitted_to=own))
    shape = DataShape.from_json(students)
    module, fitted_to = Distillation(teacher="model_1.pth").load_teacher(shape)
    assert not any(isinstance(part, nn.BatchNorm2d) for part in module.modules())
    pixels = torch.rand(2, 3, 8, 8)
    larger = nn.functional.interpolate(pixels, 16, mode="bilinear")
    expected = original((larger - torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1)) / 0.5)
    inputs = (pixels - 0.5) / torch.tensor([0.2, 0.3, 0.4]).view(3, 1, 1)
    (loss := BalancedSoftmaxLoss()).counts = torch.tensor([9.0, 1.0])
    for balanced, students_loss, prior in [(False, None, 1.0), (True, loss, 1.0), (False, loss, [0.9, 0.1])]:
        teacher = Teacher(module, fitted_to | {"balanced": balanced}, shape, students["preprocessing"])
        torch.testing.assert_close(teacher.scores(inputs, students_loss), expected - torch.tensor(prior).log())


@pytest.mark.parametrize("joined", [False, True])
def test_stored_scores_belong_to_the_items_of_each_batch(joined):
    data = open_data({"type": "Digits"})
    split = replace(data.train, parts=(*data.train.parts, *data.test.parts)) if joined else data.train
    tables = {part.source.digest: nn.functional.one_hot(part.source.targets).float() for part in split.parts}
    StoredScores(tables, is_balanced=True).write(Path("scores.pth"))
    scores, loader = StoredScores.read(Path("scores.pth")).of(split, None, "cpu"), make_loader(split, training=True)
    for inputs, targets in loader:
        assert torch.equal(scores[loader.items_in(inputs)].argmax(1), targets)
        assert loader.items_in(inputs.clone()) is None
    next(iter(tables.values()))[split.parts[0].indices[3]] = torch.nan
    assert StoredScores(tables, is_balanced=True).of(split, None, "cpu") is None


def test_a_teacher_that_a_hyperparameter_names_moves_with_its_task():
    teacher = train("before")
    write_model_files(teacher.weights.parent, teacher)
    shutil.move("before", "after")
    job = {"trial": 2, "hps": {"trainer.distill.teacher": "{local_base_path}/workers/step/1/model_1.pth"}}
    taught, told = train("after", job=job), train("b", distill={"teacher": "after/workers/step/1/model_1.pth"})
    assert taught.performance == told.performance != teacher.performance


def test_a_final_trial_stores_its_results_on_the_test_items():
    model, split = train("a"), open_data({"type": "Digits"}).test
    results, (scores, classes) = read_item_results(model.weights.parent, 1), outputs(model, split)
    matrix = np.diag(results.correct)
    for true, predicted, count in results.confusions:
        matrix[true, predicted] = count
    assert (matrix == reference.confusion_matrix(classes, scores.argmax(1))).all()
    assert (results.support, results.predicted) == (matrix.sum(1).tolist(), matrix.sum(0).tolist())
    assert [item.name for item in results.sample] == split.names()
    assert [item.probabilities[0] for item in results.sample] == pytest.approx(scores.softmax(1).amax(1), abs=1e-4)
    worst = (scores.amax(1) - scores.gather(1, classes[:, None])[:, 0]).argsort(descending=True)[:24].tolist()
    assert [mistake.name for mistake in results.mistakes] == [split.names()[place] for place in worst]
    thumbnail = np.array(Image.open(io.BytesIO(base64.b64decode(results.mistakes[0].thumbnail))), float)
    image = split.parts[0].source.read(torch.tensor([split.parts[0].indices[worst[0]]]))[0, 0].numpy()
    assert np.abs(thumbnail - image).mean() < 6
    assert read_item_results(train("b", role=Role.SEARCH).weights.parent, 1) is None


def test_results_on_labels_are_exact_though_only_a_sample_of_the_items_is_kept(monkeypatch):
    monkeypatch.setattr("vega.trainer.item_scoring._MOST_SAMPLED_PROBABILITIES", 30)
    split = open_data({"type": "Digits"}).test
    scores, labels = torch.randn(len(split), 3), torch.rand(len(split), 3).round()
    scores[5], labels[5] = torch.tensor([-9.0, 1.0, 1.0]), torch.tensor([1.0, 1.0, 0.0])
    for number, problem in enumerate([MultiLabel(), Classification()]):
        recorder = ItemRecorder(split, problem)
        for batch in zip(scores.split(50), labels.split(50), strict=True):
            recorder(*batch)
        recorder.store(Path(f"model_{number}.pth"), {})
    results = read_item_results(Path(), 0)
    precision, recall, *_ = reference.precision_recall_fscore_support(labels, scores > 0)
    assert np.divide(results.correct, results.predicted) == pytest.approx(precision)
    assert np.divide(results.correct, results.support) == pytest.approx(recall)
    assert [item.name for item in results.sample] == split.names()[:: math.ceil(len(split) / 10)]
    assert (results.mistakes[0].true, results.mistakes[0].predicted, results.mistakes[0].probability) == (
        [0, 1],
        [1, 2],
        0.9999,
    )
    assert read_item_results(Path(), 1) is None  # these targets are not classes
