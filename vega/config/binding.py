"""Matching a section of a file to a constructor, without building anything heavy."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from vega.config.dialect import PLUGIN_GUIDE, Treatment, is_missing_class
from vega.config.findings import Findings, suggestion
from vega.config.node import Node, typed
from vega.config.signature import REQUIRED, signature_of
from vega.config.values import BadValue, convert
from vega.registry import ClassFactory
from vega.registry.kinds import kind_label

Built = TypeVar("Built")


def bind(
    target: Callable[..., Any],
    section: Node,
    findings: Findings,
    *,
    supplied: Iterable[str] = (),
    elsewhere: Iterable[str] = (),
    foreign: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Return checked keyword arguments for `target`, leaving out bad ones.

    `supplied` are arguments that the caller can fill in, `elsewhere` are keys of the section that something else
    reads, and `foreign` maps keys that are known but useless here to a warning.
    An option annotated as Node gets its part of the tree unread, and a dataclass is bound in turn.
    """
    signature, supplied, elsewhere = signature_of(target), set(supplied), list(elsewhere)
    if not expect_mapping(section, findings):
        return {}
    arguments: dict[str, Any] = {}
    for name, option in signature.options.items():
        child = section[name]
        if option.annotation is Node:
            arguments[name] = child
        elif isinstance(option.annotation, type) and dataclasses.is_dataclass(option.annotation):
            if (nested := build(option.annotation, child, findings)) is not None:
                arguments[name] = nested
        elif name in section:
            try:
                arguments[name] = convert(child, option)
            except BadValue as error:
                if child.given or (option.default is REQUIRED and name not in supplied):  # `~` asks for the default
                    findings.error(child, str(error))
        elif option.default is REQUIRED and name not in supplied:
            findings.error(section, f"'{name}' is required")
    treatments = getattr(target, "vega_keys", {})
    for key, child in section.entries.items():
        if key in signature or key in elsewhere:
            continue
        if key in treatments:
            _report_vega_key(child, treatments[key], findings)
        elif foreign and key in foreign:
            findings.warn(child, foreign[key])
        elif signature.takes_any_keyword:
            arguments[key] = child.plain()
        else:
            findings.unknown_key(child, key, [*signature.options, *elsewhere])
    return arguments


def build(target: Callable[..., Built], section: Node, findings: Findings, **options: Any) -> Built | None:
    """Bind and call a cheap constructor. Bad optional values fall back to defaults, so that checking can go on."""
    arguments = bind(target, section, findings, **options)
    required = {name for name, option in signature_of(target).options.items() if option.default is REQUIRED}
    if required <= arguments.keys():
        with findings.blaming(section):
            return target(**arguments)
    return None


def expect_mapping(section: Node, findings: Findings) -> bool:
    if section.given and not section.is_mapping:
        got = "a list" if section.is_list else repr(section.as_text[:60])
        hint = "; put a space after the colon" if not section.is_list and ":" in section.as_text else ""
        findings.error(section, f"expected a mapping of keys to values, got {got}{hint}")
        return False
    return True


def find_component(kind: str, section: Node, findings: Findings, default: str | None = None) -> Any:
    """Return the component that a section's `type` names, or None after reporting why not."""
    section, label = typed(section), kind_label(kind).replace("_", " ")
    if not expect_mapping(section, findings):
        return None
    named = section["type"]
    name = named.as_text.strip() if named.given else default
    if not name:
        findings.error(section, f"'type' is required, to name the {label}{suggestion('', ClassFactory.names(kind))}")
    elif ClassFactory.is_exists(kind, name):
        with findings.blaming(named):
            return ClassFactory.get_cls(kind, name)
    elif is_missing_class(kind, name):
        findings.error(named, f"Vega's {label} '{name}' is not in this version; to add it, see {PLUGIN_GUIDE}")
    else:
        findings.error(named, f"no {label} is registered as '{name}'{suggestion(name, ClassFactory.names(kind))}")
    return None


def _report_vega_key(node: Node, treatment: Treatment, findings: Findings) -> None:
    if treatment is not Treatment.UNSUPPORTED:
        findings.warn(node, treatment.value)
    elif node.plain():
        findings.error(node, treatment.value)
