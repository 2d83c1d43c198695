"""The dataset `ImageTable`, whose images and targets are listed in a table."""

from dataclasses import dataclass

from vega.datasets.images.decoding import ImagePreprocessor
from vega.datasets.images.files import ImageFiles, ImageRequest
from vega.datasets.images.folders import ClassificationDataset
from vega.datasets.images.table_listing import TableColumns, list_table
from vega.datasets.sources import Source
from vega.errors import SettingError


@dataclass(frozen=True, kw_only=True)
class ImageTable(TableColumns, ClassificationDataset):
    """A table with a column of image paths or ids. Its `target` is a class, several labels or a number."""

    targets = ("class", "quantity", "labels")

    def has_split(self, split: str) -> bool:
        return False

    def open(self, request: ImageRequest) -> Source:
        kind = request.problem.target
        if request.trained and bool(request.trained.classes) == (kind == "quantity"):
            learned = "classes or labels" if request.trained.classes else "a number; add `problem: regression`"
            raise SettingError("problem", f"the model was trained to predict {learned}")
        known = request.training.preprocessor if request.training else request.trained
        classes = known.classes if isinstance(known, ImagePreprocessor) else None
        files = list_table(self.path, self, kind, classes or (), request.split)
        return ImageFiles(files, request, self.channels).opened(self.cached)
