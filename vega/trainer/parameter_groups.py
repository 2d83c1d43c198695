"""An optimizer's parameter groups for fine-tuning: lower rates toward the input, and weight decay on weights only."""

from collections.abc import Mapping
from typing import Any

from torch import nn

# An optimizer takes one call for each group, so neighboring layers share a rate.
_MOST_RATES = 8
# Keys of a group. The first is not timm's `lr_scale`, which its schedulers would apply a second time.
_LR_RATIO, _DECAYS = "lr_ratio", "decays"


def parameter_groups(model: nn.Module, layer_lr_ratio: float | None, decay_weights_only: bool) -> list[dict[str, Any]]:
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
    groups: dict[tuple[int, bool], list[nn.Parameter]] = {}
    for depth, layer in enumerate(reversed(layers)):
        step = round(steps * depth / max(len(layers) - 1, 1))
        for parameter in layer:
            groups.setdefault((step, parameter.dim() > 1 or not decay_weights_only), []).append(parameter)
    return [
        {"params": parameters, _LR_RATIO: (layer_lr_ratio or 1.0) ** (step / max(steps, 1)), _DECAYS: decays}
        for (step, decays), parameters in groups.items()
    ]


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
