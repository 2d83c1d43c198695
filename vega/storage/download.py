"""Where `download` is imported from."""

from vega.storage.remote.transfers import download

__all__ = ["download"]
