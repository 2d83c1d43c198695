"""torch's optimizers, computed by MindSpore on all weights as one vector.

MindSpore's own differ from their namesakes in defaults and arithmetic, and compile momentum and betas into the graph.
Here every number is an input, so any of torch's schedulers can steer them and nothing is compiled twice.
"""

# mypy: allow-subclassing-any

import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import mindspore as ms
import numpy as np
import torch
from mindspore import Tensor, nn, ops

from vega.config.binding import signature_of
from vega.networks.mindspore.exchange import to_mindspore, to_torch
from vega.trainer.parts import BoundComponent

Group = Mapping[str, Any]  # the options in an optimizer's `param_groups`


def flattened(tensors: Sequence[Tensor]) -> Tensor:
    """Return the tensors joined into one vector of floats."""
    return ops.cat([tensor.reshape(-1).astype(ms.float32) for tensor in tensors])


class _Rule(nn.Cell):
    """One optimizer's update of the weights and of its running averages.

    A subclass's `numbers` runs on the host before each step. Its `change` runs on the device with those numbers, and
    returns what to subtract from the weights and the new averages.
    """

    def __init__(self, parameters: Sequence[ms.Parameter], clip: float | None, averages: int) -> None:
        super().__init__(auto_prefix=False)
        self.weights, self.clip = ms.ParameterTuple(parameters), clip or 0.0
        self.sizes = tuple(int(parameter.size) for parameter in parameters)
        zeros = (ms.Tensor(np.zeros(sum(self.sizes), np.float32)) for _ in range(averages))
        named = [ms.Parameter(zero, f"optimizer average {n}", requires_grad=False) for n, zero in enumerate(zeros)]
        self.averages = ms.ParameterTuple(named)

    def construct(self, gradient: Tensor, numbers: Tensor) -> Tensor:
        given = ops.unstack(numbers)
        factor, decay, kept = given[0], given[1], given[2]
        weights, gradient = flattened(self.weights), gradient * factor
        if self.clip:
            gradient = gradient * ops.minimum(self.clip / (ops.sqrt(ops.square(gradient).sum()) + 1e-6), 1.0)
        change, averages = self.change(gradient + decay * weights, given[3:])
        parts = ops.split(weights * kept - change, self.sizes)
        for weight, part in zip(self.weights, parts):  # noqa: B905 (graph mode knows no `strict`)
            ops.assign(weight, part.reshape(weight.shape).astype(weight.dtype))
        for own, average in zip(self.averages, averages):  # noqa: B905
            ops.assign(own, average)
        return factor


class _Sgd(_Rule):
    """Computes the update of torch's SGD."""

    def numbers(self, group: Group, step: int) -> list[float]:
        rate, momentum = group["lr"], group["momentum"]
        fresh = 1 - group["dampening"] if momentum and step > 1 else 1
        return [momentum, fresh, *([rate, rate * momentum] if group["nesterov"] else [0, rate])]

    def change(self, gradient: Tensor, numbers: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        momentum, fresh, of_gradient, of_velocity = numbers
        velocity = momentum * self.averages[0] + fresh * gradient
        return of_gradient * gradient + of_velocity * velocity, (velocity,)


class _Adam(_Rule):
    """Computes the update of torch's Adam and AdamW."""

    def numbers(self, group: Group, step: int) -> list[float]:
        first, second = group["betas"]
        correction = math.sqrt(1 - second**step)
        return [1 - first, 1 - second, group["lr"] * correction / (1 - first**step), group["eps"] * correction]

    def change(self, gradient: Tensor, numbers: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        first, second, rate, eps = numbers
        mean = self.averages[0] + first * (gradient - self.averages[0])
        square = self.averages[1] + second * (ops.square(gradient) - self.averages[1])
        largest = ops.maximum(self.averages[2], square) if len(self.averages) > 2 else square  # AMSGrad
        return rate * mean / (ops.sqrt(largest) + eps), (mean, square, largest)


class _Adamax(_Rule):
    """Computes the update of torch's Adamax."""

    def numbers(self, group: Group, step: int) -> list[float]:
        first, second = group["betas"]
        return [1 - first, second, group["lr"] / (1 - first**step), group["eps"]]

    def change(self, gradient: Tensor, numbers: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        first, second, rate, eps = numbers
        mean = self.averages[0] + first * (gradient - self.averages[0])
        largest = ops.maximum(second * self.averages[1], ops.abs(gradient) + eps)
        return rate * mean / largest, (mean, largest)


class _RmsProp(_Rule):
    """Computes the update of torch's RMSprop."""

    def numbers(self, group: Group, step: int) -> list[float]:
        fresh = 1 - group["alpha"]
        return [fresh, fresh if group["centered"] else 0, group["momentum"], group["lr"], group["eps"]]

    def change(self, gradient: Tensor, numbers: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        fresh, centering, momentum, rate, eps = numbers
        square = self.averages[0] + fresh * (ops.square(gradient) - self.averages[0])
        mean = self.averages[1] + centering * (gradient - self.averages[1])
        velocity = momentum * self.averages[2] + gradient / (ops.sqrt(square - ops.square(mean)) + eps)
        return rate * velocity, (square, mean, velocity)


class _Adagrad(_Rule):
    """Computes the update of torch's Adagrad."""

    def numbers(self, group: Group, step: int) -> list[float]:
        return [group["lr"] / (1 + (step - 1) * group["lr_decay"]), group["initial_accumulator_value"], group["eps"]]

    def change(self, gradient: Tensor, numbers: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        rate, initial, eps = numbers
        squares = self.averages[0] + ops.square(gradient)
        return rate * gradient / (ops.sqrt(squares + initial) + eps), (squares,)


class _Adadelta(_Rule):
    """Computes the update of torch's Adadelta."""

    def numbers(self, group: Group, step: int) -> list[float]:
        return [1 - group["rho"], group["lr"], group["eps"]]

    def change(self, gradient: Tensor, numbers: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        fresh, rate, eps = numbers
        square = self.averages[0] + fresh * (ops.square(gradient) - self.averages[0])
        change = ops.sqrt((self.averages[1] + eps) / (square + eps)) * gradient
        return rate * change, (square, self.averages[1] + fresh * (ops.square(change) - self.averages[1]))


# Each rule, and how many running averages it keeps.
_RULES: dict[str, tuple[type[_Rule], int]] = {
    "SGD": (_Sgd, 1),
    "Adam": (_Adam, 2),
    "AdamW": (_Adam, 2),
    "Adamax": (_Adamax, 2),
    "RMSprop": (_RmsProp, 3),
    "Adagrad": (_Adagrad, 1),
    "Adadelta": (_Adadelta, 2),
}


class FlatOptimizer(torch.optim.Optimizer):
    """Updates MindSpore parameters behind torch's optimizer interface, so that torch's schedulers work with it."""

    def __init__(self, part: BoundComponent, parameters: Sequence[ms.Parameter], clip: float | None) -> None:
        # The base's constructor is not called, since it would want torch's tensors.
        options = list(signature_of(part.component).options.values())[1:]
        self.defaults = {option.name: option.default for option in options} | part.arguments
        self.param_groups = [dict(self.defaults)]
        self._optimizer_step_pre_hooks = OrderedDict()
        self.parameters, self._steps = list(parameters), 0
        self._decoupled = part.component is torch.optim.AdamW or self.defaults.get("decoupled_weight_decay", False)
        rule, averages = _RULES[part.component.__name__]
        self._rule = rule(parameters, clip, averages + 1 if self.defaults.get("amsgrad") else averages)

    def step(self, gradient: Tensor, factor: float = 1.0) -> None:  # type: ignore[override]
        """Update the weights from a `flattened` gradient, which is multiplied by `factor` first."""
        self._steps += 1
        group = self.param_groups[0]
        decay = [0, 1 - group["lr"] * group["weight_decay"]] if self._decoupled else [group["weight_decay"], 1]
        numbers = [-factor if group["maximize"] else factor, *decay, *self._rule.numbers(group, self._steps)]
        self._rule(gradient, ms.Tensor(np.array(numbers, np.float32)))

    def state_dict(self) -> dict[str, object]:
        return {"steps": self._steps, "group": self.param_groups[0], "averages": to_torch(list(self._rule.averages))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps = state["steps"]
        self.param_groups[0].update(state["group"])
        for own, stored in zip(self._rule.averages, state["averages"], strict=True):
            own.set_data(to_mindspore(stored))

    def __repr__(self) -> str:
        return f"FlatOptimizer({self.param_groups[0]})"
