"""Fake quantization: layers that compute in floats on values of a few bits. Gradients pass straight through."""

from typing import Any

import torch
from torch import Tensor, nn

from vega.networks.layers import Bits

# By bits: the step, in standard deviations, that quantizes a normal distribution with the least error (Max, 1960).
_BEST_STEPS = {1: 1.596, 2: 0.996, 3: 0.586, 4: 0.335, 5: 0.188, 6: 0.104, 7: 0.057}
_HEAVY_TAILS = 1.5  # activations reach further than a normal distribution
_RANGE_MOMENTUM = 0.05
_RANGE_ITEMS = 16
_TINY = 1e-12


class QuantizedConv(nn.Conv2d):
    """A convolution with quantized weights and inputs. After `bits` it takes the arguments of Conv2d."""

    def __init__(self, bits: Bits, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.bits = bits
        self.inputs = InputQuantizer(bits.inputs) if bits.inputs else nn.Identity()

    def forward(self, features: Tensor) -> Tensor:
        weight = quantize_weights(self.weight, self.bits.weights) if self.bits.weights else self.weight
        outputs: Tensor = self._conv_forward(self.inputs(features), weight, self.bias)
        return outputs


class QuantizedLinear(nn.Linear):
    """A linear layer with quantized weights and inputs. After `bits` it takes the arguments of Linear."""

    def __init__(self, bits: Bits, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.bits = bits
        self.inputs = InputQuantizer(bits.inputs) if bits.inputs else nn.Identity()

    def forward(self, features: Tensor) -> Tensor:
        weight = quantize_weights(self.weight, self.bits.weights) if self.bits.weights else self.weight
        return nn.functional.linear(self.inputs(features), weight, self.bias)


def quantize_weights(weight: Tensor, bits: int) -> Tensor:
    """Quantize to signed integers times a step for each output channel. One bit keeps only the sign."""
    rows = weight.detach().flatten(1)
    if bits == 1:
        quantized = torch.where(rows < 0, -1.0, 1.0) * rows.abs().mean(1, keepdim=True)
    else:
        top = 2 ** (bits - 1) - 1
        step = rows.abs().amax(1, keepdim=True) / top
        if bits in _BEST_STEPS:
            step = step.minimum(_BEST_STEPS[bits] * rows.square().mean(1, keepdim=True).sqrt())
        step = step.clamp_min(_TINY)
        quantized = (rows / step).round().clamp(-top - 1, top) * step
    return weight + (quantized.reshape(weight.shape) - weight.detach())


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
        low, high = self.bounds.double()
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
