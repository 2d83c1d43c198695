"""Fetching the public weights of a `Backbone`, and loading them into it, also when it is cut, pruned or gray."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn

from vega.errors import InputError
from vega.networks.families.backbone import FEATURE_NORM, HEAD, Backbone
from vega.networks.families.encoder_decoder import ENCODER, EncoderDecoder
from vega.networks.hub import find_weights
from vega.networks.inheritance import inherit
from vega.networks.layers import DataShape
from vega.networks.published import PUBLISHED, BackboneName, Published
from vega.networks.torch_builder import build_layer
from vega.networks.weights import mismatch, read_tensors

INHERITANCE_IMAGES = 64  # enough to refit a pruned network, since each of their pixels counts
INHERITANCE_PIXELS = 2**19


def source_of(published: Published) -> str:
    """Return the name and pinned revision of a network's weights, as `model.pretrained` takes them."""
    return f"{published.repository}@{published.revision}"


def origin_of(published: Published) -> dict[str, str]:
    """Return the credit and the license that a model carries if it began from these weights."""
    return {
        "name": published.repository,
        "revision": published.revision,
        "license": published.license,
        "url": f"https://huggingface.co/{published.repository}",
        "note": f"Trained on {published.trained_on}, whose images come with terms of their own.",
    }


def fetch(names: Iterable[BackboneName]) -> tuple[dict[BackboneName, Path], str | None]:
    """Return the files of those networks that are cached or can be downloaded, and why any other cannot."""
    return _fetch(tuple(names))


@cache
def _fetch(names: tuple[BackboneName, ...]) -> tuple[dict[BackboneName, Path], str | None]:
    from huggingface_hub import try_to_load_from_cache

    files: dict[BackboneName, Path] = {}
    failure = None
    for name in names:
        published = PUBLISHED[name]
        cached = try_to_load_from_cache(published.repository, "model.safetensors", revision=published.revision)
        if isinstance(cached, str):
            files[name] = Path(cached)
        elif failure is None:  # without a network, each further try would wait for its own timeout
            try:
                files[name] = find_weights(source_of(published))
            except InputError as error:
                failure = str(error)
    return files, failure


def load_public(
    module: nn.Module, network: Backbone, data: DataShape, file: Path, images: Callable[[], Tensor]
) -> None:
    """Give a backbone's module all that it keeps of the weights in `file`. Only a pruned one asks for `images`."""
    assert data.input_shape is not None
    whole_layers = network.unpruned.layers(data.input_shape, data)
    whole = module if network == network.unpruned else build_layer(whole_layers, data.input_shape)
    wanted, stored = whole.state_dict(), read_tensors(file)
    if patch := network.published.patch:
        stored = _transformer_weights(stored, [side // patch for side in data.input_shape[1:]])
    new = [FEATURE_NORM, HEAD] if network.depth else []
    classifier = f"{network.published.classifier}.weight"
    if not network.depth and (classifier not in stored or stored[classifier].shape != wanted[classifier].shape):
        new = [network.published.classifier]
    head = tuple(f"{name}." for name in new)
    kept = {name: stored[name] for name in wanted if name in stored and not name.startswith(head)}
    if (stem := next(iter(wanted))) in kept and (channels := data.input_shape[0]) != kept[stem].shape[1]:
        # A gray image then gives what it would give as three equal channels.
        kept[stem] = kept[stem].sum(1, keepdim=True).repeat(1, channels, 1, 1) / channels
    if reason := mismatch(wanted, kept, head):
        raise InputError(f"{file} does not hold the weights of {network.name}: {reason}")
    whole.load_state_dict(kept, strict=False)
    if whole is not module:
        was_training = module.training
        inherit(whole, whole_layers, module, images().cpu(), new)
        module.train(was_training)


def load_encoder(
    module: nn.Module, network: EncoderDecoder, data: DataShape, file: Path, images: Callable[[], Tensor]
) -> None:
    """Give the encoder in a module what it keeps of the weights in `file`, as `load_public` does for a backbone."""
    assert data.input_shape is not None
    backbone = build_layer(network.backbone.layers(data.input_shape, data), data.input_shape)
    load_public(backbone, network.backbone, data, file, images)
    public = backbone.state_dict()
    own = (name for name in module.state_dict() if name.startswith(ENCODER))
    module.load_state_dict({name: public[name.partition(".")[2]] for name in own}, strict=False)


def _transformer_weights(timms: Mapping[str, Tensor], grid: list[int]) -> dict[str, Tensor]:
    """Return a transformer's weights as our layers have them, for an image of so many rows and columns of patches."""
    weights = {}
    for name, value in timms.items():
        module, _, kind = name.rpartition(".")
        if module.endswith(("attn.proj", "mlp.fc2")):  # the layer scale that follows is folded in
            block, branch, _ = module.rsplit(".", 2)
            scale = timms[f"{block}.{'ls1' if branch == 'attn' else 'ls2'}.gamma"]
            value = value * (scale[:, None] if kind == "weight" else scale)
        own_name = name.replace(".norm1.", ".attn.norm.").replace(".norm2.", ".mlp.norm.")
        weights[own_name] = value[..., None, None] if value.dim() == 2 else value
    first, places = timms["pos_embed"][0, :1] + timms["cls_token"][0], timms["pos_embed"][0, 1:]
    side = math.isqrt(len(places))
    resized = nn.functional.interpolate(places.T.reshape(1, -1, side, side), grid, mode="bicubic", antialias=True)
    return weights | {"tokens.weight": torch.cat([first.T, resized[0].flatten(1)], 1)[..., None]}
