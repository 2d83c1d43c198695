"""`Source`, which is one split as its dataset delivers it, and `FileDataset`, which reads one from a user's files."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from vega.config.diagnostics import nearest
from vega.datasets.chain import Transform
from vega.datasets.cutting import first_part
from vega.datasets.given import GivenItems
from vega.datasets.images.decoding import ImagePreprocessor, Sizing
from vega.datasets.images.survey import Survey
from vega.datasets.preprocessor import Preprocessor, own_preprocessor, to_stored
from vega.datasets.tensors import digest_of
from vega.errors import InputError, SettingError
from vega.problems.base import ProblemType
from vega.seeding import PrivateRandomness

Indices = NDArray[np.int64]
Positions = Indices | range
Fitted = TypeVar("Fitted", bound=Preprocessor)
DIGESTED_ITEMS = 64  # so many evenly spaced items stand for a large dataset in its digest


@dataclass(frozen=True, kw_only=True)
class ReadRequest(Generic[Fitted]):
    """The argument of `FileDataset.open`: which split to read, and the problem and preprocessing to read it for."""

    split: str
    problem: ProblemType
    transforms: Sequence[Transform]  # of the training split
    training: "Source | None"  # None if this is the training split
    trained: Fitted | None  # if the data is for a trained model, its preprocessor; then nothing is fitted again
    has_models_transforms: bool  # whether that model was trained with these transforms


@dataclass(frozen=True, kw_only=True)
class FileDataset(ABC):
    """Base of the built-in datasets that read a user's files. Its fields are its keys in the `dataset` section."""

    data_path: str

    preprocessor_type: ClassVar[type[Preprocessor]]
    targets: ClassVar[tuple[str, ...]] = ("class",)  # the values of `ProblemType.target` that it can serve
    problem_name: ClassVar[str | None] = None  # of the problem that it serves, if the section need not say
    # Whether it trains on crops and scores whole images, which then come one at a time and are never moved.
    scores_whole_images: ClassVar[bool] = False

    @abstractmethod
    def open(self, request: ReadRequest[Any]) -> "Source":
        """Read one split. For a trained model, classes are matched to the model's by name."""

    @property
    def path(self) -> Path:
        """The absolute `data_path`. Raises SettingError if nothing is there."""
        if not (path := Path(self.data_path).expanduser().absolute()).exists():
            near = [other.name for other in path.parent.iterdir()] if path.parent.is_dir() else []
            guess = nearest(path.name, near)
            raise SettingError("data_path", f"{path} does not exist" + (f"; did you mean '{guess}'?" if guess else ""))
        return path

    def defaults(self, split: str) -> dict[str, object]:
        """Return the settings of a split whose section gives none."""
        return {}

    def trainer_defaults(self) -> dict[str, object]:
        """Return the keys of the trainer that suit this data better than those of plain classification."""
        return {}

    def metric_arguments(self) -> dict[str, object]:
        """Return facts of the data that a built-in metric gets, if it has a parameter of that name."""
        return {}

    def has_split(self, split: str) -> bool:
        """Tell whether `data_path` holds this split besides the training data."""
        return False

    def variant(self, transforms: Sequence[Transform]) -> Hashable:
        """Return a cache key for how the training transforms affect reading, such as the size of decoded images."""
        return None


class Source(ABC):
    """The items of one split, before any are held out, transformed or batched."""

    labels: NDArray[np.int64] | None = None  # each item's class
    label_flags: NDArray[np.bool_] | None = None  # or, if an item may have several labels, a row that marks them
    num_classes: int | None = None  # or the number of values to predict
    class_names: Sequence[str] = ()
    categories: tuple[int, ...] = ()  # how many codes each categorical input has
    texts: tuple[int, ...] = ()  # how many token ids each text column has, just before the categorical inputs
    preprocessor: Preprocessor | None = None  # that turns new raw data into such items
    fingerprints: NDArray[np.uint64] | None = None  # of images, which are equal for copies
    groups: Indices | None = None  # items with one number here stay in one split, as a patient's images or copies do
    survey: Survey | None = None  # of the raw images, if each item is an image file
    in_time_order = False  # then only earlier items may train what is scored on later ones
    objections: Sequence[SettingError] = ()  # flaws in the data that stop a new task, each with the key to change
    warnings: Sequence[str] = ()  # lesser flaws, for the log

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def digest(self) -> str:
        """A hash of the items, by which a resumed task notices that its data has changed."""

    @property
    def preprocessing(self) -> dict[str, Any]:
        """The preprocessor and the names of the classes, as a model stores them."""
        classes = {"classes": list(self.class_names)} if self.class_names else {}
        return classes | (to_stored(self.preprocessor) if self.preprocessor else {})

    def path(self, position: int) -> Path | None:
        """Return an item's file, if it has one of its own."""
        return None

    def name(self, position: int) -> str:
        """Return what to call an item before a user, such as its path below the dataset's folder."""
        return f"item {position + 1}"

    def everything(self) -> Positions:
        """Return the positions of all items."""
        return np.arange(len(self))

    def cut(self, positions: Positions, portion: float) -> tuple[Positions, Positions]:
        """Split the positions into floor(portion * n) and the rest, stratified by class and the same in every task.

        Groups stay whole. Smaller portions are subsets of larger ones, so no step validates on items that a smaller
        step trained on.
        """
        rows = np.sort(positions)
        labels = self.labels if len(self) and self.label_flags is None else self.label_flags
        own_labels, own_groups = (None if column is None else column[rows] for column in (labels, self.groups))
        is_first = first_part(len(rows), portion, own_labels, own_groups)
        return rows[is_first], rows[~is_first]

    def fingerprints_beside(self, other: "Source") -> NDArray[np.uint64] | None:
        """Return the `fingerprints`, in which an altered copy of one of `other`'s images has that image's."""
        return self.fingerprints

    def prepared(self, training: "Source", positions: Positions) -> "Source":
        """Return the items as networks get them, with any preprocessor fitted on these items of `training`."""
        return self

    def for_training(self, positions: Positions) -> tuple["Source", Positions]:
        """Return what an epoch over these items draws from, which may be several random crops of each."""
        return self, positions

    def in_own_units(self, values: Any) -> Any:
        """Return targets, or a model's outputs, without the scaling that `prepared` has given the targets."""
        return values


class RowSource(Source):
    """A source that reads any selection of its items at once, as one tensor."""

    targets: torch.Tensor

    def __len__(self) -> int:
        return len(self.targets)

    @abstractmethod
    def read(self, rows: torch.Tensor) -> torch.Tensor:
        """Return the inputs at these positions."""


class ImageSource(Source):
    """A source of images whose targets lie on them, as masks and boxes do. They are read singly, and then stacked."""

    draws = 0  # how many random numbers `item` needs
    is_decoded = True  # false if reading an item decodes its files

    @abstractmethod
    def item(self, position: int, uniform: Sequence[float] = ()) -> tuple[NDArray[np.uint8], NDArray[Any]]:
        """Return an image, of (row, column, channel), and its target."""

    @abstractmethod
    def stacked(self, targets: Sequence[NDArray[Any]], device: torch.device) -> Any:
        """Return a batch's targets in the form in which transforms move them."""

    @abstractmethod
    def finished(self, targets: Any) -> torch.Tensor:
        """Return a batch's transformed targets in the form that losses and metrics take."""


class ArraySource(RowSource):
    """A source whose inputs are all in one tensor."""

    def __init__(self, inputs: torch.Tensor, targets: torch.Tensor, num_classes: int | None = None) -> None:
        self.inputs, self.targets = _on_host(inputs), _on_host(targets)  # `near` puts them on the trial's own device
        self.labels = _class_labels(self.targets.numpy())
        self.num_classes = num_classes or _class_count(self.labels)
        self._on_device: dict[torch.device, tuple[torch.Tensor, torch.Tensor]] = {}

    def read(self, rows: torch.Tensor) -> torch.Tensor:
        return self.inputs.index_select(0, rows)

    def near(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """Return inputs and targets on the device, or on the CPU if they need over a quarter of a GPU's free memory."""
        if device not in self._on_device:
            fits = device.type != "cuda" or self.inputs.nbytes <= torch.cuda.mem_get_info(device)[0] // 4
            home = device if fits else self.inputs.device
            self._on_device[device] = self.inputs.to(home), self.targets.to(home)
        return self._on_device[device]

    @cached_property
    def digest(self) -> str:
        return digest_of((self.inputs, self.targets))


def array_source(
    inputs: torch.Tensor, targets: torch.Tensor, num_classes: int | None = None, class_names: Sequence[str] = ()
) -> ArraySource:
    """Return a source of arrays. If the inputs are bytes in the shape of images, its model will take image files."""
    source = ArraySource(inputs, targets, num_classes)
    if inputs.dtype == torch.uint8 and inputs.dim() == 4 and inputs.shape[1] in (1, 3):
        _, channels, rows, columns = inputs.shape
        classes = list(class_names or map(str, range(source.num_classes or 0))) if source.labels is not None else None
        source.preprocessor = ImagePreprocessor(Sizing(rows=rows, columns=columns), channels, classes)
    return source


class ItemSource(Source):
    """A source that asks a user's dataset for one item at a time."""

    def __init__(self, dataset: Any) -> None:
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise InputError(f"{type(dataset).__name__} needs __len__ and __getitem__ to be split and shuffled")
        self.dataset, self.preprocessor = dataset, own_preprocessor(dataset)
        if isinstance(classes := getattr(dataset, "classes", None), list | tuple):
            self.class_names = list(map(str, classes))

    def __len__(self) -> int:
        return len(self.dataset)

    @cached_property
    def contents(self) -> str:
        """A digest of the arrays and lists that the dataset holds."""
        held = getattr(self.dataset, "__dict__", {}).values()
        return digest_of([part for part in held if isinstance(part, list | tuple | np.ndarray | torch.Tensor)])

    @cached_property
    def labels(self) -> Indices | None:  # type: ignore[override]
        """Each item's class, from the dataset's `targets` or `labels`, or else from one pass over the items."""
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
            if (isinstance(self.dataset, GivenItems) and not self.dataset.needs_labels) or _label(
                self.dataset[0]
            ) is None:
                return None
            return _class_labels(np.array([_label(self.dataset[index]) for index in range(len(self))]))

    @cached_property
    def num_classes(self) -> int | None:  # type: ignore[override]
        """The count of classes that the dataset declares, or else the count that its labels show."""
        classes = getattr(self.dataset, "classes", None)
        declared = getattr(self.dataset, "num_classes", None) or (len(classes) if isinstance(classes, Sized) else None)
        return int(declared) if declared else _class_count(self.labels)

    @cached_property
    def digest(self) -> str:
        spaced = range(0, len(self), len(self) // DIGESTED_ITEMS + 1)
        with PrivateRandomness(0).active():
            return digest_of([len(self), self.labels if len(self) else None, *(self.dataset[i] for i in spaced)])


class BlockSource(Source):
    """A source of more rows than memory holds. It is read and split by ranges, so nothing in memory grows with it."""

    @abstractmethod
    def read_block(self, rows: range) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the inputs and the targets of consecutive rows."""

    def everything(self) -> Positions:
        return range(len(self))

    def cut(self, positions: Positions, portion: float) -> tuple[Positions, Positions]:
        first = int(len(positions) * portion + 1e-9)
        return positions[:first], positions[first:]


def hold_the_same(first: Source, second: Source) -> bool:
    """Tell whether two splits have the same items. Cheap checks come first, so items are read only if need be."""
    if len(first) != len(second):
        return False
    if isinstance(first, ItemSource) and isinstance(second, ItemSource) and first.contents != second.contents:
        return False
    return first.digest == second.digest


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach().cpu()
    return tensor.float() if tensor.dtype == torch.float64 else tensor


def _label(item: object) -> int | None:
    target = item[-1] if isinstance(item, tuple | list) else None
    if isinstance(target, torch.Tensor | np.ndarray | np.generic) and target.ndim == 0:
        target = target.item()
    return target if isinstance(target, int) else None


def _class_labels(targets: NDArray[Any]) -> Indices | None:
    return targets if targets.ndim == 1 and len(targets) and targets.dtype.kind in "iu" else None


def _class_count(labels: Indices | None) -> int | None:
    return None if labels is None else int(labels.max()) + 1
