"""Fake quantization: layers that compute in floats on values of a few bits. Gradients pass straight through."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vega.datasets.tensors import is_mps
from vega.networks.layers import Bits
from vega.networks.measure import FLOAT_BITS, bits_by_layer

# By bits: the step, in standard deviations, that quantizes a normal distribution with the least error (Max, 1960).
_BEST_STEPS = {1: 1.596, 2: 0.996, 3: 0.586, 4: 0.335, 5: 0.188, 6: 0.104, 7: 0.057}
_HEAVY_TAILS = 1.5  # activations reach further than a normal distribution
_RANGE_MOMENTUM = 0.05
_RANGE_ITEMS = 16
_TINY = 1e-12


class _Quantized(nn.Module):
    """The rounding that a quantized convolution and a quantized linear layer share."""

    weight: Tensor
    is_for_export = False

    def use(self, bits: Bits) -> None:
        """Set the layer's bit widths."""
        self.bits = bits
        self.inputs = InputQuantizer(bits.inputs) if bits.inputs else nn.Identity()

    def rounded_weight(self) -> Tensor:
        """Return the weights as the layer computes with them."""
        if self.is_for_export:
            return self.get_buffer("integers").float() * self.get_buffer("steps")
        return quantize_weights(self.weight, self.bits.weights) if self.bits.weights else self.weight


class QuantizedConv(_Quantized, nn.Conv2d):
    """A convolution with quantized weights and inputs. After `bits` it takes the arguments of Conv2d."""

    def __init__(self, bits: Bits, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.use(bits)

    def forward(self, features: Tensor) -> Tensor:
        outputs: Tensor = self._conv_forward(self.inputs(features), self.rounded_weight(), self.bias)
        return outputs


class QuantizedLinear(_Quantized, nn.Linear):
    """A linear layer with quantized weights and inputs. After `bits` it takes the arguments of Linear."""

    def __init__(self, bits: Bits, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.use(bits)

    def forward(self, features: Tensor) -> Tensor:
        return nn.functional.linear(self.inputs(features), self.rounded_weight(), self.bias)


def quantizable_layers(module: nn.Module) -> list[Any]:
    """Return the layers of a user's module that can have bit widths. A subclass of theirs may compute anything."""
    return [part for part in module.modules() if type(part) in (nn.Conv2d, nn.Linear) or isinstance(part, _Quantized)]


def give_bit_widths(module: nn.Module, weights: Sequence[int] | None, inputs: Sequence[int] | None) -> None:
    """Quantize a user's module in place. Each list has a bit width for each of its `quantizable_layers`, in order."""
    layers = quantizable_layers(module)
    for layer, bits in zip(layers, bits_by_layer(len(layers), weights, inputs), strict=True):
        if bits:
            layer.__class__ = QuantizedConv if isinstance(layer, nn.Conv2d) else QuantizedLinear
            layer.use(bits)
            layer.register_forward_pre_hook(_do_nothing)


def _do_nothing(*_: object) -> None:
    """A hook on a layer keeps torch's transformer from its fused path, which would read the weights unrounded."""


def mean_weight_bits(module: nn.Module, widths: Sequence[int] | None) -> float:
    """Return the mean bits of a weight, if a module's `quantizable_layers` have these widths."""
    counts = [layer.weight.numel() for layer in quantizable_layers(module)]
    return float(np.average(widths, weights=counts)) if widths and counts else FLOAT_BITS


@contextmanager
def for_export(module: nn.Module) -> Iterator[bool]:
    """Within the block, a module computes as its ONNX file is to. Yields whether any weights are integers then."""
    layers = [part for part in module.modules() if isinstance(part, _Quantized) and part.bits.weights]
    for layer in layers:
        integers, steps = integer_weights(layer.weight, layer.bits.weights or FLOAT_BITS)
        layer.register_buffer("integers", integers)
        layer.register_buffer("steps", steps)
    parts: list[Any] = [*layers, *(part for part in module.modules() if isinstance(part, InputQuantizer))]
    for part in parts:
        part.is_for_export = True
    try:
        yield bool(layers)
    finally:
        for part in parts:
            part.is_for_export = False
        for layer in layers:
            del layer.integers, layer.steps


def integer_weights(weight: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Return weights as signed integers, and a step for each output channel. One bit keeps only the sign."""
    rows = weight.detach().flatten(1)
    if bits == 1:
        integers, step = torch.where(rows < 0, -1.0, 1.0), rows.abs().mean(1, keepdim=True)
    else:
        top = 2 ** (bits - 1) - 1
        step = rows.abs().amax(1, keepdim=True) / top
        if bits in _BEST_STEPS:
            step = step.minimum(_BEST_STEPS[bits] * rows.square().mean(1, keepdim=True).sqrt())
        step = step.clamp_min(_TINY)
        integers = (rows / step).round().clamp(-top - 1, top)
    stored = integers.reshape(weight.shape).to(torch.int8 if bits <= 8 else torch.int16)
    return stored, step.reshape(-1, *[1] * (weight.dim() - 1))


def quantize_weights(weight: Tensor, bits: int) -> Tensor:
    """Round weights to so many bits, in floats."""
    integers, steps = integer_weights(weight, bits)
    return weight + (integers * steps - weight.detach())


class InputQuantizer(nn.Module):
    """Quantizes a layer's inputs with one scale and zero point, which follow their range during training."""

    bounds: Tensor
    is_for_export = False

    def __init__(self, bits: int) -> None:
        super().__init__()
        self._bits, self._top = bits, 2**bits - 1
        self.register_buffer("bounds", torch.zeros(2))

    def reset_running_stats(self) -> None:
        """Forget the observed input range before calibration, as a batch norm forgets its statistics."""
        self.bounds.zero_()

    def forward(self, features: Tensor) -> Tensor:
        if self.training:
            self._update_bounds(features.detach()[:_RANGE_ITEMS].float())
        if not features.is_cpu:
            return self._quantize_on_device(features)
        low, high = self.bounds.tolist()
        if low == high:  # nothing has been seen yet
            return features
        step = (high - low) / self._top
        zero = round(-low / step)
        if self.is_for_export:  # ONNX's own operator takes eight bits only
            steps: Tensor = (features * (1 / step)).round()
            return steps.clamp(-zero, self._top - zero).mul(step)
        return torch.fake_quantize_per_tensor_affine(features, step, zero, 0, self._top)

    def _quantize_on_device(self, features: Tensor) -> Tensor:
        """Quantize as on the CPU, in more passes but without making the host wait to read the bounds."""
        low, high = self.bounds if is_mps(self.bounds.device) else self.bounds.double()
        has_seen = low != high
        step = torch.where(has_seen, (high - low) / self._top, 1.0)
        zero, step = (-low / step).round().float(), step.float()
        steps = (features.detach() * step.reciprocal()).round()
        kept = steps.clamp(-zero, self._top - zero)
        # The difference is zero, and lets the gradient pass where the value was within the bounds.
        quantized = kept * step + (features - features.detach()) * (kept == steps)
        return torch.where(has_seen, quantized, features)

    def _update_bounds(self, seen: Tensor) -> None:
        low, high = seen.amin().clamp_max(0), seen.amax().clamp_min(0)
        if self._bits in _BEST_STEPS:
            spread = (seen.square().sum() / seen.count_nonzero().clamp_min(1)).sqrt()

            def best_reach(bits: int) -> Tensor:
                return _HEAVY_TAILS * _BEST_STEPS[bits] * (1 << (bits - 1)) * spread if bits in _BEST_STEPS else high

            # Values that are never negative spend no bit on a sign.
            reach = torch.where(low == 0, best_reach(self._bits + 1), best_reach(self._bits))
            low, high = low.maximum(-reach), high.minimum(reach)
        momentum = torch.where(self.bounds.any(), _RANGE_MOMENTUM, 1.0).to(self.bounds.dtype)
        self.bounds.lerp_(torch.stack([low, high]), momentum)
