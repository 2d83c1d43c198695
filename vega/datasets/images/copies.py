"""Finding the images that are copies of each other, also where one was saved again with loss, or resized.

Equal digests mark exact copies. For the others, tiny thumbnails name a few suspects for each image, and a close look at
both files decides. A false match would take a good image out of a score, so a doubtful pair counts as different.
"""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vega.datasets.cutting import Indices, connected, first_equal
from vega.datasets.images.decoding import Sizing, opened_picture

_SIDE = 8  # of a thumbnail
FINGERPRINT = np.dtype([("digest", np.uint64), ("thumbnail", np.uint8, _SIDE * _SIDE * 3)])

# Differences are in gray levels out of 255, and are root mean squares unless they are called peaks.
_BRIGHTNESS_APART, _THUMBNAILS_APART = 2.0, 6.5
_ROUNDING, _SHARE_OF_CONTRAST = 1.0, 0.15  # what thumbnails may differ by: a little, and more for a vivid image
_SUSPECTS = 3  # for each image, so that many similar images cost no more than reading each a few times
_LEAST_LOOK, _CLOSE_LOOK = 16, 128  # the fewest and the most pixels along a side at which suspects are compared
_SHARE_OF_DETAIL, _PEAK_APART = 0.11, 24  # two photographs of one part, from a fixed camera, came as near as 0.13
_ROWS_AT_ONCE, _OTHERS_AT_ONCE = 256, 2**16


@dataclass(frozen=True)
class Fingerprints:
    """The `FINGERPRINT` of each of some image files, with what is needed to look at one again."""

    records: NDArray[Any]
    path_of: Callable[[int], Path]
    sizing: Sizing  # of which only the version and the levels count

    def originals(self) -> Indices:
        """Return for each image the first one of which it is a copy, or else its own position."""
        exact = first_equal(self.records["digest"])
        pairs = [(row, other) for row, other in self._near_copies(self) if row != other]
        first, second = np.array(pairs, np.int64).reshape(-1, 2).T
        return connected(len(exact), first, second)[exact]

    def originals_in(self, other: "Fingerprints") -> Indices:
        """Return for each image the position of one in `other` of which it is a copy, or else -1."""
        places = {digest: row for row, digest in enumerate(other.records["digest"].tolist())}
        found = np.array([places.get(digest, -1) for digest in self.records["digest"].tolist()], np.int64)
        for row, original in self._near_copies(other, found >= 0):
            found[row] = original
        return found[first_equal(self.records["digest"])]

    def _near_copies(
        self, other: "Fingerprints", settled: NDArray[np.bool_] | None = None
    ) -> Iterator[tuple[int, int]]:
        """Yield the pairs of an own image and one of `other` that show the same, without repeating exact copies."""
        own, others = self._distinct(), other._distinct()
        own = own if settled is None else own[~settled[own]]
        look, compared = lru_cache(16)(_in_gray), set[tuple[int, int]]()
        for place, other_place in _suspects(self.records["thumbnail"][own], other.records["thumbnail"][others]):
            row, suspect = int(own[place]), int(others[other_place])
            if other is self and (row == suspect or (suspect, row) in compared):
                continue
            compared.add((row, suspect))
            if _show_the_same(look(self.path_of(row), self.sizing), look(other.path_of(suspect), other.sizing)):
                yield row, suspect

    def _distinct(self) -> Indices:
        return np.sort(np.unique(self.records["digest"], return_index=True)[1])


def fingerprint(picture: Image.Image, reduced_from: Path | None) -> tuple[int, NDArray[np.uint8]]:
    """Return the `FINGERPRINT` of an RGB picture. One decoded at a reduced size is known by its file's bytes."""
    content = reduced_from.read_bytes() if reduced_from else str(picture.size).encode() + picture.tobytes()
    digest = int.from_bytes(hashlib.sha1(content, usedforsecurity=False).digest()[:8])
    return digest, np.frombuffer(picture.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR).tobytes(), np.uint8)


def _suspects(thumbnails: NDArray[np.uint8], others: NDArray[np.uint8]) -> Iterator[tuple[int, int]]:
    """Yield for each thumbnail the few nearest of `others` that are near enough to be of the same image.

    Both are sorted by brightness, so that each is compared only with a narrow band of the others.
    """
    brightness, others_brightness = thumbnails.mean(1), others.mean(1)
    order, others_order = np.argsort(brightness, kind="stable"), np.argsort(others_brightness, kind="stable")
    others_brightness = others_brightness[others_order]
    for start in range(0, len(order), _ROWS_AT_ONCE):
        rows = order[start : start + _ROWS_AT_ONCE]
        band = brightness[rows[0]] - _BRIGHTNESS_APART, brightness[rows[-1]] + _BRIGHTNESS_APART
        first, last = np.searchsorted(others_brightness, band)
        contrast = thumbnails[rows].reshape(len(rows), -1, 3).std(1).mean(1)
        reach = np.minimum(_ROUNDING + _SHARE_OF_CONTRAST * contrast, _THUMBNAILS_APART) ** 2 * thumbnails.shape[1]
        for begin in range(first, last, _OTHERS_AT_ONCE):
            columns = others_order[begin : min(begin + _OTHERS_AT_ONCE, last)]
            distances = _squared_distances(thumbnails[rows], others[columns])
            is_near = distances <= reach[:, None]
            for place in np.flatnonzero(is_near.any(1)):
                near = np.flatnonzero(is_near[place])
                nearest = near[np.argsort(distances[place, near], kind="stable")[: _SUSPECTS + 1]]  # one may be itself
                yield from ((rows[place], column) for column in columns[nearest])


def _squared_distances(first: NDArray[np.uint8], second: NDArray[np.uint8]) -> NDArray[np.float32]:
    # Around 128 the sums are whole numbers that float32 holds exactly, so every machine finds the same suspects.
    a, b = first.astype(np.float32) - 128, second.astype(np.float32) - 128
    distances: NDArray[np.float32] = (a * a).sum(1)[:, None] + (b * b).sum(1) - 2 * a @ b.T
    return distances


def _in_gray(path: Path, sizing: Sizing) -> Image.Image:
    with opened_picture(path, sizing, 4 * _CLOSE_LOOK) as (picture, _):
        return picture.convert("L")


def _show_the_same(first: Image.Image, second: Image.Image) -> bool:
    """Tell whether two gray pictures differ by much less than their own fine detail, and in no spot by much.

    They are compared at half the size of the smaller, where the traces of compression and of resampling have faded.
    """
    halves = (min(sides) // 2 for sides in zip(first.size, second.size, strict=True))
    least = _LEAST_LOOK if first.size == second.size else _SIDE  # in a set of tiny images, many look alike at half size
    columns, rows = (min(max(half, least), _CLOSE_LOOK) for half in halves)
    a, b = (np.asarray(one.resize((columns, rows), Image.Resampling.BILINEAR), np.int64) for one in (first, second))
    detail = min(np.square(np.diff(one, axis=0)).mean() + np.square(np.diff(one, axis=1)).mean() for one in (a, b))
    return bool(np.square(a - b).mean() < _SHARE_OF_DETAIL**2 * detail and np.abs(a - b).max() <= _PEAK_APART)
