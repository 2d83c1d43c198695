"""The short training loop of the networks for tables. Its schedule spans the epochs or the time, whichever is less."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from vega.models.tabular.base import Fit, Head, State

_WARM_UP = 0.03  # of the schedule, as is the next
_PATIENCE = 0.3
_CHECKING_PART = 0.1  # of the time, at most
_WORSE = 1.02  # times the best loss, which is overfitting and not only the noise of a high rate
_AVERAGED_STEPS = 4  # the weights join their moving average after every so many
_AVERAGED_PART = 0.1  # of the steps so far, over which the average reaches back
_MILLION = 10**6  # a fraction is stored as so many parts, since floats count as parameters


def loss_of(head: Head, outputs: Tensor, targets: Tensor) -> Tensor:
    """Return the mean loss of (item, output) against targets as `Head.targets` gives them."""
    if head.loss == "softmax":
        return functional.cross_entropy(outputs, targets)
    if head.loss in ("binary", "labels"):
        return functional.binary_cross_entropy_with_logits(outputs, targets)
    if head.loss == "poisson":  # the deviance, which unlike the likelihood is never negative
        return (outputs.clamp(max=head.top + 2).exp() - targets * (outputs + 1) + targets.xlogy(targets)).mean()
    return functional.l1_loss(outputs, targets) if head.loss == "absolute" else functional.mse_loss(outputs, targets)


@dataclass(kw_only=True)
class Descent:
    """Trains a module, and leaves in it the moving average of its weights that validated best."""

    module: nn.Module
    optimizers: Sequence[torch.optim.Optimizer]
    batches: Callable[[], Sequence[Tensor]]  # the rows of each batch of an epoch
    train_loss: Callable[[Tensor], Tensor]
    validation_loss: Callable[[], float] | None
    steps: int
    checks: int  # how often it validates

    def run(self, fit: Fit) -> tuple[State, float]:
        """Train. Return the state that lets a later fit stop at the same point, and the seconds of a whole schedule."""
        weights: list[Tensor] = [weight for weight in self.module.parameters() if weight.requires_grad]
        groups = [(group, group["lr"]) for optimizer in self.optimizers for group in optimizer.param_groups]
        average = [weight.detach().clone() for weight in weights]
        last = int(fit.like["best_progress"]) / _MILLION if fit.like else 1.0
        begun, seconds, step, progress = time.monotonic(), max(fit.time.left, 1e-3), 0, 0.0
        best, least, best_progress, checked, reserve, pending = average, math.inf, last, 0, 0.0, list[Tensor]()
        self.module.train()
        while progress < last:
            step += 1
            by_time = last * (time.monotonic() - begun + reserve) / seconds
            progress = max(step / self.steps, by_time)
            for group, rate in groups:
                group["lr"] = rate * max(min(progress / _WARM_UP, (1 - progress) / (1 - _WARM_UP)), 0.01)
            pending = pending or list(self.batches())
            self.train_loss(pending.pop()).backward()
            for optimizer in self.optimizers:
                optimizer.step()
                optimizer.zero_grad()
            if step % _AVERAGED_STEPS == 0 or progress >= last:
                with torch.no_grad():
                    torch._foreach_lerp_(average, weights, min(1.0, _AVERAGED_STEPS / (_AVERAGED_PART * step)))
            # Under a tight limit of time, checks are left out rather than steps.
            stride = 1 + int(reserve * self.checks / (_CHECKING_PART * seconds))
            is_due = int(progress * self.checks) >= min(checked + stride, self.checks)
            if self.validation_loss and is_due and (progress < 1 or checked):
                checked, before = int(progress * self.checks), time.monotonic()
                loss = self._validate(weights, average)
                reserve = time.monotonic() - before
                if loss < least:
                    best, least, best_progress = [each.clone() for each in average], loss, min(progress, 1.0)
                elif progress - best_progress > _PATIENCE and not loss < least * _WORSE:
                    break
        _copy(best, weights)
        self.module.eval()
        whole = (time.monotonic() - begun) * max(1.0, min(progress, 1.0) * self.steps / step)
        return {"best_progress": np.array(round(best_progress * _MILLION))}, whole

    def _validate(self, weights: list[Tensor], average: list[Tensor]) -> float:
        assert self.validation_loss is not None
        own = [weight.detach().clone() for weight in weights]
        _copy(average, weights)
        self.module.eval()
        with torch.no_grad():
            loss = self.validation_loss()
        self.module.train()
        _copy(own, weights)
        return loss


@torch.no_grad()
def _copy(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)
