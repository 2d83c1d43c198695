"""CIFAR-10 and CIFAR-100, by A. Krizhevsky, from their "python version" files."""

import pickle
import shutil
import tarfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from vega.datasets.base import ArrayDataset, data_folder, missing_data
from vega.errors import SettingError
from vega.storage.files import atomic_write
from vega.storage.remote.transfers import download

if TYPE_CHECKING:
    from vega.datasets.base import Arrays


def _defaults(mean: list[float], std: list[float]) -> dict[str, Any]:
    transforms = [
        {"type": "RandomCrop", "size": 32, "padding": 4},
        {"type": "RandomHorizontalFlip"},
        {"type": "ToTensor"},
        {"type": "Normalize", "mean": mean, "std": std},
    ]
    return {"batch_size": 256, "transforms": transforms}


@dataclass(frozen=True, kw_only=True)
class _Cifar(ArrayDataset):
    data_path: str | None = None
    download: bool = False

    folder: ClassVar[str]
    files: ClassVar[dict[str, list[str]]]
    label_key: ClassVar[str]
    names_file: ClassVar[str]
    url: ClassVar[str]
    checksum: ClassVar[str]

    def read(self, split: str) -> "Arrays":
        folder = self._find(self.files[split])
        images, labels = zip(*(self._read_batch(folder / name) for name in self.files[split]), strict=True)
        return np.concatenate(images), np.concatenate(labels)

    def class_names(self) -> list[str]:
        try:
            with (self._find(self.files["train"]) / self.names_file).open("rb") as file:
                names = _ArraysOnly(file, encoding="latin1").load()[f"{self.label_key.removesuffix('s')}_names"]
        except Exception:  # training does without them, so copies often lack the file
            return []
        return list(map(str, names)) if len(names) == self.num_classes else []

    def _find(self, names: list[str]) -> Path:
        root = data_folder(self.data_path)
        for folder in (root / self.folder, root):
            if all((folder / name).is_file() for name in names):
                return folder
        if self.download:
            self._fetch(root)
            return root / self.folder
        missing = next(name for name in names if not (root / self.folder / name).is_file())
        raise missing_data(root, f"{self.folder}/{missing}")

    def _fetch(self, root: Path) -> None:
        archive = root / self.url.rpartition("/")[2]
        download(self.url, archive, self.checksum)
        (root / self.folder).mkdir(exist_ok=True)
        with tarfile.open(archive) as members:
            named = [self.names_file] * (f"{self.folder}/{self.names_file}" in members.getnames())
            for name in [*named, *self.files["train"], *self.files["test"]]:
                if member := members.extractfile(f"{self.folder}/{name}"):
                    with atomic_write(root / self.folder / name) as file:
                        shutil.copyfileobj(member, file)

    def _read_batch(self, path: Path) -> "Arrays":
        try:
            with path.open("rb") as file:
                stored = _ArraysOnly(file, encoding="latin1").load()
            batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in stored.items()}
            images, labels = np.asarray(batch["data"]), np.asarray(batch[self.label_key], np.int64)
            if images.dtype != np.uint8 or images.shape != (len(labels), 3 * 32 * 32):
                raise ValueError(f"it has {len(labels)} labels and {images.dtype} data of shape {images.shape}")
            if not 0 <= labels.min() <= labels.max() < self.num_classes:
                raise ValueError(f"its labels do not run from 0 to {self.num_classes - 1}")
        except Exception as error:  # a damaged pickle can raise anything
            reason = f"it has no entry {error}" if isinstance(error, KeyError) else error
            raise SettingError("data_path", f"{path} is not a {type(self).__name__} batch: {reason}") from error
        return images.reshape(-1, 3, 32, 32), labels


@dataclass(frozen=True, kw_only=True)
class Cifar10(_Cifar):
    """Colour images of 32 x 32 pixels in 10 classes."""

    num_classes = 10
    folder = "cifar-10-batches-py"
    files: ClassVar[dict[str, list[str]]] = {"train": [f"data_batch_{n}" for n in range(1, 6)], "test": ["test_batch"]}
    label_key = "labels"
    names_file = "batches.meta"
    url = "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz"
    checksum = "c58f30108f718f92721af3b95e74349a"
    defaults = _defaults([0.49139968, 0.48215827, 0.44653124], [0.24703233, 0.24348505, 0.26158768])


@dataclass(frozen=True, kw_only=True)
class Cifar100(_Cifar):
    """Colour images of 32 x 32 pixels in 100 classes."""

    num_classes = 100
    folder = "cifar-100-python"
    files: ClassVar[dict[str, list[str]]] = {"train": ["train"], "test": ["test"]}
    label_key = "fine_labels"
    names_file = "meta"
    url = "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz"
    checksum = "eb9058c3a382ffc7106e4002c42a8d85"
    defaults = _defaults([0.50707519, 0.48654887, 0.44091785], [0.26733428, 0.25643846, 0.27615049])


class _ArraysOnly(pickle.Unpickler):
    """Refuses every global but the few that rebuild a NumPy array, so that a file cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in _NUMPY_BUILDERS:
            return _NUMPY_BUILDERS[name]
        if (module, name) == ("_codecs", "encode"):
            return lambda text, encoding: text.encode("latin1")
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}, and only plain arrays are read")


def _numeric_dtype(code: str, *flags: Any) -> "np.dtype[Any]":
    dtype = np.dtype(code, *map(bool, flags))
    if dtype.kind not in "iuf":
        raise pickle.UnpicklingError(f"it holds an array of {dtype}, not of numbers")
    return dtype


_NUMPY_BUILDERS: dict[str, Any] = {
    "ndarray": None,  # only ever an argument of _reconstruct
    "dtype": _numeric_dtype,
    "_reconstruct": lambda *arguments: np.empty(0, np.uint8),
    "_frombuffer": lambda data, dtype, shape, order: np.frombuffer(data, dtype).reshape(shape, order=order),
    "scalar": lambda dtype, data: np.frombuffer(data, dtype)[0],
}
