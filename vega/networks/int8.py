"""A folded network in torch, with the rounding of an int8 file simulated, for calibration and for fine-tuning."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, assert_never

import torch
from torch import Tensor, nn
from torch.nn import functional

from vega.networks import layers
from vega.networks.folding import Form, Join, Op, Range, largest_weight, quantized_tensors
from vega.networks.quantization import quantize_weights
from vega.networks.torch_builder import build_leaf

QUANTIZATION_KEY = "quantization"  # in a model's `fitted_to`
TOP = 255  # of a quantized activation
_TINY_WEIGHT, _NARROWEST_RANGE = 1e-12, 1e-3
_SAMPLED_VALUES = 2**14  # of each tensor in each batch, besides its extremes
_CLIPPINGS = 12  # that calibration tries, each a fifth narrower than the one before


@dataclass(frozen=True)
class Quantization:
    """The form of a model's file, and for `int8` the range of each of its `quantized_tensors`."""

    form: Form = "float32"
    ranges: Sequence[Range] = ()

    @classmethod
    def of(cls, fitted_to: Mapping[str, Any]) -> "Quantization":
        """Read it from a stored model's `fitted_to`."""
        stored = fitted_to.get(QUANTIZATION_KEY) or {}
        return cls(stored.get("form", "float32"), stored.get("ranges", ()))

    def to_json(self) -> dict[str, Any]:
        """Return the form that is stored in a model's `fitted_to`."""
        return {"form": self.form} | ({"ranges": [list(pair) for pair in self.ranges]} if self.ranges else {})

    def grids(self, ops: Sequence[Op]) -> dict[Op, tuple[float, int]]:
        """Return the step and the zero point of each quantized tensor."""
        return dict(zip(quantized_tensors(ops, self.form), map(_grid, self.ranges), strict=True))


def _grid(bounds: Range) -> tuple[float, int]:
    step = max(bounds[1] - bounds[0], _NARROWEST_RANGE) / TOP
    return step, round(-bounds[0] / step)


def norm_factors(norm: Any) -> tuple[Tensor, Tensor]:
    """Return the factor and the shift that a batch norm applies to each channel in inference."""
    factor = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return factor, norm.bias - norm.running_mean * factor


def folded_weights(module: nn.Module, op: Op) -> tuple[Tensor, Tensor | None]:
    """Return an operation's weights, as `Op.weight_shape`, and its bias, with its batch norm folded into both."""
    part: Any = module.get_submodule(op.path)
    if isinstance(op.kind, layers.Embedding):
        return part.weight.T, None
    assert isinstance(op.kind, layers.Conv | layers.Linear)
    weight, bias = part.weight, part.bias
    if op.kind.bits and op.kind.bits.weights:
        weight = quantize_weights(weight, op.kind.bits.weights)
    if op.norm is None:
        return weight, bias
    factor, shift = norm_factors(module.get_submodule(op.norm))
    return weight * factor.view(-1, *[1] * (weight.dim() - 1)), shift if bias is None else shift + bias * factor


def weight_steps(weight: Tensor, largest: int) -> Tensor:
    """Return the step of each output channel's integer weights, in a shape that broadcasts to the weights."""
    return weight.detach().abs().amax(tuple(range(1, weight.dim())), keepdim=True).clamp_min(_TINY_WEIGHT) / largest


class SimulatedInt8(nn.Module):
    """Runs a built network as its quantized file does. Gradients pass straight through to the network's own weights.

    The network must stay in evaluation mode, since the file has its batch norms' statistics as constants.
    """

    def __init__(self, network: nn.Module, ops: Sequence[Op], quantization: Quantization) -> None:
        super().__init__()
        self.network, self._ops = network, ops
        self._form, self._grids = quantization.form, quantization.grids(ops)
        self._last_readers = {source: op for op in ops for source in op.inputs}

    def forward(self, features: Tensor, observe: Callable[[Op, Tensor], None] | None = None) -> Tensor:
        values: dict[Op, Tensor] = {}
        for op in self._ops:
            features = self._compute(op, [values[source] for source in op.inputs] or [features])
            if op.activation:
                features = build_leaf(op.activation, op.shape)(features)
            if observe:
                observe(op, features)
            if op in self._grids:
                features = _Round.apply(features, *self._grids[op])
            values[op] = features
            for source in op.inputs:
                if self._last_readers[source] is op:
                    values.pop(source, None)
        return features

    def _compute(self, op: Op, inputs: list[Tensor]) -> Tensor:
        part: Any
        match op.kind:
            case None:
                return inputs[0]
            case Join.ADD:
                return inputs[0] + inputs[1]
            case Join.MULTIPLY:
                return inputs[0] * inputs[1]
            case Join.CONCATENATE:
                return torch.cat(inputs, 1)
            case layers.Conv() | layers.Linear() | layers.Embedding():
                return self._weighted(op, inputs[0])
            case layers.GlobalPool():
                return functional.adaptive_avg_pool2d(inputs[0], 1)
            case layers.Norm() | layers.Bits():
                part = self.network.get_submodule(op.path)
            case layers.Activation() | layers.MaxPool() | layers.MeanPool() | layers.AveragePool() | layers.Flatten():
                part = build_leaf(op.kind, op.shape)
            case _:
                assert_never(op.kind)
        output: Tensor = part(inputs[0])
        return output

    def _weighted(self, op: Op, features: Tensor) -> Tensor:
        part: Any = self.network.get_submodule(op.path)
        weight, bias = folded_weights(self.network, op)
        if self._form != "float32":
            steps = weight_steps(weight, largest_weight(op, self._form))
            weight = weight + ((weight / steps).round() * steps - weight).detach()
        if isinstance(op.kind, layers.Conv):
            stride = op.kind.stride
            if weight.shape[2:] == (1, 1):  # the same result, without the bug that narrow_shortcuts.py describes
                features, stride = features[..., ::stride, ::stride], 1
            return functional.conv2d(features, weight, bias, stride, part.padding, part.dilation, part.groups)
        if isinstance(op.kind, layers.Linear):
            return functional.linear(features, weight, bias)
        embedded: Tensor = torch.func.functional_call(part, {"weight": weight.T}, features)
        return embedded


class _Round(torch.autograd.Function):
    """Fake quantization of a tensor. On the CPU it is several times as fast as torch's own, which is not vectorized."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, step: float, zero: int) -> Tensor:
        ctx.save_for_backward(features)
        ctx.bounds = (-zero - 0.5) * step, (TOP - zero + 0.5) * step
        return features.div(step).round_().clamp_(-zero, TOP - zero).mul_(step)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return torch.ops.aten.hardtanh_backward(gradient, *ctx.saved_tensors, *ctx.bounds), None, None


def calibrate(network: nn.Module, ops: Sequence[Op], form: Form, batches: Iterable[Tensor]) -> Quantization:
    """Choose for each quantized tensor the range that rounds its values on these batches with the least error."""
    samples: dict[Op, list[Tensor]] = {op: [] for op in quantized_tensors(ops, form)}
    if not samples:
        return Quantization(form)
    extremes = dict.fromkeys(samples, (0.0, 0.0))
    generator = torch.Generator().manual_seed(0)

    def observe(op: Op, features: Tensor) -> None:
        if op in samples:
            picked = torch.randint(features.numel(), [_SAMPLED_VALUES], generator=generator)
            samples[op].append(features.take(picked).clamp(*op.sensitive))
            low, high = torch.stack([features.amin(), features.amax()]).clamp(*op.sensitive).tolist()
            extremes[op] = min(extremes[op][0], low), max(extremes[op][1], high)

    in_floats = SimulatedInt8(network, ops, Quantization())
    with torch.no_grad():
        for batch in batches:
            in_floats(batch, observe)
    ranges: dict[Op, Range] = {}
    for op, values in samples.items():
        if isinstance(op.kind, layers.MaxPool | layers.Flatten) and op.inputs[0] in ranges:
            ranges[op] = ranges[op.inputs[0]]  # they only move values, which then need not be rounded again
        elif op.kind == layers.Activation("hardsigmoid"):
            ranges[op] = 0.0, 1.0  # the file relies on this
        else:
            ranges[op] = _best_range(torch.cat(values), extremes[op], op.sensitive)
    return Quantization(form, list(ranges.values()))


def _best_range(values: Tensor, extremes: Range, sensitive: Range) -> Range:
    """Return the range with the least squared error, among narrower and narrower ones. Rare outliers get clipped."""
    (low, high), errors = extremes, {}
    for turn in range(_CLIPPINGS):
        reach = max(-low, high) * 0.8**turn
        # An activation's flat end must stay in range: hardswish is 0 at -3, and is not just above that.
        bounds = low if sensitive[0] > -math.inf else max(low, -reach), min(high, reach)
        errors[bounds] = float((_Round.apply(values, *_grid(bounds)) - values).square().sum())
    return min(errors, key=errors.__getitem__)
