"""`vega list`."""

import sys
import textwrap
from contextlib import redirect_stdout

from vega.cli.outcome import print_json
from vega.cli.reference import describe_component, reference
from vega.config.findings import suggestion
from vega.errors import InputError
from vega.pipeline.afterwards import import_plugins
from vega.registry import ClassFactory, ClassType
from vega.registry.kinds import kind_label
from vega.storage.plain_data import to_json

_KINDS: dict[str, str] = {kind_label(kind): kind for name, kind in vars(ClassType).items() if name.isupper()}


def list_registry(word: str | None, plugins: list[str], as_json: bool, as_markdown: bool = False) -> None:
    with redirect_stdout(sys.stderr):
        import_plugins(plugins)
    kinds = [_kind(word)] if word else [kind for kind in _KINDS.values() if ClassFactory.is_exists(kind)]
    if as_markdown:
        print(reference(kinds, with_sections=word is None), end="")
    elif as_json:
        print_json(
            {kind_label(kind): [describe_component(kind, name) for name in ClassFactory.names(kind)] for kind in kinds}
        )
    elif word:
        for entry in (describe_component(kinds[0], name) for name in ClassFactory.names(kinds[0])):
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


def _indented(text: str) -> str:
    return textwrap.fill(text, 110, initial_indent="    ", subsequent_indent="    ")
