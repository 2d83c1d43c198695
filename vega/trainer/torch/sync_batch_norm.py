"""Batch norm over the batches of all ranks together.

The layers that torch and Horovod have for this need a GPU. This needs only a sum over the ranks. It leaves the model's
classes and the names of its weights as they are, so it also serves subclasses of batch norm, such as timm's.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vega.trainer.collectives import Collectives


def synchronize_batch_norms(model: nn.Module, ranks: Collectives) -> None:
    """Make the model's batch norms use the statistics of all ranks whenever they are in training mode."""
    for part in model.modules():
        if isinstance(part, nn.modules.batchnorm._BatchNorm):
            mode = _AcrossRanks(ranks)
            part.register_forward_pre_hook(mode.before_forward)
            part.register_forward_hook(mode.after_forward, always_call=True)


class _AcrossRanks(TorchFunctionMode):
    """Replaces the call of `batch_norm` during one layer's forward pass."""

    def __init__(self, ranks: Collectives) -> None:
        super().__init__()
        self._ranks, self._is_active = ranks, False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model belongs to one rank, and must not wait for the others."""
        return _AcrossRanks, (Collectives(),)

    def before_forward(self, norm: nn.Module, arguments: Any) -> None:
        if norm.training and self._ranks.size > 1:
            self._is_active = True
            self.__enter__()

    def after_forward(self, norm: nn.Module, arguments: Any, output: Any) -> None:
        if self._is_active:
            self._is_active = False
            self.__exit__(None, None, None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._batch_norm if func is nn.functional.batch_norm else func)(*args, **kwargs or {})

    def _batch_norm(
        self,
        features: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if not training:
            return nn.functional.batch_norm(features, running_mean, running_var, weight, bias, eps=eps)
        values = features.to(torch.promote_types(features.dtype, torch.float32))
        mean, variance, count = self._statistics(values)
        if running_mean is not None and running_var is not None:
            with torch.no_grad():
                running_mean.lerp_(mean.to(running_mean.dtype), momentum)
                running_var.lerp_((variance * count / (count - 1)).to(running_var.dtype), momentum)
        by_channel = [-1, *[1] * (values.dim() - 2)]
        scale = (variance + eps).rsqrt().to(values.dtype) * (1 if weight is None else weight)
        normalized = (values - mean.to(values.dtype).view(by_channel)) * scale.view(by_channel)
        return (normalized if bias is None else normalized + bias.view(by_channel)).to(features.dtype)

    def _statistics(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each channel's mean, variance and count of values. The ranks' batches may differ in size."""
        own_variance, own_mean = torch.var_mean(values, [0, *range(2, values.dim())], correction=0)
        own_mean = own_mean.double()  # or a large mean would swallow the variance
        moments = torch.stack([torch.ones_like(own_mean), own_mean, own_variance + own_mean.square()])
        own_count = values.numel() // values.shape[1]
        count, total, squares = _SumOverRanks.apply(moments * own_count, self._ranks)
        mean = total / count
        return mean, (squares / count - mean.square()).clamp_min(0), count


class _SumOverRanks(torch.autograd.Function):
    """Every rank's loss depends on the sum, so its gradient is summed over the ranks too."""

    @staticmethod
    def forward(context: Any, own: Tensor, ranks: Collectives) -> Tensor:
        context.ranks = ranks
        return _summed(own, ranks)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _summed(gradient, context.ranks), None


def _summed(own: Tensor, ranks: Collectives) -> Tensor:
    total = own.clone(memory_format=torch.contiguous_format)
    wait = ranks.add_up(total)
    wait()
    return total
