"""Scoring the pruned forms of a user's module on the step's data, and measuring their real ONNX files."""

import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from vega.compression.pruner import Pruner, Selection, distortion, outputs_of
from vega.datasets.loaders import make_loader
from vega.datasets.splits import Data, Split
from vega.datasets.tensors import to_device
from vega.inference.onnx_outputs import drift
from vega.inference.traced_files import CALIBRATION_ITEMS, TracedFiles, card_bytes, trace
from vega.models.base import Inputs
from vega.models.network import Network, as_arrays
from vega.networks.assembly import call, evaluating
from vega.networks.folding import Form
from vega.networks.layers import DataShape
from vega.problems.base import ProblemType
from vega.report.records import Metrics
from vega.trainer.batches import batch_length, first_items, split_batch
from vega.trainer.evaluator import model_size
from vega.trainer.spec import TrainingSpec

_MOST_AT_ONCE, _MOST_SCORED, _DRIFT_ITEMS = 32, 1024, 128
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Measured:
    """One pruned network with its validation scores and costs, and the form of the file that was measured."""

    selection: Selection
    performance: Metrics
    form: Form
    distortion: float  # of its outputs, as a share of the variance of the whole network's


class ShippedCosts:
    """Gives a search its batches, and the scores and files of its pruned networks."""

    def __init__(
        self, plan: TrainingSpec, data: Data, pruner: Pruner, problem: ProblemType, fitted_to: dict[str, Any]
    ) -> None:
        assert plan.trial_config.desc is not None
        self._plan, self._data, self._pruner, self._problem = plan, data, pruner, problem
        self._desc, self._fitted_to = plan.trial_config.desc, fitted_to
        self._device = next(pruner.module.parameters()).device
        self._latest: dict[Selection, TracedFiles] = {}

    def batches(self, split: str, items: int, seed: int = 0) -> Iterator[Any]:
        """Yield about so many random items of `train` or `val`, without the transforms that augment, in batches."""
        own = Split(getattr(self._data, split).parts, self._data.val.plan)
        size = min(own.plan.settings.batch_size, _MOST_AT_ONCE, items)
        settings = replace(own.plan.settings, batch_size=size, shuffle=True, drop_last=False)
        shuffled = Split(own.parts, replace(own.plan, settings=settings))
        loader = make_loader(shuffled, training=len(own) > items, seed=seed, device=self._device)
        return itertools.islice(loader, math.ceil(items / size))

    def inputs(self, split: str, items: int, seed: int = 0) -> Iterator[Any]:
        """Yield the inputs of `batches`."""
        return (split_batch(batch)[0] for batch in self.batches(split, items, seed))

    def _arrays(self, split: str, items: int) -> list[Inputs]:
        return [as_arrays(to_device(inputs, _CPU)) for inputs in self.inputs(split, items)]

    @cached_property
    def pass_seconds(self) -> float:
        """The time for one item of a batch through the whole network."""
        inputs, seconds = next(self.inputs("train", 8)), []
        for _ in range(2):
            begun = time.monotonic()
            outputs_of(self._pruner.module, [inputs]).cpu()
            seconds.append(time.monotonic() - begun)
        return max(min(seconds), 1e-6) / batch_length(inputs)

    @cached_property
    def _calibration(self) -> list[Inputs]:
        return self._arrays("train", CALIBRATION_ITEMS // 4)  # enough for a size and a time

    @cached_property
    def _held_out(self) -> list[Inputs]:
        return self._arrays("val", 4)

    def files(self, selection: Selection) -> TracedFiles:
        """Return a selection's files. Only the whole network's and the latest other one's are kept."""
        if selection not in self._latest:
            network = Network(self._desc, self._fitted_to, self._pruner.cut(selection).cpu())
            sample = as_arrays(split_batch(make_loader(self._data.train, training=False).sample())[0])
            graph, further = trace(network, sample, self._held_out[0]), card_bytes(self._desc.plain(), self._fitted_to)
            self._latest = {key: files for key, files in self._latest.items() if key == self._pruner.whole}
            self._latest[selection] = TracedFiles(graph, lambda: self._calibration, first_items(sample, 1), further)
        return self._latest[selection]

    def drift(self, selection: Selection, form: Form) -> float:
        """Return how far a form changes a network's answers."""
        files, batches = self.files(selection), self._arrays("val", _DRIFT_ITEMS)
        return drift(self._problem, files.outputs(form, batches), files.outputs("float32", batches))

    def measure(self, selection: Selection, form: Form) -> Measured:
        """Score a pruned network as it is, in floats, and measure its file."""
        module, metrics = self._pruner.cut(selection), self._plan.new_metrics(with_evaluator=True)
        in_own_units = self._data.train.parts[0].source.in_own_units
        metrics.reset()
        with evaluating(module):
            for batch in self.batches("val", _MOST_SCORED):
                inputs, targets = split_batch(batch)
                metrics(in_own_units(call(module, inputs)), in_own_units(targets))
        sizes, files = model_size(module, None, DataShape(), first_items(batch, 2), set())[0], self.files(selection)
        costs = {"file_bytes": files.size(form), "file_latency": files.latency(form)}
        inputs = list(self.inputs("val", _DRIFT_ITEMS // 2))
        change = distortion(outputs_of(module, inputs), outputs_of(self._pruner.module, inputs))
        return Measured(selection, metrics.results | sizes | costs, form, change * (selection != self._pruner.whole))
