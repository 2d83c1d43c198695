"""Checking a `dataset` section and turning it into a `DataPlan`, without reading any data."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from vega.config.binding import Count, Index, bind, build, expect_mapping, find_component, signature_of
from vega.config.diagnostics import Diagnostics, blame, nearest
from vega.config.dialect import Treatment, vega_keys
from vega.config.node import Node, Origin, typed
from vega.datasets.base import SPLITS, ArrayDataset, Dataset, declared_settings
from vega.datasets.chain import PlannedTransform, Transform, for_evaluation, plan_transforms
from vega.datasets.items import DEFAULT_BATCH_SIZE
from vega.datasets.preprocessor import StoredPreprocessing
from vega.datasets.sources import FileDataset
from vega.problems.base import TARGETS, ProblemType
from vega.problems.choice import stated_problem, trainer_defaults
from vega.registry import ClassFactory, ClassType
from vega.storage.remote.downloads import with_local_paths

_SOURCE_KEYS = ("data_path", "download")
_EVALUATION_BATCH_SIZE = 256
_USUAL_READERS = "such targets need an ImageTable or a data set of your own"
_READERS = {"mask": "use SegmentationDataset", "boxes": "use DetectionDataset", "image": "use SuperResolutionDataset"}


@dataclass(frozen=True, kw_only=True)
class SplitSettings:
    """The keys that every dataset takes."""

    batch_size: Count = DEFAULT_BATCH_SIZE
    shuffle: bool = True
    drop_last: bool = True
    num_workers: Index | Literal["auto"] = 0
    pin_memory: bool = True
    train_portion: Annotated[float, Field(gt=0, le=1)] = 1.0
    test_portion: Annotated[float, Field(ge=0, lt=1)] = 0.2  # held out if the dataset has no test split
    folds: Annotated[int, Field(ge=1, le=100)] = 1
    transforms: Node
    problem: Node
    move_targets: bool = True  # false if no target is aligned with its image, even if shaped like a mask

    vega_keys: ClassVar[dict[str, Treatment]] = vega_keys(
        no_effect="""distributed imgs_per_gpu buffer_size fp16 num_parallel_batches num_parallel_calls num_images
            padding n_class cutout_length data_path download"""
    )

    @property
    def stated_workers(self) -> int:
        """The number of loader workers, or 0 if that is left open."""
        return 0 if self.num_workers == "auto" else self.num_workers


_SETTINGS = [setting.name for setting in fields(SplitSettings)]


@dataclass(frozen=True)
class SplitPlan:
    """The checked settings of one split, with the defaults and the common keys merged in."""

    node: Node
    settings: SplitSettings
    arguments: dict[str, object]  # for the dataset's constructor
    planned_transforms: tuple[PlannedTransform, ...]

    @property
    def transforms(self) -> list[Transform]:
        """The split's transforms, in their order."""
        return [planned.transform for planned in self.planned_transforms]

    def transforms_as_data(self) -> list[dict[str, Any]]:
        """Return the transforms as a model stores them."""
        return [planned.to_json() for planned in self.planned_transforms]


@dataclass(frozen=True)
class DataPlan:
    """A checked `dataset` section, from which `Data` reads the splits."""

    node: Node
    source: Any  # the registered class or function
    splits: dict[str, SplitPlan]
    problem: ProblemType | None = None  # if the section states it
    fitted: StoredPreprocessing = field(default_factory=dict)  # of the trained model that this data is for
    has_models_transforms: bool = True  # false if the section's transforms differ from that model's
    is_pooled: bool = False  # the preprocessor is fitted on the validation items too, so that all folds share one

    @property
    def own_splits(self) -> tuple[str, ...]:
        """The splits that the dataset provides itself, as opposed to those held out from its training data."""
        if reader := self.reader("train"):
            with blame(self.splits["train"].node):
                paths = {name: split.arguments["data_path"] for name, split in self.splits.items()}
                return tuple(n for n in SPLITS if n == "train" or paths[n] != paths["train"] or reader.has_split(n))
        train = self.splits["train"].arguments
        differing = [name for name in SPLITS if name == "train" or self.splits[name].arguments != train]
        return tuple(getattr(self.source, "splits", differing))

    def on_this_node(self) -> "DataPlan":
        """Return the plan with local paths in place of URLs, so that datasets need not handle URLs."""
        splits = dict(self.splits)
        for name, split in self.splits.items():
            with blame(split.node):
                local = with_local_paths(split.node, "dataset")
            if local.plain() != split.node.plain():  # mistakes were reported for the section as it is written
                arguments = _source_arguments(self.source, local, name, [*split.arguments], Diagnostics())
                splits[name] = replace(split, arguments=arguments)
        return replace(self, splits=splits)

    def for_model(self, fitted: StoredPreprocessing, diagnostics: Diagnostics, *, keep_transforms: bool) -> "DataPlan":
        """Return the plan that prepares this data as a trained model's own data was prepared.

        With `keep_transforms` the model's transforms replace the section's. Otherwise the section's stay, and if they
        differ from the model's, images are decoded to the size that they ask for.
        """
        is_other_kind = is_kind(self.source, FileDataset) and self.source.preprocessor_type.kind != fitted.get("kind")
        if not fitted or is_other_kind:
            return self
        stored = fitted.get("transforms")
        if stored is None or _as_json(stored) == _as_json(self.splits["test"].transforms_as_data()):
            return replace(self, fitted=fitted)
        if not keep_transforms:
            return replace(self, fitted=fitted, has_models_transforms=False)
        origin = Origin("the model's preprocessing", path="transforms")
        transforms = plan_transforms(Node.of(stored, origin), diagnostics)
        splits = {name: replace(split, planned_transforms=transforms) for name, split in self.splits.items()}
        return replace(self, fitted=fitted, splits=splits)

    def names(self, *keys: str, splits: Sequence[str] = SPLITS) -> bool:
        """Tell whether the section itself gives any of these keys, for all splits or for one of `splits`."""
        sections = (self.node, *(self.node[name] for name in ("common", *splits)))
        return any(key in section for section in sections for key in keys)

    @property
    def names_transforms(self) -> bool:
        """Whether the section itself says how its items are to be transformed."""
        return self.names("transforms", "image_size")

    def trainer_defaults(self) -> dict[str, Any]:
        """Return the loss and the metrics that suit this data, for a trainer section that names none."""
        reader = self.reader("train")
        if reader and not self.problem:
            return trainer_defaults(None) | reader.trainer_defaults()
        return trainer_defaults(self.problem)

    def reader(self, split: str) -> FileDataset | None:
        """Return the built-in reader of a split's files, or None for any other kind of dataset."""
        return self.source(**self.splits[split].arguments) if is_kind(self.source, FileDataset) else None


def plan_data(section: Node, diagnostics: Diagnostics) -> DataPlan | None:
    """Check a `dataset` section, and return its plan, or None if it has mistakes."""
    errors, section = diagnostics.error_count, typed(section)
    source = find_component(ClassType.DATASET, section, diagnostics, default="Cifar10")
    if source is None or not all([expect_mapping(section[name], diagnostics) for name in ("common", *SPLITS)]):  # noqa: C419
        return None
    loose = section.without("type", "common", *SPLITS)
    for key in loose.entries:
        guess = nearest("val" if key.startswith("valid") else key.removesuffix("ing"), ["common", *SPLITS])
        if guess and loose[key].is_mapping:
            diagnostics.error(loose[key], f"unknown split; did you mean '{guess}'?")
            loose = loose.without(key)
    common = loose.merged(section["common"]) if section["common"].given else loose

    splits: dict[str, SplitPlan] = {}
    declares_problem = False
    for name in SPLITS:
        given = common.with_entries(section[name].entries)
        if is_kind(source, FileDataset) and name != "train":  # a file of its own is read like the training one
            shared = splits["train"].node.entries.items()
            given = Node({k: v for k, v in shared if k in signature_of(source)}, given.origin).merged(given)
        defaults = Node.of(_defaults(source, given, name, diagnostics), section.origin)
        node = defaults.merged(given)
        declared = [*signature_of(source).options, *defaults.entries]
        declares_problem |= "problem" in declared  # then the key is the dataset's own argument
        arguments = _source_arguments(source, node, name, declared, diagnostics)
        if "transforms" in section[name] or name == "train":
            transforms = plan_transforms(node["transforms"], diagnostics)
        elif node["transforms"].given:
            transforms = for_evaluation(plan_transforms(node["transforms"], diagnostics), keep_callables=True)
        else:
            inherited = splits.get("val", splits["train"]).planned_transforms
            transforms = for_evaluation(inherited, keep_callables="transforms" in section["val"])
        own_keys = sorted({*arguments, *declared} - set(_SETTINGS))
        ours = node.without("test_portion") if "test_portion" in declared else node  # a dataset may cut its own
        settings = SplitSettings(**bind(SplitSettings, ours, diagnostics, elsewhere=own_keys))
        if settings.folds > 1 and settings.train_portion < 1:
            diagnostics.error(node["folds"], "decides what validates, so it cannot be set together with train_portion")
        if is_kind(source, FileDataset) and source.scores_whole_images and name != "train":
            settings, transforms = replace(settings, batch_size=1), _unmoving(transforms, diagnostics)
        splits[name] = SplitPlan(node, settings, arguments, transforms)
    problem = None if declares_problem else _plan_problem(source, splits, diagnostics)
    return DataPlan(section, source, splits, problem) if diagnostics.error_count == errors else None


def _unmoving(planned: Sequence[PlannedTransform], diagnostics: Diagnostics) -> tuple[PlannedTransform, ...]:
    """Return the transforms for scoring whole images. One that only stands in for a random crop is left out."""
    moving = [each for each in planned if getattr(each.transform, "geometry", "none") not in ("none", "unknown")]
    for each in moving:
        if not each.is_stand_in:
            reason = "would resize or cut the images that are scored; the data set's own keys set their size"
            diagnostics.error(each.entry, reason)
    return tuple(each for each in planned if each not in moving)


def _plan_problem(source: Any, splits: dict[str, SplitPlan], diagnostics: Diagnostics) -> ProblemType | None:
    """Return the section's problem type, and report a dataset, split or transform that conflicts with it."""
    train, stated = splits["train"].node, splits["train"].node["problem"]
    given = [split.node["problem"] for split in splits.values() if split.node["problem"].given]
    is_known = any(ClassFactory.is_exists(ClassType.PROBLEM, typed(node)["type"].as_text.strip()) for node in given)
    if given and not is_known and signature_of(source).takes_any_keyword:  # so it may be a key of the dataset's own
        diagnostics.warn(given[0], "names no registered kind of problem, so it is only passed on to the data set")
        return None
    for node in given:
        if node.plain() != stated.plain():
            diagnostics.error(node, "holds for all splits, so write it directly under `dataset`")
    if is_kind(source, FileDataset) and source.problem_name and not stated.given:
        stated = Node(source.problem_name, train.origin)
    problem = stated_problem(stated, train["task"] if is_kind(source, FileDataset) else Node(), diagnostics)
    if problem is None:
        return None
    name = type(problem).__name__
    is_built_in = is_kind(source, FileDataset) or is_kind(source, ArrayDataset)
    if is_built_in and stated.given and problem.target not in source.targets:
        served = " or ".join(TARGETS[target] for target in source.targets)
        needs = f"{name} needs {TARGETS[problem.target]} for each item, but {source.__name__} gives {served}"
        diagnostics.error(stated, f"{needs}; {_READERS.get(problem.target, _USUAL_READERS)}")
    for transform, entry in splits["train"].planned_transforms:
        if not problem.keeps_label(transform):
            diagnostics.error(entry, f"would make the targets of a {name} problem untrue")
    return problem


def _as_json(value: object) -> str:
    """Serialize a value for comparison with its stored form, in which tuples are lists and keys may be sorted."""
    return json.dumps(value, sort_keys=True, default=str)


def is_kind(source: object, base: type) -> bool:
    """Tell whether a registered dataset, which may be a function, is a subclass of `base`."""
    return isinstance(source, type) and issubclass(source, base)


def _defaults(source: Any, given: Node, split: str, diagnostics: Diagnostics) -> dict[str, object]:
    if is_kind(source, FileDataset):
        reader: FileDataset | None = build(source, given, diagnostics, elsewhere=given.entries)
        return reader.defaults(split) if reader else {}
    if is_kind(source, ArrayDataset):
        return dict(source.defaults) if split == "train" else {"batch_size": _EVALUATION_BATCH_SIZE}
    return declared_settings(source, split) if is_kind(source, Dataset) else {}


def _source_arguments(
    source: Any, node: Node, split: str, declared: list[str], diagnostics: Diagnostics
) -> dict[str, object]:
    """Return the keys of a split that go to the dataset's constructor, with `mode` or `train` if it takes one."""
    signature = signature_of(source)
    if signature.takes_any_keyword:
        # `**kwargs` would swallow a misspelled key of ours, so those are left for SplitSettings to report. Keys like
        # `problem`, such as `problems`, are too likely to be the dataset's own.
        known = [key for key in (*_SETTINGS, *_SOURCE_KEYS) if key != "problem"] + declared
        keys = [key for key in node.entries if key in known or not nearest(key, known)]
    else:
        keys = [key for key in node.entries if key in signature]
    own = Node({key: node[key] for key in keys}, node.origin)
    arguments = bind(source, own, diagnostics, supplied=["mode", "train"])
    if "mode" in signature or is_kind(source, Dataset):
        return {"mode": split} | arguments
    if "train" in signature:  # as in torchvision
        return {"train": split != "test"} | arguments
    return arguments
