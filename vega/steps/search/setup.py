"""Earlier import path, until its callers have moved."""

from vega.search.setup import DEFAULT_ALGORITHM, read_search

__all__ = ["DEFAULT_ALGORITHM", "read_search"]
