"""Vega's classes for writing, loading and scoring a network, and for getting its data outside a trainer."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from vega.config.attributes import Config
from vega.config.diagnostics import raising
from vega.config.node import Node, Origin, typed
from vega.datasets.base import SPLITS
from vega.datasets.items import standalone_loader
from vega.datasets.loaders import make_loader
from vega.datasets.plan import plan_data
from vega.datasets.splits import Data, SourceCache
from vega.errors import InputError
from vega.inference.stored_model import StoredModel, load_module
from vega.networks.assembly import build_alone
from vega.registry.scope import running_scope
from vega.report.models import FITTED_KEY, Model
from vega.report.ranking import known_direction
from vega.trainer.metrics import MetricSet
from vega.trainer.pacing import Metered
from vega.trainer.parts import plan_metrics


class Module(nn.Module):
    """A network that runs its children in the order of their assignment, unless it defines `call`."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__()

    def forward(self, *args: object, **kwargs: object) -> Any:
        return self.call(*args, **kwargs)

    def call(self, inputs: Any) -> Any:
        """Compute the network's output. Vega's networks override this in place of `forward`."""
        for child in self.children():
            inputs = child(inputs)
        return inputs


class ModelZoo:
    """Builds networks from their descriptions, as Vega's class of this name does."""

    @staticmethod
    def get_model(
        model_desc: Mapping[str, object] | str | os.PathLike[str],
        pretrained_model_file: str | os.PathLike[str] | None = None,
        head: str | Sequence[str] | None = None,
    ) -> nn.Module:
        """Build the network that a description or its file gives. Weights whose names start with `head` are skipped."""
        desc = Config(model_desc).to_dict()
        fitted_to = desc.pop(FITTED_KEY, None) or {}
        if pretrained_model_file is None:
            return build_alone(Node.of(desc, Origin(path="model_desc")), fitted_to)
        model = Model(id=0, desc=desc, fitted_to=fitted_to, weights=Path(pretrained_model_file))
        return load_module(StoredModel(model, "model_desc"), [head] if isinstance(head, str) else head or ()).train()


class Metrics(MetricSet):
    """Computes the metrics of a `metric` section or a list of them: by default the trainer's, or else accuracy."""

    def __init__(self, metric_cfg: object = None) -> None:
        if metric_cfg is None and (scope := running_scope()):
            metric_cfg = Node.of(scope.section)["trainer"]["metric"].plain()
        with raising() as diagnostics:
            node = Node.of(metric_cfg, Origin(path="metric"))
            parts = plan_metrics(node.items or (node,), diagnostics)
        super().__init__([part.build() for part in parts])

    @property
    def objectives(self) -> dict[str, str]:
        """Return "MIN" or "MAX" for each metric whose direction is known."""
        found = {name: declared or known_direction(name) for name, declared in self.directions().items()}
        return {name: way.upper() for name, way in found.items() if way}


class DataSplit:
    """One split of a dataset as a pipeline would make it, so that `val` is held out of the training data."""

    def __init__(self, section: Node, mode: str) -> None:
        if mode not in SPLITS:
            raise InputError(f"mode is {mode!r}; give one of {', '.join(SPLITS)}")
        with raising() as diagnostics:
            plan = plan_data(section, diagnostics)
        assert plan is not None
        data = Data(plan, SourceCache())
        self.mode, self.args, self.num_classes = mode, Config(plan.splits[mode].node.plain()), data.num_classes
        self._split = getattr(data, mode)

    def __len__(self) -> int:
        return len(self._split)

    @property
    def loader(self) -> Any:
        """Return a loader of the split's batches. In training, each pass has its own order and augmentation."""
        loader, passes = make_loader(self._split, training=self.mode == "train"), itertools.count()

        def next_pass(batches: Iterable[Any]) -> Iterator[Any]:
            loader.set_epoch(next(passes))
            return iter(batches)

        return Metered(loader, next_pass)


def get_dataset(name: str | None = None, mode: str = "train", **settings: object) -> DataSplit:
    """Open one split of the named dataset, or of the running step's. `settings` are keys of `dataset`."""
    origin = Origin("get_dataset")
    if name is not None:
        return DataSplit(Node.of({"type": name, **settings}, origin), mode)
    if (scope := running_scope()) is None or not scope.section.get("dataset"):
        raise InputError("no name was given, and no running step has a dataset")
    return DataSplit(typed(Node.of(scope.section["dataset"], origin)).merged(Node.of({mode: settings}, origin)), mode)


class Adapter:
    """Gives a data loader for a split from `get_dataset`, or for an instance of a user's dataset."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    @property
    def loader(self) -> Any:
        """Return a loader that follows the dataset's own batch size, shuffling and transforms."""
        return self.dataset.loader if isinstance(self.dataset, DataSplit) else standalone_loader(self.dataset)
