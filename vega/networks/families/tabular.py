"""Networks for rows of numbers and category codes."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

from vega.config.binding import Count, Index
from vega.errors import InputError
from vega.networks import layers as nn
from vega.networks.families import DropRate, classifier
from vega.networks.layers import Chain, DataShape, Family, Shape, chain
from vega.networks.measure import show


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
        widths = self.widths if isinstance(self.widths, list) else [self.widths] * self.depth
        norm = nn.Norm() if self.batch_norm else None
        dropout = nn.Dropout(self.dropout) if self.dropout else None
        act = nn.Activation(self.activation)
        return chain(
            embedding=nn.Embedding(data.categories, self.embedding) if data.categories else None,
            flatten=nn.Flatten() if len(shape) > 1 else None,
            hidden=chain(*(chain(linear=nn.Linear(width), bn=norm, act=act, dropout=dropout) for width in widths)),
            fc=classifier(self.num_classes, data),
        )


@dataclass(frozen=True, kw_only=True)
class WideDeep(MLP):
    """Wide & Deep (Cheng and others, 2016): a linear model of the raw columns, added to an MLP."""

    widths: Count | list[Count] = field(default_factory=lambda: [256, 128, 64])
    embedding: Count = 16

    usual_data = DataShape(input_shape=(39,), num_classes=2, categories=(10_000,) * 26)

    def layers(self, shape: Shape, data: DataShape) -> Chain:
        if len(shape) != 1:
            raise InputError(f"WideDeep needs the rows of a table, but gets {show(shape)}")
        fc = classifier(self.num_classes, data)
        codes = nn.Embedding(data.categories, fc.features, summed=True) if data.categories else None
        return chain(sum=nn.Sum((("wide", chain(embedding=codes, fc=fc)), ("deep", super().layers(shape, data)))))
