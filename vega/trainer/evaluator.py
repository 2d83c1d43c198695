"""Measuring a model: the `evaluator` section, its size, and its latency on this host or on a device."""

import copy
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import nn

from vega.config.binding import Count, bind, build, find_component
from vega.config.diagnostics import Diagnostics
from vega.config.dialect import Treatment, vega_keys
from vega.config.node import Node, typed
from vega.datasets.tensors import to_device
from vega.errors import InputError, TrialFailed, describe
from vega.networks.assembly import call, evaluating
from vega.networks.layers import DataShape
from vega.networks.measure import PRECISION_METRICS, precision_costs
from vega.networks.quantization import mean_weight_bits
from vega.networks.spec import Compressed, NetworkSpec, describe_layers, is_described, is_quantized
from vega.registry import ClassType
from vega.report.ranking import is_finite
from vega.report.records import Metrics
from vega.trainer.batches import batch_length, split_batch
from vega.trainer.cache import Cache
from vega.trainer.latency import DEVICE_LATENCY, median_milliseconds
from vega.trainer.metrics import as_metrics
from vega.trainer.parts import BoundComponent
from vega.trainer.settings import EvaluatorSettings

SIZE_METRICS = ("parameters", "macs", "params", "flops")
FILE_METRICS = ("file_bytes", "file_latency")  # of the ONNX file
_MOST_OUTLINED = 300


@dataclass(frozen=True, kw_only=True)
class HostEvaluator:
    """Add metrics and latency to a trial: from the validation split in a search, from the test split otherwise."""

    metric: Node = Node()
    evaluate_latency: bool = True
    latency_batch_size: Count | None = None  # by default the validation batch size
    latency_threads: Count = 1  # fixed, so that the driver and workers of any size agree
    latency_device: Literal["CPU", "GPU"] = "CPU"  # for quotas and trials alike, whichever device trains

    vega_keys: ClassVar[dict[str, Treatment]] = vega_keys(no_effect="report_freq cuda", unsupported="is_fusion")

    def timing_device(self) -> torch.device:
        """Return the device on which latency is measured. Raises if that is a GPU, and there is none."""
        if self.latency_device == "CPU":
            return torch.device("cpu")
        if not torch.cuda.is_available():
            raise InputError("evaluator.host_evaluator.latency_device is GPU, but torch finds no GPU on this host")
        return torch.device("cuda", torch.cuda.current_device())


def plan_evaluators(section: Node, diagnostics: Diagnostics) -> tuple[HostEvaluator | None, BoundComponent | None]:
    """Check an `evaluator` section, and return its host evaluator and its device evaluator."""
    if (settings := build(EvaluatorSettings, typed(section), diagnostics)) is None:
        return None, None
    host = _plan_host(typed(settings.host_evaluator), diagnostics) if "host_evaluator" in section else None
    device = _plan_device(typed(settings.device_evaluator), diagnostics) if settings.device_evaluator.given else None
    return host, device


def _plan_host(section: Node, diagnostics: Diagnostics) -> HostEvaluator | None:
    component = find_component(ClassType.HOST_EVALUATOR, section, diagnostics, default="HostEvaluator")
    if component not in (None, HostEvaluator):
        diagnostics.error(section["type"], "only the built-in HostEvaluator can run; register a metric instead")
    return build(HostEvaluator, section, diagnostics, elsewhere=["type"])


def _plan_device(section: Node, diagnostics: Diagnostics) -> BoundComponent | None:
    if (component := find_component(ClassType.DEVICE_EVALUATOR, section, diagnostics)) is None:
        return None
    if not (inspect.isclass(component) and hasattr(component, "evaluate")):
        diagnostics.error(section["type"], "a device evaluator must be a class with evaluate(model, inputs)")
    return BoundComponent(section, component, bind(component, section, diagnostics, elsewhere=["type"]))


def measure_latency(
    model: nn.Module, inputs: object, device: torch.device, threads: int, agree: Callable[[bool], bool] = bool
) -> float:
    """Return the median milliseconds of a forward pass. `agree` makes all ranks stop timing together."""

    def forward() -> None:
        call(model, inputs)
        synchronize(device)

    with torch_threads(threads), evaluating(model):
        return median_milliseconds(forward, agree)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Make torch compute on this many threads within the block."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def synchronize(device: torch.device) -> None:
    """Wait until a GPU has done its queued work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()


def measure_on_device(evaluator: BoundComponent, model: nn.Module, inputs: object, cache: Cache) -> Metrics:
    """Return what a user's device evaluator measures. Each process builds it once, and gives it a copy of the model."""
    built = cache.get(("device evaluator", str(evaluator.node.plain())), evaluator.build)
    copied = copy.deepcopy(model).cpu().to(memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload]
    result = built.evaluate(copied, to_device(inputs, torch.device("cpu")))
    found = as_metrics(result if isinstance(result, Mapping) else {"latency": result})
    found = {name if name.startswith("device_") else f"device_{name}": value for name, value in found.items()}
    if not is_finite(found.get(DEVICE_LATENCY)):
        name = evaluator.component.__name__
        raise TrialFailed(f"{name}.evaluate must return milliseconds, or a dict with 'latency', not {result!r:.80}")
    return found


def model_size(
    model: nn.Module, network: NetworkSpec | None, shape: DataShape, batch: object, needed: set[str]
) -> tuple[Metrics, dict[str, str]]:
    """Return a module's size metrics, and for any that could not be measured the reason."""
    if network is not None and is_described(network):
        return described_size(network, shape, needed), {}
    from vega.networks.tracing import trace_macs  # a slow import

    parameters = sum(parameter.numel() for parameter in model.parameters())
    size, notes = traced_size(parameters, lambda: trace_macs(model, split_batch(batch)[0], batch_length(batch)), needed)
    if isinstance(network, Compressed) and is_quantized(network):
        size["weight_bits"] = mean_weight_bits(model, network.how.nbit_w_list)
    return size, notes


def described_size(network: NetworkSpec, shape: DataShape, needed: set[str]) -> Metrics:
    """Count a built-in network's size without building it, with its bit costs if it is quantized or they are needed."""
    layer, size = describe_layers(network, shape)
    found = _in_all_units(size.parameters, size.macs)
    if needed & {*PRECISION_METRICS} or is_quantized(network):
        found |= precision_costs(layer, shape.input_shape or ())
    return found


def traced_size(parameters: int, trace: Callable[[], int], needed: set[str]) -> tuple[Metrics, dict[str, str]]:
    """Return size metrics and notes. If `trace` cannot count the MACs, fail if they are `needed`, or else note why."""
    try:
        return _in_all_units(parameters, trace()), {}
    except Exception as error:
        reason = f"unavailable: {describe(error)}"
        if needed & {"macs", "flops"}:
            raise TrialFailed(f"the MACs are an objective or have a limit, but are {reason}") from error
        return _in_all_units(parameters, None), {"macs": reason}


def _in_all_units(parameters: int, macs: int | None) -> Metrics:
    """Return the counts as they are, and in Vega's units: `params` in thousands and `flops` in billions."""
    return {"parameters": parameters, "macs": macs, "params": parameters / 1e3, "flops": macs and macs / 1e9}


def outline(model: nn.Module) -> list[tuple[str, str, int]]:
    """Return the name, class and parameter count of the model's leaf modules, up to a limit, for the report."""
    leaves = ((name, part) for name, part in model.named_modules() if not list(part.children()))
    rows = []
    for name, part in itertools.islice(leaves, _MOST_OUTLINED):
        parameters = sum(weight.numel() for weight in part.parameters() if not nn.parameter.is_lazy(weight))
        rows.append((name, type(part).__name__, parameters))
    return rows
