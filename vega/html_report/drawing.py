"""The HTML report's diagram of a network, as nested boxes that the page lays out."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import assert_never

from vega.inference.best_model import BestModel
from vega.networks import layers as nn
from vega.networks.layers import Layer, Shape
from vega.networks.measure import kernel_size, measure, measure_vertices
from vega.networks.spec import stored_layers
from vega.report.records import OUTLINE_KEY

_MOST_IN_A_BOX, _MOST_STAGES, _MOST_IN_A_COLUMN = 30, 40, 12
_OWN_KINDS = {"conv": "conv", "pool": "pool", "linear": "dense", "embedding": "dense"}


@dataclass(frozen=True)
class Box:
    """A layer or a block in the drawing, which may hold others and may be repeated."""

    kind: str  # which decides its look
    text: str
    inner: tuple["Box", ...] = ()
    times: int = 1


@dataclass(frozen=True)
class Stage:
    """One column of the drawing, for an outermost part of the network."""

    name: str
    boxes: Sequence[Box]
    shape: str = ""  # of its output
    parameters: int = 0


def draw(answer: BestModel) -> list[Stage]:
    """Return the stages of the best model's drawing. There are none unless it is a network whose layers are known."""
    model = answer.model
    shape = tuple(model.fitted_to.get("input_shape") or ())
    described = stored_layers(model.desc, model.fitted_to)
    stages = _stages(described[0], shape) if described else _outlined(answer.trial.extras.get(OUTLINE_KEY, ()))
    if not (found := list(stages)):
        return []
    if len(found) > _MOST_STAGES:
        found[_MOST_STAGES - 1 : -1] = [Stage(f"and {len(found) - _MOST_STAGES} more", ())]
    return [Stage("input", (), _show(shape)), *found] if shape else found


def _stages(layer: Layer, shape: Shape) -> Iterator[Stage]:
    """A stage for each outermost part. Single layers that follow each other share one."""
    if isinstance(layer, nn.Graph):
        sizes = measure_vertices(layer, shape)
        for name, vertex in (entry for entry in layer.vertices if entry[0] != layer.auxiliary):
            size = sizes[name][1]
            yield Stage(_vertex_title(name, vertex), _boxes(vertex.layer), _show(size.shape), size.parameters)
        return
    members = layer.layers if isinstance(layer, nn.Chain) else (("network", layer),)
    for is_leaf, group in itertools.groupby(members, key=lambda member: isinstance(member[1], nn.Leaf)):
        parts = list(group)
        for name, part in [("", nn.Chain(tuple(parts)))] if is_leaf else parts:
            size = measure(part, shape)
            if isinstance(part, nn.Chain | nn.Graph) and len(members) < 3 and not is_leaf:  # a body and its head
                yield from _stages(part, shape)
            elif _is_a_long_row_of_blocks(part):
                yield from (replace(stage, name=f"{name}.{stage.name}") for stage in _stages(part, shape))
            else:
                unnamed = "stem" if parts[0] is members[0] else ""
                if parts[-1] is members[-1]:
                    unnamed = "head"
                yield Stage(name or unnamed, _boxes(part), _show(size.shape), size.parameters)
            shape = size.shape


def _is_a_long_row_of_blocks(layer: Layer) -> bool:
    if not isinstance(layer, nn.Chain) or len(layer.layers) < 3:
        return False
    return not any(isinstance(part, nn.Leaf) for _, part in layer.layers) and len(_boxes(layer)) > _MOST_IN_A_COLUMN


def _boxes(layer: Layer | None) -> list[Box]:
    match layer:
        case None:
            return []
        case nn.Chain():
            return _compacted(box for _, part in layer.layers for box in _boxes(part))
        case nn.Residual():
            ending = "add the input, projected" if layer.shortcut else "add the input"
            ending += f", {layer.after.name}" if layer.after else ""
            return [Box("residual", ending, tuple(_boxes(layer.body)))]
        case nn.Gate():
            return [Box("residual", "scale the input's channels", tuple(_boxes(layer.body)))]
        case nn.Sum(branches) | nn.Choice(_, branches):
            inner = (Box("branch", name, tuple(_boxes(part))) for name, part in branches if part)
            return [Box("residual", "add up", tuple(inner))]
        case nn.Graph():
            used = ((name, vertex) for name, vertex in layer.vertices if name != layer.auxiliary)
            inner = (Box("branch", _vertex_title(name, vertex), tuple(_boxes(vertex.layer))) for name, vertex in used)
            return [Box("residual", "cell", tuple(_compacted(inner)))]
    return [_leaf(layer)]


def _leaf(layer: nn.Leaf) -> Box:
    bits = getattr(layer, "bits", None)
    quantized = f", {bits.weights} bits" if bits and bits.weights else ""
    match layer:
        case nn.Conv():
            kind = "grouped conv" if layer.groups > 1 else "conv"
            kind = "depthwise" if layer.depthwise else kind
            further = f", stride {layer.stride}" if layer.stride > 1 else ""
            further += ", dilated" if layer.dilation > 1 else ""
            return Box("conv", f"{kind} {_show(kernel_size(layer))}, {layer.channels}{further}{quantized}")
        case nn.Linear():
            return Box("dense", f"linear, {layer.features}{quantized}")
        case nn.Embedding():
            return Box("dense", f"embed {len(layer.categories)} columns, {layer.width}")
        case nn.Interactions():
            return Box("pool", f"products of {layer.fields} fields")
        case nn.MaxPool() | nn.MeanPool():
            kind = "max" if isinstance(layer, nn.MaxPool) else "mean"
            return Box("pool", f"{kind} pool {_show((layer.kernel,) * 2)}")
        case nn.GlobalPool() | nn.AveragePool() | nn.Flatten():
            return Box("pool", "flatten" if isinstance(layer, nn.Flatten) else "average")
        case nn.TwoViews():
            return Box("pool", "two views, one mirrored" if layer.mirrors else "two views")
        case nn.MeanOfViews():
            return Box("pool", "mean of the views")
        case nn.Upsample() | nn.PixelShuffle():
            return Box("pool", f"{'upsample' if isinstance(layer, nn.Upsample) else 'pixel shuffle'} by {layer.factor}")
        case nn.Dropout() | nn.DropPath():
            return Box("minor", f"dropout {layer.rate:.2g}")
        case nn.Activation():
            return Box("minor", layer.name)
        case nn.Norm() | nn.LayerNorm():
            return Box("minor", "norm")
        case nn.Tokens():
            return Box("dense", "tokens")
        case nn.Attention():
            return Box("dense", f"attention, {layer.heads} heads")
        case nn.ClassToken():
            return Box("pool", "class token")
        case _:
            assert_never(layer)


def _compacted(boxes: Iterable[Box]) -> list[Box]:
    """Merge each norm or activation into the layer before it, and equal neighbors into one box with a count."""
    joined: list[Box] = []
    for box in boxes:
        if box.kind == "minor" and joined and joined[-1].kind in ("conv", "dense") and joined[-1].times == 1:
            joined[-1] = replace(joined[-1], text=f"{joined[-1].text} · {box.text}")
        else:
            joined.append(box)
    groups = (list(alike) for _, alike in itertools.groupby(joined, key=lambda box: replace(box, times=1)))
    counted = [replace(alike[0], times=sum(box.times for box in alike)) for alike in groups]
    more = len(counted) - _MOST_IN_A_BOX
    return [*counted[:_MOST_IN_A_BOX], Box("minor", f"and {more} more")] if more > 1 else counted


def _outlined(outline: Sequence[tuple[str, str, int]]) -> Iterator[Stage]:
    """Yield the stages of a user's own network, from its leaf modules in the order of their definition."""
    for top, group in itertools.groupby(outline, key=lambda entry: entry[0].partition(".")[0]):
        entries = list(group)
        boxes = (Box(_kind_of(kind), kind) for _, kind, _ in entries)
        yield Stage(top, _compacted(boxes), parameters=sum(count for *_, count in entries))


def _kind_of(class_name: str) -> str:
    found = re.search("|".join(_OWN_KINDS), class_name.lower())
    return _OWN_KINDS[found[0]] if found else "minor"


def _vertex_title(name: str, vertex: nn.Vertex) -> str:
    mark = " \N{MULTIPLICATION SIGN} " if vertex.multiplies else " + "
    return f"{name} ← " + (", " if vertex.concatenates else mark).join(vertex.inputs)


def _show(shape: Shape) -> str:
    return "\N{MULTIPLICATION SIGN}".join(map(str, shape))
