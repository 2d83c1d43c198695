"""Temperature scaling (Guo et al., 2017): fitting a temperature, and finding the weights to fold it into."""

import math

import torch
from torch import Tensor, nn

from vega.errors import InputError
from vega.networks.assembly import call, evaluating, main_tensor
from vega.trainer.batches import class_scores, main_output

_MOST_SCORES = 2_000_000
_LEAST_ITEMS = 1000  # kept however many classes there are
_LOG_DEVIATION = 0.7  # of the prior on the temperature: without evidence, it is within a factor of two of 1
_WIDEST_FACTOR = 100
_BISECTIONS = 18


class TemperatureFit:
    """Collects held-out outputs and targets, and finds the temperature under which they are likeliest.

    `has_labels`: each output is the logit of a label of its own. `is_balanced`: every class counts equally.
    """

    def __init__(self, has_labels: bool, is_balanced: bool) -> None:
        self._has_labels, self._is_balanced = has_labels, is_balanced
        self._batches: list[tuple[Tensor, Tensor]] = []
        self._items, self._stride = 0, 1

    def __call__(self, output: object, target: Tensor) -> None:
        scores = main_output(output).reshape(len(target), -1) if self._has_labels else class_scores(output)
        kept = slice(-self._items % self._stride, None, self._stride)
        self._batches.append((scores[kept].cpu().clone(), target[kept].cpu().clone()))
        self._items += len(scores)
        if self._items / self._stride > max(_MOST_SCORES / scores.shape[1], _LEAST_ITEMS):
            scores, target = self._collected()
            self._batches, self._stride = [(scores[::2], target[::2])], self._stride * 2

    def _collected(self) -> tuple[Tensor, Tensor]:
        scores, targets = zip(*self._batches, strict=True)
        return torch.cat(scores), torch.cat(targets)

    def temperature(self) -> float:
        """Return the most probable temperature, which few items move only a little from 1."""
        scores, targets = self._collected()
        if not scores.isfinite().all():
            return 1.0
        if self._has_labels:
            scores, aimed, weights = _label_terms(scores.double(), targets.reshape(scores.shape) > 0.5)
        else:
            scores, aimed, weights = _class_terms(scores.double(), targets.reshape(-1).long(), self._is_balanced)
        low, high = -math.log(_WIDEST_FACTOR), math.log(_WIDEST_FACTOR)
        for _ in range(_BISECTIONS):  # on the slope of the negative log posterior, along the log of 1 / temperature
            middle = (low + high) / 2
            expected = ((scores * math.exp(middle)).softmax(1) * scores).sum(1)
            slope = math.exp(middle) * float(weights @ (expected - aimed)) + middle / _LOG_DEVIATION**2
            low, high = (low, middle) if slope > 0 else (middle, high)
        return float(f"{math.exp(-(low + high) / 2):.4g}")


def _class_terms(scores: Tensor, classes: Tensor, is_balanced: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Return the scores, each item's mean score under its smoothed target, and each item's weight.

    As in Platt's scaling, the targets allow for one more mistake, or else a split without any would drive the
    temperature to 0. That doubt goes to each item's strongest rival class.
    """
    is_known = (classes >= 0) & (classes < scores.shape[1])  # the others are a loss's `ignore_index`
    scores, classes = scores[is_known], classes[is_known]
    weights = 1 / classes.bincount()[classes].double() if is_balanced else scores.new_ones(len(classes))
    weights *= weights.sum() / weights.square().sum()  # so that they add up to the effective number of items
    own = scores.gather(1, classes[:, None])[:, 0]
    rival = scores.scatter(1, classes[:, None], -math.inf).amax(1)
    return scores, torch.lerp(own, rival, 1 / (float(weights.sum()) + 2)), weights


def _label_terms(scores: Tensor, applies: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the same terms for labels. Each is a choice between two classes, and all share one temperature."""
    choices = nn.functional.pad(scores.reshape(-1, 1), (1, 0))
    return _class_terms(choices, applies.reshape(-1).long(), is_balanced=False)


def output_weights(model: nn.Module, inputs: object) -> list[str]:
    """Return the names of the weight and the bias of the layer that scales a network's scores.

    That is the last linear layer or convolution to run. Raises InputError unless doubling it doubles the scores.
    """
    layers: dict[nn.Module, str] = {
        part: name for name, part in model.named_modules() if isinstance(part, nn.Linear | nn.Conv2d)
    }
    order: list[nn.Module] = []
    hooks = [layer.register_forward_hook(lambda layer, _, output: order.append(layer)) for layer in layers]
    try:
        with evaluating(model):
            scores = main_tensor(call(model, inputs))
            if order:
                hooks.append((last := order[-1]).register_forward_hook(lambda layer, _, output: output * 2))
                own = dict(last.named_parameters(layers[last], recurse=False))
                uses = sum(weight is last.weight for _, weight in model.named_parameters(remove_duplicate=False))
                if uses == 1 and torch.allclose(main_tensor(call(model, inputs)), scores * 2, rtol=1e-3, atol=1e-6):
                    return list(own)
    finally:
        for hook in hooks:
            hook.remove()
    raise InputError("calibration scales the network's last linear layer, but its scores do not come straight from one")
