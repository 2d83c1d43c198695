"""Earlier import path, until its callers have moved."""

from vega.search.setup import DEFAULT_ALGORITHM, read_search
from vega.steps.search import fill_outlook

__all__ = ["DEFAULT_ALGORITHM", "fill_outlook", "read_search"]
