"""Making a dataset's default transforms give the images that trained weights expect."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from vega.config.diagnostics import raising
from vega.config.node import Node
from vega.datasets.base import FIRST, ArrayDataset, data_preparation
from vega.datasets.images.folders import ClassificationDataset
from vega.datasets.plan import DataPlan, is_kind, plan_data
from vega.datasets.preprocessor import StoredPreprocessing
from vega.datasets.transforms import pair

_RESIZING = ("Resize", "RandomResizedCrop")


@dataclass(frozen=True, kw_only=True)
class ExpectedImages:
    """The normalization and image size that pretrained weights expect. `mean` and `std` are for values from 0 to 1."""

    mean: list[float]
    std: list[float]
    size: tuple[int, int] | None  # rows and columns

    @classmethod
    def stored(cls, preprocessing: StoredPreprocessing) -> "ExpectedImages | None":
        """Read the normalization and size from a stored model's transforms, or None unless it has one `Normalize`."""
        transforms = [entry for entry in preprocessing.get("transforms", ()) if isinstance(entry, Mapping)]
        scalings = [entry for entry in transforms if entry.get("type") == "Normalize"]
        sizes = [e["size"] for e in transforms if e.get("type") in ("Resize", "CenterCrop", "ResizedCenterCrop")]
        if len(scalings) != 1:
            return None
        mean, std = (value if isinstance(value, list) else [value] for value in map(scalings[0].get, ("mean", "std")))
        return cls(mean=mean, std=std, size=pair(sizes[-1]) if sizes else None)  # type: ignore[arg-type]


def with_expected_images(plan: DataPlan, find: Callable[[], ExpectedImages | None]) -> DataPlan:
    """Return the plan with its default transforms adapted to the normalization and size of pretrained weights.

    `find` may have to ask the Hugging Face hub, so it is called only if its answer would be used.
    """
    has_defaults = is_kind(plan.source, ArrayDataset) or is_kind(plan.source, ClassificationDataset)
    if not has_defaults or plan.names("transforms", splits=["train"]) or data_preparation() == FIRST:
        return plan
    if not (expected := find()) or expected == _gives(plan):
        return plan
    reader = plan.reader("train")
    size = None if plan.names("image_size", splits=["train"]) else expected.size
    defaults: Any = plan.source.defaults
    if isinstance(reader, ClassificationDataset):
        defaults = replace(reader, image_size=max(size) if size else reader.image_size).defaults("train")
    transforms = [entry for entry in defaults["transforms"] if entry["type"] not in ("ToTensor", "Normalize")]
    if size and any(entry["type"] in _RESIZING for entry in transforms):
        transforms = [entry | {"size": list(size)} if entry["type"] in _RESIZING else entry for entry in transforms]
    elif size:
        transforms.append({"type": "Resize", "size": list(size)})
    channels = getattr(reader, "channels", len(defaults["transforms"][-1]["mean"]))
    if (channels, len(expected.mean)) == (1, 3):
        transforms.append({"type": "Grayscale", "num_output_channels": 3})
    transforms += [{"type": "ToTensor"}, {"type": "Normalize", "mean": expected.mean, "std": expected.std}]
    return _with_training_transforms(plan, transforms)


def only_restates(plan: DataPlan, fitted: StoredPreprocessing) -> bool:
    """Tell whether a section has only default transforms, with the same size and normalization as a trained model's."""
    return not plan.names("transforms") and _gives(plan) == ExpectedImages.stored(fitted)


def _gives(plan: DataPlan) -> ExpectedImages | None:
    return ExpectedImages.stored({"transforms": plan.splits["test"].transforms_as_data()})


def _with_training_transforms(plan: DataPlan, transforms: list[dict[str, object]]) -> DataPlan:
    """Replace the training transforms, and derive the other splits' anew. Settings such as a rank's batch size stay."""
    with raising() as diagnostics:
        planned = plan_data(plan.node.with_path("train.transforms", Node.of(transforms, plan.node.origin)), diagnostics)
    assert planned is not None
    splits = {name: replace(new, settings=plan.splits[name].settings) for name, new in planned.splits.items()}
    return replace(plan, splits=splits)
