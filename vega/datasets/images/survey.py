"""Facts about a collection of images as their files hold them, taken from a sample. Needs no torch."""

import statistics
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from vega.datasets.images.decoding import Sizing, decode, describe_image
from vega.errors import InputError

_SAMPLED = 64
_SIDE = 32  # at which an image is searched for color
_COLOR_NOISE = 2  # by which a lossy format may part the channels of a gray pixel


class Survey:
    """The typical size of `count` images and whether they are gray. `path_of` gives the file of each.

    Damaged files are passed over, since reading the whole dataset names them all.
    """

    def __init__(self, count: int, path_of: Callable[[int], Path]) -> None:
        self._headers: dict[Path, tuple[int, int, bool]] = {}
        for path in map(path_of, range(0, count, count // _SAMPLED + 1)):
            with suppress(InputError):
                self._headers[path] = describe_image(path)
        if not self._headers:
            self._headers[path_of(0)] = describe_image(path_of(0))  # which raises the reason

    @property
    def typical_size(self) -> tuple[int, int]:
        """The median rows and the median columns of the upright images."""
        rows, columns, _ = zip(*self._headers.values(), strict=True)
        return statistics.median_low(rows), statistics.median_low(columns)

    @cached_property
    def is_gray(self) -> bool:
        """Whether no sampled image shows any color, even if its file has three channels."""
        return all(has_one_channel or _looks_gray(path) for path, (*_, has_one_channel) in self._headers.items())


def _looks_gray(path: Path) -> bool:
    with suppress(InputError):
        return bool(np.ptp(decode(path, Sizing(rows=_SIDE, columns=_SIDE), 3), axis=0).max() <= _COLOR_NOISE)
    return True
