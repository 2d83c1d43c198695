"""Vega's `get_trainer`."""

from vega.trainer.standalone import get_trainer  # noqa: F401
