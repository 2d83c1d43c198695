"""The optimizer Muon, combined with AdamW."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from vega.config.binding import Fraction, NonNegative, Positive
from vega.networks.bf16 import has_bf16

_NEWTON_SCHULZ, _ITERATIONS = (3.4445, -4.775, 2.0315), 5
_ADAMS_STEP_SIZE = 0.2  # the usual root mean square of its update, so that one rate serves both (J. Liu et al., 2025)


class MuonAdamW(torch.optim.Optimizer):
    """Muon (K. Jordan and others, 2024) for convolutions over several channels, and AdamW for all other weights.

    A parameter group with `muon: True` has Muon for its matrices too. torch's own Muon takes only matrices, and
    always computes in bf16.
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
                for kernel in (weight for weight in weights if _is_kernel(weight, group)):
                    self._muon_step(kernel, group)
                self._adamw_step([weight for weight in weights if not _is_kernel(weight, group)], group)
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


def _is_kernel(weight: Tensor, group: dict[str, Any]) -> bool:
    return weight.dim() == (2 if group.get("muon") else 4) and min(weight.shape[:2]) > 1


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
