"""Vega's way to declare a plug-in's settings."""

from typing import Any

from vega.config.attributes import private_config


class ConfigSerializable:
    """Declare defaults as class attributes. A plug-in's `self.config` is a copy with the file's values laid over it."""

    def to_dict(self) -> dict[str, Any]:
        return private_config(self).to_dict()
