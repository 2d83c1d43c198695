"""A torch network behind the `FittedModel` interface, for prediction and ONNX export."""

import copy
import io
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from vega.config.diagnostics import Diagnostics, config_error
from vega.config.node import Node
from vega.errors import InputError
from vega.lazy import require_extra
from vega.models.base import Array, FittedModel, Inputs, write_state
from vega.networks.assembly import build_alone, call, main_tensor
from vega.networks.folding import Form, Op, fold
from vega.networks.int8 import Quantization
from vega.networks.int8_simulation import SimulatedInt8, calibrate
from vega.networks.mindspore.limits import users_cells
from vega.networks.quantization import InputQuantizer, for_export
from vega.networks.spec import is_described, plan_network, stored_layers
from vega.networks.weights import load_weights, snapshot_weights

_OPSET = 18
_OUTPUT = "output"


class Network(FittedModel):
    """A network that is built from its description, and runs on the CPU in evaluation mode.

    If `QuantizePipeStep` has quantized it, `module` has the weights before rounding, and `predict` rounds them.
    """

    def __init__(self, desc: Node, fitted_to: Mapping[str, Any], module: nn.Module | None = None) -> None:
        """`module` is the network, if that is built already."""
        spec = plan_network(desc, Diagnostics())
        if spec and (cells := users_cells(spec)):
            raise config_error(cells[0].node["type"].origin, "is a MindSpore Cell; load it with backend='mindspore'")
        self.is_built_in = bool(spec and is_described(spec))
        self.module = (build_alone(desc, fitted_to) if module is None else module).eval()
        self._quantizers = [part for part in self.module.modules() if isinstance(part, InputQuantizer)]
        self._description = desc.plain(), fitted_to
        # A user's own module gets its form only as an ONNX graph, when it is exported.
        self.quantization = Quantization.of(fitted_to) if self.is_built_in else Quantization()

    @property
    def is_quantized(self) -> bool:  # type: ignore[override]
        return bool(self._quantizers) or self.quantization.form == "int8"

    @cached_property
    def ops(self) -> list[Op]:
        """The operations of the network with its batch norms folded. Raises InputError unless it is built in."""
        desc, fitted_to = self._description
        if not (described := self.is_built_in and stored_layers(desc, fitted_to)):
            raise InputError("only a network of built-in parts can be folded and quantized")
        return fold(described[0], tuple(fitted_to["input_shape"]))

    def as_shipped(self) -> nn.Module:
        """Return a module that shares the weights of `module`, and rounds as the network's ONNX file does."""
        is_float = self.quantization.form == "float32"
        return self.module if is_float else SimulatedInt8(self.module, self.ops, self.quantization)

    def calibrated(self, form: Form, batches: Iterable[Inputs]) -> "Network":
        """Return a copy of the network whose file has this form, calibrated on these batches."""
        other = self.copy()
        other.quantization = calibrate(other.module, self.ops, form, map(torch.as_tensor, batches))
        return other

    def copy(self) -> "Network":
        """Return the same network with weights of its own."""
        other = copy.copy(self)
        other.module = copy.deepcopy(self.module)
        return other

    def predict(self, inputs: Inputs) -> Array:
        with torch.no_grad():
            outputs = main_tensor(call(self.as_shipped(), _as_tensors(inputs))).detach()
        return (outputs if outputs.dtype == torch.float64 else outputs.float()).numpy()

    def save(self, path: Path) -> None:
        write_state(snapshot_weights(self.module), path)

    def load(self, path: Path, head: Sequence[str] = ()) -> None:
        """Load the weights, except for those whose names start with a prefix in `head`."""
        load_weights(self.module, path, head, by_order=self.is_built_in)

    def cost(self) -> dict[str, float]:
        return {"parameters": sum(weight.numel() for weight in self.module.parameters())}

    def to_onnx(self, path: Path, sample: Inputs) -> None:
        next(iter(self.onnx_exporters().values()))(path, sample)

    def onnx_exporters(self) -> Mapping[str, Callable[[Path, Inputs], None]]:
        direct = {"its description": self._to_onnx_from_description} if self.is_built_in else {}
        if self.quantization.form != "float32":
            return direct
        # Tracing takes a second or so and torch.export ten, but each takes networks that the other does not.
        return direct | {"tracing": self._to_onnx_by_tracing, "torch.export": self._to_onnx_by_torch_export}

    def _to_onnx_from_description(self, path: Path, sample: Inputs) -> None:
        from vega.networks.onnx_layers import write_graph  # training has no need of onnx, which is slow to import

        path.write_bytes(write_graph(self.ops, self.module, self.quantization).SerializeToString())

    def _to_onnx_by_tracing(self, path: Path, sample: Inputs) -> None:
        sides = {
            name: {0: "batch"} | ({1: "tokens"} if _are_tokens(part) else {})
            for name, part in onnx_inputs(sample).items()
        }
        self._export(path, sample, dynamo=False, dynamic_axes=sides | {_OUTPUT: {0: "batch"}})

    def _to_onnx_by_torch_export(self, path: Path, sample: Inputs) -> None:
        require_extra("onnx", "this exporter", "onnxscript")
        batch = torch.export.Dim("batch")
        lengths = ({1: torch.export.Dim.AUTO} if _are_tokens(part) else {} for part in onnx_inputs(sample).values())
        sides = tuple({0: batch} | each for each in lengths)
        self._export(path, sample, dynamo=True, external_data=False, dynamic_shapes=(sides,))

    def _export(self, path: Path, sample: Inputs, **options: Any) -> None:
        module, named = _FlatInputs(self.module, sample).eval(), onnx_inputs(sample)
        options |= {"input_names": list(named), "output_names": [_OUTPUT], "opset_version": _OPSET}
        with for_export(self.module) as has_integers, without_converter_noise():
            if has_integers:  # which must not be multiplied out
                options |= {"optimize" if options["dynamo"] else "do_constant_folding": False}
            torch.onnx.export(module, tuple(map(torch.from_numpy, named.values())), str(path), **options)
        if has_integers:
            import onnx

            from vega.networks.onnx_graph import pack_nibbles, shorten_names

            shorten_names((model := pack_nibbles(onnx.load(path))).graph)
            onnx.save(model, path)


def _are_tokens(inputs: Array) -> bool:
    """Tell whether inputs look like token ids or their mask, whose length may differ from batch to batch."""
    return inputs.ndim == 2 and inputs.dtype.kind in "ib"


class _FlatInputs(nn.Module):
    """Takes a network's inputs as separate arguments, as an ONNX file does, and returns its main output alone."""

    def __init__(self, module: nn.Module, sample: Inputs) -> None:
        super().__init__()
        self.network = module
        self._keys = list(sample) if isinstance(sample, Mapping) else None
        self._is_single = isinstance(sample, np.ndarray)

    def forward(self, *parts: Tensor) -> Tensor:
        if self._keys:
            return main_tensor(call(self.network, dict(zip(self._keys, parts, strict=True))))
        return main_tensor(call(self.network, parts[0] if self._is_single else list(parts)))


def onnx_inputs(inputs: Inputs) -> dict[str, Array]:
    """Return a batch's arrays under the names that they have in an ONNX file."""
    if isinstance(inputs, list | tuple):
        inputs = {f"input_{number}": part for number, part in enumerate(inputs)}
    named = inputs if isinstance(inputs, Mapping) else {"input": inputs}
    for name, part in named.items():
        if not isinstance(part, np.ndarray):
            kind = f"tensor of {part.dtype} in {part.layout}" if isinstance(part, Tensor) else type(part).__name__
            raise InputError(f"ONNX takes tensors that NumPy can hold, and the network's '{name}' is a {kind}")
    return {name: np.ascontiguousarray(part) for name, part in named.items()}


@contextmanager
def without_converter_noise() -> Iterator[None]:
    """Silence the ONNX exporters. Their many warnings are speculative, and running the file shows any real fault."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def as_arrays(inputs: object) -> Inputs:
    """Convert a loader's input tensors to the NumPy arrays that `predict` takes, sharing memory where possible."""
    if isinstance(inputs, Mapping):
        inputs = dict(inputs)  # torch's pytree skips other mappings, such as a tokenizer's output
    arrays: Inputs = tree_map_only(Tensor, _as_array, inputs)
    return arrays


def _as_array(tensor: Tensor) -> Array | Tensor:
    try:
        return tensor.numpy(force=True)
    except TypeError:  # NumPy has no bfloat16 and no sparse arrays, so these reach the network as they are
        return tensor


def _as_tensors(inputs: object) -> object:
    if isinstance(inputs, np.ndarray):  # the usual case, and walking a tree would add to a measured latency
        return torch.from_numpy(inputs) if inputs.dtype.kind in "biufc" else inputs  # text has no tensor
    return tree_map_only(np.ndarray, _as_tensors, inputs)
