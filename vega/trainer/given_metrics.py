"""Metrics that are passed in from Python as a function, or as an object of torchmetrics."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vega.registry.objects import object_name
from vega.trainer.batches import main_output
from vega.trainer.metrics import MetricBase


def as_metric(given: Any) -> object:
    """Return an object with the methods of `MetricBase`."""
    if hasattr(given, "summary"):
        return given
    return _Stateful(given) if hasattr(given, "compute") else _Function(given)


class _Function(MetricBase):
    """Calls `function(outputs, targets)` once on the whole split, since a mean over batches is often wrong."""

    def __init__(self, function: Callable[[Tensor, Tensor], object]) -> None:
        name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", object_name(function).strip("<>")).lower()
        self.__metric_name__, self._function = "metric" if name == "lambda" else name, function
        self._batches: list[tuple[Tensor, Tensor]] = []

    @property
    def objective(self) -> str | None:
        return getattr(self._function, "objective", None)

    def __call__(self, output: Any, target: Any) -> None:
        self._batches.append((main_output(output).cpu(), target.cpu()))

    def reset(self) -> None:
        self._batches = []

    def summary(self) -> object:
        outputs, targets = (torch.cat(parts) for parts in zip(*self._batches, strict=True))
        return self._function(outputs, targets)


class _Stateful(_Function):
    """A metric with `update`, `compute` and `reset`, as torchmetrics has them."""

    _function: Any

    @property
    def objective(self) -> str | None:
        return {True: "MAX", False: "MIN", None: None}[getattr(self._function, "higher_is_better", None)]

    def __call__(self, output: Any, target: Any) -> None:
        self._function.update(main_output(output).cpu(), target.cpu())

    def reset(self) -> None:
        self._function.reset()

    def summary(self) -> object:
        return self._function.compute()
