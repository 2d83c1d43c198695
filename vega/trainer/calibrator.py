"""When a trial fits its temperature, on which items, and when that is in the weights."""

from collections.abc import Callable

from vega.trainer.calibration import TemperatureFit
from vega.trainer.engine import Engine
from vega.trainer.lineage import BALANCED, TEMPERATURE, has_seen
from vega.trainer.metrics import MetricSet
from vega.trainer.parts import is_balanced
from vega.trainer.spec import TrainingSpec
from vega.trainer.state import Loaders

_Score = Callable[[object, MetricSet, int | None], object]  # passes so many of a loader's batches to the metrics


class Calibrator:
    """Carries out `trainer.calibrate`. Training always runs on unscaled weights, so no temperature counts twice.

    A refit leaves no items to fit a temperature on afterwards, so it is fitted before they join the training.
    """

    def __init__(self, plan: TrainingSpec, engine: Engine) -> None:
        self._plan, self._engine = plan, engine
        # Further folds of a cross-validation start from nothing.
        self.temperature: float | None = None if plan.fold else plan.lineage.get(TEMPERATURE)  # now in the weights
        self._for_the_end: float | None = None  # used if no held-out items are left by then

    def before_training(self, score: _Score) -> None:
        """Take an inherited temperature out of the weights, and before a refit, fit the one to end with."""
        plan, data = self._plan, self._engine.data
        if self.temperature:
            self._engine.divide_scores(1 / self.temperature)
            self._for_the_end, self.temperature = self.temperature, None
        if self._is_wanted and self._has_trained_head:
            unseen = [name for name in plan.joining(data.splits) if not has_seen(plan.lineage, data.splits, name)]
            if unseen:
                self._for_the_end = self._fit(score, [data.loader(getattr(data.splits, name)) for name in unseen])

    def after_training(self, score: _Score, loaders: Loaders) -> None:
        """Fit the temperature on the validation split if that is still held out, and fold it into the weights."""
        if not self._is_wanted:
            return
        found = self._for_the_end
        if loaders.valid is not None and not has_seen(self._plan.lineage, self._engine.data.splits, "val"):
            found = self._fit(score, [loaders.valid], loaders.batches("valid"))
        if found:
            self._engine.divide_scores(found)
            self.temperature = found * (self.temperature or 1.0)

    @property
    def _is_wanted(self) -> bool:
        return self._plan.settings.calibrate and self._engine.problem.target != "quantity"

    @property
    def _has_trained_head(self) -> bool:
        """Whether the weights to start from solve this problem already. A baseline's, for one, do not."""
        plan, model = self._plan, self._plan.model
        has_weights = bool(plan.trial_config.candidate.weights or model.pretrained_model_file)
        return has_weights and plan.settings.load_weights_file and bool(model.pretrained or not model.head)

    def _fit(self, score: _Score, loaders: list[object], batches: int | None = None) -> float:
        plan, engine = self._plan, self._engine
        balanced = is_balanced(plan.loss, engine.loss) if plan.trains else bool(plan.lineage.get(BALANCED))
        fit = TemperatureFit(has_labels=engine.problem.target == "labels", is_balanced=balanced)
        for loader in loaders:
            score(loader, MetricSet([], fit), batches)
        return engine.context.ranks.agree(fit.temperature())
