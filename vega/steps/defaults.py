"""Laying `general`'s choice of engine under a step's own.

Filling in `trainer.distributed` from the step's type, `general` and the machine.
"""

import inspect

from vega.config.binding import find_component
from vega.config.diagnostics import Diagnostics
from vega.config.general import GeneralSettings
from vega.config.node import Node, Origin, typed
from vega.execution.placement import all_ranks
from vega.execution.ranks.copies import copy_launcher
from vega.registry import ClassType
from vega.trainer.distribution import written_distribution
from vega.trainer.loop import TrainerBase
from vega.trainer.planning import on_mindspore


def with_backend_of_tasks(section: Node, general: Node) -> Node:
    """For a step whose trainers are one level down."""
    names = [item.as_text for item in section["pipe_step"]["tasks"].items]
    return section.with_entries(
        {name: with_backend(section[name], general) for name in names if section[name].is_mapping}
    )


def with_backend(section: Node, general: Node) -> Node:
    """Return the section with the engine spelt out in `trainer`. A function trainer has none."""
    trainer = typed(section["trainer"])
    chosen = trainer["backend"] if trainer["backend"].given else general["backend"]
    if not on_mindspore(chosen) or (trainer.given and not trainer.is_mapping):
        return section
    component = find_component(ClassType.TRAINER, trainer, Diagnostics(), default="Trainer")
    if not (inspect.isclass(component) and issubclass(component, TrainerBase)):
        return section
    mode = general["ms_execute_mode"]
    usual = {
        "backend": chosen,
        "execute_mode": Node({"0": "graph", "1": "pynative"}.get(mode.as_text, mode.value), mode.origin),
        "dataset_sink_mode": general["dataset_sink_mode"],
    }
    filled = {key: node for key, node in usual.items() if node.given and not trainer[key].given}
    return section.with_entries({"trainer": trainer.with_entries(filled)})


def engines_of(section: Node) -> list[str]:
    """Return the engine of a completed section's trainer, or of each of its tasks'."""
    owners = [section[task.as_text] for task in section["pipe_step"]["tasks"].items] or [section]
    return [engine_of(typed(owner["trainer"])) for owner in owners]


def engine_of(trainer: Node) -> str:
    return "mindspore" if on_mindspore(trainer["backend"]) else "torch"


def warn_of_unused_keys(sections: list[Node], general: Node, diagnostics: Diagnostics) -> None:
    if not any("mindspore" in engines_of(section) for section in sections):
        for key in {"ms_execute_mode", "dataset_sink_mode"} & general.entries.keys():
            diagnostics.warn(general[key], "has no effect, since no step trains on MindSpore")


def with_distribution(section: Node, general: GeneralSettings, launcher: str | None, final: bool) -> Node:
    """Return the section with launcher and world size spelt out. A `final` training uses all copies of the command."""
    trainer, copies = typed(section["trainer"]), copy_launcher()
    written = written_distribution(trainer)
    implied = launcher or general.devices_per_trainer > 1 or (copies and final)
    if not written and (not implied or (written is False and not launcher)):
        return section
    origin = trainer["distributed"].origin
    if not written and general.devices_per_trainer > 1:
        origin = Origin(origin.source, path="general.devices_per_trainer")
    given = written if isinstance(written, Node) else Node({}, origin)
    if not given.is_mapping:
        return section
    across_hosts = general.cluster.slaves and not given["mesh"].given and not copies
    engine = engine_of(trainer)
    usual = launcher or ("horovod" if across_hosts and engine == "torch" else engine)
    filled: dict[str, object] = {"launcher": usual}
    if not given["mesh"].given:
        chosen, asked = (
            given["launcher"].as_text.lower() if given["launcher"].given else usual,
            general.devices_per_trainer,
        )
        filled["world_size"] = (
            asked if asked > 1 else copies.copy.size if copies else all_ranks(chosen, engine, general)
        )
    whole = Node.of(filled, given.origin).with_entries({k: node for k, node in given.entries.items() if node.given})
    return section.with_entries({"trainer": trainer.without("mesh").with_entries({"distributed": whole})})
