"""Networks for rows of numbers and category codes."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

from vega.config.binding import Count, Index
from vega.errors import InputError
from vega.networks.layers import (
    Activation,
    ActivationName,
    Chain,
    DataShape,
    Dropout,
    Embedding,
    Family,
    Flatten,
    Linear,
    Norm,
    Shape,
    Sum,
    chain,
    class_count,
)
from vega.networks.measure import show


@dataclass(frozen=True, kw_only=True)
class MLP(Family):
    """Linear layers: `widths` as a list, or one number `depth` times. A category enters as a vector of `embedding`."""

    widths: Count | list[Count] = 64
    depth: Annotated[Index, Field(le=1000)] = 2
    embedding: Count = 8
    activation: ActivationName = "relu"
    batch_norm: bool = False
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    num_classes: Count | None = None

    def layers(self, shape: Shape, data: DataShape) -> Chain:
        hidden = [
            chain(
                linear=Linear(width),
                bn=Norm() if self.batch_norm else None,
                act=Activation(self.activation),
                dropout=Dropout(self.dropout) if self.dropout else None,
            )
            for width in (self.widths if isinstance(self.widths, list) else [self.widths] * self.depth)
        ]
        return chain(
            embedding=Embedding(data.categories, self.embedding) if data.categories else None,
            flatten=Flatten() if len(shape) > 1 else None,
            hidden=chain(*hidden),
            fc=Linear(class_count("num_classes", self.num_classes, data)),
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
        classes = class_count("num_classes", self.num_classes, data)
        codes = Embedding(data.categories, classes, summed=True) if data.categories else None
        return chain(
            sum=Sum((("wide", chain(embedding=codes, fc=Linear(classes))), ("deep", super().layers(shape, data))))
        )
