"""The pipelines for segmentation, detection and super-resolution: compare a few networks, train the best, export it."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

import numpy as np
from PIL import Image

from vega.config.diagnostics import raising
from vega.config.limits import Limits
from vega.config.node import Node, Origin
from vega.datasets.dense.detection import BoxedImages
from vega.datasets.dense.masks import name_of
from vega.datasets.dense.source import DenseSource
from vega.datasets.dense.whole_images import WholeImages, resized
from vega.datasets.loaders import make_loader
from vega.datasets.plan import plan_data
from vega.datasets.splits import Data, SourceCache
from vega.errors import InputError
from vega.execution.resources import visible_gpus
from vega.nas.dense_spaces import DetectorSpace, SegmenterSpace, UpscalerSpace
from vega.networks.families.encoder_decoder import ENCODER
from vega.networks.public_weights import fetch, origin_of
from vega.networks.published import PUBLISHED
from vega.presets import Draft, Request, Section
from vega.presets.dense_networks import Desc, Networks
from vega.presets.images import held_out, refit_length, training_step
from vega.presets.metrics import chosen_metric, trainer_metrics
from vega.presets.symmetry import suitable_mirror
from vega.report.text import counted
from vega.search.space import NetworkSpace
from vega.trainer.dry_run import shape_of
from vega.trainer.fitted_to import fitted_to
from vega.trainer.lineage import ORIGIN

_WORK_A_CORE_SECOND = 2e10  # of training, in the units of `Networks.work`
_SECONDS_A_STEP = 0.01  # on one core, besides that work
_USUAL_CORE_SECONDS = 1100.0  # for which the recipes were tuned, and which a run without a budget gets
_GPU_SPEEDUP = 8  # a cautious guess, against all cores
_TEST_PORTION, _VAL_PORTION, _MOST_SCORED = 0.1, 0.15, 200
_SEARCH_PART, _FEWEST_CANDIDATES, _MOST_CANDIDATES = 0.14, 2, 12
_SEARCH_STEPS = 150  # of a candidate, if the budget has room for so many
_MOST_EPOCHS = 2000
_LONG_EPOCH = 24  # steps, which take longer here than for classification
_FEWEST_VALIDATING, _MOST_VALIDATING_PIXELS = 8, 8_000_000
_CHECKED_ITEMS = 16  # on which the export runs each of its files
_FEWEST_IMAGES = 4
_SAMPLED_MASKS, _LEAST_REDUCED_SIDE, _KEPT_OF_EACH_CLASS = 12, 256, 0.97
_SMALL_BOX_PIXELS = 24  # that the network is to see of the side of all but the smallest tenth of the objects


def draft_for_dense(request: Request, problem: str) -> Draft:
    """Draft the steps for a folder of images. `problem` is one of `vega.presets.layouts.DENSE_PROBLEMS`."""
    if problem == "superresolution":
        return _SuperResolution(request).draft()
    return (_Segmentation if problem == "segmentation" else _Detection)(request).draft()


class _Preset(ABC):
    """Drafts the steps for one dense problem. A subclass has its dataset, its networks and its recipe."""

    dataset_type: ClassVar[str]
    target: ClassVar[str]
    metrics: ClassVar[tuple[str, ...]]
    space: NetworkSpace
    recipe: ClassVar[Section]
    rate: ClassVar[float]
    usual_steps: ClassVar[int]  # for which the usual time must suffice, or else a smaller network is taken
    is_pretrained = True

    def __init__(self, request: Request) -> None:
        self._request, self._cache, self._warnings = request, SourceCache(), list[str]()
        self._given = {key: value for key, value in request.given_keys("group").items() if key != "problem"}
        flagged = {"ignore_value": request.ignore_value, "scale": request.scale}
        self._given |= {key: _as_written(value) for key, value in flagged.items() if value is not None}

    def draft(self) -> Draft:
        """Look at the data, and return the steps."""
        dataset: Section = {"type": self.dataset_type, "data_path": self._request.data}
        data = self._open(dataset)
        if len(source := data.whole_source) < _FEWEST_IMAGES:
            raise InputError(f"{self._request.data} has {counted(len(source), 'image')}, and needs {_FEWEST_IMAGES}")
        assert isinstance(source, DenseSource)
        assert source.survey is not None
        dataset |= {"channels": 1 if source.survey.is_gray else 3} | _portions(len(source), data.plan.own_splits)
        dataset |= self._augmentation(source)
        self._fetch_weights()
        for sizes in self._sizes(source):  # the later ones are for limits that the first cannot meet
            data = self._open(dataset | sizes)
            networks = Networks(self._fitted_to(data), limits := self._request.limits())
            ladder, work = self._ladder(), self._affordable_work(data.train.plan.settings.batch_size)
            first = networks.largest(ladder, work)
            # The smallest networks are so weak that a better one on smaller images is the better way to be quick.
            unhurried = replace(networks, limits=Limits(limits.parameters, limits.size)).largest(ladder[:3], work)
            if unhurried is None or (first and ladder.index(first) >= ladder.index(unhurried)):
                break
        if first is None:
            raise networks.refusal(ladder[0])
        return self._steps(dataset | sizes | self._given, data, networks, first)

    def _steps(self, dataset: Section, data: Data, networks: Networks, first: Desc) -> Draft:
        metric = chosen_metric(self._request.metric, self.target) or self.metrics[0]
        batch_size = data.train.plan.settings.batch_size
        steps = self._core_seconds / (networks.work(first) * batch_size / _WORK_A_CORE_SECOND + _SECONDS_A_STEP)
        count = min(max(round(_SEARCH_PART * steps / _SEARCH_STEPS), _FEWEST_CANDIDATES), _MOST_CANDIDATES)
        candidates = networks.around(first, self._rivals(first), self.space, count)
        batches = max(1, len(data.train) // batch_size)
        trainer = self.recipe | {
            "optimizer": {"type": "MuonAdamW", "params": {"lr": self.rate}},
            "lr_scheduler": {"type": "OneCycleLR", "params": {"pct_start": 0.1, "cycle_momentum": False}},
            "metric": [metric] if metric == "map50" else trainer_metrics(metric, *self.metrics),
        }
        trial = _length(min(_SEARCH_PART * steps / count, 4 * _SEARCH_STEPS), batches)
        search: Section = {
            "pipe_step": {"type": "SearchPipeStep"},
            "search_algorithm": {"type": "GridSearch", "objective_keys": metric},
            "search_space": {"hyperparameters": [{"key": "network", "type": "CATEGORY", "range": candidates}]},
            "dataset": dataset,
            **({"model": {"pretrained": True, "freeze": [f"{ENCODER}2"]}} if self.is_pretrained else {}),
            "trainer": trainer | trial | {"valid_interval": trial["epochs"]} | _validation_limit(data),
        }
        # A budget gets more than it has time for, so that the budget ends it.
        surplus = 3 if self._request.core_seconds < math.inf else 1
        epochs = min(math.ceil(surplus * steps / batches), _MOST_EPOCHS)
        whole: Section = {"max_train_steps": None} if "max_train_steps" in trial else {}
        all_steps = {"search": search, "train": training_step(whole | {"epochs": epochs, "refit": True})}
        if data.is_test_carved:
            length = whole | refit_length(epochs, batches, 1 - _TEST_PORTION, _LONG_EPOCH)
            all_steps["refit"] = training_step(
                length | {"optimizer": {"params": {"lr": self.rate / 10}}, "refit": "all"}
            )
        for name in ("train", "refit"):
            if name in all_steps and self.is_pretrained:
                all_steps[name]["model"] = {"ref": "search.model"}
        if networks.limits.size or networks.limits.latency:
            all_steps["quantize"] = {"pipe_step": {"type": "QuantizePipeStep"}}
        all_steps["export"] = {"pipe_step": {"type": "ExportPipeStep", "end_to_end": True, "max_items": _CHECKED_ITEMS}}
        source = data.whole_source
        assert isinstance(source, DenseSource)
        return Draft(
            about=f"{counted(len(source.files), 'image')}{self._about(source)}.",
            steps=all_steps,
            comments=_COMMENTS,
            core_seconds=_USUAL_CORE_SECONDS,
            general={"parallel_search": True},  # such small networks gain little from a second thread
            warnings=self._warnings,
        )

    @property
    def _core_seconds(self) -> float:
        given = self._request.core_seconds
        return given * (_GPU_SPEEDUP if visible_gpus() else 1) if given < math.inf else _USUAL_CORE_SECONDS

    def _affordable_work(self, batch_size: int) -> float:
        """Return the most work that a network may take for one item. More time goes to both its size and its steps."""
        steps: float = self.usual_steps * (self._core_seconds / _USUAL_CORE_SECONDS) ** 0.6
        return self._core_seconds * _WORK_A_CORE_SECOND / (steps * batch_size)

    def _open(self, dataset: Section) -> Data:
        """Check the data and open it, without decoding it into the cache at a size that may not be the final one."""
        section = dataset | self._given | {"cached": False}
        with raising() as diagnostics:
            plan = plan_data(Node.of(section, Origin("", path="search.dataset")), diagnostics)
        assert plan is not None
        return Data(plan, self._cache)

    def _fitted_to(self, data: Data) -> Section:
        assert data.plan.problem is not None
        longest = max(map(origin_of, PUBLISHED.values()), key=lambda origin: len(str(origin)))
        return fitted_to(data, shape_of(data), data.plan.problem, None) | (
            {ORIGIN: longest} if self.is_pretrained else {}
        )

    def _fetch_weights(self) -> None:
        if isinstance(self.space, SegmenterSpace) and (failure := fetch(self.space.encoders)[1]):
            self.is_pretrained = False
            self._warnings.append(
                f"pretrained weights cannot be fetched, so the network trains from scratch: {failure}"
            )

    def _augmentation(self, source: DenseSource) -> Section:
        """Return the dataset's keys for the changes that training makes to the images."""
        return {"mirror": suitable_mirror(source)}

    def _rivals(self, first: Desc) -> list[Desc]:
        """Return the designs that are compared with a network before any that chance draws."""
        return []

    @abstractmethod
    def _sizes(self, source: DenseSource) -> Iterator[Section]:
        """Yield the dataset's keys that set the size at which networks see the images: the best, then smaller ones."""

    @abstractmethod
    def _ladder(self) -> list[Desc]:
        """Return good networks, from the smallest to the largest."""

    @abstractmethod
    def _about(self, source: DenseSource) -> str:
        """Return the words that follow the count of the images."""


def _encoder(name: str, stride: int, blocks: int, width: int, **more: object) -> Desc:
    return {"encoder": f"mobilenetv3_{name}", "stride": stride, "blocks": blocks, "width": width, **more}


class _Segmentation(_Preset):
    """For images with masks."""

    dataset_type, target, metrics = "SegmentationDataset", "mask", ("miou",)
    space = SegmenterSpace()
    recipe: ClassVar[Section] = {"relative_lr": True, "layer_lr_ratio": 0.2, "decay_weights_only": True}
    rate, usual_steps = 0.02, 3000

    def _augmentation(self, source: DenseSource) -> Section:
        keys = super()._augmentation(source)
        # Images without an up are taken from one distance. A zoom would blur them, and hide how wide things are.
        return keys | {"zoom": [1, 1]} if keys["mirror"] == "both" else keys

    def _rivals(self, first: Desc) -> list[Desc]:
        """Return designs for thin structures, which need a finer level more than they need a wide view."""
        finer = first | {"levels": [first["levels"][0] // 2, *first["levels"]]}
        return [finer | {"blocks": min(first["blocks"], 2)}, finer | {"stride": 8, "operation": "conv"}]

    def _sizes(self, source: DenseSource) -> Iterator[Section]:
        assert isinstance(source.preprocessor, WholeImages)
        side, least = min(source.preprocessor.typical_size), _harmless_reduction(source)
        for reduction in (each for each in (1, 2, 4, 8) if each == least or (each > least and side >= 32 * each)):
            crop = min(max(math.ceil(side / reduction / 32), 1) * 32, 160 if self._core_seconds < 10_000 else 256)
            yield {"crop_size": crop} | ({"reduction": reduction} if reduction > 1 else {})

    def _ladder(self) -> list[Desc]:
        encoders = [
            _encoder("small_100", 8, 1, 16, levels=[4]),
            _encoder("small_100", 8, 2, 32, levels=[4]),
            _encoder("small_100", 16, 1, 32, levels=[4, 8]),
            _encoder("small_100", 16, 3, 48, levels=[4, 8]),
            _encoder("large_100", 16, 1, 48, levels=[4, 8]),
            _encoder("large_100", 16, 4, 64, levels=[4, 8]),
            _encoder("large_100", 16, 4, 64, levels=[2, 4, 8]),
            _encoder("large_100", 16, 6, 64, levels=[2, 4, 8]),
            _encoder("large_100", 32, 3, 96, levels=[2, 4, 8, 16]),
        ]
        return [{"type": "Segmenter", **each} for each in encoders]

    def _about(self, source: DenseSource) -> str:
        assert isinstance(source.preprocessor, WholeImages)
        ignored = source.preprocessor.ignored_values or []
        unlabeled = f", in which {', '.join(map(name_of, ignored))} marks what is not labeled" if ignored else ""
        return f" with masks of {source.num_classes} classes{unlabeled}"


class _Detection(_Preset):
    """For images with boxes."""

    dataset_type, target, metrics = "DetectionDataset", "boxes", ("map",)
    space = DetectorSpace()
    recipe = _Segmentation.recipe
    rate, usual_steps = 0.02, 2500

    def _sizes(self, source: DenseSource) -> Iterator[Section]:
        assert isinstance(source, BoxedImages)
        assert source.survey is not None
        size, boxes = np.array(source.survey.typical_size), np.concatenate(source.boxes)
        small = np.quantile(np.sqrt(((boxes[:, 2:4] - boxes[:, :2]) * size[::-1]).prod(1)), 0.1)
        least = 256 if self._core_seconds < 10_000 else 384
        longer = min(max(size.max() * _SMALL_BOX_PIXELS / small, least), 640, 1.5 * size.max())
        for side in (longer, *(side for side in (384, 256, 192, 128, 96, 64) if side < longer)):
            yield {"image_size": [max(round(side * own / size.max() / 32), 1) * 32 for own in size.tolist()]}

    def _ladder(self) -> list[Desc]:
        encoders = [
            _encoder("small_100", 8, 2, 16, levels=[8]),
            _encoder("small_100", 16, 1, 16, levels=[8]),
            _encoder("small_100", 16, 2, 32, levels=[8]),
            _encoder("small_100", 16, 5, 48, levels=[8]),
            _encoder("small_100", 32, 2, 64, levels=[8, 16]),
            _encoder("large_100", 16, 4, 64, levels=[8]),
            _encoder("large_100", 16, 6, 64, levels=[8]),
            _encoder("large_100", 32, 3, 96, levels=[8, 16]),
        ]
        return [{"type": "Detector", **each} for each in encoders]

    def _about(self, source: DenseSource) -> str:
        assert isinstance(source, BoxedImages)
        classes = f"{source.num_classes} class{'es' * (source.num_classes != 1)}"
        return f" with {counted(sum(map(len, source.boxes)), 'object')} of {classes}"


class _SuperResolution(_Preset):
    """For images that are to be enlarged."""

    dataset_type, target, metrics = "SuperResolutionDataset", "image", ("psnr", "ssim")
    space = UpscalerSpace()
    recipe: ClassVar[Section] = {"use_amp": "auto"}
    rate, usual_steps = 0.004, 20_000
    is_pretrained = False

    def _augmentation(self, source: DenseSource) -> Section:
        return {}

    def _sizes(self, source: DenseSource) -> Iterator[Section]:
        yield {}

    def _ladder(self) -> list[Desc]:
        sizes = [
            (8, 1),
            (8, 2),
            (8, 4),
            (16, 2),
            (16, 3),
            (16, 4),
            (16, 6),
            (24, 4),
            (32, 4),
            (32, 8),
            (48, 8),
            (64, 12),
        ]
        return [{"type": "Upscaler", "width": width, "depth": depth, "block": "double"} for width, depth in sizes]

    def _about(self, source: DenseSource) -> str:
        assert isinstance(source.preprocessor, WholeImages)
        return f", to learn to enlarge by {source.preprocessor.enlargement}"


def _as_written(value: int | str) -> int | str:
    return int(value) if re.fullmatch(r"\d+", str(value)) else value


def _portions(count: int, own_splits: tuple[str, ...]) -> Section:
    """Return the keys that hold out the splits which the data does not bring along."""
    test = 0.0 if "test" in own_splits else held_out(_TEST_PORTION, count, _MOST_SCORED)
    val = 0.0 if "val" in own_splits else held_out(_VAL_PORTION, count * (1 - test), _MOST_SCORED // 2)
    return ({"train_portion": round(1 - val, 6)} if val else {}) | ({"test_portion": test} if test else {})


def _validation_limit(data: Data) -> Section:
    """Return the key that keeps a search from spending its time on scoring many or large images."""
    pixels = make_loader(data.val, training=False).sample()[0][0, 0].numel()
    most = max(_FEWEST_VALIDATING, _MOST_VALIDATING_PIXELS // pixels)
    return {"max_valid_steps": most} if most < len(data.val) else {}


def _length(steps: float, batches: int) -> Section:
    """Return the trainer's keys for about so many steps, on data with so many batches."""
    epochs = max(1, round(steps / batches))
    return {"epochs": epochs} | ({"max_train_steps": max(2, round(steps))} if steps < 0.8 * batches else {})


def _harmless_reduction(source: DenseSource) -> int:
    """Return by how much large images can be reduced, if their masks have no detail that would be lost by it."""
    assert isinstance(source.preprocessor, WholeImages)
    possible = [each for each in (8, 4, 2) if min(source.preprocessor.typical_size) / each >= _LEAST_REDUCED_SIDE]
    masks = [source.raw(row)[1] for row in range(0, len(source), len(source) // _SAMPLED_MASKS + 1) if possible]
    for reduction in possible:
        kept, sizes = np.zeros((2, 256))
        for mask in masks:  # a network tells apart about four of its pixels
            (rows, columns), step = mask.shape, 4 * reduction
            coarse = resized(mask, max(1, rows // step), max(1, columns // step), Image.Resampling.NEAREST)
            is_kept = mask == resized(coarse, rows, columns, Image.Resampling.NEAREST)
            kept, sizes = (
                kept + np.bincount(mask[is_kept], minlength=256),
                sizes + np.bincount(mask.ravel(), minlength=256),
            )
        if (kept[1:] >= _KEPT_OF_EACH_CLASS * sizes[1:]).all():
            return reduction
    return 1


_COMMENTS = {
    "search": "trains a few networks briefly; each suits the budget and any limits",
    "search.dataset.train_portion": "the rest validates the search",
    "search.dataset.test_portion": "set aside first, for the test figure; --test names a test set instead",
    "search.dataset.mirror": "chosen by where the classes lie; set none if a mirror would change a class",
    "search.dataset.zoom": "none, as the images seem to be taken from one distance; else try [0.75, 1.5]",
    "search.model.freeze": "the first level takes much time to train, and has little to learn",
    "train": "goes on from the winner's weights, on the validation images too, until the budget ends it",
    "refit": "a short continuation on all the images, so the test figure is that of `train`",
    "quantize": "int8, to meet the limits",
    "export": "one ONNX file from raw pixels to answers",
}
