"""A model's results on the single items of its test split, as a trial stores them for the report."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from vega.storage.files import write_text


@dataclass(frozen=True)
class Item:
    """One test item's true and predicted classes or labels, by their numbers."""

    name: str
    true: list[int]
    predicted: list[int]
    probabilities: list[float]  # of the predicted class, or of each label


@dataclass(frozen=True)
class Mistake:
    """A test item that the model got wrong with great confidence."""

    name: str
    true: list[int]
    predicted: list[int]
    probability: float  # of the predicted class, or of the most confident wrong answer about a label
    thumbnail: str | None  # a JPEG in base64, if the item is an image


@dataclass(frozen=True, kw_only=True)
class ItemResults:
    """Counts for each class or label over the whole test split, with the worst mistakes and a sample of the items."""

    target: Literal["class", "labels"]
    items: int
    classes: list[str]
    support: list[int]  # how many items have each class
    predicted: list[int]
    correct: list[int]
    confusions: list[list[int]]  # [true, predicted, count] for the most frequent pairs of different classes
    mistakes: list[Mistake]  # the worst first
    sample: list[Item]  # evenly spaced

    def write(self, path: Path) -> None:
        """Store these results as JSON."""
        write_text(path, json.dumps(self, default=vars, separators=(",", ":")))


@dataclass(frozen=True)
class ClassFigures:
    """How well a dense model does on one class, and the color in which the pictures show that class."""

    name: str
    color: str
    figures: list[float | None]  # shares from 0 to 1, or None where the test images cannot tell


@dataclass(frozen=True)
class Picture:
    """A test image with a dense model's prediction drawn over it."""

    name: str
    caption: str
    jpeg: str  # in base64


@dataclass(frozen=True, kw_only=True)
class ImageResults:
    """What takes the place of `ItemResults` for segmentation, detection and super-resolution."""

    items: int
    columns: list[str]  # the heading of each of a class's figures
    classes: list[ClassFigures]
    panels: str  # a sentence on what the pictures show
    worst: list[Picture]  # the worst first

    def write(self, path: Path) -> None:
        """Store these results as JSON."""
        write_text(path, json.dumps(self, default=vars, separators=(",", ":")))


def item_results_name(trial: int | str) -> str:
    """Return the name of the file, beside a trial's weights, that holds its results on the test items."""
    return f"test_items_{trial}.json"


def read_item_results(folder: Path, trial: int | str) -> ItemResults | ImageResults | None:
    """Return the results that a trial has stored in a folder, or None if there are none that can be read."""
    try:
        stored = json.loads((folder / item_results_name(trial)).read_bytes())
        if "worst" in stored:
            worst = [Picture(**entry) for entry in stored.pop("worst")]
            classes = [ClassFigures(**entry) for entry in stored.pop("classes")]
            return ImageResults(**stored, classes=classes, worst=worst)
        mistakes = [Mistake(**entry) for entry in stored.pop("mistakes")]
        sample = [Item(**entry) for entry in stored.pop("sample")]
        return ItemResults(**stored, mistakes=mistakes, sample=sample)
    except (OSError, ValueError, TypeError, KeyError, AttributeError):  # a report must not fail for a damaged extra
        return None
