"""The step that gives models an int8 form, if they need one to meet the limits on the shipped file."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, Literal

from vega.config.binding import Index, NonNegative, Positive
from vega.config.limits import Limits
from vega.config.node import Node
from vega.errors import InputError, RunFailed
from vega.execution.context import CheckContext, StepInfo
from vega.inference.export_folder import MODEL_FIELDS
from vega.models.base import names_an_estimator
from vega.networks.folding import Form
from vega.networks.int8 import QUANTIZATION_KEY, without_calibration
from vega.networks.layers import Layer, Shape
from vega.networks.measure import Measure, measure
from vega.networks.spec import stored_layers
from vega.report.models import Model
from vega.report.records import Metrics
from vega.steps import shipping
from vega.steps.base import PipeStep
from vega.storage.layout import weights_name

if TYPE_CHECKING:
    from vega.inference.export_validation import ExportValidator
    from vega.inference.quantization import Quantized, TracedQuantizer
    from vega.inference.shipping import Shipment
    from vega.models.network import Network

# Parts of the latency limit, tried in turn. The export measures the real file, and has the last word.
_MARGINS = (0.9, 1.15, shipping.NOISY_LATENCY)
_TRACED_MARGINS = (1.0, *_MARGINS[1:])  # its real file is timed
_TIMINGS = 4
_JUDGED_ITEMS = 256
_WORRYING_DRIFT = 0.05
# The forecast. Work counts in passes of one item through the float network.
_CHOOSING_SECONDS, _START_SECONDS = 0.4, 0.8
_TRACING_SECONDS, _TRACING_A_PARAMETER = 3.0, 5e-7
_CALIBRATION_PASSES, _PASSES_A_STEP = 300, 250
_PART_OF_BUDGET = 0.04  # that fine-tuning asks for. It also gets whatever the steps before it have left over


@dataclass(frozen=True, kw_only=True)
class QuantizeSettings:
    """Which form a model gets, and when it is fine-tuned in that form."""

    form: Literal["auto", "int8_weights", "int8"] = "auto"  # auto: the least lossy one that meets `general.limits`
    tolerance: NonNegative = 0.02  # the drift from the float model that needs no fine-tuning
    steps: Index = 200  # of fine-tuning, at most
    lr: Positive = 5e-5


class QuantizePipeStep(PipeStep):
    """Give each input model the least lossy form that meets `general.limits`, and fine-tune it if that loses much."""

    settings_class = QuantizeSettings

    def __init__(self, name: str | None = None) -> None:  # without `**kwargs`, so that a mistyped key is refused
        super().__init__(name)
        self._open: dict[int, tuple[Network, ExportValidator, dict[str, Any]]] = {}  # only the latest model
        self._quantizer: TracedQuantizer | None = None

    def do(self) -> list[Model] | None:
        if not self.inputs:
            raise RunFailed("it was handed no model to quantize")
        chosen = [(model, form) for model in self.inputs if (form := self._form_for(model))]
        if not chosen:
            raise RunFailed(f"no model meets general.limits in any form; {self._nearest(self.inputs[0])}")
        if len(chosen) < len(self.inputs):
            left_out = len(self.inputs) - len(chosen)
            self._context.progress.note(f"[{self.name}] left out {left_out} of the models, as no form meets the limits")
        elif all(form == "float32" for _, form in chosen):
            self.update_status(None, "none needs to be quantized")
            return None
        models = [
            model if form == "float32" else self._quantized(model, form, 1 / (len(chosen) - done))
            for done, (model, form) in enumerate(chosen)
        ]
        self.update_status(None, "; ".join(_summary(model) for model in models if model not in self.inputs))
        return models

    def _form_for(self, model: Model) -> Form | None:
        """Return a model's form, or None if none fits. An estimator stays as it is, for the export to judge."""
        from vega.inference.shipping import least_lossy

        if self._settings.form != "auto":
            return self._settings.form
        limits, shape = self._context.general.limits, tuple(model.fitted_to.get("input_shape") or ())
        if not limits or names_an_estimator(Node.of(model.desc)):
            return "float32"
        if not (described := stored_layers(model.desc, model.fitted_to)):
            return (
                self._traced(model).least_lossy(limits, _TRACED_MARGINS) if limits.size or limits.latency else "float32"
            )
        shipment = self._shipment(model)
        fitting = (least_lossy(described[0], shape, limits, shipment, margin, _TIMINGS) for margin in _MARGINS)
        return next((cost.form for cost in fitting if cost), None)

    def _opened(self, model: Model) -> tuple["Network", "ExportValidator", dict[str, Any]]:
        """Return a model's float network, its data, and its `fitted_to` without any earlier quantization."""
        from vega.inference.export_validation import ExportValidator
        from vega.inference.stored_model import StoredModel, load_fitted
        from vega.models.network import Network

        if model.id not in self._open:
            validator = ExportValidator(shipping.data_section(self._context.info), model, _JUDGED_ITEMS)
            fitted_to = {key: value for key, value in validator.fitted_to(model).items() if key != QUANTIZATION_KEY}
            network = load_fitted(StoredModel.of(replace(model, fitted_to=fitted_to)))
            if not isinstance(network, Network):
                raise InputError(f"model {model.id} is not a network, and only networks can be quantized")
            self._open, self._quantizer = {model.id: (network, validator, fitted_to)}, None
        return self._open[model.id]

    def _traced(self, model: Model) -> "TracedQuantizer":
        from vega.inference.quantization import TracedQuantizer
        from vega.inference.traced_files import card_bytes

        network, validator, fitted_to = self._opened(model)
        if self._quantizer is None:
            is_wrapped = shipping.ships_end_to_end(self._context.pipeline)
            further = self._shipment(model).further_bytes if is_wrapped else card_bytes(model.desc, fitted_to)
            self._quantizer = TracedQuantizer(network, validator, further)
        return self._quantizer

    def _shipment(self, model: Model) -> "Shipment":
        """Describe the file that the pipeline's export will write."""
        from vega.inference.shipping import Shipment

        end_to_end = shipping.ships_end_to_end(self._context.pipeline)
        model = replace(model, fitted_to=without_calibration(model.fitted_to))
        return Shipment.of({name: getattr(model, name) for name in MODEL_FIELDS}, end_to_end)

    def _nearest(self, model: Model) -> str:
        from vega.inference.shipping import FORMS, file_bytes, file_latency

        described, shipment = shipping.likely_layers(model, self._context.info), self._shipment(model)
        if described:
            size = min(file_bytes(*described, form, shipment) for form in FORMS)
            latency = min(file_latency(*described, form, shipment) for form in FORMS)
            parameters = measure(*described).parameters
        else:
            files, parameters = self._traced(model).files, int(self._opened(model)[0].cost()["parameters"])
            size, latency = min(map(files.size, FORMS)), min(map(files.latency, FORMS))
        return f"at best, model {model.id} has {parameters:,} parameters, {size:,} bytes and {latency:.3g} ms"

    def _quantized(self, model: Model, form: Form, part_of_time: float) -> Model:
        from vega.inference.quantization import FineTuning, quantize

        context, settings, task = self._context, self._settings, self.reports.folder
        assert task is not None
        network, validator, fitted_to = self._opened(model)
        closing = self._closing_seconds(model, shipping.likely_size(model, context.info))

        def seconds_left() -> float:
            return context.seconds_left() * part_of_time - closing

        tuning = FineTuning(settings.tolerance, settings.steps, settings.lr, context.seed, seconds_left)
        result = (
            quantize(network, form, validator, tuning) if network.is_built_in else self._traced(model).quantized(form)
        )
        (folder := task.trial(context.name, model.id)).mkdir(parents=True, exist_ok=True)
        result.network.save(weights := folder / weights_name(model.id))
        record = {"drift": result.drift, "calibrated_drift": result.calibrated_drift, "fine_tuning_steps": result.steps}
        fitted_to = fitted_to | {QUANTIZATION_KEY: result.network.quantization.to_json() | {"form": form} | record}
        model = replace(model, weights=weights, fitted_to=fitted_to, performance=_scores(model, result, validator))
        if result.drift > max(_WORRYING_DRIFT, settings.tolerance):
            advice = (
                "That may cost accuracy" + "; more `steps`, or a larger budget, would lower it" * network.is_built_in
            )
            context.progress.warning(f"[{self.name}] {_summary(model)}. {advice}")
        else:
            context.progress.note(f"[{self.name}] {_summary(model)}")
        return model

    def estimate_seconds(self) -> float:
        context, limits = self._context, self._context.general.limits
        if self._settings.form == "auto" and not (limits.size or limits.latency):
            return 0.0
        seconds, tuning = _CHOOSING_SECONDS, 0.0
        for model in self.inputs:
            described = shipping.likely_layers(model, context.info)
            if self._settings.form == "auto" and described and _fits_in_floats(*described, limits):
                continue
            size = shipping.likely_size(model, context.info)
            each = shipping.inference_seconds(size)
            passes = _CALIBRATION_PASSES + 2 * min(shipping.sample_counts(context.info)["val"], _JUDGED_ITEMS)
            seconds += _START_SECONDS + passes * each + self._closing_seconds(model, size)
            if not described:  # a user's own module is traced and timed in several forms, and never fine-tuned
                seconds += _TRACING_SECONDS + size.parameters * _TRACING_A_PARAMETER
            elif self._settings.form == "int8" or (self._settings.form == "auto" and limits.latency):
                tuning += self._settings.steps * _PASSES_A_STEP * each  # int8 weights alone seldom need any
        budget = context.general.budget_seconds
        return seconds + (min(tuning, _PART_OF_BUDGET * budget) if budget else tuning)

    def _closing_seconds(self, model: Model, size: Measure) -> float:
        """Return the time for judging a fine-tuned model, and for scoring it on the splits that it had scores on."""
        counts = shipping.sample_counts(self._context.info)
        is_tested = not model.performance or any(name.startswith("test_") for name in model.performance)
        items = min(counts["val"], _JUDGED_ITEMS) + counts["val"] + counts["test"] * is_tested
        return items * shipping.inference_seconds(size) / 2  # onnxruntime is faster than torch

    @cached_property
    def _settings(self) -> QuantizeSettings:
        return shipping.read_settings(QuantizeSettings, self._context.section)

    @classmethod
    def _check(cls, context: CheckContext) -> StepInfo:
        settings = shipping.read_settings(QuantizeSettings, context.section, context.diagnostics)
        limits = context.general.limits
        info = shipping.check_step(context, "quantize")
        if settings.form != "auto":
            shipping.require_networks(context, info)
        elif not (limits.size or limits.latency):
            message = "will do nothing; give it a `form`, or set a size or a latency in general.limits"
            context.diagnostics.warn(context.section["pipe_step"], message)
        shipping.check_limits(context, info, None if settings.form == "auto" else settings.form)
        return info


@lru_cache(maxsize=16)  # a budget asks again every few seconds, and timing a network takes a while
def _fits_in_floats(layer: Layer, shape: Shape, limits: Limits) -> bool:
    from vega.inference.shipping import Shipment, least_lossy

    cost = least_lossy(layer, shape, limits, Shipment(end_to_end=False))
    return cost is not None and cost.form == "float32"


def _summary(model: Model) -> str:
    record = model.fitted_to[QUANTIZATION_KEY]
    summary = (
        f"model {model.id} has the form {record['form']}, with a drift of {record['drift']:.2g} from the float model"
    )
    if steps := record["fine_tuning_steps"]:
        summary += f" after {steps} steps of fine-tuning, and {record['calibrated_drift']:.2g} before them"
    return summary


def _scores(model: Model, result: "Quantized", validator: "ExportValidator") -> Metrics:
    """Return a quantized model's performance. The float model's scores are replaced by its own, or left out."""
    from vega.models.onnx_runner import OnnxRunner
    from vega.trainer.evaluator import SIZE_METRICS

    predict = OnnxRunner(result.graph).predict
    performance: Metrics = {}
    for split, prefix in (("val", ""), ("test", "test_")):
        if split not in validator.seen and prefix + validator.main_metric in model.performance:
            performance |= {prefix + name: value for name, value in validator.score(predict, split).items()}
    return (
        performance
        | {name: model.performance[name] for name in SIZE_METRICS if name in model.performance}
        | result.agreement
    )
