"""Telling which layers do nothing but their arithmetic, so that a pass may be replayed, split or spared."""

from torch import nn

from vega.networks import torch_builder, torch_tokens

_PLAIN_LAYERS = {
    *(nn.Sequential, nn.Identity, nn.Flatten, nn.Conv2d, nn.Linear, nn.BatchNorm1d, nn.BatchNorm2d, nn.Dropout),
    *torch_builder.ACTIVATION_CLASSES,
    *(nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d, nn.Upsample, nn.PixelShuffle),
    *(torch_builder.AveragePool, torch_builder.TwoViews, torch_builder.MeanOfViews),
    *(torch_builder.GlobalPool, torch_builder.Residual, torch_builder.Gate, torch_builder.Sum),
    *(torch_builder.DropPath, torch_builder.Graph),
    *(torch_tokens.Tokens, torch_tokens.LayerNorm, torch_tokens.Attention, torch_tokens.ClassToken),
}
# The modules whose hooks, and whose replacements of a `forward`, keep a layer plain.
_HARMLESS = ("vega.networks.weights", "vega.networks.onednn", "vega.networks.torch_folding")


def is_plain(layer: nn.Module) -> bool:
    """Tell whether a layer, leaving its children aside, runs the same kernels whatever the values, and nothing else."""
    added = (*hooks_of(layer), *filter(None, [vars(layer).get("forward")]))
    return (
        type(layer) in _PLAIN_LAYERS
        and getattr(layer, "momentum", 0) is not None  # such a norm reads its count on the host
        and all(getattr(function, "__module__", None) in _HARMLESS for function in added)
    )


def hooks_of(layer: nn.Module) -> tuple[object, ...]:
    """Return the hooks of a layer's forward and backward passes."""
    forward = *layer._forward_pre_hooks.values(), *layer._forward_hooks.values()
    return *forward, *layer._backward_pre_hooks.values(), *layer._backward_hooks.values()
