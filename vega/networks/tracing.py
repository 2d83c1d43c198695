"""Counting a torch module's multiply-accumulates by running it, under the rules of `measure`."""

import math
import re
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from vega.networks.assembly import call, evaluating

_Size = Sequence[int]

# torch's own operators that do the work of a convolution or a matrix product, by the words in their names.
_SUMS_PRODUCTS = re.compile(
    r"(^|_)((s|sp|add|badd|sspadd|h|hsp)?b?mm|(add)?mv|v?dot|addr|matmul|(tri)?linear|conv|convolution|rnn|attention"
    r"|transformer|quantized_(gru|lstm)|fft_[cr]2[cr]|[cp]?dist|cholesky|solve|linalg_(?!vector_norm|cross|_).*)([123]d)?($|_)"
)
_BOOKKEEPING = ("prim", "profiler", "c10d", "_c10d_functional", "fsdp")  # namespaces of operators that compute nothing


def trace_macs(module: nn.Module, inputs: object, items: int) -> int:
    """Return the MACs for one item of a batch of `items`. Raises NotImplementedError if they cannot be counted."""
    if recurrent := next((part for part in module.modules() if isinstance(part, nn.RNNBase)), None):
        raise NotImplementedError(f"the fused kernels of {type(recurrent).__name__} cannot be traced")
    aten = torch.ops.aten
    formulas = {getattr(aten, name): formula for name, formula in _FORMULAS.items() if hasattr(aten, name)}
    counter = FlopCounterMode(display=False, custom_mapping=formulas)
    others = _OtherOperations(module, counter.flop_registry)
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # the fused path of transformer layers cannot be seen into
    try:
        with evaluating(module), torch.enable_grad(), others, counter:
            call(module, inputs)
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
    if others.unknown:
        raise NotImplementedError(f"the network runs {others.unknown[0]}, whose cost is not known")
    if not (operations := counter.get_total_flops() + 2 * others.macs):
        raise NotImplementedError("the network ran no convolution or matrix product")
    return int(operations) // 2 // items


class _OtherOperations(TorchDispatchMode):
    """Catches the operators that torch's FLOP counter would take for free, and counts them or notes them as unknown."""

    def __init__(self, module: nn.Module, counted: Container[object]) -> None:
        super().__init__()
        self._counted = counted
        self._matrices = {id(weight) for weight in module.parameters() if sum(side > 1 for side in weight.shape) > 1}
        self.macs = 0
        self.unknown: list[str] = []

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        operator = func.overloadpacket
        if operator in self._counted or func.namespace in _BOOKKEEPING:
            return result
        name = operator.__name__
        if func.namespace != "aten" or (_SUMS_PRODUCTS.search(name) and not name.startswith("upsample")):
            self.unknown.append(str(operator))
        elif operator is torch.ops.aten.mul and self._spreads_weights(args, result):
            self.macs += result.numel()
        return result

    def _spreads_weights(self, factors: Sequence[Any], product: Tensor) -> bool:
        """Tell whether this is a linear layer written as a product and a sum, as against a scaling or a mask."""
        if not all(isinstance(factor, Tensor) and factor.numel() < product.numel() for factor in factors):
            return False
        return any(id(factor if factor._base is None else factor._base) in self._matrices for factor in factors)


def _convolution(images: _Size, weight: _Size, bias: _Size | None, *args: object, out_shape: _Size, **_: object) -> int:
    transposed = args[3]
    products = math.prod(images if transposed else out_shape) * math.prod(weight[1:])
    return 2 * (products + (0 if bias is None else math.prod(out_shape)))


# What torch's counter lacks, or counts without the bias: two operations for each MAC, from the arguments' shapes.
_FORMULAS: dict[str, Callable[..., int]] = {
    "convolution": _convolution,
    "addmm": lambda bias, left, *_, out_shape, **__: 2 * math.prod(out_shape) * (left[1] + 1),
    "addbmm": lambda bias, left, right, *_, **__: 2 * math.prod(left) * right[-1],
    "addmv": lambda bias, matrix, *_, **__: 2 * matrix[0] * (matrix[1] + 1),
    "mv": lambda matrix, *_, **__: 2 * math.prod(matrix),
    "dot": lambda vector, *_, **__: 2 * math.prod(vector),
    "_scaled_dot_product_flash_attention_for_cpu": (
        lambda query, key, value, *_, **__: 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
    ),
}
