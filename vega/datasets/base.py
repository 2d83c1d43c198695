"""The two kinds of data set that we know by their base class. Any other torch `Dataset` works too."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from vega.config.attributes import Config, private_config
from vega.errors import SettingError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Arrays = tuple[NDArray[Any], NDArray[Any]]


class ArrayDataset(ABC):
    """A built-in data set that is read whole: uint8 images (item, channel, row, column) and integer labels."""

    splits: ClassVar[tuple[str, ...]] = ("train", "test")
    num_classes: ClassVar[int]
    defaults: ClassVar[dict[str, Any]]  # the training split's settings, where the file gives none

    @abstractmethod
    def read(self, split: str) -> "Arrays": ...


def data_folder(data_path: str | None) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "vega-nas" if data_path is None else Path(data_path).absolute()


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
        self.args = Config(declared_settings(type(self), mode), own)
        self.transforms: Callable[[Any], Any] = _unchanged

    def dataset_init(self) -> None:
        """Hook that runs once `args` and `mode` are set."""


def declared_settings(dataset: type[Dataset], split: str) -> dict[str, Any]:
    config = private_config(dataset.config)
    return {**(config.get("common") or {}), **(config.get(split) or {})}


def _unchanged(item: Any) -> Any:
    return item
