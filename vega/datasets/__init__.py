"""Reading datasets, splitting them, and transforming their batches."""

from vega.datasets.base import Dataset

__all__ = ["Dataset"]
