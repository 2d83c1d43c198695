"""A digest of the code behind a user's component, to notice on resume that it has changed.

It covers the component's definition and, by name, what that uses in its module and in the user's other modules.
Comments, docstrings, layout and unrelated definitions in the same file do not count.
"""

import ast
import hashlib
import inspect
import linecache
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from vega.users_code import is_users_file

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def code_digest(component: Any) -> str | None:
    """Return the digest, or None where Python has no source for the component."""
    module = sys.modules.get(getattr(component, "__module__", ""))
    statements = _statements(module)
    if module is None or not statements:
        return None
    qualified_name = getattr(component, "__qualname__", "")
    root = qualified_name.partition(".")[0]
    if root != qualified_name or not any(root in _bound_names(statement) for statement in statements):
        # Defined inside a function or a guard, whose other lines are none of its business.
        statements = [*_nested_definitions(statements, qualified_name), *_without(statements, root)]
        root = qualified_name.rpartition(".")[2]
    text = "\n".join(_reachable_code(module, statements, {root}, {module.__name__}))
    return hashlib.sha256(text.encode()).hexdigest()[:16] if text else None


def _reachable_code(module: ModuleType, statements: list[ast.stmt], roots: set[str], seen: set[str]) -> Iterator[str]:
    wanted, taken = set(roots), set[int]()
    while fresh := [i for i, line in enumerate(statements) if i not in taken and _bound_names(line) & wanted]:
        taken.update(fresh)
        wanted |= {node.id for i in fresh for node in ast.walk(statements[i]) if isinstance(node, ast.Name)}
    for index in sorted(taken):
        if not isinstance(statements[index], ast.Import | ast.ImportFrom):
            yield ast.unparse(statements[index])
    for name in sorted(wanted):
        for source in _source_modules(module, statements, name):
            if source.__name__ not in seen and is_users_file(getattr(source, "__file__", None) or ""):
                seen.add(source.__name__)
                lines = _statements(source)
                yield from _reachable_code(source, lines, set().union(*map(_bound_names, lines)), seen)


def _source_modules(module: ModuleType, statements: list[ast.stmt], name: str) -> Iterator[ModuleType]:
    """Yield the modules that an imported name comes from."""
    value = vars(module).get(name)
    if inspect.ismodule(value):
        yield value
    for statement in statements:
        imports_it = isinstance(statement, ast.ImportFrom) and {name, "*"} & _bound_names(statement)
        if imports_it and isinstance(statement, ast.ImportFrom):
            package = (module.__package__ or "").rsplit(".", statement.level - 1)[0] if statement.level else ""
            if source := sys.modules.get(".".join(filter(None, [package, statement.module]))):
                yield source


def _statements(module: ModuleType | None) -> list[ast.stmt]:
    try:
        tree = ast.parse("".join(linecache.getlines(getattr(module, "__file__", None) or "")))
    except (SyntaxError, ValueError):
        return []
    for node in ast.walk(tree):
        if isinstance(node, _DEFINITIONS) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    return tree.body


def _nested_definitions(statements: list[ast.stmt], qualified_name: str) -> list[ast.stmt]:
    *outer, name = qualified_name.split(".")
    homes = [line for line in statements if not outer or outer[0] in _bound_names(line)]
    return [node for home in homes for node in ast.walk(home) if isinstance(node, _DEFINITIONS) and node.name == name]


def _without(statements: list[ast.stmt], name: str) -> list[ast.stmt]:
    return [statement for statement in statements if name not in _bound_names(statement)]


def _bound_names(statement: ast.AST) -> set[str]:
    """Return the module-level names that a statement sets or changes."""
    if isinstance(statement, _DEFINITIONS):
        return {statement.name}
    if isinstance(statement, ast.alias):
        return {(statement.asname or statement.name).partition(".")[0]}
    if isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test):
        return set()
    if isinstance(getattr(statement, "ctx", None), ast.Store):
        return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
    return set().union(*map(_bound_names, ast.iter_child_nodes(statement)))
