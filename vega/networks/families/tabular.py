"""Networks for rows of numbers and category codes."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

from vega.config.binding import Count, Index
from vega.errors import InputError
from vega.networks import layers as nn
from vega.networks.families import DropRate, classifier
from vega.networks.layers import Chain, DataShape, Family, Shape, chain
from vega.networks.measure import measure, show


@dataclass(frozen=True, kw_only=True)
class MLP(Family):
    """A multilayer perceptron. `widths` is a list, or one number for `depth` layers. Categories are embedded."""

    widths: Count | list[Count] = 64
    depth: Annotated[Index, Field(le=1000)] = 2
    embedding: Count = 8
    activation: nn.ActivationName = "relu"
    batch_norm: bool = False
    dropout: DropRate = 0.0
    num_classes: Count | None = None

    def layers(self, shape: Shape, data: DataShape) -> Chain:
        return chain(
            embedding=self._embedding(data),
            flatten=nn.Flatten() if len(shape) > 1 else None,
            hidden=self._hidden(),
            fc=classifier(self.num_classes, data),
        )

    def _embedding(self, data: DataShape) -> nn.Embedding | None:
        return nn.Embedding(data.categories, self.embedding) if data.categories else None

    def _hidden(self) -> Chain:
        widths = self.widths if isinstance(self.widths, list) else [self.widths] * self.depth
        norm = nn.Norm() if self.batch_norm else None
        dropout = nn.Dropout(self.dropout) if self.dropout else None
        act = nn.Activation(self.activation)
        return chain(*(chain(linear=nn.Linear(width), bn=norm, act=act, dropout=dropout) for width in widths))


@dataclass(frozen=True, kw_only=True)
class WideDeep(MLP):
    """Wide & Deep (Cheng and others, 2016): a linear model of the raw columns, added to an MLP."""

    widths: Count | list[Count] = field(default_factory=lambda: [256, 128, 64])
    embedding: Count = 16

    usual_data = DataShape(input_shape=(39,), num_classes=2, categories=(10_000,) * 26)

    def layers(self, shape: Shape, data: DataShape) -> Chain:
        return chain(sum=nn.Sum((("wide", self._wide(shape, data)), ("deep", super().layers(shape, data)))))

    def _wide(self, shape: Shape, data: DataShape) -> Chain:
        self._require_rows(shape)
        fc = classifier(self.num_classes, data)
        codes = nn.Embedding(data.categories, fc.features, summed=True) if data.categories else None
        return chain(embedding=codes, fc=fc)

    def _require_rows(self, shape: Shape) -> None:
        if len(shape) != 1:
            raise InputError(f"{type(self).__name__} needs the rows of a table, but gets {show(shape)}")


@dataclass(frozen=True, kw_only=True)
class DeepFM(WideDeep):
    """DeepFM (Guo and others, 2017): Wide & Deep, plus a factorization machine that shares the MLP's embeddings."""

    def layers(self, shape: Shape, data: DataShape) -> Chain:
        wide, fc = self._wide(shape, data), classifier(self.num_classes, data)
        branches = [("mlp", chain(hidden=self._hidden(), fc=fc))]
        if len(data.categories) > 1:
            branches.append(("fm", chain(pairs=nn.Interactions(len(data.categories), self.embedding), fc=fc)))
        deep = chain(embedding=self._embedding(data), sum=nn.Sum(tuple(branches)))
        return chain(sum=nn.Sum((("wide", wide), ("deep", deep))))


@dataclass(frozen=True, kw_only=True)
class CrossNetwork(WideDeep):
    """DCN-V2 (Wang and others, 2021): `crosses` layers of low `rank` multiply the inputs, and an MLP follows them."""

    widths: Count | list[Count] = field(default_factory=lambda: [128, 64])
    crosses: Annotated[Count, Field(le=100)] = 2
    rank: Count = 64

    def layers(self, shape: Shape, data: DataShape) -> Chain:
        self._require_rows(shape)
        embedding, last, vertices = self._embedding(data), nn.INPUT, dict[str, nn.Vertex]()
        mixing = chain(down=nn.Linear(self.rank), up=nn.Linear(measure(embedding, shape).shape[0]))
        for number in range(1, self.crosses + 1):
            vertices[f"mix{number}"] = nn.Vertex((last,), mixing)
            vertices[f"product{number}"] = nn.Vertex((nn.INPUT, f"mix{number}"), multiplies=True)
            vertices[f"cross{number}"], last = nn.Vertex((last, f"product{number}")), f"cross{number}"
        crosses = nn.Graph(tuple(vertices.items()))
        return chain(embedding=embedding, crosses=crosses, hidden=self._hidden(), fc=classifier(self.num_classes, data))
