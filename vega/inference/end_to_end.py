"""The end-to-end form of an ONNX file, which takes raw input and gives final answers."""

import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from PIL import Image

from vega.config.diagnostics import raising
from vega.config.node import Node, Origin
from vega.datasets.chain import plan_transforms
from vega.datasets.dense.whole_images import WholeImages
from vega.datasets.images.decoding import ImagePreprocessor
from vega.datasets.preprocessor import Preprocessor, from_stored
from vega.datasets.tables.encoding import TablePreprocessor
from vega.errors import InputError
from vega.inference.export_folder import ONNX_PROPERTY
from vega.inference.image_answers import ImageAnswer, image_answer
from vega.inference.onnx_inputs import IMAGE, write_preprocessor
from vega.inference.onnx_outputs import FinalAnswer, final_answer
from vega.inference.onnx_tables import input_names, typical_row
from vega.models.base import Array, Inputs
from vega.models.onnx_runner import OnnxRunner
from vega.networks.onnx_graph import OPSET, OnnxGraph, batch_of, rename, require_opsets
from vega.problems.base import Target
from vega.problems.choice import PROBLEM_KEY, stored_problem
from vega.storage.plain_data import plain
from vega.users_code import is_built_in

CLASSES, ORIGIN, LICENSE = "classes", "origin", "model_license"  # metadata properties; the last is ONNX's own
_MOST_LEVELS = 2.5  # each of the two passes of a resize, and a conversion to gray, may round the other way
_CARD_KEYS = ("format", "version", "id", "checked_on", "metric", "end_to_end", "form")
_FITTED_KEYS = ("input_shape", "num_classes", PROBLEM_KEY)


@dataclass(frozen=True)
class EndToEnd:
    """What an end-to-end file does before and after its model."""

    preprocessor: Preprocessor | None
    transforms: Sequence[object]
    answer: FinalAnswer | ImageAnswer

    @classmethod
    def of(cls, fitted_to: Mapping[str, Any], place: str = "the model") -> "EndToEnd":
        """Read it from a model's `fitted_to`. Raises InputError if a part cannot be written in ONNX."""
        stored = fitted_to.get("preprocessing") or {}
        with raising() as diagnostics:
            planned = plan_transforms(Node.of(stored.get("transforms"), Origin(place, path="transforms")), diagnostics)
        try:
            transforms, preprocessor = [transform for transform, _ in planned], from_stored(stored, place)
            write_preprocessor(preprocessor, transforms, OnnxGraph())
            problem, size = stored_problem(fitted_to, place), fitted_to.get("num_classes")
            is_dense = problem.is_dense and is_built_in(type(problem))
            answer = (
                image_answer(problem, preprocessor) if is_dense else final_answer(problem, Target.of(fitted_to), size)
            )
        except InputError as error:
            raise InputError(f"the export cannot be end to end: {error}") from error
        return cls(preprocessor, transforms, answer)

    def wrap(self, model: onnx.ModelProto) -> None:
        """Put the preprocessing before a model's graph, and the final answer after it."""
        graph, opset = model.graph, next(entry.version for entry in model.opset_import if not entry.domain)
        if opset < OPSET:
            raise InputError(f"an end-to-end file needs opset {OPSET} or later, and the model's graph has {opset}")
        # A column may have any name, also one of those that the model's own tensors have.
        taken = {*self._input_names, self.answer.name}
        used = {*taken, *(name for node in graph.node for name in (*node.input, *node.output))}
        others = (name for number in itertools.count() if (name := f"={number}") not in used)
        if clashes := {name for node in graph.node for name in (*node.input, *node.output) if name in taken}:
            rename(graph, dict(zip(sorted(clashes), others, strict=False)))
        before, after = OnnxGraph("<", taken), OnnxGraph(">", taken)
        inputs, prepared = write_preprocessor(self.preprocessor, self.transforms, before)
        before.name_output(prepared, graph.input[0].name)
        output = self.answer.append(after, graph.output[0].name)
        for node in reversed(before.nodes):  # the model's own are not copied, since those of trees are large
            graph.node.insert(0, node)
        graph.node.extend(after.nodes)
        graph.initializer.extend([*before.constants, *after.constants])
        graph.ClearField("input")
        graph.ClearField("output")
        graph.input.extend(inputs)
        graph.output.append(output)
        require_opsets(model, before.opsets)

    @property
    def table(self) -> TablePreprocessor | None:
        """The preprocessor, if the model is one of a table."""
        return self.preprocessor if isinstance(self.preprocessor, TablePreprocessor) else None

    @property
    def _input_names(self) -> Iterable[str]:
        return input_names(self.table).values() if self.table else [IMAGE]

    def typical_item(self) -> Inputs:
        """Return one usual row, or a raw image of the training images' usual size, to measure the file's latency on."""
        if self.table:
            return typical_row(self.table)
        images = self._images
        return _noise(*images.typical_size or (images.sizing.rows, images.sizing.columns), images.channels)

    def decoding_fault(self, scratch: Path) -> str | None:
        """Say so if onnxruntime brings an image of another size to the model's size differently than training did."""
        if not isinstance(images := self.preprocessor, ImagePreprocessor):
            return None
        graph = OnnxGraph()
        raw = _noise(images.sizing.rows * 3 // 2 + 1, images.sizing.columns * 2 + 3, 3)
        Image.fromarray(raw[0]).save(scratch, "BMP")
        wanted = next(images.read(scratch))
        scratch.unlink()
        inputs, prepared = write_preprocessor(images, (), graph)
        graph.name_output(prepared, "prepared")
        model = graph.model(inputs, [batch_of("prepared", wanted.shape[1:])])
        levels = float(abs(OnnxRunner(model.SerializeToString()).predict(raw) * 255 - wanted).max())
        return f"it resizes images differently from Pillow, by {levels:.0f} of 255" if levels > _MOST_LEVELS else None

    @property
    def _images(self) -> ImagePreprocessor | WholeImages:
        assert isinstance(self.preprocessor, ImagePreprocessor | WholeImages)
        return self.preprocessor


def _noise(*shape: int) -> Array:
    return np.random.default_rng(0).integers(0, 256, (1, *shape), np.uint8)


def public_metadata(classes: Sequence[str], origin: Mapping[str, Any] | None) -> dict[str, str]:
    """Return the metadata that a file has for its users: the classes' names, and where its weights came from."""
    found = {CLASSES: _compact(list(classes))} if classes else {}
    if origin:
        found[ORIGIN] = _compact(origin)
    if origin and origin.get("license"):
        found[LICENSE] = str(origin["license"])
    return found


def end_to_end_metadata(card: Mapping[str, Any]) -> dict[str, str]:
    """Return an end-to-end file's metadata. Of the card it keeps what `vega predict` needs, as every byte counts."""
    fitted_to = card["fitted_to"]
    preprocessing = {**fitted_to["preprocessing"], "transforms": []}
    classes = preprocessing.pop(CLASSES, None) or ()
    for key in ("spellings", "vocabulary"):  # which the graph holds, and the tokenizer's file
        preprocessing.pop(key, None)
    kept = {key: fitted_to[key] for key in _FITTED_KEYS if key in fitted_to} | {"preprocessing": preprocessing}
    short = {key: card[key] for key in _CARD_KEYS} | {"hps": {}, "performance": {}, "files": {}, "fitted_to": kept}
    short["desc"] = {"type": card["desc"].get("type", "Sequential")}
    return public_metadata(classes, fitted_to.get(ORIGIN)) | {ONNX_PROPERTY: _compact(short)}


def restore_classes(card: dict[str, Any], metadata: Mapping[str, str], place: str) -> None:
    """Put the classes' names from a file's metadata back into its card."""
    if CLASSES not in metadata:
        return
    try:
        card["fitted_to"].setdefault("preprocessing", {})[CLASSES] = list(map(str, json.loads(metadata[CLASSES])))
    except (ValueError, TypeError) as error:
        raise InputError(f"{place}: the metadata property '{CLASSES}' is not a JSON list of names") from error


def _compact(value: object) -> str:
    text = json.dumps(plain(value), separators=(",", ":"), ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode()  # a folder's name need not be valid Unicode
