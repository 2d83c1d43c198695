"""Fills in a trainer's default engine (torch or MindSpore), launcher and world size, from `general` and the machine."""

import inspect

from vega.config.binding import find_component
from vega.config.diagnostics import Diagnostics
from vega.config.general import GeneralSettings
from vega.config.node import Node, Origin, typed
from vega.execution.placement import all_ranks
from vega.execution.ranks.copies import copy_launcher
from vega.registry import ClassType
from vega.steps.base import PipeStep
from vega.trainer.distribution import written_distribution
from vega.trainer.plan import TrainerBase
from vega.trainer.planning import on_mindspore


def with_defaults(section: Node, step: type[PipeStep], general: GeneralSettings, written: Node) -> Node:
    """Return a step's section with its trainers' defaults filled in. `written` is `general` as the file has it."""
    if step._has_tasks:
        tasks = [item.as_text for item in section["pipe_step"]["tasks"].items if section[item.as_text].is_mapping]
        section = section.with_entries({name: _with_backend(section[name], written) for name in tasks})
    if step._has_a_trainer:
        section = _with_distribution(_with_backend(section, written), general, step._launcher, step._trains_finally)
    return section


def engines_of(section: Node) -> list[str]:
    """Return "torch" or "mindspore" for a step's trainer, or for the trainer of each task of a multi-task step."""
    owners = [section[task.as_text] for task in section["pipe_step"]["tasks"].items] or [section]
    return [_engine_of(typed(owner["trainer"])) for owner in owners]


def _engine_of(trainer: Node) -> str:
    return "mindspore" if on_mindspore(trainer["backend"]) else "torch"


def warn_of_unused_keys(sections: list[Node], general: Node, diagnostics: Diagnostics) -> None:
    """Warn of MindSpore's keys in `general` if no step trains on it."""
    if not any("mindspore" in engines_of(section) for section in sections):
        for key in {"ms_execute_mode", "dataset_sink_mode"} & general.entries.keys():
            diagnostics.warn(general[key], "has no effect, since no step trains on MindSpore")


def _with_backend(section: Node, general: Node) -> Node:
    """Return the section with MindSpore's settings copied from `general` into a `trainer` that runs on it."""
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


def _with_distribution(section: Node, general: GeneralSettings, launcher: str | None, final: bool) -> Node:
    """Fill in launcher and world size. A `final` training uses all processes that torchrun or Slurm started."""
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
    engine = _engine_of(trainer)
    usual = launcher or ("horovod" if across_hosts and engine == "torch" else engine)
    filled: dict[str, object] = {"launcher": usual}
    if not given["mesh"].given:
        chosen = given["launcher"].as_text.lower() if given["launcher"].given else usual
        if general.devices_per_trainer > 1:
            filled["world_size"] = general.devices_per_trainer
        else:
            filled["world_size"] = copies.copy.size if copies else all_ranks(chosen, engine, general)
    whole = Node.of(filled, given.origin).with_entries({k: node for k, node in given.entries.items() if node.given})
    return section.with_entries({"trainer": trainer.without("mesh").with_entries({"distributed": whole})})
