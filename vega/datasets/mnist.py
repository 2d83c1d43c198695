"""MNIST and Fashion-MNIST, from their idx files."""

import math
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from vega.datasets.base import ArrayDataset, data_folder, missing_data
from vega.errors import SettingError
from vega.storage.files import unzipped
from vega.storage.remote.transfers import download

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from vega.datasets.base import Arrays

_MAX_FILE_BYTES = 4 * 2**30
_UNSIGNED_BYTES = b"\0\0\x08"


@dataclass(frozen=True, kw_only=True)
class _IdxImages(ArrayDataset):
    data_path: str | None = None
    download: bool = False

    num_classes = 10
    folder: ClassVar[str]  # as torchvision names it
    installed_in: ClassVar[tuple[str, ...]] = ()
    url: ClassVar[str]
    checksums: ClassVar[dict[str, str]]

    def read(self, split: str) -> "Arrays":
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
        root = data_folder(self.data_path)
        installed = [Path(folder) for folder in self.installed_in if self.data_path is None]
        folders = [*installed, root, root / "raw", root / self.folder, root / self.folder / "raw"]
        # Some unpackers write a dot for the last hyphen but one, or put the file in a folder of its own name.
        spellings = [name, f"{name}.gz", name.replace("-idx", ".idx"), f"{name}/{name}"]
        for path in (folder / spelling for folder in folders for spelling in spellings):
            if path.is_file():
                return path
        if not self.download:
            raise missing_data(root, f"{name}[.gz], directly or in {self.folder}/raw")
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
    defaults: ClassVar[dict[str, Any]] = {
        "batch_size": 128,
        "transforms": [
            {"type": "RandomAffine", "degrees": 15, "translate": [0.1, 0.1], "scale": [0.9, 1.1], "shear": 0.1},
            {"type": "ToTensor"},
            {"type": "Normalize", "mean": [0.13066052], "std": [0.3081078]},
        ],
    }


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
    defaults: ClassVar[dict[str, Any]] = {
        "batch_size": 128,
        "transforms": [
            {"type": "RandomCrop", "padding": 1},
            {"type": "RandomHorizontalFlip"},
            {"type": "ToTensor"},
            {"type": "Normalize", "mean": [0.28604063], "std": [0.35302426]},
        ],
    }

    def class_names(self) -> list[str]:
        return [
            "T-shirt/top",
            "Trouser",
            "Pullover",
            "Dress",
            "Coat",
            "Sandal",
            "Shirt",
            "Sneaker",
            "Bag",
            "Ankle boot",
        ]


def _read_idx(path: Path, dimensions: int) -> "NDArray[np.uint8]":
    try:
        with path.open("rb") as raw:
            file = unzipped(raw)
            header = file.read(4 + 4 * dimensions)
            if len(header) < 4 + 4 * dimensions or header[:4] != _UNSIGNED_BYTES + bytes([dimensions]):
                raise ValueError(f"it is not an idx file of bytes in {dimensions} dimension(s)")
            shape = np.frombuffer(header[4:], ">u4").tolist()
            if not 0 < (size := math.prod(shape)) <= _MAX_FILE_BYTES:
                raise ValueError(f"its header gives the shape {shape}, which is empty or over 4 GiB")
            content = bytearray(file.read(size + 1))
            if len(content) != size:
                raise ValueError(f"it is {'cut short' if len(content) < size else 'too long'} for its shape {shape}")
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise SettingError("data_path", f"cannot read {path}: {error}") from error
    return np.frombuffer(content, np.uint8).reshape(shape)
