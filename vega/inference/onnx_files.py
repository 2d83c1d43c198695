"""Writing a torch module as ONNX, rounding that to int8, and running it."""

import io
import logging
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from vega.errors import InputError, describe
from vega.networks.assembly import call, main_tensor

# Tracing takes a fraction of a second and torch.export ten, but each takes some networks that the other does not.
Exporter = Literal["tracing", "torch.export"]
_OPSET = 18
_OUTPUT = "output"


def by_name(inputs: Any) -> dict[str, Tensor]:
    """Return a batch's inputs under the names that they have in the file."""
    if isinstance(inputs, Tensor):
        return {"input": inputs}
    named = dict(inputs) if isinstance(inputs, Mapping) else {f"input_{n}": part for n, part in enumerate(inputs)}
    if odd := [name for name, part in named.items() if not isinstance(part, Tensor)]:
        raise InputError(f"ONNX takes tensors, and the network's '{odd[0]}' is a {type(named[odd[0]]).__name__}")
    return named


class _Flat(nn.Module):
    """Takes tensors side by side, and gives the main output alone."""

    def __init__(self, module: nn.Module, like: Any) -> None:
        super().__init__()
        self.network = module
        self._keys = list(like) if isinstance(like, Mapping) else None
        self._is_single = isinstance(like, Tensor)

    def forward(self, *parts: Tensor) -> Any:
        inputs = parts[0] if self._is_single else dict(zip(self._keys, parts, strict=True)) if self._keys else [*parts]
        return main_tensor(call(self.network, inputs))


def write_onnx(module: nn.Module, inputs: Any, path: Path, exporter: Exporter) -> None:
    """The batch may be of any size."""
    named = by_name(inputs)
    if exporter == "tracing":
        options: dict[str, Any] = {"dynamo": False, "dynamic_axes": {name: {0: "batch"} for name in (*named, _OUTPUT)}}
    else:
        batch = torch.export.Dim("batch")
        options = {"dynamo": True, "external_data": False, "dynamic_shapes": (tuple({0: batch} for _ in named),)}
    with _quietly():
        torch.onnx.export(
            _Flat(module, inputs).eval(),
            tuple(part.contiguous() for part in named.values()),
            str(path),
            input_names=list(named),
            output_names=[_OUTPUT],
            opset_version=_OPSET,
            **options,
        )


def write_int8(source: Path, target: Path, batches: Iterable[Any]) -> None:
    """Round weights channel by channel, and activations to the ranges that they have on these inputs."""
    from onnxruntime import quantization

    runner = OnnxRunner(source)

    class Batches(quantization.CalibrationDataReader):  # type: ignore[misc]
        feeds = map(runner.feed, batches)

        def get_next(self) -> Any:
            return next(self.feeds, None)

    with _quietly():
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


def set_property(path: Path, key: str, value: str) -> None:
    import onnx

    model = onnx.load(path)
    onnx.helper.set_model_props(model, {key: value})
    onnx.save(model, path)


class OnnxRunner:
    """Runs a file on the CPU, taking and giving torch's tensors."""

    def __init__(self, path: Path, threads: int | None = None) -> None:
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads or torch.get_num_threads(), 4
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch needs the cores in between
        try:
            self._session = onnxruntime.InferenceSession(os.fspath(path), options, ["CPUExecutionProvider"])
        except Exception as error:  # its errors have no common base
            raise InputError(f"onnxruntime cannot load {path}: {describe(error)}") from error
        self.properties: dict[str, str] = self._session.get_modelmeta().custom_metadata_map
        self.takes_images = all(len(entry.shape) == 4 for entry in self._session.get_inputs())
        self._names = [entry.name for entry in self._session.get_inputs()]

    def feed(self, inputs: Any) -> dict[str, Any]:
        named = by_name(inputs)
        return {name: named[name].contiguous().numpy() for name in self._names}

    def __call__(self, inputs: Any) -> Tensor:
        return torch.from_numpy(self._session.run(None, self.feed(inputs))[0])


@contextmanager
def _quietly() -> Iterator[None]:
    """The converters warn of much that may go wrong. Running their result shows whether it did."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
