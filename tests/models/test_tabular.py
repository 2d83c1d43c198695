"""The built-in estimators for tables: what they learn, what their graphs compute, and their limits."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch
from helpers import open_data

from vega.models.base import TrainingData
from vega.models.graph import graph_of
from vega.models.tabular.catboost import CatBoost
from vega.models.tabular.features import Features
from vega.models.tabular.lightgbm import LightGBM
from vega.models.tabular.linear import LinearModel
from vega.models.tabular.minilm import Encoder, MiniLM
from vega.models.tabular.mlp import RealMLP, TabM
from vega.problems.builtin import Classification, MultiLabel, Regression
from vega.testing import ModelContract
from vega.trainer.dry_run import shape_of
from vega.trainer.folds import Folds

QUICK = {
    LightGBM: {"rounds": 80},
    CatBoost: {"rounds": 40, "depth": 3},
    LinearModel: {"knots": 2},
    RealMLP: {"epochs": 20, "width": 24, "depth": 2},
    TabM: {"epochs": 20, "width": 24, "members": 3, "dropout": 0.05},
}
each_learner = pytest.mark.parametrize("learner", QUICK, ids=lambda learner: learner.__name__)


def made_up(kind, rows=600):
    """Two numbers that matter and a category that does, with a third of the rows to validate."""
    rng = np.random.default_rng(0)
    inputs = np.column_stack([rng.normal(size=(rows, 3)), rng.integers(5, size=rows)]).astype(np.float32)
    score = inputs[:, 0] - inputs[:, 1] + np.array([0, 2, -2, 1, -1])[inputs[:, 3].astype(int)]
    problem, size, targets = {
        "two": (Classification(), 2, (score > 0).astype(np.int64)),
        "three": (Classification(), 3, np.digitize(score, [-1, 1])),
        "labels": (MultiLabel(), 2, np.column_stack([score > 0, inputs[:, 0] > 0]).astype(np.float32)),
        "number": (Regression(), 1, (score / 2).astype(np.float32)),
    }[kind]
    cut = rows * 2 // 3
    return TrainingData(inputs[:cut], targets[:cut], problem, size, (5,), 0, (inputs[cut:], targets[cut:]))


def fitted(learner, data, **settings):
    (model := learner(**QUICK.get(learner, {}) | settings)).fit(data)
    return model


def quality(model, data):
    inputs, targets = data.validation
    outputs = model.predict(inputs)
    assert outputs.shape == (len(inputs), data.output_size)
    if data.problem.target == "quantity":
        return 1 - np.mean((outputs[:, 0] - targets) ** 2) / targets.var()
    return np.mean((outputs.argmax(1) if data.problem.target == "class" else outputs > 0) == targets)


class _OnATable(ModelContract):
    dataset = {"type": "Table", "data_path": "t.csv", "target": "y"}

    @pytest.fixture(autouse=True)
    def _table(self):
        data = made_up("three", 150)
        pl.DataFrame({"a": data.inputs[:, 0], "c": ["ab"[n % 2] for n in range(100)], "y": data.targets}).write_csv(
            "t.csv"
        )


class TestLightGBM(_OnATable):
    desc = {"type": "LightGBM", "rounds": 5}


class TestCatBoost(_OnATable):
    desc = {"type": "CatBoost", "rounds": 5}


class TestLinearModel(_OnATable):
    desc = {"type": "LinearModel", "knots": 1}


class TestTabM(_OnATable):
    desc = {"type": "TabM", "epochs": 1, "width": 8, "dropout": 0.1}


@each_learner
@pytest.mark.parametrize("kind", ["two", "three", "labels", "number"])
def test_each_learns_each_kind_of_target(learner, kind):
    data = made_up(kind)
    assert quality(fitted(learner, data), data) > 0.8


@each_learner
@pytest.mark.parametrize("loss", ["poisson", "absolute"])
def test_another_loss_still_answers_on_the_targets_scale(learner, loss):
    data = made_up("number")
    assert quality(fitted(learner, data, loss=loss), data) > 0.65


@each_learner
def test_a_class_that_no_training_row_has_is_never_the_answer(learner):
    data = made_up("three")
    inputs, targets = data.validation
    data = replace(data, targets=data.targets + (data.targets > 0), output_size=4)
    data = replace(data, validation=(inputs, np.append(1, (targets + (targets > 0))[1:])))
    model = fitted(learner, data)
    assert 1 not in model.predict(inputs).argmax(1)
    assert quality(model, data) > 0.8


@each_learner
def test_it_keeps_to_its_size_and_gives_a_model_with_no_time_at_all(learner):
    data, ample = made_up("three"), {"rounds": 300} if learner in (LightGBM, CatBoost) else {}
    ample |= {"width": 128, "epochs": 1} if learner in (RealMLP, TabM) else {}
    assert graph_of(fitted(learner, data, max_bytes=4000, **ample).write, [4]).ByteSize() <= 4000
    assert fitted(learner, data, max_parameters=200, **ample).cost()["parameters"] <= 200
    assert np.isfinite(fitted(learner, replace(data, seconds=0.0)).predict(data.inputs)).all()


@pytest.mark.parametrize("kind", ["three", "number"])
def test_the_graphs_of_trees_give_the_libraries_own_outputs(kind, monkeypatch):
    import catboost
    import lightgbm

    data, theirs = made_up(kind), {}
    to_string, save = lightgbm.Booster.model_to_string, catboost.CatBoost.save_model
    monkeypatch.setattr(lightgbm.Booster, "model_to_string", lambda *a: theirs.setdefault("text", to_string(*a)))
    monkeypatch.setattr(
        catboost.CatBoost, "save_model", lambda *a, **k: save(theirs.setdefault("model", a[0]), *a[1:], **k)
    )
    leafwise, oblivious, inputs = fitted(LightGBM, data), fitted(CatBoost, data, depth=5), data.validation[0]
    features = leafwise.features.of(inputs)
    wanted = lightgbm.Booster(model_str=theirs["text"]).predict(features, raw_score=True)
    np.testing.assert_allclose(leafwise.predict(inputs), wanted.reshape(len(inputs), -1), atol=1e-5)
    wanted = theirs["model"].predict(features, "RawFormulaVal")
    np.testing.assert_allclose(oblivious.predict(inputs), wanted.reshape(len(inputs), -1), atol=5e-3)  # in float16


def test_boosting_stops_early_on_noise_and_a_refit_copies_its_length():
    data = made_up("number")
    noise = replace(data, targets=np.random.default_rng(1).permutation(data.targets))
    first = fitted(LightGBM, noise, rounds=3000)
    assert first.state["rounds"] < 100
    again = fitted(LightGBM, replace(data, validation=None, like=first), rounds=3000)
    assert again.state["rounds"] == first.state["rounds"]


def test_a_rows_own_target_never_reaches_its_statistics():
    rng = np.random.default_rng(0)
    codes, targets = np.arange(2000, dtype=np.float32)[:, None] // 2, rng.normal(size=2000).astype(np.float32)
    features, values = Features.fit(TrainingData(codes, targets, Regression(), 1, (1000,), 0), 16, True)
    assert abs(np.corrcoef(values[:, 0], targets)[0, 1]) < 0.1
    assert np.corrcoef(features.of(codes)[:, 0], targets)[0, 1] > 0.6


def texts(vocabulary, rows=240):
    """Only the order of two words tells the class."""
    rng, fillers = np.random.default_rng(0), ["today", "here", "again", "café", "so", "then"]
    is_odd = np.arange(rows) % 2
    cells = [f"{rng.choice(fillers)} {['Dog bites man', 'man bites dog'][odd]} {rng.choice(fillers)}" for odd in is_odd]
    pl.DataFrame({"note": cells, "x": rng.normal(size=rows), "y": is_odd}).write_csv("t.csv")
    data = open_data({"type": "Table", "data_path": "t.csv", "target": "y", "text": "note", "vocabulary": vocabulary})
    return Folds.of(data, shape_of(data), Classification(), 0).fold(0)


def test_a_linear_model_reads_pairs_of_words():
    data = texts("learned")
    assert quality(fitted(LinearModel, data), data) == 1
    small = fitted(LinearModel, data, max_bytes=2500)
    assert quality(small, data) == 1
    assert graph_of(small.write, data.inputs.shape[1:]).ByteSize() <= 2500


@pytest.mark.slow
def test_the_transformer_has_its_public_weights_learns_word_order_and_keeps_to_a_size():
    from vega.datasets.tables.text import pretrained_vocabulary, token_ids

    cells = pl.Series(["A man is eating food.", "A man eats a meal.", "The stock market fell sharply on Monday."])
    with torch.no_grad():
        vectors = Encoder(6, 16)(torch.from_numpy(token_ids(cells, pretrained_vocabulary(), 16)))
    alike, unlike = torch.cosine_similarity(vectors[:1], vectors[1:])
    assert alike > 0.75 > 0.15 > unlike

    data = texts("pretrained")
    model = fitted(MiniLM, data, max_bytes=6_000_000, epochs=2, rate=5e-4)
    assert 5_500_000 < graph_of(model.write, data.inputs.shape[1:]).ByteSize() <= 6_000_000
    assert quality(model, data) == 1
    np.testing.assert_allclose(model.predict(data.inputs[:1]), model.predict(data.inputs)[:1], atol=1e-3)


def test_a_network_resolves_the_rare_values_of_a_column_that_is_mostly_zero():
    rng = np.random.default_rng(0)
    amounts = rng.integers(1, 9, 3000) * (rng.random(3000) < 0.1)
    inputs, targets = amounts[:, None].astype(np.float32), (amounts % 2).astype(np.float32)
    data = TrainingData(inputs[:2000], targets[:2000], Regression(), 1, (), 0, (inputs[2000:], targets[2000:]))
    assert quality(fitted(RealMLP, data), data) > 0.95
