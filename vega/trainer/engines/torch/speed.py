"""A training's precision and whether it is compiled. Where those are left to us, a few passes are timed to choose."""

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
from vega.trainer.evaluator import synchronize
from vega.trainer.settings import TrainerSettings

_TIMED_PASSES = 3  # after one to warm up
_STEPS_TO_REPAY_TIMING = 500
_SECONDS_TO_REPAY_COMPILING = 900  # of training; compiling takes 10 to 40 seconds on two cores
_LEAST_GAIN_OF_COMPILING = 1.1


class Speed:
    """Runs a model in the trial's precision, and its training passes perhaps compiled.

    Its state is what timing has chosen. A checkpoint keeps that, so a resume computes as the first run did.
    """

    def __init__(self, settings: TrainerSettings, device: torch.device) -> None:
        self._settings, self._device = settings, device
        self.precision = _autocast_type(settings.use_amp, device)  # None stands for fp32
        self.compiles = settings.compile is True
        self._compiled: tuple[nn.Module, torch.Size, Callable[[Tensor], object]] | None = None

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

    def choose(self, model: nn.Module, inputs: object, steps: int, seconds_left: float) -> None:
        """Settle the keys that are `auto`, if a training of so many steps and seconds repays timing them."""
        # Without a deadline, the same seed must give the same result, so the clock has no say in the precision.
        tries_precision = self._settings.use_amp == "auto" and self.precision is not None and seconds_left < math.inf
        tries_compiling = self._settings.compile == "auto" and isinstance(inputs, Tensor)
        if steps < _STEPS_TO_REPAY_TIMING or not (tries_precision or tries_compiling):
            return
        with _unchanged(model, self._device):
            best = self._seconds_a_pass(model, inputs)
            if tries_precision and seconds_left > best * _STEPS_TO_REPAY_TIMING:
                self.precision = None
                if (full := self._seconds_a_pass(model, inputs)) >= best:
                    self.precision = torch.bfloat16
                best = min(best, full)
            if tries_compiling and min(seconds_left, best * steps) > _SECONDS_TO_REPAY_COMPILING:
                self.compiles = True
                try:
                    self.compiles = self._seconds_a_pass(model, inputs) * _LEAST_GAIN_OF_COMPILING < best
                except (TrialFailed, torch._dynamo.exc.TorchDynamoException):  # such as for lack of a C++ compiler
                    self.compiles = False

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
        return {"mixed_precision": self.precision is not None, "compiled": self.compiles}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over an earlier choice, for the keys that are `auto`."""
        if self._settings.use_amp == "auto" and not state["mixed_precision"]:
            self.precision = None
        if self._settings.compile == "auto":
            self.compiles = state["compiled"]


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
