"""Exporting a model to a folder, which appears only once every file in it has been checked."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from vega.config.node import Node
from vega.errors import RunFailed, describe
from vega.inference import export_folder as names
from vega.inference.export_folder import Export, ExportSettings
from vega.inference.export_validation import ExportValidator
from vega.inference.onnx_files import OnnxRunner, set_properties, write_int8
from vega.inference.stored_model import StoredModel, load_fitted, users_parts
from vega.models.base import Array, Predict
from vega.registry.plugins import Plugin
from vega.report.models import Model
from vega.report.text import show_value, shown_metrics
from vega.storage.files import is_disk_full, remove, sync, write_text
from vega.storage.plain_data import to_json
from vega.trainer.estimator import Evaluation, latency_on_one_thread
from vega.version import VERSION

Figures = dict[str, object]  # what `model.json` records of one file


def export_model(
    model: Model, section: Node, folder: Path, settings: ExportSettings, plugins: Sequence[Plugin] = ()
) -> Export:
    """Export a model, and check its files on the data of the step `section`. Raises RunFailed if one differs."""
    validator = ExportValidator(section, model, settings.max_items)
    model = replace(model, fitted_to=validator.fitted_to(model))
    remove_on_failure = not folder.exists()
    draft = folder / names.DRAFT  # inside, since the folder may be a mount or a link
    remove(draft)
    draft.mkdir(parents=True)
    try:
        card = _Writer(model, validator, draft, settings).write()
        for plugin in plugins:
            if plugin.path and any(users_parts(model)):
                (draft / names.PLUGINS).mkdir(exist_ok=True)
                write_text(draft / names.PLUGINS / plugin.path.name, plugin.source)
        for path in draft.rglob("*"):
            sync(path)
        for name in reversed(names.CONTENTS):
            remove(folder / name)
        for name in names.CONTENTS:
            if (draft / name).exists():
                (draft / name).rename(folder / name)
        remove_on_failure = False
        sync(folder)
    finally:
        remove(folder if remove_on_failure else draft)
    return Export(folder, card)


class _Writer:
    """Writes the files of one export, and checks each against the model."""

    def __init__(self, model: Model, validator: ExportValidator, folder: Path, settings: ExportSettings) -> None:
        self._model, self._validator, self._folder, self._settings = model, validator, folder, settings
        self._fitted = load_fitted(StoredModel.of(model))
        self._reference = validator.evaluate(self._fitted.predict)
        if not self._reference.outputs.isfinite().all():
            raise RunFailed(f"model {model.id} gives outputs that are not finite numbers")

    def write(self) -> dict[str, Any]:
        """Write the files that the settings ask for and then `model.json`, whose content is returned."""
        files = {names.WEIGHTS: self._write_weights()}
        if self._settings.onnx:
            files[names.ONNX] = self._write_onnx()
        if self._settings.int8:
            files[names.INT8] = self._write_int8()
        card: dict[str, Any] = {"format": names.FORMAT, "version": VERSION}
        card |= {name: getattr(self._model, name) for name in names.MODEL_FIELDS}
        card |= {"checked_on": len(self._reference.outputs), "metric": self._validator.main_metric, "files": files}
        for name in files.keys() - {names.WEIGHTS}:
            set_properties(self._folder / name, {names.ONNX_PROPERTY: to_json(card | {"files": {}})})
        for name, figures in files.items():
            figures["bytes"] = (self._folder / name).stat().st_size
        write_text(self._folder / names.CARD, to_json(card, indent=1) + "\n")
        return card

    def _write_weights(self) -> Figures:
        path = self._folder / names.WEIGHTS
        self._fitted.save(path)
        reloaded = load_fitted(StoredModel.of(replace(self._model, weights=path)))
        if fault := self._difference_on_one_item(reloaded.predict):
            raise RunFailed(f"the model gives other outputs each time that it is built from its weights: {fault}")
        latency = latency_on_one_thread(reloaded.predict, self._validator.one_item)
        return {"metrics": shown_metrics(self._reference.metrics), "latency": latency}

    def _write_onnx(self) -> Figures:
        path, faults = self._folder / names.ONNX, []
        for name, exporter in self._fitted.onnx_exporters().items():
            try:
                exporter(path, self._validator.sample)
                runner = OnnxRunner(path)
                result = self._validator.evaluate(runner.predict)
                # This raises if the exporter has fixed the size of a batch in the file.
                difference_alone = self._difference_on_one_item(runner.predict)
                if self._fitted.is_quantized:  # the last bit of a float may move a value to the next level
                    fault = self._loss_of_quality(result)
                else:
                    fault = self._difference(result.outputs.numpy(), self._reference.outputs.numpy())
                    fault = fault or difference_alone
            except Exception as error:
                if is_disk_full(error, self._folder):
                    raise
                fault = describe(error).strip().partition("\n")[0]
            if not fault:
                return self._figures(path, result)
            faults.append(f"by {name}: {fault}")
        advice = "To export the weights alone, set `onnx: false` or add --no-onnx"
        raise RunFailed("\n  ".join([f"model {self._model.id} has no ONNX form that matches it:", *faults, advice]))

    def _write_int8(self) -> Figures:
        path = self._folder / names.INT8
        try:
            write_int8(self._folder / names.ONNX, path, self._validator.calibration_inputs())
            result = self._validator.evaluate(OnnxRunner(path).predict)
        except Exception as error:
            raise RunFailed(f"model {self._model.id} cannot be quantized to int8: {describe(error)}") from error
        if fault := self._loss_of_quality(result):
            raise RunFailed(f"model {self._model.id} does not match its int8 form: {fault}")
        return self._figures(path, result)

    def _figures(self, path: Path, result: Evaluation) -> Figures:
        latency = latency_on_one_thread(OnnxRunner(path, threads=1).predict, self._validator.one_item)
        agreement = self._validator.agreement(result, self._reference)
        return {"metrics": shown_metrics(result.metrics), "latency": latency, **agreement}

    def _difference_on_one_item(self, predict: Predict) -> str | None:
        item = self._validator.one_item
        return self._difference(predict(item), self._fitted.predict(item))

    def _difference(self, found: Array, wanted: Array) -> str | None:
        """Describe how far outputs are from the model's own, if that is more than `tolerance` allows."""
        if found.shape != wanted.shape:
            return f"its outputs are {list(found.shape)}, not {list(wanted.shape)}"
        allowed = self._settings.tolerance * max(1.0, float(abs(wanted).max()))
        largest = float(abs(found - wanted).max())
        return None if largest <= allowed else f"outputs differ by {largest:.3g}, and `tolerance` allows {allowed:.3g}"

    def _loss_of_quality(self, result: Evaluation) -> str | None:
        """Describe how much worse the main metric has become, if that is more than `int8_tolerance` allows."""
        name = self._validator.main_metric
        if name not in result.metrics:
            name = next(iter(result.metrics))
        before, after = float(self._reference.metrics[name]), float(result.metrics[name])
        loss = {"max": before - after, "min": after - before, None: abs(after - before)}[self._validator.direction]
        allowed = self._settings.int8_tolerance * max(1.0, abs(before))
        if result.outputs.isfinite().all() and (loss <= allowed or math.isnan(before)):
            return None
        change = f"{name} goes from {show_value(before)} to {show_value(after)}"
        return f"{change} on {len(result.outputs):,} items, and `int8_tolerance` allows {allowed:.3g}"
