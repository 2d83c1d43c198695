"""A pretrained transformer for text columns, which is cut to a depth and a vocabulary, and then fine-tuned."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from vega.config.binding import Count, Positive
from vega.datasets.preprocessor import StoredPreprocessing
from vega.datasets.tables.text import MINILM, MINILM_REVISION, minilm_file, pretrained_vocabulary
from vega.errors import InputError
from vega.models.base import Array, Inputs
from vega.models.tabular.base import Fit, Rows, State, TableEstimator
from vega.models.tabular.descent import Descent, loss_of
from vega.models.tabular.features import write_places
from vega.networks.bf16 import has_bf16
from vega.networks.onnx_graph import OnnxGraph
from vega.seeding import PrivateRandomness

_WIDTH, _HEADS, _INNER, _LAYERS, _EPSILON = 384, 12, 1536, 6, 1e-12
_LAYER_PARAMETERS = 4 * _WIDTH**2 + 2 * _WIDTH * _INNER + 9 * _WIDTH + _INNER
_UNKNOWN = 100  # the id of [UNK]
_FEWEST_TOKENS = 2000  # under a limit of size, layers go before the vocabulary gets smaller than this
_HEAD_RATE = 5e-3
_SORTED_BATCHES = 16  # texts of like length share a batch, out of so many batches
_MOST_VALIDATED, _CHECKS = 500, 4
_ROWS_AT_ONCE = 32
_NODE_BYTES = 12_000
_THEIR_NAMES = {
    "attended": "attention.output.dense",
    "first_norm": "attention.output.LayerNorm",
    "inner": "intermediate.dense",
    "outer": "output.dense",
    "second_norm": "output.LayerNorm",
}


class _Layer(nn.Module):
    """One of BERT's layers."""

    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.attended = nn.Linear(_WIDTH, 3 * _WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.inner, self.outer = nn.Linear(_WIDTH, _INNER), nn.Linear(_INNER, _WIDTH)
        self.first_norm, self.second_norm = nn.LayerNorm(_WIDTH, _EPSILON), nn.LayerNorm(_WIDTH, _EPSILON)

    def forward(self, values: Tensor, is_token: Tensor) -> Tensor:
        queries, keys, contents = self.qkv(values).unflatten(2, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(queries, keys, contents, is_token[:, None, None])
        values = self.first_norm(values + self.attended(attended.transpose(1, 2).flatten(2)))
        result: Tensor = self.second_norm(values + self.outer(functional.gelu(self.inner(values))))
        return result


class Encoder(nn.Module):
    """The first layers of all-MiniLM-L6-v2, with its weights. It gives the mean of a text's tokens."""

    def __init__(self, depth: int, length: int) -> None:
        super().__init__()
        theirs = load_file(minilm_file("model.safetensors"))
        self.words = theirs["embeddings.word_embeddings.weight"]  # they stay, so that unseen words remain in step
        places = theirs["embeddings.position_embeddings.weight"][:length]
        self.places = nn.Parameter(places + theirs["embeddings.token_type_embeddings.weight"][0])
        self.norm, self.layers = nn.LayerNorm(_WIDTH, _EPSILON), nn.ModuleList(_Layer() for _ in range(depth))
        own: dict[str, Tensor] = {"places": self.places}
        for kind in ("weight", "bias"):
            own[f"norm.{kind}"] = theirs[f"embeddings.LayerNorm.{kind}"]
            for number in range(depth):
                layer = f"encoder.layer.{number}"
                parts = [theirs[f"{layer}.attention.self.{name}.{kind}"] for name in ("query", "key", "value")]
                named = {ours: theirs[f"{layer}.{name}.{kind}"] for ours, name in _THEIR_NAMES.items()}
                named["qkv"] = torch.cat(parts)
                own |= {f"layers.{number}.{name}.{kind}": value for name, value in named.items()}
        self.load_state_dict(own)

    def forward(self, ids: Tensor) -> Tensor:
        ids = ids[:, : int((ids > 0).sum(1).max())]
        values, is_token = self.norm(self.words[ids] + self.places[: ids.shape[1]]), ids > 0
        for layer in self.layers:
            values = layer(values, is_token)
        mean: Tensor = (values.float() * is_token[..., None]).sum(1) / is_token.sum(1, keepdim=True)
        return mean


@dataclass(kw_only=True, eq=False)
class MiniLM(TableEstimator):
    """The pretrained transformer all-MiniLM-L6-v2 on each text column, and a linear head that sees all columns."""

    depth: Annotated[int, Field(ge=0, le=_LAYERS)] = _LAYERS
    vocabulary: Count | None = None
    rate: Positive = 1.5e-4
    epochs: Count = 4
    batch_size: Count = 32

    origin = {  # noqa: RUF012
        "name": MINILM,
        "revision": MINILM_REVISION,
        "license": "apache-2.0",
        "url": f"https://huggingface.co/{MINILM}",
    }

    def require_fit_for(self, preprocessing: StoredPreprocessing) -> None:
        if not preprocessing.get("texts") or preprocessing.get("vocabulary") != pretrained_vocabulary():
            raise InputError("MiniLM needs a Table with a column under `text`, and with `vocabulary: pretrained`")
        minilm_file("model.safetensors")

    def learn(self, fit: Fit) -> State:
        with PrivateRandomness(fit.data.seed).active():
            return self._learn(fit)

    def _learn(self, fit: Fit) -> State:
        spans, further = self.features.texts.tolist(), fit.train.features.shape[1]
        pooled = _WIDTH * len(spans)
        depth, tokens = self._extent(fit, (pooled + further + 1) * self.head.width + 2 * further)
        encoder, head = Encoder(depth, max(fit.data.texts)), nn.Linear(pooled + further, self.head.width)
        nn.init.zeros_(head.weight)
        is_dropped = torch.from_numpy(~np.isin(np.arange(len(encoder.words)), tokens))
        encoder.words[is_dropped] = encoder.words[_UNKNOWN].clone()
        center, spread = fit.train.features.mean(0), fit.train.features.std(0).clip(0.1)
        # The statistics of tokens are left to other models, as they would only crowd out what the encoder learns.
        spread[further - len(self.features.flag_columns) - self._token_statistics :][: self._token_statistics] = np.inf

        def outputs(rows: Rows, chosen: Tensor) -> Tensor:
            inputs = torch.from_numpy(rows.inputs[chosen.numpy()])
            with torch.autocast("cpu", torch.bfloat16, enabled=has_bf16(torch.device("cpu"))):
                texts = [encoder(inputs[:, start:end].long()) for start, end in spans]
            others = torch.from_numpy((rows.features[chosen.numpy()] - center) / spread)
            result: Tensor = head(torch.cat([*texts, others], 1))
            return result

        def loss(rows: Rows, chosen: Tensor) -> Tensor:
            return loss_of(self.head, outputs(rows, chosen), torch.from_numpy(rows.targets[chosen.numpy()]))

        def batches() -> list[Tensor]:
            pools = torch.randperm(len(lengths)).split(self.batch_size * _SORTED_BATCHES)
            found = [batch for pool in pools for batch in pool[lengths[pool].argsort()].split(self.batch_size)]
            return [found[number] for number in torch.randperm(len(found))]

        def validation_loss() -> float:
            assert fit.validation is not None
            order = self._lengths(fit.validation.inputs).argsort()
            parts = order[:: math.ceil(len(order) / _MOST_VALIDATED)].split(_ROWS_AT_ONCE)
            return sum(float(loss(fit.validation, part)) * len(part) for part in parts)

        lengths = self._lengths(fit.train.inputs)
        groups: list[dict[str, Any]] = [{"params": encoder.parameters()}]
        groups.append({"params": head.parameters(), "lr": _HEAD_RATE})
        stopping, self.full_seconds = Descent(
            module=nn.ModuleList([encoder, head]),
            optimizers=[torch.optim.AdamW(groups, self.rate, fused=True)],
            batches=batches,
            train_loss=lambda chosen: loss(fit.train, chosen),
            validation_loss=validation_loss if fit.validation else None,
            steps=max(self.epochs * math.ceil(len(lengths) / self.batch_size), 25 * self.epochs),
            checks=_CHECKS,
        ).run(fit)
        tensors = encoder.state_dict() | {"words": encoder.words[np.append(_UNKNOWN, tokens)]}
        state = {name: value.numpy().astype(np.float16) for name, value in tensors.items()}
        weights, bias = head.weight.detach().numpy().T.copy(), head.bias.detach().numpy()
        weights[pooled:] /= spread[:, None]
        return state | stopping | {"tokens": tokens, "head": weights, "bias": bias - center @ weights[pooled:]}

    @property
    def _token_statistics(self) -> int:
        return int(self.features.token_table.shape[1]) * len(self.features.texts)

    def _lengths(self, inputs: Array) -> Tensor:
        return torch.from_numpy((inputs[:, self.features.texts[0, 0] : self.features.texts[-1, 1]] > 0).sum(1))

    def _extent(self, fit: Fit, head_parameters: int) -> tuple[int, Array]:
        """Return the depth and the tokens that there is room for. Tokens of the training texts go first."""
        room = self.room(2.02, _NODE_BYTES) - 2 * head_parameters - (max(fit.data.texts) + 3) * _WIDTH
        depth = int(np.clip((room - _FEWEST_TOKENS * _WIDTH) / _LAYER_PARAMETERS, 0, self.depth))
        count = int(max(1, min((room - depth * _LAYER_PARAMETERS) / _WIDTH, self.vocabulary or 2**16)))
        ids = fit.train.inputs[:, self.features.texts[0, 0] : self.features.texts[-1, 1]].astype(np.int64)
        counts = np.bincount(ids.ravel(), minlength=len(fit.data.vocabulary))
        is_used = [number and not token.startswith("[unused") for number, token in enumerate(fit.data.vocabulary)]
        ranked = np.argsort(-counts, kind="stable")  # the vocabulary itself is roughly by frequency
        return depth, np.sort(ranked[np.array(is_used, bool)[ranked]][:count])

    def predict(self, inputs: Inputs) -> Array:
        assert isinstance(inputs, np.ndarray)
        order = self._lengths(inputs).argsort()  # since a batch costs as much as its longest text
        predict = super().predict
        outputs = np.concatenate([predict(inputs[part.numpy()]) for part in order.split(_ROWS_AT_ONCE)])
        in_order: Array = outputs[order.argsort().numpy()]
        return in_order

    def write_learned(self, graph: OnnxGraph, features: str, inputs: str) -> str:
        add, state = graph.add, self.state
        stored = {name: value for name, value in state.items() if value.dtype == np.float16 and name != "words"}
        weights = {name: graph.weights(each.T if name.endswith("weight") else each) for name, each in stored.items()}
        words, texts = graph.constant(state["words"], np.float16), []
        for start, end in self.features.texts.tolist():
            padded = graph.columns(inputs, start, end)
            counts = add("ReduceSum", add("Sign", padded), graph.integers(1))
            longest = graph.cast(add("ReduceMax", counts, graph.integers(0), keepdims=0), np.int64)
            ids = add("Slice", padded, graph.integers(0), longest, graph.integers(1))
            tokens = add("Gather", words, write_places(graph, graph.cast(ids, np.int64), state["tokens"]))
            places = add("Slice", weights["places"], graph.integers(0), longest)
            values = _write_norm(graph, add("Add", graph.cast(tokens, np.float32), places), weights, "norm")
            is_token = add("Sign", ids)
            mask = add("Mul", add("Sub", is_token, graph.constant(1)), graph.constant(1e4))
            mask = add("Unsqueeze", mask, graph.integers(1, 2))
            for number in range(sum(name.endswith("qkv.bias") for name in state)):
                values = _write_layer(graph, values, mask, weights, f"layers.{number}")
            total = add("Flatten", add("MatMul", add("Unsqueeze", is_token, graph.integers(1)), values))
            texts.append(add("Div", total, counts))
        head = (graph.constant(state[name]) for name in ("head", "bias"))
        return add("Gemm", graph.joined([*texts, features]), *head)


def _write_norm(graph: OnnxGraph, values: str, weights: dict[str, str], name: str) -> str:
    return graph.add("LayerNormalization", values, weights[f"{name}.weight"], weights[f"{name}.bias"], epsilon=_EPSILON)


def _write_layer(graph: OnnxGraph, values: str, mask: str, weights: dict[str, str], layer: str) -> str:
    add, number = graph.add, graph.constant

    def linear(given: str, name: str) -> str:
        return add("Add", add("MatMul", given, weights[f"{layer}.{name}.weight"]), weights[f"{layer}.{name}.bias"])

    together = add("Reshape", linear(values, "qkv"), graph.integers(0, 0, 3, _HEADS, -1))
    queries, keys, contents = (
        add("Transpose", add("Gather", together, number(part, np.int64), axis=2), perm=order)
        for part, order in enumerate([[0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]])
    )
    scores = add("Add", add("Mul", add("MatMul", queries, keys), number((_WIDTH / _HEADS) ** -0.5)), mask)
    attended = add("Transpose", add("MatMul", add("Softmax", scores), contents), perm=[0, 2, 1, 3])
    attended = linear(add("Reshape", attended, graph.integers(0, 0, -1)), "attended")
    values = _write_norm(graph, add("Add", values, attended), weights, f"{layer}.first_norm")
    inner = linear(values, "inner")
    gate = add("Add", add("Erf", add("Div", inner, number(2**0.5))), number(1))
    outer = linear(add("Mul", add("Mul", inner, gate), number(0.5)), "outer")
    return _write_norm(graph, add("Add", values, outer), weights, f"{layer}.second_norm")
