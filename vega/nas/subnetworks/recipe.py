"""How a candidate is trained, as the hyperparameters that later steps inherit: augmentation, frozen layers and rate."""

import math
from dataclasses import dataclass
from typing import Any

from vega.nas.subnetworks.space import Candidate, work_of
from vega.networks import layers as nn
from vega.networks.families.backbone import Backbone, path_of
from vega.networks.measure import measure
from vega.networks.published import IMAGENET_MEAN, IMAGENET_STD
from vega.search.space import Sample

_GRAY_MEAN, _GRAY_STD = 0.449, 0.226  # the means of ImageNet's three
_EPOCHS_TO_AUGMENT = 3  # with fewer, no image is seen often enough to be memorized
_EPOCHS_TO_AUGMENT_STRONGLY = 10
_EPOCHS_TO_MEMORIZE, _DROPOUT = 25, 0.2
_EPOCHS_TO_CROP_FAR = 60
_FEW_IMAGES = 4000  # cannot improve on the first layers, so those learn more slowly
_EPOCHS_TO_TRAIN_ALL = 60  # with fewer, more steps gain more than training the first blocks does
_FROZEN_WORK = 0.45  # the part of a forward pass that those blocks may take
# With many images and few epochs, the later blocks learn best on first ones that hold still, and at a lower rate.
_FEW_EPOCHS, _FROZEN_WORK_IN_A_HURRY, _RATE_IN_A_HURRY = 15, 0.65, 0.7
# More epochs do harm, unless mixup blends the images and the rate is low. Still more images get few epochs anyway.
_MIXUP, _RATE_WITH_MIXUP, _MOST_IMAGES_TO_BLEND = 0.4, 0.5, 10_000
_SEEN_AT_FULL_RATE, _PARAMETERS_AT_FULL_RATE, _GENTLEST = 12_000, 400_000, 0.3
_BACKWARD = 2.5  # times as long as a forward pass
_FROM_SCRATCH = {"trainer.optimizer.type": "MuonAdamW", "trainer.lr_factor": 4.0}
_FINE_TUNING = {"model.pretrained": True, "trainer.relative_lr": True}


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """The changes to an image that keep its target."""

    horizontal_mirror: bool = False
    vertical_mirror: bool = False
    crop: bool = False
    brightness: bool = False
    background: float | None = None  # the shade of a plain ground, on which an image can be moved and turned


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """What a candidate's recipe follows from, besides the candidate."""

    augmentation: Augmentation = Augmentation()
    epochs: float  # that the final training is likely to have time for
    images: int = 0  # that it trains on
    seen: float | None = None  # images in all, if this training is a shorter one than the final
    may_blend: bool = False  # whether the targets are classes, and no teacher's stored scores rule out mixup

    @property
    def is_drawn(self) -> bool:
        """Whether the images lie on a plain ground, and so are far from what the public weights have learnt."""
        return self.augmentation.background is not None

    @property
    def is_hurried(self) -> bool:
        """Whether there are many photographs, and time for few passes over them."""
        return self.images >= _FEW_IMAGES and self.epochs < _FEW_EPOCHS and not self.is_drawn

    @property
    def needs_mixup(self) -> bool:
        """Whether this is a final training with time to memorize thousands of photographs."""
        has_thousands = _FEW_IMAGES <= self.images <= _MOST_IMAGES_TO_BLEND and not self.is_drawn
        return self.may_blend and has_thousands and self.seen is None and not self.is_hurried

    @property
    def is_long(self) -> bool:
        """Whether this is a final training with time to memorize its images."""
        return self.seen is None and self.epochs >= _EPOCHS_TO_MEMORIZE


def normalization(channels: int) -> dict[str, Any]:
    """Return the arguments of the `Normalize` that the public weights expect."""
    if channels == len(IMAGENET_MEAN):
        return {"mean": list(IMAGENET_MEAN), "std": list(IMAGENET_STD)}
    return {"mean": _GRAY_MEAN, "std": _GRAY_STD}


def hyperparameters(candidate: Candidate, conditions: Conditions | None = None) -> Sample:
    """Return a candidate's network and transforms, and under `conditions` all that its training needs."""
    resize = {"type": "Resize", "size": [candidate.size] * 2}
    normalize = {"type": "Normalize", **normalization(candidate.channels)}
    hps: Sample = {f"network.{key}": value for key, value in candidate.desc.items()}
    hps["dataset.transforms"] = [resize, *(_augmentation(candidate, conditions) if conditions else ()), normalize]
    if conditions and candidate.is_transformer:
        assert isinstance(candidate.network, Backbone)
        hps |= {"model.pretrained": True, "model.freeze": [name for name, _ in candidate.network.features().layers]}
    elif conditions and isinstance(candidate.network, Backbone):
        hps |= _FINE_TUNING
        if (factor := (2.0 if conditions.is_drawn else 1.0) * _gentleness(candidate, conditions)) != 1:
            hps["trainer.lr_factor"] = factor
        if conditions.images < _FEW_IMAGES and not conditions.is_drawn:
            hps["trainer.layer_lr_ratio"] = 0.3
        if conditions.is_long:
            hps["network.dropout"] = _DROPOUT
        if conditions.needs_mixup:
            hps["trainer.mixup"] = _MIXUP
        if frozen := _frozen_layers(candidate, conditions):
            hps["model.freeze"] = frozen
    elif conditions:
        hps |= _FROM_SCRATCH
    return hps


def training_work(candidate: Candidate) -> float:
    """Return the work of training on one image, in the units of `Candidate.work`, with the first blocks frozen."""
    if candidate.is_transformer:
        return candidate.work
    trained = 1 - _FROZEN_WORK if isinstance(candidate.network, Backbone) else 1
    return candidate.work * (1 + _BACKWARD * trained)


def _gentleness(candidate: Candidate, conditions: Conditions) -> float:
    """Return a factor for the rate. Large steps break more in a large network, and a short training cannot mend it."""
    seen = conditions.seen or (conditions.epochs * conditions.images if conditions.images else math.inf)
    shortness = min(seen / _SEEN_AT_FULL_RATE, 1.0)
    largeness = min(_PARAMETERS_AT_FULL_RATE / candidate.measure.parameters, 1.0)
    most = 1.0
    if conditions.is_hurried:
        most = _RATE_IN_A_HURRY
    elif conditions.needs_mixup:
        most = _RATE_WITH_MIXUP
    return round(min(max(math.sqrt(shortness * largeness), _GENTLEST), most), 2)


def _augmentation(candidate: Candidate, conditions: Conditions) -> list[dict[str, Any]]:
    harmless, epochs = conditions.augmentation, conditions.epochs
    transforms: list[dict[str, Any]] = []
    if epochs >= _EPOCHS_TO_AUGMENT:
        if harmless.background is not None:
            slant = {"degrees": 10, "shear": 12, "translate": 0.08, "scale": [0.85, 1.15]}
            transforms.append({"type": "RandomAffine", **slant, "fill": harmless.background})
            if conditions.is_long:
                transforms.append({"type": "RandomWarp", "fill": harmless.background})
        elif harmless.crop and epochs >= _EPOCHS_TO_AUGMENT_STRONGLY:
            least = 0.5 if epochs >= _EPOCHS_TO_CROP_FAR else 0.7
            transforms.append({"type": "RandomResizedCrop", "size": candidate.size, "scale": [least, 1.0]})
        else:
            shift = candidate.size // (16 if harmless.crop else 32)
            transforms.append({"type": "RandomCrop", "padding": shift, "padding_mode": "edge"})
    if harmless.brightness and epochs >= _EPOCHS_TO_AUGMENT_STRONGLY:
        transforms.append({"type": "ColorJitter", "brightness": 0.2, "contrast": 0.2})
    if harmless.horizontal_mirror:
        transforms.append({"type": "RandomHorizontalFlip"})
    if harmless.vertical_mirror:
        transforms.append({"type": "RandomVerticalFlip"})
    return transforms


def _frozen_layers(candidate: Candidate, conditions: Conditions) -> list[str]:
    """Return the layers whose training would cost more time than it is worth, as `model.freeze` names them."""
    network = candidate.network
    assert isinstance(network, Backbone)
    if conditions.epochs * training_work(candidate) >= _EPOCHS_TO_TRAIN_ALL * candidate.work * (1 + _BACKWARD):
        return []
    frozen = [name for name, layer in network.published.stem if not isinstance(layer, nn.Weightless)]
    unpruned = candidate.changed(skip=[], width=1.0, max_channels=None)
    size = measure(nn.Chain(network.published.stem), candidate.shape)
    spent, part = work_of(size), _FROZEN_WORK_IN_A_HURRY if conditions.is_hurried else _FROZEN_WORK
    for number, block in enumerate(network.published.blocks[: network.depth], start=1):
        size = measure(block.layer, size.shape)
        spent += work_of(size)
        if spent > part * unpruned.work:
            break
        if number not in network.skip:
            frozen.append(path_of(block))
    return frozen
