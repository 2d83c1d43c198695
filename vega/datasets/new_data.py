"""Turning new files, frames and arrays into batches for a trained model, with its preprocessor and its transforms."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from vega.config.diagnostics import raising
from vega.config.node import Node, Origin
from vega.datasets.chain import TransformChain, plan_transforms
from vega.datasets.images.decoding import ImagePreprocessor, decoding_threads
from vega.datasets.images.listing import files_in
from vega.datasets.preprocessor import Preprocessor, StoredPreprocessing, from_stored
from vega.errors import InputError

if TYPE_CHECKING:
    import polars as pl

Input: TypeAlias = "Path | pl.DataFrame | NDArray[Any]"
Batch = tuple[Sequence[str | int], Tensor]  # the name of each item, and the inputs
_FEWEST_AT_ONCE, _MOST_AT_ONCE = 8, 256
_VALUES_AT_ONCE = 2**20


def read_inputs(
    sources: Sequence[Input],
    fitted_to: Mapping[str, Any],
    place: str,
    read_file: Callable[[Path], NDArray[Any]] | None = None,
) -> Iterator[Batch]:
    """Yield named batches of a model's inputs from new data. `place` names the file that `fitted_to` is from.

    Where each item is a file, `read_file` takes the place of all preprocessing, and each batch is one item.
    """
    stored, origin = fitted_to.get("preprocessing") or {}, Origin(place, path="fitted_to.preprocessing")
    preprocessor = None if all(map(_is_ready, sources)) else from_stored(stored, str(origin))
    require_existing(sources)
    if preprocessor and preprocessor.suffixes:
        files = [file for source in sources for file in files_of(source, preprocessor)]
        if read_file:
            yield from _read_singly(files, read_file)
        else:
            yield from _transformed(_read_files(files, preprocessor), stored, place)
        return
    for source, prefix in zip(sources, name_prefixes(sources), strict=True):
        if _is_ready(source):
            yield from _numbered(_read_array(source, fitted_to.get("input_shape")), prefix)
        elif preprocessor and not isinstance(source, np.ndarray):
            yield from _transformed(_numbered(preprocessor.read(source), prefix), stored, place)
        else:
            raise InputError(f"{place} does not say how such data becomes its inputs; give the inputs in .npy files")


def require_existing(sources: Sequence[Input]) -> None:
    """Raise InputError for a path at which there is nothing."""
    for source in sources:
        if isinstance(source, Path) and not source.exists():
            raise InputError(f"{source} does not exist")


def name_prefixes(sources: Sequence[Input]) -> list[str]:
    """Return what stands before the numbers of each source's rows. With one source, that is nothing."""
    names = (source if isinstance(source, Path) else number for number, source in enumerate(sources, start=1))
    return [f"{name}:" if len(sources) > 1 else "" for name in names]


def row_names(prefix: str, before: int, count: int) -> list[str | int]:
    """Name some rows by their numbers, counted from 1."""
    return [f"{prefix}{number}" if prefix else number for number in range(before + 1, before + count + 1)]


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
    """Return the words by which an error message refers to an input."""
    if isinstance(source, Path):
        return str(source)
    return "the array" if isinstance(source, np.ndarray) else "the frame"


def _is_list_of_rows(given: object) -> bool:
    return isinstance(given, list | tuple) and bool(given) and all(isinstance(row, Mapping) for row in given)


def _is_ready(source: Input) -> bool:
    """Tell whether a source holds inputs as the model takes them, so that no preprocessing applies."""
    return isinstance(source, np.ndarray) or (isinstance(source, Path) and source.suffix.lower() == ".npy")


def stored_transforms(stored: StoredPreprocessing, place: str) -> Callable[[Tensor], Tensor]:
    """Return a function that applies a model's transforms to a batch. `place` names the file that they are from."""
    origin, kind = Origin(place, path="fitted_to.preprocessing"), from_stored(stored, place)
    if kind and kind.needs_transforms and "transforms" not in stored:
        raise InputError(f"{origin}: the key 'transforms' is missing")
    with raising() as diagnostics:
        planned = plan_transforms(Node.of(stored.get("transforms"), origin.below("transforms")), diagnostics)
    chain = TransformChain([transform for transform, _ in planned])

    def transformed(inputs: Tensor) -> Tensor:
        inputs = inputs.float() if inputs.dtype == torch.float64 else inputs  # as the loaders do in training
        return chain(inputs, None, chain.draw(len(inputs), 0), torch.arange(len(inputs)), 0)[0]

    return transformed


def _transformed(batches: Iterator[Batch], stored: StoredPreprocessing, place: str) -> Iterator[Batch]:
    transform = stored_transforms(stored, place)
    return ((names, transform(inputs)) for names, inputs in batches)


def files_of(source: Input, preprocessor: Preprocessor) -> list[tuple[str, Path]]:
    """Return the name and the file of each item in a file or folder, or of each image that a table lists."""
    is_image = isinstance(source, Path) and (source.is_dir() or source.suffix.lower() in preprocessor.suffixes)
    if isinstance(preprocessor, ImagePreprocessor) and not (is_image or isinstance(source, np.ndarray)):
        from vega.datasets.images.table_paths import is_table, listed_images  # Polars is slow to import

        if not isinstance(source, Path) or is_table(source):
            return listed_images(source, preprocessor.image_column, preprocessor.image_root)
    if not isinstance(source, Path) or _is_ready(source):
        raise InputError(f"the model takes either files and folders of {preprocessor.kind}, or arrays of ready inputs")
    if not (found := list(files_in(str(source), preprocessor.suffixes)) if source.is_dir() else [str(source)]):
        raise InputError(f"{source} holds no {preprocessor.kind}, and the model takes those")
    return [(name, Path(name)) for name in found]


def _read_singly(files: Sequence[tuple[str, Path]], read_file: Callable[[Path], NDArray[Any]]) -> Iterator[Batch]:
    """Yield each file as a batch of its own. They may be large, so each thread reads only one ahead."""
    with ThreadPoolExecutor(threads := decoding_threads()) as pool:
        for start in range(0, len(files), threads):
            names, paths = zip(*files[start : start + threads], strict=True)
            for name, item in zip(names, pool.map(read_file, paths), strict=True):
                yield [name], torch.from_numpy(item)[None]


def _read_files(files: Sequence[tuple[str, Path]], preprocessor: Preprocessor) -> Iterator[Batch]:
    """Read items that are each a file of its own."""

    def read_item(file: Path) -> NDArray[np.generic]:
        batches = [np.asarray(batch) for batch in preprocessor.read(file)]
        if list(map(len, batches)) != [1]:
            raise InputError(f"{type(preprocessor).__name__} has `suffixes`, so it must give one item for {file}")
        return batches[0]

    count = min(max(_VALUES_AT_ONCE // read_item(files[0][1]).size, _FEWEST_AT_ONCE), _MOST_AT_ONCE)
    with ThreadPoolExecutor(decoding_threads()) as pool:
        for start in range(0, len(files), count):
            names, paths = zip(*files[start : start + count], strict=True)
            yield list(names), torch.from_numpy(np.concatenate(list(pool.map(read_item, paths))))


def _numbered(parts: Iterable[ArrayLike], prefix: str) -> Iterator[Batch]:
    """Cut rows into batches, and name each row by its number, counted from 1."""
    done = 0
    for part in map(np.asarray, parts):
        for start in range(0, len(part), _MOST_AT_ONCE):
            rows = torch.from_numpy(np.array(part[start : start + _MOST_AT_ONCE]))
            yield row_names(prefix, done, len(rows)), rows
            done += len(rows)


def _read_array(source: Input, shape: Sequence[int] | None) -> Iterator[ArrayLike]:
    name = describe_input(source)
    try:
        array: Any = np.load(source, mmap_mode="r") if isinstance(source, Path) else source
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{name} is not a whole .npy file of numbers: {error}") from error
    if shape and list(array.shape) == list(shape):
        array = array[None]
    if array.dtype.kind not in "fiu" or not array.ndim or (shape and list(array.shape[1:]) != list(shape)):
        raise InputError(f"{name} holds {array.dtype} of {list(array.shape)}, and the model takes items of {shape}")
    if array.dtype == np.uint8:
        raise InputError(f"{name} holds bytes, and must hold the inputs as the transforms leave them")
    for start in range(0, len(array), _MOST_AT_ONCE):  # in parts, since the file may be larger than memory
        yield array[start : start + _MOST_AT_ONCE].astype(np.float32 if array.dtype.kind == "f" else np.int64)
