"""Decoding new images as a model's own were decoded."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vega.datasets.images.decoding import Sizing, decode, decoding_threads
from vega.datasets.images.listing import images_in
from vega.errors import InputError

_VALUES_AT_ONCE = 2**20
_MOST_AT_ONCE = 256


def image_inputs(paths: Sequence[Path], how: Mapping[str, Any]) -> Iterator[tuple[list[str], torch.Tensor]]:
    files: list[str] = []
    for path in paths:
        if not (found := list(images_in(str(path))) if path.is_dir() else [str(path)]):
            raise InputError(f"{path} holds no images, and the model takes those")
        files += found
    sizing, channels = Sizing.stored(how), how["channels"]
    assert sizing is not None
    count = min(max(_VALUES_AT_ONCE // (channels * sizing.rows * sizing.columns), 8), _MOST_AT_ONCE)
    with ThreadPoolExecutor(decoding_threads()) as pool:
        for start in range(0, len(files), count):
            names = files[start : start + count]
            yield names, torch.from_numpy(np.stack(list(pool.map(lambda n: decode(Path(n), sizing, channels), names))))
