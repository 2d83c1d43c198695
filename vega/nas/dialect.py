"""Translating the architecture-search steps of the original Vega's pipeline files into this package's layout."""

from pathlib import Path

from vega.config.attributes import read_mapping
from vega.config.diagnostics import blame
from vega.config.node import Node, Origin, typed
from vega.search.space import unwrapped

_SMALL_IMAGES = {
    "init_channels": 36,
    "stem": {"init_channels": 16, "stem_multi": 3},
    "cells": {"modules": 20},
    "auxiliary": True,
    "auxiliary_layer": 13,
    "drop_path_prob": 0.2,
}
_TEMPLATES = {
    "{default_darts_cifar10_template}": _SMALL_IMAGES,
    "{default_darts_cifar100_template}": _SMALL_IMAGES,
    "{default_darts_imagenet_template}": _SMALL_IMAGES
    | {"init_channels": 48, "cells": {"modules": 14}, "auxiliary_layer": 9, "drop_path_prob": 0.0},
}


def with_described_space(step: Node) -> Node:
    """Return the step with a network that `search_space.modules` describes moved to `model.model_desc`."""
    space = step["search_space"]
    if "modules" not in space:
        return step
    keys = ["modules", *(item.as_text for item in space["modules"].items)]
    desc = Node({key: space[key] for key in keys if key in space}, space.origin)
    model = step["model"].with_entries({"model_desc": desc})
    return step.with_entries({"model": model, "search_space": space.without(*keys)})


def moved(step: Node, source: str, key: str, target: str) -> Node:
    """Relocate a setting `source.key` to `target`, such as `trainer.unrolled` to `search_algorithm.second_order`."""
    section = typed(step[source])
    return step.with_entries({source: section.without(key)}).with_path(target, section[key]) if key in section else step


def with_callbacks(step: Node, dropped: tuple[str, ...] = (), added: tuple[str, ...] = ()) -> Node:
    """Return the step without the trainer's callbacks of the `dropped` types, and with the `added` ones first."""
    trainer = typed(step["trainer"])
    kept = [item for item in trainer["callbacks"].items if typed(item)["type"].as_text not in dropped]
    callbacks = Node((*(Node(name, trainer.origin) for name in added), *kept), trainer["callbacks"].origin)
    return step.with_entries({"trainer": trainer.with_entries({"callbacks": callbacks})})


def read_template(node: Node) -> Node:
    """Read `darts_template_file`, a path or a placeholder: the full-size network that is built from the found cells."""
    if node.as_text in _TEMPLATES:
        return Node.of(_TEMPLATES[node.as_text], node.origin)
    with blame(node):
        template = unwrapped(Node.of(read_mapping(Path(node.as_text)), Origin(node.as_text)))[1]
    cells = template["cells"].without("normal", "reduce")
    return template.without("type").with_entries({"cells": cells} if cells.given else {})
