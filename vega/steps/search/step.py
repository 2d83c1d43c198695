"""Earlier import path, until its callers have moved."""

from vega.steps.search import SearchPipeStep, publish_front, strategy_for

__all__ = ["SearchPipeStep", "publish_front", "strategy_for"]
