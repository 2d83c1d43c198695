"""The values that a search's hyperparameters would have if its step ran without the search."""

from collections.abc import Mapping
from typing import Any

from vega.config.binding import defaults_of
from vega.config.node import Node, typed
from vega.registry import ClassFactory, ClassType
from vega.search.space import Sample, Space
from vega.trainer.settings import TrainerSettings
from vega.users_code import is_built_in

# The trainer's sections of the form `{type, params}`, each with its kind and its default type.
_PARTS = {
    "optimizer": (ClassType.OPTIMIZER, "Adam"),
    "lr_scheduler": (ClassType.LR_SCHEDULER, ""),
    "loss": (ClassType.LOSS, ""),
}


def own_settings(step: Node, inherited: Mapping[str, object], space: Space) -> Sample:
    """Return the inherited, written or default value of each hyperparameter that has one within its range."""
    found: Sample = {}
    for key, parameter in space.parameters.items():
        section, *path = key.split(".")
        value = inherited[key] if key in inherited else _at(_settings(step, section), path) if path else None
        if value is not None and parameter.contains(value):
            found[key] = value
    return found


def _settings(step: Node, section: str) -> dict[str, Any]:
    """Return what the hyperparameters of a section override: the step's keys, over their defaults."""
    if section == "network":
        desc = typed(step["model"]["model_desc"])
        return _defaults(ClassType.NETWORK, desc["type"].as_text) | _written(desc)
    if section == "dataset":
        from vega.datasets.plan import SplitSettings  # which imports torch

        dataset = typed(step["dataset"])
        train = (
            defaults_of(SplitSettings) | _written(dataset) | _written(dataset["common"]) | _written(dataset["train"])
        )
        return train | {"train": train}
    if section != "trainer":
        return {}
    trainer = typed(step["trainer"])
    if trainer["type"].given and not _is_our_trainer(trainer["type"].as_text):  # its defaults are its own affair
        return _written(trainer)
    parts = {name: _part(typed(trainer[name]), *known) for name, known in _PARTS.items()}
    return defaults_of(TrainerSettings) | _written(trainer) | parts


def _is_our_trainer(name: str) -> bool:
    # The name comes first, so that a search over a function does not import torch.
    return name.lower() == "trainer" and is_built_in(ClassFactory.get_cls(ClassType.TRAINER, name))


def _part(section: Node, kind: str, default: str) -> dict[str, Any]:
    name = section["type"].as_text if section["type"].given else default
    return {"type": name, "params": _defaults(kind, name) | _written(section["params"])}


def _defaults(kind: str, name: str) -> dict[str, Any]:
    return defaults_of(ClassFactory.get_cls(kind, name)) if ClassFactory.is_exists(kind, name) else {}


def _written(section: Node) -> dict[str, Any]:
    return {key: child.plain() for key, child in section.entries.items() if child.given}


def _at(value: object, path: list[str]) -> object:
    for name in path:
        if isinstance(value, list | tuple):
            value = {str(index): member for index, member in enumerate(value)}
        value = value.get(name) if isinstance(value, dict) else None
    return value
