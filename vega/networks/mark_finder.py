"""Finding the `vega.choose` and `vega.choose_layer` calls ("marks") of a user's network, by building it."""

from collections import deque
from dataclasses import replace

from vega.config.diagnostics import blame
from vega.errors import InputError
from vega.networks.layers import DataShape
from vega.networks.marks import Mark, choosing
from vega.networks.spec import Custom
from vega.seeding import PrivateRandomness

_MOST_MARKS = 200


def marks_of(network: Custom, data: DataShape) -> dict[str, Mark]:
    """Build the network with its current choices, and return the options of each `choose` call that ran, by name."""
    from vega.networks.assembly import build_module  # which imports torch

    with blame(network.node), PrivateRandomness(0).active(), choosing({}) as marks:
        build_module(network, data)
    return marks.met


def all_marks(network: Custom, data: DataShape) -> dict[str, Mark]:
    """Return every choice that the description leaves open, including those reached only under another's option."""
    found: dict[str, Mark] = {}
    waiting = deque([network.choices])
    while waiting:
        chosen = waiting.popleft()
        for name, mark in marks_of(replace(network, choices=chosen), data).items():
            if name in found and found[name] != mark:
                raise InputError(f"the options of the choice '{name}' depend on another choice; give each set a name")
            if name not in found and name not in network.choices:
                found[name] = mark
                waiting += [chosen | {name: option} for option in mark.options[1:]]
        if len(found) > _MOST_MARKS:
            raise InputError(f"the network marks more than {_MOST_MARKS} choices")
    return found
