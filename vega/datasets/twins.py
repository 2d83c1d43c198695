"""Finding held-out images that are copies of training images. A score on those would measure only memory."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vega.datasets.preparation import FIRST, data_preparation
from vega.datasets.sources import Positions, Source

Items = tuple[Source, Positions]


def fingerprints_of(images: Iterable[NDArray[Any]]) -> NDArray[np.uint64]:
    """Return a number for each image, which is the same for equal contents whatever file they came from."""
    digests = (hashlib.sha1(image.tobytes(), usedforsecurity=False).digest()[:8] for image in images)
    return np.frombuffer(b"".join(digests), np.uint64)


def without_twins(held_out: Items, seen: Iterable[Items]) -> Positions:
    """Return the held-out positions whose image equals no seen one. Only a source of image files can tell."""
    source, positions = held_out
    if source.fingerprints is None or data_preparation() == FIRST:
        return positions
    known = [other.fingerprints[own] for other, own in seen if other.fingerprints is not None]
    is_twin = np.isin(source.fingerprints[positions], np.concatenate([np.zeros(0, np.uint64), *known]))
    return np.asarray(positions)[~is_twin]
