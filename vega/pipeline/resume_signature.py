"""A step's resume signature: all that its results depend on, stored so that a resume can tell what has changed.

It includes a digest of the code behind each of the user's components. That covers the component's definition and, by
name, what it uses in its module and in the user's other modules. Comments, docstrings, layout and unrelated
definitions in the same file do not count.
"""

import ast
import hashlib
import inspect
import linecache
import sys
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from vega.config.diagnostics import Diagnostics
from vega.config.quota import Quota
from vega.config.reader import parse_scalar
from vega.pipeline.check import CheckedStep
from vega.pipeline.defaults import engines_of
from vega.registry.factory import user_entries
from vega.registry.kinds import kind_label
from vega.registry.objects import GivenObject
from vega.report.records import ResumeSignature
from vega.trainer.plan import SCRIPT_DIGEST
from vega.users_code import is_users_file

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_TRIAL_COUNTS = (
    ("search_algorithm", "trials"),
    ("search_algorithm", "policy", "num_sample"),
    ("search_algorithm", "num_samples"),
)
_MISPLACED = ("pretrained_model_file", "model_desc_file")  # which the first release ignored under `trainer`
# These change no result. Where data and files are does not matter either, since their content is compared.
_FREE_KEYS = {
    "trainer": {"timeout", "distributed.timeout", "script", "keep_checkpoint_max", *_MISPLACED},
    "model": {"pretrained", "pretrained_model_file", "model_desc_file"},
    "search_algorithm": {"warm_start.task"},
    "pipe_step": {"models_folder", "hps_folder"},
}
_FREE_DATA_KEYS = {"num_workers", "pin_memory", "download", "data_path", "image_root", "cached"}  # of any split
# The first release stored tasks with these keys, and ignored them. They are refused, so they must be free to go.
_IGNORED = ("adaptive_muti_loss", "use_unsupervised_pretrain", "is_detection_trainer", "is_gan_trainer", "is_fusion")


def signature_of_step(step: CheckedStep, quota: Quota) -> ResumeSignature:
    """Return the settings, data digests and code digests on which a step's results depend, as they are now."""
    info = step.info
    written = [step.written, *(model.desc for model in info.outputs if model.desc)]
    words = {node.value.lower() for tree in written for node in tree.walk() if isinstance(node.value, str)}
    code = {
        f"{kind_label(kind)} {name}": _code_digest(component)
        for (kind, name), component in user_entries()[0].items()
        if name.lower() in words
    }
    data = {**info.data.digests, **info.inputs.digests}
    if SCRIPT_DIGEST in data:
        code[SCRIPT_DIGEST] = data.pop(SCRIPT_DIGEST)
    bounds, limits = [], None
    if info.search:  # the quota applies to searches alone
        bounds = [bound.text for bound in quota.bounds] + (["model_valid"] if quota.model_valid else [])
        limits = [quota.hours.get(step.name), quota.trials.get(step.name), list(quota.target or ())]
    config, engines = step.written.plain(), engines_of(step.section)
    return ResumeSignature(config=config, engines=engines, quota=bounds or None, limits=limits, data=data, code=code)


def trial_counts(signature: ResumeSignature) -> list[object]:
    """Return the settings that say how long a search goes on, which a resume may change."""
    return [signature["limits"], *(_get(signature["config"], path) for path in _TRIAL_COUNTS)]


def report_changes(
    step: CheckedStep, before: ResumeSignature, now: ResumeSignature, diagnostics: Diagnostics, accept_code: bool
) -> None:
    """Report as an error each change of settings, data or code since a step ran that forbids resuming it."""
    advice = f"Undo that, or run the step afresh with --from-step {step.name}"
    errors = diagnostics.error_count
    for path, old, new in _differences(before["config"], now["config"], ()):
        free = _is_free(path, knows_data=bool(now["data"])) and "{local_base_path}" not in f"{old}{new}"
        if not free and path not in _TRIAL_COUNTS and not _keeps_what_ran(path, old, new):
            node = step.written
            for key in path:
                node = node[key]
            diagnostics.error(node, f"was {_show(old)} when step '{step.name}' ran, and is now {_show(new)}. {advice}")
    if diagnostics.error_count == errors and before["engines"] != now["engines"]:
        diagnostics.error(step.written, f"general.backend has changed since the step ran. {advice}")
    if before["quota"] != now["quota"]:
        old, new = _show(before["quota"]), _show(now["quota"])
        diagnostics.error(step.written, f"general.quota was {old} when it ran, and is now {new}. {advice}")
    if diagnostics.error_count == errors:  # other settings explain other data
        for name in sorted(before["data"].keys() | now["data"].keys()):
            if before["data"].get(name) != now["data"].get(name):
                diagnostics.error(step.written, f"its {name} has changed since the step ran. {advice}")
    for name, digest in now["code"].items():
        if not accept_code and digest and before["code"].get(name, digest) not in (digest, None):
            fix = "; if the results so far still hold, as after a bug fix, add --accept-code-changes"
            diagnostics.error(step.written, f"the code of the {name} has changed since the step ran. {advice}{fix}")


def _keeps_what_ran(path: tuple[str, ...], old: object, new: object) -> bool:
    """Tell whether an edit is allowed because a task from the first release needs it to resume unchanged."""
    return (new is None and path[-1] in _IGNORED) or (old is None and path[-1] == "latency_device")


def _is_free(path: tuple[str, ...], knows_data: bool) -> bool:
    if path[0] not in (*_FREE_KEYS, "dataset") and len(path) > 1:  # a multi-task step's sections are one level down
        path = path[1:]
    section, *keys = path
    if section == "dataset":
        return knows_data and path[-1] in _FREE_DATA_KEYS
    return ".".join(keys) in _FREE_KEYS.get(section, ())


def _differences(old: Any, new: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], object, object]]:
    """Yield the path and both values of each changed key. A missing section counts as empty, but 0 and false do not."""
    if isinstance(old or {}, Mapping) and isinstance(new or {}, Mapping) and (old or new) and 0 not in (old, new):
        for key in {**(old or {}), **(new or {})}:
            yield from _differences((old or {}).get(key), (new or {}).get(key), (*path, key))
    elif _canonical(old, path[-1]) != _canonical(new, path[-1]):
        yield path, old, new


def _canonical(value: object, key: str) -> object:
    """Make spellings of one setting equal: quoted or not, a type's name in any case, keys in any order."""
    if isinstance(value, Mapping):
        return {name: _canonical(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_canonical(item, key) for item in value]
    if isinstance(value, str):
        value = value.lower() if key == "type" else parse_scalar(value)
    return "nan" if value != value else value


def _get(tree: object, path: tuple[str, ...]) -> object:
    for key in path:
        tree = tree.get(key) if isinstance(tree, Mapping) else None
    return tree


def _show(value: object) -> str:
    return "not set" if value is None else f"{value!r:.100}"


def _code_digest(component: object) -> str | None:
    """Return a digest of the code behind a user's component, or None if Python has no source for it."""
    if isinstance(component, GivenObject):
        is_users = is_users_file(getattr(sys.modules.get(getattr(component.code, "__module__", "")), "__file__", ".py"))
        return f"{(is_users and _code_digest(component.code)) or ''}{component.digest}" or None
    module = sys.modules.get(getattr(component, "__module__", ""))
    file = Path(getattr(module, "__file__", None) or "").absolute()
    if not (statements := _statements(file)):
        return _cell_digest(component)
    qualified_name = getattr(component, "__qualname__", "")
    root = qualified_name.partition(".")[0]
    if root != qualified_name or not any(root in _bound_names(statement) for statement in statements):
        # Defined inside a function or an `if`, whose other lines must not affect the digest.
        statements = [*_nested_definitions(statements, qualified_name), *_without(statements, root)]
        root = qualified_name.rpartition(".")[2]
    text = "\n".join(_reachable_code(file, statements, {root}, {file}))
    return hashlib.sha256(text.encode()).hexdigest()[:16] if text else None


def _cell_digest(component: Any) -> str | None:
    """Return a digest of a function that a notebook defines. Python keeps its text, but not that of what it uses."""
    try:
        text = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(component))))
    except (OSError, TypeError, SyntaxError):
        return None
    return hashlib.sha256(text.encode()).hexdigest()[:16]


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
