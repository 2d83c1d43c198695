"""The size and latency that a network's shipped file will have, from its description alone, before it is trained."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
import onnx

from vega.config.limits import Limits
from vega.datasets.images.decoding import ImagePreprocessor, Sizing
from vega.datasets.transforms import Normalize
from vega.inference.end_to_end import ORIGIN, EndToEnd, end_to_end_metadata, public_metadata
from vega.inference.export_folder import FORMAT
from vega.inference.onnx_outputs import final_answer
from vega.models.base import Inputs
from vega.models.graph import graph_of
from vega.models.onnx_runner import OnnxRunner
from vega.networks.folding import Form, fold
from vega.networks.layers import Chain, Layer, Shape
from vega.networks.measure import measure
from vega.networks.onnx_layers import blank_graph, graph_bytes
from vega.problems.base import Target
from vega.problems.builtin import Classification
from vega.storage.plain_data import to_json
from vega.version import VERSION

FORMS: tuple[Form, ...] = get_args(Form)
LATENCY_MARGIN = 0.8  # the part of a limit that a choice may use, since timings vary from run to run
_WORTHWHILE_SPEEDUP = 1.3  # of int8. For less, a slightly smaller network in floats loses less accuracy
_END_TO_END_BYTES = 1500  # for the nodes around the network, the short card, and the metadata's keys
_CARD_BYTES, _SPARE_BYTES = 600, 100  # for what an export adds to a whole card, and to the short one
_USUAL_CARD = {"format": FORMAT, "version": VERSION, "checked_on": 0, "metric": "", "end_to_end": True, "form": ""}


@dataclass(frozen=True, kw_only=True)
class Shipment:
    """What a shipped file holds and does besides its network. By default that is the end-to-end form for images."""

    classes: Sequence[str] = ()
    raw_size: Sequence[int] | None = None  # the rows and columns of a typical image; by default the network's own
    origin: Mapping[str, Any] | None = None
    further_bytes: int = _END_TO_END_BYTES
    end_to_end: bool = True
    parts: EndToEnd | None = None  # of a trained model; by default one resize and a normalization

    @classmethod
    def of(cls, stored: Mapping[str, Any], end_to_end: bool) -> "Shipment":
        """Return the shipment of a stored model, given as the fields that an export's card copies from it."""
        fitted_to = stored["fitted_to"]
        if not end_to_end:  # such a file holds the whole card
            card = len(to_json(stored).encode()) + _CARD_BYTES
            return cls(origin=fitted_to.get(ORIGIN), further_bytes=card, end_to_end=False)
        parts = EndToEnd.of(fitted_to)
        bare = (graph := blank_graph(fold(Chain(()), (1,)), "float32")).ByteSize()
        parts.wrap(graph)
        onnx.helper.set_model_props(graph, end_to_end_metadata({**stored, **_USUAL_CARD}))
        return cls(further_bytes=graph.ByteSize() - bare + _SPARE_BYTES, parts=parts)

    def further_latency(self) -> float:
        """Measure the milliseconds that a trained model's file takes before and after the model."""
        if self.parts is None:
            return 0.0
        self.parts.wrap(model := graph_of(lambda graph, inputs: inputs, []))
        model.graph.output[0].type.tensor_type.ClearField("shape")
        return OnnxRunner(model.SerializeToString(), threads=1).latency(self.parts.typical_item())


@dataclass(frozen=True)
class FileCost:
    """A form of a shipped file, with its size and, if that was measured, its latency in milliseconds."""

    form: Form
    bytes: int
    latency: float | None = None


def file_bytes(layer: Layer, shape: Shape, form: Form, shipment: Shipment) -> int:
    """Return a close upper bound on the size of a network's file, by arithmetic."""
    metadata = public_metadata(shipment.classes, shipment.origin).values()
    return graph_bytes(fold(layer, shape), form) + shipment.further_bytes + sum(len(text.encode()) for text in metadata)


def file_latency(layer: Layer, shape: Shape, form: Form, shipment: Shipment, timings: int = 1) -> float:
    """Measure the milliseconds that a network's file takes for one typical item, on one thread of this host.

    Each of the `timings` takes about 0.06 s for a small network, and the lowest counts.
    """
    ops = fold(layer, shape)
    model = blank_graph(ops, "int8" if form == "int8" else "float32")  # int8 weights become floats when they are loaded
    item: Inputs = np.zeros((1, *shape), np.float32)
    if shipment.end_to_end:
        parts = shipment.parts or _usual_parts(shape, ops[-1].shape[0], shipment.raw_size)
        parts.wrap(model)
        item = parts.typical_item()
    runner = OnnxRunner(model.SerializeToString(), threads=1)
    return min(runner.latency(item) for _ in range(timings))


def _usual_parts(shape: Shape, outputs: int, raw_size: Sequence[int] | None) -> EndToEnd:
    channels, rows, columns = shape
    typical = (raw_size[0], raw_size[1]) if raw_size else None
    preprocessor = ImagePreprocessor(Sizing(rows=rows, columns=columns), channels, typical_size=typical)
    return EndToEnd(preprocessor, [Normalize(mean=0.5, std=0.25)], final_answer(Classification(), Target(), outputs))


def least_lossy(
    layer: Layer, shape: Shape, limits: Limits, shipment: Shipment, margin: float = LATENCY_MARGIN, timings: int = 1
) -> FileCost | None:
    """Return the least lossy form in which a network's file meets all limits, or None if none does.

    Latency is measured only if it is limited, and may take up the part `margin` of its limit.
    """
    if limits.exceeded(parameters=measure(layer, shape).parameters):
        return None
    in_floats = None
    for form in FORMS:
        if limits.exceeded(size=(size := file_bytes(layer, shape, form, shipment))):
            continue
        if limits.latency is None:
            return FileCost(form, size)
        latency = in_floats = in_floats or file_latency(layer, shape, "float32", shipment, timings)
        if form == "int8":
            latency = file_latency(layer, shape, form, shipment, timings)
            if latency * _WORTHWHILE_SPEEDUP > in_floats:
                return None
        if latency <= limits.latency * margin:
            return FileCost(form, size, latency)
    return None
