"""Earlier import path, until its callers have moved."""

from vega.search.setup import built_in_algorithm, shaped, translated

__all__ = ["built_in_algorithm", "shaped", "translated"]
