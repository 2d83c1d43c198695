"""The registry, which maps the names in a pipeline's file to classes and functions."""

from vega.registry.factory import ClassFactory
from vega.registry.kinds import ClassType

__all__ = ["ClassFactory", "ClassType"]
