"""Proposes where a Gaussian process expects the most improvement.

A proposal depends only on the results so far and on its own random stream, so a resumed search needs no stored model.

First trials that cover the space evenly, by kernel herding (Y. Chen, M. Welling and A. Smola, 2010).

A few plain random draws often tie two parameters together, and a model then blames the one for the other's effect.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.special import log_ndtr, ndtri
from scipy.stats import rankdata
from threadpoolctl import ThreadpoolController

from vega.report.ranking import costs, is_finite
from vega.report.records import Status, TrialRecord
from vega.search.embedding import Array, Coding
from vega.search.evolution import non_dominated
from vega.search.gaussian_process import HypervolumeGain, Kernel, Posterior, Warp, fit_kernel, log_expected_improvement
from vega.search.searcher import RandomSearcher
from vega.search.space import Sample
from vega.search.strategy import SearchProblem

_CANDIDATES, _REFERENCES = 140, 60
_LIKENESS, _FALL = 0.5, 3.0
_MOST_MODELLED = 200  # results; beyond that the best, the latest and a spread of the rest
_MOST_PENDING, _PESSIMISM = 32, 0.3
_WARM_UP, _MOST_SPREAD = 6, 32
_DOUBT_EVERY, _DOUBTS_OPTIMISM = 3, 2.0  # proposals; deviations
_TREND = 0.5
_BRANCH_VISITS = 0.3
_SMALL_TO_LARGE_DIGITS = (6, 9)  # of the number of configurations
_RANDOM_CANDIDATES, _MUTANTS, _PARENTS = 200, 300, 5
_REFINEMENT_STEPS, _REFINED = (0.3, 0.1), 100
_CANDIDATES_TRIED = 300
_FULL_LENGTH = 2**40


def evenest_first(coding: Coding, taken: Array, rng: Generator) -> Array:
    """Return random rows, led by those that make the taken ones most like a large random sample."""
    rows = coding.draw(_CANDIDATES, rng)
    points = coding.embed(rows)
    crowding = _likeness(coding, points, coding.embed(taken)).sum(1) / (len(taken) + 1)
    usual = _likeness(coding, points, coding.embed(coding.draw(_REFERENCES, rng))).mean(1)
    return rows[np.argsort(crowding - usual, kind="stable")]


def _likeness(coding: Coding, left: Array, right: Array) -> Array:
    """A product of one plus each parameter's likeness, so that being alike in any one or two of them counts."""
    product = np.ones((len(left), len(right)))
    for owner in range(coding.owners[-1] + 1):
        columns = coding.owners == owner
        distances = np.linalg.norm(left[:, None, columns] - right[None, :, columns], axis=2)
        product *= (1 + _LIKENESS * np.exp(-_FALL * distances)) / (1 + _LIKENESS)
    return product


@dataclass(frozen=True)
class _Evidence:
    rows: Array
    points: Array
    values: Array  # a column for each objective, then one for each constraint's excess
    standing: Array  # lower is better
    feasible: NDArray[np.bool_]


class ModelSearcher(RandomSearcher):
    def __init__(self, problem: SearchProblem, warm_up: int | None = None) -> None:
        super().__init__(problem)
        self._coding = Coding(problem.space)
        self._warm_up = max(2, warm_up or _WARM_UP)
        # In a small space the best region is soon used up, and optimism about the rest pays. In a large one it would
        # only send trials to the corners.
        self._caution = float(np.interp(math.log10(problem.space.size()), _SMALL_TO_LARGE_DIGITS, (0, 1)))
        self._blas = ThreadpoolController()
        self._rows: dict[int, Array] = {}
        self._pending: dict[int, None] = {}
        self._log: list[list[float]] = []  # trial, epochs reached, values; a trial's last entry counts
        self._kernels: tuple[int, list[Kernel]] = (0, [])

    def on_trial_start(self, trial: int, sample: Sample) -> None:
        self._rows[trial] = self._coding.encode(sample, np.random.default_rng(abs(trial)))
        self._pending[trial] = None

    def on_trial_complete(self, trial: TrialRecord) -> None:
        problem, metrics = self.problem, trial.performance
        self._pending.pop(trial.id, None)
        found = None if trial.status is Status.FAILED else costs(metrics, problem.objectives)
        excesses = [
            bound.excess(metrics[bound.name]) if is_finite(metrics.get(bound.name)) else np.nan
            for bound in problem.constraints
        ]
        reached = trial.epochs if trial.status in (Status.PAUSED, Status.STOPPED) else _FULL_LENGTH
        self._log.append(
            [trial.id, reached if found else -1, *(found or [np.nan] * len(problem.objectives)), *excesses]
        )

    def suggest(self, rng: Random) -> Sample | None:
        warming_up = len(self._log) < self._warm_up
        if warming_up and not 0 < len(self._rows) < _MOST_SPREAD:
            return self.suggest_random(rng)
        self._coding.forget_candidates()
        rank = self._spread_candidates if warming_up else self._ranked_candidates
        # One thread: these matrices are small, the workers need the cores, and results must not depend on the count.
        with self._blas.limit(limits=1), np.errstate(all="ignore"):
            ranked = rank(np.random.default_rng(rng.getrandbits(63)))
        samples = map(self._coding.decode, ranked[:_CANDIDATES_TRIED])
        return next(filter(self.is_usable, samples), None) or self.suggest_random(rng)

    def _spread_candidates(self, rng: Generator) -> Array:
        return evenest_first(self._coding, np.array(list(self._rows.values())), rng)

    def _ranked_candidates(self, rng: Generator) -> Array:
        log = np.array(self._log)
        evidence = self._evidence(log)
        kernels = self._fitted_kernels(log, evidence)
        may_doubt = len(self.problem.objectives) == 1 and evidence.feasible.any()
        if may_doubt and len(self._rows) % _DOUBT_EVERY == 0 and rng.random() < self._caution:
            return self._doubting_candidates(evidence, kernels, rng)
        return self._improving_candidates(evidence, kernels, rng)

    def _doubting_candidates(self, evidence: _Evidence, kernels: list[Kernel], rng: Generator) -> Array:
        """The best with one parameter drawn anew, judged hopefully. Caution alone can keep to a first lucky value."""
        rows = self._coding.redraw_one(evidence.rows[np.argmin(evidence.standing)], _MUTANTS, rng)
        warps, models = self._models(evidence, kernels, caution=0)
        (mean, deviation), *bounded = (model.predict(self._coding.embed(rows), 0) for model in models)
        scores = _DOUBTS_OPTIMISM * deviation - mean + _log_chance_to_hold(bounded, warps[1:])
        return _best_first(rows, scores)

    def _improving_candidates(self, evidence: _Evidence, kernels: list[Kernel], rng: Generator) -> Array:
        coding, promise = self._coding, self._scorer(evidence, kernels, rng)
        parents = evidence.rows[
            np.argsort(evidence.standing, kind="stable")[: max(_PARENTS, (evidence.standing == 0).sum())]
        ]
        mutants = coding.mutate(parents[rng.integers(len(parents), size=_MUTANTS)], rng, 0.5)
        rows = np.vstack([coding.draw(_RANDOM_CANDIDATES, rng), mutants])
        # A branch's own parameters are learnt only there, so one that started badly must be visited now and then.
        branch = rows[0] if self.problem.space.conditions and rng.random() < _BRANCH_VISITS else None

        def score(rows: Array) -> Array:
            found = promise(coding.embed(rows))
            return found if branch is None else np.where(coding.same_branch(rows, branch), found, -np.inf)

        scores = score(rows)
        for step in _REFINEMENT_STEPS:
            leaders = rows[np.argsort(-scores, kind="stable")[:_PARENTS]]
            refined = coding.mutate(np.repeat(leaders, _REFINED // _PARENTS, 0), rng, step)
            rows, scores = np.vstack([rows, refined]), np.concatenate([scores, score(refined)])
        return _best_first(rows, scores)

    def _fitted_kernels(self, log: Array, evidence: _Evidence) -> list[Kernel]:
        """Fitting is the slow part, so it is redone only each time the results have grown by a few percent."""
        count = len(log) - len(log) % 2 ** max(0, len(log).bit_length() - 5)
        if self._kernels[0] != count:
            basis = evidence if count == len(log) else self._evidence(log[:count])
            fitted = [
                fit_kernel(
                    basis.points, Warp.of(values, self._caution)(values), self._coding.owners, self._caution * _TREND
                )
                for values in basis.values.T
            ]
            self._kernels = count, fitted
        return self._kernels[1]

    def _evidence(self, log: Array) -> _Evidence:
        objectives = len(self.problem.objectives)
        log = log[np.sort(len(log) - 1 - np.unique(log[::-1, 0], return_index=True)[1])]
        reached, values = log[:, 1], np.clip(log[:, 2:], -1e150, 1e150)
        feasible = (reached >= 0) & (values[:, objectives:] <= 0).all(1)
        for column in values.T[objectives:]:  # a stopped trial has not measured such things as its size
            if not np.isnan(column).all():
                column[np.isnan(column) & (reached >= 0) & (reached < _FULL_LENGTH)] = np.nanmedian(column)
        for column in values.T:  # a failure counts as the worst result
            column[np.isnan(column)] = np.nanmax(column, initial=0.0 if np.isnan(column).all() else -np.inf)
        if len(np.unique(reached[reached >= 0])) > 1:
            # Results after different epochs do not compare, but a trial that was taken further was the better one.
            for column in values.T[:objectives]:
                column[:] = np.exp(
                    ndtri(rankdata(rankdata(column) - rankdata(reached, "dense") * len(log)) / (len(log) + 1))
                )
        standing = rankdata(values[:, :objectives], axis=0).min(1) + np.where(feasible, 0, len(log))
        if objectives > 1 and feasible.any():
            standing[np.flatnonzero(feasible)[non_dominated(values[feasible, :objectives])]] = 0
        kept = _subset(standing)
        rows = np.array([self._rows[int(trial)] for trial in log[kept, 0]])
        return _Evidence(rows, self._coding.embed(rows), values[kept], standing[kept], feasible[kept])

    def _models(self, evidence: _Evidence, kernels: list[Kernel], caution: float) -> tuple[list[Warp], list[Posterior]]:
        warps = [Warp.of(values, caution) for values in evidence.values.T]
        models = [
            Posterior(k, evidence.points, warp(v)) for k, warp, v in zip(kernels, warps, evidence.values.T, strict=True)
        ]
        if pending := [self._rows[trial] for trial in list(self._pending)[-_MOST_PENDING:]]:
            # Running trials are assumed to turn out a little worse than expected, which sends others elsewhere.
            points = self._coding.embed(np.array(pending))
            assumed = [mean + _PESSIMISM * deviation for mean, deviation in (model.predict(points) for model in models)]
            models = [model.assuming(points, targets) for model, targets in zip(models, assumed, strict=True)]
        return warps, models

    def _scorer(self, evidence: _Evidence, kernels: list[Kernel], rng: Generator) -> Callable[[Array], Array]:
        objectives = len(self.problem.objectives)
        warps, models = self._models(evidence, kernels, self._caution)
        achieved = evidence.values[evidence.feasible, :objectives]
        seen, believed = warps[0](achieved[:, 0]), models[0].predict(evidence.points[evidence.feasible])[0]
        best = np.interp(self._caution, (0, 1), (seen.min(), believed.min())) if len(achieved) else 0.0
        gain = None
        if objectives > 1 and len(achieved):
            gain = HypervolumeGain(achieved[non_dominated(achieved)], achieved, rng)

        def score(points: Array) -> Array:
            predictions = [model.predict(points, 1 - self._caution) for model in models]
            total = _log_chance_to_hold(predictions[objectives:], warps[objectives:])
            if gain:
                return total + gain(predictions[:objectives], warps[:objectives])
            if len(achieved):
                return total + log_expected_improvement(*predictions[0], best)
            return total + np.log(predictions[0][1])  # nothing has worked yet, so explore

        return score


def _log_chance_to_hold(excesses: Sequence[tuple[Array, Array]], warps: Sequence[Warp]) -> Array:
    pairs = zip(excesses, warps, strict=True)
    return np.asarray(sum(log_ndtr((warp(np.zeros(1)) - mean) / deviation) for (mean, deviation), warp in pairs))


def _best_first(rows: Array, scores: Array) -> Array:
    order = np.argsort(-scores, kind="stable")
    distinct: Array = rows[order[np.diff(scores[order], prepend=np.inf) != 0]]  # equal scores mean equal rows
    return distinct


def _subset(standing: Array) -> NDArray[np.int64]:
    count = len(standing)
    if count <= _MOST_MODELLED:
        return np.arange(count)
    best = np.argsort(standing, kind="stable")[: _MOST_MODELLED // 2]
    latest = np.arange(count - _MOST_MODELLED // 4, count)
    return np.unique(np.concatenate([best, latest, np.linspace(0, count - 1, _MOST_MODELLED // 4).astype(int)]))
