"""Predicting from new data, with a task's model or with an export."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vega.datasets.images.decoding import ImagePreprocessor, raw_pixels
from vega.datasets.new_data import Input, describe_input, name_prefixes, read_inputs, require_existing, row_names
from vega.datasets.tables.encoding import TablePreprocessor
from vega.datasets.tables.text import vocabulary_in
from vega.errors import InputError, RunFailed, VegaError, describe_with_place
from vega.inference.best_model import BestModel
from vega.inference.end_to_end import EndToEnd, restore_classes
from vega.inference.export_folder import ONNX, ONNX_PROPERTY, TOKENIZER, WEIGHTS, Export, parse_card
from vega.inference.image_answers import ImageAnswer
from vega.inference.image_predictions import ImagePredictor
from vega.inference.kept_columns import KeptColumns
from vega.inference.onnx_tables import file_inputs
from vega.inference.prediction_files import COLUMNS
from vega.inference.stored_model import DATA_KINDS, MODEL_KINDS, StoredModel, load_fitted, locate, require_imported
from vega.models.base import Array, Inputs, Predict
from vega.models.network import as_arrays
from vega.models.onnx_runner import OnnxRunner
from vega.networks.int8 import Quantization
from vega.problems.base import Columns, Target
from vega.problems.choice import stored_problem
from vega.report.server import ReportServer
from vega.storage.layout import TaskFolder

_ROWS_AT_ONCE, _TEXTS_AT_ONCE = 1024, 16


@dataclass(frozen=True)
class Predictor:
    """Predicts from raw data: applies a stored model's preprocessing, runs the model, and decodes its outputs."""

    stored: StoredModel
    predict: Predict
    end_to_end: EndToEnd | None = None  # if the model is such a file, which prepares raw items itself

    @classmethod
    def open(cls, path: Path) -> "Predictor | ImagePredictor":
        """Open a task's model or an export. An export runs as ONNX if it can, and then needs no model class."""
        path = path.expanduser()
        if path.suffix.lower() == ".onnx" and path.is_file():
            runner = OnnxRunner(path)
            stored = _described_in(path, runner)
        else:
            stored = locate(_shipped_export(path) or path)
            onnx = stored.export.folder / ONNX if stored.export and path.is_dir() else None
            if not (onnx and onnx.is_file()):
                return cls.of(stored)
            runner = OnnxRunner(onnx)
        require_imported(stored, *DATA_KINDS)
        if not (stored.export and stored.export.card.get("end_to_end")):
            return cls._around(stored, runner.predict)
        parts = EndToEnd.of(stored.model.fitted_to, stored.place)
        if isinstance(answer := parts.answer, ImageAnswer):
            return ImagePredictor.of(stored, runner.run, is_end_to_end=True)
        return cls(stored, lambda raw: answer.undo(runner.predict(raw)), parts)

    @classmethod
    def of(cls, stored: StoredModel) -> "Predictor | ImagePredictor":
        """Return a predictor that runs a stored model itself, and not an ONNX file made from it."""
        require_imported(stored, *DATA_KINDS, *MODEL_KINDS)
        return cls._around(stored, load_fitted(stored).predict)

    @classmethod
    def _around(cls, stored: StoredModel, predict: Predict) -> "Predictor | ImagePredictor":
        is_dense = stored_problem(stored.model.fitted_to, stored.place).is_dense
        return ImagePredictor.of(stored, predict, is_end_to_end=False) if is_dense else cls(stored, predict)

    def rows(
        self, sources: Sequence[Input], every_class: bool = False, keep: str | Sequence[str] = ()
    ) -> Iterator[Sequence[object]]:
        """Yield the header of the predictions, and then a row for each item. `keep` names columns to copy."""
        fitted_to, place = self.stored.model.fitted_to, self.stored.place
        problem, target = stored_problem(fitted_to, place), Target.of(fitted_to)
        kept = KeptColumns(sources, [keep] if isinstance(keep, str) else keep, fitted_to, place)
        has_header = False
        for names, inputs in self._inputs(sources):
            outputs = self._outputs(as_arrays(inputs), names)
            if "prediction" not in (decoded := problem.decode(outputs, target, every_class)):
                raise RunFailed(f"{type(problem).__name__}.decode must return a column named 'prediction'")
            columns: Columns = {header: [None] * len(names) for header in COLUMNS}
            columns |= {"input": names, **decoded}
            columns |= kept.next_rows(len(names), taken=columns)
            if not has_header:
                has_header = True
                yield list(columns)
            lists = (column.tolist() if isinstance(column, np.ndarray) else column for column in columns.values())
            yield from zip(*lists, strict=True)
        if not has_header:
            raise InputError(f"{describe_input(sources[0])} holds nothing to predict from")
        kept.require_all_used()

    def _inputs(self, sources: Sequence[Input]) -> Iterator[tuple[Sequence[str | int], object]]:
        fitted_to, place = self.stored.model.fitted_to, self.stored.place
        if self.end_to_end is None:
            return read_inputs(sources, fitted_to, place)
        if any(
            isinstance(each, np.ndarray) or (isinstance(each, Path) and each.suffix.lower() == ".npy")
            for each in sources
        ):
            raw = "a table" if self.end_to_end.table else "images"
            raise InputError(f"{place} takes {raw}; for inputs that are ready for the network, name its {WEIGHTS}")
        if self.end_to_end.table:
            return _raw_rows(self.end_to_end.table, sources)
        images = ImagePreprocessor.from_json(fitted_to["preprocessing"])
        return read_inputs(sources, fitted_to, place, lambda path: raw_pixels(path, images.sizing))

    def _outputs(self, inputs: Inputs, names: Sequence[object]) -> Array:
        try:
            outputs = np.asarray(self.predict(inputs), np.float64)
        except VegaError:
            raise
        except Exception as error:
            raise RunFailed(f"the model fails on the items from {names[0]} on: {describe_with_place(error)}") from error
        # A logit of minus infinity only rules a class out, so it is each item's largest output that must be finite.
        if len(failed := np.flatnonzero(~np.isfinite(outputs.reshape(len(outputs), -1).max(1)))):
            raise RunFailed(f"the model's output for item {names[failed[0]]} is not a finite number")
        return outputs


def _raw_rows(table: TablePreprocessor, sources: Sequence[Input]) -> Iterator[tuple[list[str | int], Inputs]]:
    """Yield named batches of rows, as a table's end-to-end file takes them."""
    require_existing(sources)
    at_once = _TEXTS_AT_ONCE if table.texts else _ROWS_AT_ONCE
    for source, prefix in zip(sources, name_prefixes(sources), strict=True):
        assert not isinstance(source, np.ndarray)
        done = 0
        for columns in table.typed_parts(source):
            for start in range(0, len(columns[table.order[0]]), at_once):
                own = {name: cells.slice(start, at_once) for name, cells in columns.items()}
                yield row_names(prefix, done, count := len(own[table.order[0]])), file_inputs(table, own)
                done += count


def _shipped_export(path: Path) -> Path | None:
    """Return the export of a task's model if it is end to end or quantized, as torch would not answer quite alike."""
    if not TaskFolder(path).database.exists():
        return None
    with ReportServer(path) as reports:
        best = BestModel.of(reports)
    if not (best and (export := best.export)):
        return None
    is_as_trained = export.card.get("form", "float32") == Quantization.of(best.model.fitted_to).form == "float32"
    return export.folder if export.card.get("end_to_end") or not is_as_trained else None


def _described_in(path: Path, runner: OnnxRunner) -> StoredModel:
    """Read the copy of `model.json` that an exported ONNX file carries."""
    if ONNX_PROPERTY not in runner.properties:
        raise InputError(f"{path} was not exported by vega-nas, so it does not say how its inputs are made")
    export = Export(path.parent, parse_card(runner.properties[ONNX_PROPERTY].encode(), str(path)))
    restore_classes(export.card, runner.properties, str(path))
    preprocessing = export.card["fitted_to"].get("preprocessing") or {}
    if preprocessing.get("texts") and "vocabulary" not in preprocessing:
        preprocessing["vocabulary"] = vocabulary_in(path.with_name(TOKENIZER))
    return StoredModel(export.model, str(path), export)
