"""`ref:` lets a section of a step start from another section."""

from vega.config.diagnostics import Diagnostics, config_error, suggestion
from vega.config.node import MAX_CHARACTERS, MAX_DEPTH, MAX_VALUES, Node

_REPLACED_WHOLE = frozenset({"loss", "metric", "lr_scheduler", "optim", "model_desc", "transforms"})
_NEVER_INHERITED = ("callbacks", "lazy_built", "max_train_steps", "with_train")


class RefResolver:
    """Replaces each `ref` by the section that it names. A chain of them may run through later sections."""

    def __init__(self, root: Node, diagnostics: Diagnostics) -> None:
        self._root = root
        self._diagnostics = diagnostics
        self._values = 0
        self._characters = 0

    def step(self, name: str) -> Node | None:
        """Return a step with its sections resolved, or None if a `ref` is broken."""
        step = self._root[name]
        errors = self._diagnostics.error_count
        resolved = {key: self._resolve(section, [f"{name}.{key}"]) for key, section in step.entries.items()}
        for task in (item.as_text for item in resolved.get("pipe_step", Node())["tasks"].items):
            if (own := resolved.get(task)) and own.is_mapping:  # a task has sections of its own
                sections = {key: self._resolve(child, [f"{name}.{task}.{key}"]) for key, child in own.entries.items()}
                resolved[task] = own.with_entries(sections)
        return step.with_entries(resolved) if self._diagnostics.error_count == errors else None

    def _resolve(self, section: Node, trail: list[str]) -> Node:
        if "ref" not in section:
            return section
        ref, own = section["ref"], section.without("ref")
        target = self._target(ref, trail)
        return target.without(*_NEVER_INHERITED).merged(own, _REPLACED_WHOLE) if target else own

    def _target(self, ref: Node, trail: list[str]) -> Node | None:
        if not isinstance(ref.value, str):
            return self._refuse(ref, "needs a dotted path such as 'search.trainer'")
        if len(trail) > MAX_DEPTH:
            return self._refuse(ref, f"the chain of refs is longer than {MAX_DEPTH}")
        node, path = self._root, ""
        for key in ref.value.split("."):
            if key not in node:
                owner = f"'{path}'" if path else "the file"
                return self._refuse(ref, f"{owner} has no '{key}'{suggestion(key, node.entries)}")
            node, path = node[key], f"{path}.{key}".lstrip(".")
            if "ref" in node:
                if path in trail:
                    return self._refuse(ref, f"refs form a cycle: {' -> '.join([*trail[trail.index(path) :], path])}")
                node = self._resolve(node, [*trail, path])
        self._count(node, ref)
        return node if node.is_mapping else self._refuse(ref, f"'{ref.value}' is not a section")

    def _count(self, copied: Node, ref: Node) -> None:
        """Hold what refs copy to the limits for aliases, since they multiply a file's content in the same way."""
        for part in copied.walk():
            self._values += 1
            self._characters += len(part.text or "") + sum(map(len, part.entries))
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            limits = f"{MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters"
            raise config_error(ref.origin, f"refs copy more than {limits}")

    def _refuse(self, ref: Node, message: str) -> Node | None:
        self._diagnostics.error(ref, message)
        return None
