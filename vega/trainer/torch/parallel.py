"""Keeping the ranks' copies of a model equal: by averaging gradients, or by sharding it over a mesh."""

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from vega.trainer.collectives import Collectives

_BUCKET_BYTES = 25 * 2**20


class _Bucket:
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


class GradientAverager:
    """When `backward` returns, each gradient is the mean over the ranks. Sums start while it is still running.

    It hooks the parameters, not the module or the optimiser, so that any loop of a user's is covered for as long as
    its owner keeps it.
    If the backward pass has sums of its own, `overlaps` must be false, since all ranks must start sums in one order.
    """

    def __init__(self, model: nn.Module, ranks: Collectives, is_due: Callable[[], bool], overlaps: bool = True) -> None:
        self._ranks, self._is_due, self._overlaps = ranks, is_due, overlaps
        self._bucket_of: dict[int, _Bucket] = {}
        self._hooks: list[Any] = []
        self._started: list[Callable[[], object]] | None = None
        self.follow(model)

    def follow(self, model: nn.Module) -> None:
        """Take up the parameters that are trained now, which a callback may have changed."""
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
    def _start(self, bucket: _Bucket) -> None:
        assert self._started is not None
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in bucket.parameters]
        torch._foreach_copy_(bucket.views, gradients)
        bucket.users.fill_(1)
        for index in (index for index, parameter in enumerate(bucket.parameters) if parameter.grad is None):
            bucket.users[index] = 0
        self._started.append(self._ranks.add_up(bucket.flat.div_(self._ranks.size)))

    @torch.no_grad()
    def _finish(self) -> None:
        assert self._started is not None
        for bucket in self._buckets[len(self._started) :]:
            self._start(bucket)
        for bucket, wait in zip(self._buckets, self._started, strict=True):
            wait()
            bucket.missing, pairs = len(bucket.parameters), []
            for index, (parameter, mean) in enumerate(zip(bucket.parameters, bucket.views, strict=True)):
                if parameter.grad is not None and not parameter.grad.is_sparse:
                    pairs.append((parameter.grad, mean))
                elif bucket.users[index]:
                    parameter.grad = (
                        mean.clone() if parameter.grad is None else mean.to_sparse(parameter.grad.sparse_dim())
                    )
            if pairs:
                torch._foreach_copy_([own for own, _ in pairs], [mean for _, mean in pairs])
        self._started = None


@torch.no_grad()
def copy_from_rank_zero(tensors: list[Tensor], ranks: Collectives) -> None:
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        alike = [tensor for tensor in tensors if tensor.dtype == dtype]
        flat = torch.cat([tensor.reshape(-1) for tensor in alike])
        ranks.broadcast(flat.view(torch.uint8))
        for tensor, part in zip(alike, flat.split([tensor.numel() for tensor in alike]), strict=True):
            tensor.copy_(part.view(tensor.shape))


def shard(model: nn.Module, axes: tuple[int, int], device: torch.device) -> None:
    """A plain sequence is gathered child by child as it runs, and any other model whole."""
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


def whole(state: Any) -> Any:
    """Return a state with every sharded tensor put together, so that it loads on one device."""
    if isinstance(state, dict):
        return {key: whole(value) for key, value in state.items()}
    return state.full_tensor() if hasattr(state, "full_tensor") else state


def cut_like(value: Any, sharded: Any) -> Any:
    """Return this rank's part of a whole tensor, if its counterpart is sharded."""
    if not (hasattr(sharded, "full_tensor") and isinstance(value, Tensor) and value.shape == sharded.shape):
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value.contiguous().to(sharded.device), sharded.device_mesh, sharded.placements)


class WholeModel:
    """A model's state as one device would have it."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def state_dict(self) -> Any:
        return whole(self._model.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        own = self._model.state_dict()
        self._model.load_state_dict({name: cut_like(value, own.get(name)) for name, value in state.items()})


class WholeOptimizer:
    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def state_dict(self) -> Any:
        return whole(self._optimizer.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        parameters = [parameter for group in self._optimizer.param_groups for parameter in group["params"]]
        cut = {n: {key: cut_like(v, parameters[n]) for key, v in own.items()} for n, own in state["state"].items()}
        self._optimizer.load_state_dict(state | {"state": cut})
