"""Readers, splits and batched transforms."""

from vega.datasets.base import Dataset

__all__ = ["Dataset"]
