"""Between `{"a.b": 1}` and `{"a": {"b": 1}}`."""

import copy
from collections.abc import Mapping
from typing import Any


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Nest dotted keys. Where `a` is a value itself, `a.b` stays one key, so that nothing is lost."""
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        branch, parts = tree, key.split(".")
        depth = 0
        while depth < len(parts) - 1 and ".".join(parts[: depth + 1]) not in flat:
            branch = branch.setdefault(parts[depth], {})
            depth += 1
        branch[".".join(parts[depth:])] = copy.deepcopy(value)
    return tree


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat
