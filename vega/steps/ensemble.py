"""The step that makes one model of its input models."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from vega.config.diagnostics import Diagnostics, suggestion
from vega.errors import RunFailed
from vega.execution.context import CheckContext, StepInfo
from vega.report.models import Model
from vega.report.ranking import known_direction
from vega.report.text import counted, show_metric
from vega.steps import shipping
from vega.steps.base import PipeStep

_MOST_MODELS = 40
# The forecast. The parts are of the budget, and the step also gets whatever the steps before it have left over.
_START_SECONDS, _SECONDS_A_ROW, _SECONDS_A_TEST_ITEM = 1.2, 2.5e-5, 3e-4
_USUAL_PART, _MOST_USUAL_SECONDS = 0.045, 10.0
_FITTING_PART, _FITTING_SECONDS = 0.25, 30.0  # for distilling or refitting; the seconds are without a budget


@dataclass(frozen=True, kw_only=True)
class EnsembleSettings:
    """What the ensemble is chosen for, and whether any model is fitted for it."""

    metric: str | None = None  # one of those of the trainer; by default its first
    refit: bool = False  # fit the chosen estimators again on all rows, the latest ones too
    distill: bool = True  # under limits, also try one small network that learns from the best blend


class EnsemblePipeStep(PipeStep):
    """Blend the input models by greedy selection on held-out items, calibrate the result, and keep `general.limits`."""

    settings_class = EnsembleSettings

    def __init__(self, name: str | None = None) -> None:  # without `**kwargs`, so that a mistyped key is refused
        super().__init__(name)

    def do(self) -> list[Model]:
        from vega.ensembles.making import EnsembleMaker  # which imports torch

        context, task = self._context, self.reports.folder
        assert task is not None
        if not self.inputs:
            raise RunFailed("it was handed no model to make an ensemble of")
        keys, first = ("input_shape", "num_classes", "preprocessing"), self.inputs[0]
        alike = [each for each in self.inputs if all(each.fitted_to.get(k) == first.fitted_to.get(k) for k in keys)]
        if others := len(self.inputs) - len(alike):
            context.progress.note(f"[{self.name}] left out {counted(others, 'model')} with other inputs than the best")
        metric, number = next(iter(context.info.objectives)), max(model.id for model in self.inputs) + 1
        model, notes = EnsembleMaker(
            models=alike[:_MOST_MODELS],
            section=shipping.data_section(context.info),
            metric=metric,
            limits=context.general.limits,
            end_to_end=shipping.ships_end_to_end(context.pipeline),
            refits=self._settings.refit,
            distills=self._settings.distill,
            seed=context.seed,
            seconds_left=context.seconds_left,
            test_seconds=self._test_seconds(),
        ).make(number, task.trial(context.name, number))
        for line in (*notes, f"{metric} is {show_metric(metric, model.performance[metric])} on held-out items"):
            context.progress.note(f"[{self.name}] {line}")
        return [model]

    def estimate_seconds(self) -> float:
        context = self._context
        budget = context.general.budget_seconds
        seconds = _START_SECONDS + shipping.sample_counts(context.info)["train"] * _SECONDS_A_ROW + self._test_seconds()
        if budget:
            seconds += min(_USUAL_PART * budget, _MOST_USUAL_SECONDS)
        if self._settings.refit or (self._settings.distill and context.general.limits):
            seconds += _FITTING_PART * budget if budget else _FITTING_SECONDS
        return seconds

    def _stored_bytes(self, weights: Sequence[float]) -> float:
        return 2 * max(weights, default=0.0)  # a few members, in the step's output and in its worker's folder

    def _test_seconds(self) -> float:
        """Return the time for scoring the test split, which is long only for a large network."""
        info = self._context.info
        each = max((shipping.inference_seconds(shipping.likely_size(model, info)) for model in self.inputs), default=0)
        return shipping.sample_counts(info)["test"] * max(each, _SECONDS_A_TEST_ITEM)

    @cached_property
    def _settings(self) -> EnsembleSettings:
        return shipping.read_settings(EnsembleSettings, self._context.section)

    @classmethod
    def _check(cls, context: CheckContext) -> StepInfo:
        from vega.inference.export_validation import plan_scoring

        settings = shipping.read_settings(EnsembleSettings, context.section, context.diagnostics)
        errors = context.diagnostics.error_count
        info = shipping.check_step(context, "blend")
        if context.diagnostics.error_count > errors:
            return info
        if not (plan := plan_scoring(shipping.data_section(info), {}, Diagnostics())):
            return info
        if plan.data.problem and plan.data.problem.is_dense:
            reason = (
                f"blends models of classes, labels or numbers, and not those for {type(plan.data.problem).__name__}"
            )
            context.diagnostics.error(context.section["pipe_step"], reason)
        known, place = plan.new_metrics().directions(), context.section["pipe_step"]["metric"]
        if (metric := settings.metric or next(iter(known))) not in known:
            context.diagnostics.error(place, f"the trainer gives no '{metric}'{suggestion(metric, known)}")
        if context.reads_data and not (info.data.samples or shipping.sample_counts(info)["test"]):
            # A search has not read the test split, and a fault in that should not have to wait for this step.
            found = replace(plan, data=replace(plan.data, is_pooled=True)).try_on_data(
                context.diagnostics, context.cache
            )
            info = replace(
                info, data=replace(info.data, samples=found.samples, digests={**info.data.digests, **found.digests})
            )
        direction = known.get(metric) or info.objectives.get(metric) or known_direction(metric) or "max"
        first = info.outputs[0]
        output = replace(first, desc=None, hps={k: value for k, value in first.hps.items() if k.startswith("dataset")})
        return replace(info, objectives={metric: direction}, outputs=[output])
