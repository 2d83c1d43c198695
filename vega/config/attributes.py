"""Settings with attribute access for plug-ins, as in `config.optimizer.params.lr`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from vega.config.diagnostics import config_error, raising
from vega.config.node import Node
from vega.config.reader import read_file


class Config(dict[str, Any]):
    """A dict with recursive attribute access. It is always a private copy, so changing it affects nothing else."""

    def __init__(self, /, *sources: Mapping[str, object] | str | os.PathLike[str], **entries: object) -> None:
        """A source is a mapping, or the path of a YAML or JSON file. Later ones override earlier ones."""
        super().__init__()
        for source in (*sources, entries):
            self.from_dict(source if isinstance(source, Mapping) else read_mapping(Path(source)))

    def from_dict(self, data: Mapping[str, object], skip_check: bool = True) -> "Config":
        """Merge a mapping into this one, recursively, and return this one. `skip_check` is Vega's, and is ignored."""
        for key, value in data.items():
            if isinstance(value, Mapping) and isinstance(self.get(key), Mapping):
                self[key] = Config(self[key], value)
            else:
                self[key] = _wrapped(value)
        return self

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"there is no setting {name!r}") from None

    def __setattr__(self, name: str, value: object) -> None:
        self[name] = value

    def to_dict(self) -> dict[str, Any]:
        """Return a copy that is made of plain dicts and lists."""
        return {key: _unwrapped(value) for key, value in self.items()}

    to_json, from_json = to_dict, from_dict

    def dump_yaml(self, path: str | os.PathLike[str]) -> None:
        """Write the settings to a YAML file."""
        Path(path).write_text(yaml.safe_dump(Node.of(self).plain(), sort_keys=False))


def read_mapping(path: Path) -> dict[str, Any]:
    """Return the mapping in a YAML or JSON file as plain data. Raise ConfigError if it holds none."""
    with raising() as diagnostics:
        node = read_file(path, diagnostics)
    if not node.is_mapping:
        raise config_error(node.origin, "expected a mapping of keys to values")
    return dict(node.plain())


def private_config(template: object, given: Mapping[str, object] | None = None) -> Config:
    """Return a copy of a plug-in's class-level `config` (an object, a class or a mapping), overridden by `given`."""
    return Config(_defaults(template), given or {})


def declared_config(owner: type) -> Any:
    """Return a class's `config` if that is a ConfigSerializable, and None if it uses the name for anything else."""
    template = getattr(owner, "config", None)
    return template if _is_serializable(template) else None


def _is_serializable(value: object) -> bool:
    return hasattr(value, "get_config") and hasattr(value, "renew")


def _defaults(template: object) -> dict[str, object]:
    if template is None or isinstance(template, Mapping):
        return dict(template or {})
    found = {}
    for name in dir(template):
        value = getattr(template, name)
        kind = value if isinstance(value, type) else type(value)
        is_nested = kind is value and "." in kind.__qualname__.rpartition("<locals>.")[2]
        is_section = _is_serializable(value) or "Config" in kind.__name__ or is_nested
        if not name.startswith("_") and (is_section or isinstance(value, type) or not callable(value)):
            found[name] = _defaults(value) if is_section else value
    return found


def _wrapped(value: object) -> object:
    if isinstance(value, Mapping):
        return Config(value)
    return [_wrapped(item) for item in value] if isinstance(value, list) else value


def _unwrapped(value: object) -> object:
    if isinstance(value, Config):
        return value.to_dict()
    return [_unwrapped(item) for item in value] if isinstance(value, list) else value
