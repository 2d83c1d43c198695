"""A digest of the code behind a user's component, to notice on resume that it has changed.

It covers the component's definition and, by name, what that uses in its module and in the user's other modules.
Comments, docstrings, layout and unrelated definitions in the same file do not count.
"""

import ast
import hashlib
import linecache
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vega.users_code import is_users_file

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def code_digest(component: Any) -> str | None:
    """Return the digest, or None where Python has no source for the component."""
    module = sys.modules.get(getattr(component, "__module__", ""))
    file = Path(getattr(module, "__file__", None) or "").absolute()
    if not (statements := _statements(file)):
        return None
    qualified_name = getattr(component, "__qualname__", "")
    root = qualified_name.partition(".")[0]
    if root != qualified_name or not any(root in _bound_names(statement) for statement in statements):
        # Defined inside a function or a guard, whose other lines are none of its business.
        statements = [*_nested_definitions(statements, qualified_name), *_without(statements, root)]
        root = qualified_name.rpartition(".")[2]
    text = "\n".join(_reachable_code(file, statements, {root}, {file}))
    return hashlib.sha256(text.encode()).hexdigest()[:16] if text else None


def _reachable_code(file: Path, statements: list[ast.stmt], roots: set[str], seen: set[Path]) -> Iterator[str]:
    wanted, taken = {*roots, "*"}, set[int]()
    while fresh := [i for i, line in enumerate(statements) if i not in taken and _bound_names(line) & wanted]:
        taken.update(fresh)
        wanted |= {node.id for i in fresh for node in ast.walk(statements[i]) if isinstance(node, ast.Name)}
    used = [statements[index] for index in sorted(taken)]
    yield from (ast.unparse(line) for line in used if not isinstance(line, ast.Import | ast.ImportFrom))
    for imported in (path for line in used for node in ast.walk(line) for path in _imported_files(node, file)):
        if imported not in seen:
            seen.add(imported)
            lines = _statements(imported)
            yield from _reachable_code(imported, lines, set().union(*map(_bound_names, lines)), seen)


def _imported_files(node: ast.AST, importer: Path) -> Iterator[Path]:
    """Yield the user's own files that an import reads. Found on disk, since one inside a function has not run yet."""
    if not isinstance(node, ast.Import | ast.ImportFrom):
        return
    level = getattr(node, "level", 0)
    folders = list(importer.parents[level - 1 : level]) if level else [Path(folder).absolute() for folder in sys.path]
    for alias in node.names:
        parts = [*filter(None, (getattr(node, "module", None) or "").split(".")), *alias.name.split(".")]
        for depth in range(1, len(parts) + 1):
            stems = (folder.joinpath(*parts[:depth]) for folder in folders)
            candidates = (path for stem in stems for path in (stem / "__init__.py", stem.with_suffix(".py")))
            if (found := next(filter(Path.is_file, candidates), None)) and is_users_file(str(found)):
                yield found


def _statements(file: Path) -> list[ast.stmt]:
    try:
        linecache.checkcache(str(file))
        tree = ast.parse("".join(linecache.getlines(str(file))))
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
