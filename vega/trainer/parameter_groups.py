"""An optimizer's parameter groups for fine-tuning: rates that suit each layer, and decay on weights only."""

import math
from collections.abc import Mapping
from typing import Any

from torch import nn

from vega.datasets.tensors import doubles

GROUPING_KEYS = ("layer_lr_ratio", "decay_weights_only", "relative_lr", "lr_factor")  # of the trainer section
_USUAL_KERNEL_SIZE = 0.1  # the root mean square of the weights that get the optimizer's own rate
_WIDEST_FACTOR = 16
# An optimizer takes one call for each group, so neighboring layers share a rate.
_MOST_RATES = 8
# Keys of a group. The first is not timm's `lr_scale`, which its schedulers would apply a second time.
_LR_RATIO, _DECAYS = "lr_ratio", "decays"


def parameter_groups(
    model: nn.Module, layer_lr_ratio: float | None, decay_weights_only: bool, relative_lr: bool, lr_factor: float
) -> list[dict[str, Any]]:
    """Group a model's trainable parameters, the last layer's first. `set_options` gives each group its own options.

    Layers count in the order in which the model defines them, and a norm belongs to the layer before it.
    """
    layers: list[list[nn.Parameter]] = []
    latest = None
    for name, parameter in model.named_parameters():
        owner = name.rpartition(".")[0]
        if parameter.requires_grad:
            if not layers or (parameter.dim() > 1 and owner != latest):
                layers.append([])
                latest = owner
            layers[-1].append(parameter)
    steps = min(len(layers), _MOST_RATES) - 1 if layer_lr_ratio else 0
    groups: dict[tuple[float, bool], list[nn.Parameter]] = {}
    for depth, layer in enumerate(reversed(layers)):
        ratio = (layer_lr_ratio or 1.0) ** (round(steps * depth / max(len(layers) - 1, 1)) / max(steps, 1))
        for parameter in layer:
            own = _relative(ratio, parameter) if relative_lr and parameter.dim() == 4 else ratio
            groups.setdefault((own * lr_factor, parameter.dim() > 1 or not decay_weights_only), []).append(parameter)
    return [{"params": members, _LR_RATIO: ratio, _DECAYS: decays} for (ratio, decays), members in groups.items()]


def _relative(ratio: float, kernel: Any) -> float:
    """Multiply a ratio of learning rates by the size of a kernel's weights, to the nearest power of the root of 2.

    Adam's steps have one size whatever the weights' scale, which the batch norm behind a convolution leaves arbitrary.
    """
    whole = kernel.full_tensor() if hasattr(kernel, "full_tensor") else kernel  # it may be sharded
    size = float(doubles(whole.detach()).square().mean().sqrt())
    if not 0 < size < math.inf:  # a kernel that starts from zeros must still learn
        return ratio
    factor = min(max(size / _USUAL_KERNEL_SIZE, 1 / _WIDEST_FACTOR), _WIDEST_FACTOR)
    return float(2 ** (round(2 * math.log2(ratio * factor)) / 2))


def lr_ratio(group: Mapping[str, Any]) -> float:
    """Return a group's learning rate as a multiple of the optimizer's."""
    return float(group.get(_LR_RATIO, 1.0))


def set_options(group: dict[str, Any], options: Mapping[str, Any]) -> None:
    """Give a group the optimizer's options, except that it keeps its ratio of `lr`, and its freedom from decay."""
    group.update(options)
    if "lr" in options and _LR_RATIO in group:
        group["lr"] = options["lr"] * lr_ratio(group)
    if "weight_decay" in options and not group.get(_DECAYS, True):
        group["weight_decay"] = 0.0
