"""Components that other packages declare as entry points, in a group such as `vega.network`."""

from functools import cache

from vega.registry.kinds import kind_label

_PREFIX = "vega."


def installed_components(kind: str) -> dict[str, tuple[str, str]]:
    """Return each name's module and attribute. Nothing is imported."""
    return _declared().get(_PREFIX + kind_label(kind), {})


@cache
def _declared() -> dict[str, dict[str, tuple[str, str]]]:
    import importlib.metadata  # slow, and a run of built-in parts may never need it

    groups: dict[str, dict[str, tuple[str, str]]] = {}
    for distribution in importlib.metadata.distributions():
        for entry in (entry for entry in distribution.entry_points if entry.group.startswith(_PREFIX)):
            groups.setdefault(entry.group, {}).setdefault(entry.name, (entry.module, entry.attr or entry.name))
    return groups
