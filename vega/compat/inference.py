"""Classifying a folder of images from a description and weights, as Vega's `vega-inference` does."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from vega.config.attributes import read_mapping
from vega.config.diagnostics import raising
from vega.config.node import Node, Origin
from vega.datasets.base import ArrayDataset
from vega.datasets.images.decoding import ImagePreprocessor, Sizing, describe_image
from vega.datasets.images.files import sizing_for
from vega.datasets.images.listing import images_in
from vega.datasets.plan import is_kind, plan_data
from vega.datasets.transforms import pair
from vega.errors import InputError
from vega.inference.predict import Predictor
from vega.inference.stored_model import StoredModel, require_imported
from vega.networks.hub import expected_images, expected_of_timms
from vega.registry import ClassType
from vega.report.models import FITTED_KEY, Model

_CHANNEL_KEYS = ("in_channels", "in_chans")
_SIZE_KEYS = ("input_shape", "input_size", "img_size", "image_size")


def class_numbers(desc_file: Path, weights: Path, images: Path, warn: Callable[[str], object]) -> list[list[object]]:
    """Classify a folder of images, and return a row for each with its file and the number of its class."""
    desc = read_mapping(desc_file)
    fitted_to = desc.pop(FITTED_KEY, None) or {}
    preprocessing = fitted_to.get("preprocessing") or {}
    described = Node.of(desc, Origin(str(desc_file)))
    if "kind" not in preprocessing:
        shape = Node.of(fitted_to.get("input_shape"), described.origin.below(FITTED_KEY).below("input_shape"))
        preprocessing = preprocessing | _infer_preprocessing(described, shape, weights, images)
        if not preprocessing["transforms"]:
            warn(f"warning: {desc_file} does not say how its images were prepared, so they are only scaled to 0..1")
        desc.pop("dataset", None)
        fitted_to = {"input_shape": preprocessing.pop("input_shape")} | fitted_to
    unnamed: dict[str, Any] = fitted_to | {"preprocessing": preprocessing | {"classes": []}}
    saved = StoredModel(Model(id=0, desc=desc, weights=weights, fitted_to=unnamed), str(desc_file))
    require_imported(saved, ClassType.NETWORK, ClassType.TRANSFORM)
    _, *rows = Predictor.of(saved).rows([images])
    return [[name, number] for name, number, *_ in rows]


def _infer_preprocessing(desc: Node, input_shape: Node, weights: Path, images: Path) -> dict[str, Any]:
    """Make up the preprocessing of a model that stores none, from what its description and its weights say.

    What neither says is taken to be color, the size of the first image, and values from 0 to 1.
    """
    sized = next((node for node in (input_shape, *_arguments(desc, _SIZE_KEYS)) if node.given), Node())
    shape = _whole_numbers(sized, most=3)
    transforms, sizing, usual_channels = _of_data_set(desc["dataset"]) if desc["dataset"].given else ([], None, 3)
    given = next(iter(_arguments(desc, _CHANNEL_KEYS)), Node())
    channels = shape[0] if len(shape) == 3 else (_whole_numbers(given, most=1) or [usual_channels])[0]
    if channels not in (1, 3):
        place = (sized if len(shape) == 3 else given).origin
        raise InputError(f"{place}: the model takes {channels} channels, and an image gives 1 or 3")
    size = [shape[0], shape[0]] if len(shape) == 1 else shape[-2:]
    published = str(weights) if weights.is_file() else None
    if not desc["dataset"].given and (expected := expected_images(published, None) or expected_of_timms(desc)):
        transforms = [{"type": "Normalize", "mean": expected.mean[:channels], "std": expected.std[:channels]}]
        size = size or list(expected.size or ())
    sizes = [pair(entry["size"]) for entry in transforms if entry.get("size")]
    rows, columns = size or (sizes[-1] if sizes else _size_of_first_image(images))
    decoded = (sizing or Sizing(rows=rows, columns=columns)).to_json()
    how = {"kind": "images", "channels": channels, **decoded, "transforms": transforms}
    return how | {"input_shape": [channels, rows, columns]}


def _of_data_set(section: Node) -> tuple[list[dict[str, Any]], Sizing | None, int]:
    """Return the transforms that a `dataset` section gives its test split, its size of decoding and its channels."""
    usual = Node.of({"type": "ClassificationDataset", "data_path": "."}, section.origin)
    with raising() as diagnostics:
        plan = plan_data(usual.merged(section), diagnostics)
    assert plan is not None
    reader = plan.reader("test")
    channels = getattr(reader, "channels", 3)
    if is_kind(plan.source, ArrayDataset):  # its default list ends by normalizing each channel
        channels = len(plan.source.defaults["transforms"][-1]["mean"])
    reads_images = reader and reader.preprocessor_type is ImagePreprocessor
    sizing = sizing_for(plan.splits["train"].transforms) if reads_images else None
    return plan.splits["test"].transforms_as_data(), sizing, channels


def _arguments(desc: Node, keys: tuple[str, ...]) -> list[Node]:
    """Return these arguments of the network that takes the image, which in a chain of modules is the first."""
    while desc["modules"].is_list and desc["modules"].items:
        desc = desc[desc["modules"].items[0].as_text]
    return [desc[key] for key in keys if desc[key].given]


def _whole_numbers(node: Node, most: int) -> list[int]:
    numbers = [item.value for item in node.items]
    if len(numbers) > most or not all(isinstance(number, int) and 0 < number <= 16384 for number in numbers):
        raise InputError(f"{node.origin}: {node.as_text[:80]} is not the size of an image")
    return numbers


def _size_of_first_image(images: Path) -> list[int]:
    if (first := next(iter(images_in(str(images))), None) if images.is_dir() else images) is None:
        raise InputError(f"{images} holds no images")
    return list(describe_image(Path(first))[:2])
