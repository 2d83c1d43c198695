"""Building a `NetworkSpec` as a torch module, whether its parts are built in or a user's own, and calling it."""

import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from vega.config.binding import REQUIRED, signature_of
from vega.config.diagnostics import Diagnostics, blame
from vega.config.node import Node
from vega.networks.cuts import cut_as_recorded
from vega.networks.layers import DataShape
from vega.networks.marks import choosing
from vega.networks.quantization import give_bit_widths
from vega.networks.spec import (
    Compressed,
    Custom,
    Modules,
    NetworkSpec,
    describe_layers,
    is_described,
    plan_network,
    usual_data,
)
from vega.networks.torch_builder import build_layer

# Hugging Face's models call their scores `logits`, and torchvision's segmentation models call them `out`.
_MAIN_NAMES = ("logits", "out", "output")
_AUXILIARY_NAMES = ("aux_logits", "aux")


def build_module(spec: NetworkSpec, data: DataShape, inputs: object = None) -> nn.Module:
    """Build a network as a torch module. `inputs`, a real batch, is needed only if a chain's input is no tensor."""
    if is_described(spec):
        return build_layer(describe_layers(spec, data)[0], data.input_shape or ())
    if isinstance(spec, Compressed):
        whole = build_module(spec.whole, data, inputs)
        cut_as_recorded(whole, spec.how.pruning_record)
        with blame(spec.node):
            give_bit_widths(whole, spec.how.nbit_w_list, spec.how.nbit_a_list)
        return whole
    if isinstance(spec, Custom):
        with choosing(spec.choices):
            module = spec.construct(data)
        if not isinstance(module, nn.Module):
            raise TypeError(f"a network must be a torch.nn.Module, and {type(module).__name__} is not")
        return module
    assert isinstance(spec, Modules)
    modules: OrderedDict[str, nn.Module] = OrderedDict()
    if inputs is None and data.input_shape:
        inputs = torch.zeros(2, *data.input_shape)
    for position, (name, member) in enumerate(spec.members.items(), start=1):
        modules[name] = build_module(member, data.after(item_shape(inputs)) if modules else data, inputs)
        if inputs is not None and position < len(spec.members):
            with evaluating(modules[name]):
                inputs = call(modules[name], inputs)
    return nn.Sequential(modules)


def build_alone(desc: Node, fitted_to: Mapping[str, Any]) -> nn.Module:
    """Build a network outside a pipeline. A mistake raises ConfigError, and an unknown argument warns."""
    diagnostics = Diagnostics()
    spec = plan_network(desc, diagnostics)
    diagnostics.raise_errors()
    for problem in diagnostics.problems:
        warnings.warn(str(problem), stacklevel=3)
    assert spec is not None
    data = DataShape.from_json(fitted_to)
    if is_described(spec) and data.num_classes is None:
        data = usual_data(spec, data)
    return build_module(spec, data)


def call(module: nn.Module, inputs: object) -> Any:
    """Run a module on a batch's inputs, which are spread over the arguments of its `forward` if it has several."""
    if not isinstance(inputs, Mapping | list | tuple):
        return module(inputs)
    signature = signature_of(getattr(type(module), "forward", module))
    options = list(signature.options.values())[1:]  # without `self`
    if not isinstance(inputs, Mapping):
        takes_each = len(options) >= len(inputs) > 1 and options[1].default in (REQUIRED, None)
        return module(*inputs) if takes_each else module(inputs)
    if signature.takes_any_keyword or not options:
        return module(**inputs)
    if named := {key: value for key, value in inputs.items() if key in signature}:  # and not an id or a path
        return module(**named)
    tensors = [value for value in inputs.values() if isinstance(value, Tensor)]
    return module(tensors[0] if len(tensors) == 1 else inputs)


def item_shape(inputs: object) -> tuple[int, ...] | None:
    """Return the shape of one item of a batch, or None if the batch is not a single tensor."""
    return tuple(inputs.shape[1:]) if isinstance(inputs, torch.Tensor) else None


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Run the block with a module in evaluation mode and without gradients, then restore each submodule's mode."""
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for part, training in modes:
            part.training = training


def main_tensor(output: object) -> Tensor:
    """Return the logits or predictions in a network's output, which may be a tensor, a tuple, a dict or an object."""
    if isinstance(output, Tensor):
        return output
    if isinstance(output, list | tuple) and output:
        return main_tensor(output[0])
    if (named := _named_tensor(output, _MAIN_NAMES)) is not None:
        return named
    found = "None" if output is None else f"a {type(output).__name__}"
    if isinstance(output, Mapping):
        tensors = [value for value in output.values() if isinstance(value, Tensor)]
        if len(tensors) == 1:
            return tensors[0]
        found += f" with the keys {list(output)}"
    raise TypeError(
        f"the network returns {found}; it must return a tensor, a tuple that begins with one, "
        "or a dict or object that has one named 'logits', 'out' or 'output'"
    )


def auxiliary_tensor(output: object) -> Tensor | None:
    """Return the scores of an auxiliary head, if the network gives any."""
    if isinstance(output, list | tuple):
        return output[1] if len(output) > 1 else None
    return _named_tensor(output, _AUXILIARY_NAMES)


def _named_tensor(output: object, names: tuple[str, ...]) -> Tensor | None:
    values = (output.get(name) if isinstance(output, Mapping) else getattr(output, name, None) for name in names)
    return next((value for value in values if isinstance(value, Tensor)), None)
