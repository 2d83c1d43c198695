"""The contract suites for fitted models and problem types."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from vega.config.node import Node
from vega.inference.export_validation import ExportValidator
from vega.inference.stored_model import StoredModel, load_fitted
from vega.models.base import FittedModel
from vega.models.onnx_runner import OnnxRunner
from vega.problems.base import Target
from vega.problems.choice import stored_problem
from vega.report.models import Model
from vega.storage.layout import TaskFolder, weights_name
from vega.testing.trainers import STEP, finished, one_trial


class _TrainsAModel:
    """Trains the small model that a suite examines."""

    desc: Mapping[str, Any]
    dataset: Mapping[str, Any]
    trainer: Mapping[str, Any]

    def train(self, folder: Path, **changes: object) -> tuple[Model, FittedModel, ExportValidator]:
        """Run one trial, and return its record, the model as loaded from its file, and its validation data."""
        section = {"dataset": self.dataset, "model": {"model_desc": self.desc}, "trainer": {**self.trainer, **changes}}
        result = finished(one_trial(section, folder=folder)[0])
        weights = TaskFolder(folder).trial(STEP, 1) / weights_name(1)
        desc = dict(self.desc)
        model = Model(id=1, desc=desc, performance=result.performance, weights=weights, fitted_to=result.fitted_to)
        return model, load_fitted(StoredModel.of(model)), ExportValidator(Node.of(section), model, 10_000)


class ModelContract(_TrainsAModel):
    """The tests that a model must pass. Set `desc` to a small one, and `dataset` unless it takes 8 x 8 gray images."""

    dataset: Mapping[str, Any] = {"type": "Digits"}
    trainer: Mapping[str, Any] = {}
    exports = True  # false to skip the ONNX test

    def test_the_loaded_model_scores_and_costs_what_its_trial_recorded(self, tmp_path: Path) -> None:
        model, fitted, data = self.train(tmp_path)
        for name, value in (data.evaluate(fitted.predict).metrics | fitted.cost()).items():
            np.testing.assert_allclose(value, model.performance[name], 1e-4, err_msg=f"{name} differs once loaded")

    def test_the_same_seed_gives_the_same_model(self, tmp_path: Path) -> None:
        (_, first, data), (_, again, _) = self.train(tmp_path / "first"), self.train(tmp_path / "again")
        np.testing.assert_array_equal(first.predict(data.sample), again.predict(data.sample), "it must use its seed")

    def test_it_saves_what_it_has_loaded_and_treats_each_item_alone(self, tmp_path: Path) -> None:
        _, fitted, data = self.train(tmp_path)
        outputs = fitted.predict(data.sample)
        fitted.save(tmp_path / "copy.safetensors")
        fitted.load(tmp_path / "copy.safetensors")
        np.testing.assert_allclose(fitted.predict(data.one_item), outputs[:1], rtol=1e-3, atol=1e-4)

    def test_its_onnx_file_gives_the_same_outputs(self, tmp_path: Path) -> None:
        if not self.exports:
            pytest.skip("the model has no ONNX form")
        _, fitted, data = self.train(tmp_path)
        fitted.to_onnx(path := tmp_path / "model.onnx", data.sample)
        found, wanted = data.evaluate(OnnxRunner(path).predict), data.evaluate(fitted.predict)
        np.testing.assert_allclose(found.outputs, wanted.outputs, rtol=1e-3, atol=1e-3)


class ProblemContract(_TrainsAModel):
    """The tests that a problem type must pass. Set `dataset` to a section that names it, and `desc` if no MLP fits."""

    desc: Mapping[str, Any] = {"type": "MLP"}
    trainer: Mapping[str, Any] = {"epochs": 4, "optimizer": {"params": {"lr": 0.01}}}

    def test_its_own_loss_improves_its_own_main_metric(self, tmp_path: Path) -> None:
        trained, _, data = self.train(tmp_path / "trained")
        untrained = self.train(tmp_path / "untrained", epochs=1, optimizer={"params": {"lr": 0.0}})[0]
        gain = trained.performance[data.main_metric] - untrained.performance[data.main_metric]
        assert data.direction is not None, "the main metric must say whether it is to be low or high"
        assert gain > 0 if data.direction == "max" else gain < 0, "the loss must improve the main metric"

    def test_the_stored_problem_decodes_each_item_alone(self, tmp_path: Path) -> None:
        model, fitted, data = self.train(tmp_path, epochs=1)
        problem, target = stored_problem(model.fitted_to), Target.of(model.fitted_to)
        outputs = data.evaluate(fitted.predict).outputs.double().numpy()
        columns, last = problem.decode(outputs, target, True), problem.decode(outputs[-1:], target, True)
        assert "prediction" in columns
        assert "input" not in columns, "that column names the item"
        assert {len(column) for column in columns.values()} == {len(outputs)}
        in_batch = {name: list(column[-1:]) for name, column in columns.items()}
        alone = {name: list(column) for name, column in last.items()}
        np.testing.assert_equal(in_batch, alone, "an item's prediction must not depend on its batch")
        assert all(isinstance(line, str) for line in problem.panel(target).values())
