"""The kinds of data set that we know by their base class. Any other torch `Dataset` works too.

Which way of preparing images and tables a task uses.

A model only works on data that is prepared as its training data was. So a task keeps the way with which it began, in
`general.data_preparation`, and a model of images stores it as the `version` of its preprocessing.

Version 1 keeps the middle square of a long image, takes 65535 for the white of every 16-bit image, lays every
transparent image on white, scores twins, and takes nothing from the configuration of pretrained weights. In a table,
it takes a column with a slip such as `05` for categories, keeps spellings such as `yes` and `yes.` apart, and reads a
row of dashes as missing values.
"""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from vega.config.attributes import Config, private_config
from vega.config.diagnostics import nearest
from vega.config.node import Node
from vega.errors import SettingError
from vega.registry import ClassFactory, ClassType
from vega.registry.scope import running_scope
from vega.storage.cache import cache_folder

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from vega.datasets.sources import Source
    from vega.problems.base import ProblemType

    Arrays = tuple[NDArray[Any], NDArray[Any]]

SPLITS = ("train", "val", "test")
Preprocessing = Mapping[str, Any]  # as a model stores it under `fitted_to.preprocessing`
FIRST, LATEST = 1, 2


class ArrayDataset(ABC):
    """A built-in data set that is read whole: uint8 images (item, channel, row, column) and integer labels."""

    splits: ClassVar[tuple[str, ...]] = ("train", "test")
    num_classes: ClassVar[int]
    targets: ClassVar[tuple[str, ...]] = ("class",)
    defaults: ClassVar[dict[str, Any]]  # the training split's settings, where the file gives none

    @abstractmethod
    def read(self, split: str) -> "Arrays": ...

    def class_names(self) -> Sequence[str]:
        """Empty where the classes are known by their numbers."""
        return ()


@dataclass(frozen=True, kw_only=True)
class FileDataset(ABC):
    """A built-in reader of the user's own files. Only they tell which splits there are."""

    data_path: str

    kind: ClassVar[str] = "images"  # as its preprocessing calls itself
    targets: ClassVar[tuple[str, ...]] = ("class",)  # the values of `ProblemType.target` that it can deliver

    @property
    def path(self) -> Path:
        if not (path := Path(self.data_path).expanduser().absolute()).exists():
            near = [other.name for other in path.parent.iterdir()] if path.parent.is_dir() else []
            guess = nearest(path.name, near)
            raise SettingError("data_path", f"{path} does not exist" + (f"; did you mean '{guess}'?" if guess else ""))
        return path

    def defaults(self, split: str) -> dict[str, Any]:
        """Return a split's settings, where the file gives none."""
        return {}

    def trainer_defaults(self) -> dict[str, Any]:
        return {}

    def has_split(self, split: str) -> bool:
        """Tell whether `data_path` holds this split beside the training data."""
        return False

    def variant(self, transforms: Sequence[Any]) -> Any:
        """Return whatever of the training transforms decides how the data is read."""
        return None

    @abstractmethod
    def open(
        self, split: str, variant: Any, training: "Source | None", fitted: Preprocessing, problem: "ProblemType"
    ) -> "Source":
        """Read one split. `training` is None when that is the split to open.

        `fitted` is the preprocessing of the trained model that this data is for, or empty if there is none. It is
        then applied as it is, with its classes matched by name, and nothing is fitted again.
        """


def data_folder(data_path: str | None) -> Path:
    return cache_folder() if data_path is None else Path(data_path).absolute()


def missing_data(folder: Path, file: str) -> SettingError:
    problem = f"{folder} has no {file}" if folder.is_dir() else f"there is no folder {folder}"
    return SettingError("data_path", f"{problem}; give the right path, or set `download: true`")


class Dataset:
    """Base for data sets written for Vega: define `__len__` and `__getitem__`, and apply `self.transforms` there."""

    config: Any = None
    args: Config
    collate_fn: Callable[[list[Any]], Any] | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> "Dataset":
        # Here, not in __init__, since a subclass may read `args` before it calls super().__init__.
        dataset = super().__new__(cls)
        dataset._configure(kwargs.get("mode", "train"), kwargs)
        return dataset

    def __init__(self, hps: Mapping[str, Any] | None = None, mode: str = "train", **kwargs: Any) -> None:
        self.args = Config(self.args, hps or {})
        self.dataset_init()

    def _configure(self, mode: str, settings: Mapping[str, Any]) -> None:
        self.config = private_config(type(self).config)
        self.mode = mode
        self.train = mode == "train"
        own = {key: value for key, value in settings.items() if key not in ("mode", "hps")}
        self.args = Config(declared_settings(type(self), mode), _steps_settings(type(self), mode), own)
        self.transforms: Callable[..., Any] = _unchanged

    @property
    def loader(self) -> Any:
        """For use outside a pipeline, which makes its own."""
        return vars(self).get("loader") or importlib.import_module("vega.compat.models").Adapter(self).loader

    @loader.setter
    def loader(self, own: Any) -> None:
        vars(self)["loader"] = own

    def dataset_init(self) -> None:
        """Hook that runs once `args` and `mode` are set."""


def declared_settings(dataset: type[Dataset], split: str) -> dict[str, Any]:
    config = private_config(dataset.config)
    return {**(config.get("common") or {}), **(config.get(split) or {})}


def _steps_settings(dataset: type[Dataset], split: str) -> dict[str, Any]:
    """Those of the running step, if this is its data set."""
    scope = running_scope()
    section = Node.of(scope.section.get("dataset") if scope else None)
    name = section["type"].as_text
    if not (
        ClassFactory.is_exists(ClassType.DATASET, name) and ClassFactory.get_cls(ClassType.DATASET, name) is dataset
    ):
        return {}
    return Config(
        section.without("type", "common", *SPLITS).plain(), *(section[k].plain() or {} for k in ("common", split))
    )


def _unchanged(item: Any, *targets: Any) -> Any:
    return (item, *targets) if targets else item


def data_preparation() -> int:
    """Return the version of the running task. Outside a task it is the latest."""
    scope = running_scope()
    return int(getattr(scope and scope.general, "data_preparation", LATEST))
