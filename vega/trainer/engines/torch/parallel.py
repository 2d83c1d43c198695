"""Training one torch model on several ranks: averaging gradients, sharding parameters, and synchronized batch norm."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from vega.trainer.distribution import Collectives

_BUCKET_BYTES = 25 * 2**20


class GradientAverager:
    """Averages gradients over the ranks, as DDP does, with bucketed all-reduces that overlap the backward pass.

    It works through parameter hooks, so it covers a user's own loop too, for as long as this object is referenced.
    Set `overlaps` false if `backward` has all-reduces of its own, since all ranks must start them in the same order.
    """

    def __init__(self, model: nn.Module, ranks: Collectives, is_due: Callable[[], bool], overlaps: bool = True) -> None:
        self._ranks, self._is_due, self._overlaps = ranks, is_due, overlaps
        self._bucket_of: dict[int, _Bucket] = {}
        self._hooks: list[RemovableHandle] = []
        self._started: list[Callable[[], object]] | None = None
        self.follow(model)

    def follow(self, model: nn.Module) -> None:
        """Rebuild the buckets and hooks if the set of trainable parameters has changed, as a callback may cause."""
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if set(map(id, trained)) == self._bucket_of.keys():
            return
        groups: list[list[nn.Parameter]] = []
        size = 0
        for parameter in reversed(trained):
            if not groups or size >= _BUCKET_BYTES or groups[-1][0].dtype != parameter.dtype:
                groups.append([])
                size = 0
            groups[-1].append(parameter)
            size += parameter.nbytes
        self._buckets = list(map(_Bucket, groups))
        self._bucket_of = {id(parameter): bucket for bucket in self._buckets for parameter in bucket.parameters}
        for hook in self._hooks:
            hook.remove()
        # The garbage collector cannot see through these hooks, so a strong reference would keep the model for ever.
        method = weakref.WeakMethod(self._ready)

        def ready(parameter: Tensor) -> None:
            if (alive := method()) is not None:
                alive(parameter)

        self._hooks = [parameter.register_post_accumulate_grad_hook(ready) for parameter in trained]

    def _ready(self, parameter: Tensor) -> None:
        if not self._is_due():
            return
        if self._started is None:
            self._started = []
            torch.autograd.Variable._execution_engine.queue_callback(self._finish)
        if not self._overlaps:
            return
        self._bucket_of[id(parameter)].missing -= 1
        while len(self._started) < len(self._buckets) and not self._buckets[len(self._started)].missing:
            self._start(self._buckets[len(self._started)])

    @torch.no_grad()
    def _start(self, bucket: "_Bucket") -> None:
        assert self._started is not None
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in bucket.parameters]
        torch._foreach_copy_(bucket.views, gradients)
        bucket.users.fill_(1)
        for index, parameter in enumerate(bucket.parameters):
            if parameter.grad is None:
                bucket.users[index] = 0
        self._started.append(self._ranks.add_up(bucket.flat.div_(self._ranks.size)))

    @torch.no_grad()
    def _finish(self) -> None:
        assert self._started is not None
        for bucket in self._buckets[len(self._started) :]:
            self._start(bucket)
        for bucket, wait in zip(self._buckets, self._started, strict=True):
            wait()
            bucket.missing = len(bucket.parameters)
            pairs = []
            for index, (parameter, mean) in enumerate(zip(bucket.parameters, bucket.views, strict=True)):
                if parameter.grad is not None and not parameter.grad.is_sparse:
                    pairs.append((parameter.grad, mean))
                elif bucket.users[index]:
                    sparse = parameter.grad
                    parameter.grad = mean.clone() if sparse is None else mean.to_sparse(sparse.sparse_dim())
            if pairs:
                torch._foreach_copy_([own for own, _ in pairs], [mean for _, mean in pairs])
        self._started = None


class _Bucket:
    """A flat buffer that holds the gradients of several parameters, so that one all-reduce sums them all."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self.parameters = parameters
        sizes = [parameter.numel() for parameter in parameters]
        # After the gradients, a count for each parameter of the ranks that used it.
        self.flat = parameters[0].new_zeros(sum(sizes) + len(parameters))
        *parts, self.users = self.flat.split([*sizes, len(parameters)])
        self.views = [_shaped_like(part, parameter) for part, parameter in zip(parts, parameters, strict=True)]
        self.missing = len(parameters)


def _shaped_like(flat: Tensor, parameter: Tensor) -> Tensor:
    is_dense = parameter.is_contiguous() or parameter.is_contiguous(memory_format=torch.channels_last)
    return flat.as_strided(parameter.shape, parameter.stride()) if is_dense else flat.view(parameter.shape)


@torch.no_grad()
def copy_from_rank_zero(tensors: list[Tensor], ranks: Collectives) -> None:
    """Overwrite the tensors with rank 0's, in one broadcast for each dtype."""
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        alike = [tensor for tensor in tensors if tensor.dtype == dtype]
        flat = torch.cat([tensor.reshape(-1) for tensor in alike])
        ranks.broadcast(flat.view(torch.uint8))
        for tensor, part in zip(alike, flat.split([tensor.numel() for tensor in alike]), strict=True):
            tensor.copy_(part.view(tensor.shape))


def shard(model: nn.Module, axes: tuple[int, int], device: torch.device) -> None:
    """Shard a model's parameters with FSDP. A Sequential is gathered child by child as it runs, and any other whole."""
    from torch.distributed.fsdp import fully_shard

    mesh = _mesh(device.type, axes)
    for child in model.children() if isinstance(model, nn.Sequential) else ():
        if any(True for _ in child.parameters()) and not isinstance(child, nn.modules.batchnorm._BatchNorm):
            fully_shard(child, mesh=mesh)
    fully_shard(model, mesh=mesh, reshard_after_forward=True)


@cache
def _mesh(device: str, axes: tuple[int, int]) -> Any:
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh(device, axes, mesh_dim_names=("replicas", "shards"))


def _unsharded(state: Any) -> Any:
    """Return a state with every sharded tensor put together, so that it loads on one device."""
    if isinstance(state, dict):
        return {key: _unsharded(value) for key, value in state.items()}
    return state.full_tensor() if hasattr(state, "full_tensor") else state


def _shard_like(value: Any, sharded: Any) -> Any:
    """Return this rank's part of a whole tensor, if its counterpart is sharded."""
    if not (hasattr(sharded, "full_tensor") and isinstance(value, Tensor) and value.shape == sharded.shape):
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value.contiguous().to(sharded.device), sharded.device_mesh, sharded.placements)


@dataclass(frozen=True)
class Unsharded:
    """Saves and loads the state of a sharded model, or of its optimizer, in the form that one device would have."""

    part: nn.Module | torch.optim.Optimizer

    def state_dict(self) -> Any:
        """Return the unsharded state. Every rank must call this."""
        return _unsharded(self.part.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load this rank's shards of an unsharded state."""
        if isinstance(self.part, nn.Module):
            own = self.part.state_dict()
            self.part.load_state_dict({name: _shard_like(value, own.get(name)) for name, value in state.items()})
            return
        weights = [weight for group in self.part.param_groups for weight in group["params"]]
        shards = {n: {key: _shard_like(v, weights[n]) for key, v in each.items()} for n, each in state["state"].items()}
        self.part.load_state_dict(state | {"state": shards})


def synchronize_batch_norms(model: nn.Module, ranks: Collectives) -> None:
    """Make the model's batch norms use the statistics of all ranks whenever they are in training mode.

    torch's and Horovod's layers for this need a GPU. This leaves classes and names alone, so it serves subclasses too.
    """
    for part in model.modules():
        if isinstance(part, nn.modules.batchnorm._BatchNorm):
            mode = _AcrossRanks(ranks)
            part.register_forward_pre_hook(mode.before_forward)
            part.register_forward_hook(mode.after_forward, always_call=True)


class _AcrossRanks(TorchFunctionMode):
    """Intercepts `batch_norm` during one layer's forward pass, to normalize with the statistics of all ranks."""

    def __init__(self, ranks: Collectives) -> None:
        super().__init__()
        self._ranks, self._is_active = ranks, False

    def __reduce__(self) -> tuple[object, ...]:
        """Make a copied or pickled model use local statistics, since one rank may run the copy alone."""
        return _AcrossRanks, (Collectives(),)

    def before_forward(self, norm: nn.Module, arguments: object) -> None:
        if norm.training and self._ranks.size > 1:
            self._is_active = True
            self.__enter__()

    def after_forward(self, norm: nn.Module, arguments: object, output: object) -> None:
        if self._is_active:
            self._is_active = False
            self.__exit__(None, None, None)

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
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
    """A differentiable all-reduce (sum). Every rank's loss depends on the sum, so its gradient is all-reduced too."""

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
