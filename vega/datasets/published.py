"""The published datasets that are small enough to read whole: Digits, MNIST, Fashion-MNIST and the CIFARs.

Digits is by E. Alpaydin and C. Kaynak and ships with scikit-learn. CIFAR-10 and CIFAR-100 are by A. Krizhevsky, and
are read from their "python version" files.
"""

import importlib.util
import math
import pickle
import shutil
import tarfile
import zlib
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from vega.datasets.base import ArrayDataset
from vega.errors import SettingError
from vega.storage.cache import cache_folder
from vega.storage.files import atomic_write, unzipped
from vega.storage.remote.transfers import download

Arrays = tuple[NDArray[np.uint8], NDArray[np.int64]]
_DARKEST = 16  # of a pixel of Digits
_MAX_FILE_BYTES = 4 * 2**30
_UNSIGNED_BYTES = b"\0\0\x08"
_FLIP = {"type": "RandomHorizontalFlip"}
_MNIST_AFFINE = {"type": "RandomAffine", "degrees": 15, "translate": [0.1, 0.1], "scale": [0.9, 1.1], "shear": 0.1}


def _defaults(batch_size: int, *augmentation: object, mean: list[float], std: list[float]) -> dict[str, object]:
    scaling = [{"type": "ToTensor"}, {"type": "Normalize", "mean": mean, "std": std}]
    return {"batch_size": batch_size, "transforms": [*augmentation, *scaling]}


class Digits(ArrayDataset):
    """1,797 handwritten digits of 8 x 8 pixels. Needs no path; a fixed fifth is the test split."""

    splits = ("train",)
    num_classes = 10
    defaults = _defaults(32, mean=[0.3053], std=[0.376])

    def read(self, split: str) -> Arrays:
        table = _digits_table()
        images = np.rint(table[:, :-1] * 255 / _DARKEST).astype(np.uint8).reshape(-1, 1, 8, 8)
        return images, table[:, -1].astype(np.int64)


def _digits_table() -> NDArray[np.float64]:
    # Importing scikit-learn would cost every worker a second, so try its data file first.
    package = importlib.util.find_spec("sklearn")
    if package and (path := Path(package.origin or "").parent / "datasets/data/digits.csv.gz").is_file():
        return np.loadtxt(path, delimiter=",")
    from sklearn.datasets import load_digits

    return np.column_stack(load_digits(return_X_y=True))


@dataclass(frozen=True, kw_only=True)
class _Downloadable(ArrayDataset):
    """A dataset whose files lie in `data_path` or in the cache, and are fetched only if `download` allows."""

    data_path: str | None = None
    download: bool = False

    @property
    def _root(self) -> Path:
        return cache_folder() if self.data_path is None else Path(self.data_path).absolute()

    def _missing(self, file: str) -> SettingError:
        fault = f"{self._root} has no {file}" if self._root.is_dir() else f"there is no folder {self._root}"
        return SettingError("data_path", f"{fault}; give the right path, or set `download: true`")


class _IdxImages(_Downloadable):
    """Reads the idx files in which the MNISTs are published."""

    num_classes = 10
    folder: ClassVar[str]  # as torchvision names it
    installed_in: ClassVar[tuple[str, ...]] = ()
    url: ClassVar[str]
    checksums: ClassVar[dict[str, str]]

    def read(self, split: str) -> Arrays:
        prefix = "train" if split == "train" else "t10k"
        image_file, label_file = self._find(f"{prefix}-images-idx3-ubyte"), self._find(f"{prefix}-labels-idx1-ubyte")
        images, labels = _read_idx(image_file, 3), _read_idx(label_file, 1)
        if len(images) != len(labels):
            counts = f"{image_file} has {len(images)} images, but {label_file.name} has {len(labels)} labels"
            raise SettingError("data_path", counts)
        if labels.max() >= self.num_classes:
            raise SettingError("data_path", f"{label_file} has the label {labels.max()}; labels run from 0 to 9")
        return images[:, None], labels.astype(np.int64)

    def _find(self, name: str) -> Path:
        root = self._root
        installed = [Path(folder) for folder in self.installed_in if self.data_path is None]
        folders = [*installed, root, root / "raw", root / self.folder, root / self.folder / "raw"]
        # Some unpackers write a dot for the last hyphen but one, or put the file in a folder of its own name.
        spellings = [name, f"{name}.gz", name.replace("-idx", ".idx"), f"{name}/{name}"]
        for path in (folder / spelling for folder in folders for spelling in spellings):
            if path.is_file():
                return path
        if not self.download:
            raise self._missing(f"{name}[.gz], directly or in {self.folder}/raw")
        target = folders[-1] / f"{name}.gz"
        download(self.url + target.name, target, self.checksums[name])
        return target


@dataclass(frozen=True, kw_only=True)
class Mnist(_IdxImages):
    """Handwritten digits of 28 x 28 pixels, by Y. LeCun, C. Cortes and C. Burges."""

    folder = "MNIST"
    url = "https://ossci-datasets.s3.amazonaws.com/mnist/"
    checksums: ClassVar[dict[str, str]] = {
        "train-images-idx3-ubyte": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "train-labels-idx1-ubyte": "d53e105ee54ea40749a09fcbcd1e9432",
        "t10k-images-idx3-ubyte": "9fb629c4189551a2d022fa330f9573f3",
        "t10k-labels-idx1-ubyte": "ec29112dd5afa0611ce80d1b7f02629c",
    }
    defaults = _defaults(128, _MNIST_AFFINE, mean=[0.13066052], std=[0.3081078])


@dataclass(frozen=True, kw_only=True)
class FashionMnist(_IdxImages):
    """Clothes in 28 x 28 pixels, by H. Xiao, K. Rasul and R. Vollgraf of Zalando Research."""

    folder = "FashionMNIST"
    installed_in = ("/usr/share/datasets/fashion-mnist",)  # by Debian's and Ubuntu's dataset-fashion-mnist
    url = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"
    checksums: ClassVar[dict[str, str]] = {
        "train-images-idx3-ubyte": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "train-labels-idx1-ubyte": "25c81989df183df01b3e8a0aad5dffbe",
        "t10k-images-idx3-ubyte": "bef4ecab320f06d8554ea6380940ec79",
        "t10k-labels-idx1-ubyte": "bb300cfdad3c16e7a12a480ee83cd310",
    }
    defaults = _defaults(128, {"type": "RandomCrop", "padding": 1}, _FLIP, mean=[0.28604063], std=[0.35302426])

    def class_names(self) -> list[str]:
        return "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot".split(",")  # noqa: SIM905


def _read_idx(path: Path, dimensions: int) -> NDArray[np.uint8]:
    try:
        facts = path.stat()
        return _unpacked_idx(path, (facts.st_ino, facts.st_size, facts.st_ctime_ns), dimensions).copy()
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise SettingError("data_path", f"cannot read {path}: {error}") from error


@lru_cache(maxsize=4)  # a run reads its four files for each step's check and forecast, and unzipping them is slow
def _unpacked_idx(path: Path, version: object, dimensions: int) -> NDArray[np.uint8]:
    with path.open("rb") as raw:
        file = unzipped(raw)
        header = file.read(4 + 4 * dimensions)
        if len(header) < 4 + 4 * dimensions or header[:4] != _UNSIGNED_BYTES + bytes([dimensions]):
            raise ValueError(f"it is not an idx file of bytes in {dimensions} dimension(s)")
        shape = np.frombuffer(header[4:], ">u4").tolist()
        if not 0 < (size := math.prod(shape)) <= _MAX_FILE_BYTES:
            raise ValueError(f"its header gives the shape {shape}, which is empty or over 4 GiB")
        if len(content := file.read(size + 1)) != size:
            raise ValueError(f"it is {'cut short' if len(content) < size else 'too long'} for its shape {shape}")
        return np.frombuffer(content, np.uint8).reshape(shape)


def _cifar_defaults(mean: list[float], std: list[float]) -> dict[str, object]:
    return _defaults(256, {"type": "RandomCrop", "size": 32, "padding": 4}, _FLIP, mean=mean, std=std)


class _Cifar(_Downloadable):
    """Reads the pickled batches in which the CIFARs are published."""

    folder: ClassVar[str]
    files: ClassVar[dict[str, list[str]]]
    label_key: ClassVar[str]
    names_file: ClassVar[str]
    url: ClassVar[str]
    checksum: ClassVar[str]

    def read(self, split: str) -> Arrays:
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
        root = self._root
        for folder in (root / self.folder, root):
            if all((folder / name).is_file() for name in names):
                return folder
        if self.download:
            self._fetch(root)
            return root / self.folder
        missing = next(name for name in names if not (root / self.folder / name).is_file())
        raise self._missing(f"{self.folder}/{missing}")

    def _fetch(self, root: Path) -> None:
        archive = root / self.url.rpartition("/")[2]
        download(self.url, archive, self.checksum)
        (root / self.folder).mkdir(exist_ok=True)
        with tarfile.open(archive) as members:
            named = [self.names_file] if f"{self.folder}/{self.names_file}" in members.getnames() else []
            for name in [*named, *self.files["train"], *self.files["test"]]:
                if member := members.extractfile(f"{self.folder}/{name}"):
                    with atomic_write(root / self.folder / name) as file:
                        shutil.copyfileobj(member, file)

    def _read_batch(self, path: Path) -> Arrays:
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
    """Color images of 32 x 32 pixels in 10 classes."""

    num_classes = 10
    folder = "cifar-10-batches-py"
    files: ClassVar[dict[str, list[str]]] = {"train": [f"data_batch_{n}" for n in range(1, 6)], "test": ["test_batch"]}
    label_key = "labels"
    names_file = "batches.meta"
    url = "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz"
    checksum = "c58f30108f718f92721af3b95e74349a"
    defaults = _cifar_defaults([0.49139968, 0.48215827, 0.44653124], [0.24703233, 0.24348505, 0.26158768])


@dataclass(frozen=True, kw_only=True)
class Cifar100(_Cifar):
    """Color images of 32 x 32 pixels in 100 classes."""

    num_classes = 100
    folder = "cifar-100-python"
    files: ClassVar[dict[str, list[str]]] = {"train": ["train"], "test": ["test"]}
    label_key = "fine_labels"
    names_file = "meta"
    url = "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz"
    checksum = "eb9058c3a382ffc7106e4002c42a8d85"
    defaults = _cifar_defaults([0.50707519, 0.48654887, 0.44091785], [0.26733428, 0.25643846, 0.27615049])


class _ArraysOnly(pickle.Unpickler):
    """An unpickler that allows only the globals that rebuild a NumPy array, so that a file cannot run code."""

    def find_class(self, module: str, name: str) -> object:
        if module.partition(".")[0] == "numpy" and name in _NUMPY_BUILDERS:
            return _NUMPY_BUILDERS[name]
        if (module, name) == ("_codecs", "encode"):
            return lambda text, encoding: text.encode("latin1")
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}, and only plain arrays are read")


def _numeric_dtype(code: str, *flags: object) -> "np.dtype[np.generic]":
    dtype = np.dtype(code, *map(bool, flags))
    if dtype.kind not in "iuf":
        raise pickle.UnpicklingError(f"it holds an array of {dtype}, not of numbers")
    return dtype


_NUMPY_BUILDERS: dict[str, object] = {
    "ndarray": None,  # only ever an argument of _reconstruct
    "dtype": _numeric_dtype,
    "_reconstruct": lambda *arguments: np.empty(0, np.uint8),
    "_frombuffer": lambda data, dtype, shape, order: np.frombuffer(data, dtype).reshape(shape, order=order),
    "scalar": lambda dtype, data: np.frombuffer(data, dtype)[0],
}
