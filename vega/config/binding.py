"""Matching a section of a file to a constructor, whose signature is its schema, without building anything heavy."""

import collections.abc
import dataclasses
import inspect
import math
import re
import sys
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, is_dataclass
from functools import lru_cache
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from vega.config.diagnostics import Diagnostics, suggestion
from vega.config.dialect import PLUGIN_GUIDE, Treatment, equivalent_of, is_missing_class
from vega.config.node import Node, typed
from vega.config.reader import as_number, parse_scalar
from vega.registry import ClassFactory
from vega.registry.kinds import kind_label

REQUIRED = inspect.Parameter.empty
Count = Annotated[int, Field(ge=1)]
Index = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
_Built = TypeVar("_Built")


@dataclass(frozen=True)
class Option:
    """One parameter of a constructor, which is one key of its section."""

    name: str
    annotation: Any
    default: Any


@dataclass(frozen=True)
class Signature:
    """The keys that a constructor takes, and whether it has `**kwargs` for others."""

    options: dict[str, Option]
    takes_any_keyword: bool

    def __contains__(self, name: str) -> bool:
        return name in self.options


class BadValue(Exception):
    """A written value does not fit its option's type. The message says what was expected."""


def bind(
    target: Callable[..., object],
    section: Node,
    diagnostics: Diagnostics,
    *,
    supplied: Iterable[str] = (),
    elsewhere: Iterable[str] = (),
    foreign: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Convert a section's keys into type-checked keyword arguments for `target`. Bad ones are reported and left out.

    `supplied` are arguments that the caller can fill in, `elsewhere` are keys of the section that something else
    reads, and `foreign` maps keys that are known but useless here to a warning.
    An option annotated as Node gets its part of the tree unread, and a dataclass is bound in turn.
    """
    signature = signature_of(target)
    supplied, elsewhere = set(supplied), list(elsewhere)
    if not expect_mapping(section, diagnostics):
        return {}
    arguments: dict[str, Any] = {}
    for name, option in signature.options.items():
        child = section[name]
        if option.annotation is Node:
            arguments[name] = child
        elif isinstance(option.annotation, type) and is_dataclass(option.annotation) and name not in supplied:
            if (nested := build(option.annotation, child, diagnostics)) is not None:
                arguments[name] = nested
        elif name in section:
            try:
                arguments[name] = convert(child, option)
            except BadValue as error:
                if child.given or (option.default is REQUIRED and name not in supplied):  # `~` asks for the default
                    diagnostics.error(child, str(error))
        elif option.default is REQUIRED and name not in supplied:
            diagnostics.error(section, f"'{name}' is required")
    treatments = getattr(target, "vega_keys", {})
    for key, child in section.entries.items():
        if key in signature or key in elsewhere:
            continue
        if key in treatments:
            _report_vega_key(child, treatments[key], diagnostics)
        elif foreign and key in foreign:
            diagnostics.warn(child, foreign[key])
        elif signature.takes_any_keyword:
            arguments[key] = child.plain()
        else:
            diagnostics.unknown_key(child, key, [*signature.options, *elsewhere])
    return arguments


def build(target: Callable[..., _Built], section: Node, diagnostics: Diagnostics, **options: Any) -> _Built | None:
    """Call `target` with a section's keys, or return None if that fails. Bad optional values fall back to defaults."""
    arguments = bind(target, section, diagnostics, **options)
    required = {name for name, option in signature_of(target).options.items() if option.default is REQUIRED}
    if required <= arguments.keys():
        with diagnostics.blaming(section):
            return target(**arguments)
    return None


def find_component(kind: str, section: Node, diagnostics: Diagnostics, default: str | None = None) -> Any:
    """Return the component that a section's `type` names, or None after reporting why not."""
    section = typed(section)
    label = kind_label(kind).replace("_", " ")
    if not expect_mapping(section, diagnostics):
        return None
    named = section["type"]
    name = named.as_text.strip() if named.given else default
    if not name:
        diagnostics.error(section, f"'type' is required, to name the {label}{suggestion('', ClassFactory.names(kind))}")
    elif ClassFactory.is_exists(kind, name):
        with diagnostics.blaming(named):
            return ClassFactory.get_cls(kind, name)
    elif ours := equivalent_of(kind, name):
        diagnostics.error(named, f"in place of Vega's {label} '{name}', use {ours}; see the guide docs/from-vega.md")
    elif is_missing_class(kind, name):
        diagnostics.error(named, f"Vega's {label} '{name}' is not in this version; to add it, see {PLUGIN_GUIDE}")
    else:
        diagnostics.error(named, f"no {label} is registered as '{name}'{suggestion(name, ClassFactory.names(kind))}")
    return None


def expect_mapping(section: Node, diagnostics: Diagnostics) -> bool:
    """Tell whether a section is a mapping or is absent, and report it otherwise."""
    if section.given and not section.is_mapping:
        got = "a list" if section.is_list else repr(section.as_text[:60])
        hint = "; put a space after the colon" if not section.is_list and ":" in section.as_text else ""
        diagnostics.error(section, f"expected a mapping of keys to values, got {got}{hint}")
        return False
    return True


def signature_of(target: Any) -> Signature:
    """Return the parameters of a class's constructor or of a function, with their annotations and defaults."""
    return _read_signature(target)  # mypy would not let callers pass a class to the cached function itself


@lru_cache(maxsize=512)
def _read_signature(target: Any) -> Signature:
    is_class = inspect.isclass(target)
    function = target.__init__ if is_class else target
    if is_class and (function is object.__init__ or function.__qualname__ == "Module.__init__"):
        return Signature({}, False)  # both claim to take anything, and take nothing
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return Signature({}, True)
    if is_class:
        parameters = parameters[1:]  # without `self`
    namespace = vars(sys.modules.get(getattr(function, "__module__", ""), sys))
    fields = dataclasses.fields(target) if is_dataclass(target) else ()
    made = {f.name: f.default_factory() for f in fields if f.default_factory is not dataclasses.MISSING}
    named = (p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    options = {p.name: Option(p.name, _evaluated(p.annotation, namespace), made.get(p.name, p.default)) for p in named}
    return Signature(options, any(p.kind is p.VAR_KEYWORD for p in parameters))


def defaults_of(target: Callable[..., object]) -> dict[str, Any]:
    """Return the default of each of a constructor's options that has one."""
    options = signature_of(target).options.values()
    return {option.name: option.default for option in options if option.default is not REQUIRED}


def convert(node: Node, option: Option) -> Any:
    """Return a written value as the type that its option declares. Raise BadValue if it cannot be that."""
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
    if (adapter := _adapter(option.annotation)) is None:
        return value
    try:
        converted = adapter.validate_python(value)
        return list(converted) if isinstance(converted, collections.abc.Iterator) else converted
    except ValidationError as error:
        if words and isinstance(value, str):
            raise BadValue(f"{value!r} is not a choice{suggestion(value, sorted(words))}") from error
        raise BadValue(_explain(error, node)) from error


def _evaluated(annotation: object, namespace: dict[str, object]) -> object:
    if annotation is inspect.Parameter.empty:
        return Any
    if not isinstance(annotation, str):
        return annotation
    try:
        # The component's own Python source, as in typing.get_type_hints. Some import these names for checkers only.
        return eval(annotation, vars(typing) | vars(collections.abc) | namespace)
    except Exception:
        return Any


def _like_default(value: object, default: object) -> object:
    """Without an annotation, read a quoted number or flag as the default's type."""
    if isinstance(value, str) and isinstance(default, int | float):
        parsed = parse_scalar(value.strip())
        if isinstance(parsed, int | float) and isinstance(parsed, bool) == isinstance(default, bool):
            return parsed
    return value


def _respelled(value: object, kinds: frozenset[type | str], words: list[str]) -> object:
    """Turn text into the choice or the number that it spells, where the option takes no free text."""
    if isinstance(value, list):
        return [_respelled(item, kinds, words) for item in value]
    if not isinstance(value, str) or str in kinds:
        return value
    if word := next((word for word in words if word.lower() == value.strip().lower()), None):
        return word
    number = as_number(value)
    return value if number is None else number


def _kinds(annotation: object) -> frozenset[type | str]:
    """Return the plain types and the literal values that occur in an annotation."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return frozenset(value if isinstance(value, str) else type(value) for value in arguments)
    if origin is Annotated:
        return _kinds(arguments[0])
    if origin in (Union, types.UnionType, list, tuple, collections.abc.Sequence, collections.abc.Iterable):
        return frozenset().union(*map(_kinds, arguments))
    return frozenset([annotation] if isinstance(annotation, type) else [])


def _adapter(annotation: object) -> TypeAdapter[object] | None:
    """Return None for an annotation that pydantic cannot check; the component then checks for itself."""
    try:
        adapter = _cached_adapter(annotation)
    except Exception:
        return None
    return adapter if getattr(adapter, "pydantic_complete", True) else None


@lru_cache(maxsize=1024)
def _cached_adapter(annotation: Any) -> TypeAdapter[object]:
    adapter: TypeAdapter[object] = TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True))
    adapter.validator  # noqa: B018 (raises here if the annotation has unresolved names)
    return adapter


def _explain(error: ValidationError, node: Node) -> str:
    details = [detail for detail in error.errors() if detail["type"] != "is_instance_of"] or error.errors()
    # Among a union's alternatives, the errors of those whose type did match are the most helpful.
    specific = [detail for detail in details if not detail["type"].endswith("_type")] or details
    messages = (detail["msg"].replace("a valid integer", "a whole number") for detail in specific)
    wanted = (re.sub("^Input should be |, unable to .*|, got a .*|valid ", "", message) for message in messages)
    got = node.as_text if node.given else "nothing"
    if isinstance(node.value, str):
        got = repr(node.value)
    hint = "; write a decimal point" if re.fullmatch(r"'-?\d+,\d+'", got) else ""
    return f"expected {' or '.join(dict.fromkeys(wanted))}, got {got[:80]}{hint}"


def _report_vega_key(node: Node, treatment: Treatment, diagnostics: Diagnostics) -> None:
    if treatment is not Treatment.UNSUPPORTED:
        diagnostics.warn(node, treatment.value)
    elif node.plain():
        diagnostics.error(node, treatment.value)
