"""Readers, splits and batched transforms."""

from vega.datasets.base import Dataset
from vega.lazy import lazy_names

__all__ = ["Dataset"]
__getattr__ = lazy_names(__name__, {"compat.models": "Adapter"})  # where Vega has it
