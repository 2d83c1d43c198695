"""Bayesian optimization: the searcher that suggests where a Gaussian process expects the most improvement."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.special import log_ndtr, ndtri
from threadpoolctl import ThreadpoolController

from vega.report.mean_ranks import mean_ranks
from vega.report.ranking import costs, is_finite
from vega.report.records import Status, TrialRecord
from vega.search.embedding import Array, Encoder
from vega.search.evolution import non_dominated
from vega.search.gaussian_process import HypervolumeGain, Kernel, Posterior, Warp, fit_kernel, log_expected_improvement
from vega.search.searcher import RandomSearcher
from vega.search.space import Sample
from vega.search.strategy import SearchProblem

_CANDIDATES, _REFERENCES = 140, 60
_SIMILARITY, _SIMILARITY_DECAY = 0.5, 3.0
_MOST_MODELLED = 200  # results; beyond that the best, the latest and a spread of the rest
_MOST_PENDING, _PESSIMISM = 32, 0.3
_WARM_UP, _MOST_SPREAD = 6, 32
_EXPLORE_EVERY, _OPTIMISM = 3, 2.0  # in suggestions, and in standard deviations
_TREND = 0.5
_BRANCH_VISITS = 0.3
_COST_RIDGE, _LEAST_SECONDS = 0.1, 0.05
_SMALL_TO_LARGE_DIGITS = (6, 9)  # log10 of the space's size, over which caution rises from 0 to 1
_RANDOM_CANDIDATES, _MUTANTS, _PARENTS = 200, 300, 5
_REFINEMENT_STEPS, _REFINED = (0.3, 0.1), 100
_CANDIDATES_TRIED = 300
_FULL_LENGTH = 2**40  # stands for the epochs of a finished trial, however many they are


@dataclass(frozen=True)
class _Evidence:
    """The results that the model is fitted to, with one row for each trial."""

    rows: Array
    points: Array
    values: Array  # a column for each objective, then one for each constraint's excess
    ranks: Array  # lower is better
    feasible: NDArray[np.bool_]
    log_seconds: Array  # of a trial's whole length


class ModelSearcher(RandomSearcher):
    """Bayesian optimization: space-filling trials first, and expected improvement after `warm_up` results.

    A suggestion depends only on the results so far and on its own generator, so a resume needs no stored model.
    """

    def __init__(self, problem: SearchProblem, warm_up: int | None = None) -> None:
        super().__init__(problem)
        self._encoder = Encoder(problem.space)
        self._warm_up = max(2, warm_up or _WARM_UP)
        # In a small space the best region is soon used up, and optimism about the rest pays. In a large one it would
        # only send trials to the corners.
        self._caution = float(np.interp(math.log10(problem.space.size()), _SMALL_TO_LARGE_DIGITS, (0, 1)))
        self._blas = ThreadpoolController()
        self._rows: dict[int, Array] = {}
        self._pending: dict[int, None] = {}
        self._log: list[list[float]] = []  # trial, epochs reached or -1, seconds, costs, excesses; its last counts
        self._kernels: tuple[int, list[Kernel]] = (0, [])

    def on_trial_start(self, trial: int, sample: Sample) -> None:
        self._rows[trial] = self._encoder.encode(sample, np.random.default_rng(abs(trial)))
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
        if not found:
            reached, found = -1, (np.nan,) * len(problem.objectives)
        to_full_length = (trial.total_epochs or 1) / max(trial.epochs, 1) if 0 <= reached < _FULL_LENGTH else 1
        self._log.append([trial.id, reached, trial.seconds * to_full_length, *found, *excesses])

    def suggest(self, rng: Random) -> Sample | None:
        warming_up = len(self._log) < self._warm_up
        if warming_up and not 0 < len(self._rows) < _MOST_SPREAD:
            return self.suggest_random(rng)
        self._encoder.forget_candidates()
        rank = self._spread_candidates if warming_up else self._ranked_candidates
        # One thread: these matrices are small, the workers need the cores, and results must not depend on the count.
        with self._blas.limit(limits=1), np.errstate(all="ignore"):
            ranked = rank(np.random.default_rng(rng.getrandbits(63)))
        samples = map(self._encoder.decode, ranked[:_CANDIDATES_TRIED])
        return next(filter(self.is_usable, samples), None) or self.suggest_random(rng)

    def _spread_candidates(self, rng: Generator) -> Array:
        return _evenest_first(self._encoder, np.array(list(self._rows.values())), rng)

    def _ranked_candidates(self, rng: Generator) -> Array:
        log = np.array(self._log)
        evidence = self._evidence(log)
        kernels = self._fitted_kernels(log, evidence)
        may_explore = len(self.problem.objectives) == 1 and evidence.feasible.any()
        if may_explore and len(self._rows) % _EXPLORE_EVERY == 0 and rng.random() < self._caution:
            return self._exploring_candidates(evidence, kernels, rng)
        return self._improving_candidates(evidence, kernels, rng)

    def _exploring_candidates(self, evidence: _Evidence, kernels: list[Kernel], rng: Generator) -> Array:
        """Redraw one value of the best trial, and rank by an optimistic confidence bound, to escape a local optimum."""
        rows = self._encoder.redraw_one(evidence.rows[np.argmin(evidence.ranks)], _MUTANTS, rng)
        warps, models = self._models(evidence, kernels, caution=0)
        (mean, deviation), *bounded = (model.predict(self._encoder.embed(rows), 0) for model in models)
        scores = _OPTIMISM * deviation - mean + _log_chance_to_hold(bounded, warps[1:])
        return _best_first(rows, scores)

    def _improving_candidates(self, evidence: _Evidence, kernels: list[Kernel], rng: Generator) -> Array:
        encoder, acquisition = self._encoder, self._scorer(evidence, kernels, rng)
        count = max(_PARENTS, (evidence.ranks == 0).sum())  # all of the Pareto front
        parents = evidence.rows[np.argsort(evidence.ranks, kind="stable")[:count]]
        mutants = encoder.mutate(parents[rng.integers(len(parents), size=_MUTANTS)], rng, 0.5)
        rows = np.vstack([encoder.draw(_RANDOM_CANDIDATES, rng), mutants])
        # A branch's own parameters are learned only there, so one that started badly must be visited now and then.
        branch = rows[0] if self.problem.space.conditions and rng.random() < _BRANCH_VISITS else None

        log_seconds = self._cost_model(evidence)

        def score(rows: Array) -> Array:
            points = encoder.embed(rows)
            found = acquisition(points) - log_seconds(points)  # the logarithm of the expected gain for each second
            return found if branch is None else np.where(encoder.same_branch(rows, branch), found, -np.inf)

        scores = score(rows)
        for step in _REFINEMENT_STEPS:
            leaders = rows[np.argsort(-scores, kind="stable")[:_PARENTS]]
            refined = encoder.mutate(np.repeat(leaders, _REFINED // _PARENTS, 0), rng, step)
            rows, scores = np.vstack([rows, refined]), np.concatenate([scores, score(refined)])
        return _best_first(rows, scores)

    def _cost_model(self, evidence: _Evidence) -> Callable[[Array], Array | float]:
        """Return a ridge regression of the logarithm of a trial's time, which is mostly a product of its settings.

        Without a deadline, time does not count, and so the same seed gives the same trials.
        """
        if not self.problem.has_deadline:
            return lambda points: 0.0
        centered = evidence.points - evidence.points.mean(0)
        slopes = np.linalg.solve(
            centered.T @ centered + _COST_RIDGE * np.eye(centered.shape[1]), centered.T @ evidence.log_seconds
        )
        return lambda points: points @ slopes

    def _fitted_kernels(self, log: Array, evidence: _Evidence) -> list[Kernel]:
        """Return a kernel for each column. Fitting is slow, so it waits until the results have grown by 3-6%."""
        count = len(log) - len(log) % 2 ** max(0, len(log).bit_length() - 5)
        if self._kernels[0] != count:
            fitted_to = evidence if count == len(log) else self._evidence(log[:count])
            targets = [Warp.of(values, self._caution)(values) for values in fitted_to.values.T]
            trend = self._caution * _TREND
            self._kernels = count, [fit_kernel(fitted_to.points, own, self._encoder.owners, trend) for own in targets]
        return self._kernels[1]

    def _evidence(self, log: Array) -> _Evidence:
        objectives = len(self.problem.objectives)
        latest = len(log) - 1 - np.unique(log[::-1, 0], return_index=True)[1]  # each trial's last entry
        log = log[np.sort(latest)]
        reached, values = log[:, 1], np.clip(log[:, 3:], -1e150, 1e150)
        feasible = (reached >= 0) & (values[:, objectives:] <= 0).all(1)
        for column in values.T[objectives:]:  # a stopped trial has not measured such things as its size
            if not np.isnan(column).all():
                column[np.isnan(column) & (reached >= 0) & (reached < _FULL_LENGTH)] = np.nanmedian(column)
        for column in values.T:  # a failure counts as the worst result
            column[np.isnan(column)] = np.nanmax(column, initial=0.0 if np.isnan(column).all() else -np.inf)
        if len(np.unique(reached[reached >= 0])) > 1:
            # Results after different epochs do not compare, but a trial that was taken further was the better one.
            for column in values.T[:objectives]:
                order = mean_ranks(mean_ranks(column) - np.unique(reached, return_inverse=True)[1] * len(log))
                column[:] = np.exp(ndtri(order / (len(log) + 1)))
        ranks = np.min([mean_ranks(column) for column in values.T[:objectives]], 0) + np.where(feasible, 0, len(log))
        if objectives > 1 and feasible.any():
            ranks[np.flatnonzero(feasible)[non_dominated(values[feasible, :objectives])]] = 0
        kept = _subset(ranks)
        rows = np.array([self._rows[int(trial)] for trial in log[kept, 0]])
        log_seconds = np.log(log[:, 2] + _LEAST_SECONDS)
        if (reached >= 0).any():  # a trial that fails at once is no bargain
            log_seconds[reached < 0] = np.median(log_seconds[reached >= 0])
        return _Evidence(rows, self._encoder.embed(rows), values[kept], ranks[kept], feasible[kept], log_seconds[kept])

    def _models(self, evidence: _Evidence, kernels: list[Kernel], caution: float) -> tuple[list[Warp], list[Posterior]]:
        warps = [Warp.of(values, caution) for values in evidence.values.T]
        columns = zip(kernels, warps, evidence.values.T, strict=True)
        models = [Posterior(kernel, evidence.points, warp(values)) for kernel, warp, values in columns]
        if pending := [self._rows[trial] for trial in list(self._pending)[-_MOST_PENDING:]]:
            # Running trials are assumed to turn out a little worse than expected, which sends others elsewhere.
            points = self._encoder.embed(np.array(pending))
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
    is_distinct = np.diff(scores[order], prepend=np.inf) != 0  # equal scores mean equal rows
    return np.asarray(rows[order[is_distinct]])


def _subset(ranks: Array) -> NDArray[np.int64]:
    """Return the indices of the results to model: the best, the latest and a spread of the rest."""
    count = len(ranks)
    if count <= _MOST_MODELLED:
        return np.arange(count)
    best = np.argsort(ranks, kind="stable")[: _MOST_MODELLED // 2]
    latest = np.arange(count - _MOST_MODELLED // 4, count)
    return np.unique(np.concatenate([best, latest, np.linspace(0, count - 1, _MOST_MODELLED // 4).astype(int)]))


def _evenest_first(encoder: Encoder, taken: Array, rng: Generator) -> Array:
    """Return random rows, led by those that make the taken ones cover the space most evenly.

    This is kernel herding (Y. Chen, M. Welling and A. Smola, 2010). A few plain random draws often correlate two
    parameters, and a model then blames the one for the other's effect.
    """
    rows = encoder.draw(_CANDIDATES, rng)
    points = encoder.embed(rows)
    crowding = _similarity(encoder, points, encoder.embed(taken)).sum(1) / (len(taken) + 1)
    usual = _similarity(encoder, points, encoder.embed(encoder.draw(_REFERENCES, rng))).mean(1)
    return rows[np.argsort(crowding - usual, kind="stable")]


def _similarity(encoder: Encoder, left: Array, right: Array) -> Array:
    """Return a product of one plus each parameter's similarity, so that being alike in any one or two counts."""
    product = np.ones((len(left), len(right)))
    for owner in range(encoder.owners[-1] + 1):
        columns = encoder.owners == owner
        distances = np.linalg.norm(left[:, None, columns] - right[None, :, columns], axis=2)
        product *= (1 + _SIMILARITY * np.exp(-_SIMILARITY_DECAY * distances)) / (1 + _SIMILARITY)
    return product
