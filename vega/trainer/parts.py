"""Checking a trainer's `{type, params}` sections, building its loss and optimizer, and Vega's own losses."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer

from vega.config.binding import Fraction, NonNegative, bind, find_component, signature_of
from vega.config.diagnostics import Diagnostics, nearest
from vega.config.node import Node, typed
from vega.errors import SettingError
from vega.networks.assembly import auxiliary_tensor, main_tensor
from vega.registry import ClassFactory, ClassType
from vega.registry.objects import GivenObject
from vega.trainer.class_balance import balanced_softmax_in
from vega.trainer.parameter_groups import parameter_groups, set_options
from vega.users_code import is_built_in

_TENSOR_PARAMS = ("weight", "pos_weight")
_OTHER_ENGINES_LOSS_PARAMS = ("sparse", "is_grad", "from_logits")
# The devices that have a fused kernel in torch 2.6, the oldest that we accept.
_FUSED_ON = {SGD: ("cpu", "cuda"), Adam: ("cpu", "cuda"), AdamW: ("cpu", "cuda"), Adagrad: ("cpu",)}


@dataclass(frozen=True)
class BoundComponent:
    """A registered class or function, with the checked arguments that its section gives it."""

    node: Node
    component: Any
    arguments: dict[str, Any]

    def build(self, *positional: object, **changes: object) -> Any:
        """Call the component with its checked arguments, which `changes` override."""
        return self.component(*positional, **self.arguments | changes)


def plan_part(
    kind: str,
    section: Node,
    diagnostics: Diagnostics,
    default: str,
    *,
    supplied: Iterable[str] = (),
    beside: Iterable[str] = (),
    foreign: Mapping[str, str] | None = None,
    unread: Iterable[str] = (),
) -> BoundComponent | None:
    """Return the component of a `{type, params}` section with its arguments, or None after reporting mistakes.

    `beside` lists other keys allowed next to `params`, and `unread` the params that the caller converts. `supplied` and
    `foreign` are as in `bind`.
    """
    errors, section = diagnostics.error_count, typed(section)
    component = find_component(kind, section, diagnostics, default)
    if component is None:
        return None
    known, options = ["type", "params", *beside], signature_of(component).options
    for key, child in section.without(*known).entries.items():
        if key in options:
            diagnostics.error(child, f"belongs under 'params', as in {{params: {{{key}: {child.as_text}}}}}")
        else:
            diagnostics.unknown_key(child, key, known)
    positional: list[str] = []  # what the trainer passes: a loss's output and target, the weights, or the optimizer
    if kind in (ClassType.OPTIMIZER, ClassType.LR_SCHEDULER) or not inspect.isclass(component):
        positional = list(options)[: 2 if kind == ClassType.LOSS else 1]
    raw = {key: section["params"][key].plain() for key in unread if key in options and key in section["params"]}
    params = section["params"].without(*raw)
    arguments = bind(component, params, diagnostics, supplied=[*positional, *supplied], foreign=foreign)
    return BoundComponent(section, component, arguments | raw) if diagnostics.error_count == errors else None


def plan_optimizer(section: Node, diagnostics: Diagnostics) -> BoundComponent | None:
    """Check an `optimizer` section. Options of other optimizers get only a warning."""
    foreign = dict.fromkeys(_all_optimizer_params(), "is not an option of this optimizer, and is left out")
    part = plan_part(ClassType.OPTIMIZER, section, diagnostics, "Adam", foreign=foreign)
    if part and part.component.__module__.startswith("torch."):
        with diagnostics.blaming(part.node["params"]):
            _try_constructor(part)
    return part


def plan_loss(section: Node, diagnostics: Diagnostics) -> BoundComponent | None:
    """Check a `loss` section, with its class weights."""
    foreign = dict.fromkeys(_OTHER_ENGINES_LOSS_PARAMS, "is for another back end, and is left out")
    part = plan_part(ClassType.LOSS, section, diagnostics, "CrossEntropyLoss", foreign=foreign, unread=_TENSOR_PARAMS)
    if part and _takes_tensors(part):
        for key in part.arguments.keys() & _TENSOR_PARAMS:
            value = part.arguments[key]
            numbers = value if isinstance(value, list) else [value]
            if value not in (None, "balanced") and not all(isinstance(number, int | float) for number in numbers):
                hint = "; did you mean 'balanced'?" if nearest(str(value), ["balanced"]) else ""
                diagnostics.error(part.node["params"][key], f"expected a number for each class, or 'balanced'{hint}")
                return None
    return part


def plan_metrics(
    sections: tuple[Node, ...], diagnostics: Diagnostics, facts: Mapping[str, object] | None = None
) -> tuple[BoundComponent, ...]:
    """Check `metric` sections by building each once. A built-in metric gets those `facts` of the data that it takes."""
    parts = [part for section in sections if (part := plan_part(ClassType.METRIC, section, diagnostics, "accuracy"))]
    for part in parts:
        for name, value in (facts or {}).items():
            if is_built_in(part.component) and name in signature_of(part.component):
                part.arguments.setdefault(name, value)
        with diagnostics.blaming(part.node["params"]):
            is_whole = all(hasattr(part.component, method) for method in ("reset", "summary"))
            if not (is_whole or isinstance(part.component, GivenObject)):
                raise TypeError("a metric must be a class with __call__, reset and summary; see vega.MetricBase")
            part.build()
    return tuple(parts)


def build_loss(part: BoundComponent, labels: NDArray[Any] | None, classes: int | None, device: torch.device) -> object:
    """Build a loss on a device. `labels` are those of the items to train on, for a loss that balances the classes."""
    if not (inspect.isclass(part.component) or isinstance(part.component, GivenObject)):
        takes_one_tensor = getattr(part.component, "__module__", None) == functional.__name__
        return lambda output, target: part.build(main_tensor(output) if takes_one_tensor else output, target)
    tensors = {}
    for key in part.arguments.keys() & _TENSOR_PARAMS if _takes_tensors(part) else ():
        value = part.arguments[key]
        if value == "balanced":
            if labels is None:
                raise SettingError("params", "'balanced' needs a data set with class labels")
            counts = np.maximum(np.bincount(labels, minlength=classes or 0), 1)
            value = counts[0] / counts[1] if key == "pos_weight" else counts.sum() / (len(counts) * counts)
        tensors[key] = None if value is None else torch.tensor(value, dtype=torch.float32)
    loss = part.build(**tensors)
    if adjusted := balanced_softmax_in(loss):
        if labels is None:
            raise SettingError("type", "BalancedSoftmaxLoss needs a data set with one class for each item")
        adjusted.counts = torch.from_numpy(np.bincount(labels)).float()
    return loss.to(device) if isinstance(loss, nn.Module) else loss


def is_balanced(part: BoundComponent, loss: object) -> bool:
    """Tell whether a loss, built from `part`, teaches scores for equally frequent classes."""
    return balanced_softmax_in(loss) is not None or any(part.arguments.get(key) == "balanced" for key in _TENSOR_PARAMS)


def build_optimizer(
    part: BoundComponent,
    model: nn.Module,
    layer_lr_ratio: float | None = None,
    decay_weights_only: bool = False,
    relative_lr: bool = False,
    lr_factor: float | None = None,
) -> Optimizer:
    """Build an optimizer for a model's trainable weights, with torch's fused kernel wherever that is safe."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    is_damped = bool(part.arguments.get("dampening"))  # then momentum cannot start from zeros
    fusable = (
        part.component in _FUSED_ON
        and not is_damped
        and not part.arguments.keys() & {"fused", "foreach", "differentiable"}
        and all(_has_fused_kernel(part.component, parameter) for parameter in parameters)
        and not any(getattr(module, "sparse", False) is True for module in model.modules())
    )
    is_grouped = layer_lr_ratio is not None or decay_weights_only or relative_lr or lr_factor is not None
    options = layer_lr_ratio, decay_weights_only, relative_lr, lr_factor or 1.0
    given = parameter_groups(model, *options) if is_grouped else parameters
    optimizer: Optimizer = part.build(given, fused=True) if fusable else part.build(given)
    for group in optimizer.param_groups if is_grouped else ():
        set_options(group, {key: group[key] for key in ("lr", "weight_decay") if key in group})
    if part.component is SGD and not is_damped:
        optimizer.register_step_pre_hook(_start_momentum_at_zero)
    return optimizer


def _has_fused_kernel(optimizer: type[Optimizer], parameter: nn.Parameter) -> bool:
    if hasattr(parameter, "device_mesh") and optimizer not in (Adam, AdamW):
        return False  # torch can apply only these two to a sharded parameter
    return parameter.is_floating_point() and parameter.device.type in _FUSED_ON[optimizer]


def _start_momentum_at_zero(optimizer: Optimizer, *_: object) -> None:
    """Give each parameter its momentum buffer before its first step, which then is the same as without one.

    Fused SGD makes the buffers itself only if no parameter has one. So it fails on a parameter whose first gradient
    comes late, and if the loss scaler skips the first step, it keeps buffers of uninitialized memory.
    """
    for group in optimizer.param_groups:
        if not (group["fused"] and group["momentum"]):
            continue
        for parameter in group["params"]:
            if parameter.grad is not None and optimizer.state[parameter].get("momentum_buffer") is None:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def _takes_tensors(part: BoundComponent) -> bool:
    return inspect.isclass(part.component) and issubclass(part.component, nn.modules.loss._Loss)


def _try_constructor(part: BoundComponent) -> None:
    """Build the optimizer with no parameters, so that torch validates its arguments but skips its slow imports."""
    try:
        part.build([])
    except ValueError as error:
        if "empty parameter list" not in str(error):
            raise


@cache
def _all_optimizer_params() -> frozenset[str]:
    classes = (getattr(torch.optim, name, None) for name in ClassFactory.names(ClassType.OPTIMIZER))
    return frozenset(name for cls in classes if inspect.isclass(cls) for name in signature_of(cls).options)


class CrossEntropyLabelSmooth(nn.CrossEntropyLoss):
    """Cross-entropy against labels smoothed by `epsilon`."""

    def __init__(self, num_classes: int | None = None, epsilon: Fraction = 0.1) -> None:
        super().__init__(label_smoothing=epsilon)


class LabelSmoothingCrossEntropy(nn.CrossEntropyLoss):
    """Cross-entropy against labels smoothed by `smoothing`, under timm's name."""

    def __init__(self, smoothing: Fraction = 0.1) -> None:
        super().__init__(label_smoothing=smoothing)


class MixAuxiliaryLoss(nn.Module):
    """A base loss on a network's first output, plus `aux_weight` times that on its second."""

    def __init__(self, loss_base: str | dict[str, Any] = "CrossEntropyLoss", aux_weight: NonNegative = 0.4) -> None:
        super().__init__()
        section: dict[str, Any] = {"type": loss_base} if isinstance(loss_base, str) else dict(loss_base)
        self.base = ClassFactory.get_instance(ClassType.LOSS, section, **section.pop("params", None) or {})
        self.aux_weight = aux_weight

    def forward(self, output: object, target: Tensor) -> Any:
        loss, auxiliary = self.base(main_tensor(output), target), auxiliary_tensor(output)
        return loss if auxiliary is None else loss + self.aux_weight * self.base(auxiliary, target)
