"""One split as its data set delivers it: whole arrays, or item by item."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence, Sized
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.utils.data import TensorDataset

from vega.datasets.base import ArrayDataset, Dataset
from vega.datasets.holdout import Indices, cut
from vega.datasets.images.decoding import Sizing
from vega.errors import InputError, SettingError
from vega.seeding import PrivateRandomness, derive_seed

_DIGESTED_ITEMS = 64


Positions = Indices | range


class Source(ABC):
    labels: NDArray[Any] | None = None  # each item's class
    num_classes: int | None = None  # or the number of values to predict
    categories: tuple[int, ...] = ()
    fingerprints: NDArray[np.uint64] | None = None  # of decoded images, by which twins are found
    in_time_order = False  # then only earlier items may train what is scored on later ones
    objections: Sequence[SettingError] = ()  # what would waste a new task's training, each with the key to change

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def digest(self) -> str: ...

    @property
    def preprocessing(self) -> dict[str, Any]:
        """What it takes to turn new raw data into inputs, and outputs into answers. It is saved with a model."""
        return {}

    def everything(self) -> Positions:
        return np.arange(len(self))

    def cut(self, positions: Positions, portion: float) -> tuple[Positions, Positions]:
        """A smaller portion's first part lies within a larger one's."""
        return cut(np.asarray(positions), self.labels if len(self) else None, portion)

    def prepared(self, training: "Source", positions: Positions) -> "Source":
        """Return the items as networks get them, with any statistics taken from these items of `training`."""
        return self

    def in_own_units(self, values: Any) -> Any:
        """Undo what preparing has done to the targets."""
        return values


class RowSource(Source):
    """Gives any items at once, as tensors."""

    targets: torch.Tensor
    class_names: Sequence[str] = ()
    sizing: Sizing | None = None  # how its images were decoded, if they came from image files

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def preprocessing(self) -> dict[str, Any]:
        first = self.read(torch.arange(1))
        if first.dtype != torch.uint8 or first.dim() != 4 or first.shape[1] not in (1, 3):
            return {}
        sizing = self.sizing or Sizing(rows=first.shape[2], columns=first.shape[3])
        classes = {"classes": list(self.class_names or map(str, range(self.num_classes or 0)))}
        described = {"channels": first.shape[1], **sizing.to_json()}
        return {"kind": "images", **(classes if self.labels is not None else {}), **described}

    @abstractmethod
    def read(self, rows: torch.Tensor) -> torch.Tensor: ...


class ArraySource(RowSource):
    def __init__(self, inputs: torch.Tensor, targets: torch.Tensor, num_classes: int | None = None) -> None:
        inputs, targets = inputs.detach().cpu(), targets.detach().cpu()  # `near` puts them on the trial's own device
        self.inputs, self.targets = (
            part.float() if part.dtype == torch.float64 else part for part in (inputs, targets)
        )
        self.labels = _class_labels(targets.numpy())
        self.num_classes = num_classes or _class_count(self.labels)
        self._on_device: dict[torch.device, tuple[torch.Tensor, torch.Tensor]] = {}

    def read(self, rows: torch.Tensor) -> torch.Tensor:
        return self.inputs.index_select(0, rows)

    def near(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the arrays on the device if they take at most a quarter of its free memory, else where they are."""
        if device not in self._on_device:
            fits = device.type != "cuda" or self.inputs.nbytes <= torch.cuda.mem_get_info(device)[0] // 4
            home = device if fits else self.inputs.device
            self._on_device[device] = self.inputs.to(home), self.targets.to(home)
        return self._on_device[device]

    @cached_property
    def digest(self) -> str:
        return digest_of((self.inputs, self.targets))


class ItemSource(Source):
    def __init__(self, dataset: Any) -> None:
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise InputError(f"{type(dataset).__name__} needs __len__ and __getitem__ to be split and shuffled")
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    @property
    def preprocessing(self) -> dict[str, Any]:
        classes = getattr(self.dataset, "classes", None)
        return {"classes": list(map(str, classes))} if isinstance(classes, list | tuple) else {}

    @cached_property
    def contents(self) -> str:
        """A digest of the arrays and lists that the data set holds."""
        held = getattr(self.dataset, "__dict__", {}).values()
        return digest_of([part for part in held if isinstance(part, list | tuple | np.ndarray | torch.Tensor)])

    @cached_property
    def labels(self) -> NDArray[Any] | None:  # type: ignore[override]
        """Each item's class, from `targets` or `labels`, or else from one pass over the items."""
        for name in ("targets", "labels"):
            listed = getattr(self.dataset, name, None)
            if isinstance(listed, list | tuple | np.ndarray | torch.Tensor) and len(listed) == len(self):
                listed = listed.detach().cpu() if isinstance(listed, torch.Tensor) else listed
                try:
                    if (labels := _class_labels(np.asarray(listed))) is not None:
                        return labels
                except ValueError:  # ragged, so not classes
                    pass
        with PrivateRandomness(0).active():
            if _label(self.dataset[0]) is None:
                return None
            return _class_labels(np.array([_label(self.dataset[index]) for index in range(len(self))]))

    @cached_property
    def num_classes(self) -> int | None:  # type: ignore[override]
        classes = getattr(self.dataset, "classes", None)
        declared = getattr(self.dataset, "num_classes", None) or (len(classes) if isinstance(classes, Sized) else None)
        return int(declared) if declared else _class_count(self.labels)

    @cached_property
    def digest(self) -> str:
        """Covers the length, every label, and evenly spaced items."""
        spaced = range(0, len(self), len(self) // _DIGESTED_ITEMS + 1)
        with PrivateRandomness(0).active():
            return digest_of([len(self), self.labels if len(self) else None, *(self.dataset[i] for i in spaced)])


def hold_the_same(first: Source, second: Source) -> bool:
    """Tell whether two splits are one. Items are looked at only if nothing else tells the two apart."""
    if len(first) != len(second):
        return False
    if isinstance(first, ItemSource) and isinstance(second, ItemSource) and first.contents != second.contents:
        return False
    return first.digest == second.digest


def open_source(component: Any, arguments: Mapping[str, Any], split: str) -> Source:
    # Seeded, so that a data set which makes up or shuffles its items is the same in every process.
    with PrivateRandomness(derive_seed("dataset", split)).active():
        dataset = component(**arguments)
    if isinstance(dataset, ArrayDataset):
        inputs, targets = map(torch.from_numpy, dataset.read(split))
        source = ArraySource(inputs, targets, dataset.num_classes)
        source.class_names = dataset.class_names()
        return source
    plain_tensors = getattr(type(dataset), "__getitem__", None) is TensorDataset.__getitem__
    if plain_tensors and len(dataset.tensors) == 2 and not isinstance(dataset, Dataset):
        return ArraySource(*dataset.tensors, getattr(dataset, "num_classes", None))  # type: ignore[call-arg]
    if not hasattr(dataset, "__getitem__") and hasattr(dataset, "data_loader"):
        return _behind(dataset.data_loader)
    return ItemSource(dataset)


def _behind(loader: Any) -> Source:
    """Splitting and resuming need single items, so a loader's own batches are not used as they are."""
    if hasattr(loader, "dataset") and hasattr(loader.dataset, "__len__"):
        return ItemSource(loader.dataset)
    inputs, targets = (torch.cat([torch.as_tensor(part) for part in parts]) for parts in zip(*loader, strict=True))
    return ArraySource(inputs, targets)


def _label(item: Any) -> int | None:
    target = item[-1] if isinstance(item, tuple | list) else None
    if isinstance(target, torch.Tensor | np.ndarray | np.generic) and target.ndim == 0:
        target = target.item()
    return target if isinstance(target, int) else None


def _class_labels(targets: NDArray[Any]) -> NDArray[Any] | None:
    return targets if targets.ndim == 1 and len(targets) and targets.dtype.kind in "iu" else None


def _class_count(labels: NDArray[Any] | None) -> int | None:
    return None if labels is None else int(labels.max()) + 1


def digest_of(value: Any) -> str:
    digest = hashlib.sha256()

    def feed(part: Any) -> None:
        if isinstance(part, Mapping):
            feed(list(part.items()))
        elif isinstance(part, list | tuple):
            for member in part:
                feed(member)
        elif isinstance(part, torch.Tensor | np.ndarray | Image.Image):
            array = np.ascontiguousarray(part.detach().cpu() if isinstance(part, torch.Tensor) else part)
            if array.dtype == object:
                return feed(array.tolist())
            digest.update(f"{array.dtype}{array.shape}".encode())
            digest.update(array.reshape(-1).view(np.uint8).data)
        elif isinstance(part, int | float | str | bytes | np.generic):
            digest.update(str(part).encode())

    feed(value)
    return digest.hexdigest()[:16]
