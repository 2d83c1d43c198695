"""Initializing a pruned or quantized network with the weights of its parent, the trained network being compressed."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from vega.errors import TrialFailed
from vega.nas.sharing import calibrate, calibration_batches
from vega.networks.assembly import build_module, call
from vega.networks.channels import ChannelMap, Channels, Group
from vega.networks.onednn import work_around_onednn
from vega.networks.spec import Compressed, brings_weights, describe_layers, require_network
from vega.networks.traversal import child_path
from vega.networks.weights import snapshot_weights
from vega.search.setup import built_in_algorithm
from vega.seeding import PrivateRandomness
from vega.trainer.batches import compute_loss, split_batch
from vega.trainer.callbacks import Callback, Logs
from vega.trainer.job import Role
from vega.trainer.learner import Learner

_RANKING_BATCHES = 16


class InheritWeights(Callback):
    """Gives a trial of PruneEA or QuantEA its parent's weights. Those algorithms add it themselves."""

    priority = 0
    needs_torch = True

    def before_train(self, logs: Logs = None) -> None:
        learner: Learner = self.trainer.vega_learner
        plan, model = learner.plan, learner.engine.model
        if plan.trial_config.role is not Role.SEARCH or not isinstance(plan.network, Compressed):
            return  # a later step loads the weights that the search has left
        if (path := replace(plan, settings=replace(plan.settings, load_weights_file=True)).initial_weights) is None:
            if getattr(built_in_algorithm(plan.trial_config.section), "needs_weights", False):
                raise TrialFailed("the model to prune has no weights")
            if not brings_weights(plan.network.node):
                return
        else:
            parent = learner.context.cache.get((_Parent, path), lambda: _Parent(learner, path))
            model.load_state_dict(parent.weights_for(plan.network.how.kept_channels, learner), strict=False)
        calibrate(model, calibration_batches(learner))


class _Parent:
    """The trained network that a search compresses. A worker loads it, and ranks its channels, only once."""

    def __init__(self, learner: Learner, path: Path) -> None:
        plan, shape = learner.plan, learner.data.shape
        spec = require_network(plan.trial_config.section["model"]["model_desc"])
        with PrivateRandomness(0).active():
            self._module = build_module(spec, shape)
            plan.prepare(self._module.requires_grad_(), path, learner.data)
            self._weights = snapshot_weights(self._module)
        self._spec, self._shape = spec, shape
        self._order: dict[Group, Tensor] = {}

    @cached_property
    def _map(self) -> ChannelMap:
        return ChannelMap(describe_layers(self._spec, self._shape)[0], self._shape.input_shape or ())

    def weights_for(self, counts: Sequence[int] | None, learner: Learner) -> Mapping[str, Tensor]:
        """Return the weights cut down to the most important `counts` channels of each group."""
        if not counts or counts == [group.width for group in self._map.groups]:
            return self._weights
        if not self._order:
            with PrivateRandomness(0).active():
                batches = calibration_batches(learner, _RANKING_BATCHES)
                module = self._module.to(learner.data.device)
                self._order = rank_channels(module, self._map, batches, learner.engine.loss)
        sizes = zip(self._map.groups, counts, strict=True)
        kept = {group: self._order[group][:count].sort().values for group, count in sizes}
        return cut_weights(self._weights, self._map, kept)


def rank_channels(net: nn.Module, wiring: ChannelMap, batches: Iterable[object], loss: object) -> dict[Group, Tensor]:
    """Rank each group's channels by how much removing one would raise the loss (Molchanov and others, 2019)."""
    importance = {group: torch.zeros(group.width) for group in wiring.groups}
    work_around_onednn(net).train().requires_grad_()
    for inputs, target in map(split_batch, batches):
        net.zero_grad()
        compute_loss(loss, call(net, inputs), target).backward()
        effects = {group: torch.zeros(group.width) for group in importance}
        for path, wires in wiring.wirings.items():
            for parameter in net.get_submodule(path).parameters(recurse=False):
                if parameter.grad is not None:
                    effect = (parameter.detach() * parameter.grad).reshape(len(parameter), -1).sum(1).cpu()
                    parts = effect.split([group.width * each for group, each in wires.outputs])
                    for (group, _), part in zip(wires.outputs, parts, strict=True):
                        if group.root in effects:
                            effects[group.root] += part.reshape(group.width, -1).sum(1)
        for group, effect in effects.items():
            importance[group] += effect.square()
    return {group: _in_blocks(values, group.unit) for group, values in importance.items()}


def _in_blocks(importance: Tensor, unit: int) -> Tensor:
    """Return the channel indices, most important first, keeping each block of `unit` channels together."""
    blocks = importance.reshape(-1, unit).sum(1).argsort(descending=True, stable=True)
    return (blocks[:, None] * unit + torch.arange(unit)).flatten()


def cut_weights(weights: Mapping[str, Tensor], wiring: ChannelMap, kept: Mapping[Group, Tensor]) -> dict[str, Tensor]:
    """Return the weights of the pruned network, which has only the `kept` channels of each group."""

    def positions(channels: Channels) -> Tensor:
        parts, start = [], 0
        for group, each in channels:  # `each` is how many features one channel has become, as after a flatten
            own = kept.get(group.root, torch.arange(group.width))
            parts.append((start + own[:, None] * each + torch.arange(each)).flatten())
            start += group.width * each
        return torch.cat(parts)

    cut = dict(weights)
    for path, wires in wiring.wirings.items():
        for name in ("weight", "bias", "running_mean", "running_var"):
            if (key := child_path(path, name)) in cut:
                cut[key] = cut[key][positions(wires.outputs)]
                if cut[key].dim() > 1 and wires.mixes_channels:
                    cut[key] = cut[key][:, positions(wires.inputs)]
    return cut
