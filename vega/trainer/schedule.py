"""Learning-rate schedules: any torch scheduler, by epoch or by step, after an optional warm-up."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from torch.optim import Optimizer, lr_scheduler

from vega.config.binding import BadValue, Fraction, Index, Option, convert, signature_of
from vega.config.diagnostics import Diagnostics
from vega.config.node import Node, typed
from vega.registry import ClassType
from vega.trainer.parameter_groups import lr_ratio
from vega.trainer.parts import BoundComponent, plan_part

_VEGAS_DEFAULT = {"type": "MultiStepLR", "params": {"milestones": [75, 150], "gamma": 0.5}}
_LENGTH_PARAMS = ("T_max", "total_steps")
_RATE_PARAMS = ("max_lr", "base_lr")
_BY_STEP = (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)  # their rates depend on the count of steps alone


@dataclass(frozen=True, kw_only=True)
class WarmupScheduler:
    """Raise the rate from `warmup_ratio` of its value over `warmup_iters` steps, then follow another scheduler."""

    warmup_type: Literal["linear", "constant", "exp"] = "linear"
    warmup_iters: Index = 0
    warmup_ratio: Fraction = 0.1
    after_scheduler_config: Node

    def factor(self, step: int) -> float:
        """Return what the learning rate is multiplied by at this step."""
        if step >= self.warmup_iters:
            return 1.0
        ratio, done = self.warmup_ratio, step / self.warmup_iters
        factors = {"constant": ratio, "linear": ratio + (1 - ratio) * done, "exp": ratio ** (1 - done)}
        return float(factors[self.warmup_type])


@dataclass(frozen=True)
class SchedulePlan:
    """The checked `lr_scheduler` section: a scheduler that is not built yet, when it steps, and its warm-up."""

    part: BoundComponent | None
    by_epoch: bool = True
    warmup: WarmupScheduler | None = None
    warmup_by_epoch: bool = False

    def length(self, epochs: int, steps_per_epoch: int) -> int:
        """Return how often the scheduler steps after the warm-up."""
        warmup_steps = self.warmup.warmup_iters * (steps_per_epoch if self.warmup_by_epoch else 1) if self.warmup else 0
        steps = epochs * steps_per_epoch - warmup_steps
        return max(1, -(-steps // max(steps_per_epoch, 1)) if self.by_epoch else steps)

    def build_scheduler(self, optimizer: Any, epochs: int, steps_per_epoch: int) -> Any:
        """Build the scheduler, which by default spans the training and peaks at the optimizer's rate."""
        if self.part is None:
            return None
        lengths = () if "steps_per_epoch" in self.part.arguments else _LENGTH_PARAMS
        filled: dict[str, object] = dict.fromkeys(lengths, self.length(epochs, steps_per_epoch))
        filled["max_lr"] = [group["lr"] for group in optimizer.param_groups]
        filled["cycle_momentum"] = bool(optimizer.defaults.keys() & {"momentum", "betas"})
        signature = signature_of(self.part.component)
        missing = {key: value for key, value in filled.items() if key in signature and key not in self.part.arguments}
        # One rate for all groups is the last layer's, and the others keep their ratios to it.
        given = {key: rate for key in _RATE_PARAMS if isinstance(rate := self.part.arguments.get(key), int | float)}
        if any(ratio != 1 for ratio in map(lr_ratio, optimizer.param_groups)):
            missing |= {
                key: [rate * lr_ratio(group) for group in optimizer.param_groups] for key, rate in given.items()
            }
        return self.part.build(optimizer, **missing)


def plan_schedule(section: Node, diagnostics: Diagnostics, outer_by_epoch: bool | None = None) -> SchedulePlan | None:
    """Check the `lr_scheduler` section and return its plan, or None after reporting its mistakes."""
    section = typed(section)
    if not section["type"].given and not isinstance(section.value, tuple | int | float):
        section = Node.of(_VEGAS_DEFAULT, section.origin).merged(section) if section.given else Node.of(_VEGAS_DEFAULT)
    supplied = [*_LENGTH_PARAMS, "max_lr"]
    part = plan_part(ClassType.LR_SCHEDULER, section, diagnostics, "", supplied=supplied, beside=["by_epoch"])
    try:
        by_epoch = convert(section["by_epoch"], Option("by_epoch", bool | None, None))
    except BadValue as error:
        diagnostics.error(section["by_epoch"], str(error))
        return None
    if part is None:
        return None
    if part.component is not WarmupScheduler:
        default = part.component not in _BY_STEP if outer_by_epoch is None else outer_by_epoch
        return SchedulePlan(part, default if by_epoch is None else by_epoch)
    warmup = part.build()
    after: SchedulePlan | None = SchedulePlan(None)
    if warmup.after_scheduler_config.given:
        after = plan_schedule(warmup.after_scheduler_config, diagnostics, by_epoch)
    return after and SchedulePlan(after.part, after.by_epoch, warmup, bool(by_epoch))


class Schedule:
    """Steps a learning-rate scheduler. It checkpoints the calls made so far, and restores any scheduler by replay.

    A user's own loop need not call this class, which counts steps through an optimizer hook. It leaves the scheduler
    alone once it finds that the user's code steps it.
    """

    def __init__(self, plan: SchedulePlan, optimizer: Any, scheduler: Any, steps_per_epoch: int) -> None:
        self._plan, self._optimizer, self._scheduler = plan, optimizer, scheduler
        planned = plan.part is not None and type(scheduler) is plan.part.component
        self._by_epoch = plan.by_epoch and (planned or not isinstance(scheduler, _BY_STEP))
        self._steps, self._steps_per_epoch = 0, steps_per_epoch
        self._epochs: list[tuple[int, float | None]] = []  # steps so far, and the metric that a plateau watches
        self._step_unreported = self._stepped_by_user = self._has_skipped = False
        self._expected_steps = self._scheduler_steps  # if the scheduler has another count, the user steps it
        self._full_rates = [group["lr"] for group in optimizer.param_groups]
        self._hook = optimizer.register_step_pre_hook(self._before_step) if isinstance(optimizer, Optimizer) else None
        self._warm_up()

    def close(self) -> None:
        """Remove the hook that counts the optimizer's steps."""
        if self._hook:
            self._hook.remove()

    @property
    def watches_metric(self) -> bool:
        """Whether the scheduler needs a validation metric after each epoch."""
        return isinstance(self._scheduler, lr_scheduler.ReduceLROnPlateau)

    def after_step(self) -> None:
        """Count one step of the optimizer."""
        self._step_unreported = False
        self._step_to(self._steps + 1)

    def catch_up(self, steps: int) -> None:
        """Skip ahead to this step, to meet a deadline. The schedule's epochs then end by steps, not by passes."""
        self._has_skipped = True
        with _stepping_alone():
            if self._step_unreported:
                self.after_step()
            for target in range(len(self._epochs) + 1, steps // self._steps_per_epoch + 1):
                self._step_to(target * self._steps_per_epoch)
                self._end_epoch(None)
            self._step_to(steps)
            if self._stepped_by_user and not self.watches_metric:
                _advance(self._scheduler, (len(self._epochs) if self._by_epoch else steps) - self._scheduler_steps)

    def _step_to(self, steps: int) -> None:
        while self._steps < steps and self._warming:
            self._steps += 1
            self._warm_up()
        if (ahead := steps - self._steps) > 0:
            self._steps = steps
            if not self._by_epoch and not self.watches_metric:
                self._step_scheduler(times=ahead)

    def after_epoch(self, watched: float | None) -> None:
        """End an epoch. `watched` is the validation metric, if the scheduler watches one."""
        if self._step_unreported:
            self.after_step()
        if not self._has_skipped or watched is not None:
            self._end_epoch(watched)

    def _end_epoch(self, watched: float | None) -> None:
        warming = self._warming
        self._epochs.append((self._steps, watched))
        if warming:
            self._warm_up()
        elif self.watches_metric and watched is not None:
            self._step_scheduler(watched)
        elif self._by_epoch and not self.watches_metric:
            self._step_scheduler()

    def state_dict(self) -> dict[str, Any]:
        """Return the calls so far, for a checkpoint."""
        by_user = self._scheduler_steps if self._stepped_by_user and not self.watches_metric else None
        calls = {"steps": self._steps, "epochs": self._epochs}
        return calls | {"steps_per_epoch": self._steps_per_epoch, "steps_by_user": by_user}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Replay a checkpoint's calls on the fresh scheduler."""
        self._stepped_by_user = state["steps_by_user"] is not None
        # A trial that clones a checkpoint with another batch size takes up the schedule at the same epoch.
        ours, theirs = self._steps_per_epoch, state["steps_per_epoch"]
        with _stepping_alone():
            for steps, watched in state["epochs"]:
                self._step_to(-(-steps * ours // theirs))
                self._end_epoch(watched)
            self._step_to(state["steps"] * ours // theirs)
            _advance(self._scheduler, (state["steps_by_user"] or 0) - self._scheduler_steps)

    def _before_step(self, *arguments: object) -> None:
        if self._step_unreported:
            self.after_step()
        self._step_unreported = True

    def _step_scheduler(self, *metric: float, times: int = 1) -> None:
        self._stepped_by_user |= self._scheduler_steps != self._expected_steps
        if self._has_skipped and hasattr(self._scheduler, "total_steps"):
            times = min(times, self._scheduler.total_steps - 1 - self._scheduler_steps)
        if self._scheduler is not None and not self._stepped_by_user:
            _advance(self._scheduler, times, *metric)
            self._expected_steps = self._scheduler_steps

    @property
    def _scheduler_steps(self) -> int:
        return getattr(self._scheduler, "last_epoch", 0)

    @property
    def _position(self) -> int:
        return len(self._epochs) if self._plan.warmup_by_epoch else self._steps

    @property
    def _warming(self) -> bool:
        return self._plan.warmup is not None and self._position < self._plan.warmup.warmup_iters

    def _warm_up(self) -> None:
        if self._plan.warmup:
            for group, rate in zip(self._optimizer.param_groups, self._full_rates, strict=True):
                group["lr"] = rate * self._plan.warmup.factor(self._position)


def _advance(scheduler: Any, times: int, *metric: float) -> None:
    """Step `times` times, in one leap where that is exact: a budget may skip millions of steps."""
    if times > 1 and type(scheduler) in _BY_STEP:
        scheduler.last_epoch += times - 1
        times = 1
    for _ in range(times):
        scheduler.step(*metric)


@contextmanager
def _stepping_alone() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        yield
