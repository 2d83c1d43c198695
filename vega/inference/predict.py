"""Answers for new data, from a task's model or an export."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from vega.datasets.preprocessing import Input, describe_input, read_inputs
from vega.errors import InputError, RunFailed, VegaError, describe_with_place
from vega.inference.export_folder import ONNX, ONNX_PROPERTY, Export, parse_card
from vega.inference.onnx_files import OnnxRunner
from vega.inference.prediction_files import COLUMNS
from vega.inference.stored_model import StoredModel, load_module, locate, require_imported
from vega.lazy import is_installed, require_extra
from vega.networks.assembly import call
from vega.problems.base import Target
from vega.problems.choice import stored_problem
from vega.registry import ClassType
from vega.trainer.batches import main_output


@dataclass(frozen=True)
class Predictor:
    saved: StoredModel
    forward: Callable[[Any], Any]

    @classmethod
    def open(cls, path: Path) -> "Predictor":
        """Open a task's model or an export. An export runs as ONNX if it can, and then needs no network class."""
        path = path.expanduser()
        runner: OnnxRunner | None
        if path.suffix.lower() == ".onnx" and path.is_file():
            require_extra("onnx", f"running {path}", "onnxruntime")
            saved = _carried_by(path, runner := OnnxRunner(path))
        else:
            saved = locate(path)
            onnx = saved.export.folder / ONNX if saved.export and path.is_dir() else None
            runner = OnnxRunner(onnx) if onnx and onnx.is_file() and is_installed("onnxruntime") else None
        require_imported(saved, ClassType.TRANSFORM, *([] if runner else [ClassType.NETWORK]))
        return cls(saved, runner or partial(call, load_module(saved)))

    @classmethod
    def of(cls, stored: StoredModel) -> "Predictor":
        """Return a predictor that runs a stored model itself, and not an ONNX file made from it."""
        return cls(stored, partial(call, load_module(stored)))

    def rows(self, sources: Sequence[Input], every_class: bool = False) -> Iterator[Sequence[Any]]:
        """Yield the header, and then a row for each item."""
        fitted_to, has_header = self.saved.model.fitted_to, False
        problem, target = stored_problem(fitted_to, self.saved.place), Target.of(fitted_to)
        for names, inputs in read_inputs(sources, fitted_to, self.saved.place):
            decoded = problem.decode(self._outputs(inputs, names).numpy(), target, every_class)
            columns = dict.fromkeys(COLUMNS, [None] * len(names)) | {"input": names, **decoded}
            if not has_header:
                has_header = True
                yield list(columns)
            yield from zip(*columns.values(), strict=True)
        if not has_header:
            raise InputError(f"{describe_input(sources[0])} holds nothing to predict from")

    def _outputs(self, inputs: torch.Tensor, names: Sequence[Any]) -> torch.Tensor:
        try:
            with torch.no_grad():
                outputs = main_output(self.forward(inputs)).double()
        except VegaError:
            raise
        except Exception as error:
            raise RunFailed(f"the model fails on the items from {names[0]} on: {describe_with_place(error)}") from error
        values = outputs.reshape(len(outputs), -1)
        if len(failed := (values.isnan().any(1) | values.amax(1).isinf()).nonzero()):
            raise RunFailed(f"the model's output for item {names[int(failed[0])]} is not a finite number")
        return outputs


def _carried_by(path: Path, runner: OnnxRunner) -> StoredModel:
    if ONNX_PROPERTY not in runner.properties:
        raise InputError(f"{path} was not exported by vega-nas, so it does not say how its inputs are made")
    export = Export(path.parent, parse_card(runner.properties[ONNX_PROPERTY].encode(), str(path)))
    return StoredModel(export.model, str(path), export)
