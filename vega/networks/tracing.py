"""Counting a torch module's multiply-accumulates by running it, under the rules of `measure`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from vega.networks.assembly import call, evaluating

Size = Sequence[int]


def trace_macs(module: nn.Module, inputs: Any, items: int) -> int:
    """Return the MACs for one item of a batch. Raises if they cannot be counted."""
    if recurrent := next((part for part in module.modules() if isinstance(part, nn.RNNBase)), None):
        raise NotImplementedError(f"the fused kernels of {type(recurrent).__name__} cannot be traced")
    aten = torch.ops.aten
    formulas: dict[Any, Any] = {aten.addmm: _linear, aten.convolution: _convolution}
    if (cpu_attention := getattr(aten, "_scaled_dot_product_flash_attention_for_cpu", None)) is not None:
        formulas[cpu_attention] = _attention
    # With gradients on, transformer layers keep off their fused path, which cannot be seen into.
    with evaluating(module), torch.enable_grad(), FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        call(module, inputs)
    if not (operations := counter.get_total_flops()):
        raise NotImplementedError("the network ran no convolution or matrix product")
    return int(operations) // 2 // items


def _linear(bias: Size, left: Size, right: Size, *args: Any, out_shape: Size, **kwargs: Any) -> int:
    return 2 * math.prod(out_shape) * (left[1] + 1)


def _convolution(images: Size, weight: Size, bias: Size | None, *args: Any, out_shape: Size, **kwargs: Any) -> int:
    transposed = args[3]
    products = math.prod(images if transposed else out_shape) * math.prod(weight[1:])
    return 2 * (products + (0 if bias is None else math.prod(out_shape)))


def _attention(query: Size, key: Size, value: Size, *args: Any, **kwargs: Any) -> int:
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
