"""A folded network in torch, with the rounding of an int8 file simulated, for calibration and for fine-tuning."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, assert_never

import torch
from torch import Tensor, nn
from torch.nn import functional

from vega.networks import int8, layers
from vega.networks.folding import Form, Join, Op, Range
from vega.networks.int8 import GATE_GRIDS, HARDSIGMOID, TOP, Quantization
from vega.networks.quantization import quantize_weights
from vega.networks.torch_builder import build_leaf
from vega.networks.traversal import child_path

_TINY = 1e-12
_SAMPLED_VALUES = 2**14  # of each tensor in each batch, besides its extremes
_CLIPPINGS = 12  # that calibration tries, each a fifth narrower than the one before
# Channels go half the way to being alike. On MobileNetV3 both more and less than that lose more.
_EQUALIZATION, _LEAST_FACTOR = 0.5, 1 / 32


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


def input_factors(op: Op, factors: Mapping[Op, Any]) -> Tensor:
    """Return what a convolution's weights are multiplied by to undo its input's factors, or 1 if that has none."""
    if not (isinstance(op.kind, layers.Conv) and op.inputs[0] in factors):
        return torch.ones(())
    by_group = torch.as_tensor(factors[op.inputs[0]]).view(-1, op.weight_shape[1], 1, 1)
    return by_group.repeat_interleave(op.shape[0] // len(by_group), 0)


def weight_steps(weight: Tensor, largest: int) -> Tensor:
    """Return the step of each output channel's integer weights, in a shape that broadcasts to the weights."""
    return weight.detach().abs().amax(tuple(range(1, weight.dim())), keepdim=True).clamp_min(_TINY) / largest


class SimulatedInt8(nn.Module):
    """Runs a built network as its quantized file does. Gradients pass straight through to the network's own weights.

    The network must stay in evaluation mode, since the file has its batch norms' statistics as constants.
    """

    def __init__(self, network: nn.Module, ops: Sequence[Op], quantization: Quantization) -> None:
        super().__init__()
        self.network, self._ops = network, ops
        self._form, self._grids = quantization.form, quantization.grids(ops)
        self._factors = {op: torch.from_numpy(own) for op, own in quantization.channel_factors(ops).items()}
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
                step, zero = self._grids[op]
                features = _Round.apply(features, step * self._factors.get(op, 1.0), zero)
            values[op] = features
            for source in op.inputs:
                if self._last_readers[source] is op:
                    values.pop(source, None)
        return features

    def _compute(self, op: Op, inputs: list[Tensor]) -> Tensor:
        part: Any
        if op.kind in GATE_GRIDS and op in self._grids and op.inputs[0] in self._factors:
            step, zero = GATE_GRIDS[op.kind]
            # The file reads a hardsigmoid off these bytes, whose middle lies half a step below their zero point.
            inputs = [_Round.apply(inputs[0], step, zero) + (step / 2 if op.kind == HARDSIGMOID else 0)]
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
                weight, bias = folded_weights(self.network, op)
                if self._form != "float32":
                    weight = weight + self._rounding_error(op, weight.detach())
                return self._apply_weights(op, inputs[0], weight, bias)
            case layers.GlobalPool():
                return functional.adaptive_avg_pool2d(inputs[0], 1)
            case layers.Norm() | layers.Bits() | layers.Tokens() | layers.LayerNorm():
                part = self.network.get_submodule(op.path)
            case layers.Activation() | layers.MaxPool() | layers.MeanPool() | layers.AveragePool() | layers.Flatten():
                part = build_leaf(op.kind, op.shape)
            case layers.Upsample() | layers.PixelShuffle() | layers.TwoViews() | layers.MeanOfViews():
                part = build_leaf(op.kind, op.shape).eval()
            case layers.Interactions() | layers.Attention() | layers.ClassToken():
                part = build_leaf(op.kind, op.shape)
            case _:
                assert_never(op.kind)
        output: Tensor = part(inputs[0])
        return output

    def _rounding_error(self, op: Op, weight: Tensor) -> Tensor:
        factors = input_factors(op, self._factors)
        steps = weight_steps(weight * factors, int8.largest_weight(op, self._grids)) / factors
        return (weight / steps).round() * steps - weight

    def _apply_weights(self, op: Op, features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        part: Any = self.network.get_submodule(op.path)
        if isinstance(op.kind, layers.Conv):
            stride = op.kind.stride
            if weight.shape[2:] == (1, 1):  # the same result, without the bug that onednn.py describes
                features, stride = features[..., ::stride, ::stride], 1
            return functional.conv2d(features, weight, bias, stride, part.padding, part.dilation, part.groups)
        if isinstance(op.kind, layers.Linear):
            return functional.linear(features, weight, bias)
        embedded: Tensor = torch.func.functional_call(part, {"weight": weight.T}, features)
        return embedded

    def correct_bias(self, op: Op, mean_input: Tensor) -> None:
        """Subtract from an operation's bias the mean shift that rounding its weights causes."""
        error = self._rounding_error(op, folded_weights(self.network, op)[0])
        shift = self._apply_weights(op, mean_input[None], error, None).reshape(len(error), -1).mean(1)
        self.network.get_parameter(child_path(op.norm or op.path, "bias")).sub_(shift)


class _Round(torch.autograd.Function):
    """Fake quantization to bytes, with one step or one for each channel. Clipped values get no gradient."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, step: Tensor | float, zero: int) -> Tensor:
        steps = features / step
        ctx.save_for_backward(steps)
        ctx.bounds = -zero - 0.5, TOP - zero + 0.5
        return steps.round().clamp_(-zero, TOP - zero).mul_(step)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return torch.ops.aten.hardtanh_backward(gradient, *ctx.saved_tensors, *ctx.bounds), None, None


def calibrate(network: nn.Module, ops: Sequence[Op], form: Form, batches: Iterable[Tensor]) -> Quantization:
    """Choose the quantized tensors' factors and ranges from some batches, and correct the network's biases in place."""
    if form == "float32":
        return Quantization()
    observers = {op: _Observer(op) for op in int8.quantized_tensors(ops, form)}
    biased = [op for op in ops if isinstance(op.kind, layers.Conv | layers.Linear) and op.has_bias]
    sums = {op.inputs[0]: torch.zeros(op.inputs[0].shape) for op in biased}
    counts = dict.fromkeys(sums, 0)  # which differ where a network takes several views of an item

    def observe(op: Op, features: Tensor) -> None:
        if op in sums:
            sums[op] += features.sum(0)
            counts[op] += len(features)
        if op in observers:
            observers[op].add(features)

    with torch.no_grad():
        in_floats = SimulatedInt8(network, ops, Quantization())
        for batch in batches:
            in_floats(batch, observe)
        factors = [observers[group[0]].factors() for group in int8.scaled_groups(ops, form)]
        by_tensor = Quantization(form, (), factors).channel_factors(ops)
        ranges: dict[Op, Range] = {}
        for op, observer in observers.items():
            if int8.keeps_grid(op) and op.inputs[0] in ranges:
                ranges[op] = ranges[op.inputs[0]]
            else:
                own = torch.as_tensor(by_tensor.get(op, 1.0)).flatten()
                ranges[op] = (0.0, 1.0) if op.kind == HARDSIGMOID else observer.best_range(own)
        quantization = Quantization(form, list(ranges.values()), factors)
        simulated = SimulatedInt8(network, ops, quantization)
        for op in biased:
            simulated.correct_bias(op, sums[op.inputs[0]] / counts[op.inputs[0]])
    return quantization


class _Observer:
    """Keeps the extremes of each channel of a tensor, and a sample of its pixels."""

    def __init__(self, op: Op) -> None:
        self._sensitive, self._generator = op.sensitive, torch.Generator().manual_seed(0)
        self._low, self._high = torch.zeros(op.shape[0]), torch.zeros(op.shape[0])
        self._samples: list[Tensor] = []

    def add(self, features: Tensor) -> None:
        """Take note of a batch."""
        pixels = features.movedim(1, -1).reshape(-1, features.shape[1])
        picked = torch.randint(len(pixels), [math.ceil(_SAMPLED_VALUES / pixels.shape[1])], generator=self._generator)
        self._samples.append(pixels[picked].clamp(*self._sensitive))
        self._low = self._low.minimum(pixels.amin(0).clamp(*self._sensitive))
        self._high = self._high.maximum(pixels.amax(0).clamp(*self._sensitive))

    def factors(self) -> bytes:
        """Return for each channel the factor, in 255ths, that brings its reach near that of the widest channel."""
        reach = self._high.maximum(-self._low).clamp_min(_TINY)
        factors = (reach / reach.max()).pow(_EQUALIZATION).clamp_min(_LEAST_FACTOR)
        return bytes((factors * TOP).ceil().int().tolist())

    def best_range(self, factors: Tensor) -> Range:
        """Return the range with the least squared error, among narrower and narrower ones. Outliers get clipped."""
        values, errors = torch.cat(self._samples) / factors, {}
        low, high = float((self._low / factors).min()), float((self._high / factors).max())
        for turn in range(_CLIPPINGS):
            reach = max(-low, high) * 0.8**turn
            # An activation's flat end must stay in range: hardswish is 0 at -3, and is not just above that.
            bounds = low if self._sensitive[0] > -math.inf else max(low, -reach), min(high, reach)
            errors[bounds] = float((_Round.apply(values, *int8.grid_for(bounds)) - values).square().sum())
        return min(errors, key=errors.__getitem__)
