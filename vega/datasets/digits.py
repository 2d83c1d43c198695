"""The handwritten digits that ship with scikit-learn, by E. Alpaydin and C. Kaynak."""

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from vega.datasets.base import ArrayDataset

if TYPE_CHECKING:
    from vega.datasets.base import Arrays

_DARKEST = 16


class Digits(ArrayDataset):
    """1,797 handwritten digits of 8 x 8 pixels. Needs no path; a fixed fifth is the test split."""

    splits = ("train",)
    num_classes = 10
    defaults: ClassVar[dict[str, Any]] = {
        "batch_size": 32,
        "transforms": [{"type": "ToTensor"}, {"type": "Normalize", "mean": [0.3053], "std": [0.376]}],
    }

    def read(self, split: str) -> "Arrays":
        table = _table()
        images = np.rint(table[:, :-1] * 255 / _DARKEST).astype(np.uint8).reshape(-1, 1, 8, 8)
        return images, table[:, -1].astype(np.int64)


def _table() -> Any:
    # Importing scikit-learn would cost every worker a second, so try its data file first.
    package = importlib.util.find_spec("sklearn")
    if package and (path := Path(package.origin or "").parent / "datasets/data/digits.csv.gz").is_file():
        return np.loadtxt(path, delimiter=",")
    from sklearn.datasets import load_digits

    return np.column_stack(load_digits(return_X_y=True))
