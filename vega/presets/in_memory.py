"""Saving the frames, arrays and torch datasets of `vega.fit` as files, so that its pipeline can run and resume."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from vega.errors import InputError
from vega.presets import Request
from vega.presets.pixels import PixelScale, as_array, is_image, save_image

if TYPE_CHECKING:
    import polars as pl

_LOG = logging.getLogger("vega")
_IMAGE, _TARGET, _GROUP = "image", "target", "group"
_COLUMN = "array_"  # and its number, is the name of each column of an array
_FORMS = "a path, a pandas or Polars frame, a pair (inputs, targets), or a torch Dataset of such pairs"


@dataclass(frozen=True)
class InMemory:
    """The data of `vega.fit`, with its test data and the group of each item if those are in memory too."""

    data: object
    test: object = None
    groups: object = None

    def save(self, request: Request, folder: Path) -> Request:
        """Write the data into `folder` as Parquet tables and PNG images, and return the request for those files."""
        given = {"train": self.data, "test": self.test}
        parts = {split: _items_of(data, request.targets) for split, data in given.items() if data is not None}
        if self.groups is not None:
            groups, columns = _series(_GROUP, self.groups), parts["train"].columns
            if len(groups) != len(columns[0]):
                raise InputError(f"`group` has {len(groups):,} values, but the data has {len(columns[0]):,} items")
            parts["train"], request = (
                replace(parts["train"], columns=[*columns, groups]),
                replace(request, group=_GROUP),
            )
        images = {split: part.images for split, part in parts.items() if part.images is not None}
        scale = PixelScale.of(list(images.values()))
        if scale.remark:
            _LOG.warning(scale.remark)  # which even a quiet run shows
        folder.mkdir()
        for split, part in parts.items():
            table = part.table(_save_images(images[split], scale, folder, split) if split in images else None)
            _write(table, folder / f"{split}.parquet")
        test = folder / "test.parquet" if "test" in parts else request.test
        targets = parts["train"].targets or request.targets
        request = replace(request, data=folder / "train.parquet", test=test, targets=targets)
        if images:
            return replace(request, dataset_keys={"image": _IMAGE, **request.dataset_keys})
        # Any paths of images in a frame lead from the working directory, and not from where we have put the frame.
        return replace(request, image_root=Path.cwd())


def rows_for_model(array: NDArray[Any], preprocessing: Mapping[str, Any]) -> "pl.DataFrame | None":
    """Return an array as the table that a model was fitted to, or None if the model did not come from such an array."""
    import polars as pl

    numbers = [name.removeprefix(_COLUMN) for name in preprocessing.get("order", ()) if name.startswith(_COLUMN)]
    if not numbers or len(numbers) < len(preprocessing["order"]) or not all(map(str.isdecimal, numbers)):
        return None
    columns, count = _row_columns(np.atleast_2d(array)), max(map(int, numbers)) + 1
    if len(columns) < count or (len(columns) > count and array.dtype.kind in "iuf"):  # text may have been left out
        raise InputError(f"the array has {len(columns)} columns, and the model was fitted to {count}")
    return pl.DataFrame(columns)


def images_for_model(array: NDArray[Any], preprocessing: Mapping[str, Any], folder: Path) -> list[Path] | None:
    """Save an array of raw images in `folder` and return the files, or return None if it is no such array."""
    if (
        preprocessing.get("kind") not in ("images", "whole_images")
        or array.dtype != np.uint8
        or array.ndim not in (3, 4)
    ):
        return None
    images = array[None] if array.ndim == 3 and array.shape[2] in (3, 4) else array
    return [folder / name for name in _save_images(images, PixelScale(), folder, "input")]


@dataclass(frozen=True)
class _Items:
    """One split in memory: the columns of its table, and its images if it has any."""

    columns: "list[pl.Series]"
    targets: Sequence[str] = ()  # among the columns, if they were given apart from the inputs
    images: Any = None  # a sequence

    def table(self, files: list[str] | None) -> "pl.DataFrame":
        import polars as pl

        columns = [*([pl.Series(_IMAGE, files)] if files is not None else []), *self.columns]
        names = [column.name for column in columns]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise InputError(f"the data has two columns named {repeated!r}; rename one")
        return pl.DataFrame(columns)


class _Inputs(Sequence[object]):
    """The inputs of a dataset of pairs, read on demand, since its images need not fit into memory."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        return self._dataset[index][0]

    def __iter__(self) -> Iterator[object]:
        return (self[index] for index in range(len(self)))  # a dataset need not raise IndexError at its end


def _items_of(data: Any, names: Sequence[str]) -> _Items:
    if _is_frame(data):
        return _Items(_columns_of(data))
    if isinstance(data, tuple | list) and len(data) == 2:
        inputs, targets = data
    else:
        inputs, targets, classes = _unzipped(data)
        if classes and np.ndim(targets[0]) == 1 and len(classes) == len(targets[0]):
            names = names or classes
        elif classes and all(isinstance(target, int) and 0 <= target < len(classes) for target in targets):
            targets = [classes[target] for target in targets]
    if not all(hasattr(part, "__len__") and not isinstance(part, str) for part in (inputs, targets)):
        raise InputError(f"cannot fit to a pair of {type(inputs).__name__} and {type(targets).__name__}; give {_FORMS}")
    answers = _target_columns(targets, names)
    target_names, count = [column.name for column in answers], len(answers[0])
    columns = _columns_of(inputs) if _is_frame(inputs) else None
    if (length := len(columns[0]) if columns else len(inputs)) != count or not count:
        raise InputError(f"the data has {length:,} inputs and {count:,} targets")
    if columns is None and is_image(first := next(iter(inputs))):
        return _Items(answers, target_names, inputs)
    if columns is None and isinstance(first, str | os.PathLike):
        columns = [_series(_IMAGE, [os.fspath(path) for path in inputs])]
    return _Items([*(columns or _row_columns(inputs)), *answers], target_names)


def _unzipped(dataset: Any) -> tuple[Sequence[object], list[Any], list[str]]:
    """Return a torch dataset's inputs, its targets, and the names in its attribute `classes`."""
    from torch.utils.data import Dataset, IterableDataset

    if isinstance(dataset, IterableDataset):
        dataset = list(dataset)
    is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not is_indexed or isinstance(dataset, np.ndarray | bytes) or hasattr(dataset, "ndim"):
        raise InputError(f"cannot fit to a {type(dataset).__name__}; give {_FORMS}")
    targets = []
    for index in range(len(dataset)):
        if not isinstance(item := dataset[index], tuple | list) or len(item) != 2:
            raise InputError(f"item {index} of the dataset is not a pair (input, target)")
        targets.append(item[1].tolist() if hasattr(item[1], "tolist") else item[1])
    if not targets:
        raise InputError("the dataset has no items")
    whole = dataset
    while not hasattr(whole, "classes") and isinstance(getattr(whole, "dataset", None), Dataset):
        whole = whole.dataset  # of which this is a Subset
    return _Inputs(dataset), targets, [str(name) for name in getattr(whole, "classes", ())]


def _is_frame(data: object) -> bool:
    return isinstance(data, Mapping) or type(data).__name__ == "LazyFrame" or hasattr(data, "columns")


def _columns_of(frame: Any) -> "list[pl.Series]":
    import polars as pl

    if isinstance(frame, pl.DataFrame | pl.LazyFrame):
        return frame.lazy().collect().get_columns()
    if not hasattr(frame, "items"):
        raise InputError(f"cannot fit to a {type(frame).__name__}; give {_FORMS}")
    columns = [_series(str(name), values) for name, values in frame.items()]
    if len({len(column) for column in columns}) != 1:
        raise InputError("the data needs one or more columns, all of the same length")
    return columns


def _row_columns(rows: Any) -> "list[pl.Series]":
    try:
        array = rows.toarray() if hasattr(rows, "toarray") else as_array(rows) if hasattr(rows, "ndim") else None
        if array is None:  # as objects, so that a word in one column does not turn the numbers of others into text
            array = np.array([row.tolist() if hasattr(row, "tolist") else row for row in rows], object)
    except ValueError as error:
        raise InputError(f"the inputs are not rows of one length: {error}") from error
    if array.ndim != 2:
        shapes = "rows (N x columns) or images (N x H x W, N x H x W x C or N x C x H x W)"
        raise InputError(f"the inputs have the shape {list(array.shape)}, and must be {shapes}")
    return [_series(f"{_COLUMN}{number}", column) for number, column in enumerate(array.T)]


def _target_columns(targets: Any, names: Sequence[str]) -> "list[pl.Series]":
    """Return the targets as one column, or as one for each label. `names` are the user's for those columns."""
    if _is_frame(targets):
        columns = _columns_of(targets)
    elif len(targets) and (matrix := _as_matrix(targets)) is not None:
        many = matrix.shape[1] > 1
        columns = [_series(f"label_{n}" if many else _TARGET, column) for n, column in enumerate(matrix.T)]
    else:
        own = getattr(targets, "name", None)
        columns = [_series(own if own and isinstance(own, str) else _TARGET, targets)]
    if names and len(names) != len(columns):
        raise InputError(f"`target` has {len(names)} name(s), but the targets have {len(columns)} column(s)")
    return [column.alias(name) for column, name in zip(columns, names, strict=True)] if names else columns


def _as_matrix(targets: Any) -> NDArray[Any] | None:
    """Return targets that have several numbers for each item as an array. Lists of label names are no such thing."""
    try:
        array = as_array(targets)
    except ValueError:  # the lists differ in length
        return None
    if array.ndim > 2:
        raise InputError(f"the targets have the shape {list(array.shape)}; give a class, a number or labels for each")
    return array if array.ndim == 2 and (array.dtype.kind in "biuf" or array.shape[1] == 1) else None


def _series(name: str, values: Any) -> "pl.Series":
    """Return values as a column of their own type. Polars' conversion from pandas is not used, as it needs pyarrow."""
    import polars as pl

    if isinstance(values, pl.Series):
        return values.alias(name)
    if hasattr(values, "notna") and not (isinstance(values.dtype, np.dtype) and values.dtype.kind in "biufmM"):
        values = values.astype(object).where(values.notna(), None).tolist()
    elif hasattr(values, "ndim"):
        array = as_array(values)
        if array.dtype.kind in "mM" and np.datetime_data(array.dtype)[0] not in ("ms", "us", "ns"):
            array = array.astype(f"{array.dtype.kind}8[us]")
        if array.dtype.kind in "biufmM":
            return pl.Series(name, array.astype(np.float32) if array.dtype == np.float16 else array, nan_to_null=True)
        values = array.tolist()
    cells = [_plain(cell) for cell in values]
    kinds = {type(cell) for cell in cells} - {type(None)}
    try:
        if kinds == {int, float}:
            return pl.Series(name, cells, pl.Float64, strict=False)
        if len(kinds) <= 1 and (column := pl.Series(name, cells)).dtype != pl.Object:
            return column
    except (TypeError, OverflowError, pl.exceptions.PolarsError):
        pass
    # Mixed cells become text, as they would be in a CSV file, whose reader then names any that do not belong.
    return pl.Series(name, [None if cell is None else str(cell) for cell in cells], pl.String)


def _plain(cell: Any) -> object:
    if isinstance(cell, tuple | set | frozenset):
        return sorted(cell, key=str)
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    return None if isinstance(cell, float) and cell != cell else cell


def _save_images(images: Any, scale: PixelScale, folder: Path, split: str) -> list[str]:
    names = []
    for number, image in enumerate(images):
        names.append(f"{split}/{number // 1000}/{number}.png")  # folders of a million files are slow to list
        if not number % 1000:
            (folder / names[-1]).parent.mkdir(parents=True)
        save_image(image, scale, folder / names[-1], f"{split} image {number}")
    return names


def _write(table: "pl.DataFrame", path: Path) -> None:
    import polars as pl

    if objects := [name for name, kind in table.schema.items() if kind == pl.Object]:
        raise InputError(f"column {objects[0]!r} holds Python objects; convert it to numbers or text, or drop it")
    with path.open("wb") as file:
        table.write_parquet(file)
