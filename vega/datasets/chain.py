"""Building a list of transforms from its section, and running it on a batch or on one item."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, get_args

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vega.config.binding import bind, build, find_component, signature_of
from vega.config.diagnostics import Diagnostics
from vega.config.node import Node, typed
from vega.datasets.tensors import as_float, image_tensor, map_members, send, target_tensor
from vega.datasets.transforms import BatchTransform, Flip, Geometry, Targets, ToTensor, may_lie_on_the_image
from vega.registry import ClassType
from vega.seeding import derive_seed, seed_globals
from vega.users_code import is_built_in

Transform = Callable[..., Any]  # a BatchTransform, or a user's callable of one image or of a batch
_STAND_IN_KEY = "for_evaluation"  # marks a stored entry that means the result of its `for_evaluation()`
_TORCHVISIONS_COLOUR_TRANSFORMS = """GaussianBlur PILToTensor RandomAdjustSharpness RandomAutocontrast RandomEqualize
    RandomErasing RandomGrayscale RandomInvert RandomPosterize RandomSolarize ToPILImage"""


class PlannedTransform(NamedTuple):
    """A transform, together with the entry of the pipeline file that it was built from."""

    transform: Transform
    entry: Node

    @property
    def is_stand_in(self) -> bool:
        """Whether it takes the place of a random transform in evaluation."""
        return _STAND_IN_KEY in self.entry

    def to_json(self) -> dict[str, Any]:
        """Return an entry from which `plan_transforms` builds this transform again."""
        if isinstance(self.transform, BatchTransform) and is_built_in(type(self.transform)):
            return {"type": type(self.transform).__name__, **vars(self.transform)}
        return dict(self.entry.plain())


def plan_transforms(node: Node, diagnostics: Diagnostics) -> tuple[PlannedTransform, ...]:
    """Build the transforms of a `transforms` list in the pipeline file. Mistakes go to `diagnostics`."""
    planned = []
    for entry in map(typed, node.items):
        component: Any = find_component(ClassType.TRANSFORM, entry, diagnostics)
        transform: Transform | None = None
        if isinstance(component, type):
            transform = build(component, entry.without(_STAND_IN_KEY), diagnostics, elsewhere=["type"])
            if _STAND_IN_KEY in entry and isinstance(transform, BatchTransform):
                transform = transform.for_evaluation()
        elif component is not None:  # a function of the image, and perhaps of options
            image = list(signature_of(component).options)[:1]
            transform = partial(component, **bind(component, entry, diagnostics, supplied=image, elsewhere=["type"]))
            vars(transform).update(vars(component))
        if isinstance(transform, BatchTransform) and transform.geometry not in get_args(Geometry):
            diagnostics.error(entry, f"the `geometry` of {transform.describe()} must be one of {get_args(Geometry)}")
        if transform is not None:
            planned.append(PlannedTransform(transform, entry))
    return tuple(planned)


def for_evaluation(planned: Sequence[PlannedTransform], keep_callables: bool) -> tuple[PlannedTransform, ...]:
    """Return the transforms without augmentation, for evaluation. Plain callables stay only with `keep_callables`."""
    kept = []
    for transform, entry in planned:
        if not isinstance(transform, BatchTransform):
            if keep_callables:
                kept.append(PlannedTransform(transform, entry))
        elif (stand_in := transform.for_evaluation()) is transform:
            kept.append(PlannedTransform(transform, entry))
        elif stand_in is not None:
            kept.append(PlannedTransform(stand_in, entry.with_entries({_STAND_IN_KEY: Node.of(True, entry.origin)})))
    return tuple(kept)


@dataclass(frozen=True)
class Movement:
    """A record of one geometric transform of one image, so that it can be repeated on a target such as a mask."""

    transform: BatchTransform
    uniform: Tensor
    before: torch.Size  # the image's shape, as a batch of one
    after: torch.Size


class TransformChain:
    """Runs transforms in order. Unless `moves_targets` is false, targets such as masks move with their image."""

    def __init__(self, transforms: Sequence[Transform], moves_targets: bool = True) -> None:
        self.transforms = [t if isinstance(t, BatchTransform) else _PlainCallable(t) for t in transforms]
        self.moves_targets = moves_targets
        self._draws = [transform.draws for transform in self.transforms]

    def __bool__(self) -> bool:
        return bool(self.transforms)

    @cached_property
    def versions(self) -> int | None:
        """Into how many images it can turn one, if its only random transforms are flips. Otherwise it is None."""
        is_known = all(is_built_in(type(each)) and not isinstance(each, _PlainCallable) for each in self.transforms)
        return 2 ** len(self._flips) if is_known and len(self._flips) == sum(self._draws) else None

    def version_of(self, uniform: Tensor) -> Tensor:
        """Return which of its `versions` each row of `draw` leads to."""
        is_flipped = uniform < torch.tensor([flip.p for flip in self._flips])
        return (is_flipped * 2 ** torch.arange(len(self._flips))).sum(1)

    @cached_property
    def _flips(self) -> list[Flip]:
        return [each for each in self.transforms if isinstance(each, Flip)]

    def draw(self, items: int, seed: int) -> Tensor:
        """Return the random numbers of a whole epoch, a row for each item."""
        return torch.rand(items, sum(self._draws), generator=torch.Generator().manual_seed(seed))

    def __call__(
        self, images: Tensor, targets: Targets, uniform: Tensor, items: Tensor, seed: int
    ) -> tuple[Tensor, Targets]:
        """Transform a batch. `items` holds the items' indices and `uniform` their rows of `draw`, both on the CPU."""
        on_host = uniform.split(self._draws, 1) if self else ()
        on_device = send(uniform, images.device).split(self._draws, 1) if uniform.numel() else on_host
        for position, transform in enumerate(self.transforms):
            draws = on_host[position] if transform.draws_on_host else on_device[position]
            if isinstance(transform, _PlainCallable):
                transform.seed(seed, position, items)
            if self.moves_targets:
                images, targets = transform.apply(images, targets, draws)
            else:
                images = transform(images, draws)
        return as_float(images) if images.dim() == 4 else images, targets

    def on_item(self, item: object, *targets: object) -> object:
        """Transform one image, for a dataset that calls its transforms itself. Draws from the global generator.

        If targets are passed too, return the image and the targets, moved in the same way as the image.
        """
        image, movements = self.traced(item)
        return (image, *follow_movements(targets, movements)) if targets else image

    def traced(self, item: object) -> tuple[object, list[Movement]]:
        """Transform one image, and also return a `Movement` for each transform that may have moved its pixels."""
        movements = []
        for transform in self.transforms:
            before, uniform = _batch_shape(item), torch.rand(1, transform.draws)
            if isinstance(transform, _PlainCallable):
                item = transform.on_item(item)
            else:
                stays_a_picture = isinstance(item, Image.Image) and not isinstance(transform, ToTensor)
                changed = transform(image_tensor(item)[None], uniform)[0]
                item = _as_users_expect(changed) if stays_a_picture else changed
            if transform.geometry != "none" and len(before) == 4:
                movements.append(Movement(transform, uniform, before, _batch_shape(item)))
        return as_float(image_tensor(item)) if isinstance(item, Image.Image) else item, movements


def follow_movements(targets: Targets, movements: Sequence[Movement]) -> Targets:
    """Repeat an image's crops, flips and other movements on its targets, such as a mask, and return the targets."""
    batch = as_batch_of_one(targets)
    if not may_lie_on_the_image(batch, 1):
        return targets
    for movement in movements:
        batch = movement.transform.move_targets(batch, movement.uniform, movement.before, movement.after)
    moved: Targets = map_members(batch, lambda member: member[0] if isinstance(member, Tensor) else member)
    return moved


def as_batch_of_one(targets: object) -> object:
    """Return one item's targets with their pictures and arrays as tensors, each with a batch dimension."""

    def stacked(member: object) -> object:
        if isinstance(member, np.ndarray) and member.ndim > 1:
            member = torch.from_numpy(member.copy())
        member = target_tensor(member)
        return member[None] if isinstance(member, Tensor) else member

    return map_members(targets, stacked)


class _PlainCallable(BatchTransform):
    """Wraps a user's or torchvision's callable as a `BatchTransform`. It gets single images unless it is `batched`."""

    _how_to_declare = "Give it `moves_pixels = False` if it only changes values, make it a vega.BatchTransform"

    def __init__(self, function: Transform) -> None:
        self._function, kind = function, type(function)
        self._is_batched = getattr(function, "batched", False)
        is_torchvisions = kind.__module__.startswith("torchvision.")
        is_known_to_stay = is_torchvisions and kind.__name__ in _TORCHVISIONS_COLOUR_TRANSFORMS.split()
        self.geometry = "unknown" if getattr(function, "moves_pixels", not is_known_to_stay) else "none"

    def describe(self) -> str:
        return getattr(getattr(self._function, "func", self._function), "__name__", type(self._function).__name__)

    def seed(self, seed: int, position: int, items: Tensor) -> None:
        """Choose the seeds of the next batch, since a plain callable uses the global generators and not `uniform`."""
        seeded = items[:1] if self._is_batched else items
        self._seeds = [derive_seed(seed, position, item) for item in seeded.tolist()]

    def __call__(self, images: Tensor, uniform: Tensor) -> Tensor:
        if self._is_batched:
            seed_globals(self._seeds[0])
            changed: Tensor = self._function(images)
            return changed
        results = []
        for image, seed in zip(images.cpu(), self._seeds, strict=True):
            seed_globals(seed, devices=False)
            results.append(image_tensor(self._function(_as_users_expect(image))))
        return send(torch.stack(results), images.device)

    def on_item(self, item: object) -> object:
        """Transform one image, without reseeding the global random generators."""
        return self._function(image_tensor(item)[None])[0] if self._is_batched else self._function(item)


def _batch_shape(image: object) -> torch.Size:
    """Return the shape of `image_tensor(image)[None]`, without copying any pixels."""
    if isinstance(image, Image.Image):
        return torch.Size([1, len(image.getbands()), image.height, image.width])
    if isinstance(image, np.ndarray) and image.ndim in (2, 3):
        return torch.Size([1, *(image.shape[2:] or [1]), *image.shape[:2]])
    return torch.Size([1, *getattr(image, "shape", ())])


def _as_users_expect(image: Tensor) -> Image.Image | Tensor:
    """Return an image as torchvision would pass it: a PIL picture until ToTensor, and a tensor after it."""
    if image.dtype == torch.uint8 and image.dim() == 3 and len(image) in (1, 3):
        return Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy())
    return image.clone()
