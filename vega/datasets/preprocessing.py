"""Turning new files, frames and arrays into a model's inputs, as its own data was turned."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vega.config.diagnostics import raising
from vega.config.node import Node, Origin
from vega.datasets.chain import TransformChain
from vega.datasets.images.listing import SUFFIXES
from vega.datasets.images.source import image_inputs
from vega.datasets.plan import plan_transforms
from vega.errors import InputError

if TYPE_CHECKING:
    import polars as pl

Input: TypeAlias = "Path | pl.DataFrame | NDArray[Any]"
Batch = tuple[list[Any], Tensor]  # what names each item, and the inputs
_MOST_AT_ONCE = 256
_NEEDED = {
    "images": ("channels", "rows", "columns", "crop", "transforms"),
    "table": ("numeric", "categorical", "order", "reading"),
    "criteo": ("buckets",),
}


def as_input(given: Any) -> Input:
    """Turn what a user has passed to `vega.predict` into a path, a Polars frame or an array."""
    if isinstance(given, str | os.PathLike):
        return Path(given).expanduser()
    if isinstance(given, np.ndarray | Tensor):
        return given.numpy(force=True) if isinstance(given, Tensor) else given
    import polars as pl

    if type(given).__module__.startswith("pandas") and hasattr(given, "columns"):
        # By way of plain values, since Polars' own conversion needs pyarrow for text.
        given = given.astype(object).where(given.notna(), None).to_dict("list")
    if isinstance(given, Mapping):
        given = {str(name): values if np.ndim(values) else [values] for name, values in given.items()}
    elif not isinstance(given, pl.DataFrame) and not _is_list_of_rows(given):
        raise InputError(
            f"cannot predict from a {type(given).__name__}; give paths, each as an argument of its own, a frame, "
            "a dict of columns, a list of dicts, or an array"
        )
    try:
        return pl.DataFrame(given, strict=False, infer_schema_length=None)
    except (pl.exceptions.PolarsError, TypeError, ValueError) as error:
        raise InputError(f"cannot make a table of the rows to predict from: {error}") from error


def describe_input(source: Input) -> str:
    """Name an input in a message."""
    if isinstance(source, Path):
        return str(source)
    return "the array" if isinstance(source, np.ndarray) else "the frame"


def read_inputs(sources: Sequence[Input], fitted_to: Mapping[str, Any], place: str) -> Iterator[Batch]:
    """Yield batches that are ready for the network. `place` names the file that `fitted_to` is from."""
    how = fitted_to.get("preprocessing") or {}
    kind, origin = how.get("kind", ""), Origin(place, path="fitted_to.preprocessing")
    if missing := [key for key in _NEEDED.get(kind, ()) if key not in how]:
        raise InputError(f"{origin}: the key '{missing[0]}' is missing")
    paths = [source for source in sources if isinstance(source, Path)]
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist")
    if kind == "images" and not all(map(_is_ready, sources)):
        if len(paths) < len(sources) or any(map(_is_ready, paths)):
            raise InputError("the model takes either image files and folders, or arrays of ready inputs")
        yield from _transformed(image_inputs(paths, how), how, origin)
        return
    for number, source in enumerate(sources, start=1):
        prefix = f"{source if isinstance(source, Path) else number}:" if len(sources) > 1 else ""
        if _is_ready(source):
            yield from _numbered(_array(source, fitted_to.get("input_shape")), prefix)
        elif kind in _NEEDED:
            yield from _transformed(_numbered(_rows(source, how), prefix), how, origin)
        else:
            raise InputError(f"{place} does not say how such data becomes its inputs; give the inputs in .npy files")


def _is_list_of_rows(given: Any) -> bool:
    return isinstance(given, list | tuple) and bool(given) and all(isinstance(row, Mapping) for row in given)


def _is_ready(source: Input) -> bool:
    """Tell whether it holds inputs as the network takes them."""
    return isinstance(source, np.ndarray) or (isinstance(source, Path) and source.suffix.lower() == ".npy")


def _transformed(batches: Iterator[Batch], how: Mapping[str, Any], origin: Origin) -> Iterator[Batch]:
    with raising() as diagnostics:
        planned = plan_transforms(Node.of(how.get("transforms"), origin.below("transforms")), diagnostics)
    transforms = TransformChain([transform for transform, _ in planned])
    for names, inputs in batches:
        yield names, transforms(inputs, transforms.draw(len(inputs), 0), torch.arange(len(inputs)), 0)


def _numbered(parts: Iterator[Any], prefix: str) -> Iterator[Batch]:
    """Name each row by its number, counted from 1."""
    done = 0
    for part in parts:
        for start in range(0, len(part), _MOST_AT_ONCE):
            rows = torch.from_numpy(np.array(part[start : start + _MOST_AT_ONCE]))
            numbers = range(done + 1, done + len(rows) + 1)
            yield [f"{prefix}{number}" if prefix else number for number in numbers], rows
            done += len(rows)


def _rows(source: Any, how: Mapping[str, Any]) -> Iterator[Any]:
    from vega.datasets.tables.source import click_log_inputs, table_inputs  # polars is slow to import

    if isinstance(source, Path) and (source.is_dir() or source.suffix.lower() in SUFFIXES):
        raise InputError(f"{source} is {'a folder' if source.is_dir() else 'an image'}, and the model takes rows")
    if how["kind"] == "table":
        return table_inputs(source, how)
    if not isinstance(source, Path):
        raise InputError("the model was trained on a click log, and takes a file of such rows")
    return click_log_inputs(source, how)


def _array(source: Any, shape: Sequence[int] | None) -> Iterator[Any]:
    name = describe_input(source)
    try:
        array = np.load(source, mmap_mode="r") if isinstance(source, Path) else source
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{name} is not a whole .npy file of numbers: {error}") from error
    if shape and list(array.shape) == list(shape):
        array = array[None]
    if array.dtype.kind not in "fiu" or not array.ndim or (shape and list(array.shape[1:]) != list(shape)):
        raise InputError(f"{name} holds {array.dtype} of {list(array.shape)}, and the model takes items of {shape}")
    if array.dtype == np.uint8:
        raise InputError(f"{name} holds bytes, and must hold the inputs as the transforms leave them")
    for start in range(0, len(array), _MOST_AT_ONCE):
        yield array[start : start + _MOST_AT_ONCE].astype(np.float32 if array.dtype.kind == "f" else np.int64)
