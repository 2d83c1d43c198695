"""Making the model to ship: the best blend of candidates that fits, or a small network that has learned from all."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from vega.ensembles.candidates import Candidates, Cost, cost_of
from vega.ensembles.distillation import distilled, student_settings
from vega.ensembles.selection import Blend, Fits, Selector
from vega.errors import RunFailed
from vega.models.base import Array, Estimator, FittedModel
from vega.models.ensemble import Bag, Ensemble
from vega.models.tabular.base import TableEstimator

_WORTH_DISTILLING = 1.004  # the loss within the limits, over that without them
_TRYING_PART, _LEAST_SECONDS = 0.35, 1.0  # of the time, for the student that is compared with the blend
_LARGEST_GROWTH = 1.5  # without limits, a blend may in any case be so much larger than its best member
_FEW_COPIES = 2  # of so few folds' models, one that is fitted on all rows is the better
PARAMETERS_A_MILLISECOND = 2e6  # that a small network surely gets through
_SHRINKING_TRIES = 4


@dataclass(frozen=True)
class Built:
    """An ensemble, and how it does on items that were held out from it."""

    ensemble: Ensemble
    desc: dict[str, Any]
    outputs: Array  # on the first so many of the candidates' items
    of_first_fold: Callable[[Array], Array]  # a model like it, which has not trained on that fold's items
    shares: dict[int, float]  # by the input model's id
    has_refitted: bool
    notes: list[str]


@dataclass(kw_only=True)
class Builder:
    """Builds an ensemble within `room`, the user's limits. Without any, it keeps to about `usual_bytes`."""

    candidates: Candidates
    selector: Selector
    data_shape: dict[str, Any]
    room: Cost
    usual_bytes: float
    refits: bool
    distills: bool
    seconds_left: Callable[[], float]
    _notes: list[str] = field(default_factory=list)

    def build(self) -> Built:
        """Return the ensemble. Raises RunFailed if nothing fits."""
        candidates, selector = self.candidates, self.selector
        whole = selector.choose(candidates.outputs, candidates.targets)
        if self.room == Cost():
            largest = max(self.usual_bytes, _LARGEST_GROWTH * candidates.all[whole.members[0]].cost.bytes)
            return self._of_blend(*self._within(whole, Cost(bytes=largest)))
        if not any(self.room.holds(each.cost) for each in candidates.all):
            if student := self._of_student(whole, math.inf):
                return student
            least = min((each.cost for each in candidates.all), key=lambda cost: cost.bytes)
            facts = f"{least.parameters:,.0f} parameters, {least.bytes:,.0f} bytes and {least.latency:.3g} ms"
            raise RunFailed(f"no model is within general.limits; without its preprocessing, the smallest has {facts}")
        blend, fits, room = self._within(whole, self.room)
        if self._loss(blend) > self._loss(whole) * _WORTH_DISTILLING and self.distills and candidates.folds:
            rival = self._loss(blend, len(candidates.folds.rows[0][1]))
            if student := self._of_student(whole, rival):
                return student
        return self._of_blend(blend, fits, room)

    def _loss(self, blend: Blend, items: int | None = None) -> float:
        outputs = blend.applied(self.candidates.outputs[:, :items]) - blend.bias
        return self.selector.loss(outputs, self.candidates.targets[:items])

    def _within(self, whole: Blend, room: Cost) -> tuple[Blend, Fits | None, Cost]:
        """Return the best blend in the room, the test that it had to pass, and the room that proved to be enough."""
        candidates = self.candidates
        for _ in range(_SHRINKING_TRIES):
            fits = candidates.fit_into(room)
            is_whole = fits(whole.members)
            blend = whole if is_whole else self.selector.choose(candidates.outputs, candidates.targets, fits)
            smaller = self._corrected(room, blend, candidates.packed(blend, room))
            if smaller == room or not any(smaller.holds(each.cost) for each in candidates.all):
                break
            room = smaller
        return blend, None if is_whole else fits, room

    def _corrected(self, room: Cost, blend: Blend, copies: dict[int, list[FittedModel]]) -> Cost:
        """Return less room if the models that were packed into it pass the user's limits once they are joined.

        Each fold's size is only estimated, names grow longer in a larger graph, and models that are fast alone may be
        slow together, once they no longer fit into the processor's cache.
        """
        if self.room.bytes == self.room.latency == math.inf:
            return room
        actual = self._cost(blend, copies)
        if actual.latency > self.room.latency:
            room = replace(room, latency=room.latency * 0.9 * self.room.latency / actual.latency)
        if (excess := actual.bytes - self.room.bytes) > 0:
            own = self.candidates.all
            estimated = sum(own[n].cost_of_copy(k).bytes for n in copies for k in range(len(copies[n])))
            room = replace(room, bytes=estimated - excess)
        return room

    def _cost(self, blend: Blend, copies: dict[int, list[FittedModel]]) -> Cost:
        return cost_of(self._joined(blend, copies)[0], self.candidates.all[0].item)

    def _of_blend(self, blend: Blend, fits: Fits | None, room: Cost) -> Built:
        candidates = self.candidates
        outputs = self.selector.cross_fitted(candidates.outputs, candidates.targets, fits)
        copies = candidates.packed(blend, room)
        is_limited = self.room != Cost()
        wanted = [
            number
            for number, own in copies.items()
            if self.refits or (is_limited and len(own) <= _FEW_COPIES and len(own) < len(candidates.all[number].copies))
        ]
        refitted = [number for place, number in enumerate(wanted) if self._refit(blend, copies, number, wanted[place:])]
        ensemble, desc = self._joined(blend, copies)
        for number, own in copies.items():
            model, count = candidates.all[number].model, len(candidates.all[number].copies)
            made_of = f", {len(own)} of its {count} folds" if count > 1 else ""
            made_of = ", fitted again on all rows" if number in refitted else made_of
            self._notes.append(f"{blend.shares[number]:.0%} is model {model.id}, {model.desc.get('type')}{made_of}")
        self._note_decision(blend)
        shares = {candidates.all[number].model.id: float(blend.shares[number]) for number in copies}
        return Built(ensemble, desc, outputs, candidates.of_fold(blend, 0), shares, bool(refitted), self._notes)

    def _refit(self, blend: Blend, copies: dict[int, list[FittedModel]], number: int, waiting: list[int]) -> bool:
        """Replace a member's models by one that is fitted on all rows, if that is done in time and still fits."""
        first, folds = copies[number][0], self.candidates.folds
        seconds, begun = self.seconds_left() / math.sqrt(len(waiting)), time.monotonic()
        if not (isinstance(first, TableEstimator) and folds and seconds > _LEAST_SECONDS):
            return False
        (again := first.unfitted()).fit(replace(folds.everything, like=first, seconds=seconds))
        was_hurried = time.monotonic() - begun > 0.9 * seconds
        if was_hurried or (self.room != Cost() and not self.room.holds(self._cost(blend, copies | {number: [again]}))):
            return False
        copies[number] = [again]
        return True

    def _of_student(self, whole: Blend, rival: float) -> Built | None:
        """Return a network that has learned from the whole blend, if on the first fold it beats the `rival` loss."""
        candidates, folds, room = self.candidates, self.candidates.folds, self.room
        if (
            not folds
            or folds.everything.texts
            or (self.seconds_left() * _TRYING_PART < _LEAST_SECONDS and rival < math.inf)
        ):
            return None
        item, parameters = candidates.all[0].item, min(room.parameters, room.latency * PARAMETERS_A_MILLISECOND)
        settings = student_settings(parameters, room.bytes - 200)
        data, count = folds.fold(0, self.seconds_left() * _TRYING_PART), len(folds.rows[0][1])
        assert data.validation is not None
        tried = distilled(settings, [candidates.of_fold(whole, 0)], data)
        outputs = tried.predict(data.validation[0])
        loss = self.selector.loss(outputs, candidates.targets[:count])
        if loss >= rival or not room.holds(cost_of(tried, item)):
            self._notes.append(f"a network distilled from the best blend has the loss {loss:.4g}, against {rival:.4g}")
            return None
        teachers = [candidates.of_fold(whole, fold) for fold in range(len(folds.rows))]
        student = distilled(settings, teachers, replace(folds.everything, seconds=self.seconds_left()))
        student = student if room.holds(cost_of(student, item)) else tried
        against = f", against {rival:.4g} for the best blend within the limits" if rival < math.inf else ""
        self._notes.append(f"it is one network, distilled from the best blend; its loss is {loss:.4g}{against}")
        self._note_decision(whole)
        members = [{"model": {"type": type(student).__name__, **settings}, "distilled": True}]
        ensemble, desc = self._ensemble(members, [student], np.ones(1), whole.bias)
        return Built(ensemble, desc, outputs + whole.bias, tried.predict, {}, student is not tried, self._notes)

    def _note_decision(self, blend: Blend) -> None:
        if blend.threshold is not None:
            threshold = f"{blend.threshold:.3f}, which the file's probabilities show as one half"
            self._notes.append(f"for {self.selector.metric}, the threshold of the second class is {threshold}")
        elif blend.bias.any():
            self._notes.append("the probabilities are those for equally frequent classes")

    def _joined(self, blend: Blend, copies: dict[int, list[FittedModel]]) -> tuple[Ensemble, dict[str, Any]]:
        members, models = [], []
        for number, own in copies.items():
            model, estimators = self.candidates.all[number].model, [e for e in own if isinstance(e, Estimator)]
            members.append({"model": model.desc, "id": model.id, "share": round(float(blend.shares[number]), 3)})
            models.append(Bag(estimators, self.data_shape["input_shape"]) if len(own) > 1 else own[0])
        return self._ensemble(members, models, blend.weights[list(copies)], blend.bias)

    def _ensemble(
        self, members: list[dict[str, Any]], models: list[FittedModel], weights: Array, bias: Array
    ) -> tuple[Ensemble, dict[str, Any]]:
        ensemble = Ensemble(members, self.data_shape)
        ensemble.models, ensemble.weights, ensemble.bias = models, weights.astype(np.float32), bias
        return ensemble, {"type": Ensemble.__name__, "members": members, "data": self.data_shape}
