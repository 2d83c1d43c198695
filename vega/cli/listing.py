"""`vega list`."""

import inspect
import sys
import textwrap
from contextlib import redirect_stdout
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any

from vega.cli.outcome import print_json
from vega.config.dotted import flatten
from vega.config.findings import Findings, suggestion
from vega.config.node import Node, Origin
from vega.config.signature import REQUIRED, signature_of
from vega.errors import InputError
from vega.pipeline.load import load_plugins
from vega.registry import ClassFactory, ClassType
from vega.registry.kinds import kind_label
from vega.storage.files import plain, to_json

_KINDS: dict[str, str] = {kind_label(kind): kind for name, kind in vars(ClassType).items() if name.isupper()}
# The framework passes these itself.
_SUPPLIED = {
    ClassType.OPTIMIZER: {"params"},
    ClassType.LR_SCHEDULER: {"optimizer"},
    ClassType.PIPE_STEP: {"name"},
    ClassType.SEARCH_ALGORITHM: {"search_space"},
    ClassType.SCORE: {"network", "batches", "loss"},
    ClassType.DATASET: {"mode", "hps"},
    ClassType.TRAINER: {"trial", "model", "id", "hps", "model_desc"},
}


def list_registry(word: str | None, plugins: list[str], as_json: bool) -> None:
    findings = Findings()
    with redirect_stdout(sys.stderr):
        load_plugins(Node.of(plugins, Origin("--plugin")), Path.cwd(), findings)
    kinds = [_kind(word)] if word else [kind for kind in _KINDS.values() if ClassFactory.is_exists(kind)]
    if as_json:
        print_json({kind_label(kind): [_entry(kind, name) for name in ClassFactory.names(kind)] for kind in kinds})
    elif word:
        for entry in (_entry(kinds[0], name) for name in ClassFactory.names(kinds[0])):
            options = ", ".join(
                o["name"] + ("" if o["required"] else f"={to_json(o['default'])}") for o in entry["options"]
            )
            print(entry["name"], *(_indented(text) for text in (entry["summary"], options) if text), sep="\n")
    else:
        for kind in kinds:
            print(kind_label(kind), _indented(", ".join(ClassFactory.names(kind))), sep="\n")
        print("\n`vega list KIND` shows their options.")


def _kind(word: str) -> str:
    label = word.lower().replace("-", "_").replace("optimiser", "optimizer")
    for spelling in (label, label.removesuffix("s"), label.removesuffix("es")):
        matches = [kind for name, kind in _KINDS.items() if spelling in (name, kind, name.rpartition("_")[2])]
        if matches:
            return _KINDS.get(spelling, matches[0])
    raise InputError(f"there is no kind '{word}'{suggestion(label, _KINDS)}")


def _entry(kind: str, name: str) -> dict[str, Any]:
    component = ClassFactory.get_cls(kind, name)
    signatures = [signature_of(owner) for owner in (component, getattr(component, "settings_class", None)) if owner]
    options = []
    for option in (o for s in signatures for o in s.options.values() if o.name not in _SUPPLIED.get(kind, ())):
        required = option.default is REQUIRED and option.annotation is not Node
        default = None if option.default is REQUIRED or option.annotation is Node else option.default
        default = asdict(default) if is_dataclass(default) and not isinstance(default, type) else default
        options += [
            {"name": key, "required": required, "default": value}
            for key, value in flatten({option.name: plain(default)}).items()
        ]
    summary = (inspect.getdoc(component) or "").partition("\n\n")[0].replace("\n", " ")
    return {"name": name, "summary": summary if component.__doc__ else "", "options": options}


def _indented(text: str) -> str:
    return textwrap.fill(text, 110, initial_indent="    ", subsequent_indent="    ")
