"""A plug-in: the first 10,000 of Fashion-MNIST's training images, the next 2,000 to validate, and its test images."""

from dataclasses import dataclass

from vega import ClassFactory, ClassType
from vega.datasets.published import FashionMnist


@ClassFactory.register(ClassType.DATASET)
@dataclass(frozen=True, kw_only=True)
class FashionPart(FashionMnist):
    splits = ("train", "val", "test")

    def read(self, split):
        images, labels = super().read("test" if split == "test" else "train")
        rows = {"train": slice(10_000), "val": slice(10_000, 12_000), "test": slice(None)}[split]
        return images[rows], labels[rows]
