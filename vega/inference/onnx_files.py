"""Quantizing an ONNX file to int8, and storing text in it."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from vega.models.base import Array, Inputs
from vega.models.network import without_converter_noise
from vega.models.onnx_runner import OnnxRunner


def write_int8(source: Path, target: Path, batches: Iterable[Inputs]) -> None:
    """Quantize a file's weights channel by channel, and its activations to the ranges that these batches give."""
    from onnxruntime import quantization

    runner = OnnxRunner(source)

    class Batches(quantization.CalibrationDataReader):  # type: ignore[misc]
        """Hands the batches to onnxruntime's calibration, one at a time."""

        feeds = map(runner.feed, batches)

        def get_next(self) -> dict[str, Array] | None:
            """Return the next batch, or None after the last."""
            return next(self.feeds, None)

    with without_converter_noise():
        quantization.quantize_static(
            source,
            target,
            Batches(),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            # Seven bits of each weight: x86 processors without VNNI overflow on eight, which varies the results.
            reduce_range=True,
            # A table's category codes share a row with its numbers, and must reach their embedding exactly.
            op_types_to_quantize=None if runner.takes_images else ["Conv", "Gemm", "MatMul"],
        )


def set_properties(path: Path, properties: Mapping[str, str]) -> None:
    """Store texts in an ONNX file's metadata."""
    import onnx

    model = onnx.load(path)
    onnx.helper.set_model_props(model, dict(properties))
    onnx.save(model, path)
