"""The networks of NAS-Bench-201 (Dong and Yang, 2020)."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

from vega.config.values import Count
from vega.errors import SettingError
from vega.networks.cells.operations import NONE, Operation, edge, unit
from vega.networks.layers import (
    INPUT,
    Activation,
    Chain,
    Conv,
    DataShape,
    Family,
    GlobalPool,
    Graph,
    Layer,
    Linear,
    MeanPool,
    Norm,
    Residual,
    Shape,
    Vertex,
    chain,
    class_count,
)
from vega.networks.measure import require_image
from vega.networks.stem import stem

EDGES = ((1, 0), (2, 0), (2, 1), (3, 0), (3, 1), (3, 2))  # to, from
CUTS = ((0, 1, 3), (3, 4, 5), (1, 2, 3, 4), (0, 3, 5))  # edges without which nothing reaches the output


@dataclass(frozen=True, kw_only=True)
class NasBench201Network(Family):
    """Stages of `cells` copies of one cell. Its `edges` lead 0 to 1, 0 to 2, 1 to 2, 0 to 3, 1 to 3 and 2 to 3."""

    edges: Annotated[list[Operation | list[Operation]], Field(min_length=6, max_length=6)] = field(
        default_factory=lambda: ["nor_conv_3x3"] * 6
    )
    width: Count = 16
    cells: Annotated[int, Field(ge=1, le=100)] = 5
    stages: Annotated[int, Field(ge=1, le=10)] = 3
    stem_halvings: Annotated[int, Field(ge=0, le=10)] | None = None
    num_classes: Count | None = None

    def __post_init__(self) -> None:
        if any(all(self._is_absent(index) for index in cut) for cut in CUTS):
            raise SettingError("edges", "leave no path from the cell's input to its output")

    def _is_absent(self, index: int) -> bool:
        names = self.edges[index]
        return all(name == NONE for name in ([names] if isinstance(names, str) else names))

    def layers(self, shape: Shape, data: DataShape) -> Chain:
        require_image(shape, "NasBench201Network")
        stages: dict[str, Layer] = {}
        for stage in range(self.stages):
            width = self.width * 2**stage
            if stage:
                body = chain(first=unit(Conv(width, 3, 2)), second=unit(Conv(width)))
                stages[f"reduce{stage}"] = Residual(body, chain(MeanPool(3, 2, 1), Conv(width, 1)))
            stages[f"stage{stage + 1}"] = chain(*[self._cell(width)] * self.cells)
        return chain(
            stem=stem(self.width, shape, self.stem_halvings),
            **stages,
            bn=Norm(),
            act=Activation(),
            pool=GlobalPool(),
            fc=Linear(class_count("num_classes", self.num_classes, data)),
        )

    def _cell(self, width: int) -> Graph:
        """Edges that nothing reaches, or that reach nothing, are left out."""
        present = [(index, *ends) for index, ends in enumerate(EDGES) if not self._is_absent(index)]
        reached, useful = {0}, {3}
        for _, target, source in present:
            reached |= {target} if source in reached else set()
        for _, target, source in reversed(present):
            useful |= {source} if target in useful else set()
        vertices: dict[str, Vertex] = {}
        for node in sorted(reached & useful - {0}):
            arriving = []
            for index, target, source in present:
                if target == node and source in reached:
                    label, layer = edge(f"edges.{index}", self.edges[index], width)
                    arriving.append(f"node{node}_from{source}_{label}")
                    vertices[arriving[-1]] = Vertex((f"node{source}" if source else INPUT,), layer)
            vertices[f"node{node}"] = Vertex(tuple(arriving))
        return Graph(tuple(vertices.items()))
