"""timm's optimizers and schedules, with the option names of its training script."""

from collections.abc import Iterable
from typing import Any, Literal

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from vega.config.binding import Count, Fraction, Index, NonNegative, Positive
from vega.lazy import require_extra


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
