"""Gathering a model's results on the single items of its test split, in memory that does not grow with the split."""

import base64
import heapq
import io
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from vega.datasets.dense.source import DenseSource
from vega.datasets.sources import RowSource
from vega.datasets.splits import Split
from vega.problems.base import ProblemType, Target
from vega.report.item_results import Item, ItemResults, Mistake, item_results_name
from vega.trainer.batches import class_scores, main_output
from vega.trainer.dense.pictures import PictureRecorder, picture_recorder

_MOST_MISTAKES = 24
_MOST_CONFUSIONS = 10_000
_MOST_SAMPLED_ITEMS, _MOST_SAMPLED_PROBABILITIES = 5000, 100_000
_THUMBNAIL_SIDE = 96
_DECIMALS = 4
_ITEM_BYTES, _PROBABILITY_BYTES = 65, 8  # in the file

_Answer = tuple[list[int], list[int], list[float]]  # an item's true and predicted classes, and probabilities


def item_recorder(split: Split, problem: ProblemType) -> "ItemRecorder | PictureRecorder":
    """Return what gathers a model's results on the items of its test split."""
    is_ours = isinstance(split.parts[0].source, DenseSource)
    return picture_recorder(split.parts[0], problem) if is_ours else ItemRecorder(split, problem)


class ItemRecorder:
    """Watches the batches of a split as they are scored, in their order, and stores `ItemResults`.

    It stores nothing for quantities, or if the outputs are not one score for each class or label.
    """

    def __init__(self, split: Split, problem: ProblemType) -> None:
        (self._part,) = split.parts
        self._has_labels, self._applies = problem.target == "labels", problem.target in ("class", "labels")
        self._items = 0
        self._counts: NDArray[np.int64] | None = None  # rows of true, predicted and correct, by class
        self._confusions: Counter[tuple[int, int]] = Counter()
        self._mistakes: list[tuple[float, int, _Answer]] = []  # a heap by margin, then by position negated
        self._sample: list[tuple[int, _Answer]] = []

    def __call__(self, output: object, target: object) -> None:
        arrays = self._as_arrays(output, target) if self._applies else None
        if arrays is None:
            self._applies = False
            return
        scores, true = arrays
        if self._has_labels:
            chosen, probabilities = scores > 0, np.exp(-np.logaddexp(0, -scores))
            margins = np.where(chosen != true, np.abs(scores), -1).max(1)
        else:
            chosen = np.arange(scores.shape[1]) == scores.argmax(1)[:, None]
            probabilities = 1 / np.exp(scores - scores[chosen][:, None]).sum(1, keepdims=True)
            is_wrong = ~true[chosen]
            margins = np.where(is_wrong, scores[chosen] - scores[true], -1)
            pairs = true[is_wrong].argmax(1).tolist(), chosen[is_wrong].argmax(1).tolist()
            self._confusions.update(zip(*pairs, strict=True))
        counts = np.stack([true.sum(0), chosen.sum(0), (true & chosen).sum(0)])
        self._counts = counts if self._counts is None else self._counts + counts

        def answer(row: int) -> _Answer:
            rounded = probabilities[row].astype(float).round(_DECIMALS).tolist()
            return true[row].nonzero()[0].tolist(), chosen[row].nonzero()[0].tolist(), rounded

        least = self._mistakes[0][0] if len(self._mistakes) == _MOST_MISTAKES else 0
        for row in np.flatnonzero(margins >= least).tolist():
            heapq.heappush(self._mistakes, (float(margins[row]), -(self._items + row), answer(row)))
            if len(self._mistakes) > _MOST_MISTAKES:
                heapq.heappop(self._mistakes)
        stride = self._stride(probabilities.shape[1])
        self._sample += [(self._items + row, answer(row)) for row in range(-self._items % stride, len(scores), stride)]
        self._items += len(scores)

    def _stride(self, probabilities: int) -> int:
        """Return how far apart the sampled items are, if each has so many probabilities."""
        most = max(1, min(_MOST_SAMPLED_ITEMS, _MOST_SAMPLED_PROBABILITIES // probabilities))
        return -(-len(self._part.indices) // most)

    def likely_bytes(self) -> float:
        """Return the rough size of the file, once the first batch has been seen."""
        if not (self._applies and self._sample):
            return 0.0
        probabilities = len(self._sample[0][1][2])
        return (
            len(self._part.indices) / self._stride(probabilities) * (_ITEM_BYTES + probabilities * _PROBABILITY_BYTES)
        )

    def _as_arrays(self, output: object, target: object) -> tuple[NDArray[Any], NDArray[np.bool_]] | None:
        """Return the scores, and which classes or labels are true, as two matrices. A user's own may be neither."""
        try:
            scores = (main_output if self._has_labels else class_scores)(output).cpu().numpy()
        except (TypeError, RuntimeError):
            return None
        if not isinstance(target, torch.Tensor) or not np.isfinite(scores).all():
            return None
        wanted = target.cpu().double().numpy()
        if self._has_labels:
            shape = len(scores), -1
            return (scores.reshape(shape), wanted.reshape(shape) > 0.5) if wanted.size == scores.size else None
        if scores.ndim != 2 or wanted.size != len(scores):
            return None
        true = np.arange(scores.shape[1]) == wanted.reshape(-1, 1)
        return (scores, true) if true.any(1).all() else None

    def store(self, weights: Path, fitted_to: Mapping[str, Any]) -> None:
        """Write the results beside a file of weights, if every item of the split has been seen."""
        if not self._applies or self._counts is None or self._items != len(self._part.indices):
            return
        mistakes = []
        for margin, negated, (true, chosen, probabilities) in sorted(self._mistakes, reverse=True):
            confidence = round(float(1 / (1 + np.exp(-margin))), _DECIMALS) if self._has_labels else probabilities[0]
            mistakes.append(Mistake(self._name(-negated), true, chosen, confidence, self._thumbnail(-negated)))
        support, predicted, correct = self._counts.tolist()
        results = ItemResults(
            target="labels" if self._has_labels else "class",
            items=self._items,
            classes=Target.of(fitted_to).names(len(support)),
            support=support,
            predicted=predicted,
            correct=correct,
            confusions=[[*pair, count] for pair, count in self._confusions.most_common(_MOST_CONFUSIONS)],
            mistakes=mistakes,
            sample=[Item(self._name(place), *answer) for place, answer in self._sample],
        )
        results.write(weights.with_name(item_results_name(weights.stem.removeprefix("model_"))))

    def _name(self, place: int) -> str:
        return self._part.source.name(int(self._part.indices[place]))

    def _thumbnail(self, place: int) -> str | None:
        """Return an item's decoded image as a small JPEG in base64, or None if it is no such image."""
        if not isinstance(source := self._part.source, RowSource):
            return None
        pixels = source.read(torch.tensor([int(self._part.indices[place])]))[0]
        if pixels.dtype != torch.uint8 or pixels.dim() != 3 or len(pixels) not in (1, 3):
            return None
        image = Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).contiguous().numpy())
        image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
        image.save(file := io.BytesIO(), "JPEG", quality=88, subsampling=0)
        return base64.b64encode(file.getvalue()).decode()
