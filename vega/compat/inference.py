"""Classifying a folder of images from a description and weights, as Vega's `vega-inference` does."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from vega.config.attributes import read_mapping
from vega.datasets.images.listing import images_in
from vega.errors import InputError
from vega.networks.assembly import call
from vega.report.models import FITTED_KEY, Model
from vega.results.predicting import Predictor
from vega.results.saved import Saved, load_module


def class_numbers(desc_file: Path, weights: Path, images: Path, warn: Callable[[str], object]) -> list[list[Any]]:
    """Return each file with the number of its class."""
    desc = read_mapping(desc_file)
    fitted_to = desc.pop(FITTED_KEY, None) or {}
    if "preprocessing" not in fitted_to:
        warn(f"warning: {desc_file} does not say how its images were prepared, so they are only scaled to 0..1")
        kept = _as_they_are(images)
        fitted_to = {"input_shape": [3, kept["rows"], kept["columns"]], **fitted_to, "preprocessing": kept}
    unnamed = fitted_to | {"preprocessing": fitted_to["preprocessing"] | {"classes": []}}
    saved = Saved(Model(id=0, desc=desc, weights=weights, fitted_to=unnamed), str(desc_file))
    _, *rows = Predictor(saved, partial(call, load_module(saved))).rows([images])
    return [[name, number] for name, number, *_ in rows]


def _as_they_are(images: Path) -> dict[str, Any]:
    """In colour, and at the size of the first."""
    if (first := next(iter(images_in(str(images))), None) if images.is_dir() else images) is None:
        raise InputError(f"{images} holds no images")
    try:
        with Image.open(first) as picture:
            columns, rows = picture.size
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {first}: {error}") from error
    return {"kind": "images", "channels": 3, "rows": rows, "columns": columns, "crop": False, "transforms": []}
