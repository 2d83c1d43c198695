"""Which mirrorings suit images with masks or boxes, as told by where in the images each class lies."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vega.datasets.boxes import CLASS
from vega.datasets.dense.detection import BoxedImages
from vega.datasets.dense.source import DenseSource
from vega.datasets.dense.whole_images import resized

_GRID, _CELL, _SAMPLED_MASKS = 4, 16, 48
_FEWEST_IMAGES = 8  # that must show a class before its places say anything
# Cosines between maps of where a class lies.
_EVEN, _ALIKE, _UNLIKE = 0.93, 0.8, 0.4


def suitable_mirror(source: DenseSource) -> str:
    """Return the value for a dataset's key `mirror`.

    None suits classes that are each other's mirror image, such as a left and a right lung. Both suit those that are
    spread evenly, as under a microscope or from the air, where there is no up.
    """
    by_image = _coverage(source)
    maps = by_image.sum(0)[by_image.any((2, 3)).sum(0) >= _FEWEST_IMAGES]
    maps /= np.linalg.norm(maps, axis=(1, 2), keepdims=True)
    mirrored = np.einsum("arc,brc->ab", maps[..., ::-1], maps)
    if len(maps) and ((mirrored.diagonal() < _UNLIKE) & (mirrored.max(1) > _ALIKE)).any():
        return "none"
    is_even = len(maps) and (maps.sum((1, 2)) / _GRID > _EVEN).all()
    return "both" if is_even else "horizontal"


def _coverage(source: DenseSource) -> NDArray[np.float64]:
    """Return how much of each class some images have in each cell of a grid, as (image, class, row, column)."""
    classes = source.num_classes or 0
    if isinstance(source, BoxedImages):
        found = np.zeros((len(source), classes, _GRID, _GRID))
        for image, boxes in enumerate(source.boxes):
            columns, rows = ((boxes[:, :2] + boxes[:, 2:4]) / 2 * _GRID).astype(int).clip(max=_GRID - 1).T
            np.add.at(found[image], (boxes[:, CLASS].astype(int), rows, columns), 1)
        return found
    sampled, side = range(0, len(source), len(source) // _SAMPLED_MASKS + 1), _GRID * _CELL
    masks = np.stack([resized(source.raw(row)[1], side, side, Image.Resampling.NEAREST) for row in sampled])
    is_class = masks[:, None] == np.arange(1, classes + 1)[:, None, None]
    shares: NDArray[np.float64] = is_class.reshape(len(masks), classes, _GRID, _CELL, _GRID, _CELL).mean((3, 5))
    return shares
