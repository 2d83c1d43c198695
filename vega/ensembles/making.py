"""From a step's input models to one stored and assessed ensemble."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vega.config.limits import Limits
from vega.config.node import Node
from vega.datasets.loaders import make_loader
from vega.datasets.splits import Split
from vega.datasets.tables.table import EncodedTable
from vega.ensembles.assessing import Assessor
from vega.ensembles.building import Builder, Built
from vega.ensembles.candidates import Candidates, Cost
from vega.ensembles.selection import Selector
from vega.inference.export_folder import MODEL_FIELDS
from vega.inference.export_validation import plan_for_model
from vega.inference.shipping import LATENCY_MARGIN, Shipment
from vega.models.base import Array
from vega.models.network import as_arrays
from vega.networks.layers import DataShape
from vega.problems.base import Target
from vega.problems.choice import stored_problem
from vega.report.assessment import assessment_name
from vega.report.models import Model
from vega.report.records import Metrics
from vega.storage.layout import weights_name
from vega.trainer.batches import split_batch
from vega.trainer.cache import Cache
from vega.trainer.estimator import evaluate
from vega.trainer.folds import Folds
from vega.trainer.item_scoring import ItemRecorder
from vega.trainer.lineage import BALANCED, LINEAGE_KEYS, ORIGIN, after_training, has_seen, seen_splits
from vega.trainer.metrics import MetricSet

_CARD_BYTES_A_MEMBER = 300  # in a file that holds the whole card
_LEAST_BYTES, _MOST_BYTES = 3e6, 30e6  # of a file under no limits
_BYTES_A_SECOND = 2.5e6  # that saving and exporting get through
_CLOSING_SECONDS, _IMPORTANCE_SECONDS = 1.0, 1.5


@dataclass(kw_only=True)
class EnsembleMaker:
    """Makes an ensemble of models that take the same inputs, on the data of the step `section`."""

    models: Sequence[Model]
    section: Node
    metric: str
    limits: Limits
    end_to_end: bool  # whether the limits are on such a file
    refits: bool
    distills: bool
    seed: int
    seconds_left: Callable[[], float]
    test_seconds: float  # that scoring the test split is expected to take

    def __post_init__(self) -> None:
        self._first = first = self.models[0]
        self._plan = plan_for_model(self.section, first)
        self._data = self._plan.open_data(Cache())
        self._problem, self._shape = stored_problem(first.fitted_to), DataShape.from_json(first.fitted_to)
        self._selector = Selector(self._problem.target, self.metric)

    def make(self, model_id: int, folder: Path) -> tuple[Model, list[str]]:
        """Write the ensemble's weights and assessment into a folder. Return it, and lines that say what was decided."""
        candidates = Candidates.of(self.models, self._data, self._read_folds)
        usual_bytes = min(max(self._spare_seconds() * _BYTES_A_SECOND / (1 + self.refits), _LEAST_BYTES), _MOST_BYTES)
        exporting = min(self.limits.size or math.inf, usual_bytes) / _BYTES_A_SECOND
        built = Builder(
            candidates=candidates,
            selector=self._selector,
            data_shape=self._shape.to_json(),
            room=self._room(),
            usual_bytes=usual_bytes,
            refits=self.refits,
            distills=self.distills,
            seconds_left=lambda: self._spare_seconds() - exporting - _IMPORTANCE_SECONDS / 2,
        ).build()
        folder.mkdir(parents=True, exist_ok=True)
        built.ensemble.save(weights := folder / weights_name(model_id))
        fitted_to = self._fitted_to(built)
        performance = self._assess(candidates, built, weights, fitted_to, assessment_name(model_id))
        performance |= built.ensemble.cost()
        hps = {key: value for key, value in self._first.hps.items() if key.startswith("dataset")}
        parts: dict[str, Any] = {"desc": built.desc, "hps": hps, "performance": performance, "fitted_to": fitted_to}
        return Model(id=model_id, weights=weights, **parts), built.notes

    def _spare_seconds(self) -> float:
        return self.seconds_left() - _CLOSING_SECONDS - self.test_seconds

    def _read_folds(self) -> Folds:
        return Folds.of(self._data, self._shape, self._problem, self.seed)

    def _room(self) -> Cost:
        """Return what the limits leave for the models, beside the preprocessing and the metadata."""
        limits, stored = self.limits, {name: getattr(self._first, name) for name in MODEL_FIELDS}
        room = Cost(limits.parameters or math.inf)
        if limits.size or limits.latency:
            origin = next(({ORIGIN: own} for model in self.models if (own := model.fitted_to.get(ORIGIN))), {})
            shipment = Shipment.of(stored | {"fitted_to": self._first.fitted_to | origin}, self.end_to_end)
            card = 0 if self.end_to_end else _CARD_BYTES_A_MEMBER * len(self.models)
            bias = np.float32().nbytes * (self._shape.num_classes or 1)
            room = replace(room, bytes=(limits.size or math.inf) - shipment.further_bytes - card - bias)
            if limits.latency:
                room = replace(room, latency=limits.latency * LATENCY_MARGIN - shipment.further_latency())
        return room

    def _fitted_to(self, built: Built) -> dict[str, Any]:
        members = [model for model in self.models if model.id in built.shares] or self.models  # or else its teachers
        seen = {split for model in members for split in seen_splits(model.fitted_to, self._data)}
        origin = next(({ORIGIN: own} for model in members if (own := model.fitted_to.get(ORIGIN))), {})
        fitted_to = {key: value for key, value in self._first.fitted_to.items() if key not in LINEAGE_KEYS}
        fitted_to |= after_training(origin, self._data, sorted(seen | ({"val"} if built.has_refitted else set())))
        plugged_in = {tuple(entry) for model in members for entry in model.fitted_to.get("plugged_in", ())}
        fitted_to |= {"plugged_in": sorted(map(list, plugged_in))} if plugged_in else {}
        return fitted_to | ({BALANCED: True} if self.metric == "balanced_accuracy" else {})

    def _scores(self, outputs: Array, targets: Array, metrics: MetricSet | None = None) -> Metrics:
        batch = outputs, torch.from_numpy(np.ascontiguousarray(targets))
        return evaluate(np.asarray, [batch], self._data, metrics or self._plan.new_metrics()).metrics

    @cached_property
    def _main_metric(self) -> MetricSet:
        sets = (MetricSet([part.build()]) for part in self._plan.metric_parts)
        return next((each for each in sets if self.metric in each.directions()), self._plan.new_metrics())

    def _score(self, outputs: Array, targets: Array) -> float:
        return float(self._scores(outputs, targets, self._main_metric)[self.metric])

    def _assess(
        self, candidates: Candidates, built: Built, weights: Path, fitted_to: dict[str, Any], name: str
    ) -> Metrics:
        """Score the ensemble, and store what the report shows of it: on the test items, if there are any."""
        (part,), count, folds = candidates.split.parts, len(built.outputs), candidates.folds
        split = replace(candidates.split, parts=(replace(part, indices=part.indices[:count]),))
        outputs, targets = built.outputs, candidates.targets[:count]
        kind = "cross-validated" if folds and count > len(folds.rows[0][1]) else "validation"
        performance = self._scores(outputs, targets)
        if self._data.has_test and not has_seen(fitted_to, self._data, "test"):
            split, kind = self._data.test, "test"
            outputs, targets = _outputs_on(split, built.ensemble.predict)
            performance |= {f"test_{metric}": value for metric, value in self._scores(outputs, targets).items()}
        (recorder := ItemRecorder(split, self._problem))(torch.from_numpy(outputs), torch.from_numpy(targets))
        recorder.store(weights, fitted_to)
        assessor = Assessor(self._selector, self._score, Target.of(fitted_to))
        importances: dict[str, float] = {}
        if folds and isinstance(source := part.source, EncodedTable):
            rows, seconds = folds.rows[0][1], min(self._spare_seconds() + self.test_seconds, _IMPORTANCE_SECONDS)
            held_out = folds.everything.inputs[rows], folds.everything.targets[rows]
            importances = assessor.importances(built.of_first_fold, *held_out, source.table.places(), seconds)
        more = {"split": kind, "importances": importances, "leaderboard": self._leaderboard(candidates, built)}
        assessor.assess(outputs, targets, candidates.targets, **more).write(weights.with_name(name))
        return performance

    def _leaderboard(self, candidates: Candidates, built: Built) -> list[dict[str, Any]]:
        return [
            {
                "id": each.model.id,
                "type": str(each.model.desc.get("type", "Sequential")),
                "score": self._score(outputs, candidates.targets),
                "folds": len(each.copies),
                "share": built.shares.get(each.model.id, 0.0),
                **vars(each.cost),
            }
            for each, outputs in zip(candidates.all, candidates.outputs, strict=True)
        ]


def _outputs_on(split: Split, predict: Callable[[Any], Array]) -> tuple[Array, Array]:
    batches = map(split_batch, make_loader(split, training=False))
    outputs, targets = zip(*((predict(as_arrays(inputs)), wanted) for inputs, wanted in batches), strict=True)
    return np.concatenate(outputs), torch.cat(targets).numpy()
