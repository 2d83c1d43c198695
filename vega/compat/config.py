"""Vega's config classes: the base for a plug-in's own settings, and read-only views of the running step's."""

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
_declared: WeakKeyDictionary[type, dict[str, object]] = WeakKeyDictionary()  # what `from_dict` has replaced


class ConfigSerializable:
    """The base class of a plug-in's settings, whose class attributes are the defaults.

    The plug-in's `self.config` is a copy with the file's values laid over it.
    """

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as nested plain dicts."""
        return private_config(self).to_dict()

    def to_json(self) -> dict[str, Any]:
        """Do the same as `to_dict`, under Vega's older name."""
        return self.to_dict()

    @classmethod
    def from_dict(cls, data: Mapping[str, object], skip_check: bool = True) -> type[Self]:
        """Change the class's defaults in this process, until `renew` restores them."""
        rules = {} if skip_check else cls.rules()
        for key, rule in rules.items():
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
    def from_json(cls, data: Mapping[str, object], skip_check: bool = True) -> type[Self]:
        """Do the same as `from_dict`, under Vega's older name."""
        return cls.from_dict(data, skip_check)

    @classmethod
    def rules(cls) -> dict[str, dict[str, Any]]:
        """Return the rules that `from_dict` checks. Override it to give keys a `type`, or mark them as `required`."""
        return {}

    @classmethod
    def get_config(cls) -> dict[str, type["ConfigSerializable"]]:
        """Return the nested `ConfigSerializable` classes, by the names of their attributes."""
        values = {name: getattr(cls, name) for name in dir(cls) if not name.startswith("_")}
        classes = {name: value if isinstance(value, type) else type(value) for name, value in values.items()}
        return {name: kind for name, kind in classes.items() if issubclass(kind, ConfigSerializable)}

    @classmethod
    def renew(cls) -> None:
        """Undo all that `from_dict` has changed, here and in the sub-sections."""
        for key, value in _declared.pop(cls, {}).items():
            if value is _ABSENT:
                delattr(cls, key)
            else:
                setattr(cls, key, value)
        for section in cls.get_config().values():
            section.renew()


class EAConfig(ConfigSerializable):
    """The defaults of an evolutionary algorithm's `policy` section."""

    random_samples = 32
    num_individual = 8
    num_generation = 4


class BaseConfig(ConfigSerializable):
    """The settings of one split of a dataset. The loader's keys have our defaults unless a subclass gives others."""

    data_path = None
    download = False


def update_dict(src: Mapping[str, Any], dst: dict[str, Any]) -> dict[str, Any]:
    """Lay `src` over `dst` in place, merging nested mappings, and return `dst`."""
    for key, value in src.items():
        merges = isinstance(value, Mapping) and isinstance(dst.get(key), dict)
        dst[key] = update_dict(value, dst[key]) if merges else value
    return dst


class _Viewing(type):
    """Makes a view's class attributes read from the running step, and refuses to change them."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(Config(cls._settings()), name)

    def __setattr__(cls, name: str, value: object) -> None:
        if cls.__module__ == __name__ and not name.startswith("_"):
            raise AttributeError(f"{cls.__name__} is read-only; set '{name}' in the pipeline, or on a trainer's config")
        super().__setattr__(name, value)


class _View(ConfigSerializable, metaclass=_Viewing):
    """A read-only view of one section. A user's subclass declares its own defaults, as any ConfigSerializable does."""

    _section: ClassVar[str]
    _defaults: ClassVar[dict[str, object]] = {}

    @classmethod
    def _settings(cls) -> dict[str, Any]:
        return cls._defaults | (typed(Node.of(_step().get(cls._section))).plain() or {})

    def __getattr__(self, name: str) -> Any:
        return getattr(type(self), name)

    def to_dict(self) -> dict[str, Any]:
        return Config(self._settings(), private_config(self)).to_dict()


class General(_View):
    """Shows the running pipeline's `general` section, with the task's id and the step's name."""

    @classmethod
    def _settings(cls) -> dict[str, Any]:
        scope = running_scope()
        found = _as_data(scope.general if scope and scope.general else GeneralSettings())
        if scope and scope.task_dir:
            found["task"] |= {"task_id": scope.task_dir.name, "local_base_path": str(scope.task_dir.parent)}
        own = {"backend": backend_name(), "device_category": device_category(), "step_name": scope and scope.step_name}
        written = scope.pipeline["general"].plain() if scope and scope.pipeline else None
        return Config({"data_format": "channels_first"}, written or {}, found, own).to_dict()


class PipeStepConfig(_View):
    """Shows all sections of the running step, with their defaults filled in."""

    @classmethod
    def _settings(cls) -> dict[str, Any]:
        step = _step()
        own = typed(Node.of(step.get("pipe_step"))).plain() or {}
        views = DatasetConfig, ModelConfig, TrainerConfig, EvaluatorConfig
        sections = {view._section: view._settings() for view in views}
        defaults: dict[str, object] = {"type": None, "models_folder": None, "search_algorithm": {}, "search_space": {}}
        return {**defaults, **own, **step, **sections, "pipe_step": own}


class PipelineConfig(_View):
    """Shows the names of the running pipeline's steps, as `steps`."""

    @classmethod
    def _settings(cls) -> dict[str, Any]:
        return {"steps": UserConfig().data.get("pipeline", [])}


class TrainerConfig(_View):
    """Shows the running step's `trainer` section."""

    _section, _defaults = "trainer", shown_defaults()


class DatasetConfig(_View):
    """Shows the running step's `dataset` section."""

    _section = "dataset"


class ModelConfig(_View):
    """Shows the running step's `model` section."""

    _section, _defaults = "model", {"model_desc": None, **defaults_of(ModelSettings)}


class EvaluatorConfig(_View):
    """Shows the running step's `evaluator` section."""

    _section = "evaluator"


class UserConfig:
    """Gives a plug-in the pipeline file that is being run."""

    @property
    def data(self) -> Config:
        """Return the whole file. In a worker that is only `general` and the worker's own step."""
        if (scope := running_scope()) is None:
            return Config()
        whole = scope.pipeline.plain() if scope.pipeline else {"pipeline": [scope.step_name]}
        return Config({"general": General._settings()}, whole | {scope.step_name: scope.section})


def init_cluster_args() -> Config:
    """Return `general.cluster`. Nothing is started, since each step sets up its own workers."""
    return Config(General._settings()["cluster"])


def _step() -> dict[str, Any]:
    return dict(scope.section) if (scope := running_scope()) else {}


def _as_data(value: object) -> Any:
    if isinstance(value, Node):
        return value.plain()
    if dataclasses.is_dataclass(value):
        return {field.name: _as_data(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return value
