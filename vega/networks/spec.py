"""Checking a user's `desc`: one network, or a chain of named modules.

A network named by where Python finds it, such as `torchvision.models.resnet18`.
Listing the networks that a description names, without importing any of them.
"""

import inspect
import pkgutil
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from vega.config.binding import Count, bind, build, expect_mapping, find_component, signature_of
from vega.config.diagnostics import ConfigError, Diagnostics, blame, suggestion
from vega.config.node import Node, typed
from vega.errors import InputError
from vega.networks.channels import ChannelMap
from vega.networks.layers import Chain, DataShape, Family, Layer
from vega.networks.marks import CHOICES_KEY
from vega.networks.measure import Measure, measure, with_bits
from vega.registry import ClassFactory, ClassType
from vega.users_code import is_users_file

_PATH = re.compile(r"[^\W\d]\w*([.:][^\W\d]\w*)+")
_VEGAS_PREFIX = "torchvision_"
_ZOOS = ("timm.models.", "torchvision.models.")
KEPT_KEY = "kept_channels"
BitWidth = Literal[1, 2, 3, 4, 5, 6, 7, 8, 16, 32]
CLASS_ARGUMENTS = ("num_classes", "num_class")
FROM_DATA = (
    *CLASS_ARGUMENTS,
    "input_shape",
    "in_channels",
    "categories",
)  # filled in for a user's network that takes them


def is_import_path(name: str) -> bool:
    is_path = _PATH.fullmatch(name) or name.startswith(_VEGAS_PREFIX)
    return bool(is_path) and not ClassFactory.is_exists(ClassType.NETWORK, name)


def import_network(name: str) -> Any:
    """Descriptions are passed around like data, so one may name only what plainly makes a module."""
    from torch import nn

    path = re.sub(f"^{_VEGAS_PREFIX}", "torchvision.models.", name)
    try:
        found = pkgutil.resolve_name(path)
    except ModuleNotFoundError as error:
        raise InputError(f"cannot import {path}: {error}; install that package with pip") from error
    except (ImportError, AttributeError) as error:
        raise InputError(f"cannot import {path}: {error}") from error
    made = found if inspect.isclass(found) else getattr(found, "__annotations__", {}).get("return")
    is_own = inspect.isfunction(found) and is_users_file(inspect.getfile(found))
    if is_own or is_from_a_zoo(found) or (inspect.isclass(made) and issubclass(made, nn.Module)):
        return found
    raise InputError(f"{path} is neither a torch.nn.Module class nor a function that is annotated to return one")


def is_from_a_zoo(component: Any) -> bool:
    """Their functions take `num_classes` among their keywords without naming it."""
    is_public = inspect.isfunction(component) and not component.__name__.startswith("_")
    return is_public and component.__module__.startswith(_ZOOS) and signature_of(component).takes_any_keyword


@dataclass(frozen=True)
class BuiltIn:
    node: Node
    family: Family


@dataclass(frozen=True)
class Custom:
    node: Node
    component: Any
    arguments: dict[str, Any]
    choices: dict[str, Any] = field(default_factory=dict)  # for what its constructor marks

    def filled_from(self, data: DataShape) -> dict[str, Any]:
        """Return the arguments of its constructor that follow from the data."""
        known: dict[str, Any] = dict.fromkeys(CLASS_ARGUMENTS, data.num_classes)
        known |= {"input_shape": data.input_shape, "in_channels": data.input_shape and data.input_shape[0]}
        signature = signature_of(self.component)
        filled = {name: value for name, value in known.items() if name in signature and value}
        filled |= {"categories": list(data.categories)} if "categories" in signature else {}
        if is_from_a_zoo(self.component):
            filled |= {"num_classes": data.num_classes} if data.num_classes else {}
            filled |= {"in_chans": known["in_channels"] or 3} if self.component.__module__.startswith("timm") else {}
        return filled


@dataclass(frozen=True)
class Modules:
    node: Node
    members: dict[str, "NetworkSpec"]


@dataclass(frozen=True, kw_only=True)
class Compression:
    """Keys that any description of built-in parts may have."""

    kept_channels: list[Count] | None = None
    nbit_w_list: list[BitWidth] | None = None
    nbit_a_list: list[BitWidth] | None = None


@dataclass(frozen=True)
class Compressed:
    node: Node
    whole: "NetworkSpec"
    how: Compression


NetworkSpec = BuiltIn | Custom | Modules | Compressed
COMPRESSION_KEYS = tuple(key.name for key in fields(Compression))


def plan_network(desc: Node, diagnostics: Diagnostics) -> NetworkSpec | None:
    errors, desc = diagnostics.error_count, typed(desc)
    if not expect_mapping(desc, diagnostics):
        return None
    whole = desc.without(*COMPRESSION_KEYS)
    spec = _plan_modules(whole, diagnostics) if "modules" in desc else _plan_single(whole, diagnostics)
    if spec and (given := [key for key in COMPRESSION_KEYS if desc[key].given]):
        if not is_described(spec):
            diagnostics.error(desc[given[0]], "only a network of built-in parts can be compressed")
        spec = Compressed(desc, spec, Compression(**bind(Compression, desc, diagnostics, elsewhere=desc.entries)))
    return spec if diagnostics.error_count == errors else None


def _plan_single(desc: Node, diagnostics: Diagnostics) -> NetworkSpec | None:
    component = None
    if is_import_path(name := desc["type"].as_text.strip()):
        with diagnostics.blaming(desc["type"]):
            component = import_network(name)
    else:
        component = find_component(ClassType.NETWORK, desc, diagnostics)
    if component is None:
        return None
    if inspect.isclass(component) and issubclass(component, Family):
        family = build(component, desc, diagnostics, elsewhere=["type"])
        return BuiltIn(desc, family) if family else None
    if CHOICES_KEY in signature_of(component) or not desc[CHOICES_KEY].is_mapping:
        return Custom(desc, component, bind(component, desc, diagnostics, supplied=FROM_DATA, elsewhere=["type"]))
    arguments = bind(component, desc, diagnostics, supplied=FROM_DATA, elsewhere=["type", CHOICES_KEY])
    return Custom(desc, component, arguments, desc[CHOICES_KEY].plain())


def _plan_modules(desc: Node, diagnostics: Diagnostics) -> NetworkSpec | None:
    names = [item.as_text for item in desc["modules"].items]
    if desc["type"].given and desc["type"].as_text.lower() != "sequential":
        diagnostics.error(desc["type"], "modules can only be joined as 'Sequential' in this version")
    if not names or len(set(names)) < len(names):
        diagnostics.error(desc["modules"], "needs a list of different names")
    others = desc.without("modules", "type", *names).entries
    for key, child in others.items():
        if child.is_mapping and "type" in child:
            diagnostics.warn(child, "is not listed in 'modules', so it is not part of the network")
        else:
            diagnostics.unknown_key(child, key, names)
    members = {}
    for item, name in zip(desc["modules"].items, names, strict=True):
        if not desc[name].given:
            diagnostics.error(
                item, f"'{name}' is listed, but not described{suggestion(name, others) if others else ''}"
            )
        elif member := plan_network(desc[name], diagnostics):
            members[name] = member
    return next(iter(members.values())) if len(members) == 1 else Modules(desc, members)


def is_described(spec: NetworkSpec) -> bool:
    """Tell whether a network is made of built-in parts alone, and so can be measured without building it."""
    if isinstance(spec, Modules):
        return all(map(is_described, spec.members.values()))
    return is_described(spec.whole) if isinstance(spec, Compressed) else isinstance(spec, BuiltIn)


def is_quantized(spec: NetworkSpec) -> bool:
    return isinstance(spec, Compressed) and bool(spec.how.nbit_w_list or spec.how.nbit_a_list)


def describe_layers(spec: NetworkSpec, data: DataShape) -> tuple[Layer, Measure]:
    """Return the layers and measure of a network that `is_described`. Raises ConfigError if it does not fit."""
    if isinstance(spec, Compressed):
        layer, how, incoming = describe_layers(spec.whole, data)[0], spec.how, data.input_shape or ()
        if how.kept_channels is not None:
            with blame(spec.node[KEPT_KEY]):
                layer = ChannelMap(layer, incoming).narrowed(how.kept_channels)
        with blame(spec.node):
            layer = with_bits(layer, how.nbit_w_list, how.nbit_a_list)
        return layer, measure(layer, incoming)
    if isinstance(spec, Modules):
        layers, total = [], None
        for name, member in spec.members.items():
            layer, size = describe_layers(member, data.after(total.shape) if total else data)
            layers.append((name, layer))
            total = total.then(size) if total else size
        assert total is not None
        return Chain(tuple(layers)), total
    assert isinstance(spec, BuiltIn)
    with blame(spec.node):
        if (shape := data.input_shape) is None:
            raise TypeError("a built-in network needs one tensor as its input")
        layer = spec.family.layers(shape, data)
        return layer, measure(layer, shape)


def stored_layers(desc: Mapping[str, Any], fitted_to: Mapping[str, Any]) -> tuple[Layer, Measure] | None:
    """As `describe_layers`, for a model on record. None unless it is of built-in parts; nothing is imported for it."""
    node = Node.of(desc)
    if not desc or any(map(is_import_path, part_names(node))):
        return None
    if (spec := plan_network(node, Diagnostics())) is None or not is_described(spec):
        return None
    try:
        return describe_layers(spec, DataShape.from_json(fitted_to))
    except ConfigError:
        return None


def part_names(desc: Node) -> Iterator[str]:
    """Yield every name that `plan_network` would look up for this description."""
    desc = typed(desc)
    if "modules" in desc:
        for name in dict.fromkeys(item.as_text for item in desc["modules"].items):
            yield from part_names(desc[name])
    elif desc["type"].given:
        yield desc["type"].as_text.strip()
