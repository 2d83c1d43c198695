"""Measuring a candidate that has not been trained, in this process.

The size of a model.
"""

import itertools
import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from vega.datasets.loaders import make_loader, to_device
from vega.errors import InputError, TrialFailed, describe
from vega.networks.assembly import call, evaluating
from vega.networks.layers import DataShape
from vega.networks.measure import PRECISION_METRICS, precision_costs
from vega.networks.narrow_shortcuts import guard_narrow_shortcuts
from vega.networks.spec import NetworkSpec, describe_layers, is_described, is_quantized
from vega.registry import ClassFactory, ClassType
from vega.report.records import Metrics
from vega.seeding import PrivateRandomness
from vega.trainer.batches import batch_length, compute_loss, first_items, split_batch
from vega.trainer.cache import Cache
from vega.trainer.dry_run import shape_of
from vega.trainer.engines.torch.device import to_channels_last, try_channels_last
from vega.trainer.evaluator import measure_latency, measure_on_device
from vega.trainer.latency import DEVICE_LATENCY, LATENCY

if TYPE_CHECKING:
    from vega.trainer.network_plan import NetworkPlan

_MOST_OUTLINED = 300
SIZE_METRICS = ("parameters", "macs", "params", "flops")
_SCORED_BATCHES, _SCORED_ITEMS = 2, 32


def described_size(network: NetworkSpec, shape: DataShape, needed: set[str]) -> Metrics:
    """By arithmetic. Its bits are given if some layer is rounded, or if they are needed."""
    layer, size = describe_layers(network, shape)
    bits = (
        precision_costs(layer, shape.input_shape or ())
        if needed & {*PRECISION_METRICS} or is_quantized(network)
        else {}
    )
    return in_all_units(size.parameters, size.macs) | bits


def model_size(
    model: nn.Module, network: NetworkSpec | None, shape: DataShape, batch: Any, needed: set[str]
) -> tuple[Metrics, dict[str, str]]:
    """Return the metrics, and for any that could not be measured the reason."""
    if network is not None and is_described(network):
        return described_size(network, shape, needed), {}
    from vega.networks.tracing import trace_macs  # a slow import

    parameters = sum(parameter.numel() for parameter in model.parameters())
    return traced_size(parameters, lambda: trace_macs(model, split_batch(batch)[0], batch_length(batch)), needed)


def traced_size(parameters: int, trace: Callable[[], int], needed: set[str]) -> tuple[Metrics, dict[str, str]]:
    try:
        return in_all_units(parameters, trace()), {}
    except Exception as error:
        reason = f"unavailable: {describe(error)}"
        if needed & {"macs", "flops"}:
            raise TrialFailed(f"the MACs are an objective or have a limit, but are {reason}") from error
        return in_all_units(parameters, None), {"macs": reason}


def in_all_units(parameters: int, macs: int | None) -> Metrics:
    return {"parameters": parameters, "macs": macs, "params": parameters / 1e3, "flops": macs and macs / 1e9}


def outline(model: nn.Module) -> list[tuple[str, str, int]]:
    """Return the name, class and parameter count of the first innermost modules."""
    leaves = ((name, part) for name, part in model.named_modules() if not any(True for _ in part.children()))
    return [
        (
            name,
            type(part).__name__,
            sum(weight.numel() for weight in part.parameters() if not nn.parameter.is_lazy(weight)),
        )
        for name, part in itertools.islice(leaves, _MOST_OUTLINED)
    ]


class SampleBatches:
    """The batches on which all of a step's candidates are measured."""

    def __init__(self, plan: "NetworkPlan", cache: Cache) -> None:
        self._plan, self._data = plan, plan.open_data(cache)
        self.shape = shape_of(self._data)

    @cached_property
    def timed(self) -> Any:
        return self._plan.timed_batch(make_loader(self._data.val, training=False))

    @cached_property
    def scored(self) -> list[tuple[Any, Any]]:
        loader = make_loader(self._data.train, training=True, seed=0)
        return [split_batch(first_items(batch, _SCORED_ITEMS)) for batch in itertools.islice(loader, _SCORED_BATCHES)]

    @cached_property
    def loss(self) -> Any:
        return partial(compute_loss, self._plan.trial_loss(self._data))


def score_names(names: set[str]) -> set[str]:
    return names & set(ClassFactory.names(ClassType.SCORE))


def measure_untrained(plan: "NetworkPlan", names: set[str], cache: Cache) -> Metrics:
    if (network := plan.network) is None:
        raise InputError("the step describes no network")
    with PrivateRandomness(0).active():
        probes = cache.get((SampleBatches, str(plan.data.node.plain())), lambda: SampleBatches(plan, cache))
        if is_described(network) and not names & {LATENCY, DEVICE_LATENCY}:
            found = described_size(network, probes.shape, names)
        else:
            found = plan.measure_built(network, probes, names, cache)
    return found | {name: _score(name, plan, network, probes) for name in sorted(score_names(names))}


def measure_module(
    plan: "NetworkPlan", network: NetworkSpec, probes: SampleBatches, names: set[str], cache: Cache
) -> Metrics:
    batch = probes.timed if names & {LATENCY, DEVICE_LATENCY} else first_items(probes.timed, 2)
    inputs, timing_lock = split_batch(batch)[0], cache.timing_lock
    with evaluating(model := plan.trial_module(network, probes.shape, inputs)):
        call(model, inputs)
    found = model_size(model, network, probes.shape, batch, names)[0]
    if DEVICE_LATENCY in names and plan.device_evaluator:
        with timing_lock.in_turn("device"):
            found |= measure_on_device(plan.device_evaluator, model, inputs, cache)
    if LATENCY in names:
        device = plan.host.timing_device()
        model, inputs = model.to(device), to_device(inputs, device)
        if plan.settings.channels_last and try_channels_last(model, inputs):
            inputs = to_channels_last(inputs)
        with timing_lock.alone():
            found[LATENCY] = measure_latency(model, inputs, device, plan.host.latency_threads)
    return found


def _score(name: str, plan: "NetworkPlan", network: NetworkSpec, probes: SampleBatches) -> float:
    with PrivateRandomness(0).active():  # apart, so that the first network scored gets the same weights as any other
        batches = probes.scored
    with PrivateRandomness(0).active(), torch.enable_grad():
        model = guard_narrow_shortcuts(plan.trial_module(network, probes.shape, batches[0][0]))
        value = float(ClassFactory.get_cls(ClassType.SCORE, name)(model, batches, probes.loss))
    if not math.isfinite(value):
        raise InputError(f"its {name} is {value}")
    return value
