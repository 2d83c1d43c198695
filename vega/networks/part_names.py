"""Listing the networks that a description names, without importing any of them."""

from collections.abc import Iterator

from vega.config.node import Node, typed


def part_names(desc: Node) -> Iterator[str]:
    """Yield every name that `plan_network` would look up for this description."""
    desc = typed(desc)
    if "modules" in desc:
        for name in dict.fromkeys(item.as_text for item in desc["modules"].items):
            yield from part_names(desc[name])
    elif desc["type"].given:
        yield desc["type"].as_text.strip()
