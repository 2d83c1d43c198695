"""Writing a model's folder. It appears only once every form in it has been checked."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, get_args

import torch
from safetensors.torch import save

from vega.config.node import Node
from vega.errors import RunFailed, describe
from vega.inference import export_folder as names
from vega.inference.export_folder import Export, ExportSettings
from vega.inference.export_validation import Evaluation, ExportValidator, Forward
from vega.inference.onnx_files import Exporter, OnnxRunner, set_property, write_int8, write_onnx
from vega.inference.stored_model import StoredModel, load_module, users_parts
from vega.networks.assembly import call
from vega.networks.quantization import InputQuantizer
from vega.networks.weights import snapshot_weights
from vega.registry.plugins import Plugin
from vega.report.models import Model
from vega.report.text import show_value, shown_metrics
from vega.storage.files import is_disk_full, remove, sync, write_text
from vega.storage.plain_data import to_json
from vega.trainer.batches import main_output
from vega.trainer.evaluator import measure_latency
from vega.version import VERSION

Figures = dict[str, Any]


def export_model(
    model: Model, section: Node, folder: Path, settings: ExportSettings, plugins: Sequence[Plugin] = ()
) -> Export:
    """`section` has the data and metrics. Raises RunFailed if a form does not agree with the torch model."""
    ground = ExportValidator(section, model, settings.max_items)
    model = replace(model, fitted_to=ground.fitted_to(model))
    is_new, draft = not folder.exists(), folder / names.DRAFT  # inside, since the folder may be a mount or a link
    remove(draft)
    draft.mkdir(parents=True)
    try:
        card = _Writer(model, ground, draft, settings).write()
        _copy_plugins(plugins if any(users_parts(model)) else (), draft / names.PLUGINS)
        for path in draft.rglob("*"):
            sync(path)
        for name in reversed(names.CONTENTS):
            remove(folder / name)
        for name in (name for name in names.CONTENTS if (draft / name).exists()):
            (draft / name).rename(folder / name)
        is_new = False
        sync(folder)
    finally:
        remove(folder if is_new else draft)
    return Export(folder, card)


def _copy_plugins(plugins: Sequence[Plugin], folder: Path) -> None:
    for plugin in plugins:
        if plugin.path:
            folder.mkdir(exist_ok=True)
            write_text(folder / plugin.path.name, plugin.source)


class _Writer:
    def __init__(self, model: Model, ground: ExportValidator, folder: Path, settings: ExportSettings) -> None:
        self._model, self._ground, self._folder, self._settings = model, ground, folder, settings
        self._module = load_module(StoredModel.of(model))
        self._reference = ground.prove(partial(call, self._module))
        if not self._reference.outputs.isfinite().all():
            raise RunFailed(f"model {model.id} gives outputs that are not finite numbers")

    def write(self) -> dict[str, Any]:
        files = {names.WEIGHTS: self._weights()}
        if self._settings.onnx:
            files[names.ONNX] = self._onnx()
        if self._settings.int8:
            files[names.INT8] = self._int8()
        card: dict[str, Any] = {"format": names.FORMAT, "version": VERSION}
        card |= {name: getattr(self._model, name) for name in ("id", "desc", "hps", "performance", "fitted_to")}
        card |= {"checked_on": len(self._reference.outputs), "metric": self._ground.main_metric, "files": files}
        for name in files.keys() - {names.WEIGHTS}:
            set_property(self._folder / name, names.ONNX_PROPERTY, to_json(card | {"files": {}}))
        for name, figures in files.items():
            figures["bytes"] = (self._folder / name).stat().st_size
        write_text(self._folder / names.CARD, to_json(card, indent=1) + "\n")
        return card

    def _weights(self) -> Figures:
        weights, path = snapshot_weights(self._module), self._folder / names.WEIGHTS
        if odd := [name for name, value in weights.items() if not isinstance(value, torch.Tensor)]:
            raise RunFailed(f"safetensors holds tensors alone, and the network's state has '{odd[0]}'")
        path.write_bytes(save(weights))
        again = load_module(StoredModel.of(replace(self._model, weights=path)))
        if fault := self._difference(*self._on_one_item(partial(call, again))):
            raise RunFailed(f"the network gives other outputs each time that it is built from its weights: {fault}")
        latency = measure_latency(again, self._ground.one_item, torch.device("cpu"), threads=1)
        return {"metrics": shown_metrics(self._reference.metrics), "latency": latency}

    def _onnx(self) -> Figures:
        path, faults = self._folder / names.ONNX, []
        roundings = [part for part in self._module.modules() if isinstance(part, InputQuantizer)]
        for rounding in roundings:
            rounding.is_for_export = True
        for exporter in get_args(Exporter):
            try:
                write_onnx(self._module, self._ground.sample, path, exporter)
                proof = self._ground.prove(runner := OnnxRunner(path))
                alone = self._on_one_item(runner)  # a batch's size may have been fixed in the file
                if roundings:  # the last bit of a float may tip a rounding
                    fault = self._loss_of_quality(proof)
                else:
                    fault = self._difference(proof.outputs, self._reference.outputs) or self._difference(*alone)
            except Exception as error:
                if is_disk_full(error, self._folder):
                    raise
                fault = describe(error).strip().partition("\n")[0]
            if not fault:
                return self._figures(path, proof)
            faults.append(f"by {exporter}: {fault}")
        advice = "To export the weights alone, set `onnx: false` or add --no-onnx"
        raise RunFailed("\n  ".join([f"model {self._model.id} has no ONNX form that matches it:", *faults, advice]))

    def _int8(self) -> Figures:
        path = self._folder / names.INT8
        try:
            write_int8(self._folder / names.ONNX, path, self._ground.calibration_inputs())
            proof = self._ground.prove(OnnxRunner(path))
        except Exception as error:
            raise RunFailed(f"model {self._model.id} cannot be rounded to int8: {describe(error)}") from error
        if fault := self._loss_of_quality(proof):
            raise RunFailed(f"model {self._model.id} does not match its int8 form: {fault}")
        return self._figures(path, proof)

    def _figures(self, path: Path, proof: Evaluation) -> Figures:
        latency = self._ground.latency(OnnxRunner(path, threads=1))
        agreement = self._ground.agreement(proof, self._reference)
        return {"metrics": shown_metrics(proof.metrics), "latency": latency, **agreement}

    def _on_one_item(self, forward: Forward) -> tuple[torch.Tensor, torch.Tensor]:
        with torch.no_grad():
            return main_output(forward(self._ground.one_item)), main_output(call(self._module, self._ground.one_item))

    def _difference(self, found: torch.Tensor, wanted: torch.Tensor) -> str | None:
        if found.shape != wanted.shape:
            return f"its outputs are {list(found.shape)}, not {list(wanted.shape)}"
        allowed = self._settings.tolerance * max(1.0, float(wanted.abs().max()))
        largest = float((found - wanted).abs().max())
        return None if largest <= allowed else f"outputs differ by {largest:.3g}, and `tolerance` allows {allowed:.3g}"

    def _loss_of_quality(self, proof: Evaluation) -> str | None:
        name = self._ground.main_metric
        name = name if name in proof.metrics else next(iter(proof.metrics))
        before, after = (float(each.metrics[name]) for each in (self._reference, proof))
        loss = {"max": before - after, "min": after - before, None: abs(after - before)}[self._ground.direction]
        allowed = self._settings.int8_tolerance * max(1.0, abs(before))
        if proof.outputs.isfinite().all() and (loss <= allowed or math.isnan(before)):
            return None
        change = f"{name} goes from {show_value(before)} to {show_value(after)}"
        return f"{change} on {len(proof.outputs):,} items, and `int8_tolerance` allows {allowed:.3g}"
