"""The `evaluator` section: measuring a model on this host, or on a device."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import nn

from vega.config.binding import Count, bind, build, find_component
from vega.config.diagnostics import Diagnostics
from vega.config.dialect import Treatment, vega_keys
from vega.config.node import Node, typed
from vega.datasets.loaders import to_device
from vega.errors import InputError, TrialFailed
from vega.networks.assembly import call, evaluating
from vega.registry import ClassType
from vega.report.ranking import is_finite
from vega.report.records import Metrics
from vega.trainer.cache import Cache
from vega.trainer.engines.torch.device import choose_device, synchronize
from vega.trainer.latency import DEVICE_LATENCY, median_milliseconds
from vega.trainer.metrics import as_metrics
from vega.trainer.parts import BoundComponent
from vega.trainer.settings import EvaluatorSettings


@dataclass(frozen=True, kw_only=True)
class HostEvaluator:
    """Add metrics and latency to a trial: from the validation split in a search, from the test split otherwise."""

    metric: Node = Node()
    evaluate_latency: bool = True
    latency_batch_size: Count | None = None  # else that of validation
    latency_threads: Count = 1  # fixed, so that the driver and workers of any size agree
    latency_device: Literal["CPU", "GPU"] = "CPU"  # for a quota and for trials alike, wherever those train

    vega_keys: ClassVar[dict[str, Treatment]] = vega_keys(no_effect="report_freq cuda", unsupported="is_fusion")

    def timing_device(self) -> torch.device:
        device = choose_device("GPU") if self.latency_device == "GPU" else torch.device("cpu")
        if self.latency_device == "GPU" and device.type != "cuda":
            raise InputError("evaluator.host_evaluator.latency_device is GPU, but torch finds no GPU on this host")
        return device


def plan_evaluators(section: Node, diagnostics: Diagnostics) -> tuple[HostEvaluator | None, BoundComponent | None]:
    """Return the host's evaluator and the device's."""
    if (settings := build(EvaluatorSettings, typed(section), diagnostics)) is None:
        return None, None
    host = _plan_host(typed(settings.host_evaluator), diagnostics) if "host_evaluator" in section else None
    return host, _plan_device(
        typed(settings.device_evaluator), diagnostics
    ) if settings.device_evaluator.given else None


def _plan_host(section: Node, diagnostics: Diagnostics) -> HostEvaluator | None:
    component = find_component(ClassType.HOST_EVALUATOR, section, diagnostics, default="HostEvaluator")
    if component not in (None, HostEvaluator):
        diagnostics.error(
            section["type"], "this version runs only the built-in HostEvaluator; register a metric instead"
        )
    return build(HostEvaluator, section, diagnostics, elsewhere=["type"])


def _plan_device(section: Node, diagnostics: Diagnostics) -> BoundComponent | None:
    if (component := find_component(ClassType.DEVICE_EVALUATOR, section, diagnostics)) is None:
        return None
    if not (inspect.isclass(component) and hasattr(component, "evaluate")):
        diagnostics.error(section["type"], "a device evaluator must be a class with evaluate(model, inputs)")
    return BoundComponent(section, component, bind(component, section, diagnostics, elsewhere=["type"]))


def measure_latency(
    model: nn.Module, inputs: Any, device: torch.device, threads: int, agree: Callable[[bool], bool] = bool
) -> float:
    def forward() -> None:
        call(model, inputs)
        synchronize(device)

    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with evaluating(model):
            return median_milliseconds(forward, agree)
    finally:
        torch.set_num_threads(before)


def measure_on_device(evaluator: BoundComponent, model: nn.Module, inputs: Any, cache: Cache) -> Metrics:
    """The evaluator is built once in each process, and gets a copy that it may convert."""
    built = cache.get(("device evaluator", str(evaluator.node.plain())), evaluator.build)
    copied = copy.deepcopy(model).cpu().to(memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload]
    result = built.evaluate(copied, to_device(inputs, torch.device("cpu")))
    found = as_metrics(result if isinstance(result, Mapping) else {"latency": result})
    found = {name if name.startswith("device_") else f"device_{name}": value for name, value in found.items()}
    if not is_finite(found.get(DEVICE_LATENCY)):
        name = evaluator.component.__name__
        raise TrialFailed(f"{name}.evaluate must return milliseconds, or a dict with 'latency', not {result!r:.80}")
    return found
