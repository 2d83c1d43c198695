"""The fingerprint of a description."""

from vega.networks.measure import fingerprint

__all__ = ["fingerprint"]
