"""A way around a fault of oneDNN, which computes torch's convolutions on x86 processors.

Given a strided 1 x 1 convolution in channels_last with fewer input channels than a vector holds, it writes past a
buffer while it computes the weights' gradient: training crashes, hangs or goes quietly wrong. Narrow and pruned
networks have such shortcuts. See https://github.com/uxlfoundation/oneDNN/issues/6035.
"""

import torch
from torch import Tensor, nn
from torch.jit import is_scripting, is_tracing  # type: ignore[attr-defined]

from vega.networks.rounding import RoundedConv

_WIDEST_VECTOR = 16  # AVX-512's; AVX2's holds 8
_KNOWN_FORWARDS = (nn.Conv2d.forward, RoundedConv.forward)  # another might read the rows that we trim


def guard_narrow_shortcuts(network: nn.Module) -> nn.Module:
    """Make a network safe to take gradients of. It computes the same as before."""
    for part in network.modules():
        if (
            isinstance(part, nn.Conv2d)
            and type(part).forward in _KNOWN_FORWARDS
            and part.kernel_size == (1, 1)
            and max(part.stride) > 1
            and part.padding in ((0, 0), "valid")
            and part.in_channels < _WIDEST_VECTOR
        ):
            part.register_forward_pre_hook(_trim_unread_edges)
    return network


def _trim_unread_edges(conv: nn.Conv2d, arguments: tuple[Tensor]) -> tuple[Tensor]:
    """The faulty code runs only where the strides divide the image's sides, which they then no longer do."""
    if not is_scripting():  # noqa: SIM102 - TorchScript skips a block only under this bare test
        if arguments and not is_tracing() and arguments[0].is_cpu and torch.is_grad_enabled():
            images = arguments[0]
            height, width = images.shape[-2:]
            return (images[..., : height - (height - 1) % conv.stride[0], : width - (width - 1) % conv.stride[1]],)
    return arguments
