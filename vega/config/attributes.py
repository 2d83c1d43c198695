"""Settings as plug-ins like to read them: `config.optimizer.params.lr`."""

from collections.abc import Mapping
from typing import Any


class Config(dict[str, Any]):
    """A dict with recursive attribute access. Always a private copy, so changing it affects nothing else."""

    def __init__(self, *mappings: Mapping[str, Any], **entries: Any) -> None:
        super().__init__()
        for mapping in (*mappings, entries):
            for key, value in mapping.items():
                both_mappings = isinstance(value, Mapping) and isinstance(self.get(key), Mapping)
                self[key] = Config(self[key], value) if both_mappings else _wrapped(value)

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"there is no setting {name!r}") from None

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def to_dict(self) -> dict[str, Any]:
        return {key: value.to_dict() if isinstance(value, Config) else value for key, value in self.items()}


def _wrapped(value: Any) -> Any:
    if isinstance(value, Mapping):
        return Config(value)
    return [_wrapped(item) for item in value] if isinstance(value, list) else value


def private_config(template: Any, given: Mapping[str, Any] | None = None) -> Config:
    """Return a plug-in's class-level `config` (an object, a class or a mapping) with settings laid over a copy."""
    return Config(_defaults(template), given or {})


def _defaults(template: Any) -> dict[str, Any]:
    if template is None or isinstance(template, Mapping):
        return dict(template or {})
    found = {}
    for name in dir(template):
        value = getattr(template, name)
        is_section = "Config" in (value if isinstance(value, type) else type(value)).__name__
        if not name.startswith("_") and (is_section or isinstance(value, type) or not callable(value)):
            found[name] = _defaults(value) if is_section or isinstance(value, type) else value
    return found
