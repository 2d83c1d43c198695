"""Earlier import path, until its callers have moved."""

from vega.search.setup import ScreenSettings
from vega.steps.screening import QuotaFilter, SampledNetworks

__all__ = ["QuotaFilter", "SampledNetworks", "ScreenSettings"]
