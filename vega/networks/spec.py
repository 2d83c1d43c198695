"""Checking a `model_desc`, and turning it into a `NetworkSpec` from which a network can be measured or built.

It names a built-in family, a registered class, an import path such as `torchvision.models.resnet18`, or a chain of
those as `modules`.
"""

import inspect
import pkgutil
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from vega.config.binding import Count, Index, bind, build, expect_mapping, find_component, signature_of
from vega.config.diagnostics import ConfigError, Diagnostics, blame, raising, suggestion
from vega.config.node import Node, typed
from vega.errors import InputError
from vega.networks.channels import ChannelMap
from vega.networks.layers import DataShape, Family, Layer, chain
from vega.networks.marks import CHOICES_KEY
from vega.networks.measure import Measure, measure, with_bits
from vega.registry import ClassFactory, ClassType
from vega.registry.objects import GivenObject, is_object_name
from vega.users_code import is_users_file

_PATH = re.compile(r"[^\W\d]\w*([.:][^\W\d]\w*)+")
_VEGAS_PREFIX = "torchvision_"
_ZOOS = ("timm.models.", "torchvision.models.")
KEPT_KEY, RECORD_KEY = "kept_channels", "pruning_record"
BitWidth = Literal[1, 2, 3, 4, 5, 6, 7, 8, 16, 32]
_CLASS_ARGUMENTS = ("num_classes", "num_class")
FROM_DATA = (*_CLASS_ARGUMENTS, "input_shape", "in_channels", "categories")  # given to a user's network that takes them


@dataclass(frozen=True)
class BuiltIn:
    """A network of a built-in family, with its settings checked."""

    node: Node
    family: Family


@dataclass(frozen=True)
class Custom:
    """A network that a user's or a library's class or function makes."""

    node: Node
    component: Callable[..., object]
    arguments: dict[str, Any]
    choices: dict[str, Any] = field(default_factory=dict)  # for the `vega.choose` calls of its constructor

    @property
    def is_from_a_zoo(self) -> bool:
        """Whether a model function of timm or torchvision makes it."""
        return _is_from_a_zoo(self.component)

    def construct(self, data: DataShape) -> object:
        """Call the user's class or function, adding arguments such as `num_classes` from the data if it takes them."""
        channels = data.input_shape[0] if data.input_shape else None
        known: dict[str, object] = dict.fromkeys(_CLASS_ARGUMENTS, data.num_classes)
        known |= {"input_shape": data.input_shape, "in_channels": channels}
        signature = signature_of(self.component)
        filled = {name: value for name, value in known.items() if name in signature and value}
        if "categories" in signature:
            filled["categories"] = list(data.categories)
        if self.is_from_a_zoo:
            if data.num_classes:
                filled["num_classes"] = data.num_classes
            if self.component.__module__.startswith("timm"):
                filled["in_chans"] = channels or 3
        return self.component(**filled | self.arguments)


@dataclass(frozen=True)
class Modules:
    """Several named networks that run one after another."""

    node: Node
    members: dict[str, "NetworkSpec"]


@dataclass(frozen=True, kw_only=True)
class PruningRecord:
    """The cuts that turn a user's module into its pruned form."""

    sizes: list[tuple[str, Index, Count]] = field(default_factory=list)  # a layer, one of its sides, and its new size
    skipped: list[tuple[str, bool]] = field(default_factory=list)  # a block, and whether it returned a tuple

    def __bool__(self) -> bool:
        return bool(self.sizes or self.skipped)


@dataclass(frozen=True, kw_only=True)
class Compression:
    """The keys that prune and quantize a network. Any description may have them."""

    kept_channels: list[Count] | None = None  # for a network of built-in parts
    pruning_record: PruningRecord = field(default_factory=PruningRecord)  # for any other
    nbit_w_list: list[BitWidth] | None = None
    nbit_a_list: list[BitWidth] | None = None


@dataclass(frozen=True)
class Compressed:
    """The network `whole`, pruned or quantized as `how` says."""

    node: Node
    whole: "NetworkSpec"
    how: Compression


NetworkSpec = BuiltIn | Custom | Modules | Compressed
COMPRESSION_KEYS = tuple(key.name for key in fields(Compression))


def plan_network(desc: Node, diagnostics: Diagnostics) -> NetworkSpec | None:
    """Check a description and return its spec, or None after reporting its mistakes to `diagnostics`."""
    errors = diagnostics.error_count
    desc = typed(desc)
    if not expect_mapping(desc, diagnostics):
        return None
    whole = desc.without(*COMPRESSION_KEYS)
    spec = _plan_modules(whole, diagnostics) if "modules" in desc else _plan_single(whole, diagnostics)
    if spec and any(desc[key].given for key in COMPRESSION_KEYS):
        if is_described(spec) and desc[RECORD_KEY].given:
            diagnostics.error(desc[RECORD_KEY], f"is for a module of your own; a built-in network has `{KEPT_KEY}`")
        if not is_described(spec) and desc[KEPT_KEY].given:
            diagnostics.error(desc[KEPT_KEY], "is for a network of built-in parts; PruneEA prunes any other too")
        spec = Compressed(desc, spec, Compression(**bind(Compression, desc, diagnostics, elsewhere=desc.entries)))
    return spec if diagnostics.error_count == errors else None


def require_network(desc: Node) -> NetworkSpec:
    """Return the spec of a description, or raise ConfigError with its mistakes. Warnings are not reported here."""
    with raising() as diagnostics:
        spec = plan_network(desc, diagnostics)
    assert spec is not None
    return spec


def _plan_single(desc: Node, diagnostics: Diagnostics) -> NetworkSpec | None:
    component = None
    if is_import_path(name := desc["type"].as_text.strip()):
        with diagnostics.blaming(desc["type"]):
            component = _import_network(name)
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
            hint = suggestion(name, others) if others else ""
            diagnostics.error(item, f"'{name}' is listed, but not described{hint}")
        elif member := plan_network(desc[name], diagnostics):
            members[name] = member
    return next(iter(members.values())) if len(members) == 1 else Modules(desc, members)


def is_described(spec: NetworkSpec) -> bool:
    """Tell whether a network is made of built-in parts alone, and so can be measured without building it."""
    if isinstance(spec, Modules):
        return all(map(is_described, spec.members.values()))
    return is_described(spec.whole) if isinstance(spec, Compressed) else isinstance(spec, BuiltIn)


def brings_weights(desc: Node) -> bool:
    """Tell whether a description stands for a module that a user has passed in, which comes with its weights."""
    name = typed(desc)["type"].as_text
    is_known = is_object_name(name) and ClassFactory.is_exists(ClassType.NETWORK, name)
    return is_known and isinstance(ClassFactory.get_cls(ClassType.NETWORK, name), GivenObject)


def is_quantized(spec: NetworkSpec) -> bool:
    """Tell whether a network's description gives bit widths for its weights or its inputs."""
    return isinstance(spec, Compressed) and bool(spec.how.nbit_w_list or spec.how.nbit_a_list)


def describe_layers(spec: NetworkSpec, data: DataShape) -> tuple[Layer, Measure]:
    """Return the layers and measure of a network that `is_described`. Raises ConfigError if it does not fit."""
    shape = data.input_shape or ()
    if isinstance(spec, BuiltIn):
        with blame(spec.node):
            if data.input_shape is None:
                raise TypeError("a built-in network needs one tensor as its input")
            layer = spec.family.layers(shape, data)
            return layer, measure(layer, shape)
    if isinstance(spec, Compressed):
        layer = describe_layers(spec.whole, data)[0]
        if spec.how.kept_channels is not None:
            with blame(spec.node[KEPT_KEY]):
                layer = ChannelMap(layer, shape).narrowed(spec.how.kept_channels)
        with blame(spec.node):
            layer = with_bits(layer, spec.how.nbit_w_list, spec.how.nbit_a_list)
        return layer, measure(layer, shape)
    assert isinstance(spec, Modules)
    members = {}
    for name, member in spec.members.items():
        members[name], size = describe_layers(member, data)
        data = data.after(size.shape)
    return chain(**members), measure(chain(**members), shape)


def usual_data(spec: NetworkSpec, known: DataShape) -> DataShape:
    """Fill in the network's usual input shape and class count, for building it without a dataset."""
    usual = (spec.family if isinstance(spec, BuiltIn) else Family).usual_data
    # Without data to count classes in, a width that is given is right whatever it is.
    is_given = any(node[key].given for node in spec.node.walk() for key in _CLASS_ARGUMENTS)
    return replace(known if known.input_shape else usual, num_classes=None if is_given else usual.num_classes)


def stored_layers(desc: Mapping[str, Any], fitted_to: Mapping[str, Any]) -> tuple[Layer, Measure] | None:
    """Return a stored model's layers and costs, or None unless all its parts are built in. Imports no network."""
    node = Node.of(desc)
    if not desc or any(map(is_import_path, part_names(node))):
        return None
    try:
        spec = require_network(node)
        return describe_layers(spec, DataShape.from_json(fitted_to)) if is_described(spec) else None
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


def is_import_path(name: str) -> bool:
    """Tell whether a network's `type` is an import path, such as `timm.create_model`, and not a registered name."""
    is_path = _PATH.fullmatch(name) or name.startswith(_VEGAS_PREFIX)
    return bool(is_path) and not ClassFactory.is_exists(ClassType.NETWORK, name)


def _import_network(name: str) -> Callable[..., object]:
    """Import a network's class or function. Descriptions are untrusted data, so other callables are refused."""
    from torch import nn

    path = re.sub(f"^{_VEGAS_PREFIX}", "torchvision.models.", name)
    try:
        found: Callable[..., object] = pkgutil.resolve_name(path)
    except ModuleNotFoundError as error:
        raise InputError(f"cannot import {path}: {error}; install that package with pip") from error
    except (ImportError, AttributeError) as error:
        raise InputError(f"cannot import {path}: {error}") from error
    made = found if inspect.isclass(found) else getattr(found, "__annotations__", {}).get("return")
    is_own = inspect.isfunction(found) and is_users_file(inspect.getfile(found))
    if is_own or _is_from_a_zoo(found) or (inspect.isclass(made) and issubclass(made, nn.Module)):
        return found
    raise InputError(f"{path} is neither a torch.nn.Module class nor a function that is annotated to return one")


def _is_from_a_zoo(component: Callable[..., object]) -> bool:
    """Tell whether this is a model function of timm or torchvision, which takes `num_classes` without naming it."""
    is_public = inspect.isfunction(component) and not component.__name__.startswith("_")
    return is_public and component.__module__.startswith(_ZOOS) and signature_of(component).takes_any_keyword
