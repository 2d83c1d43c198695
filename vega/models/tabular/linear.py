"""A linear model of a table's columns and of the n-grams in its text, fitted by scikit-learn."""

import math
import time
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from vega.config.binding import Index, Positive
from vega.models.base import Array
from vega.models.tabular.base import Countdown, Fit, Rows, State, TableEstimator
from vega.models.tabular.features import commonest, write_places
from vega.networks.onnx_graph import OnnxGraph

_PAIR = 2**16  # a pair of tokens has the id first * _PAIR + second; no vocabulary is larger
_MOST_GRAMS, _MOST_WEIGHTS = 100_000, 2_000_000
_GRAM_LENGTH = 5.0  # of a text's vector, at which one strength suits both n-grams and standardized numbers
_MOST_ROWS = 100_000  # more would not move so few weights
_ITERATIONS, _MOST_ROUNDS = 20, 8  # the clock is read between rounds of so many iterations
_ABSENT = 10.0  # by so much a class with no training row is less likely, in logits
_NODE_BYTES, _BYTES_A_GRAM = 500, 10


@dataclass(kw_only=True, eq=False)
class LinearModel(TableEstimator):
    """Ridge or logistic regression, also on the words and word pairs of text. `knots` lets each number's line bend."""

    l2: Positive = 1.0
    knots: Index = 0

    modules = ("sklearn.linear_model",)

    def learn(self, fit: Fit) -> State:
        from scipy import sparse

        chosen = np.random.default_rng(fit.data.seed).permutation(len(fit.train.targets))[:_MOST_ROWS]
        rows = Rows(*(part[chosen] for part in vars(fit.train).values()))
        width, numbers = self.head.width, rows.features.shape[1] - len(self.features.flag_columns)
        room = self.room(4, _NODE_BYTES) - (rows.features.shape[1] + 1) * width
        count = int(max(0, min(self.knots, room / (numbers * (width + 1) or 1))))
        knots = np.quantile(rows.features[:, :numbers], np.arange(1, count + 1) / (count + 1), axis=0).T
        bent = (rows.features[:, :numbers, None] - knots).clip(0).reshape(len(chosen), -1)
        dense = np.column_stack([rows.features, bent]).astype(np.float32)
        state, blocks, mean = {"knots": knots.astype(np.float32)}, [], dense.mean(0)
        for number, (start, end) in enumerate(self.features.texts):
            each = (2 * (width + 1) + _BYTES_A_GRAM) / (width + 1)
            spent = (dense.shape[1] + 1) * width + knots.size
            most = (self.room(each, _NODE_BYTES * (2 + number) + 4 * spent) - spent) / (width + 1)
            most = min(most / len(self.features.texts), _MOST_GRAMS, _MOST_WEIGHTS / width)
            grams, rarity, block = _grams(rows.inputs[:, start:end].astype(np.int64), rows.targets, max(int(most), 1))
            state |= {f"grams_{number}": grams, f"rarity_{number}": rarity}
            blocks.append(block)
        matrix = sparse.hstack([dense - mean, *blocks], "csr", np.float32) if blocks else dense - mean
        begun = time.monotonic()
        weights, bias = self._solve(matrix, rows.targets, fit.time)
        self.full_seconds = time.monotonic() - begun
        own, *of_texts = np.split(weights, np.cumsum([len(mean), *(block.shape[1] for block in blocks)])[:-1])
        for number, part in enumerate(of_texts):
            rarity = state[f"rarity_{number}"][:, None]
            state[f"weights_{number}"] = (np.vstack([np.zeros(width), part]) * rarity * _GRAM_LENGTH).astype(np.float16)
        return state | {"weights": own.astype(np.float32), "bias": (bias - mean @ own).astype(np.float32)}

    def _solve(self, matrix: Any, targets: Array, countdown: Countdown) -> tuple[Array, Array]:
        """Return the weights as (feature, output), and the bias."""
        from sklearn import linear_model

        loss, width = self.head.loss, self.head.width
        if loss in ("squared", "absolute"):
            model = linear_model.Ridge(self.l2).fit(matrix, targets)
            return model.coef_.reshape(width, -1).T, model.intercept_
        weights, bias = np.zeros((matrix.shape[1], width)), np.full(width, -_ABSENT)
        for column, own in enumerate([targets] if loss == "softmax" else targets.T):
            options = {"max_iter": _ITERATIONS, "warm_start": True}
            if loss == "poisson":
                model = linear_model.PoissonRegressor(alpha=self.l2 / len(own), **options)
            elif np.ptp(own):
                model = linear_model.LogisticRegression(C=1 / self.l2, **options)
            else:
                bias[own[0] if loss == "softmax" else column] = _ABSENT if loss == "softmax" or own[0] else -_ABSENT
                continue
            _iterate(model, matrix, own, Countdown(countdown.left / (1 if loss == "softmax" else width - column)))
            outputs = model.classes_[-len(model.coef_) :] if loss == "softmax" else [column]
            if loss == "softmax":
                bias[model.classes_] = 0
            weights[:, outputs], bias[outputs] = model.coef_.reshape(len(outputs), -1).T, model.intercept_
        return weights, bias

    def write_learned(self, graph: OnnxGraph, features: str, inputs: str) -> str:
        add, state, parts = graph.add, self.state, [features]
        if state["knots"].size:
            numbers = add("Unsqueeze", graph.columns(features, 0, len(state["knots"])), graph.integers(2))
            parts.append(add("Flatten", add("Relu", add("Sub", numbers, graph.constant(state["knots"])))))
        total = add("Gemm", graph.joined(parts), graph.constant(state["weights"]), graph.constant(state["bias"]))
        for number, (start, end) in enumerate(self.features.texts.tolist()):
            ids = graph.cast(graph.columns(inputs, start, end), np.int64)
            firsts = add("Mul", graph.columns(ids, 0, -1), graph.constant(_PAIR, np.int64))
            grams = graph.joined([ids, add("Add", firsts, graph.columns(ids, 1, end - start))])
            places, across = write_places(graph, grams, state[f"grams_{number}"]), graph.integers(1)
            length = add("ReduceL2", add("Gather", graph.weights(state[f"rarity_{number}"]), places), across)
            terms = add("Gather", graph.weights(state[f"weights_{number}"]), places)
            mean = add("Div", add("ReduceSum", terms, across, keepdims=0), add("Max", length, graph.constant(1)))
            total = add("Add", total, mean)
        return total


def _iterate(model: Any, matrix: Any, targets: Array, countdown: Countdown) -> None:
    """Fit a model a few iterations at a time, until it converges or the time is up."""
    for _ in range(_MOST_ROUNDS):
        before = countdown.left
        with warnings.catch_warnings(action="ignore"):  # that it has not converged yet
            model.fit(matrix, targets)
        if np.max(model.n_iter_) < _ITERATIONS or (before < math.inf and countdown.left < before - countdown.left):
            return


def _grams(ids: Array, targets: Array, most: int) -> tuple[Array, Array, Any]:
    """Return the most telling tokens and pairs, their inverse document frequencies after a 0, and their TF-IDF."""
    from scipy import sparse
    from sklearn.feature_selection import f_classif, f_regression

    pairs = np.where(ids[:, 1:] > 0, ids[:, :-1] * _PAIR + ids[:, 1:], 0)
    every = np.column_stack([ids, pairs])
    grams = commonest(every, 2, 4 * _MOST_GRAMS)
    rows, columns = np.nonzero(np.isin(every, grams))
    places = np.searchsorted(grams, every[rows, columns])
    counts = sparse.csr_matrix((np.ones(len(rows), np.float32), (rows, places)), (len(ids), len(grams)))
    if len(grams) > most:
        with warnings.catch_warnings(action="ignore"):  # of those that are in every text
            scores = f_classif(counts, targets)[0] if targets.ndim == 1 else f_regression(counts, targets[:, 0])[0]
        kept = np.sort(np.argsort(-np.nan_to_num(scores), kind="stable")[:most])
        grams, counts = grams[kept], counts[:, kept]
    rarity = (1 + np.log((1 + len(ids)) / (1 + counts.getnnz(0)))).astype(np.float16).astype(np.float32)
    lengths = np.sqrt(counts @ rarity**2).clip(1)
    block = sparse.diags(_GRAM_LENGTH / lengths) @ counts @ sparse.diags(rarity)
    return grams, np.append(0, rarity).astype(np.float16), block
