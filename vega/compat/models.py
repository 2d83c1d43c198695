"""Vega's ways to write, load and score a network."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from vega.config.attributes import Config
from vega.config.findings import raising
from vega.config.node import Node, Origin
from vega.networks.assembly import build_alone
from vega.registry.scope import running_scope
from vega.report.directions import known_direction
from vega.report.models import FITTED_KEY, Model
from vega.results.saved import Saved, load_module
from vega.trainer.metrics import MetricSet
from vega.trainer.torch.plan import plan_metrics


class Module(nn.Module):
    """Its children run in the order of their assignment, unless it defines `call`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)

    def call(self, inputs: Any) -> Any:
        for child in self.children():
            inputs = child(inputs)
        return inputs


class ModelZoo:
    @staticmethod
    def get_model(
        model_desc: Mapping[str, Any] | str | os.PathLike[str],
        pretrained_model_file: str | os.PathLike[str] | None = None,
        head: str | Sequence[str] | None = None,
    ) -> nn.Module:
        """Build a description, or the file of one. Weights whose names start with `head` are not loaded."""
        desc = Config(model_desc).to_dict()
        fitted_to = desc.pop(FITTED_KEY, None) or {}
        if pretrained_model_file is None:
            return build_alone(Node.of(desc, Origin(path="model_desc")), fitted_to)
        model = Model(id=0, desc=desc, fitted_to=fitted_to, weights=Path(pretrained_model_file))
        return load_module(Saved(model, "model_desc"), [head] if isinstance(head, str) else head or ()).train()


class Metrics(MetricSet):
    """Of a `metric` section or a list of them; by default the running trainer's, or else accuracy."""

    def __init__(self, metric_cfg: Any = None) -> None:
        if metric_cfg is None and (scope := running_scope()):
            metric_cfg = Node.of(scope.section)["trainer"]["metric"].plain()
        with raising() as findings:
            node = Node.of(metric_cfg, Origin(path="metric"))
            parts = plan_metrics(node.items or (node,), findings)
        super().__init__([part.build() for part in parts])

    @property
    def objectives(self) -> dict[str, str]:
        found = {name: declared or known_direction(name) for name, declared in self.directions().items()}
        return {name: way.upper() for name, way in found.items() if way}
