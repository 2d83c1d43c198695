"""Multilayer perceptrons that are good on tables: they scale robustly, embed each number, and may share weights.

The ideas are those of RealMLP (Holzmüller and others, 2024) and TabM (Gorishniy and others, 2025).
"""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from vega.config.binding import Count, NonNegative, Positive
from vega.models.base import Array
from vega.models.tabular.base import Fit, Rows, State, TableEstimator
from vega.models.tabular.descent import Descent, loss_of
from vega.networks.bf16 import has_bf16
from vega.networks.families import DropRate
from vega.networks.muon import MuonAdamW
from vega.networks.onnx_graph import OnnxGraph
from vega.seeding import PrivateRandomness

Embedding = Literal["periodic", "piecewise", "none"]
_CLIP = 3.0  # toward which scaled numbers are bent
_EMBEDDED = 4  # values for each number, which are mixed from its `bases`
_MOST_EMBEDDED = 200  # numbers; a wider table has too many to learn an embedding of each
_MOST_VALIDATED, _MOST_SAMPLED = 10_000, 50_000  # rows
_ROWS_A_PIECE, _PIECES, _WAVES = 100, (8, 48), 16
_BATCHES, _BATCH_SIZES = 32, (256, 1024)  # Muon's step costs as much as a few hundred rows do
_FEWEST_STEPS = 300
_WIDE, _MOST_NARROWING = 128, 9
_CAPPING_ROUNDS = 4
_CHECKS = 20
_NODE_BYTES = 1800


@dataclass(frozen=True)
class _Sizes:
    """The shape of a network."""

    numbers: int
    flags: int
    embedding: Embedding
    bases: int
    width: int
    depth: int
    members: int
    outputs: int

    @property
    def inputs(self) -> int:
        """The values that the first layer gets."""
        return self.flags + self.numbers * (1 if self.embedding == "none" else 1 + _EMBEDDED)

    @property
    def parameters(self) -> int:
        """The stored values, of which those in float32 count twice."""
        embedding = 0 if self.embedding == "none" else self.numbers * self.bases * (4 + _EMBEDDED)
        hidden = (self.inputs + 1) * self.width + (self.depth - 1) * (self.width + 1) * self.width
        return 4 * self.numbers + embedding + hidden + self.members * (self.inputs + (self.width + 1) * self.outputs)


class _Network(nn.Module):
    """Takes scaled features as (member, item, feature). Each member has its own scale of the inputs, and own head."""

    def __init__(self, sizes: _Sizes, sample: Tensor, frequency: float, dropout: float) -> None:
        super().__init__()
        self.sizes, self.dropout, count = sizes, dropout, sizes.numbers
        if sizes.embedding == "periodic":
            self.slope = nn.Parameter(torch.randn(count, 1, sizes.bases) * 2 * math.pi * frequency)
            self.shift = nn.Parameter(torch.rand(count, 1, sizes.bases) * 2 * math.pi)
        elif sizes.embedding == "piecewise":
            edges = torch.stack([_edges(column, sizes.bases) for column in sample.T[:count]])[:, None]
            slope = torch.where(edges.diff() > 1e-4, 1 / edges.diff(), 0)
            self.slope, self.shift = (nn.Parameter(each, False) for each in (slope, -edges[..., :-1] * slope - 0.5))
        if sizes.embedding != "none":
            self.mix = nn.Parameter(torch.randn(count, sizes.bases, _EMBEDDED) / sizes.bases**0.5)
        signs = torch.randint(2, (sizes.members, 1, sizes.inputs)) * 2.0 - 1
        self.scale = nn.Parameter(signs if sizes.members > 1 else signs.abs())
        widths = [sizes.inputs, *[sizes.width] * (sizes.depth - 1)]
        self.hidden = nn.ModuleList(nn.Linear(each, sizes.width) for each in widths)
        self.head = nn.Parameter(torch.zeros(sizes.members, sizes.width, sizes.outputs))
        self.bias = nn.Parameter(torch.zeros(sizes.members, 1, sizes.outputs))

    def forward(self, features: Tensor, in_bf16: bool = False) -> Tensor:
        values, count = features, self.sizes.numbers
        if self.sizes.embedding != "none":
            lines = torch.addcmul(self.shift, features.flatten(0, 1)[:, :count].T[..., None], self.slope)
            bases = lines.cos() if self.sizes.embedding == "periodic" else lines.clamp(-0.5, 0.5)
            embedded = (bases @ self.mix).transpose(0, 1).reshape(*features.shape[:2], -1)
            values = torch.cat([features, embedded], 2)
        values = values * self.scale
        with torch.autocast("cpu", torch.bfloat16, enabled=in_bf16):
            for layer in self.hidden:
                values = functional.silu(layer(values))
                if self.training and self.dropout:
                    values = values * _dropout_mask(values, self.dropout)
        return torch.baddbmm(self.bias, values.float(), self.head)


def _edges(numbers: Tensor, pieces: int) -> Tensor:
    """Return the quantiles that bound the pieces. A common value, such as a zero, does not use several of them up."""
    values, counts = numbers.unique(return_counts=True)
    for _ in range(_CAPPING_ROUNDS):
        counts = counts.clamp(max=max(int(counts.sum()) // pieces, 1))
    capped: Tensor = values.repeat_interleave(counts)
    return capped.quantile(torch.linspace(0, 1, pieces + 1), interpolation="nearest")


def _dropout_mask(like: Tensor, rate: float) -> Tensor:
    """Draw a byte for each value. That is several times as fast on a CPU as torch's own dropout."""
    level = round(rate * 256)
    words = torch.empty(like.numel() // 8 + 1, dtype=torch.int64).random_(-(2**63), None)
    kept = words.view(torch.uint8)[: like.numel()].view(like.shape) >= level
    return kept.to(like.dtype).mul_(256 / (256 - level))


@dataclass(kw_only=True, eq=False)
class RealMLP(TableEstimator):
    """A multilayer perceptron on robustly scaled and embedded numbers, trained with Muon and weight averaging."""

    width: Count = 192
    depth: Annotated[int, Field(ge=1, le=16)] = 3
    members: Annotated[int, Field(ge=1, le=64)] = 1
    embedding: Embedding = "piecewise"
    bases: Annotated[int, Field(ge=2, le=256)] | None = None  # by default more with more rows
    frequency: Positive = 1.0
    dropout: DropRate = 0.0
    rate: Positive = 0.01
    weight_decay: NonNegative = 0.5
    epochs: Count = 100
    batch_size: Count | None = None  # by default larger with more rows

    def learn(self, fit: Fit) -> State:
        with PrivateRandomness(fit.data.seed).active():
            return self._learn(fit)

    def _learn(self, fit: Fit) -> State:
        count, sizes = len(fit.train.targets), self._sizes(*fit.train.features.shape)
        sample = fit.train.features[:: math.ceil(count / _MOST_SAMPLED)]
        center, spread = _robust_scale(sample[:, : sizes.numbers])

        def tensors(rows: Rows, stride: int = 1) -> tuple[Tensor, Tensor]:
            features = torch.tensor(rows.features[::stride])
            for block in features[:, : sizes.numbers].split(2**14):  # so that no copy of them all is made
                block.sub_(torch.from_numpy(center)).div_(torch.from_numpy(spread))
                block.div_((1 + (block / _CLIP) ** 2).sqrt())
            return features, torch.tensor(rows.targets[::stride])

        features, targets = tensors(fit.train)
        network = _Network(sizes, features[:: math.ceil(count / _MOST_SAMPLED)], self.frequency, self.dropout)
        in_bf16 = has_bf16(torch.device("cpu"))
        size = min(self.batch_size or int(np.clip(count // _BATCHES, *_BATCH_SIZES)), max(count // 4, 16), count)

        def batches() -> list[Tensor]:
            orders = torch.stack([torch.randperm(count) for _ in range(sizes.members)])
            return list(orders[:, : count - count % size].split(size, 1))

        def train_loss(rows: Tensor) -> Tensor:
            return loss_of(self.head, network(features[rows], in_bf16).flatten(0, 1), targets[rows.flatten()])

        def validation_loss() -> float:
            outputs = [network(part[None], in_bf16).mean(0) for part in held_out[0].split(1024)]
            return float(loss_of(self.head, torch.cat(outputs), held_out[1]))

        if fit.validation:
            held_out = tensors(fit.validation, math.ceil(len(fit.validation.targets) / _MOST_VALIDATED))
        # A narrow network's outputs move less at the same rate, since fewer weights add up to them.
        rate = self.rate * max(size / 256, 1) ** 0.25 * min(max(_WIDE / sizes.width, 1), _MOST_NARROWING) ** 0.5
        stopping, self.full_seconds = Descent(
            module=network,
            optimizers=self._optimizers(network, rate),
            batches=batches,
            train_loss=train_loss,
            validation_loss=validation_loss if fit.validation else None,
            steps=max(self.epochs * (count // size), min(_FEWEST_STEPS, 10 * self.epochs)),
            checks=_CHECKS,
        ).run(fit)
        state = {name: value.numpy() for name, value in network.state_dict().items()}
        state = {name: each if name in ("slope", "shift") else each.astype(np.float16) for name, each in state.items()}
        return state | stopping | {"center": center, "spread": spread}

    def _sizes(self, rows: int, features: int) -> _Sizes:
        """Return the shape that the settings ask for, or the largest part of it that there is room for."""
        numbers = features - len(self.features.flag_columns)
        embedding = self.embedding if 0 < numbers <= _MOST_EMBEDDED else "none"
        layers = self.width, self.depth, self.members, self.head.width
        usual = int(np.clip(rows // _ROWS_A_PIECE, *_PIECES)) if embedding == "piecewise" else _WAVES
        sizes = _Sizes(numbers, features - numbers, embedding, self.bases or usual, *layers)
        room = self.room(2, _NODE_BYTES)
        if replace(sizes, width=min(self.width, 24)).parameters > room:
            sizes = replace(sizes, bases=min(sizes.bases, _PIECES[0]), members=1, depth=min(self.depth, 2))
        if replace(sizes, width=min(self.width, 24)).parameters > room:
            sizes = replace(sizes, embedding="none")
        if replace(sizes, width=min(self.width, 8)).parameters > room:
            sizes = replace(sizes, depth=1)
        while sizes.parameters > room and sizes.width > 1:
            sizes = replace(sizes, width=sizes.width - (sizes.width % 8 or 8 if sizes.width > 24 else 1))
        return sizes

    def _optimizers(self, network: _Network, rate: float) -> list[torch.optim.Optimizer]:
        named = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
        matrices = [named.pop(f"hidden.{number}.weight") for number in range(network.sizes.depth)]
        head = {"params": [named.pop("head")], "weight_decay": self.weight_decay}
        groups: list[dict[str, Any]] = [head, {"params": list(named.values())}]
        return [
            MuonAdamW([{"params": matrices, "muon": True}], rate, self.weight_decay),  # type: ignore[list-item]
            torch.optim.AdamW(groups, rate, (0.9, 0.95), weight_decay=0, fused=True),
        ]

    def write_learned(self, graph: OnnxGraph, features: str, inputs: str) -> str:
        add, state, count = graph.add, self.state, len(self.state["center"])
        centered = add("Sub", graph.columns(features, 0, count), graph.constant(state["center"]))
        scaled = add("Div", centered, graph.constant(state["spread"]))
        bend = add("Sqrt", add("Add", add("Mul", scaled, scaled), graph.constant(_CLIP**2)))
        numbers = add("Div", add("Mul", scaled, graph.constant(_CLIP)), bend)
        parts = [numbers] * bool(count) + [graph.columns(features, count, 2**31)]
        if "mix" in state:
            columns = add("Unsqueeze", add("Transpose", numbers), graph.integers(2))
            lines = add("Add", add("Mul", columns, graph.constant(state["slope"])), graph.constant(state["shift"]))
            is_periodic = self.embedding == "periodic"
            bases = add("Cos", lines) if is_periodic else add("Clip", lines, graph.constant(-0.5), graph.constant(0.5))
            embedded = add("Transpose", add("MatMul", bases, graph.weights(state["mix"])), perm=[1, 0, 2])
            parts.append(add("Flatten", embedded))
        values = add("Mul", graph.joined(parts), graph.weights(state["scale"]))
        for number in range(sum(name.endswith(".weight") for name in state)):
            product = add("MatMul", values, graph.weights(state[f"hidden.{number}.weight"].T))
            values = add("Add", product, graph.weights(state[f"hidden.{number}.bias"]))
            values = add("Mul", values, add("Sigmoid", values))
        outputs = add("Add", add("MatMul", values, graph.weights(state["head"])), graph.weights(state["bias"]))
        return add("ReduceMean", outputs, graph.integers(0), keepdims=0)


@dataclass(kw_only=True, eq=False)
class TabM(RealMLP):
    """An ensemble of multilayer perceptrons that share all weights but their input scales and their heads."""

    width: Count = 128
    depth: Annotated[int, Field(ge=1, le=16)] = 2
    members: Annotated[int, Field(ge=1, le=64)] = 6
    embedding: Embedding = "periodic"
    frequency: Positive = 0.3
    epochs: Count = 50


def _robust_scale(numbers: Array) -> tuple[Array, Array]:
    """Return each column's median and interquartile range, or half of its whole range if most values are equal."""
    low, first, median, third, high = np.quantile(numbers, [0, 0.25, 0.5, 0.75, 1], axis=0).astype(np.float32)
    spread = np.where(third > first, third - first, (high - low) / 2)
    return median, np.where(spread > 0, spread, np.float32(1))
