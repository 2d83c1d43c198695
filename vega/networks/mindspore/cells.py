"""The cell whose masks a trainer draws."""

from vega.networks.mindspore.builder import Drop

__all__ = ["Drop"]
