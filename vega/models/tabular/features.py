"""The numbers that a learner gets for a row: its own numbers, target statistics, and flags for its categories."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

import numpy as np

from vega.models.base import Array, TrainingData
from vega.models.graph import graph_of, in_batches
from vega.models.onnx_runner import OnnxRunner
from vega.networks.onnx_graph import OnnxGraph

_PRIOR_ROWS = 10  # a value's statistic is drawn toward the mean as if by so many further rows
_MOST_STATISTICS = 8  # for a value; with more classes, those of the commonest
_CROSS_FOLDS = 5
_LEAST_TOKEN_COUNT, _MOST_TOKENS = 3, 4000


@dataclass(frozen=True, kw_only=True)
class Features:
    """Turns preprocessed rows into a matrix of numbers, then statistics, then flags. Columns go by their positions."""

    numbers: Array  # one count
    flag_columns: Array  # and the code that raises each flag
    flag_codes: Array
    looked_up: Array  # the categorical columns that have statistics
    offsets: Array  # at which each one's codes begin in the table
    table: Array
    texts: Array  # the start and the end of each text's token ids
    tokens: Array  # those that have statistics, which begin in the second row of their table
    token_table: Array

    @classmethod
    def fit(cls, data: TrainingData, most_one_hot: int, orders_all: bool) -> tuple["Features", Array]:
        """Return the features of some data, and their values in its rows.

        A training row's statistics come from other rows only, since they would otherwise give its target away.
        With `orders_all`, columns of few values get statistics too, if that takes only one for each.
        """
        inputs, targets = data.inputs.reshape(len(data.inputs), -1), _centered_targets(data)
        sizes = dict(enumerate(data.categories, inputs.shape[1] - len(data.categories)))
        ends = inputs.shape[1] - len(sizes) - sum(data.texts) + np.cumsum([0, *data.texts])
        codes = {column: inputs[:, column].astype(np.int64) for column in sizes}
        present = {column: np.flatnonzero(np.bincount(own)) for column, own in codes.items()}
        few = [column for column in sizes if len(present[column]) <= most_one_hot]
        # Of two values, one says all.
        flags = [(column, code) for column in few for code in present[column][len(present[column]) == 2 :]]
        is_ordered = orders_all and targets.shape[1] == 1
        looked_up = [column for column in sizes if column not in few or (is_ordered and len(present[column]) > 3)]
        tables = [_statistics(codes[column], sizes[column], targets) for column in looked_up]
        ids = inputs[:, ends[0] : ends[-1]].astype(np.int64)
        tokens = commonest(ids, _LEAST_TOKEN_COUNT, _MOST_TOKENS)
        places = np.where(np.isin(ids, tokens), np.searchsorted(tokens, ids) + 1, 0)
        features = cls(
            numbers=np.array(ends[0]),
            flag_columns=np.array([column for column, _ in flags], np.int64),
            flag_codes=np.array([code for _, code in flags], np.int64),
            looked_up=np.array(looked_up, np.int64),
            offsets=np.cumsum([0, *map(len, tables)])[:-1],
            table=np.concatenate(tables or [np.zeros((0, 0))]).astype(np.float16),
            texts=np.column_stack([ends[:-1], ends[1:]]),
            tokens=tokens,
            token_table=_token_statistics(places, len(tokens), targets).astype(np.float16),
        )
        values, width = features.of(inputs), targets.shape[1]
        folds = np.random.default_rng(data.seed).permutation(len(inputs)) % _CROSS_FOLDS
        for own in (folds == fold for fold in range(_CROSS_FOLDS)):
            start = int(ends[0])
            for column in looked_up:
                if column not in few:
                    others = _statistics(codes[column][~own], sizes[column], targets[~own])
                    values[own, start : start + width] = others[codes[column][own], :width]
                start += width + 1
            for first, end in features.texts - ends[0]:
                others = _token_statistics(places[~own], len(tokens), targets[~own])
                values[own, start : start + width] = others[places[own, first:end]].sum(1)
                start += width
        return features, values

    @property
    def parameters(self) -> int:
        """The count of the statistics."""
        return self.table.size + self.token_table.size * bool(len(self.texts))

    def of(self, inputs: Array) -> Array:
        """Return the features of rows that have not trained."""
        rows = inputs.reshape(len(inputs), -1)
        return in_batches(OnnxRunner(graph_of(self.write, rows.shape[1:]).SerializeToString()), rows, 2**14)

    def write(self, graph: OnnxGraph, inputs: str) -> str:
        """Append the nodes that compute the features."""
        add, rows = graph.add, graph.add("Flatten", inputs)
        parts = [graph.columns(rows, 0, int(self.numbers))] if self.numbers else []
        if len(self.looked_up):
            codes = graph.cast(add("Gather", rows, graph.indices(self.looked_up), axis=1), np.int32)
            places = add("Add", codes, graph.indices(self.offsets))
            parts.append(add("Flatten", add("Gather", graph.weights(self.table), places)))
        table = graph.weights(self.token_table) if len(self.texts) else ""
        for start, end in self.texts.tolist():
            places = write_places(graph, graph.cast(graph.columns(rows, start, end), np.int64), self.tokens)
            parts.append(add("ReduceSum", add("Gather", table, places), graph.integers(1), keepdims=0))
        if len(self.flag_columns):
            codes = add("Gather", rows, graph.indices(self.flag_columns), axis=1)
            wanted = graph.cast(graph.indices(self.flag_codes), np.float32)
            parts.append(graph.cast(add("Equal", codes, wanted), np.float32))
        return graph.joined(parts)

    def stored(self) -> dict[str, Array]:
        """Return the arrays by name."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @classmethod
    def restored(cls, stored: Mapping[str, Array]) -> "Features":
        """Rebuild the features from what `stored` returned."""
        return cls(**stored)


def commonest(ids: Array, least_count: int, most: int) -> Array:
    """Return the `most` frequent of the ids that occur so often, sorted. The id 0 is padding, and is left out."""
    values, counts = np.unique(ids[ids > 0], return_counts=True)
    order = np.argsort(-counts, kind="stable")[:most]
    return np.sort(values[order[counts[order] >= least_count]])


def write_places(graph: OnnxGraph, ids: str, known: Array) -> str:
    """Append the nodes that give each id its place among the `known` ones, counted from 1, and any other the 0."""
    keys = np.append(0, known)
    return graph.add("LabelEncoder", ids, keys_int64s=keys, values_int64s=np.arange(len(keys)), default_int64=0)


def _centered_targets(data: TrainingData) -> Array:
    """Return the targets as a few columns with the mean 0 and the deviation 1."""
    targets = data.targets.reshape(len(data.targets), -1)
    if data.problem.target == "class" and data.targets.ndim == 1:
        classes = np.argsort(-np.bincount(data.targets), kind="stable")[:_MOST_STATISTICS]
        targets = targets == classes
    most = 1 if data.problem.target == "class" and data.output_size == 2 else _MOST_STATISTICS
    targets = targets[:, :most].astype(np.float32)
    centered: Array = (targets - targets.mean(0)) / (targets.std(0) + 1e-6)
    return centered


def _statistics(codes: Array, size: int, targets: Array) -> Array:
    """Return a row for each code: its smoothed mean of each target, and the logarithm of its count."""
    counts = np.bincount(codes, minlength=size)
    means = [np.bincount(codes, column, size) / (counts + _PRIOR_ROWS) for column in targets.T]
    return np.column_stack([*means, np.log1p(counts)])


def _token_statistics(places: Array, count: int, targets: Array) -> Array:
    rows, columns = np.nonzero(places)
    return _statistics(places[rows, columns], count + 1, targets[rows])[:, :-1]
