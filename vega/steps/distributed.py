"""Filling in `trainer.distributed` from the step's type, `general` and the machine."""

from contextlib import suppress

from vega.ascend.hccl import local_table
from vega.config.binding import typed
from vega.config.general import GeneralSettings
from vega.config.node import Node, Origin
from vega.errors import InputError
from vega.steps.placement import devices_for, host_count
from vega.trainer.distribution import written_distribution
from vega.trainer.planning import on_mindspore
from vega.workers.ranks.copies import copy_launcher
from vega.workers.resources import usable_cores

_MOST_CPU_RANKS = 4  # on one host, unless the file says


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
    engine = "mindspore" if on_mindspore(trainer["backend"]) else "torch"
    usual = launcher or ("horovod" if across_hosts and engine == "torch" else engine)
    filled: dict[str, object] = {"launcher": usual}
    if not given["mesh"].given:
        chosen, asked = (
            given["launcher"].as_text.lower() if given["launcher"].given else usual,
            general.devices_per_trainer,
        )
        filled["world_size"] = asked if asked > 1 else copies.copy.size if copies else _all(chosen, engine, general)
    whole = Node.of(filled, given.origin).with_entries({k: node for k, node in given.entries.items() if node.given})
    return section.with_entries({"trainer": trainer.without("mesh").with_entries({"distributed": whole})})


def _all(launcher: str, engine: str, general: GeneralSettings) -> int:
    if launcher == "hccl":
        with suppress(InputError):  # which is reported before a run, but not by `vega check`
            return local_table().size
        return 1
    devices = len(devices_for(engine, general)) or min(usable_cores(), _MOST_CPU_RANKS)
    return devices * host_count(launcher, general)
