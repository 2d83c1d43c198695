"""A training's precision, resizing and compiling. Where those are left to us, a few passes are timed."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from vega.errors import TrialFailed, describe
from vega.networks.assembly import call, main_tensor
from vega.networks.bf16 import has_bf16
from vega.seeding import PrivateRandomness
from vega.trainer.engines.torch import resizing
from vega.trainer.evaluator import synchronize
from vega.trainer.settings import TrainerSettings

_TIMED_PASSES = 3  # after one to warm up
_STEPS_TO_REPAY_TIMING = 200
_SECONDS_TO_REPAY_COMPILING = 900  # of training; compiling takes 10 to 40 seconds on two cores
_LEAST_GAIN = 1.1  # of compiling, since a few passes cannot tell less from noise
_LEAST_GAIN_OF_RESIZING = 1.3  # while the images are smallest; less does not make up for the lost detail


class Speed:
    """Runs a model in the trial's precision, and its training passes perhaps compiled.

    Its state is what timing has chosen. A checkpoint keeps that, so a resume computes as the first run did.
    """

    def __init__(self, settings: TrainerSettings, device: torch.device) -> None:
        self._settings, self._device = settings, device
        self.precision = _autocast_type(settings.use_amp, device)  # None stands for fp32
        self.compiles = settings.compile is True
        self.resizes = settings.progressive_resizing is True
        self._compiled: tuple[nn.Module, torch.Size, Callable[[Tensor], object]] | None = None

    @property
    def has_a_choice(self) -> bool:
        """Whether any key is left to timing."""
        settings = self._settings
        return "auto" in (settings.use_amp, settings.compile, settings.progressive_resizing)

    def resized(self, inputs: object, target: object, progress: float | None) -> object:
        """Return a training batch's inputs at their size for this point of the schedule, or for None its usual one."""
        if not self.resizes:
            return inputs
        if not (isinstance(inputs, Tensor) and resizing.can_resize(inputs, target)):
            raise TrialFailed("trainer.progressive_resizing needs images with classes, labels or numbers as targets")
        return resizing.resized(inputs, resizing.usual_scale() if progress is None else resizing.scale_at(progress))

    def autocast(self) -> torch.autocast:
        """Return the context in which a model computes in this precision."""
        return torch.autocast(self._device.type, self.precision, enabled=self.precision is not None)

    def run(self, model: nn.Module, inputs: object) -> object:
        """Return the model's output for a batch."""
        with self.autocast():
            if not (self.compiles and model.training and isinstance(inputs, Tensor)):
                return call(model, inputs)
            if self._compiled is None or self._compiled[0] is not model:
                return self._compile_and_run(model, inputs)
            # Another shape, such as that of an epoch's last batch, would not repay its own compilation.
            return self._compiled[2](inputs) if inputs.shape == self._compiled[1] else model(inputs)

    def _compile_and_run(self, model: nn.Module, inputs: Tensor) -> object:
        torch.compiler.reset()  # torch stops compiling a class of module after a few of its instances
        mode = "reduce-overhead" if self._device.type == "cuda" else None  # which replays CUDA graphs
        self._compiled = model, inputs.shape, torch.compile(model, dynamic=False, mode=mode)
        try:
            return self._compiled[2](inputs)
        except torch._dynamo.exc.TorchDynamoException as error:
            reason = describe(error).partition("\n")[0]
            raise TrialFailed(f"torch.compile failed, so set trainer.compile to auto or false: {reason}") from error

    def choose(
        self, model: nn.Module, inputs: object, steps: int, seconds_left: float, may_resize: bool = False
    ) -> None:
        """Settle the keys that are `auto`, if a training of so many steps and seconds repays timing them."""
        settings = self._settings
        tries_compiling = settings.compile == "auto" and isinstance(inputs, Tensor)
        # Without a deadline, the same seed must give the same result, so the clock has no say in the other keys.
        tries_precision = settings.use_amp == "auto" and self.precision is not None
        tries_resizing = settings.progressive_resizing == "auto" and may_resize and not self.compiles
        tries_others = seconds_left < math.inf and (tries_precision or tries_resizing)
        if steps < _STEPS_TO_REPAY_TIMING or not (tries_compiling or tries_others):
            return
        with _unchanged(model, self._device):
            best = self._seconds_a_pass(model, inputs)
            if tries_others and seconds_left > best * _STEPS_TO_REPAY_TIMING:
                if tries_precision:
                    best = self._keep_if_faster("precision", None, model, inputs, best, 1.0)
                if tries_resizing and isinstance(inputs, Tensor) and best * steps > seconds_left:
                    self.resizes = self._is_faster_when_small(model, inputs, best)
            if tries_compiling and not self.resizes and min(seconds_left, best * steps) > _SECONDS_TO_REPAY_COMPILING:
                try:
                    self._keep_if_faster("compiles", True, model, inputs, best, _LEAST_GAIN)
                except (TrialFailed, torch._dynamo.exc.TorchDynamoException):  # such as for lack of a C++ compiler
                    self.compiles = False

    def _keep_if_faster(
        self, name: str, value: object, model: nn.Module, inputs: object, best: float, gain: float
    ) -> float:
        """Try another value of an attribute, and return the seconds of a pass with the value that stays."""
        before = getattr(self, name)
        setattr(self, name, value)
        if (seconds := self._seconds_a_pass(model, inputs)) * gain < best:
            return seconds
        setattr(self, name, before)
        return best

    def _is_faster_when_small(self, model: nn.Module, images: Tensor, best: float) -> bool:
        try:
            small = self._seconds_a_pass(model, resizing.resized(images, resizing.LEAST_SCALE))
        except (RuntimeError, ValueError):  # the network takes only one size
            return False
        return small * _LEAST_GAIN_OF_RESIZING < best

    def _seconds_a_pass(self, model: nn.Module, inputs: object) -> float:
        """Return the least time of a forward and backward pass, since other processes can only add to it."""
        trained, least = [weight for weight in model.parameters() if weight.requires_grad], math.inf
        for number in range(1 + _TIMED_PASSES):
            synchronize(self._device)
            begun = time.perf_counter()
            if (output := main_tensor(self.run(model, inputs))).requires_grad:
                torch.autograd.grad(output.float().square().mean(), trained, allow_unused=True)
            synchronize(self._device)
            least = min(least, time.perf_counter() - begun) if number else least
        return least

    def state_dict(self) -> dict[str, bool]:
        """Return what is in force."""
        return {"mixed_precision": self.precision is not None, "compiled": self.compiles, "resizes": self.resizes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over an earlier choice, for the keys that are `auto`."""
        if self._settings.use_amp == "auto" and not state["mixed_precision"]:
            self.precision = None
        if self._settings.compile == "auto":
            self.compiles = state["compiled"]
        if self._settings.progressive_resizing == "auto":
            self.resizes = state["resizes"]


@contextmanager
def _unchanged(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Undo what training passes do without an optimizer: they move running statistics, and draw random numbers."""
    before = [(buffer, buffer.clone()) for buffer in model.buffers()]
    with PrivateRandomness(0).active(), torch.random.fork_rng([device] if device.type == "cuda" else []):
        yield
    with torch.no_grad():
        for buffer, values in before:
            buffer.copy_(values)


def _autocast_type(use_amp: bool | str, device: torch.device) -> torch.dtype | None:
    """Return the type in which mixed precision computes, or None for full precision.

    `auto` takes bf16 where the processor has it. `true` insists: fp16 on older GPUs, emulated bf16 on other CPUs.
    """
    if not use_amp:
        return None
    if use_amp in ("bf16", "fp16"):
        return torch.bfloat16 if use_amp == "bf16" else torch.float16
    if has_bf16(device):
        return torch.bfloat16
    if use_amp == "auto":
        return None
    return torch.float16 if device.type == "cuda" else torch.bfloat16
