"""Exporting a model to a folder, which appears only once every file in it has been checked."""

import math
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from vega.config.limits import Limits
from vega.config.node import Node
from vega.datasets.tables.text import tokenizer_json
from vega.errors import InputError, RunFailed, describe
from vega.inference import export_folder as names
from vega.inference.end_to_end import ORIGIN, EndToEnd, end_to_end_metadata, public_metadata
from vega.inference.export_folder import Export, ExportSettings
from vega.inference.export_validation import ExportValidator
from vega.inference.image_answers import ImageAnswer
from vega.inference.image_predictions import ImagePredictor
from vega.inference.onnx_int8 import in_form, with_integer_tensors
from vega.inference.onnx_outputs import FinalAnswer, drift
from vega.inference.stored_model import StoredModel, load_fitted, users_parts
from vega.inference.traced_files import CALIBRATION_ITEMS
from vega.models.base import Array, FittedModel, Inputs, Predict
from vega.models.network import Network
from vega.models.onnx_runner import OnnxRunner
from vega.networks.folding import Form
from vega.networks.int8 import QUANTIZATION_KEY, Quantization, without_calibration
from vega.networks.onnx_graph import set_properties
from vega.networks.spec import RECORD_KEY
from vega.registry.plugins import Plugin
from vega.report.models import Model
from vega.report.text import show_value, shown_metrics
from vega.storage.files import is_disk_full, remove, sync, write_text
from vega.storage.plain_data import to_json
from vega.trainer.estimator import Evaluation, latency_on_one_thread
from vega.version import VERSION

Figures = dict[str, Any]  # what `model.json` records of one file
_DRIFT_MARGIN = 1.5  # since the step may have measured it on other items
_MOST_TIMINGS = 30  # of a file that seems to be over its limit, which may be only a busy moment of the machine
_PART_FOR_A_PASS, _LEAST_PASS_SECONDS = 0.25, 1.0  # the model and its file each take a pass, and both are timed too


def export_model(
    model: Model,
    section: Node,
    folder: Path,
    settings: ExportSettings,
    plugins: Sequence[Plugin] = (),
    *,
    limits: Limits | None = None,
    enforce_limits: bool = True,
    remarks: Mapping[str, object] | None = None,
    seconds: float = math.inf,
) -> Export:
    """Export a model, and check its files on the data of the step `section`. `remarks` go into its card.

    They are checked on fewer items if all would not fit into `seconds`.
    Raises RunFailed if a file differs from the model or, with `enforce_limits`, if `model.onnx` is over a limit.
    """
    validator = ExportValidator(section, model, settings.items, settings.end_to_end)
    model = replace(model, fitted_to=validator.fitted_to(model))
    with _drafting(folder) as draft:
        card = _Writer(model, validator, draft, settings, limits or Limits(), seconds).write(remarks or {})
        if enforce_limits and card["over_limits"]:
            raise RunFailed(
                f"model {model.id} is over general.limits: it has {'; '.join(card['over_limits'])}. Choose a smaller "
                "network, quantize it with a QuantizePipeStep, or raise the limit. `vega export` writes it as it is"
            )
        for plugin in plugins:
            if plugin.path and any(users_parts(model)):
                (draft / names.PLUGINS).mkdir(exist_ok=True)
                write_text(draft / names.PLUGINS / plugin.path.name, plugin.source)
    return Export(folder, card)


def copy_export(export: Export, folder: Path) -> Export:
    """Copy an export to another folder, in place of any export there."""
    with _drafting(folder) as draft:
        shutil.copytree(export.folder, draft, dirs_exist_ok=True)
    return Export(folder, export.card)


@contextmanager
def _drafting(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, whose files replace the export in `folder` if the block succeeds."""
    remove_on_failure = not folder.exists()
    draft = folder / names.DRAFT  # inside, since the folder may be a mount or a link
    remove(draft)
    draft.mkdir(parents=True)
    try:
        yield draft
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


class _Writer:
    """Writes the files of one export, and checks each against the model."""

    def __init__(
        self,
        model: Model,
        validator: ExportValidator,
        folder: Path,
        settings: ExportSettings,
        limits: Limits,
        seconds: float,
    ) -> None:
        self._model, self._validator, self._folder = model, validator, folder
        self._settings, self._limits = settings, limits
        self._end_to_end = EndToEnd.of(model.fitted_to) if settings.end_to_end else None
        self._fitted = load_fitted(StoredModel.of(model))
        self._exporter: Callable[[Path, Inputs], None] = self._fitted.to_onnx  # that wrote `model.onnx`
        self._is_traced = isinstance(self._fitted, Network) and not self._fitted.is_built_in
        stored_form = Quantization.of(model.fitted_to).form
        self._own_form, self._form = "float32" if self._is_traced else stored_form, settings.form or stored_form
        self._shipped = self._fitted if self._is_traced else self._in_form(self._form)
        # A form that the model does not have yet is judged by the metric, which one of a few items could decide.
        if seconds < math.inf and self._form == self._own_form and not settings.int8:
            validator.fit_into(max(seconds * _PART_FOR_A_PASS, _LEAST_PASS_SECONDS), self._fitted.predict)
        self._reference = validator.evaluate(self._fitted.predict)
        if not self._reference.outputs.isfinite().all():
            raise RunFailed(f"model {model.id} gives outputs that are not finite numbers")

    def write(self, remarks: Mapping[str, object]) -> dict[str, Any]:
        """Write the files that the settings ask for and then `model.json`, whose content is returned."""
        files = {names.WEIGHTS: self._write_weights()}
        if self._settings.onnx:
            files[names.ONNX] = self._write_onnx()
        if self._settings.int8:
            files[names.INT8] = self._write_int8()
        if self._end_to_end and (table := self._end_to_end.table) and table.vocabulary:
            write_text(self._folder / names.TOKENIZER, tokenizer_json(table.vocabulary))
        card: dict[str, Any] = {"format": names.FORMAT, "version": VERSION}
        card |= {name: getattr(self._model, name) for name in names.MODEL_FIELDS}
        card |= {"checked_on": len(self._reference.outputs), "metric": self._validator.main_metric}
        card |= {"end_to_end": self._settings.end_to_end, "form": self._form}
        for name in files.keys() - {names.WEIGHTS}:
            set_properties(self._folder / name, self._metadata(card | ({"form": "int8"} if name == names.INT8 else {})))
        for name, figures in files.items():
            figures["bytes"] = (self._folder / name).stat().st_size
        shipped, parameters = files.get(names.ONNX, {}), self._fitted.cost().get("parameters")
        over = self._limits.exceeded(parameters, shipped.get("bytes"), shipped.get("latency"))
        card |= {"parameters": parameters, "limits": self._limits.to_json(), "over_limits": over, **remarks}
        card |= {"trained_on_checked_items": "val" in self._validator.seen, "files": files}
        write_text(self._folder / names.CARD, to_json(card, indent=1) + "\n")
        return card

    def _metadata(self, card: dict[str, Any]) -> dict[str, str]:
        if self._end_to_end:
            return end_to_end_metadata(card)
        own = card | {"fitted_to": without_calibration(card["fitted_to"]), "files": {}}
        own["desc"] = {
            key: value for key, value in card["desc"].items() if key != RECORD_KEY
        }  # long, and of no use there
        return public_metadata((), card["fitted_to"].get(ORIGIN)) | {names.ONNX_PROPERTY: to_json(own)}

    def _in_form(self, form: Form) -> FittedModel:
        """Return the model, calibrated for this form if it has another."""
        if form == self._own_form:
            return self._fitted
        if not isinstance(self._fitted, Network):
            raise InputError(f"only a network can have the form {form}")
        return self._fitted.calibrated(form, self._validator.calibration_inputs())

    def _write_weights(self) -> Figures:
        path = self._folder / names.WEIGHTS
        self._fitted.save(path)
        reloaded = load_fitted(StoredModel.of(replace(self._model, weights=path)))
        if fault := self._difference_on_one_item(reloaded.predict):
            raise RunFailed(f"the model gives other outputs each time that it is built from its weights: {fault}")
        if isinstance(reloaded, Network):  # it is the module that users load, and not its simulated rounding
            reloaded.quantization = Quantization()
        latency = latency_on_one_thread(reloaded.predict, self._validator.one_item)
        return {"metrics": shown_metrics(self._reference.metrics), "latency": latency}

    def _write_onnx(self) -> Figures:
        path, faults = self._folder / names.ONNX, []
        if self._end_to_end and (fault := self._end_to_end.decoding_fault(self._folder / "image")):
            raise RunFailed(f"this release of onnxruntime cannot run an end-to-end file: {fault}")
        for name, exporter in self._shipped.onnx_exporters().items():
            try:
                exporter(path, self._validator.sample)
                if self._is_traced and (fault := self._give_form(path, self._form)):
                    raise RunFailed(fault)
                result = self._finish(path)
                if not (fault := self._mismatch(path, result)):
                    self._exporter = exporter
                    return self._figures(path, result)
            except Exception as error:
                if is_disk_full(error, self._folder):
                    raise
                fault = describe(error).strip().partition("\n")[0]
            faults.append(f"by {name}: {fault}")
        advice = "To export the weights alone, set `onnx: false` or add --no-onnx"
        raise RunFailed("\n  ".join([f"model {self._model.id} has no ONNX form that matches it:", *faults, advice]))

    def _give_form(self, path: Path, form: Form) -> str | None:
        """Turn the float graph of a user's own module into a form, unless it differs from the module, which is told."""
        if form != "float32" and (fault := self._difference_on_one_item(OnnxRunner(path).predict)):
            return fault
        path.write_bytes(in_form(path.read_bytes(), form, self._validator.calibration_inputs(CALIBRATION_ITEMS)))
        return None

    def _write_int8(self) -> Figures:
        path, sample = self._folder / names.INT8, self._validator.sample
        try:
            if isinstance(self._fitted, Network) and self._fitted.is_built_in:
                self._in_form("int8").to_onnx(path, sample)
            else:
                self._exporter(path, sample)  # only the model is to be quantized, and not what is around it
                if self._is_traced:
                    self._give_form(path, "int8")
                else:
                    onnx.save(with_integer_tensors(onnx.load(path), self._validator.calibration_inputs()), path)
            result = self._finish(path)
        except Exception as error:
            raise RunFailed(f"model {self._model.id} cannot be quantized to int8: {describe(error)}") from error
        if fault := self._loss_of_quality(result):
            raise RunFailed(f"model {self._model.id} does not match its int8 form: {fault}")
        return self._figures(path, result)

    def _finish(self, path: Path) -> Evaluation:
        """Make a model's file end to end if that is asked for, and run it on the validation items."""
        if self._end_to_end is None:
            return self._validator.evaluate(OnnxRunner(path).predict)
        answer, bare = self._end_to_end.answer, path.read_bytes()
        self._end_to_end.wrap(graph := onnx.load_from_string(bare))
        onnx.save(graph, path)
        runner = OnnxRunner(path)
        if not isinstance(answer, ImageAnswer):
            return self._validator.evaluate(lambda raw: answer.undo(runner.predict(raw)), raw=True)
        # A mask or a list of boxes no longer tells the model's outputs, so the model and its ends are checked apart.
        predict = OnnxRunner(bare).predict
        computed = ImagePredictor.of(StoredModel.of(self._model), predict, is_end_to_end=False).run
        for image in map(answer.item_to_check, self._validator.raw_images()):
            if fault := answer.fault(runner.run(image[None]), computed(image)):
                raise RunFailed(fault)
        return self._validator.evaluate(predict)

    def _comparable(self, result: Evaluation) -> Array:
        """Return outputs in the terms of the file: probabilities if it gives those, which lose the logits' offset."""
        outputs = result.outputs.numpy()
        answer = self._end_to_end.answer if self._end_to_end else None
        return answer.canonical(outputs) if isinstance(answer, FinalAnswer) else outputs

    def _mismatch(self, path: Path, result: Evaluation) -> str | None:
        # This raises if the exporter has fixed the size of a batch in the file, as does timing an end-to-end one.
        alone = None if self._end_to_end else self._difference_on_one_item(OnnxRunner(path).predict)
        allowed, judged = self._settings.int8_tolerance, self._model.fitted_to.get(QUANTIZATION_KEY) or {}
        if self._is_traced and judged.get("form") == self._form:  # a step has judged and scored this very form
            allowed += _DRIFT_MARGIN * judged["drift"]
        elif self._form != self._own_form:
            return self._loss_of_quality(result)
        elif not self._fitted.is_quantized:
            return self._difference(self._comparable(result), self._comparable(self._reference)) or alone
        elif self._form != "int8":
            return self._loss_of_quality(result)
        # The last bit of a float may move a value to the next level, and on few items that may move the metric.
        change = drift(self._validator.problem, result.outputs.numpy(), self._reference.outputs.numpy())
        return None if change <= allowed else self._loss_of_quality(result)

    def _figures(self, path: Path, result: Evaluation) -> Figures:
        runner = OnnxRunner(path, threads=1)
        item = self._end_to_end.typical_item() if self._end_to_end else self._validator.one_item
        latency = runner.latency(item)
        for _ in range(_MOST_TIMINGS if path.name == names.ONNX else 0):
            if self._limits.exceeded(latency=latency):
                latency = min(latency, runner.latency(item))
        figures = {"metrics": shown_metrics(result.metrics), "latency": latency}
        figures["largest_difference"] = float(abs(self._comparable(result) - self._comparable(self._reference)).max())
        return figures | self._validator.problem.agreement(result.outputs.numpy(), self._reference.outputs.numpy())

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
