"""A row of the click log as it is stored, and as a network gets it."""

from typing import Any

import numpy as np

COUNTS, CATEGORIES = 13, 26
# A missing count is NaN, and a missing category 0.
ROW = np.dtype([("label", "<i4"), ("counts", "<f4", COUNTS), ("hashes", "<u4", CATEGORIES)])


def click_inputs(rows: Any, buckets: int) -> Any:
    """Return the logarithms of the counts, and then each hash as one of `buckets` codes."""
    counts, hashes = np.nan_to_num(rows["counts"]), rows["hashes"]
    codes = np.where(hashes == 0, 0, 1 + hashes % (buckets - 1))
    return np.concatenate([np.sign(counts) * np.log1p(np.abs(counts)), codes], 1, dtype=np.float32)
