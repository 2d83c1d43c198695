"""Writing a pipeline as short YAML with comments, which no YAML library of ours can do."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence

import yaml

from vega.config.reader import parse_scalar

_WIDTH = 120
_WORD = re.compile(r"\.?[\w/][\w/.-]*", re.ASCII)


def yaml_text(heading: Sequence[str], sections: Mapping[str, object], comments: Mapping[str, str]) -> str:
    """Return `sections` below the comment `heading`. `comments` has one for any line, under the line's dotted key."""
    lines = [f"# {_printable(line)}" for line in heading]
    for key, value in sections.items():
        is_step = key not in ("general", "pipeline")
        lines += [""] * is_step + list(_lines(key, value, key, "", comments))
    return "\n".join(lines) + "\n"


def _lines(key: str, value: object, path: str, indent: str, comments: Mapping[str, str]) -> Iterator[str]:
    """Yield a value on one line if it fits there and nothing inside it has a comment, and else a line for each part."""
    start, comment = f"{indent}{_flow(key)}:", f"    # {_printable(comments[path])}" if comments.get(path) else ""
    line = f"{start} {_flow(value)}"
    has_comments_inside = any(text and place.startswith(f"{path}.") for place, text in comments.items())
    is_long = len(line) > _WIDTH
    if isinstance(value, Mapping) and value and (is_long or has_comments_inside or not indent):
        yield start + comment
        for name, member in value.items():
            yield from _lines(name, member, f"{path}.{name}", f"{indent}  ", comments)
    elif isinstance(value, list) and value and is_long:
        yield start + comment
        for member in value:
            yield from _member_lines(member, f"{indent}  ")
    else:
        yield line + comment


def _member_lines(member: object, indent: str) -> list[str]:
    """Return a list's member on one line, or if it is a mapping that holds a long list, with a line for each key."""
    if not (isinstance(member, Mapping) and any(len(_flow(value)) > _WIDTH for value in member.values())):
        return [f"{indent}- {_flow(member)}"]
    first, *others = (line for key, value in member.items() for line in _lines(key, value, "", f"{indent}  ", {}))
    return [f"{indent}- {first.lstrip()}", *others]


def _flow(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_flow(key)}: {_flow(member)}" for key, member in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    if not isinstance(value, str):
        return yaml.safe_dump(value).partition("\n")[0]
    if _WORD.fullmatch(value) and parse_scalar(value) == value and _is_text_in_any_yaml(value):
        return value
    return '"' + _printable(json.dumps(value, ensure_ascii=False)[1:-1]) + '"'


def _is_text_in_any_yaml(word: str) -> bool:
    return bool(yaml.resolver.Resolver().resolve(yaml.ScalarNode, word, (True, False)).endswith(":str"))


def _printable(text: str) -> str:
    """Escape line breaks and control characters, so that a user's text cannot end a comment or a quoted value."""
    return "".join(letter if letter.isprintable() else f"\\U{ord(letter):08x}" for letter in text)
