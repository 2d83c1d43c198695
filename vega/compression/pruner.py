"""Pruning any module: measuring what each cut would cost it, choosing the cuts that meet a target, and making them."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from vega.compression import redundancy
from vega.compression.structure import Block, Group, find_blocks, find_groups
from vega.errors import describe_with_place
from vega.networks import cuts
from vega.networks.assembly import call, evaluating, main_tensor
from vega.networks.cuts import INPUTS, OUTPUTS, Side
from vega.networks.spec import PruningRecord
from vega.trainer.batches import batch_length, first_items

Numbers = NDArray[np.float64]
COSTS = ("parameters", "macs", "work")  # `work` stands for latency, until a real file has been timed
_WORK_AN_ACTIVATION = 40  # in MACs, since moving a value through memory takes far longer than a product
_MOST_LEVELS = 24


@dataclass(frozen=True)
class Selection:
    """One way to prune a network."""

    counts: tuple[int, ...]  # of the channels that each group keeps
    skipped: frozenset[Block] = frozenset()


class Pruner:
    """The cuts that one network allows, and their costs. `analyze` adds how much each would harm it."""

    def __init__(self, module: nn.Module, inputs: object) -> None:
        """`inputs` are one batch. The module is the pruner's own from now on, and is never cut itself."""
        self.module, self._sample = module.eval().requires_grad_(), first_items(inputs, 2)
        groups, self.kept = find_groups(self.module, self._sample)
        self.groups, self.blocks = groups, find_blocks(self.module, self._sample)
        self._orders = {group: torch.arange(group.width) for group in groups}
        self._readings: dict[str, redundancy.Reading] = {}
        self._drop_the_impossible()
        self._levels = [_levels(group.width) for group in self.groups]
        self._costs = _CostModel(self.module, self._sample, self.groups, self.blocks)
        self._damage = [np.linspace(0, 1, len(levels)) for levels in self._levels]
        self._block_damage = np.ones(len(self.blocks))

    @property
    def whole(self) -> Selection:
        """The selection that cuts nothing."""
        return Selection(tuple(group.width for group in self.groups))

    @property
    def smallest(self) -> Selection:
        """The selection that cuts all that can be cut."""
        return Selection(tuple(levels[-1] for levels in self._levels), frozenset(self.blocks))

    def costs(self, selection: Selection) -> dict[str, float]:
        """Return the `COSTS` of a selection, by arithmetic."""
        is_skipped = np.array([block in selection.skipped for block in self.blocks], bool)
        return dict(zip(COSTS, self._costs.of(np.array([selection.counts]), is_skipped[None])[0].tolist(), strict=True))

    def _drop_the_impossible(self) -> None:
        """Try each cut, since a network may have sizes written into its code, or pair its channels in other ways."""
        shape = outputs_of(self.module, [self._sample]).shape

        def fault(counts: Mapping[Group, int], skipped: Sequence[Block] = ()) -> str | None:
            try:
                found = outputs_of(self._cut(counts, skipped), [self._sample]).shape
            except Exception as error:
                return f"the network fails without some of them: {describe_with_place(error)}".partition("\n")[0]
            return None if found == shape else "it gives the network's output"

        def faults(groups: Sequence[Group]) -> Iterator[tuple[Group, str]]:
            """Most networks allow all cuts at once, so halving finds the few others in a few tries."""
            tries = ({group: _levels(group.width)[:2][-1] for group in groups}, _halved(groups))
            if not (groups and (reason := next(filter(None, map(fault, tries)), None))):
                return
            if len(groups) == 1:
                yield groups[0], reason
            else:
                yield from faults(groups[: len(groups) // 2])
                yield from faults(groups[len(groups) // 2 :])

        impossible = dict(faults(self.groups))
        self.kept |= {layer: reason for group, reason in impossible.items() for layer in group.layers}
        self.groups = [group for group in self.groups if group not in impossible]
        self.blocks = [block for block in self.blocks if not fault({}, [block])]

    def analyze(self, batches: Iterator[object], judging: Sequence[object]) -> None:
        """Rank each group's channels on `batches`, and measure on those in `judging` what each cut does.

        Gradients rank the channels of one group well, but not one group against another. So each group is cut to half
        and to its least, and the change of the outputs sets the scale of its forecast.
        """
        self._readings = redundancy.read(self.module, self.groups, batches) if self.groups else {}
        ranked = [
            redundancy.rank(group, self._readings, own) for group, own in zip(self.groups, self._levels, strict=True)
        ]
        self._orders = {group: order for group, (order, _) in zip(self.groups, ranked, strict=True)}
        reference = outputs_of(self.module, judging)

        def harm(counts: Mapping[Group, int], skipped: Sequence[Block] = ()) -> float:
            return min(distortion(outputs_of(self._cut(counts, skipped), judging), reference), 1e6) + 1e-9

        for place, (group, (_, forecast)) in enumerate(zip(self.groups, ranked, strict=True)):
            levels, curve = self._levels[place], np.array(forecast) + 1e-30 * np.arange(len(forecast))
            tried = sorted({len(levels) // 2, len(levels) - 1} - {0})
            scales = [math.log(harm({group: levels[level]}) / curve[level]) for level in tried]
            between = np.interp(-np.log(levels), -np.log(np.take(levels, tried)), scales) if tried else 0
            self._damage[place] = np.maximum.accumulate(curve * np.exp(between))
        self._block_damage = np.array([harm({}, [block]) for block in self.blocks])

    def select(self, targets: Mapping[str, float], prices: Numbers) -> Selection:
        """Cut where that saves the most for its damage, until each cost in `targets` is met or nothing is left to cut.

        `prices` multiply the damage of each group, and then of each block.
        """
        most = np.array([targets.get(name, math.inf) for name in COSTS])
        groups, blocks = len(self.groups), len(self.blocks)
        levels, is_skipped = np.zeros(groups, int), np.zeros(blocks, bool)
        counts = np.array(self.whole.counts, int)
        while ((now := self._costs.of(counts[None], is_skipped[None])[0]) > most).any():
            following = np.minimum(levels + 1, [len(own) - 1 for own in self._levels]).astype(int)
            fewer = np.array([own[level] for own, level in zip(self._levels, following, strict=True)], int)
            tried_counts = np.where(np.eye(groups + blocks, groups, dtype=bool), fewer, counts)
            tried_skips = np.eye(groups + blocks, blocks, -groups, dtype=bool) | is_skipped
            after = self._costs.of(tried_counts, tried_skips)
            # What a cut saves beyond the target is worth nothing, or a whole block would go for the last few bytes.
            saved = (np.maximum(now / most, 1) - np.maximum(after / most, 1)).sum(1)
            so_far, then = (
                np.array([own[at] for own, at in zip(self._damage, each, strict=True)]) for each in (levels, following)
            )
            # A skipped block no longer suffers from the cuts within it.
            undone = np.minimum(self._costs.groups_within @ so_far, self._block_damage / 2)
            added = np.concatenate([then - so_far, self._block_damage - undone]) * prices
            if not (saved > 0).any():
                break
            best = int(np.argmin(np.where(saved > 0, added / np.maximum(saved, 1e-30), np.inf)))
            counts, is_skipped = tried_counts[best], tried_skips[best]
            levels[best : best + 1] += 1
        skipped = frozenset(block for block, is_gone in zip(self.blocks, is_skipped, strict=True) if is_gone)
        return Selection(tuple(counts.tolist()), skipped)

    def cut(self, selection: Selection) -> nn.Module:
        """Return a pruned copy of the module."""
        return self._cut(dict(zip(self.groups, selection.counts, strict=True)), self._skipped(selection))

    def record(self, selection: Selection, earlier: PruningRecord) -> PruningRecord:
        """Return the record of a selection's cuts, together with those that the module had before."""
        masks = self._masks(dict(zip(self.groups, selection.counts, strict=True)))
        skipped = [(block.name, block.in_tuple) for block in self._skipped(selection)]
        return cuts.extended(earlier, {side: int(is_kept.sum()) for side, is_kept in masks.items()}, skipped)

    def _skipped(self, selection: Selection) -> list[Block]:
        return [block for block in self.blocks if block in selection.skipped]

    def _masks(self, counts: Mapping[Group, int]) -> dict[Side, Tensor]:
        masks: dict[Side, Tensor] = {}
        for group, count in counts.items():
            for member in group.members if count < group.width else ():
                whole = torch.ones(cuts.size_of(self.module, member.side), dtype=torch.bool)
                is_lost = torch.isin(member.channels, self._orders[group][count:])
                masks.setdefault(member.side, whole)[member.positions[is_lost]] = False
        return masks

    def _cut(self, counts: Mapping[Group, int], skipped: Sequence[Block]) -> nn.Module:
        module = copy.deepcopy(self.module)
        for (name, dimension), is_kept in self._masks(counts).items():
            if dimension == INPUTS and name in self._readings:
                redundancy.make_up_for(module.get_submodule(name), self._readings[name], is_kept)
            cuts.narrow(module, (name, dimension), is_kept.nonzero()[:, 0])
        for block in skipped:
            cuts.skip(module, block.name, block.in_tuple)
        return module


def outputs_of(module: nn.Module, batches: Sequence[object]) -> Tensor:
    """Return a module's main outputs for some batches of inputs, with a row for each item or, in a map, each place."""
    with evaluating(module):
        outputs = [main_tensor(call(module, inputs)).float() for inputs in batches]
    return torch.cat([each.flatten() for each in outputs]) if outputs[0].dim() > 2 else torch.cat(outputs)


def distortion(outputs: Tensor, reference: Tensor) -> float:
    """Return the mean squared change of a network's outputs, as a share of their variance."""
    variance = (reference - reference.mean(0)).square().mean() if len(reference) > 1 else reference.square().mean()
    return float(((outputs - reference).square().mean() / variance.clamp_min(1e-12)).nan_to_num(math.inf))


def _levels(width: int) -> list[int]:
    """Return the widths that a group may have, falling. Kernels are fastest with multiples of 8 or 16."""
    unit = next(unit for unit, least in ((16, 128), (8, 32), (4, 16), (1, 0)) if width >= least)
    step = unit * math.ceil(width / unit / _MOST_LEVELS)
    return [width, *range((width - 1) // step * step, 1, -step)]


def _halved(groups: Sequence[Group]) -> dict[Group, int]:
    return {group: (levels := _levels(group.width))[len(levels) // 2] for group in groups}


class _CostModel:
    """Computes the `COSTS` of many selections at once. Each layer's go with the shares of its two sides that remain."""

    def __init__(self, module: nn.Module, inputs: object, groups: Sequence[Group], blocks: Sequence[Block]) -> None:
        macs, activations = _work_by_layer(module, inputs)
        sides = {member.side for group in groups for member in group.members}
        parameters: dict[str, float] = {}
        for name, weight in module.named_parameters():
            owner = name if any(side[0] == name for side in sides) else name.rpartition(".")[0]
            # A bias does not shrink with its layer's inputs.
            owner += ".bias" if name.endswith(".bias") and (owner, INPUTS) in sides else ""
            parameters[owner] = parameters.get(owner, 0) + weight.numel()
        names = list({**parameters, **macs})
        self._base = np.array(
            [[table.get(name, 0) for name in names] for table in (parameters, macs, activations)], float
        )
        self._widths = np.array([group.width for group in groups], float)
        self._shares = np.zeros((2, len(groups), len(names)))  # of a side, that one channel of a group is
        for place, group in enumerate(groups):
            for member in group.members:
                name, share = member.side[0], len(member.positions) / group.width / cuts.size_of(module, member.side)
                for own in (name,) if member.reads else (name, f"{name}.bias"):
                    if own in names:
                        self._shares[INPUTS if member.reads else OUTPUTS, place, names.index(own)] += share
        inside = [[f"{name}.".startswith(f"{block.name}.") for name in names] for block in blocks]
        self._inside = np.array(inside, float).reshape(len(blocks), len(names))
        within = [[all(m.side[0].startswith(f"{b.name}.") for m in group.members) for group in groups] for b in blocks]
        self.groups_within = np.array(within, float).reshape(len(blocks), len(groups))

    def of(self, counts: NDArray[Any], is_skipped: NDArray[Any]) -> Numbers:
        """Return a row of costs for each row of channel counts and of skipped blocks."""
        outputs, inputs = 1 - (self._widths - counts) @ self._shares
        outputs = outputs * (1 - is_skipped @ self._inside)
        parameters, macs = ((outputs * inputs) @ self._base[:2].T).T
        return np.stack([parameters.round(), macs, macs + _WORK_AN_ACTIVATION * outputs @ self._base[2]], 1)


def _work_by_layer(module: nn.Module, inputs: object) -> tuple[dict[str, float], dict[str, float]]:
    """Return the MACs and the outputs of each layer with a matrix of weights, for one item."""
    names = {part: name for name, part in module.named_modules()}
    macs: dict[str, float] = {}
    activations: dict[str, float] = {}

    def count(layer: nn.Module, arguments: Any, output: Any) -> None:
        name, values = names[layer], main_tensor(output).numel() / batch_length(inputs)
        if isinstance(layer, nn.modules.conv._ConvNd):
            each = layer.in_channels / layer.groups * math.prod(layer.kernel_size)
            each /= math.prod(layer.stride) if layer.transposed else 1
        else:
            each = (
                sum(weight.numel() for weight in layer.parameters() if weight.dim() > 1) / main_tensor(output).shape[-1]
            )
        macs[name], activations[name] = macs.get(name, 0) + values * each, activations.get(name, 0) + values

    kinds = (nn.modules.conv._ConvNd, nn.Linear, nn.MultiheadAttention)
    hooks = [part.register_forward_hook(count) for part in names if isinstance(part, kinds)]
    try:
        outputs_of(module, [inputs])
    finally:
        for hook in hooks:
            hook.remove()
    return macs, activations
