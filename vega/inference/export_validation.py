"""The validation data on which each exported file is compared with the model that it was made from."""

import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from vega.config.diagnostics import Diagnostics, raising
from vega.config.node import Node, typed
from vega.datasets.dense.source import DenseSource
from vega.datasets.loader import Loader
from vega.datasets.loaders import make_loader
from vega.datasets.splits import Part, Split
from vega.datasets.tables.table import EncodedTable
from vega.errors import InputError
from vega.inference.export_folder import own_section
from vega.inference.onnx_tables import as_in_file, file_inputs
from vega.models.base import Array, Inputs, Predict
from vega.models.network import as_arrays
from vega.networks.layers import DataShape
from vega.problems.choice import PROBLEM_KEY, stored_problem
from vega.report.models import Model
from vega.report.ranking import known_direction
from vega.report.records import Metrics
from vega.seeding import PrivateRandomness
from vega.trainer.batches import first_items, split_batch
from vega.trainer.cache import Cache
from vega.trainer.dry_run import shape_of
from vega.trainer.estimator import Evaluation, evaluate
from vega.trainer.job import Role
from vega.trainer.lineage import seen_splits
from vega.trainer.network_plan import NetworkPlan
from vega.trainer.planning import plan_trial
from vega.trainer.trial_config import Candidate, resolve

_CALIBRATION_ITEMS, _RAW_IMAGES = 512, 3
_MOST_AT_ONCE, _TEXTS_AT_ONCE, _FINE_TUNING_BATCH = 256, 4, 32
_MOST_VALUES_AT_ONCE = 2**19  # a CPU is slower with many large images at once, whose activations fill fresh memory
_FEWEST_ITEMS = 16


def plan_scoring(section: Node, hps: dict[str, Any], diagnostics: Diagnostics) -> NetworkPlan | None:
    """Plan the dataset and metrics for scoring an export, from the step that trained a model with these `hps`."""
    section = own_section(section, hps)
    metric = typed(section["trainer"])["metric"]
    reduced = Node({"dataset": section["dataset"], "trainer": Node({"metric": metric} if metric.given else {})})
    own = Candidate.of("model", {key: value for key, value in hps.items() if key.startswith("dataset")}, {})
    plan = plan_trial(resolve(reduced, replace(own, desc=None), Role.EVALUATE), diagnostics)
    return plan if isinstance(plan, NetworkPlan) else None


def plan_for_model(section: Node, model: Model) -> NetworkPlan:
    """Plan a step's dataset and metrics for a trained model, whose data is prepared as it was in training."""
    with raising() as diagnostics:
        if plan := plan_scoring(section, model.hps, diagnostics):
            fitted = model.fitted_to.get("preprocessing", {})
            plan = replace(plan, data=plan.data.for_model(fitted, diagnostics, keep_transforms=True))
    assert plan is not None
    return plan


class ExportValidator:
    """Scores a model and its exported files on the same items. Data of another shape or other classes is refused."""

    def __init__(self, section: Node, model: Model, most_items: int, is_end_to_end: bool = False) -> None:
        self.is_end_to_end = is_end_to_end
        plan = plan_for_model(section, model)
        self._plan, self._data, self._most_items = plan, plan.open_data(Cache()), most_items
        self._require_same_data(model)
        sample = split_batch(make_loader(self._data.train, training=False).sample())[0]
        self.sample, self.one_item = as_arrays(sample), as_arrays(first_items(sample, 1))
        self.problem = stored_problem(self.fitted_to(model))
        self.seen = seen_splits(model.fitted_to, self._data)  # the held-out splits that the model was trained on
        self.main_metric, declared = next(iter(plan.new_metrics().directions().items()))
        self.direction = declared or known_direction(self.main_metric)

    def _require_same_data(self, model: Model) -> None:
        trained, found = DataShape.from_json(model.fitted_to), shape_of(self._data)
        if model.fitted_to and trained != found:
            raise InputError(f"the model was trained on data of {trained.to_json()}, but this has {found.to_json()}")
        classes = model.fitted_to.get("preprocessing", {}).get("classes")
        if classes and classes != self._data.preprocessing.get("classes", classes):
            raise InputError("this data has other classes than the model was trained on")

    def fitted_to(self, model: Model) -> dict[str, Any]:
        """Return a model's `fitted_to` (data shape, problem and preprocessing), with gaps filled from this data."""
        preprocessing = self._data.preprocessing | model.fitted_to.get("preprocessing", {})
        problem = {PROBLEM_KEY: stated.to_json()} if (stated := self._data.plan.problem) else {}
        return shape_of(self._data).to_json() | problem | model.fitted_to | {"preprocessing": preprocessing}

    def evaluate(self, predict: Predict, raw: bool = False) -> Evaluation:
        """Run a model or an ONNX file on the validation items, and score it. With `raw` it gets raw items."""
        return evaluate(predict, self._items(raw), self._data, self._plan.new_metrics())

    def fit_into(self, seconds: float, predict: Predict) -> None:
        """From now on evaluate on fewer items, if `predict` would take longer than this for all of them."""
        each = math.inf
        for inputs, _ in itertools.islice(self._items(raw=False), 2):  # the first may include a warm-up
            begun = time.perf_counter()
            outputs = predict(as_arrays(inputs))
            each = min(each, (time.perf_counter() - begun) / len(outputs))
        if each * min(self._most_items, len(self._data.val)) > seconds:
            self._most_items = min(self._most_items, max(int(seconds / each), _FEWEST_ITEMS))

    def raw_images(self) -> list[Array]:
        """Return a few validation images of one of our dense datasets, as bytes of (row, column, channel)."""
        part = self._data.val.parts[0]
        assert isinstance(part.source, DenseSource)
        return [part.source.raw(int(position))[0] for position in part.indices[:_RAW_IMAGES]]

    def score(self, predict: Predict, split: str) -> Metrics:
        """Return the metrics of a model or an ONNX file on the whole of the split `val` or `test`."""
        batches = map(split_batch, make_loader(getattr(self._data, split), training=False))
        return evaluate(predict, batches, self._data, self._plan.new_metrics()).metrics

    def calibration_inputs(self, most: int = _CALIBRATION_ITEMS) -> Iterator[Inputs]:
        """Yield unaugmented training items for calibrating int8, so that validation stays a fair check."""
        split = Split(self._data.train.parts, self._data.val.plan)
        return (as_arrays(inputs) for inputs, _ in self._batches(split, most, at_once=32))

    def fine_tuning_loader(self, seed: int) -> Loader:
        """Return the training items, augmented, in batches so small that a few seconds make many steps."""
        split = self._data.train
        size = min(split.plan.settings.batch_size, _FINE_TUNING_BATCH)
        plan = replace(split.plan, settings=replace(split.plan.settings, batch_size=size, shuffle=True))
        return make_loader(Split(split.parts, plan), training=True, seed=seed)

    def _items(self, raw: bool) -> Iterator[tuple[Any, Any]]:
        split = self._data.val
        if isinstance(split.parts[0].source, EncodedTable) and (raw or self.is_end_to_end):
            return self._rows(split.parts[0], raw)
        if raw:  # without transforms, a loader only scales the bytes to floats
            split = Split(split.parts, replace(split.plan, planned_transforms=()))
        at_once, values = _MOST_AT_ONCE, self.one_item.size if isinstance(self.one_item, np.ndarray) else 0
        while at_once > 2 and at_once * values > _MOST_VALUES_AT_ONCE:
            at_once //= 2
        batches = self._batches(split, self._most_items, at_once)
        if raw:
            return ((images.mul(255).round().to(torch.uint8).movedim(1, 3), targets) for images, targets in batches)
        return batches

    def _rows(self, part: Part, raw: bool) -> Iterator[tuple[Any, Any]]:
        """Yield a table's rows as an end-to-end file takes them, or else encoded from just those values."""
        source = part.source
        assert isinstance(source, EncodedTable)
        chosen = np.sort(np.random.RandomState(0).permutation(part.indices)[: self._most_items])
        at_once = _TEXTS_AT_ONCE if source.texts else _MOST_AT_ONCE
        for rows in np.split(chosen, range(at_once, len(chosen), at_once)):
            columns, table = {name: cells.gather(rows) for name, cells in source.columns.items()}, source.table
            yield file_inputs(table, columns) if raw else table.encode(as_in_file(table, columns)), source.targets[rows]

    def _batches(self, split: Split, most: int, at_once: int) -> Iterator[tuple[Any, Any]]:
        """Yield the same batches each time. A subset is drawn at random, since data often comes sorted by class."""
        size = min(split.plan.settings.batch_size, at_once, most)
        settings = replace(split.plan.settings, batch_size=size, shuffle=True, drop_last=False)
        loader = make_loader(Split(split.parts, replace(split.plan, settings=settings)), training=len(split) > most)
        with PrivateRandomness(0).active():
            yield from map(split_batch, itertools.islice(loader, math.ceil(most / size)))
