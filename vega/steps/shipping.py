"""What the steps that blend, quantize and export share: their data, their checks and their forecasts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from vega.config.binding import build
from vega.config.diagnostics import Diagnostics
from vega.config.node import Node, typed
from vega.execution.context import CheckContext, DataInfo, StepInfo
from vega.inference.export_folder import has_data
from vega.models.base import names_an_estimator
from vega.networks.folding import Form
from vega.networks.layers import Layer, Shape
from vega.networks.measure import Measure, measure
from vega.networks.spec import stored_layers
from vega.report.models import Model
from vega.steps.inputs import check_inputs
from vega.steps.trial_check import check_sections

Settings = TypeVar("Settings")
NOISY_LATENCY = 2.0  # times the limit, up to which a measurement may be only a busy moment of the machine
_SECONDS_A_MAC, _SECONDS_AN_ACTIVATION, _SECONDS_AN_ITEM = 4e-11, 5e-10, 2e-5


def check_step(context: CheckContext, verb: str) -> StepInfo:
    """Check that a step has trained models to work on, and data on which to compare files with them."""
    from vega.inference.export_validation import plan_scoring

    diagnostics, own = context.diagnostics, context.section["pipe_step"]
    check_sections(context, ["pipe_step", "dataset", "trainer"])
    if not (inputs := check_inputs(context)).candidates:
        diagnostics.error(own, f"has nothing to {verb}; put it after a training, or give models_folder")
        return StepInfo(section=context.section, outputs=())
    if inputs.models and inputs.models[0].weights is None:
        diagnostics.error(own["models_folder"], "its best model has no weights")
    source = inputs.upstream[0] if inputs.upstream else StepInfo()
    if not source.leaves_weights:
        diagnostics.error(own, f"step '{inputs.step}' hands on no weights; put a training between them")
    info = StepInfo(section=context.section, inputs=inputs, objectives=source.objectives, outputs=inputs.candidates)
    data = DataInfo()
    if not (section := data_section(info)).given:
        diagnostics.error(info.section["dataset"], f"is needed to {verb} with, since no step before has one")
    elif section is info.section and (plan := plan_scoring(section, {}, diagnostics)) and context.reads_data:
        dry_run = plan.try_on_data(diagnostics, context.cache)
        data = DataInfo(samples=dry_run.samples, digests=dry_run.digests)
    if limits := context.general.limits:  # a resume compares the digests, and not `general`
        data = replace(data, digests={**data.digests, "general.limits": str(limits.to_json())})
    return replace(info, data=data)


def read_settings(kind: type[Settings], section: Node, diagnostics: Diagnostics | None = None) -> Settings:
    """Return a step's further keys, or their defaults if it has a mistake. The step itself reports unknown keys."""
    own = section["pipe_step"]
    return build(kind, own, diagnostics or Diagnostics(), elsewhere=own.entries) or kind()


def data_section(info: StepInfo) -> Node:
    """Return the section of the step itself if it has data, or else that of the latest step which had."""
    return next(filter(has_data, (each.section for each in (info, *info.inputs.upstream))), Node())


def is_of_type(section: Node, name: str) -> bool:
    """Tell whether a step's section names this kind of step."""
    return typed(section["pipe_step"])["type"].as_text.strip().lower() == name.lower()


def ships_end_to_end(pipeline: Node | None) -> bool:
    """Tell whether a pipeline exports a file that takes raw input."""
    root = pipeline or Node()
    return any(root[name.as_text]["pipe_step"]["end_to_end"].value for name in root["pipeline"].items)


def require_networks(context: CheckContext, info: StepInfo) -> None:
    """Report a step's key `form` if an input model is known not to be a network."""
    if any(candidate.desc and names_an_estimator(candidate.desc) for candidate in info.outputs):
        message = "only a network can have this form; for other models an export has `int8: true`"
        context.diagnostics.error(context.section["pipe_step"]["form"], message)


def check_limits(context: CheckContext, info: StepInfo, form: Form | None) -> None:
    """Refuse limits that no input model can meet in this form, or in any if it is None, if the models are known."""
    from vega.inference.shipping import FORMS, Shipment, file_bytes, file_latency

    limits = context.general.limits
    if not (limits and context.reads_data) or any(earlier.search for earlier in info.inputs.upstream):
        return
    known = [(model.desc, model.fitted_to) for model in info.inputs.models]
    known = known or [((each.desc or Node()).plain(), dict(each.trained_on or {})) for each in info.outputs]
    bare, forms, faults = Shipment(further_bytes=0, end_to_end=False), [form] if form else FORMS, []
    for desc, fitted_to in known:
        if not (fitted_to and (described := stored_layers(desc, fitted_to))):
            return
        (layer, size), shape = described, tuple(fitted_to["input_shape"])
        faults = limits.exceeded(size.parameters, min(file_bytes(layer, shape, each, bare) for each in forms))
        if limits.latency and not faults:
            latency = min(file_latency(layer, shape, each, bare) for each in forms)
            faults = limits.exceeded(latency=latency) if latency > limits.latency * NOISY_LATENCY else []
        if not faults:
            return
    if faults:
        fits_otherwise = not limits.exceeded(size.parameters)
        remedy = "; a QuantizePipeStep before this step may help" if form == "float32" and fits_otherwise else ""
        message = f"the network cannot meet general.limits: at best it has {'; '.join(faults)}{remedy}"
        context.diagnostics.error(context.section["pipe_step"], message)


def sample_counts(info: StepInfo) -> Mapping[str, int]:
    """Return the number of items in each split of the data that a step works on."""
    samples = next((each.data.samples for each in (info, *info.inputs.upstream) if each.data.samples), {})
    return {"train": 0, "test": 0, "val": samples.get("train", 0) // 10, **samples}


def likely_layers(model: Model, info: StepInfo) -> tuple[Layer, Shape] | None:
    """Return the layers and the input shape of a model that may not be trained yet, or None if they are unknown."""
    shapes = (dict(each.trained_on) for earlier in info.inputs.upstream for each in earlier.outputs if each.trained_on)
    fitted_to: Mapping[str, Any] = model.fitted_to or next(shapes, {})
    shape = tuple(fitted_to.get("input_shape") or ())
    first = next(iter(Node.of(model.hps.get("dataset.transforms")).items), Node())
    if not model.fitted_to and len(shape) == 3 and len(sides := typed(first)["size"].items) == 2:  # a searched size
        shape = (shape[0], *(side.plain() for side in sides))
    described = stored_layers(model.desc, {**fitted_to, "input_shape": shape}) if shape else None
    return (described[0], shape) if described else None


def likely_size(model: Model, info: StepInfo) -> Measure:
    """Return a model's costs, from its layers if they are known and else from its performance."""
    if described := likely_layers(model, info):
        return measure(*described)
    return Measure((), int(model.performance.get("parameters") or 0), int(model.performance.get("macs") or 0))


def inference_seconds(size: Measure) -> float:
    """Return a generous forecast of the seconds that torch takes for one item of a batch, on the CPU."""
    return _SECONDS_AN_ITEM + size.macs * _SECONDS_A_MAC + size.views * size.activations * _SECONDS_AN_ACTIVATION
