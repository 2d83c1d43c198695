"""Optimizers and schedules that torch lacks: Muon combined with AdamW, and timm's with its script's option names."""

from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adamw import adamw
from torch.optim.lr_scheduler import LRScheduler

from vega.config.binding import Count, Fraction, Index, NonNegative, Positive
from vega.lazy import require_extra
from vega.trainer.engines.torch.device import has_bf16

_NEWTON_SCHULZ, _ITERATIONS = (3.4445, -4.775, 2.0315), 5
_ADAMS_STEP_SIZE = 0.2  # the usual root mean square of its update, so that one rate serves both (J. Liu et al., 2025)


class MuonAdamW(torch.optim.Optimizer):
    """Muon (K. Jordan and others, 2024) for convolutions over several channels, and AdamW for all other weights.

    torch's own Muon takes only matrices, and always computes in bf16.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: NonNegative = 0.001,
        weight_decay: NonNegative = 0.01,
        momentum: Fraction = 0.95,
        betas: tuple[Fraction, Fraction] = (0.9, 0.999),
        eps: Positive = 1e-8,
    ) -> None:
        super().__init__(params, dict(lr=lr, weight_decay=weight_decay, momentum=momentum, betas=betas, eps=eps))  # noqa: C408

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                weights = [weight for weight in group["params"] if weight.grad is not None]
                for kernel in filter(_is_kernel, weights):
                    self._muon_step(kernel, group)
                self._adamw_step([weight for weight in weights if not _is_kernel(weight)], group)
        return loss

    def _muon_step(self, kernel: Any, group: dict[str, Any]) -> None:
        if not (state := self.state[kernel]):
            state["momentum_buffer"] = torch.zeros_like(kernel)
        mean = state["momentum_buffer"].lerp_(kernel.grad, 1 - group["momentum"])
        update = _orthogonalized(kernel.grad.lerp(mean, group["momentum"]).flatten(1))
        rate = group["lr"] * _ADAMS_STEP_SIZE * max(update.shape) ** 0.5
        kernel.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update.reshape(kernel.shape), alpha=rate)

    def _adamw_step(self, weights: list[Any], group: dict[str, Any]) -> None:
        for weight in weights:
            if not (state := self.state[weight]):
                state.update(step=torch.zeros(()), mean=torch.zeros_like(weight), square=torch.zeros_like(weight))
        means, squares, steps = ([self.state[weight][key] for weight in weights] for key in ("mean", "square", "step"))
        options = {key: group[key] for key in ("lr", "weight_decay", "eps")}
        options |= {"beta1": group["betas"][0], "beta2": group["betas"][1], "amsgrad": False, "maximize": False}
        adamw(weights, [weight.grad for weight in weights], means, squares, [], steps, foreach=True, **options)


def _is_kernel(weight: Tensor) -> bool:
    return weight.dim() == 4 and min(weight.shape[:2]) > 1


def _orthogonalized(matrix: Tensor) -> Tensor:
    """Orthogonalize a matrix approximately by Newton-Schulz iteration, which brings its singular values near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalized(matrix.T).T
    linear, cubic, quintic = _NEWTON_SCHULZ
    near: Tensor = matrix / matrix.norm().clamp(min=1e-7)
    near = near.bfloat16() if has_bf16(matrix.device) else near
    for _ in range(_ITERATIONS):
        gram = near @ near.T
        near = torch.addmm(near, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), near, beta=linear)
    return near.to(matrix.dtype)


def timm_optimizer(
    params: Iterable[Any],
    opt: str = "sgd",
    lr: Positive = 0.01,
    weight_decay: NonNegative = 0.0,
    momentum: Fraction = 0.9,
    opt_eps: Positive | None = None,
    opt_betas: list[float] | None = None,
) -> Any:
    """Any optimizer of timm, such as `rmsproptf`. Biases and norms do not decay."""
    require_extra("timm", "TimmOptimizer", "timm")
    from timm.optim import create_optimizer_v2

    members, groups = list(params), []
    for group in members if isinstance(members[0], dict) else [{"params": members}]:
        weights = group["params"]
        groups.append(group | {"params": [each for each in weights if each.ndim > 1], "weight_decay": weight_decay})
        groups.append(group | {"params": [each for each in weights if each.ndim <= 1], "weight_decay": 0.0})
    given = {"eps": opt_eps, "betas": tuple(opt_betas or ())}
    if opt.lower().removeprefix("fused") in ("sgd", "momentum", "nesterov"):  # timm's script passes an epsilon to all
        given = {}
    extra: dict[str, Any] = {key: value for key, value in given.items() if value}
    return create_optimizer_v2([group for group in groups if group["params"]], opt, lr, momentum=momentum, **extra)


class TimmScheduler(LRScheduler):
    """A learning-rate schedule of timm, stepped by epoch. Without `epochs` it spans the training."""

    def __init__(
        self,
        optimizer: Optimizer,
        T_max: Count,
        sched: Literal["step", "cosine", "tanh", "poly"] = "step",
        epochs: Count | None = None,
        decay_epochs: Positive = 30,
        decay_rate: Positive = 0.1,
        min_lr: NonNegative = 0.0,
        warmup_lr: NonNegative = 1e-5,
        warmup_epochs: Index = 0,
    ) -> None:
        require_extra("timm", "TimmScheduler", "timm")
        from timm.scheduler import create_scheduler_v2

        self._timms = create_scheduler_v2(
            optimizer,
            sched,
            num_epochs=epochs or T_max,
            decay_epochs=decay_epochs,
            decay_rate=decay_rate,
            min_lr=min_lr,
            warmup_lr=warmup_lr,
            warmup_epochs=warmup_epochs,
        )[0]
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        self._timms.step(self.last_epoch)
        return [group["lr"] for group in self.optimizer.param_groups]
