"""Where a model errs on the test items: recall and precision by class, the confusions, and the worst mistakes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

from vega.report.item_results import ItemResults, Mistake
from vega.report.text import printable

_MOST_ROWS, _MOST_IN_A_MATRIX, _MOST_PAIRS, _MOST_LABELS_NAMED = 1000, 20, 30, 4


@dataclass(frozen=True)
class ClassRow:
    """How well one class or label is recognized."""

    name: str
    items: int
    predicted: int
    correct: int

    @property
    def recall(self) -> float | None:
        """The share of its items that are found, or None if it has no test item."""
        return self.correct / self.items if self.items else None

    @property
    def precision(self) -> float | None:
        """The share of the answers with this class that are right, or None if it is never the answer."""
        return self.correct / self.predicted if self.predicted else None


@dataclass(frozen=True)
class MistakeCard:
    """One of the worst mistakes, as it is shown."""

    name: str
    path: str
    true: str
    predicted: str
    probability: float
    thumbnail: str | None  # a JPEG file in base64


@dataclass(frozen=True, kw_only=True)
class ClassViews:
    """The tables of the report's section on mistakes."""

    has_labels: bool  # an item may have several, so there are no confusions
    count: int  # of classes
    wrong: int  # the items of a class that were not found
    rows: list[ClassRow]  # the lowest recall first
    matrix: list[tuple[ClassRow, list[int]]]  # each true class, with how often each class was the answer; or empty
    pairs: list[tuple[ClassRow, str, int]]  # in its place for many classes: the true class, the answer, and how often
    mistakes: list[MistakeCard]


def class_views(results: ItemResults) -> ClassViews:
    """Arrange a model's results on the test items for the page."""
    names = [printable(name) for name in results.classes]
    rows = [ClassRow(*row) for row in zip(names, results.support, results.predicted, results.correct, strict=True)]
    has_labels = results.target == "labels"
    matrix = [] if has_labels or len(rows) > _MOST_IN_A_MATRIX else _matrix(rows, results.confusions)
    commonest = [] if matrix else results.confusions[:_MOST_PAIRS]
    return ClassViews(
        has_labels=has_labels,
        count=len(rows),
        wrong=sum(results.support) - sum(results.correct),
        rows=sorted(rows, key=lambda row: (row.recall is None, row.recall or 0, row.precision or 0))[:_MOST_ROWS],
        matrix=matrix,
        pairs=[(rows[true], names[predicted], count) for true, predicted, count in commonest],
        mistakes=[_card(mistake, names) for mistake in results.mistakes],
    )


def _matrix(rows: list[ClassRow], confusions: Sequence[Sequence[int]]) -> list[tuple[ClassRow, list[int]]]:
    counts = [[row.correct if column == place else 0 for column in range(len(rows))] for place, row in enumerate(rows)]
    for true, predicted, count in confusions:
        counts[true][predicted] = count
    return list(zip(rows, counts, strict=True))


def _card(mistake: Mistake, names: list[str]) -> MistakeCard:
    def listed(numbers: Sequence[int]) -> str:
        further = len(numbers) - _MOST_LABELS_NAMED
        shown = ", ".join(names[number] for number in numbers[:_MOST_LABELS_NAMED]) or "no label"
        return f"{shown} and {further} more" if further > 0 else shown

    path = printable(mistake.name)
    answers = listed(mistake.true), listed(mistake.predicted)
    return MistakeCard(PurePath(path).name, path, *answers, mistake.probability, mistake.thumbnail)
