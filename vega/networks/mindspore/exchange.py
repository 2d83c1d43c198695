"""Passing batches and weights between torch and MindSpore. Weights are stored in torch's form by both engines."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np
import torch
from mindspore import nn
from numpy.typing import NDArray

from vega.errors import InputError
from vega.networks.mindspore.names import as_state_dict, torch_names, without_training_state

_NARROWER = {torch.int64: torch.int32, torch.float64: torch.float32}  # as most of MindSpore's kernels want them


def as_array(tensor: torch.Tensor) -> NDArray[np.generic]:
    """Return a tensor's values as a NumPy array of a type that MindSpore takes."""
    return tensor.detach().to(_NARROWER.get(tensor.dtype, tensor.dtype)).contiguous().numpy()


def to_mindspore(value: object) -> Any:
    """Convert the torch tensors in a value, also inside dicts, lists and tuples."""
    return _each(value, torch.Tensor, lambda tensor: ms.Tensor(as_array(tensor)))


def to_torch(value: object) -> Any:
    """Convert the MindSpore tensors in a value, also inside dicts, lists and tuples."""

    def convert(tensor: ms.Tensor) -> torch.Tensor:
        copy = torch.from_numpy(np.array(tensor.asnumpy()))
        return copy.to({torch.int32: torch.int64, torch.float16: torch.float32}.get(copy.dtype, copy.dtype))

    return _each(value, ms.Tensor, convert)


def _each(value: Any, kind: type, convert: Callable[..., object]) -> object:
    if isinstance(value, kind):
        return convert(value)
    if isinstance(value, Mapping):
        return {key: _each(item, kind, convert) for key, item in value.items()}
    return type(value)(_each(item, kind, convert) for item in value) if type(value) in (list, tuple) else value


def call_cell(cell: nn.Cell, inputs: object) -> Any:
    """Run a cell on a batch's inputs. A dict is passed as keyword arguments."""
    if isinstance(inputs, Mapping):
        return cell(**inputs)
    return cell(inputs if isinstance(inputs, ms.Tensor) else ms.mutable(inputs))


class CellWeights:
    """Reads and writes a cell's weights under torch's names, which stay valid if the cell is wrapped later."""

    def __init__(self, cell: nn.Cell) -> None:
        cell.init_parameters_data()
        self._cell = cell
        self._own = {parameter.name: parameter for parameter in cell.get_parameters()}
        self.parameters = {name: self._own[own] for own, name in torch_names(self._own).items()}

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Return copies of the weights, as torch would have them."""
        return as_state_dict({name: parameter.asnumpy() for name, parameter in self._own.items()})

    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        """Set the cell's weights from a torch state dict."""
        for name, parameter in self.parameters.items():
            parameter.set_data(ms.Tensor(np.array(state[name].detach().numpy()), parameter.dtype))

    def mirror(self) -> torch.nn.Module:
        """Return a torch stand-in with copies of the weights, for code that loads, freezes or runs a torch module."""
        trained = {name for name, parameter in self.parameters.items() if parameter.requires_grad}
        return _Mirror(self._cell, self.state_dict(), trained)

    def follow(self, mirror: torch.nn.Module) -> None:
        """Copy the weights of a `mirror` back into the cell, and freeze those that it has frozen."""
        self.load_state_dict(mirror.state_dict())
        for name, parameter in mirror.named_parameters():
            self.parameters[name].requires_grad = parameter.requires_grad
        frozen = {id(self.parameters[name]) for name, own in mirror.named_parameters() if not own.requires_grad}
        for _, part in self._cell.cells_and_names():
            if isinstance(part, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d) and id(part.gamma) in frozen:
                part.use_batch_statistics = False

    def save_checkpoint(self, path: Path) -> None:
        """Write the weights in MindSpore's own format, under its own names."""
        ms.save_checkpoint([{"name": name, "data": parameter} for name, parameter in self._own.items()], str(path))


class _Mirror(torch.nn.Module):
    """A torch module that holds copies of a cell's weights, and runs that cell."""

    def __init__(self, cell: nn.Cell, state: Mapping[str, torch.Tensor], trained: set[str]) -> None:
        super().__init__()
        self._cell = cell
        for name, tensor in state.items():  # directly, since registering refuses a dot in a name
            if name in trained:
                self._parameters[name] = torch.nn.Parameter(tensor)
            else:
                self._buffers[name] = tensor

    def forward(self, *inputs: object, **named: object) -> object:
        """Run the cell, with its own weights."""
        return to_torch(call_cell(self._cell, to_mindspore(named or inputs[0])))


def read_checkpoint(path: Path) -> dict[str, torch.Tensor]:
    """Return the weights in a MindSpore checkpoint as a torch state dict."""
    try:
        stored = ms.load_checkpoint(str(path))
    except Exception as error:  # a damaged file can raise anything
        raise InputError(f"it is not whole ({type(error).__name__})") from error
    arrays = {name: value.asnumpy() for name, value in stored.items() if isinstance(value, ms.Tensor)}
    return as_state_dict(without_training_state(arrays))
