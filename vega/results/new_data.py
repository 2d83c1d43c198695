"""Turning new files into a model's inputs, as its own data was."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vega.config.findings import raising
from vega.config.node import Node, Origin
from vega.datasets.chain import TransformChain
from vega.datasets.images.decoding import Sizing, decode
from vega.datasets.images.listing import SUFFIXES, images_in
from vega.datasets.plan import plan_transforms
from vega.errors import InputError, SettingError

Batch = tuple[list[Any], Tensor]  # what names each item, and the inputs
_VALUES_AT_ONCE = 2**20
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
        batches = _images(paths, how)
    elif how.get("kind") in ("table", "criteo") or all(is_ready):
        read = _table if how.get("kind") == "table" else _clicks
        files = ((path, _array(path, shape) if _is_ready(path) else read(path, how)) for path in paths)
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


def _images(paths: Sequence[Path], how: Mapping[str, Any]) -> Iterator[Batch]:
    files: list[str] = []
    for path in paths:
        if not (found := list(images_in(str(path))) if path.is_dir() else [str(path)]):
            raise InputError(f"{path} holds no images, and the model takes those")
        files += found
    sizing, channels = Sizing(rows=how["rows"], columns=how["columns"], crop=how["crop"]), how["channels"]
    count = min(max(_VALUES_AT_ONCE // (channels * sizing.rows * sizing.columns), 8), _MOST_AT_ONCE)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for start in range(0, len(files), count):
            names = files[start : start + count]
            yield names, torch.from_numpy(np.stack(list(pool.map(lambda n: decode(Path(n), sizing, channels), names))))


def _numbered(parts: Iterator[Any], prefix: str) -> Iterator[Batch]:
    """Rows count from 1."""
    done = 0
    for part in parts:
        for start in range(0, len(part), _MOST_AT_ONCE):
            rows = torch.from_numpy(np.array(part[start : start + _MOST_AT_ONCE]))
            numbers = range(done + 1, done + len(rows) + 1)
            yield [f"{prefix}{number}" if prefix else number for number in numbers], rows
            done += len(rows)


def _table(path: Path, how: Mapping[str, Any]) -> Iterator[Any]:
    import polars as pl

    from vega.datasets.tables import encoding
    from vega.datasets.tables.cells import Cells
    from vega.datasets.tables.sheet import folded, read_sheet

    _require_rows(path)
    reading, first = how.get("reading", {}), next(iter([*how["numeric"], *how["categorical"]]))
    forms = dict.fromkeys(itertools.product((None, reading.get("separator")), (None, reading.get("encoding"))))
    for form in forms:  # new rows may be saved in the usual way, or as the training file was
        try:
            sheet = read_sheet(path, first, *form)
        except InputError:
            if form == list(forms)[-1]:
                raise
        else:
            if folded(first) in map(folded, sheet.columns):
                break
    cells = Cells(sheet, reading.get("decimal"), reading.get("date_format"), [*map(str, reading.get("missing", ()))])
    try:
        columns = {name: cells.numbers(sheet.column(name, "input")) for name in how["numeric"]}
        columns |= {name: cells.keys(sheet.column(name, "input")) for name in how["categorical"]}
    except SettingError as error:
        raise InputError(f"the model needs every column that it was trained on, and {error.reason}") from error
    yield encoding.encode(pl.DataFrame(columns), dict(how))


def _clicks(path: Path, how: Mapping[str, Any]) -> Iterator[Any]:
    from vega.datasets.tables.click_files import has_labels, read_rows
    from vega.datasets.tables.criteo import click_inputs

    _require_rows(path)
    return (click_inputs(rows, how["buckets"]) for rows in read_rows(path, has_labels(path)))


def _require_rows(path: Path) -> None:
    if path.is_dir() or path.suffix.lower() in SUFFIXES:
        raise InputError(f"{path} is {'a folder' if path.is_dir() else 'an image'}, and the model takes a file of rows")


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
