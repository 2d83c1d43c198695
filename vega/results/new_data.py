"""Turning new files into a model's inputs, as its own data was."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vega.config.findings import raising
from vega.config.node import Node, Origin
from vega.datasets.chain import TransformChain
from vega.datasets.images.inputs import image_inputs
from vega.datasets.images.listing import SUFFIXES
from vega.datasets.plan import plan_transforms
from vega.errors import InputError

Batch = tuple[list[Any], Tensor]  # what names each item, and the inputs
_MOST_AT_ONCE = 256
_NEEDED = {
    "images": ("channels", "rows", "columns", "crop", "transforms"),
    "table": ("numeric", "categorical"),
    "criteo": ("buckets",),
}


def read_inputs(paths: Sequence[Path], fitted_to: Mapping[str, Any], place: str) -> Iterator[Batch]:
    """`place` names the file that `fitted_to` is from."""
    how, shape = fitted_to.get("preprocessing") or {}, fitted_to.get("input_shape")
    origin = Origin(place, path="fitted_to.preprocessing")
    if missing := [key for key in _NEEDED.get(how.get("kind", ""), ()) if key not in how]:
        raise InputError(f"{origin}: the key '{missing[0]}' is missing; `vega export` takes it from the data")
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist")
    is_ready = list(map(_is_ready, paths))
    if how.get("kind") == "images" and not any(is_ready):
        batches = image_inputs(paths, how)
    elif how.get("kind") in ("table", "criteo") or all(is_ready):
        files = ((path, _array(path, shape) if _is_ready(path) else _rows(path, how)) for path in paths)
        batches = (batch for path, parts in files for batch in _numbered(parts, f"{path}:" if len(paths) > 1 else ""))
    else:
        raise InputError(f"{place} does not say how such files become its inputs; give the inputs in .npy files alone")
    transforms = None
    for names, inputs in batches:
        if not any(is_ready):
            transforms = transforms or _transforms(how, origin)
            inputs = transforms(inputs, transforms.draw(len(inputs), 0), torch.arange(len(inputs)), 0)
        yield names, inputs


def _is_ready(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def _transforms(how: Mapping[str, Any], origin: Origin) -> TransformChain:
    with raising() as findings:
        planned = plan_transforms(Node.of(how.get("transforms"), origin.below("transforms")), findings)
    return TransformChain([transform for transform, _ in planned])


def _numbered(parts: Iterator[Any], prefix: str) -> Iterator[Batch]:
    """Rows count from 1."""
    done = 0
    for part in parts:
        for start in range(0, len(part), _MOST_AT_ONCE):
            rows = torch.from_numpy(np.array(part[start : start + _MOST_AT_ONCE]))
            numbers = range(done + 1, done + len(rows) + 1)
            yield [f"{prefix}{number}" if prefix else number for number in numbers], rows
            done += len(rows)


def _rows(path: Path, how: Mapping[str, Any]) -> Iterator[Any]:
    from vega.datasets.tables.inputs import click_log_inputs, table_inputs  # polars is slow to import

    if path.is_dir() or path.suffix.lower() in SUFFIXES:
        raise InputError(f"{path} is {'a folder' if path.is_dir() else 'an image'}, and the model takes a file of rows")
    return table_inputs(path, how) if how["kind"] == "table" else click_log_inputs(path, how)


def _array(path: Path, shape: Sequence[int] | None) -> Iterator[Any]:
    try:
        array = np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{path} is not a whole .npy file of numbers: {error}") from error
    if shape and list(array.shape) == list(shape):
        array = array[None]
    if array.dtype.kind not in "fiu" or not array.ndim or (shape and list(array.shape[1:]) != list(shape)):
        raise InputError(f"{path} holds {array.dtype} of {list(array.shape)}, and the model takes items of {shape}")
    if array.dtype == np.uint8:
        raise InputError(f"{path} holds bytes, and such a file must hold the inputs as the transforms leave them")
    for start in range(0, len(array), _MOST_AT_ONCE):
        yield array[start : start + _MOST_AT_ONCE].astype(np.float32 if array.dtype.kind == "f" else np.int64)
