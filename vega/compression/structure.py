"""What can be cut out of any module: groups of channels that must go together, and residual blocks."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd
from torch.utils._pytree import tree_leaves

from vega.networks.assembly import call, evaluating, main_tensor
from vega.networks.cuts import INPUTS, OUTPUTS, Side, can_narrow, is_depthwise, size_of

# Operations that see channels as heads or as classes. A cut there may leave a network that runs, but means nothing.
_MIXES_CHANNELS = re.compile("attention|softmax|bmm", re.IGNORECASE)
_LEAST_RESEMBLANCE = 0.3  # of a block's output to its input, which tells that it has a shortcut


@dataclass(frozen=True, eq=False)
class Member:
    """The channels of one side of a layer that belong to a group."""

    side: Side
    positions: Tensor  # on that side
    channels: Tensor  # of the group, one for each position. After a flattening, several positions have the same
    reads: bool  # it is the input of a layer that mixes channels, and so can make up for lost ones


@dataclass(frozen=True, eq=False)
class Group:
    """Channels that can only be removed from several layers at once."""

    layers: tuple[str, ...]  # the convolutions and linear layers that put them out
    width: int
    members: tuple[Member, ...]


@dataclass(frozen=True)
class Block:
    """A part of a container that only adds to its input, so that the network still runs without it."""

    name: str
    in_tuple: bool  # it returns a tuple that begins with its output


def find_groups(module: nn.Module, inputs: object) -> tuple[list[Group], dict[str, str]]:
    """Return the groups that seem possible to cut, and why each other layer keeps its outputs.

    The parameters of `module` must require gradients, since the dependencies are read from autograd's graph.
    """
    with warnings.catch_warnings(action="ignore"):  # it imports timm if that is there, and torchvision with it
        import torch_pruning

    def outputs(network: nn.Module, given: object) -> list[Tensor]:
        output = call(network, given)
        return [each for each in [main_tensor(output), *tree_leaves(output)] if getattr(each, "grad_fn", None)]

    graph = torch_pruning.DependencyGraph()
    with warnings.catch_warnings(action="ignore"), torch.enable_grad():
        graph.build_dependency(module, inputs, forward_fn=outputs, verbose=False)
    names: dict[object, str] = {part: name for name, part in [*module.named_modules(), *module.named_parameters()]}
    uses: Counter[Tensor] = Counter(weight for _, weight in module.named_parameters(remove_duplicate=False))
    groups: list[Group] = []
    kept: dict[str, str] = {}
    taken: dict[Side, set[int]] = defaultdict(set)
    for name, layer in mixing_layers(module):
        if name in kept or taken[name, OUTPUTS] or is_depthwise(layer):  # which has the channels of the layer before
            continue
        if not isinstance(layer, _ConvNd | nn.Linear) or layer not in graph.module2node:
            kept[name] = "it is an attention, is recurrent, or is not called as a layer"
            continue
        width, members, reasons = size_of(module, (name, OUTPUTS)), [], []
        for item in graph.get_pruning_group(layer, graph.get_pruner_of_module(layer).prune_out_channels, range(width)):
            part = item.dep.target.module
            if reason := _obstacle(item.dep.target, part in names, uses):
                reasons.append(reason)
            elif part in names and (member := _member(graph, item, names[part])):
                members.append(member)
        if any(len(m.channels.unique()) < width or taken[m.side] & set(m.positions.tolist()) for m in members):
            reasons.append("its channels belong to several groups")
        sources = {member.side[0] for member in members if not member.reads}
        layers = tuple(own for own, part in mixing_layers(module) if own == name or own in sources)
        if reasons or not any(member.reads for member in members):
            kept |= dict.fromkeys(layers, next(iter(reasons), "it gives the network's output"))
            continue
        for member in members:
            taken[member.side].update(member.positions.tolist())
        groups.append(Group(layers, width, tuple(members)))
    return groups, kept


def mixing_layers(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield the layers that hold most of a network's weights and work, with their names."""
    kinds = (_ConvNd, nn.Linear, nn.MultiheadAttention, nn.RNNBase)
    return ((name, part) for name, part in module.named_modules() if isinstance(part, kinds))


def _obstacle(node: Any, is_named: bool, uses: Counter[Tensor]) -> str | None:
    part = node.module
    if not is_named:
        mixes = node.grad_fn is not None and _MIXES_CHANNELS.search(node.grad_fn.name())
        return "its channels go into an attention or a softmax" if mixes else None
    if isinstance(part, nn.Module) and not can_narrow(part):
        kind = "grouped convolution" if getattr(part, "groups", 1) > 1 else type(part).__name__
        return f"it is tied to a {kind}"
    weights = [part] if isinstance(part, Tensor) else part.parameters(recurse=False)
    return "it is tied to weights that several layers share" if any(uses[each] > 1 for each in weights) else None


def _member(graph: Any, item: Any, name: str) -> Member | None:
    part = item.dep.target.module
    if isinstance(part, nn.PReLU) and part.num_parameters == 1:
        return None
    mixes = isinstance(part, _ConvNd | nn.Linear) and not is_depthwise(part)
    reads = mixes and not graph.is_out_channel_pruning_fn(item.dep.handler)
    dimension = item.dep.target.pruning_dim if isinstance(part, Tensor) else INPUTS if reads else OUTPUTS
    return Member((name, dimension), torch.tensor(item.idxs), torch.tensor(item.root_idxs), reads)


def find_blocks(module: nn.Module, inputs: object) -> list[Block]:
    """Return the innermost members of the module's containers whose output has their input's shape and resembles it."""
    found: dict[str, Block] = {}

    def watch(name: str, part: nn.Module) -> Any:
        before: list[Tensor] = []  # a copy, since the block may work in place

        def enter(_: nn.Module, arguments: tuple[object, ...]) -> None:
            before[:] = [each.clone() for each in arguments[:1] if isinstance(each, Tensor)]

        def leave(_: nn.Module, arguments: object, output: object) -> None:
            after = output[0] if isinstance(output, tuple) and output else output
            if before and isinstance(after, Tensor) and after.shape == before[0].shape:
                pair = torch.stack([before[0].flatten().float(), after.flatten().float()])
                if torch.corrcoef(pair)[0, 1] > _LEAST_RESEMBLANCE:
                    found[name] = Block(name, isinstance(output, tuple))

        return part.register_forward_pre_hook(enter), part.register_forward_hook(leave)

    containers = [
        (name, part) for name, part in module.named_modules() if isinstance(part, nn.Sequential | nn.ModuleList)
    ]
    parts = [(f"{name}.{key}".lstrip("."), part) for name, each in containers for key, part in each.named_children()]
    hooks = [watch(name, part) for name, part in parts if any(inner for inner, _ in mixing_layers(part))]
    try:
        with evaluating(module):
            call(module, inputs)
    finally:
        for hook in (hook for pair in hooks for hook in pair):
            hook.remove()
    return [block for name, block in found.items() if not any(other.startswith(f"{name}.") for other in found)]
