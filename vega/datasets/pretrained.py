"""Making a data set's default transforms give the images that trained weights expect."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from vega.config.diagnostics import raising
from vega.config.node import Node
from vega.datasets.base import FIRST, SPLITS, ArrayDataset, data_preparation
from vega.datasets.images.folders import ClassificationDataset
from vega.datasets.plan import DataPlan, is_kind, plan_data
from vega.datasets.transforms import pair

_RESIZING = ("Resize", "RandomResizedCrop")


@dataclass(frozen=True, kw_only=True)
class ExpectedImages:
    """How the images were scaled on which some weights were trained. Mean and deviation are for values from 0 to 1."""

    mean: list[float]
    std: list[float]
    size: tuple[int, int] | None  # rows and columns

    @classmethod
    def stored(cls, preprocessing: Mapping[str, Any]) -> "ExpectedImages | None":
        """Read them from one of our own models, so that they pass from step to step with its weights."""
        transforms = [entry for entry in preprocessing.get("transforms", ()) if isinstance(entry, Mapping)]
        scalings = [entry for entry in transforms if entry.get("type") == "Normalize"]
        sizes = [e["size"] for e in transforms if e.get("type") in ("Resize", "CenterCrop", "ResizedCenterCrop")]
        if len(scalings) != 1:
            return None
        mean, std = (value if isinstance(value, list) else [value] for value in map(scalings[0].get, ("mean", "std")))
        return cls(mean=mean, std=std, size=pair(sizes[-1]) if sizes else None)  # type: ignore[arg-type]


def with_expected_images(plan: DataPlan, find: Callable[[], ExpectedImages | None]) -> DataPlan:
    """Return the plan with the weights' mean, deviation and size, where the section leaves those to the defaults.

    `find` may have to ask the hub, so it is called only if its answer would be used.
    """
    has_defaults = is_kind(plan.source, ArrayDataset) or is_kind(plan.source, ClassificationDataset)
    if not has_defaults or _is_given(plan, "transforms") or data_preparation() == FIRST or not (expected := find()):
        return plan
    if expected == _gives(plan):
        return plan
    reader, size = plan.reader("train"), None if _is_given(plan, "image_size") else expected.size
    if isinstance(reader, ClassificationDataset):
        defaults = replace(reader, image_size=max(size) if size else reader.image_size).defaults("train")
    else:
        defaults = plan.source.defaults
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


def only_restates(plan: DataPlan, fitted: Mapping[str, Any]) -> bool:
    """Tell whether a section has only default transforms, which give a model's own size and scale."""
    sections = (plan.node, *(plan.node[name] for name in ("common", *SPLITS)))
    return not any("transforms" in section for section in sections) and _gives(plan) == ExpectedImages.stored(fitted)


def _gives(plan: DataPlan) -> ExpectedImages | None:
    return ExpectedImages.stored({"transforms": plan.splits["test"].transforms_as_data()})


def _is_given(plan: DataPlan, key: str) -> bool:
    return any(key in section for section in (plan.node, plan.node["common"], plan.node["train"]))


def _with_training_transforms(plan: DataPlan, transforms: list[dict[str, Any]]) -> DataPlan:
    """The other splits derive theirs from these as usual. All other settings stay, such as a rank's batch size."""
    with raising() as diagnostics:
        planned = plan_data(plan.node.with_path("train.transforms", Node.of(transforms, plan.node.origin)), diagnostics)
    assert planned is not None
    splits = {name: replace(new, settings=plan.splits[name].settings) for name, new in planned.splits.items()}
    return replace(plan, splits=splits)
