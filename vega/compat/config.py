"""Vega's way to declare a plug-in's settings."""

from collections.abc import Mapping
from typing import Any, Self
from weakref import WeakKeyDictionary

from vega.config.attributes import private_config
from vega.errors import SettingError

_ABSENT = object()
_declared: WeakKeyDictionary[type, dict[str, Any]] = WeakKeyDictionary()  # what `from_dict` has replaced


class ConfigSerializable:
    """Declare defaults as class attributes. A plug-in's `self.config` is a copy with the file's values laid over it."""

    def to_dict(self) -> dict[str, Any]:
        return private_config(self).to_dict()

    def to_json(self) -> dict[str, Any]:
        return self.to_dict()

    @classmethod
    def from_dict(cls, data: Mapping[str, Any], skip_check: bool = True) -> type[Self]:
        """Change the class's defaults, in this process, until `renew`."""
        for key, rule in {} if skip_check else cls.rules().items():
            if key not in data and rule.get("required"):
                raise SettingError(key, "is required")
            if key in data and not isinstance(data[key], rule.get("type", object)):
                raise SettingError(key, f"expected {rule['type']}, got {data[key]!r}")
        sections = cls.get_config()
        for key, value in data.items():
            if key in sections and isinstance(value, Mapping):
                sections[key].from_dict(value, skip_check)
            else:
                _declared.setdefault(cls, {}).setdefault(key, vars(cls).get(key, _ABSENT))
                setattr(cls, key, value)
        return cls

    @classmethod
    def from_json(cls, data: Mapping[str, Any], skip_check: bool = True) -> type[Self]:
        return cls.from_dict(data, skip_check)

    @classmethod
    def rules(cls) -> dict[str, dict[str, Any]]:
        """Override it to give keys a `type`, and to mark them as `required`."""
        return {}

    @classmethod
    def get_config(cls) -> dict[str, type["ConfigSerializable"]]:
        """Return the classes of the sub-sections."""
        values = {name: getattr(cls, name) for name in dir(cls) if not name.startswith("_")}
        classes = {name: value if isinstance(value, type) else type(value) for name, value in values.items()}
        return {name: kind for name, kind in classes.items() if issubclass(kind, ConfigSerializable)}

    @classmethod
    def renew(cls) -> None:
        for key, value in _declared.pop(cls, {}).items():
            delattr(cls, key) if value is _ABSENT else setattr(cls, key, value)
        for section in cls.get_config().values():
            section.renew()


class EAConfig(ConfigSerializable):
    """A `policy` for an evolutionary algorithm."""

    random_samples = 32
    num_individual = 8
    num_generation = 4


class BaseConfig(ConfigSerializable):
    """One split of a data set. The loader's own keys have our defaults unless a subclass gives others."""

    data_path = None
    download = False


def update_dict(src: Mapping[str, Any], dst: dict[str, Any]) -> dict[str, Any]:
    """Lay `src` over `dst`, in place. Mappings merge."""
    for key, value in src.items():
        dst[key] = (
            update_dict(value, dst[key]) if isinstance(value, Mapping) and isinstance(dst.get(key), dict) else value
        )
    return dst
