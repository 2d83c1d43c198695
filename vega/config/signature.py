"""A component's signature is its schema."""

import collections.abc
import dataclasses
import inspect
import sys
import typing
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

REQUIRED = inspect.Parameter.empty


@dataclass(frozen=True)
class Option:
    name: str
    annotation: Any
    default: Any


@dataclass(frozen=True)
class Signature:
    options: dict[str, Option]
    takes_any_keyword: bool

    def __contains__(self, name: str) -> bool:
        return name in self.options


def signature_of(target: Any) -> Signature:
    return _read_signature(target)


def defaults_of(target: Any) -> dict[str, Any]:
    return {
        name: option.default for name, option in signature_of(target).options.items() if option.default is not REQUIRED
    }


@lru_cache(maxsize=512)
def _read_signature(target: Any) -> Signature:
    is_class = inspect.isclass(target)
    function = target.__init__ if is_class else target
    if is_class and (function is object.__init__ or function.__qualname__ == "Module.__init__"):
        return Signature({}, False)  # both claim to take anything, and take nothing
    try:
        parameters = list(inspect.signature(function).parameters.values())[is_class:]
    except (TypeError, ValueError):
        return Signature({}, True)
    namespace = vars(sys.modules.get(getattr(function, "__module__", ""), sys))
    fields = dataclasses.fields(target) if dataclasses.is_dataclass(target) else ()
    made = {f.name: f.default_factory() for f in fields if f.default_factory is not dataclasses.MISSING}
    options = {
        p.name: Option(p.name, _evaluated(p.annotation, namespace), made.get(p.name, p.default))
        for p in parameters
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    }
    return Signature(options, any(p.kind is p.VAR_KEYWORD for p in parameters))


def _evaluated(annotation: Any, namespace: dict[str, Any]) -> Any:
    if annotation is inspect.Parameter.empty:
        return Any
    if not isinstance(annotation, str):
        return annotation
    try:
        # The component's own Python source, as in typing.get_type_hints. Some import these names for checkers only.
        return eval(annotation, vars(typing) | vars(collections.abc) | namespace)
    except Exception:
        return Any
