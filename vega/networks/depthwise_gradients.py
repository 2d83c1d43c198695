"""The gradients of the depthwise convolutions for which oneDNN has no fast kernel on x86 processors.

In channels_last, it falls back to a slow general routine in two cases: for the weights of a kernel that is wider than
three, and for the input of a strided convolution in bf16. Those few layers can take most of a MobileNet's training
step. Both gradients can be put together from calls that do have a fast kernel.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]  # of the input, the weight and the bias

_WIDEST_FAST_KERNEL = 3
_LAYOUT = torch.channels_last


class Backward(NamedTuple):
    """The arguments of torch's operator `convolution_backward`."""

    gradient: Tensor
    images: Tensor
    weight: Tensor
    bias_sizes: Any
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int
    wanted: Sequence[bool]


def may_be_slow(layer: nn.Module) -> bool:
    """Tell whether a layer is a depthwise convolution that can meet a slow routine on this processor."""
    if not (isinstance(layer, nn.Conv2d) and 1 < layer.groups == layer.in_channels and _is_x86()):
        return False
    return layer.kernel_size[1] > _WIDEST_FAST_KERNEL or max(layer.stride) > 1


def depthwise_gradients(call: Backward, plain: Callable[[Backward], Gradients]) -> Gradients:
    """Return the same gradients as `plain`, which is called in other ways where that is faster."""
    weight, (wants_images, wants_weight, wants_bias) = call.weight, call.wanted
    is_depthwise = weight.dim() == 4 and 1 < call.groups == len(weight) and weight.shape[1] == 1
    if not (is_depthwise and weight.is_cpu and _is_x86()) or call.transposed or max(call.dilation) > 1:
        return plain(call)
    slow_images = wants_images and weight.dtype is torch.bfloat16 and max(call.stride) > 1
    slow_weight = wants_weight and weight.shape[3] > _WIDEST_FAST_KERNEL
    if not ((slow_images or slow_weight) and call.images.is_contiguous(memory_format=_LAYOUT)):
        return plain(call)
    call = call._replace(gradient=call.gradient.contiguous(memory_format=_LAYOUT))
    rest = wants_images and not slow_images, wants_weight and not slow_weight, wants_bias
    of_images, of_weight, of_bias = plain(call._replace(wanted=rest)) if any(rest) else (None, None, None)
    if slow_images:
        of_images = _of_images_in_full_precision(call, plain)
    if slow_weight:
        starts = range(0, weight.shape[3], _WIDEST_FAST_KERNEL)
        of_weight = torch.cat([_of_columns(start, call, plain) for start in starts], 3)
    return of_images, of_weight, of_bias


def _of_images_in_full_precision(call: Backward, plain: Callable[[Backward], Gradients]) -> Tensor:
    like_images = torch.empty_like(call.images, dtype=torch.float32)  # only its shape and layout are read
    in_full = call._replace(gradient=call.gradient.float(), images=like_images, weight=call.weight.float())
    found = plain(in_full._replace(wanted=(True, False, False)))[0]
    assert found is not None
    return found.to(call.images.dtype)


def _of_columns(start: int, call: Backward, plain: Callable[[Backward], Gradients]) -> Tensor:
    """Return the gradient of up to three columns of a kernel, which are a narrow kernel over a shifted image."""
    columns = call.weight[..., start : start + _WIDEST_FAST_KERNEL].contiguous(memory_format=_LAYOUT)
    width, left = (call.gradient.shape[3] - 1) * call.stride[-1] + columns.shape[3], call.padding[-1] - start
    # The rows are padded here too, since the fast kernel refuses an image that is lower than the convolution's.
    (count, channels, height, own_width), top = call.images.shape, call.padding[0]
    shifted = call.images.new_zeros(count, height + 2 * top, width, channels).permute(0, 3, 1, 2)
    first, end = max(left, 0), min(left + own_width, width)
    if first < end:  # else these columns see only padding
        shifted[..., top : top + height, first:end] = call.images[..., first - left : end - left]
    narrow = call._replace(images=shifted, weight=columns, padding=(0, 0), wanted=(False, True, False))
    found = plain(narrow)[1]
    assert found is not None
    return found


@cache
def _is_x86() -> bool:
    return torch.backends.cpu.get_cpu_capability().startswith("AVX")
