"""The immutable configuration tree, in which every value knows the file and line where it was written."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

from vega.errors import InputError

MAX_DEPTH = 50
MAX_VALUES = 200_000
MAX_CHARACTERS = 20_000_000  # of all keys and values together, which aliases and refs can multiply
# Sections that may be written as a bare name, which is their `type`.
_NAMED_PARTS = frozenset(
    """pipe_step search_algorithm scheduler search_space dataset model_desc trainer optimizer lr_scheduler
    after_scheduler_config loss metric host_evaluator device_evaluator""".split()  # noqa: SIM905
)


@dataclass(frozen=True, slots=True)
class Origin:
    """Where a value was written: a file (or flag), a line and a key path."""

    source: str = ""
    line: int | None = None
    path: str = ""

    def below(self, key: str | int) -> "Origin":
        """Return the origin of a key or list item inside this value."""
        if isinstance(key, int):
            return Origin(self.source, self.line, f"{self.path}[{key}]")
        return Origin(self.source, self.line, f"{self.path}.{key}" if self.path else key)

    def __str__(self) -> str:
        place = f"{self.source}:{self.line}" if self.line else self.source
        return ": ".join(filter(None, [place, self.path]))


@dataclass(frozen=True, slots=True)
class Node:
    """One value of the configuration with its origin: a scalar, a tuple of nodes, or a dict of nodes."""

    value: Any = None
    origin: Origin = Origin()
    text: str | None = None  # a scalar as it was typed, so that `task_id: 1.10` keeps its zero

    @classmethod
    def of(cls, value: object, origin: Origin = Origin()) -> "Node":
        """Wrap plain Python data in nodes. Raise InputError for anything that a file could not hold."""
        remaining = iter(range(MAX_VALUES))

        def wrap(value: object, origin: Origin, depth: int) -> Node:
            if depth > MAX_DEPTH:
                raise InputError(f"{origin}: nested more than {MAX_DEPTH} levels deep")
            if next(remaining, None) is None:
                raise InputError(f"{origin}: more than {MAX_VALUES:,} values")
            if hasattr(value, "tolist"):
                value = value.tolist()
            if isinstance(value, Mapping):
                return cls({str(k): wrap(v, origin.below(str(k)), depth + 1) for k, v in value.items()}, origin)
            if isinstance(value, list | tuple | range):
                return cls(tuple(wrap(v, origin.below(i), depth + 1) for i, v in enumerate(value)), origin)
            if isinstance(value, PurePath):
                return cls(str(value), origin)
            if value is None or isinstance(value, bool | int | float | str):
                return cls(value, origin)
            advice = "use numbers, text, lists and mappings, and name a registered class by its name"
            raise InputError(f"{origin}: a {type(value).__name__} cannot be stored as a setting; {advice}")

        return wrap(value, origin, 0)

    @property
    def given(self) -> bool:
        """Whether there is a value here, as opposed to a missing key or a null."""
        return self.value is not None

    @property
    def is_mapping(self) -> bool:
        """Whether the value is a mapping of keys to nodes."""
        return isinstance(self.value, dict)

    @property
    def is_list(self) -> bool:
        """Whether the value is a list of nodes."""
        return isinstance(self.value, tuple)

    @property
    def entries(self) -> Mapping[str, "Node"]:
        """The children of a mapping; empty for anything else."""
        return self.value if self.is_mapping else {}

    @property
    def items(self) -> tuple["Node", ...]:
        """The members of a list. A lone value counts as a list of one."""
        if isinstance(self.value, tuple):
            return self.value
        return (self,) if self.given else ()

    @property
    def as_text(self) -> str:
        """The value as it was typed in the file, or else as Python prints it."""
        return self.text if self.text is not None else str(self.plain())

    def __getitem__(self, key: str) -> "Node":
        """Return a child, or an empty node that points at where the child would be."""
        return self.entries.get(key) or Node(None, self.origin.below(key))

    def __contains__(self, key: str) -> bool:
        return key in self.entries

    def plain(self) -> Any:
        """Return a fresh copy as plain Python data."""
        if self.is_mapping:
            return {key: child.plain() for key, child in self.value.items()}
        if self.is_list:
            return [child.plain() for child in self.value]
        return self.value

    def walk(self) -> Iterator["Node"]:
        """Yield this node and every node below it."""
        yield self
        for child in self.value if self.is_list else self.entries.values():
            yield from child.walk()

    def with_entries(self, entries: Mapping[str, "Node"]) -> "Node":
        """Return this mapping with some children added or replaced whole."""
        return Node({**self.entries, **entries}, self.origin)

    def without(self, *keys: str) -> "Node":
        """Return this mapping without some keys. Any other value is returned as it is."""
        if not self.is_mapping:
            return self
        return Node({key: child for key, child in self.value.items() if key not in keys}, self.origin)

    def merged(self, over: "Node", whole: frozenset[str] = frozenset()) -> "Node":
        """Return this tree overridden by `over`. Mappings merge recursively, except under the keys in `whole`."""
        if not (self.is_mapping and over.is_mapping):
            return over
        entries = dict(self.value)
        for key, new in over.value.items():
            entries[key] = new if key in whole else self._base_for(key).merged(new, whole)
        return Node(entries, over.origin)

    def with_path(self, dotted_key: str, new: "Node") -> "Node":
        """Return the tree with `new` merged in at a key such as `trainer.epochs`, in which a number indexes a list."""
        key, _, rest = dotted_key.partition(".")
        if self.is_list and key.isdecimal():
            index, members = int(key), list(self.value)
            if index >= len(members):
                raise InputError(f"{new.origin}: there is no item {index} in the list at {self.origin}")
            members[index] = members[index].with_path(rest, new) if rest else members[index].merged(new)
            return Node(tuple(members), self.origin)
        child = self._base_for(key) if key in self else Node(None, new.origin)
        return self.with_entries({key: child.with_path(rest, new) if rest else child.merged(new)})

    def _base_for(self, key: str) -> "Node":
        """Return a child to merge settings into, with a bare name as `{type: name}` so that they do not replace it."""
        return typed(self[key]) if key in _NAMED_PARTS else self[key]

    def map_text(self, change: Callable[[str], str]) -> "Node":
        """Return the tree with a function applied to every string."""
        if self.is_mapping:
            return Node({key: child.map_text(change) for key, child in self.value.items()}, self.origin)
        if self.is_list:
            return Node(tuple(child.map_text(change) for child in self.value), self.origin)
        if isinstance(self.value, str) and (changed := change(self.value)) != self.value:
            return replace(self, value=changed, text=None)
        return self


def typed(section: Node) -> Node:
    """Return a section that is written as a bare name as `{type: name}`, and any other as it is."""
    return Node({"type": section}, section.origin) if isinstance(section.value, str) else section


def nest(flat: Mapping[str, object]) -> dict[str, Any]:
    """Turn `{"a.b": 1}` into `{"a": {"b": 1}}`. Where `a` is a key too, `a.b` stays one key, so nothing is lost."""
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        branch, parts = tree, key.split(".")
        depth = 0
        while depth < len(parts) - 1 and ".".join(parts[: depth + 1]) not in flat:
            branch = branch.setdefault(parts[depth], {})
            depth += 1
        branch[".".join(parts[depth:])] = copy.deepcopy(value)
    return tree


def flatten(tree: Mapping[str, object], prefix: str = "") -> dict[str, Any]:
    """Turn `{"a": {"b": 1}}` into `{"a.b": 1}`. An empty mapping stays a value."""
    flat: dict[str, object] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat
