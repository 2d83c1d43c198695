"""Names to classes. The bottom layer: it imports nothing else of ours."""

from vega.registry.factory import ClassFactory
from vega.registry.kinds import ClassType

__all__ = ["ClassFactory", "ClassType"]
