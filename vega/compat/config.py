"""Vega's way to declare a plug-in's settings.

Vega's global settings, as read-only views of the running step.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self
from weakref import WeakKeyDictionary

from vega.compat.environment import backend_name, device_category
from vega.config.attributes import Config, private_config
from vega.config.binding import defaults_of
from vega.config.general import GeneralSettings
from vega.config.node import Node, typed
from vega.errors import SettingError
from vega.registry.scope import running_scope
from vega.trainer.settings import ModelSettings, shown_defaults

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


class _Viewing(type):
    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(Config(cls._settings()), name)

    def __setattr__(cls, name: str, value: Any) -> None:
        if cls.__module__ == __name__ and not name.startswith("_"):
            raise AttributeError(f"{cls.__name__} is read-only; set '{name}' in the pipeline, or on a trainer's config")
        super().__setattr__(name, value)


class _View(ConfigSerializable, metaclass=_Viewing):
    """A subclass declares a plug-in's own defaults, as any ConfigSerializable does."""

    _section: ClassVar[str]
    _defaults: ClassVar[dict[str, Any]] = {}

    @classmethod
    def _settings(cls) -> dict[str, Any]:
        return cls._defaults | (typed(Node.of(_step().get(cls._section))).plain() or {})

    def __getattr__(self, name: str) -> Any:
        return getattr(type(self), name)

    def to_dict(self) -> dict[str, Any]:
        return Config(self._settings(), private_config(self)).to_dict()


class General(_View):
    @classmethod
    def _settings(cls) -> dict[str, Any]:
        scope = running_scope()
        found = _as_data((scope and scope.general) or GeneralSettings())
        if scope and scope.task_dir:
            found["task"] |= {"task_id": scope.task_dir.name, "local_base_path": str(scope.task_dir.parent)}
        own = {"backend": backend_name(), "device_category": device_category(), "step_name": scope and scope.step_name}
        written = scope.pipeline["general"].plain() if scope and scope.pipeline else None
        return Config({"data_format": "channels_first"}, written or {}, found, own).to_dict()


class PipeStepConfig(_View):
    @classmethod
    def _settings(cls) -> dict[str, Any]:
        step = _step()
        own = typed(Node.of(step.get("pipe_step"))).plain() or {}
        sections = {
            view._section: view._settings() for view in (DatasetConfig, ModelConfig, TrainerConfig, EvaluatorConfig)
        }
        return {
            "type": None,
            "models_folder": None,
            "search_algorithm": {},
            "search_space": {},
            **own,
            **step,
            **sections,
            "pipe_step": own,
        }


class PipelineConfig(_View):
    @classmethod
    def _settings(cls) -> dict[str, Any]:
        return {"steps": UserConfig().data.get("pipeline", [])}


class TrainerConfig(_View):
    _section, _defaults = "trainer", shown_defaults()


class DatasetConfig(_View):
    _section = "dataset"


class ModelConfig(_View):
    _section, _defaults = "model", {"model_desc": None, **defaults_of(ModelSettings)}


class EvaluatorConfig(_View):
    _section = "evaluator"


class UserConfig:
    @property
    def data(self) -> Config:
        """The whole file. A worker has only `general` and its own step."""
        if (scope := running_scope()) is None:
            return Config()
        whole = scope.pipeline.plain() if scope.pipeline else {"pipeline": [scope.step_name]}
        return Config({"general": General._settings()}, whole | {scope.step_name: scope.section})


def init_cluster_args() -> Config:
    """Return `general.cluster`. Each step sets its own workers up from that."""
    return Config(General._settings()["cluster"])


def _step() -> dict[str, Any]:
    return dict(scope.section) if (scope := running_scope()) else {}


def _as_data(value: Any) -> Any:
    if isinstance(value, Node):
        return value.plain()
    if dataclasses.is_dataclass(value):
        return {field.name: _as_data(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return value
