"""Giving a subnetwork the weights of the network that it was cut from, refitted to make up for what it lacks.

Channels are chosen greedily, by how much of their reader's output they explain. Each layer that mixes channels is then
refitted by least squares, so that it gives what it gave in the whole network (He, Zhang and Sun, 2017).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from vega.networks import layers
from vega.networks.assembly import evaluating
from vega.networks.channels import ChannelMap, Group, Wiring
from vega.networks.layers import Layer, Leaf
from vega.networks.torch_builder import build_leaf
from vega.networks.traversal import Walker

_MOST_ROWS = 8192  # pixels, from which one layer's covariance is estimated
_RIDGE = 0.03  # of each channel's variance. It pulls toward the old weights, where there are few images
_TINY = 1e-8


def inherit(whole: nn.Module, whole_layers: Layer, part: nn.Module, images: Tensor, new: Sequence[str] = ()) -> None:
    """Fill `part`, which lacks some of the blocks and channels of `whole`, with weights fitted on a batch of images.

    The modules named in `new` belong to a new head, and stay as they are.
    """
    channels = ChannelMap(whole_layers, tuple(images.shape[1:]))
    ours, theirs = dict(part.eval().named_modules()), dict(whole.eval().named_modules())
    with torch.no_grad():
        kept = _choose_channels(channels, theirs, ours, images)
        _Refitting(channels, kept, theirs, ours, new).walk(whole_layers, _Pair(images, images))


def adapt_norms(module: nn.Module, images: Tensor) -> None:
    """Give each batch norm the statistics of these images, and a scale and shift under which it computes as before.

    Training normalizes by each batch's own statistics. On images unlike the old ones, that would change every feature
    at the first step, and much of what the network knows would have to be learnt again.
    """

    def adapt(norm: Any, inputs: tuple[Tensor]) -> None:
        variance, mean = torch.var_mean(inputs[0], (0, 2, 3), correction=0)
        slope = norm.weight / (norm.running_var + norm.eps).sqrt()
        norm.bias += slope * (mean - norm.running_mean)
        norm.weight.copy_(slope * (variance + norm.eps).sqrt())
        norm.running_mean.copy_(mean)
        norm.running_var.copy_(variance)

    hooks = [part.register_forward_pre_hook(adapt) for part in module.modules() if isinstance(part, nn.BatchNorm2d)]
    with evaluating(module):
        module(images)
    for hook in hooks:
        hook.remove()


def _choose_channels(
    channels: ChannelMap, theirs: dict[str, nn.Module], ours: dict[str, nn.Module], images: Tensor
) -> dict[Group, Tensor]:
    """Return the indices that each pruned group keeps, judged by the last layer with old weights that reads it."""
    counts, readers = {}, {}
    for path, wiring in channels.wirings.items():
        if path in ours:
            counts[wiring.outputs[0][0].root] = len(ours[path].get_parameter("weight"))
            if wiring.mixes_channels:
                readers[wiring.inputs[0][0].root] = path
    kept: dict[Group, Tensor] = {}

    def choose(group: Group, reader: nn.Module, inputs: Tensor) -> None:
        weight = reader.get_parameter("weight").transpose(0, 1).flatten(1)
        # A new head has no say in which features matter, so they count alike.
        importance = torch.eye(len(weight)) if isinstance(reader, nn.Linear) else weight @ weight.T
        rows = _rows(inputs)
        rows = rows / rows.std(0).clamp_min(_TINY) if isinstance(reader, nn.Linear) else rows
        kept[group] = _most_telling(rows.T.cov(), importance.to(rows.device), counts[group], group.unit)

    hooks = [
        theirs[path].register_forward_pre_hook(lambda reader, inputs, group=group: choose(group, reader, inputs[0]))
        for group, path in readers.items()
        if counts.get(group, group.width) < group.width
    ]
    if hooks:
        theirs[""](images)
    for hook in hooks:
        hook.remove()
    return kept


def _most_telling(covariance: Tensor, importance: Tensor, count: int, unit: int) -> Tensor:
    """Pick `count` channels one by one, each of which explains most of what the ones before it leave unexplained."""
    if unit > 1:  # a grouped convolution keeps whole groups
        worth = (covariance.diag() * importance.diag()).view(-1, unit).sum(1)
        firsts = worth.topk(count // unit).indices.sort().values * unit
        return (firsts[:, None] + torch.arange(unit, device=firsts.device)).flatten()
    residual, floor = covariance.clone(), 1e-4 * covariance.diag().mean() + _TINY
    weighted = importance @ residual
    is_taken = torch.zeros(len(residual), dtype=torch.bool, device=residual.device)
    for _ in range(count):
        gains = (residual * weighted).sum(0) / (residual.diag() + floor)
        best = int(gains.masked_fill(is_taken, -torch.inf).argmax())
        is_taken[best] = True
        explained = residual[best] / (residual[best, best] + floor)
        weighted.addr_(weighted[:, best].clone(), explained, alpha=-1)
        residual.addr_(residual[:, best].clone(), explained, alpha=-1)
    return is_taken.nonzero().flatten()


def _rows(values: Tensor) -> Tensor:
    """Return a sample of a batch's pixels, with a row for each and a column for each channel."""
    rows = values.movedim(1, -1).flatten(0, -2)
    step = len(rows) // _MOST_ROWS
    return rows[:: step | 1]  # an odd step does not keep to one column of the images


def _channel_means(values: Tensor) -> Tensor:
    return _rows(values).mean(0)


@dataclass(frozen=True)
class _Pair:
    """The values at one place of the whole network and of its part. The part has none inside a block that it skips."""

    whole: Tensor
    part: Tensor | None


class _Refitting(Walker[_Pair]):
    """Runs both networks side by side, and sets each of the part's layers just before it runs."""

    def __init__(
        self,
        channels: ChannelMap,
        kept: dict[Group, Tensor],
        theirs: dict[str, nn.Module],
        ours: dict[str, nn.Module],
        new: Sequence[str],
    ) -> None:
        self._wirings, self._kept, self._theirs, self._ours, self._new = channels.wirings, kept, theirs, ours, new

    def leaf(self, layer: Leaf, value: _Pair, path: str) -> _Pair:
        if path in self._new:
            return value
        is_shared = value.part is value.whole  # nothing has been cut so far
        own = self._ours.get(path) if value.part is not None else None
        if own is not None and value.part is not None and path in self._wirings:
            self._set_weights(own, self._theirs[path], self._wirings[path], value.whole, value.part)
        whole = self._theirs[path](value.whole)
        if own is None or value.part is None:
            return _Pair(whole, None)
        if is_shared and (path not in self._wirings or len(own.get_parameter("weight")) == whole.shape[1]):
            return _Pair(whole, whole)
        part = own(value.part)
        if isinstance(own, nn.Conv2d | nn.Linear) and own.bias is not None:
            shift = _channel_means(whole)[self._indices(self._wirings[path].outputs)] - _channel_means(part)
            own.bias += shift
            part += shift.view(-1, *[1] * (part.dim() - 2))
        return _Pair(whole, part)

    def _indices(self, channels: Sequence[tuple[Group, int]]) -> Tensor:
        group = channels[0][0].root
        return self._kept.get(group, torch.arange(group.width))

    def _set_weights(self, own: nn.Module, old: nn.Module, wiring: Wiring, whole: Tensor, part: Tensor) -> None:
        outputs = self._indices(wiring.outputs)
        state = {name: value[outputs] if value.dim() else value for name, value in old.state_dict().items()}
        if part is not whole and wiring.mixes_channels:
            mixing = _reconstruction(_rows(whole), _rows(part), self._indices(wiring.inputs))
            state["weight"] = torch.einsum("oi...,ki->ok...", state["weight"], mixing)
        elif part is not whole and isinstance(wiring.layer, layers.Norm):  # it takes up the fit's constant term
            state["running_mean"] += _channel_means(part) - _channel_means(whole)[outputs]
        own.load_state_dict(state)

    def add(self, values: Sequence[_Pair], path: str) -> _Pair:
        body, shortcut = values
        whole = body.whole + shortcut.whole
        if body.part is None or shortcut.part is None:
            return _Pair(whole, shortcut.part)
        is_shared = body.part is body.whole and shortcut.part is shortcut.whole
        return _Pair(whole, whole if is_shared else body.part + shortcut.part)

    def after_residual(self, activation: layers.Activation | None, value: _Pair) -> _Pair:
        if activation is None or value.part is None:
            return value
        apply = build_leaf(activation, ())
        whole = apply(value.whole)
        return _Pair(whole, whole if value.part is value.whole else apply(value.part))

    def scale(self, value: _Pair, factors: _Pair) -> _Pair:
        whole = value.whole * factors.whole
        if value.part is None or factors.part is None:
            return _Pair(whole, None)
        return _Pair(whole, whole if factors.part is factors.whole else value.part * factors.part)

    def concatenate(self, values: Sequence[_Pair], path: str) -> _Pair:
        raise TypeError(f"{path}: weights cannot be inherited across a concatenation")


def _reconstruction(whole: Tensor, part: Tensor, kept: Tensor) -> Tensor:
    """Return the matrix that best turns the part's channels into all of the whole network's, apart from their means."""
    whole, part = whole - whole.mean(0), part - part.mean(0)
    selection = nn.functional.one_hot(kept, whole.shape[1]).to(whole)
    gram = part.T @ part
    strength = _RIDGE * min(1.0, 10 * part.shape[1] / len(part))
    ridge = (strength * gram.diag() + 1e-4 * gram.diag().mean() + _TINY).diag()
    correction: Tensor = torch.linalg.solve(gram + ridge, part.T @ (whole - part @ selection))
    return selection + correction
