"""Reading a pipeline's file, in YAML, JSON or Python, into a tree of nodes.

YAML and JSON are read within limits, and nothing in them is evaluated. The dialect is YAML 1.1 without its traps:
`1e-3` is a number, `010` is ten, and `12:30` and dates stay text.
"""

import json
import math
import re
import runpy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from vega.config.diagnostics import ConfigError, Diagnostics, config_error
from vega.config.node import MAX_CHARACTERS, MAX_DEPTH, MAX_VALUES, Node, Origin
from vega.errors import describe_with_place

_MAX_FILE_BYTES = 2 * 2**20

_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ufffe\uffff]")
_WORDS: dict[str, bool | float | None] = {
    **dict.fromkeys(["", "~", "null"]),
    **dict.fromkeys(["true", "yes", "on"], True),
    **dict.fromkeys(["false", "no", "off"], False),
    **{".inf": math.inf, "+.inf": math.inf, "-.inf": -math.inf, ".nan": math.nan},
}
_DIGITS = "[0-9]+(?:_[0-9]+)*"
_INTEGER = re.compile(f"[-+]?{_DIGITS}")
_HEXADECIMAL = re.compile("[-+]?0x[0-9a-fA-F]+")
_FLOAT = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?")
_LONGEST_NUMBER = 100
_PARSER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_STANDARD = "tag:yaml.org,2002:"
_COLLECTION_TAGS = {None, "!", *(_STANDARD + name for name in ("map", "seq", "python/tuple"))}
_ODD_SPACE = re.compile("[\u00a0\u2000-\u200b\u202f\u3000\ufeff]")
_CURLY_QUOTES = "\u2018\u201c"
_DATA = (Mapping, list, tuple, str, int, float)


def read_file(path: Path, diagnostics: Diagnostics) -> Node:
    """Read a YAML or JSON file. Mistakes that leave the rest readable go to `diagnostics`; others raise ConfigError."""
    text = read_text(path)
    if path.suffix.lower() == ".json":
        text = _json_as_yaml(text, str(path))
    return parse(text, str(path), diagnostics)


def run_file(path: Path) -> Node:
    """Run a pipeline that is written in Python. Its keys are its public module-level names that hold data."""
    where = Origin(str(path))
    if not path.is_file():
        raise config_error(where, "cannot read the file: there is none")
    try:
        names = runpy.run_path(str(path), run_name="vega_pipeline_file")
    except (Exception, SystemExit) as error:
        raise config_error(where, describe_with_place(error)) from error
    return Node.of({k: v for k, v in names.items() if isinstance(v, _DATA) and not k.startswith("_")}, where)


def parse(text: str, source: str, diagnostics: Diagnostics) -> Node:
    """Read YAML text as `read_file` does, naming `source` as the origin of its values."""
    try:
        return _TreeBuilder(text, source, diagnostics).document()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, source) from error
    except (yaml.YAMLError, ValueError) as error:
        raise config_error(Origin(source), f"not valid YAML: {error}") from error


def read_text(path: Path) -> str:
    """Return the text of a small file. Raise ConfigError if it is unreadable, too large, or not text."""
    where = Origin(str(path))
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise config_error(where, f"cannot read the file: {getattr(error, 'strerror', error)}") from error
    if len(data) > _MAX_FILE_BYTES:
        raise config_error(where, f"the file is larger than {_MAX_FILE_BYTES // 2**20} MiB")
    return decode(data, str(path))


def decode(data: bytes, source: str) -> str:
    """Return bytes in UTF-8, UTF-16 or UTF-32 as text with plain newlines. Errors name `source` and the line."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        fault = f"byte 0x{error.object[error.start]:02x} is not valid {error.encoding.upper()}"
        raise config_error(Origin(source, line), f"{fault}; save the file as UTF-8") from error
    # Ctrl-Z is the end mark that some Windows tools append.
    text = text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
    if control := _CONTROL.search(text):
        line = text.count("\n", 0, control.start()) + 1
        raise config_error(Origin(source, line), f"control character U+{ord(control[0]):04X}; is this a text file?")
    return text


def parse_scalar(text: str) -> Any:
    """Return the value of an unquoted YAML scalar: None, a boolean, a number, or else the text itself."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    number = as_number(text)
    return text if number is None else number


def as_number(value: object) -> int | float | None:
    """Return a value as a number, parsing text such as `1e-3`, or None if it is not one. Booleans are not."""
    if isinstance(value, int | float):
        return None if isinstance(value, bool) else value
    if not isinstance(value, str) or len(text := value.strip()) > _LONGEST_NUMBER:
        return None
    if _INTEGER.fullmatch(text):
        return int(text)
    if _HEXADECIMAL.fullmatch(text):
        return int(text, 16)
    return float(text) if _FLOAT.fullmatch(text) else None


def json_fault(text: str, error: json.JSONDecodeError) -> str:
    """Name the usual causes of a syntax error in JSON more plainly than the parser does."""
    before, after = text[: error.pos].rstrip(), text[error.pos :]
    faults = {
        "the file is empty": not text.strip(),
        "JSON has no comments": after.startswith(("//", "/*", "#")),
        "a comma stands before a closing bracket": before.endswith(",") and after.startswith(("]", "}")),
        "remove the Markdown fence": after.startswith("```"),
        "text needs straight double quotes": after.startswith(("'", *_CURLY_QUOTES)),
    }
    return next((fault for fault, found in faults.items() if found), error.msg)


@dataclass(frozen=True)
class _Anchor:
    """A YAML anchor's node, and how much each alias to it adds toward the limits."""

    node: Node
    values: int
    characters: int
    depth: int


class _TreeBuilder:
    """Builds nodes from the YAML parser's events, and refuses a file that expands past the limits."""

    def __init__(self, text: str, source: str, diagnostics: Diagnostics) -> None:
        self._events = yaml.parse(text, Loader=_PARSER)
        self._source = source
        self._diagnostics = diagnostics
        self._anchors: dict[str, _Anchor] = {}
        self._values = 0
        self._characters = 0
        self._deepest = 0

    def document(self) -> Node:
        found = Node(None, Origin(self._source))
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                node = self._node(event, self._at(event, ""), 0)
                if node.given and found.given:
                    raise config_error(node.origin, "a second document starts here; remove the '---' above it")
                found = node if node.given else found
        return found

    def _at(self, event: Any, path: str) -> Origin:
        return Origin(self._source, event.start_mark.line + 1, path)

    def _count(self, values: int, characters: int, depth: int, origin: Origin) -> None:
        self._values += values
        self._characters += characters
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise config_error(replace(origin, path=""), f"nested more than {MAX_DEPTH} levels deep")
        if self._values > MAX_VALUES:
            raise config_error(origin, f"more than {MAX_VALUES:,} values, counting what aliases expand to")
        if self._characters > MAX_CHARACTERS:
            message = f"more than {MAX_CHARACTERS:,} characters, counting what aliases expand to"
            raise config_error(replace(origin, path=origin.path[:100]), message)

    def _node(self, event: Any, origin: Origin, depth: int) -> Node:
        if isinstance(event, yaml.AliasEvent):
            anchor = self._anchors.get(event.anchor or "")
            if anchor is None:
                raise config_error(origin, f"the alias *{event.anchor} has no complete anchor above it")
            self._count(anchor.values, anchor.characters + len(origin.path), depth + anchor.depth, origin)
            return replace(anchor.node, origin=origin)
        values_before, characters_before = self._values, self._characters
        deepest_before, self._deepest = self._deepest, 0
        # A key is part of the path of everything below it, so a long one counts each time.
        self._count(1, len(getattr(event, "value", "")) + len(origin.path), depth, origin)
        if isinstance(event, yaml.ScalarEvent):
            node = self._scalar(event, origin)
        elif event.tag not in _COLLECTION_TAGS:
            raise _bad_tag(event.tag, origin)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = self._sequence(origin, depth)
        else:
            node = self._mapping(origin, depth)
        if event.anchor:
            values, characters = self._values - values_before, self._characters - characters_before
            self._anchors[event.anchor] = _Anchor(node, values, characters, self._deepest - depth)
        self._deepest = max(self._deepest, deepest_before)
        return node

    def _scalar(self, event: Any, origin: Origin) -> Node:
        text, tag = event.value, (event.tag or "").removeprefix(_STANDARD)
        if tag in ("str", "!") or (not tag and event.style):
            return Node(text, origin, text)
        if tag not in ("", "int", "float", "bool", "null"):
            raise _bad_tag(event.tag, origin)
        value = parse_scalar(text)
        if tag == "float" and as_number(value) is not None:
            value = float(value)
        if tag and type(value).__name__ != tag.replace("null", "NoneType"):
            self._diagnostics.error(Node(None, origin), f"{text!r} is not a valid !!{tag}")
        elif isinstance(value, str):
            self._check_typography(text, origin)
        return Node(value, origin, text)

    def _check_typography(self, text: str, origin: Origin) -> None:
        """Catch what pasting from a web page or word processor leaves in unquoted text."""
        if space := _ODD_SPACE.search(text[:1] + text[-1:] + "".join(re.findall("[:-](.)", text))):
            self._diagnostics.error(Node(None, origin), _about_space(space[0]))
        elif text and text[0] in _CURLY_QUOTES:
            self._diagnostics.error(Node(None, origin), f"{text} is in typographic quotes; use straight ones")

    def _sequence(self, origin: Origin, depth: int) -> Node:
        items: list[Node] = []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            items.append(self._node(event, self._at(event, origin.below(len(items)).path), depth + 1))
        return Node(tuple(items), origin)

    def _mapping(self, origin: Origin, depth: int) -> Node:
        entries: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key_node = self._node(event, self._at(event, origin.path), depth + 1)
            if key_node.is_mapping or key_node.is_list:
                raise config_error(key_node.origin, "a key must be a word; quote a value that starts with '{' or '['")
            key = key_node.as_text
            child = self._node(next(self._events), key_node.origin.below(key), depth + 1)
            if key == "<<" and not getattr(event, "style", None):
                for base in child.items:
                    if not base.is_mapping:
                        self._diagnostics.error(base, "'<<' takes a mapping or a list of mappings")
                    merged = {**base.entries, **merged}
            elif key in entries:
                self._diagnostics.error(child, f"duplicate key; it is also on line {entries[key].origin.line}")
            else:
                entries[key] = child
        return Node(merged | entries, origin)


def _about_space(space: str) -> str:
    return f"a special space (U+{ord(space):04X}) stands where a plain one belongs; retype it"


def _bad_tag(tag: str, origin: Origin) -> ConfigError:
    return config_error(origin, f"the tag {tag.replace(_STANDARD, '!!')} is not allowed: a file holds plain data only")


def _syntax_error(error: yaml.MarkedYAMLError, text: str, source: str) -> ConfigError:
    lines = text.split("\n")
    mark = error.problem_mark or error.context_mark
    index = min(mark.line, len(lines) - 1) if mark else 0
    start = min(error.context_mark.line, index) if error.context_mark else index
    if "nesting depth" in str(error.problem):  # the parser looks ahead, and may meet its own limit before ours
        return config_error(Origin(source, index + 1), f"nested more than {MAX_DEPTH} levels deep")
    if lines[index].startswith("```"):
        return config_error(Origin(source, index + 1), "not valid YAML: remove the Markdown fence")
    for suspect in (index, start, max(index - 1, 0)):
        if space := _ODD_SPACE.search(lines[suspect]):
            return config_error(Origin(source, suspect + 1), _about_space(space[0]))
        if re.match(r"[ -]*\t", lines[suspect]):
            return config_error(Origin(source, suspect + 1), "a tab is used to indent; YAML needs spaces")
    context = f" ({error.context}, from line {start + 1})" if error.context else ""
    hint = "; quote a value that starts with '{'" if re.search(r": *\{\w+\}", lines[index]) else ""
    return config_error(Origin(source, index + 1), f"not valid YAML: {error.problem}{context}{hint}")


def _json_as_yaml(text: str, source: str) -> str:
    """Check JSON's own syntax, then respell the few things that the YAML parser would read differently."""
    try:
        json.loads(text, parse_int=str)
    except json.JSONDecodeError as error:
        raise config_error(Origin(source, error.lineno), f"not valid JSON: {json_fault(text, error)}") from error
    except RecursionError as error:
        raise config_error(Origin(source), f"nested more than {MAX_DEPTH} levels deep") from error

    def respell(match: re.Match[str]) -> str:
        if match[1] is None:
            return {"\t": " ", "NaN": ".nan", "Infinity": ".inf"}[match[0]]
        escaped = (c if " " <= c <= "~" and c not in '"\\' else f"\\U{ord(c):08x}" for c in json.loads(match[1]))
        return f'"{"".join(escaped)}"' + (": " + "\n" * match[2].count("\n") if match[2] else "")

    return re.sub(r'("(?:[^"\\]|\\.)*")(\s*:)?|\t|NaN|Infinity', respell, text)
