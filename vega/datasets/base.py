"""The base classes of datasets, and the names of the splits. Any other torch `Dataset` works too."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from vega.config.attributes import Config, private_config
from vega.config.node import Node
from vega.registry import ClassFactory, ClassType
from vega.registry.scope import running_scope

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

SPLITS = ("train", "val", "test")
FIRST, LATEST = 1, 2  # versions of the data preparation
_SPLIT_WORDS = {"train": "train|training", "val": "val|valid|validation|dev|eval", "test": "test|testing"}


class Dataset:
    """Base for a user's dataset: define `__len__` and `__getitem__`, and apply `self.transforms` in the latter."""

    config: Any = None
    args: Config
    collate_fn: Callable[[list[Any]], Any] | None = None

    def __new__(cls, *args: object, **kwargs: Any) -> "Dataset":
        # Here, not in __init__, since a subclass may read `args` before it calls super().__init__.
        dataset = super().__new__(cls)
        dataset._configure(kwargs.get("mode", "train"), kwargs)
        return dataset

    def __init__(self, hps: Mapping[str, Any] | None = None, mode: str = "train", **kwargs: object) -> None:
        self.args = Config(self.args, hps or {})
        self.dataset_init()

    def _configure(self, mode: str, settings: Mapping[str, object]) -> None:
        self.config = private_config(type(self).config)
        self.mode = mode
        self.train = mode == "train"
        own = {key: value for key, value in settings.items() if key not in ("mode", "hps")}
        self.args = Config(declared_settings(type(self), mode), _running_steps_settings(type(self), mode), own)
        self.transforms: Callable[..., Any] = _unchanged

    @property
    def loader(self) -> Any:
        """A torch `DataLoader` over this dataset, for use outside a pipeline, which makes loaders of its own."""
        from vega.datasets.items import standalone_loader  # torch is slow to import

        return vars(self).get("loader") or standalone_loader(self)

    @loader.setter
    def loader(self, own: object) -> None:
        vars(self)["loader"] = own

    def dataset_init(self) -> None:
        """Override this to load the data. It runs once `args` and `mode` are set."""


class ArrayDataset(ABC):
    """A built-in dataset that is read whole: uint8 images (item, channel, row, column) and integer labels."""

    splits: ClassVar[tuple[str, ...]] = ("train", "test")
    num_classes: ClassVar[int]
    targets: ClassVar[tuple[str, ...]] = ("class",)  # the values of `ProblemType.target` that it can serve
    defaults: ClassVar[dict[str, Any]]  # the training split's settings, where the file gives none

    @abstractmethod
    def read(self, split: str) -> "tuple[NDArray[np.uint8], NDArray[np.int64]]":
        """Return the images and the labels of one split."""

    def class_names(self) -> Sequence[str]:
        """Return the names of the classes, or nothing if they are known only by their numbers."""
        return ()


def names_split(name: str, split: str) -> bool:
    """Tell whether a file's or folder's name has a word for this split, as `seg_train` has and `latest` has not."""
    return any(re.fullmatch(f"({_SPLIT_WORDS[split]})(set|data)?", word) for word in re.findall("[a-z]+", name.lower()))


def data_preparation() -> int:
    """Return the version of the data preparation rules that the running task uses. Outside a task it is the latest.

    A model only works on data that is prepared as its training data was. So a task keeps the version with which it
    began, in `general.data_preparation`, and a model of images stores it as the `version` of its preprocessing.

    Version 1 keeps the middle square of a long image, takes 65535 for the white of every 16-bit image, lays every
    transparent image on white, scores duplicates, and takes nothing from the configuration of pretrained weights. In
    a table, it takes a column with a typo such as `05` for categories, keeps spellings such as `yes` and `yes.` apart,
    and reads a row of dashes as missing values.
    """
    scope = running_scope()
    return int(getattr(scope.general, "data_preparation", LATEST)) if scope else LATEST


def declared_settings(dataset: type[Dataset], split: str) -> dict[str, Any]:
    """Return the settings that a dataset's `config` class gives for one split."""
    config = private_config(dataset.config)
    return {**(config.get("common") or {}), **(config.get(split) or {})}


def _running_steps_settings(dataset: type[Dataset], split: str) -> dict[str, Any]:
    """Return a split's settings from the running step's `dataset` section, if that names this dataset."""
    scope = running_scope()
    section = Node.of(scope.section.get("dataset") if scope else None)
    registered = ClassType.DATASET, section["type"].as_text
    if not ClassFactory.is_exists(*registered) or ClassFactory.get_cls(*registered) is not dataset:
        return {}
    loose = section.without("type", "common", *SPLITS)
    return Config(loose.plain(), section["common"].plain() or {}, section[split].plain() or {})


def _unchanged(item: object, *targets: object) -> object:
    return (item, *targets) if targets else item
