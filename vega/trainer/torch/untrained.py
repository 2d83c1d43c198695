"""Measuring a candidate that has not been trained, in this process."""

import itertools
import math
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch

from vega.datasets.loaders import make_loader, to_device
from vega.errors import InputError
from vega.networks.assembly import call, evaluating
from vega.networks.blueprint import Blueprint, is_described
from vega.networks.narrow_shortcuts import guard_narrow_shortcuts
from vega.registry import ClassFactory, ClassType
from vega.report.records import Metrics
from vega.seeding import PrivateRandomness
from vega.trainer.latency import DEVICE_LATENCY, LATENCY
from vega.trainer.quiet import Quiet
from vega.trainer.torch.batches import compute_loss, first_items, split_batch
from vega.trainer.torch.device import to_channels_last, try_channels_last
from vega.trainer.torch.evaluator import measure_latency, measure_on_device
from vega.trainer.torch.statistics import described_size, model_size
from vega.trainer.torch.workload import shape_of

if TYPE_CHECKING:
    from vega.trainer.torch.plan import TorchPlan

_SCORED_BATCHES, _SCORED_ITEMS = 2, 32


class Probes:
    """The batches on which all of a step's candidates are measured."""

    def __init__(self, plan: "TorchPlan", cache: dict[str, Any]) -> None:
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


def measure_untrained(plan: "TorchPlan", names: set[str], cache: dict[str, Any]) -> Metrics:
    if (network := plan.network) is None:
        raise InputError("the step describes no network")
    with PrivateRandomness(0).active():
        if (key := f"probes of {plan.data.node.plain()}") not in cache:
            cache[key] = Probes(plan, cache)
        probes: Probes = cache[key]
        if is_described(network) and not names & {LATENCY, DEVICE_LATENCY}:
            found = described_size(network, probes.shape, names)
        else:
            found = plan.measure_built(network, probes, names, cache)
    return found | {name: _score(name, plan, network, probes) for name in sorted(score_names(names))}


def measure_module(
    plan: "TorchPlan", network: Blueprint, probes: Probes, names: set[str], cache: dict[str, Any]
) -> Metrics:
    batch = probes.timed if names & {LATENCY, DEVICE_LATENCY} else first_items(probes.timed, 2)
    inputs, quiet = split_batch(batch)[0], Quiet.of(cache)
    with evaluating(model := plan.trial_module(network, probes.shape, inputs)):
        call(model, inputs)
    found = model_size(model, network, probes.shape, batch, names)[0]
    if DEVICE_LATENCY in names and plan.device_evaluator:
        with quiet.in_turn("device"):
            found |= measure_on_device(plan.device_evaluator, model, inputs, cache)
    if LATENCY in names:
        device = plan.host.timing_device()
        model, inputs = model.to(device), to_device(inputs, device)
        if plan.settings.channels_last and try_channels_last(model, inputs):
            inputs = to_channels_last(inputs)
        with quiet.alone():
            found[LATENCY] = measure_latency(model, inputs, device, plan.host.latency_threads)
    return found


def _score(name: str, plan: "TorchPlan", network: Blueprint, probes: Probes) -> float:
    with PrivateRandomness(0).active():  # apart, so that the first network scored gets the same weights as any other
        batches = probes.scored
    with PrivateRandomness(0).active(), torch.enable_grad():
        model = guard_narrow_shortcuts(plan.trial_module(network, probes.shape, batches[0][0]))
        value = float(ClassFactory.get_cls(ClassType.SCORE, name)(model, batches, probes.loss))
    if not math.isfinite(value):
        raise InputError(f"its {name} is {value}")
    return value
