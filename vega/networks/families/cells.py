"""Networks that repeat a searched cell: those of NAS-Bench-201 and of DARTS, and the operations on their edges."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from vega.config.binding import Count, Index
from vega.config.dialect import Treatment, vega_keys
from vega.errors import SettingError
from vega.networks import layers as nn
from vega.networks.families import DropRate, Halvings, classifier, stem
from vega.networks.layers import Chain, DataShape, Family, Layer, Shape, Vertex, chain
from vega.networks.measure import require_image

Operation = Literal[
    "none", "skip_connect", "max_pool_3x3", "avg_pool_3x3", "nor_conv_1x1", "nor_conv_3x3",
    "sep_conv_3x3", "sep_conv_5x5", "dil_conv_3x3", "dil_conv_5x5",
]  # fmt: skip
NONE, SKIP = "none", "skip_connect"
_IDENTITY = Chain(())
_SixEdges = Annotated[list[Operation | list[Operation]], Field(min_length=6, max_length=6)]
EDGES = ((1, 0), (2, 0), (2, 1), (3, 0), (3, 1), (3, 2))  # to, from
CUTS = ((0, 1, 3), (3, 4, 5), (1, 2, 3, 4), (0, 3, 5))  # edges without which nothing reaches the output


@dataclass(frozen=True, kw_only=True)
class NasBench201Network(Family):
    """NAS-Bench-201's network (Dong and Yang, 2020). A cell's `edges` are 0-1, 0-2, 1-2, 0-3, 1-3 and 2-3."""

    edges: _SixEdges = field(default_factory=lambda: ["nor_conv_3x3"] * 6)
    width: Count = 16
    cells: Annotated[int, Field(ge=1, le=100)] = 5
    stages: Annotated[int, Field(ge=1, le=10)] = 3
    stem_halvings: Halvings | None = None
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
                body = chain(first=_preactivated(nn.Conv(width, 3, 2)), second=_preactivated(nn.Conv(width)))
                stages[f"reduce{stage}"] = nn.Residual(body, chain(nn.MeanPool(3, 2, 1), nn.Conv(width, 1)))
            stages[f"stage{stage + 1}"] = chain(*[self._cell(width)] * self.cells)
        first, fc = stem(self.width, shape, self.stem_halvings), classifier(self.num_classes, data)
        return chain(stem=first, **stages, bn=nn.Norm(), act=nn.Activation(), pool=nn.GlobalPool(), fc=fc)

    def _cell(self, width: int) -> nn.Graph:
        """Return the cell as a graph, without the edges that lie on no path from its input to its output."""
        present = [(index, *ends) for index, ends in enumerate(EDGES) if not self._is_absent(index)]
        reached, useful = {0}, {3}
        for _, target, source in present:
            if source in reached:
                reached.add(target)
        for _, target, source in reversed(present):
            if target in useful:
                useful.add(source)
        vertices: dict[str, Vertex] = {}
        for node in sorted(reached & useful - {0}):
            arriving = []
            for index, target, source in present:
                if target == node and source in reached:
                    label, layer = _edge(f"edges.{index}", self.edges[index], width)
                    arriving.append(f"node{node}_from{source}_{label}")
                    vertices[arriving[-1]] = Vertex((f"node{source}" if source else nn.INPUT,), layer)
            vertices[f"node{node}"] = Vertex(tuple(arriving))
        return nn.Graph(tuple(vertices.items()))


_CellKind = Literal["normal", "reduce"]
_Edge = tuple[Operation | list[Operation], Index, Index]

# The cells that the paper's second-order search found: each node's two operations and their sources.
_PUBLISHED = {
    "normal": "sep_conv_3x3 0 sep_conv_3x3 1 sep_conv_3x3 0 sep_conv_3x3 1 sep_conv_3x3 1 skip_connect 0 "
    "skip_connect 0 dil_conv_3x3 2",
    "reduce": "max_pool_3x3 0 max_pool_3x3 1 skip_connect 2 max_pool_3x3 1 max_pool_3x3 0 skip_connect 2 "
    "skip_connect 2 max_pool_3x3 1",
}


def _published(kind: str) -> list[Any]:
    words = _PUBLISHED[kind].split()
    return [(name, 2 + index // 2, int(words[2 * index + 1])) for index, name in enumerate(words[::2])]


@dataclass(frozen=True, kw_only=True)
class Cell:
    """One kind of DARTS cell. `genotype` lists [operation, target node, source node]; nodes 0 and 1 are its inputs."""

    type: Literal["NormalCell", "ReduceCell"] | None = None
    steps: Annotated[int, Field(ge=1, le=20)] | None = None
    concat: Annotated[list[Index], Field(min_length=1)] | None = None
    genotype: list[_Edge] = field(default_factory=list)

    vega_keys: ClassVar[dict[str, Treatment]] = vega_keys(no_effect="reduction reduction_prev")

    def __post_init__(self) -> None:
        if not self.genotype:
            return
        if wrong := [list(entry) for entry in self.genotype if not entry[2] < entry[1] or entry[1] not in self.nodes]:
            raise SettingError("genotype", f"in {wrong[0]}, the target must be 2 to {self.nodes[-1]}, after the source")
        fed = {target for names, target, _ in self.genotype if _edge("", names, 1)[1] and names != ["none"]}
        if starved := sorted(set(self.nodes) - fed):
            raise SettingError("genotype", f"no operation leads to node {starved[0]}")
        if max(self.concat or [0]) > self.nodes[-1]:
            raise SettingError("concat", f"the last node is {self.nodes[-1]}")

    @property
    def nodes(self) -> range:
        """The numbers of the cell's inner nodes."""
        last = self.steps + 1 if self.steps else max((target for _, target, _ in self.genotype), default=5)
        return range(2, max(last, 2) + 1)


@dataclass(frozen=True, kw_only=True)
class Cells:
    """The cells of a DartsNetwork: their count or their kinds in order, and what each kind contains."""

    modules: Annotated[int, Field(ge=1, le=100)] | Annotated[list[_CellKind], Field(min_length=1, max_length=100)] = 8
    normal: Cell = Cell()
    reduce: Cell = Cell()


@dataclass(frozen=True, kw_only=True)
class Stem:
    """The first stage of a DartsNetwork, which is `stem_multi` times as wide as `init_channels`."""

    type: Literal["PreOneStem", "PreTwoStem"] = "PreOneStem"
    init_channels: Count | None = None
    stem_multi: Count = 3
    halvings: Halvings | None = None


@dataclass(frozen=True, kw_only=True)
class Head:
    """The classifier of a DartsNetwork, which Vega's files describe although it has nothing to set."""

    type: Literal["LinearClassificationHead"] = "LinearClassificationHead"

    vega_keys: ClassVar[dict[str, Treatment]] = vega_keys(no_effect="base_channel num_classes")


@dataclass(frozen=True, kw_only=True)
class DartsNetwork(Family):
    """The network of DARTS (Liu, Simonyan and Yang, 2019): normal and reducing cells that each read the two before."""

    init_channels: Count = 16
    num_classes: Count | None = None
    stem: Stem = Stem()
    head: Head = Head()
    cells: Cells = Cells()
    search: bool = False  # unused: Vega marks a genotype that lists candidates, but we can see that it does
    auxiliary: bool = False
    auxiliary_layer: Index = 13
    aux_size: Count = 8  # the auxiliary head fits itself to any size
    drop_path_prob: DropRate = 0.0

    def __post_init__(self) -> None:
        if self.auxiliary and self.auxiliary_layer >= len(self._sequence):
            raise SettingError("auxiliary_layer", f"the cells are numbered 0 to {len(self._sequence) - 1}")

    @property
    def _sequence(self) -> list[_CellKind]:
        """The kind of each cell. Given only a count, the cells at one and two thirds of the depth are reductions."""
        if isinstance(count := self.cells.modules, list):
            return count
        return ["reduce" if index in (count // 3, 2 * count // 3) else "normal" for index in range(count)]

    def layers(self, shape: Shape, data: DataShape) -> nn.Graph:
        require_image(shape, "DartsNetwork")
        linear = classifier(self.num_classes, data)
        channels, sequence = self.init_channels, self._sequence
        first = stem((self.stem.init_channels or channels) * self.stem.stem_multi, shape, self.stem.halvings)
        vertices = {"stem": Vertex((nn.INPUT,), first)}
        outputs = ["stem", "stem"]
        for number, kind in enumerate(sequence):
            channels *= 2 if kind == "reduce" else 1
            name, adapter = f"cell{number}", _preactivated(nn.Conv(channels, 1))
            follows_reduction = number > 0 and sequence[number - 1] == "reduce"
            vertices[f"{name}_node0"] = Vertex((outputs[-2],), _halving(channels) if follows_reduction else adapter)
            vertices[f"{name}_node1"] = Vertex((outputs[-1],), adapter)
            vertices |= self._cell_vertices(name, kind, channels)
            outputs.append(name)
            if self.auxiliary and number == self.auxiliary_layer:
                vertices["auxiliary"] = Vertex((name,), _auxiliary_head(linear))
        vertices["head"] = Vertex((outputs[-1],), chain(pool=nn.GlobalPool(), linear=linear))
        return nn.Graph(tuple(vertices.items()), "auxiliary" if self.auxiliary else None)

    def _cell_vertices(self, name: str, kind: _CellKind, channels: int) -> dict[str, Vertex]:
        given: Cell = getattr(self.cells, kind)
        cell = given if given.genotype else Cell(concat=given.concat, genotype=_published(kind))
        vertices: dict[str, Vertex] = {}
        for node in cell.nodes:
            arriving: list[str] = []
            for names, source in ((names, source) for names, target, source in cell.genotype if target == node):
                stride = 2 if kind == "reduce" and source < 2 else 1
                label, layer = _edge(f"{kind}.{node}.{source}", names, channels, stride)
                if layer is not None:
                    dropped = nn.DropPath(self.drop_path_prob) if self.drop_path_prob and layer != _IDENTITY else None
                    key = f"{name}_node{node}_from{source}_{label}"
                    arriving.append(f"{key}_{len(arriving)}" if key in vertices else key)
                    vertices[arriving[-1]] = Vertex((f"{name}_node{source}",), chain(op=layer, drop=dropped))
            vertices[f"{name}_node{node}"] = Vertex(tuple(arriving))
        joined = tuple(f"{name}_node{node}" for node in cell.concat or cell.nodes)
        return vertices | {name: Vertex(joined, concatenates=True)}


def _auxiliary_head(linear: nn.Linear) -> Chain:
    stages = (nn.Conv(128, 1), nn.Norm(), nn.Activation(), nn.Conv(768, 2, padded=False), nn.Norm(), nn.Activation())
    return chain(nn.Activation(), nn.AveragePool(2), *stages, nn.Flatten(), linear)


def _preactivated(conv: nn.Conv) -> Chain:
    return chain(act=nn.Activation(), conv=conv, bn=nn.Norm())


def _halving(channels: int) -> Chain:
    """Halve the image, with as many weights as the papers' pair of offset convolutions, but for odd sizes too."""
    return chain(act=nn.Activation(), pool=nn.MeanPool(3, 2, 1), conv=nn.Conv(channels, 1), bn=nn.Norm())


def _operation(name: str, channels: int, stride: int = 1) -> Layer | None:
    if name == NONE:
        return None
    if name == SKIP:
        return _IDENTITY if stride == 1 else _halving(channels)
    kind, kernel = name[:3], int(name[-1])
    if kind in ("max", "avg"):
        return (nn.MaxPool if kind == "max" else nn.MeanPool)(kernel, stride, kernel // 2)
    if kind == "nor":
        return _preactivated(nn.Conv(channels, kernel, stride))
    if kind == "dil":
        return _separable(channels, kernel, stride, dilation=2)
    return chain(_separable(channels, kernel, stride), _separable(channels, kernel, 1))


def _edge(key: str, names: str | Sequence[str], channels: int, stride: int = 1) -> tuple[str, Layer | None]:
    """Return an edge's label for weight names, and its layer: one operation, or a mixture of several."""
    if isinstance(names, str):
        return names, _operation(names, channels, stride)
    return "mixed", nn.Choice(key, tuple((name, _operation(name, channels, stride)) for name in names))


def _separable(channels: int, kernel: int, stride: int, dilation: int = 1) -> Chain:
    depthwise = nn.Conv(channels, kernel, stride, depthwise=True, dilation=dilation)
    return chain(act=nn.Activation(), depthwise=depthwise, pointwise=nn.Conv(channels, 1), bn=nn.Norm())
