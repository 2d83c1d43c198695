"""Converting one written value to the type that an option declares."""

import collections.abc
import math
import re
import types
from functools import lru_cache
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from vega.config.findings import suggestion
from vega.config.node import Node
from vega.config.scalars import as_number, parse_scalar
from vega.config.signature import Option

Count = Annotated[int, Field(ge=1)]
Index = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]


class BadValue(Exception):
    pass


def convert(node: Node, option: Option) -> Any:
    value = node.plain()
    if option.annotation is Any:
        return _like_default(value, option.default)
    kinds = _kinds(option.annotation)
    words = [kind for kind in kinds if isinstance(kind, str)]
    value = _respelled(value, kinds, words)
    if str in kinds and not {int, float, bool} & kinds and isinstance(node.value, int | float):
        value = node.as_text
    elif isinstance(value, bool) and {int, float} & kinds and bool not in kinds:
        raise BadValue(f"expected a number, got {node.as_text}")
    if isinstance(value, float) and math.isnan(value):
        raise BadValue("expected a number, got NaN")
    adapter = _adapter(option.annotation)
    if adapter is None:
        return value
    try:
        converted = adapter.validate_python(value)
        return list(converted) if isinstance(converted, collections.abc.Iterator) else converted
    except ValidationError as error:
        if words and isinstance(value, str):
            raise BadValue(f"{value!r} is not a choice{suggestion(value, sorted(words))}") from error
        raise BadValue(_explain(error, node)) from error


def _like_default(value: Any, default: Any) -> Any:
    """Without an annotation, read a quoted number or flag as the default's type."""
    if isinstance(value, str) and isinstance(default, int | float):
        parsed = parse_scalar(value.strip())
        if isinstance(parsed, int | float) and isinstance(parsed, bool) == isinstance(default, bool):
            return parsed
    return value


def _respelled(value: Any, kinds: frozenset[Any], words: list[str]) -> Any:
    if isinstance(value, list):
        return [_respelled(item, kinds, words) for item in value]
    if not isinstance(value, str) or str in kinds:
        return value
    if word := next((word for word in words if word.lower() == value.strip().lower()), None):
        return word
    number = as_number(value)
    return value if number is None else number


def _kinds(annotation: Any) -> frozenset[Any]:
    """Return the plain types and the literal values that occur in an annotation."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return frozenset(value if isinstance(value, str) else type(value) for value in arguments)
    if origin is Annotated:
        return _kinds(arguments[0])
    if origin in (Union, types.UnionType, list, tuple, collections.abc.Sequence, collections.abc.Iterable):
        return frozenset().union(*map(_kinds, arguments))
    return frozenset([annotation] if isinstance(annotation, type) else [])


@lru_cache(maxsize=1024)
def _cached_adapter(annotation: Any) -> TypeAdapter[Any]:
    adapter: TypeAdapter[Any] = TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True))
    adapter.validator  # noqa: B018 (fails now if the annotation has unresolved names)
    return adapter


def _adapter(annotation: Any) -> TypeAdapter[Any] | None:
    """Return None for an annotation that pydantic cannot check; the component then checks for itself."""
    try:
        adapter = _cached_adapter(annotation)
    except Exception:
        return None
    return adapter if getattr(adapter, "pydantic_complete", True) else None


def _explain(error: ValidationError, node: Node) -> str:
    details = [detail for detail in error.errors() if detail["type"] != "is_instance_of"] or error.errors()
    # Of a union's alternatives, those that got past the type say most.
    specific = [detail for detail in details if not detail["type"].endswith("_type")] or details
    messages = (detail["msg"].replace("a valid integer", "a whole number") for detail in specific)
    wanted = (re.sub("^Input should be |, unable to .*|, got a .*|valid ", "", message) for message in messages)
    got = repr(node.value) if isinstance(node.value, str) else node.as_text if node.given else "nothing"
    hint = "; write a decimal point" if re.fullmatch(r"'-?\d+,\d+'", got) else ""
    return f"expected {' or '.join(dict.fromkeys(wanted))}, got {got[:80]}{hint}"
