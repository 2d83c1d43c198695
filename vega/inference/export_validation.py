"""Running a model's forms side by side on its own validation data."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from vega.config.diagnostics import Diagnostics, raising
from vega.config.node import Node, typed
from vega.datasets.loaders import make_loader
from vega.datasets.splits import Split
from vega.errors import InputError
from vega.inference.export_folder import own_section
from vega.networks.layers import DataShape
from vega.problems.choice import stored_problem
from vega.report.models import Model
from vega.report.ranking import known_direction
from vega.report.records import Metrics
from vega.seeding import PrivateRandomness
from vega.trainer.batches import first_items, main_output, split_batch
from vega.trainer.cache import Cache
from vega.trainer.dry_run import shape_of
from vega.trainer.job import Role
from vega.trainer.latency import median_milliseconds
from vega.trainer.network_plan import NetworkPlan
from vega.trainer.planning import plan_trial
from vega.trainer.trial_config import Candidate, resolve

Forward = Callable[[Any], Any]
_CALIBRATION_ITEMS = 512
_MOST_AT_ONCE = 256


def plan_scoring(section: Node, hps: dict[str, Any], diagnostics: Diagnostics) -> NetworkPlan | None:
    """Plan the data and metrics alone, of the step that has trained a model with these hyperparameters."""
    section = own_section(section, hps)
    metric = typed(section["trainer"])["metric"]
    reduced = Node({"dataset": section["dataset"], "trainer": Node({"metric": metric} if metric.given else {})})
    own = Candidate.of("model", {key: value for key, value in hps.items() if key.startswith("dataset")}, {})
    plan = plan_trial(resolve(reduced, replace(own, desc=None), Role.EVALUATE), diagnostics)
    return plan if isinstance(plan, NetworkPlan) else None


@dataclass(frozen=True)
class Evaluation:
    outputs: Tensor
    metrics: Metrics


class ExportValidator:
    """Raises InputError if the data is not what the model was trained on."""

    def __init__(self, section: Node, model: Model, most_items: int) -> None:
        with raising() as diagnostics:
            if plan := plan_scoring(section, model.hps, diagnostics):
                fitted = model.fitted_to.get("preprocessing", {})
                plan = replace(plan, data=plan.data.for_model(fitted, diagnostics, keep_transforms=True))
        assert plan is not None
        self._plan, self._data, self._most_items = plan, plan.open_data(Cache()), most_items
        self._require_same_data(model)
        self.sample = split_batch(make_loader(self._data.train, training=False).sample())[0]
        self._problem = stored_problem(self.fitted_to(model))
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
        """A model from a user's own step or folder may not say, and then this data's holds."""
        preprocessing = self._data.preprocessing | model.fitted_to.get("preprocessing", {})
        return shape_of(self._data).to_json() | model.fitted_to | {"preprocessing": preprocessing}

    def prove(self, forward: Forward) -> Evaluation:
        metrics, outputs = self._plan.new_metrics(), []
        in_own_units = self._data.train.parts[0].source.in_own_units
        with torch.no_grad():
            for inputs, target in self._batches(self._data.val, self._most_items):
                outputs.append(main_output(forward(inputs)))
                metrics(in_own_units(outputs[-1]), in_own_units(target))
        return Evaluation(torch.cat(outputs), metrics.results)

    def calibration_inputs(self) -> Iterator[Any]:
        """Training items, so that validation stays a fair check, but made as validation's are."""
        split = Split(self._data.train.parts, self._data.val.plan)
        return (inputs for inputs, _ in self._batches(split, _CALIBRATION_ITEMS, at_once=32))

    @property
    def one_item(self) -> Any:
        return first_items(self.sample, 1)

    def latency(self, forward: Forward) -> float:
        item = self.one_item
        with torch.no_grad():
            return median_milliseconds(lambda: forward(item))

    def agreement(self, ours: Evaluation, theirs: Evaluation) -> dict[str, float]:
        found = {"largest_difference": float((ours.outputs - theirs.outputs).abs().max())}
        return found | self._problem.agreement(ours.outputs.numpy(), theirs.outputs.numpy())

    def _batches(self, split: Split, most: int, at_once: int = _MOST_AT_ONCE) -> Iterator[tuple[Any, Any]]:
        """The same ones each time. A part is drawn at random, since data often comes sorted by class."""
        size = min(split.plan.settings.batch_size, at_once, most)
        settings = replace(split.plan.settings, batch_size=size, shuffle=True, drop_last=False)
        loader = make_loader(Split(split.parts, replace(split.plan, settings=settings)), training=len(split) > most)
        with PrivateRandomness(0).active():
            yield from map(split_batch, itertools.islice(loader, math.ceil(most / size)))
