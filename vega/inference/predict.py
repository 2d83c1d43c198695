"""Answers for new data, from a task's model or an export."""

import math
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
from vega.inference.stored_model import StoredModel, gives_quantities, load_module, locate, require_imported
from vega.lazy import is_installed, require_extra
from vega.networks.assembly import call
from vega.registry import ClassType
from vega.trainer.batches import class_scores, main_output

_DIGITS = 7  # that a network's output in float32 has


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

    def rows(self, sources: Sequence[Input], every_class: bool = False) -> Iterator[Sequence[Any]]:
        """Yield the header, and then a row for each item."""
        has_header = False
        for names, inputs in read_inputs(sources, self.saved.model.fitted_to, self.saved.place):
            outputs = self._outputs(inputs, names)
            if gives_quantities(self.saved.model.fitted_to):
                further, answers = self._quantities(outputs)
            else:
                further, answers = self._classes(outputs, every_class)
            if not has_header:
                has_header = True
                yield [*COLUMNS, *further]
            yield from ([name, *answer] for name, answer in zip(names, answers, strict=True))
        if not has_header:
            raise InputError(f"{describe_input(sources[0])} holds nothing to predict from")

    @property
    def _preprocessing(self) -> dict[str, Any]:
        return self.saved.model.fitted_to.get("preprocessing") or {}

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

    def _quantities(self, outputs: torch.Tensor) -> tuple[list[str], list[list[Any]]]:
        scale = self._preprocessing.get("scale") or {"mean": 0.0, "std": 1.0}
        values = (outputs.reshape(len(outputs), -1) * scale["std"] + scale["mean"]).tolist()
        # The network gives the distance from the mean, so a large mean adds digits in front of its own.
        digits = _DIGITS + int(math.log10(max(abs(scale["mean"]) / scale["std"], 1)))
        rows = [[float(f"{value:.{digits}g}") for value in row] for row in values]
        return [f"prediction_{n + 1}" for n in range(1, len(rows[0]))], [[first, None, *rest] for first, *rest in rows]

    def _classes(self, outputs: torch.Tensor, every_class: bool) -> tuple[list[str], list[list[Any]]]:
        """A network may have more outputs than the data has classes, and those go by their numbers."""
        chances, known = class_scores(outputs).double().softmax(1), self._preprocessing.get("classes", [])
        names = [known[number] if number < len(known) else str(number) for number in range(chances.shape[1])]
        best, rows = chances.argmax(1).tolist(), chances.round(decimals=6).tolist()
        answers = [[names[top], row[top], *(row if every_class else ())] for top, row in zip(best, rows, strict=True)]
        return [f"probability_{name}" for name in names if every_class], answers


def _carried_by(path: Path, runner: OnnxRunner) -> StoredModel:
    if ONNX_PROPERTY not in runner.properties:
        raise InputError(f"{path} was not exported by vega-nas, so it does not say how its inputs are made")
    export = Export(path.parent, parse_card(runner.properties[ONNX_PROPERTY].encode(), str(path)))
    return StoredModel(export.model, str(path), export)
