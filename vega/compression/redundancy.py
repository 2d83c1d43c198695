"""Which channels a network misses least, and how the layers that read them can make up for their loss.

Most channels are nearly a linear mix of their neighbors. So a reader's weights for a removed channel are moved to the
channels that predict it, by least squares. A channel then matters by the part of it that cannot be predicted, times the
sensitivity of the network's outputs to it, as in Optimal Brain Surgeon (Hassibi and Stork, 1993).
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from vega.compression.structure import Group
from vega.datasets.tensors import doubles
from vega.networks.assembly import call, main_tensor
from vega.networks.cuts import INPUTS, part_of, size_of, weight_axis

_PLACES_AN_ITEM = 64  # pixels or tokens, at most
_MOST_CORRELATED = 4096  # inputs of one layer. Of more, only the size of each is kept
_MOST_ROUNDS = 48
_RIDGE = 1e-3
_TINY = 1e-12


@dataclass
class Reading:
    """Sums over the inputs of one layer that mixes channels."""

    products: Tensor  # of each channel with each other or, if there are too many, only with itself
    sensitivity: Tensor  # each channel's squared gradient
    samples: int = 0

    def moments(self) -> Tensor:
        """Return the mean products, shrunk toward independence as far as the samples are too few for the channels."""
        products = doubles(self.products) / max(self.samples, 1)
        if products.dim() == 1:
            return products + _TINY
        own = products.diagonal()
        shrinkage = _RIDGE + 0.1 * len(own) / max(self.samples, 1)
        return products + torch.diag(shrinkage * own + 1e-6 * own.mean() + _TINY)


def read(module: nn.Module, groups: Sequence[Group], batches: Iterable[object]) -> dict[str, Reading]:
    """Run a network on some inputs, and return a `Reading` of each layer that reads one of the groups.

    The gradient is that of a random mix of the outputs. So it needs no labels, and suits any kind of problem.
    """
    readings, seen = {}, list[tuple[Reading, nn.Module, Tensor]]()
    for name in {member.side[0] for group in groups for member in group.members if member.reads}:
        size, weight = size_of(module, (name, INPUTS)), part_of(module, name).weight
        products = weight.new_zeros((size, size) if size <= _MOST_CORRELATED else size)
        readings[name] = Reading(products, weight.new_zeros(size))
    owners = {part_of(module, name): reading for name, reading in readings.items()}

    def watch(layer: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        own = arguments[0].clone()  # so that its gradient is that of this reader alone
        seen.append((owners[layer], layer, own))
        return own, *arguments[1:]

    hooks = [layer.register_forward_pre_hook(watch) for layer in owners]
    try:
        for inputs in batches:
            with torch.enable_grad():
                outputs = main_tensor(call(module.eval(), inputs))
            reached = [entry for entry in seen if entry[2].requires_grad]
            taken = [features for _, _, features in reached]
            gradients = torch.autograd.grad(outputs, taken, torch.randn_like(outputs), materialize_grads=True)
            for (reading, layer, features), gradient in zip(reached, gradients, strict=True):
                _add(reading, _by_channel(layer, features.detach()), _by_channel(layer, gradient), len(outputs))
            seen.clear()
    finally:
        for hook in hooks:
            hook.remove()
    return readings


def _by_channel(layer: nn.Module, features: Tensor) -> Tensor:
    last = features if isinstance(layer, nn.Linear) else features.movedim(1, -1)
    return last.reshape(-1, last.shape[-1])


def _add(reading: Reading, features: Tensor, gradient: Tensor, items: int) -> None:
    if len(features) > (most := items * _PLACES_AN_ITEM):
        features = features[torch.randint(len(features), (most,), device=features.device)]
    reading.products += features.T @ features if reading.products.dim() == 2 else features.square().sum(0)
    reading.sensitivity += gradient.square().sum(0)
    reading.samples += len(features)


def rank(group: Group, readings: dict[str, Reading], counts: Sequence[int]) -> tuple[Tensor, list[float]]:
    """Return a group's channels, the most important first, and the forecast damage of keeping each of the `counts`.

    The counts fall from the group's width. Channels go a few at a time and are then judged anew, since one that was
    redundant beside its twin is no longer so once the twin has gone.
    """
    readers = [(member, readings[member.side[0]]) for member in group.members if member.reads]
    inverses = [_inverse(reading.moments().cpu()) for _, reading in readers]
    is_kept, removed, damage = torch.ones(group.width, dtype=torch.bool), [], {group.width: 0.0}
    at_once, total = max(1, group.width // _MOST_ROUNDS), 0.0
    for count in sorted({*counts[1:], *range(counts[-1], group.width, at_once)}, reverse=True):
        scores = torch.zeros(group.width, dtype=torch.float64)
        for (member, reading), inverse in zip(readers, inverses, strict=True):
            precision = inverse.diagonal() if inverse.dim() == 2 else inverse
            scores.index_add_(0, member.channels, (reading.sensitivity.cpu() / precision)[member.positions])
        going = scores.masked_fill(~is_kept, torch.inf).argsort(stable=True)[: int(is_kept.sum()) - count]
        is_kept[going] = False
        removed.append(going)
        for (member, reading), inverse in zip(readers, inverses, strict=True):
            lost = member.positions[torch.isin(member.channels, going)]
            total += float(reading.sensitivity.cpu()[lost].double() @ _eliminate(inverse, lost))
        damage[count] = total
    return torch.cat([*removed, is_kept.nonzero()[:, 0]]).flip(0), [damage[count] for count in counts]


def _eliminate(inverse: Tensor, lost: Tensor) -> Tensor:
    """Turn the inverse of the moments into that of the other inputs. Return what they leave unexplained of each."""
    if inverse.dim() == 1:
        return 1 / inverse[lost]
    unexplained: Tensor = torch.linalg.inv(inverse[lost][:, lost])
    inverse.addmm_(inverse[:, lost], unexplained @ inverse[lost], alpha=-1)  # a Schur complement
    return unexplained.diagonal()


def _inverse(moments: Tensor) -> Tensor:
    inverse: Tensor = torch.linalg.inv(moments) if moments.dim() == 2 else 1 / moments
    return inverse


def make_up_for(layer: nn.Module, reading: Reading, is_kept: Tensor) -> None:
    """Move a layer's weights for the inputs that it is about to lose to those that predict them."""
    if reading.products.dim() == 1:
        return
    moments = reading.moments()
    is_kept = is_kept.to(moments.device)
    mixes = torch.linalg.solve(moments[is_kept][:, is_kept], moments[is_kept][:, ~is_kept])
    weight = layer.get_parameter("weight").detach().movedim(weight_axis(layer, INPUTS), -1)
    weight[..., is_kept] += weight[..., ~is_kept] @ mixes.T.to(weight.dtype).to(weight.device)
