"""Turning the limits on a table's file into those on its models, and refusing limits that nothing can meet."""

import math
from dataclasses import replace

from vega.config.diagnostics import raising
from vega.config.limits import Limits
from vega.config.node import Node
from vega.datasets.plan import plan_data
from vega.datasets.splits import Data, SourceCache
from vega.ensembles.building import PARAMETERS_A_MILLISECOND
from vega.ensembles.candidates import cost_of
from vega.errors import InputError
from vega.inference.shipping import LATENCY_MARGIN, Shipment
from vega.models.tabular.linear import LinearModel
from vega.presets import Section
from vega.problems.choice import trained_problem
from vega.trainer.dry_run import shape_of
from vega.trainer.fitted_to import fitted_to
from vega.trainer.folds import Folds

_MOST_ROWS = 20_000  # that show how large the smallest model is
_MARGIN = 1.05  # as each fold's model has a slightly different size


def model_limits(limits: Limits, dataset: Section) -> dict[str, int]:
    """Return the `max_parameters` and `max_bytes` of a model whose end-to-end file is to be within the limits.

    Raises InputError, with the nearest limit that can be met, if even a linear model is too large or too slow.
    """
    if not limits:
        return {}
    with raising() as diagnostics:
        plan = plan_data(Node.of(dataset), diagnostics)
    assert plan is not None
    data = Data(replace(plan, is_pooled=True), SourceCache())
    shape = shape_of(data)
    problem = trained_problem(plan.problem, None, shape.num_classes)
    whole = Folds.of(data, shape, problem, 0).everything
    step = math.ceil(len(whole.inputs) / _MOST_ROWS)
    (smallest := LinearModel(max_parameters=1)).fit(
        replace(whole, inputs=whole.inputs[::step], targets=whole.targets[::step], seconds=0.0)
    )
    least = cost_of(smallest, whole.inputs[:1])
    stored = {"id": 0, "desc": {"type": "Ensemble"}, "fitted_to": fitted_to(data, shape, problem, None)}
    shipment = Shipment.of(stored, end_to_end=True)
    found = {"max_parameters": limits.parameters or math.inf, "max_bytes": math.inf}
    if limits.parameters and limits.parameters < least.parameters:
        raise InputError(f"--max-parameters: no model of this table is so small; the least is {least.parameters:.0f}")
    if limits.size:
        if limits.size < (size := shipment.further_bytes + least.bytes * _MARGIN):
            raise InputError(f"--max-size: no file for this table is so small; the least is {math.ceil(size / 1000)}kB")
        found["max_bytes"] = limits.size - shipment.further_bytes - 200
    if limits.latency:
        spare = limits.latency * LATENCY_MARGIN - shipment.further_latency() - least.latency
        if spare < 0:  # timings vary, so the figure has room to spare
            nearest = f"{(limits.latency - spare / LATENCY_MARGIN) * 1.5:.2g}ms"
            raise InputError(f"--max-latency: no model of this table is so fast here; the least is about {nearest}")
        by_latency = least.parameters + spare * PARAMETERS_A_MILLISECOND
        found["max_parameters"] = min(found["max_parameters"], float(f"{by_latency:.2g}"))
    return {key: int(most) for key, most in found.items() if most < math.inf}
