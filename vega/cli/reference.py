"""`vega list`: the registered components, with the keys that their signatures take."""

import inspect
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import asdict, is_dataclass
from typing import Any, Literal, NotRequired, TypedDict, get_args, get_origin

from vega.cli.output import print_json
from vega.config.binding import REQUIRED, signature_of
from vega.config.diagnostics import suggestion
from vega.config.node import Node, flatten
from vega.errors import InputError
from vega.pipeline.stored_task import import_plugins
from vega.registry import ClassFactory, ClassType
from vega.registry.builtins import NAMESPACES
from vega.registry.kinds import kind_label
from vega.storage.plain_data import plain, to_json

# The framework passes these arguments itself, so a pipeline does not set them.
_SUPPLIED = {
    ClassType.OPTIMIZER: {"params"},
    ClassType.LR_SCHEDULER: {"optimizer"},
    ClassType.PIPE_STEP: {"name"},
    ClassType.SEARCH_ALGORITHM: {"search_space", "problem"},
    ClassType.SCORE: {"network", "batches", "loss"},
    ClassType.DATASET: {"mode", "hps"},
    ClassType.TRAINER: {"trial", "model", "id", "hps", "model_desc"},
}
_WITHOUT_KEYS = (ClassType.PREPROCESSOR,)  # its arguments are fitted to the data, and never written in a pipeline
_OPENING = """\
# Reference

Written by `vega list --markdown`, from the registry. A key stands with its default, or with its choices and the default
first. One in bold is required, and one alone has no default or takes a section. The other pages say what they mean.
Choices that only Vega has, such as `tensorflow`, are known in order to be [refused by name](from-vega.md).
"""
_KINDS: dict[str, str] = {kind_label(kind): kind for name, kind in vars(ClassType).items() if name.isupper()}


class _Option(TypedDict):
    """One key of a component, as `vega list --json` prints it."""

    name: str
    required: bool
    default: object
    choices: NotRequired[list[object]]


class _Entry(TypedDict):
    """One component, as `vega list --json` prints it."""

    name: str
    summary: str
    options: list[_Option]


def list_registry(word: str | None, plugins: list[str], as_json: bool, as_markdown: bool = False) -> None:
    """Print the components of the kind that `word` names, with their options, or else the names of all components."""
    with redirect_stdout(sys.stderr):
        import_plugins(plugins)
    kinds = [_kind(word)] if word else [kind for kind in _KINDS.values() if ClassFactory.is_exists(kind)]
    if as_markdown:
        print(_markdown(kinds, with_sections=word is None), end="")
    elif as_json:
        print_json({kind_label(kind): [_describe(kind, name) for name in ClassFactory.names(kind)] for kind in kinds})
    elif word:
        for entry in (_describe(kinds[0], name) for name in ClassFactory.names(kinds[0])):
            keys = (o["name"] if o["required"] else f"{o['name']}={to_json(o['default'])}" for o in entry["options"])
            print(entry["name"], *(_indented(text) for text in (entry["summary"], ", ".join(keys)) if text), sep="\n")
    else:
        for kind in kinds:
            print(kind_label(kind), _indented(", ".join(ClassFactory.names(kind))), sep="\n")
        print("\n`vega list KIND` shows their options.")


def _kind(word: str) -> str:
    label = word.lower().replace("-", "_").replace("optimizer", "optimizer")
    for spelling in (label, label.removesuffix("s"), label.removesuffix("es")):
        matches = [kind for name, kind in _KINDS.items() if spelling in (name, kind, name.rpartition("_")[2])]
        if matches:
            return _KINDS.get(spelling, matches[0])
    raise InputError(f"there is no kind '{word}'{suggestion(label, _KINDS)}")


def _describe(kind: str, name: str) -> _Entry:
    component = ClassFactory.get_cls(kind, name)
    owners = [] if kind in _WITHOUT_KEYS else filter(None, (component, getattr(component, "settings_class", None)))
    summary = (inspect.getdoc(component) or "").partition("\n\n")[0].replace("\n", " ")
    options = [option for owner in owners for option in _options(owner, _SUPPLIED.get(kind, ()))]
    return {"name": name, "summary": summary if component.__doc__ else "", "options": options}


def _markdown(kinds: Sequence[str], with_sections: bool) -> str:
    lines = [_OPENING, *(_sections() if with_sections else ())]
    for kind in kinds:
        lines += [f"## {kind_label(kind)}", ""]
        if kind in NAMESPACES:
            lines += [f"Every one of `{NAMESPACES[kind][0].partition('.modules')[0]}`, with its own keys, and:", ""]
        lines += ["| Name | What it is | Keys |", "|---|---|---|", *_rows(kind), ""]
    return "\n".join(lines[:-1]) + "\n"


def _sections() -> list[str]:
    from vega.config.general import GeneralSettings
    from vega.datasets.plan import SplitSettings
    from vega.trainer.settings import EvaluatorSettings, ModelSettings

    classes = dict(general=GeneralSettings, dataset=SplitSettings, model=ModelSettings, evaluator=EvaluatorSettings)  # noqa: C408
    rows = (f"| `{name}` | {_keys(_options(owner, ()))} |" for name, owner in classes.items())
    return ["## Sections", "", "| Section | Keys |", "|---|---|", *rows, ""]


def _rows(kind: str) -> Iterator[str]:
    """Yield a kind's table rows. Aliases share a row, and a subclass shows only the keys that it changes."""
    names: dict[Any, list[str]] = {}
    for name in ClassFactory.names(kind):
        component = ClassFactory.get_cls(kind, name)
        if not (component.__module__.startswith("torch.") and component.__name__ == name):
            names.setdefault(component, []).append(name)
    for component, aliases in names.items():
        entry, listed = _describe(kind, aliases[0]), ", ".join(f"`{name}`" for name in aliases)
        if component.__module__.startswith("torch."):
            yield f"| {listed} | Another name for `{component.__name__}`. | |"
            continue
        options, like = entry["options"], ""
        if parent := next((base for base in getattr(component, "__mro__", ())[1:] if base in names), None):
            inherited = _describe(kind, names[parent][0])["options"]
            if {option["name"] for option in inherited} <= {option["name"] for option in options}:
                options = [option for option in options if option not in inherited]
                like = f"As `{names[parent][0]}`{', with ' if options else ''}"
        yield f"| {listed} | {entry['summary'].replace('|', '/')} | {like}{_keys(options)} |"


def _options(owner: Any, supplied: Iterable[str]) -> Iterator[_Option]:
    for option in (option for option in signature_of(owner).options.values() if option.name not in supplied):
        required = option.default is REQUIRED and option.annotation is not Node
        default = None if option.default is REQUIRED or option.annotation is Node else option.default
        default = asdict(default) if is_dataclass(default) and not isinstance(default, type) else default
        for key, value in flatten({option.name: plain(default)}).items():
            listed = _Option(name=key, required=required, default=value)
            if get_origin(option.annotation) is Literal:
                listed["choices"] = list(get_args(option.annotation))
            yield listed


def _keys(options: Iterable[_Option]) -> str:
    def shown(option: _Option) -> str:
        name, default = option["name"], option["default"]
        values = [] if default in (None, [], {}) else [default]
        values += [choice for choice in option.get("choices", ()) if choice != default]
        texts = " / ".join(value if isinstance(value, str) and value else to_json(value) for value in values)
        code = f"`{name}: {texts}`" if texts else f"`{name}`"
        return f"**{code}**" if option["required"] else code

    return ", ".join(map(shown, options))


def _indented(text: str) -> str:
    return textwrap.fill(text, 110, initial_indent="    ", subsequent_indent="    ")
