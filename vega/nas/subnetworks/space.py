"""The candidates of the search, which are networks at an image size, and which of them meet the limits."""

import bisect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from vega.config.limits import Limits
from vega.networks.families import Views
from vega.networks.families.backbone import Backbone
from vega.networks.families.convnet import ConvNet
from vega.networks.layers import DataShape, Layer, Shape
from vega.networks.measure import Measure, measure
from vega.networks.published import PUBLISHED, BackboneName

if TYPE_CHECKING:
    from vega.inference.shipping import FileCost, Shipment

_SIZES = (32, 48, 64, 96, 128, 160, 224)
_MACS_AN_ACTIVATION = 50  # on a CPU, writing a value and reading it again takes as long as so many MACs
_CHANNEL_CAPS = (8, 16, 24, 32, 48, 64, 80, *range(96, 320, 16), *range(320, 1281, 32))
_WIDTHS = (0.25, 0.375, 0.5, 0.625, 0.75, 0.875)
_SCRATCH_WIDTHS = (8, 16, 24, 32)


@dataclass(frozen=True)
class Candidate:
    """A network at an image size, for images with so many channels and a problem with so many outputs."""

    network: Backbone | ConvNet
    size: int
    channels: int = 3
    outputs: int = 2

    @property
    def shape(self) -> Shape:
        """The shape of one input."""
        return self.channels, self.size, self.size

    @property
    def data(self) -> DataShape:
        """What the network must know of its data."""
        return DataShape(input_shape=self.shape, num_classes=self.outputs)

    @cached_property
    def layers(self) -> Layer:
        """The network's description."""
        return self.network.layers(self.shape, self.data)

    @cached_property
    def measure(self) -> Measure:
        """The network's parameters and arithmetic."""
        return measure(self.layers, self.shape)

    @property
    def work(self) -> float:
        """A number to which the time of a forward pass is roughly proportional."""
        return work_of(self.measure)

    @property
    def is_transformer(self) -> bool:
        """Whether it is a vision transformer, of which only the head is trained."""
        return isinstance(self.network, Backbone) and self.network.is_transformer

    @property
    def desc(self) -> dict[str, Any]:
        """The network as a `model_desc`, without the keys that have their defaults."""
        values = {each.name: (getattr(self.network, each.name), each.default) for each in fields(self.network)}
        changed = {key: value for key, (value, default) in values.items() if value not in (default, [])}
        return {"type": type(self.network).__name__, **changed}

    def changed(self, **settings: Any) -> "Candidate":
        """Return the candidate with other settings of its network."""
        return replace(self, network=replace(self.network, **settings))

    def __str__(self) -> str:
        settings = ", ".join(f"{key} {value}" for key, value in self.desc.items() if key not in ("type", "name"))
        return f"{self.desc.get('name', 'ConvNet')} ({settings}) at {self.size} pixels"


STAND_IN = Candidate(Backbone(name="mobilenetv3_small_100", depth=8), size=96)


def work_of(size: Measure) -> float:
    """Return a network's MACs plus the cost of moving its activations, which dominates in a mobile network."""
    return size.macs + _MACS_AN_ACTIVATION * size.activations


def usual_sizes(raw_side: int, has_latency_limit: bool) -> list[int]:
    """Return the image sizes worth trying. Small images are enlarged, as pretrained networks shrink them 32 times."""
    largest = max(64, min(4 * raw_side, max(128, 1.4 * raw_side)))
    fitting = [size for size in _SIZES if size <= largest]
    return fitting if has_latency_limit else fitting[-4:]


class Space:
    """Makes candidates for one set of images, and tells which can be shipped within the limits."""

    def __init__(self, channels: int, outputs: int, limits: Limits, shipment: "Shipment") -> None:
        self._channels, self._outputs, self.limits, self._shipment = channels, outputs, limits, shipment
        self._costs: dict[str, FileCost | None] = {}

    def candidate(self, network: Backbone | ConvNet, size: int) -> Candidate:
        """Return a network as a candidate for these images."""
        return Candidate(network, size, self._channels, self._outputs)

    def cuts(self, name: BackboneName, size: int) -> list[Candidate]:
        """Return a backbone cut after each of its blocks, the shallowest first."""
        depths = range(1, len(PUBLISHED[name].blocks) + 1)
        return [self.candidate(Backbone(name=name, depth=depth), size) for depth in depths]

    def cost(self, candidate: Candidate) -> "FileCost | None":
        """Return the least lossy file of a candidate that meets the limits, or None if none does."""
        from vega.inference.shipping import least_lossy  # which imports onnxruntime

        if (key := str(candidate)) not in self._costs:
            self._costs[key] = least_lossy(candidate.layers, candidate.shape, self.limits, self._shipment, timings=2)
        return self._costs[key]

    def unmeasured_cost(self, candidate: Candidate) -> "FileCost":
        """Return the file that the limits on size call for, by arithmetic alone. One past them stays in floats."""
        from vega.inference.shipping import least_lossy

        arguments = candidate.layers, candidate.shape
        cost = least_lossy(*arguments, Limits(self.limits.parameters, self.limits.size), self._shipment)
        cost = cost or least_lossy(*arguments, Limits(), self._shipment)
        assert cost is not None
        return cost

    def latency(self, candidate: Candidate, cost: "FileCost") -> float:
        """Measure the milliseconds that a candidate's file takes, unless that is known."""
        from vega.inference.shipping import file_latency

        return cost.latency or file_latency(candidate.layers, candidate.shape, cost.form, self._shipment)

    def allows(self, candidate: Candidate, views: Views) -> bool:
        """Tell whether a candidate can take two views of an image. Under a limit on latency, it has used that up."""
        if self.limits.latency or candidate.is_transformer or not isinstance(candidate.network, Backbone):
            return False
        single, double = self.cost(candidate), self.cost(candidate.changed(views=views))
        return single is not None and double is not None and single.form == double.form

    def is_small_enough(self, candidate: Candidate) -> bool:
        """Tell whether a candidate meets the limits on parameters and bytes."""
        if self.limits.exceeded(parameters=candidate.measure.parameters):
            return False
        return self.limits.size is None or self.unmeasured_cost(candidate).bytes <= self.limits.size

    def count_within(self, growing: Sequence[Candidate]) -> int:
        """Return the place, from 1, of the last candidate that meets the limits. Each is slower than the one before.

        With many classes, an earlier one may be too large all the same, as its head is wider.
        """
        count = len(growing)
        while count and not self.is_small_enough(growing[count - 1]):
            count -= 1
        if self.limits.latency is None:
            return count
        places = [place for place in range(count) if self.is_small_enough(growing[place])]
        quick = bisect.bisect_left(places, True, key=lambda place: self.cost(growing[place]) is None)
        return places[quick - 1] + 1 if quick else 0

    def pruned(self, cuts: Sequence[Candidate], within: int) -> Iterator[Candidate]:
        """Yield deeper networks than the first `within` cuts, which meet the limits by losing channels or blocks.

        The mildest come first. Skipping a block saves time and weights, and lets the others keep more channels.
        """
        if cuts[0].is_transformer:
            return
        for further, skipped in ((1, 0), (2, 1), (2, 0), (1, 1), (3, 2), (4, 0)):
            if within + further > len(cuts):
                continue
            cut = cuts[within + further - 1]
            assert isinstance(cut.network, Backbone)
            skippable = [number for number in cut.network.skippable() if number < within + further]
            if skipped > len(skippable):
                continue
            cut = cut.changed(skip=skippable[len(skippable) - skipped :])
            if narrowest := self._widest_within(cut):
                yield narrowest

    def _widest_within(self, whole: Candidate) -> Candidate | None:
        if self.cost(whole):
            return whole
        # The late, wide layers hold the weights, but the time is spread over all layers.
        capped = [whole.changed(max_channels=cap) for cap in _CHANNEL_CAPS]
        small = bisect.bisect_left(capped, True, key=lambda candidate: not self.is_small_enough(candidate))
        ways = [capped[:small]]
        if self.limits.latency:
            ways.insert(0, [whole.changed(width=width) for width in _WIDTHS])
        for growing in ways:
            if count := self.count_within(growing):
                return growing[count - 1]
        return None

    def from_scratch(self, size: int) -> Candidate:
        """Return the largest plain network that meets the limits, at this size or a smaller one, or else `smallest`."""
        for side in dict.fromkeys((size, min(size, 32), min(size, 16))):
            stages = min(max(side.bit_length() - 2, 2), 4)
            plain = ConvNet(depths=[1, 2, 2, 1][:stages], pooling="before_norm")
            growing = [self.candidate(replace(plain, widths=width), side) for width in _SCRATCH_WIDTHS]
            if count := self.count_within(growing):
                return growing[count - 1]
        tiny = [self._tiny(min(size, 32), width) for width in (8, 16)]
        return next(filter(self.cost, reversed(tiny)), self.smallest)

    def _tiny(self, size: int, width: int) -> Candidate:
        return self.candidate(ConvNet(widths=[8, width, 2 * width], depths=1, pooling="before_norm"), size)

    @property
    def smallest(self) -> Candidate:
        """The candidate that decides whether any meets the limits."""
        return self.candidate(ConvNet(widths=[8, 8], depths=1, pooling="before_norm"), 16)

    def nearest_limits(self) -> dict[str, str]:
        """Return, for each limit that no candidate meets, the nearest value that one does."""
        from vega.inference.shipping import LATENCY_MARGIN, file_bytes, file_latency

        smallest = self.smallest
        arguments = smallest.layers, smallest.shape
        needed: dict[str, tuple[Callable[[], float], Callable[[float], str]]] = {
            "parameters": (lambda: smallest.measure.parameters, lambda count: f"{count}"),
            "size": (lambda: file_bytes(*arguments, "int8_weights", self._shipment), lambda n: f"{-(-n // 1000)}kB"),
            "latency": (
                lambda: file_latency(*arguments, "float32", self._shipment, timings=5) / LATENCY_MARGIN,
                lambda milliseconds: f"{milliseconds * 1.6:.2g}ms",  # so that the next timing does not refuse it
            ),
        }
        nearest = {}
        for name, (least, show) in needed.items():
            if (limit := getattr(self.limits, name)) is not None and (value := least()) > limit:
                nearest[name] = show(value)
        return nearest
