"""A moving average of a model's weights whose horizon grows with the training (Shamir and Zhang, 2013)."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

_UPDATES_PER_HORIZON = 4
_MOST_STEPS_BETWEEN_UPDATES = 8


class WeightAverage:
    """Averages weights and running statistics over the steps, with shares that grow as a power of the step's number.

    The mean age of what it holds is always the fraction `horizon` of the steps so far. So it needs no length in
    advance, and soon forgets the initial weights however short the training turns out.
    """

    def __init__(self, read_weights: Callable[[], Any], horizon: float) -> None:
        self._read_weights, self._horizon = read_weights, horizon
        self._steps = self._steps_included = 0
        self._average: dict[str, Tensor] = {}

    def step(self) -> None:
        """Count one step of the optimizer, and take in the weights if that is due. Later steps need it less often."""
        self._steps += 1
        interval = min(self._steps * self._horizon / _UPDATES_PER_HORIZON, _MOST_STEPS_BETWEEN_UPDATES)
        if self._steps - self._steps_included >= int(interval):
            self.update()

    def update(self) -> None:
        """Take in the present weights, with the share of all the steps since the last update."""
        if self._steps == self._steps_included:
            return
        latest = _averaged_tensors(self._read_weights())
        if _shapes(latest) != _shapes(self._average):  # the first step, or a callback has changed the network
            self._average = {name: value.clone() for name, value in latest.items()}
        elif latest:
            self._average = {name: self._average[name].to(value.device) for name, value in latest.items()}
            kept = (self._steps_included / self._steps) ** (1 / self._horizon - 1)
            torch._foreach_lerp_(list(self._average.values()), list(latest.values()), 1 - kept)
        self._steps_included = self._steps

    def weights(self) -> dict[str, Any]:
        """Return the model's state dict with the averages in place of its weights and statistics."""
        self.update()
        return {name: self._average.get(name, value) for name, value in self._read_weights().items()}

    def state_dict(self) -> dict[str, Any]:
        """Return the average and its counts of steps, for a checkpoint."""
        return {"steps": self._steps, "steps_included": self._steps_included, "weight": self._average}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self._steps, self._steps_included, self._average = state["steps"], state["steps_included"], state["weight"]


def _averaged_tensors(weights: Mapping[str, object]) -> dict[str, Tensor]:
    """Return the floating-point tensors, in at least single precision, since half precision would lose small shares."""
    floats = {name: value for name, value in weights.items() if isinstance(value, Tensor) and value.is_floating_point()}
    return {name: value if value.element_size() > 2 else value.float() for name, value in floats.items()}


def _shapes(weights: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: value.shape for name, value in weights.items()}
