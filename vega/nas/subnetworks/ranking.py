"""Ranking candidates by linear probes. One forward pass through a backbone scores its cut after every block."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from vega.nas.subnetworks.invariance import View, harmless_changes
from vega.nas.subnetworks.probe import Head, Probe, Task
from vega.nas.subnetworks.recipe import Augmentation, training_work
from vega.nas.subnetworks.samples import Images
from vega.nas.subnetworks.space import Candidate, Space
from vega.networks.families.backbone import FEATURE_NORM, HEAD, Backbone, Pooling
from vega.networks.inheritance import adapt_norms
from vega.networks.public_weights import INHERITANCE_IMAGES, load_public
from vega.networks.published import PUBLISHED, BackboneName
from vega.networks.torch_builder import build_layer
from vega.networks.torch_folding import folded
from vega.networks.weights import snapshot_weights

_STRENGTHS = (0.1, 0.4, 1.5)  # of the ridge
_MAX_POOLING_MARGIN = 1.15  # it is tried on every backbone if it comes so near to average pooling on the first
_HALF_TRAINED_EPOCHS, _EPOCHS_EXPONENT = 6.0, 0.35
_QUICK_SIZE, _TIMED_IMAGES = 96, 10
_PROBED_PART_TO_TEACH = 0.4  # of all images. A student that sees many more than a probe did soon surpasses it
# A transformer is not fine-tuned, so its probe must lead by about what fine-tuning gains for the others.
_FINE_TUNING_GAIN = 1.5
_FEWEST_HEAD_EPOCHS, _FEWEST_PATCHES = 2.5, 8  # the latter along a side
# If the scout's last blocks raise its loss by this factor, the images are too unlike photographs for frozen features.
_UNLIKE_PHOTOGRAPHS = 1.15
# A probe's loss usually falls as this power of a network's size. That knowledge counts as much as so many images.
_SIZE_EXPONENT, _PRIOR_IMAGES, _USUAL_SIZE = 0.13, 60, 1e6 * 128


@dataclass(frozen=True, kw_only=True)
class Probed:
    """A candidate with the result of its probe: the cross-validated loss and metrics, and the head."""

    candidate: Candidate
    loss: float
    metrics: dict[str, float]
    head: Head | None  # None if a smaller cut is better. With many classes, all heads would take gigabytes
    is_within_limits: bool
    outputs: Tensor | None = None  # of the head for the probed images, if the candidate could teach


@dataclass
class Speed:
    """The work that this machine has done in forward passes, and the time that it took."""

    work: float = 0.0
    seconds: float = 0.0

    def seconds_for(self, work: float) -> float:
        """Return the time that so much more work will take."""
        return work * self.seconds / self.work if self.work else 0.0


@dataclass(kw_only=True)
class Ranking:
    """Probes candidates in the order of their promise, for as long as there is time.

    The first backbone scouts every image size. A transformer, which is far slower than the rest, gets one pass at
    most. The others follow at the size that did best, then pruned forms of deeper cuts if a limit binds, and then the
    neighboring sizes.
    """

    space: Space
    files: Mapping[BackboneName, Path]
    images: Images
    all_images: int  # that the last training takes
    task: Task
    folds: list[Tensor]
    unlearnt: Tensor | None  # the fold that heads must leave out, since it holds validation images
    device: torch.device
    score: Callable[[Tensor, Tensor], dict[str, float]]  # the step's metrics, of outputs and targets
    clock: Callable[[], float]
    epochs_for: Callable[[float], float]  # of the final training, given the seconds for one image
    after_batch: Callable[[], None] = lambda: None
    speed: Speed = field(default_factory=Speed)
    found: list[Probed] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._strength: float | None = None
        self._poolings: tuple[Pooling, ...] = ("average", "max")
        self._within: dict[tuple[BackboneName, int], int] = {}  # how many cuts meet the limits, where they are probed
        self._transformer_speed = Speed()  # its wide layers get about twice as much work done in a second
        self._overhead = 0.0  # the seconds that the latest pass took besides the forward pass

    def epochs(self, candidate: Candidate) -> float:
        """Return how many epochs the final training of a candidate is likely to have time for."""
        return self.epochs_for(self.speed_of(candidate).seconds_for(training_work(candidate)))

    def speed_of(self, candidate: Candidate) -> Speed:
        """Return the speed that has been measured on networks of a candidate's kind."""
        return self._transformer_speed if candidate.is_transformer and self._transformer_speed.work else self.speed

    def slowness(self, candidate: Candidate) -> float:
        """Return the factor by which a candidate's loss is likely to stay above that of a full fine-tuning."""
        if candidate.is_transformer:
            return _FINE_TUNING_GAIN
        return float((1 + _HALF_TRAINED_EPOCHS / self.epochs(candidate)) ** _EPOCHS_EXPONENT)

    def teaching_seconds(self, candidate: Candidate) -> float:
        """Return the time to score the images that were not probed, or infinity if a probe is no fit teacher."""
        if len(self.images) < _PROBED_PART_TO_TEACH * self.all_images:
            return math.inf
        return self.speed_of(candidate).seconds_for(candidate.work * max(0, self.all_images - len(self.images)))

    def promise(self, probed: Probed) -> float:
        """Return the probe's loss, raised for a network so slow that its training would be short. Lower is better."""
        return probed.loss * self.slowness(probed.candidate) * self._prior(probed.candidate)

    def _prior(self, candidate: Candidate) -> float:
        """Favor larger networks and images, as most data does. It matters where so few images would let luck choose."""
        size = candidate.measure.parameters * candidate.size / _USUAL_SIZE
        return float(size ** (-_SIZE_EXPONENT * _PRIOR_IMAGES / len(self.images)))

    def best_first(self) -> list[Probed]:
        """Return the candidates within the limits, the most promising first."""
        return sorted((probed for probed in self.found if probed.is_within_limits and probed.head), key=self.promise)

    def scout(self, sizes: Sequence[int], until: float) -> Iterator[None]:
        """Probe the first backbone at each size, yielding after each. The smallest is probed even without time."""
        for size in sorted(sizes):
            whole = self.space.cuts(next(iter(self.files)), size)
            if self.found and not self._has_time_for(whole[-1], until):
                return
            self._probe_cuts(whole, until, to_the_end=True)
            yield

    def try_transformers(self, sizes: Sequence[int], seconds: float, may_shrink: bool) -> Iterator[None]:
        """Probe each transformer at the largest size that takes no longer than this, if it could win or teach.

        With `may_shrink`, the last resort is the least size at which it works, though that is not among the sizes.
        """
        scouted = min(self.found, key=lambda probed: probed.loss)
        alike = (probed for probed in self.found if probed.candidate.size == scouted.candidate.size)
        deepest = min(alike, key=lambda probed: (-(backbone_of(probed.candidate).depth or 0), probed.loss))
        if deepest.loss > _UNLIKE_PHOTOGRAPHS * scouted.loss:
            return
        for name in list(self.files)[1:]:
            if not (patch := PUBLISHED[name].patch):
                continue
            least = _FEWEST_PATCHES * patch
            fitting = {size for size in sizes if size >= least}
            if fitting and may_shrink:
                fitting.add(least)
            for size in sorted(fitting, reverse=True):
                whole = (cuts := self.space.cuts(name, size))[-1]
                if not self._transformer_speed.work:
                    each = time_a_pass(cuts[0], _TIMED_IMAGES, self.device, self.clock)
                    self._transformer_speed = Speed(cuts[0].work * _TIMED_IMAGES, each * _TIMED_IMAGES)
                if self._forward_seconds(whole) > seconds or self.epochs(whole) < _FEWEST_HEAD_EPOCHS:
                    continue
                if self._forward_seconds(whole) + self.teaching_seconds(whole) <= seconds or self.space.cost(whole):
                    self._probe_cuts(cuts, math.inf, to_the_end=True)
                    yield
                    break

    def explore(self, sizes: Sequence[int], until: float) -> Iterator[None]:
        """Probe other backbones, pruned networks and other sizes, yielding after each pass."""
        losses = {pooling: self._least_loss(pooling) for pooling in self._poolings}
        if losses["max"] > _MAX_POOLING_MARGIN * losses["average"]:
            self._poolings = ("average",)
        scouted = (self._tunable() or [min(self.found, key=lambda probed: probed.candidate.size)])[0].candidate
        # The scout is the quickest, so the others would be too slow at the very size that suits it best.
        size = max((each for each in sizes if each < scouted.size and each >= _QUICK_SIZE), default=scouted.size)
        names = [name for place, name in enumerate(self.files) if not (place and PUBLISHED[name].patch)]
        yield from self._passes([(name, size) for name in names[1:3]], until)
        yield from self._pruned(self._leaders()[:2], until, count=2)
        # Or else the second size would enter the halving unpruned, and lose for that reason alone.
        yield from self._pruned(self._leaders_sizes()[1:2], until, count=1)
        yield from self._passes([(name, size) for name in names[3:]], until)
        for distance in range(1, len(sizes)):
            leaders = self._leaders()[:3]
            near = [(name, sizes.index(own) + step) for name, own in leaders for step in (distance, -distance)]
            yield from self._passes([(name, sizes[place]) for name, place in near if 0 <= place < len(sizes)], until)
            yield from self._pruned(self._leaders()[:2], until, count=2 + 4 * distance)

    def _least_loss(self, pooling: Pooling) -> float:
        own = (probed for probed in self.found if not probed.candidate.is_transformer)
        return min((probed.loss for probed in own if backbone_of(probed.candidate).pooling == pooling), default=0.0)

    def _tunable(self) -> list[Probed]:
        return [probed for probed in self.best_first() if not probed.candidate.is_transformer]

    def _leaders(self) -> list[tuple[BackboneName, int]]:
        """Return each backbone with the size at which it has done best, the most promising first."""
        sizes: dict[BackboneName, int] = {}
        for probed in self._tunable():
            sizes.setdefault(backbone_of(probed.candidate).name, probed.candidate.size)
        return list(sizes.items())

    def _leaders_sizes(self) -> list[tuple[BackboneName, int]]:
        """Return the leading backbone with each size at which it was probed, the most promising first."""
        pairs = dict.fromkeys((backbone_of(each.candidate).name, each.candidate.size) for each in self._tunable())
        leader = next(iter(pairs), None)
        return [pair for pair in pairs if leader and pair[0] == leader[0]]

    def _passes(self, wanted: Sequence[tuple[BackboneName, int]], until: float) -> Iterator[None]:
        for name, size in wanted:
            if (name, size) in self._within or self.clock() > until:
                continue
            cuts = self.space.cuts(name, size)
            within = self.space.count_within(cuts)
            if within and self._has_time_for(cuts[within - 1], until):
                # One whole network shows what the limits cost, and may teach the winner.
                others = {known for known, _ in self._within if not PUBLISHED[known].patch} - {next(iter(self.files))}
                is_second = not others and name != next(iter(self.files))
                self._probe_cuts(cuts, until, to_the_end=is_second and self._has_time_for(cuts[-1], until))
                yield

    def _pruned(self, wanted: Sequence[tuple[BackboneName, int]], until: float, count: int) -> Iterator[None]:
        """Probe the `count` mildest prunings of each backbone at its size, unless that has been done."""
        for name, size in wanted:
            best = next(p.candidate for p in self.best_first() if backbone_of(p.candidate).name == name)
            variants = self.space.pruned(self.space.cuts(name, size), self._within[name, size])
            for _ in range(count):
                if not self._has_time_for(replace(best, size=size), until) or (variant := next(variants, None)) is None:
                    break
                variant = variant.changed(pooling=backbone_of(best).pooling)
                if all(probed.candidate != variant for probed in self.found):
                    begun = self.clock()
                    self.found.append(self._probed(variant, self.features(variant), is_within_limits=True))
                    self._overhead = max(0.0, self.clock() - begun - self._forward_seconds(variant))
                    yield

    def _forward_seconds(self, candidate: Candidate) -> float:
        return self.speed_of(candidate).seconds_for(candidate.work * len(self.images))

    def _has_time_for(self, candidate: Candidate, until: float) -> bool:
        return self.clock() + self._forward_seconds(candidate) + self._overhead < until

    def _probe_cuts(self, cuts: Sequence[Candidate], until: float, to_the_end: bool) -> None:
        begun, within = self.clock(), self.space.count_within(cuts)
        self._within[backbone_of(cuts[0]).name, cuts[0].size] = within
        cuts = cuts if to_the_end else cuts[:within]
        module = folded(self.network(cuts[-1]))
        ends = [backbone_of(cut).last_layer() for cut in cuts]
        poolings: Sequence[Pooling] = ("average", "token") if cuts[0].is_transformer else self._poolings
        features = self._pooled(module, cuts[-1], ends, poolings)
        if self._strength is None:
            deepest = features[ends[-1], "average"]
            self._strength = min(_STRENGTHS, key=lambda each: Probe(deepest, self.task, self.folds, each).loss)
        scored: list[Probed] = []
        # If time runs out, the deepest cuts within the limits have been probed.
        for depth in [*range(within, 0, -1), *range(within + 1, len(cuts) + 1)]:
            if scored and self.clock() > until and any(probed.is_within_limits for probed in scored):
                break
            is_within = depth <= within and self.space.is_small_enough(cuts[depth - 1])
            for pooling in poolings:
                cut = cuts[depth - 1].changed(pooling=pooling)
                scored.append(self._probed(cut, features[ends[depth - 1], pooling], is_within))
        self.found += self._without_beaten_heads(scored)
        self._overhead = max(0.0, self.clock() - begun - self._forward_seconds(cuts[-1]))

    def _without_beaten_heads(self, cuts: Sequence[Probed]) -> Iterator[Probed]:
        least = math.inf
        for probed in sorted(cuts, key=lambda each: (each.candidate.measure.parameters, each.loss)):
            loss = probed.loss * self._prior(probed.candidate)
            yield probed if loss < least else replace(probed, head=None, outputs=None)
            least = min(least, loss)

    def _probe(self, features: Tensor) -> Probe:
        assert self._strength is not None
        return Probe(features, self.task, self.folds, self._strength)

    def _probed(self, candidate: Candidate, features: Tensor, is_within_limits: bool) -> Probed:
        probe = self._probe(features)
        head = probe.head(self.unlearnt)
        return Probed(
            candidate=candidate,
            loss=probe.loss,
            metrics=self.score(probe.outputs, self.task.targets) | {"loss": probe.loss},
            head=head,
            is_within_limits=is_within_limits,
            outputs=None if is_within_limits else head.outputs(features),
        )

    def network(self, candidate: Candidate, head: Head | None = None) -> nn.Module:
        """Build a candidate with the public weights that it keeps, and with a probe's head."""
        network, module = backbone_of(candidate), build_layer(candidate.layers, candidate.shape)
        load_public(module, network, candidate.data, self.files[network.name], lambda: self._few_inputs(candidate))
        if head:
            state = {"running_mean": head.mean, "running_var": head.variance}
            module.get_submodule(FEATURE_NORM).load_state_dict(state, strict=False)
            module.get_submodule(HEAD).load_state_dict({"weight": head.weight, "bias": head.bias})
        return module.eval()

    def starting_weights(self, probed: Probed) -> dict[str, Tensor]:
        """Return the weights from which a probed candidate is fine-tuned. They give what its probe gives."""
        module = self.network(probed.candidate, probed.head)
        if not probed.candidate.is_transformer:  # which has no batch norms
            adapt_norms(module, self._few_inputs(probed.candidate))
        return snapshot_weights(module)

    def _few_inputs(self, candidate: Candidate) -> Tensor:
        return torch.cat(list(self.images.first(INHERITANCE_IMAGES).batches(candidate.size, torch.device("cpu"))))

    def features(self, candidate: Candidate, view: View | None = None) -> Tensor:
        """Return the pooled features that a candidate's head would get for each image."""
        network = backbone_of(candidate)
        module, end = folded(self.network(candidate)), network.last_layer()
        return self._pooled(module, candidate, [end], [network.pooling], view)[end, network.pooling]

    def _pooled(
        self,
        module: nn.Module,
        candidate: Candidate,
        ends: Sequence[str],
        poolings: Sequence[Pooling],
        view: View | None = None,
    ) -> dict[tuple[str, Pooling], Tensor]:
        """Run a network on the images, and return the pooled outputs of the layers named in `ends`."""
        pieces: dict[tuple[str, Pooling], list[Tensor]] = {(end, pooling): [] for end in ends for pooling in poolings}

        def keeper(end: str) -> Callable[[nn.Module, object, Tensor], None]:
            def keep(layer: nn.Module, inputs: object, output: Tensor) -> None:
                for pooling in poolings:
                    pieces[end, pooling].append(_pool(output, pooling))

            return keep

        for end in ends:
            module.get_submodule(end).register_forward_hook(keeper(end))
        begun, module = self.clock(), module.to(self.device)
        with torch.no_grad():
            for batch in self.images.batches(candidate.size, self.device, view):
                module(batch)
                self.after_batch()
        features = {key: torch.cat(parts).cpu() for key, parts in pieces.items()}
        speed = self.speed_of(candidate)
        speed.work += candidate.work * len(self.images)
        speed.seconds += self.clock() - begun
        return features

    def augmentation(self) -> Augmentation:
        """Return the changes that keep these images' targets, as the best of the quick candidates sees them."""
        quick = [probed for probed in self.found if probed.candidate.size <= _QUICK_SIZE] or self.found
        judge = min(quick, key=lambda probed: probed.loss).candidate
        return harmless_changes(lambda view: self.features(judge, view), self._probe, self.task)


def time_a_pass(candidate: Candidate, images: int, device: torch.device, clock: Callable[[], float]) -> float:
    """Return the seconds for each of so many blank images through a candidate, at the best of three tries."""
    module, seconds = folded(build_layer(candidate.layers, candidate.shape).to(device)), []
    blank = Images(torch.zeros(images, *candidate.shape, dtype=torch.uint8), torch.zeros(images))
    with torch.no_grad():
        for _ in range(3):
            begun = clock()
            for batch in blank.batches(candidate.size, device):
                module(batch).cpu()
            seconds.append((clock() - begun) / images)
    return min(seconds)


def _pool(features: Tensor, pooling: Pooling) -> Tensor:
    if pooling == "token":
        return features[:, :, 0, 0].clone()  # a view would keep all the tokens in memory
    return features.amax((2, 3)) if pooling == "max" else features.mean((2, 3))


def backbone_of(candidate: Candidate) -> Backbone:
    """Return the network of a candidate that is known to be pretrained."""
    assert isinstance(candidate.network, Backbone)
    return candidate.network
