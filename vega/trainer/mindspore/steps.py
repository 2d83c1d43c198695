"""The cells that a trainer calls. In graph mode each is compiled once for each shape of batch."""

# mypy: allow-subclassing-any

from collections.abc import Sequence
from typing import Any

import mindspore as ms
from mindspore import nn, ops

from vega.trainer.mindspore.optimizers import flattened

_FIRST_SCALE, _STEPS_TO_GROW = 2.0**16, 2000


class Forward(nn.Cell):
    def __init__(self, network: Any) -> None:
        super().__init__(auto_prefix=False)
        self.network = network

    def construct(self, inputs: Any) -> Any:
        return self.network(**inputs) if isinstance(inputs, dict) else self.network(inputs)


class _WithLoss(nn.Cell):
    def __init__(self, network: Any, loss: Any, mixes: bool) -> None:
        super().__init__(auto_prefix=False)
        self.network, self.loss, self.mixes = Forward(network), loss, mixes

    def construct(self, inputs: Any, target: Any, numbers: Any) -> Any:
        factor, share = ops.unstack(numbers)
        if self.mixes:
            inputs = share * inputs + (1 - share) * _rolled(inputs)
        output = self.network(inputs)
        loss = self.loss(output, target)
        if self.mixes:
            loss = share * loss + (1 - share) * self.loss(output, _rolled(target))
        return loss * factor, loss, output


def _rolled(items: Any) -> Any:
    return ops.cat((items[-1:], items[:-1])) if items.shape[0] > 1 else items


class Backward(nn.Cell):
    """Gives the loss, the output and the `flattened` gradients. `numbers` are the loss's factor and mixup's share."""

    def __init__(self, network: Any, loss: Any, parameters: Sequence[Any], mixes: bool) -> None:
        super().__init__(auto_prefix=False)
        self.with_loss = _WithLoss(network, loss, mixes)
        self.weights = ms.ParameterTuple(parameters)
        self.differentiated = ms.value_and_grad(self.with_loss, None, self.weights, has_aux=True)

    def construct(self, inputs: Any, target: Any, numbers: Any) -> Any:
        results, gradients = self.differentiated(inputs, target, numbers)
        return results[1], results[2], flattened(gradients)


class LossScale:
    """Keeps half-precision gradients from vanishing: it halves on overflow, and doubles after a long calm."""

    def __init__(self, enabled: bool) -> None:
        self._enabled, self._calm = enabled, 0
        self.value = _FIRST_SCALE if enabled else 1.0

    def accepts(self, gradient: Any) -> bool:
        if not self._enabled:
            return True
        finite = bool(ops.isfinite(gradient).all())
        self._calm = self._calm + 1 if finite else 0
        self.value *= 0.5 if not finite else 2.0 if self._calm % _STEPS_TO_GROW == 0 else 1.0
        return finite

    def state_dict(self) -> dict[str, Any]:
        return {"value": self.value, "calm": self._calm}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.value, self._calm = state["value"], state["calm"]
