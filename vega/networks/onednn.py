"""Workarounds for a bug and for slow routines in oneDNN, which computes torch's convolutions on x86 processors.

Given a strided 1 x 1 convolution in channels_last with fewer input channels than a SIMD vector holds, it overruns a
buffer while it computes the weights' gradient: training crashes, hangs or goes quietly wrong. Narrow and pruned
networks have such shortcuts. See https://github.com/uxlfoundation/oneDNN/issues/6035.

The faulty code runs only in two dimensions, and only where the strides divide the image's sides. A plain convolution
layer is kept from it at no cost, by trimming the edges that it does not read. Other code may convolve in any way, so
for it the gradient itself is intercepted, at the cost of a Python call for each convolution. So it is for the
slow routines, which `depthwise_gradients` avoids.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import is_scripting, is_tracing  # type: ignore[attr-defined]

from vega.networks.depthwise_gradients import Backward, Gradients, depthwise_gradients, may_be_slow
from vega.networks.quantization import QuantizedConv

_WIDEST_VECTOR = 16  # AVX-512's; AVX2's holds 8
_KNOWN_FORWARDS = (nn.Conv2d.forward, QuantizedConv.forward)  # another might read the rows that we trim
_KNOWN_PACKAGES = ("torch.nn.", "vega.")


def work_around_onednn(network: nn.Module) -> nn.Module:
    """Keep a network's backward pass from oneDNN's faults, on its current device. Its outputs do not change."""
    must_intercept = False
    for part in network.modules():
        is_known = type(part).__module__.startswith(_KNOWN_PACKAGES) and not isinstance(part, nn.ConvTranspose2d)
        must_intercept |= not is_known or may_be_slow(part)
        if _can_be_trimmed(part) and _trim_unread_edges not in part._forward_pre_hooks.values():
            part.register_forward_pre_hook(_trim_unread_edges)
    if must_intercept and any(parameter.is_cpu for parameter in network.parameters()):
        _intercept_gradients()
    return network


def _can_be_trimmed(part: nn.Module) -> bool:
    if not isinstance(part, nn.Conv2d) or type(part).forward not in _KNOWN_FORWARDS:
        return False
    is_shortcut = part.kernel_size == (1, 1) and max(part.stride) > 1 and part.padding in ((0, 0), "valid")
    return is_shortcut and part.in_channels < _WIDEST_VECTOR


def _trim_unread_edges(conv: nn.Conv2d, arguments: tuple[Tensor]) -> tuple[Tensor]:
    if not is_scripting():  # noqa: SIM102 - TorchScript skips a block only under this bare test
        if arguments and not is_tracing() and arguments[0].is_cpu and torch.is_grad_enabled():
            images = arguments[0]
            height, width = images.shape[-2:]
            return (images[..., : height - (height - 1) % conv.stride[0], : width - (width - 1) % conv.stride[1]],)
    return arguments


@cache
def _intercept_gradients() -> torch.library.Library:
    """For the rest of this process, compute the affected gradients in ways that are right and fast.

    The registration lasts as long as the library object, which the cache keeps. Every call of the operator passes the
    dispatch key BackendSelect just before its kernel, and torch registers nothing of its own there for this one.
    """
    operator, key = torch.ops.aten.convolution_backward.default, torch.DispatchKey.BackendSelect

    def convolution_backward(keys: Any, *arguments: Any) -> Gradients:
        call = Backward(*arguments)
        if _meets_the_fault(call.gradient, call.images, call.weight, call.stride):
            # Unlike contiguous(), this also changes a tensor whose shape fits both layouts.
            copies = (tensor.clone(memory_format=torch.contiguous_format) for tensor in arguments[:3])
            call = Backward(*copies, *arguments[3:])
        return depthwise_gradients(call, lambda each: operator.redispatch(keys.remove(key), *each))

    library = torch.library.Library("aten", "IMPL")
    library.impl(operator, convolution_backward, key.name, with_keyset=True)
    return library


def _meets_the_fault(gradient: Tensor, images: Tensor, weight: Tensor, stride: Sequence[int]) -> bool:
    if max(stride) == 1 or weight.shape[2:] != (1, 1) or weight.shape[1] >= _WIDEST_VECTOR or not weight.is_cpu:
        return False
    # In a transposed convolution, the larger image is the output.
    small, large = sorted([images.shape[2:], gradient.shape[2:]])
    return large == (small[0] * stride[0], small[1] * stride[-1])
