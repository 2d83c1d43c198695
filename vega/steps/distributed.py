"""Filling in `trainer.distributed` from the step's type, `general` and the machine."""

from vega.config.general import GeneralSettings
from vega.config.node import Node, Origin, typed
from vega.steps.backend import engine_of
from vega.steps.placement import all_ranks
from vega.trainer.distribution import written_distribution
from vega.workers.ranks.copies import copy_launcher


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
