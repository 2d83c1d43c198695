"""Examining a trial without training: whether it fits its real data, how much work it is, and its network's costs."""

import itertools
import json
import math
import sys
from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from vega.config.binding import signature_of
from vega.config.diagnostics import Diagnostics, blame, config_error
from vega.config.node import Node
from vega.datasets.loader import epoch_items
from vega.datasets.loaders import make_loader
from vega.datasets.sources import hold_the_same
from vega.datasets.splits import Data, Split
from vega.errors import InputError
from vega.networks.assembly import call, evaluating, item_shape, main_tensor
from vega.networks.layers import DataShape
from vega.networks.measure import Measure, frozen_macs, show
from vega.networks.onednn import work_around_onednn
from vega.networks.spec import NetworkSpec, describe_layers, is_described
from vega.networks.weights import mismatch
from vega.problems.choice import trained_problem
from vega.registry import ClassFactory, ClassType
from vega.report.records import Metrics
from vega.seeding import PrivateRandomness
from vega.storage.files import file_digest
from vega.trainer.batches import batch_length, compute_loss, first_items, split_batch
from vega.trainer.cache import Cache, DataFacts
from vega.trainer.calibration import output_weights
from vega.trainer.distillation import Teacher
from vega.trainer.engine import TrialData
from vega.trainer.evaluator import described_size
from vega.trainer.job import Role
from vega.trainer.latency import DEVICE_LATENCY, LATENCY
from vega.trainer.lineage import after_training, has_seen
from vega.trainer.parts import BoundComponent
from vega.trainer.plan import DryRun
from vega.trainer.spec import TrainingSpec
from vega.trainer.timing import Workload
from vega.users_code import is_built_in

_MODULES_BUILT = 8  # the most for one step; every built-in network is also checked without being built
_SCORED_BATCHES, _SCORED_ITEMS = 2, 32
_TRIED_IMAGES = 4  # to show that pretrained weights can be pruned; doing it well may take half a minute


def shape_of(data: Data) -> DataShape:
    """Return the shape of the data's inputs, and how many outputs a network needs for it."""
    inputs, targets = split_batch(make_loader(data.train, training=False).sample())
    outputs = data.num_classes
    if problem := data.plan.problem:
        outputs = problem.output_size(outputs, targets.numpy() if isinstance(targets, torch.Tensor) else None)
    categories = data.train.parts[0].source.categories
    return DataShape(input_shape=item_shape(inputs), num_classes=outputs, categories=categories)


def _data_facts(plan: TrainingSpec, cache: Cache, data: Data | None = None) -> DataFacts:
    """Return the data's shape and size, reading it only once for all trials with the same data settings."""
    splits, desc = plan.data.splits, plan.trial_config.desc or Node()
    deciding = [plan.data.source, plan.data.fitted, plan.settings.refit, plan.trains, plan.trial_config.role]
    deciding += [plan.data.is_pooled]
    deciding += [splits["train"].node.without("batch_size").plain(), splits["val"].arguments, splits["test"].arguments]
    # Pretrained weights bring the size of their images.
    deciding += [plan.model.pretrained, desc.plain() if desc["pretrained"].given else None]
    key = json.dumps(deciding, sort_keys=True, default=str)
    known = cache.data_facts
    if key not in known:
        with PrivateRandomness(0).active():
            data = data or plan.open_data(cache)
            used = plan.splits_of(data)
            known[key] = DataFacts(shape_of(data), {name: len(split) for name, split in used.items()})
    return known[key]


def workload_of(plan: TrainingSpec, cache: Cache) -> Workload:
    """Count a trial's batches, items and arithmetic, for a forecast."""
    facts, settings = _data_facts(plan, cache), plan.settings
    size, frozen = Measure(()), 0
    if plan.network is not None and is_described(plan.network):
        layers, size = describe_layers(plan.network, facts.shape)
        if (prefixes := plan.model.frozen_prefixes) is None:
            frozen = size.macs
        elif plan.model.freeze and facts.shape.input_shape:
            frozen = frozen_macs(layers, facts.shape.input_shape, prefixes)
    ranks = plan.distribution.size if plan.distribution else 1

    def batches_and_items(split: str, most: int | None) -> tuple[int, int]:
        loading = plan.data.splits[split].settings
        limit = most * loading.batch_size if most else sys.maxsize
        if split == "train":  # the limit is on each rank's training steps, but on all ranks' validation steps
            items = min(epoch_items(facts.samples[split], loading, True, ranks) // ranks, limit)
        else:
            items = math.ceil(min(facts.samples.get(split, 0), limit) / ranks)
        return math.ceil(items / loading.batch_size), items

    train_batches, train_items = batches_and_items("train", settings.max_train_steps)
    valid_batches, valid_items = batches_and_items("val", settings.max_valid_steps)
    scored_again = not plan.trains or (plan.trial_config.role is Role.SEARCH and bool(plan.evaluator_metrics))
    return Workload(
        epochs=settings.epochs if plan.trains else 0,
        folds=plan.folds,
        ranks=ranks,
        train_batches=train_batches,
        train_items=train_items,
        valid_batches=valid_batches,
        valid_items=valid_items,
        valid_interval=settings.valid_interval if settings.validates else 0,
        ending_items=facts.samples.get("test", 0) // ranks + (valid_items if scored_again else 0),
        layers=size.layers,
        parameters=size.parameters,
        macs=size.macs // size.views,
        activations=size.activations,
        frozen_part=frozen / max(size.macs, 1),
    )


def try_on_data(plan: TrainingSpec, diagnostics: Diagnostics, cache: Cache) -> DryRun:
    """Read the data, and try the schedule, the teacher, the network, the loss and the metrics on one batch."""
    # Callbacks and subclasses may bring their own model, batches or steps, which a dry run cannot try.
    standard = all(map(is_built_in, (plan.trainer.component, *plan.callbacks)))
    with PrivateRandomness(0).active(), diagnostics.blaming(plan.data.node):
        data = plan.open_data(cache)
        splits = plan.splits_of(data)
        batches = {name: _sample(split) for name, split in splits.items()}
        inputs, target = split_batch(batches["train"])
        facts = _data_facts(plan, cache, data)
        shape = facts.shape
        _compare_splits(data, splits, batches, diagnostics)
        for objection in splits["train"].parts[0].source.objections:
            diagnostics.error_unless_resuming(splits["train"].plan.node[objection.key], objection.reason)
        if plan.network is not None and is_described(plan.network) and splits["train"].parts[0].source.texts:
            reason = "gives token ids, which this network would take for quantities; use MiniLM or LinearModel"
            diagnostics.error(splits["train"].plan.node["text"], reason)
        _check_augmenting(plan, shape, inputs, diagnostics)
        _warn_of_seen_splits(plan, data, splits, diagnostics)
        dry_run = DryRun(
            samples=facts.samples,
            digests={f"{name} data": splits[name].parts[0].source.digest for name in splits},
            data_shape=shape.to_json(),
            preprocessing=data.preprocessing,
            lineage=after_training(plan.lineage, data, plan.joining(data)),
        )
        if plan.model.pretrained and not plan.trial_config.candidate.weights and (weights := plan.initial_weights):
            digest = cache.get(("digest", weights), lambda: file_digest(weights)[:16])
            dry_run.digests[f"pretrained weights {Path(plan.pretrained_source or '').name}"] = digest
        ranks = plan.distribution.size if plan.distribution else 1
        if len(splits["train"]) < ranks:
            reason = f"has {ranks} ranks, but only {len(splits['train'])} items to train on"
            diagnostics.error(plan.settings.distributed, reason)
        with diagnostics.blaming(plan.settings.lr_scheduler):
            _try_schedule(plan, len(make_loader(splits["train"], training=True, share=(0, ranks))))
        if (distill := plan.distillation) and Path(distill.teacher).is_file():  # else an earlier step is to write it
            with diagnostics.blaming(plan.settings.distill["teacher"]):
                key, own = ("tried teacher", distill.teacher, str(shape)), (shape, data.preprocessing)
                cache.get(key, lambda: Teacher(*distill.load_teacher(shape), *own).scores(inputs, None))
        if plan.network is not None:
            with dry_run.misfits.blaming(plan.network.node):
                trial_data = TrialData(
                    data, shape, batches["train"], torch.device("cpu"), seed=0, most_inputs=_TRIED_IMAGES
                )
                output = _try_network(plan, plan.network, trial_data, cache)
                if standard and output is not None:
                    _try_scoring(plan, data, shape.num_classes, output, target)
        return dry_run
    return DryRun()


def _sample(split: Split) -> object:
    with blame(split.plan.node):
        return make_loader(split, training=False).sample()


def _compare_splits(data: Data, splits: dict[str, Split], batches: dict[str, object], diagnostics: Diagnostics) -> None:
    shapes = {name: item_shape(split_batch(batch)[0]) for name, batch in batches.items()}
    is_cropped = getattr(data.plan.source, "scores_whole_images", False)
    for split in splits.values():
        for warning in split.warnings:
            if all(known.message != warning for known in diagnostics.problems):  # several steps read the same data
                diagnostics.warn(data.plan.node, warning)
    for name, shape in shapes.items():
        if is_cropped and shape and shapes["train"]:
            shape = (shape[0], *shapes["train"][1:])
        if shape and shapes["train"] and shape != shapes["train"]:
            message = f"{name} items are {show(shape)}, but training items are {show(shapes['train'])}"
            report = diagnostics.warn if shape[0] == shapes["train"][0] else diagnostics.error  # channels must agree
            report(splits[name].plan.node, message)
    if "val" in splits and data.plan.problem and data.plan.problem.target == "boxes":
        held_out = splits["val"].parts[0]
        if (flags := held_out.source.label_flags) is not None and not flags[held_out.indices].any():
            diagnostics.error(splits["val"].plan.node, "no validation image has an object, so none can be scored")
    train, test = (splits[name].parts[0].source if name in splits else None for name in ("train", "test"))
    if train is not None and test is not None and test is not train and hold_the_same(train, test):
        reason = 'its test split is its training split; if it has none, declare splits = ("train",)'
        diagnostics.error(data.plan.node, reason)


def _warn_of_seen_splits(plan: TrainingSpec, data: Data, splits: dict[str, Split], diagnostics: Diagnostics) -> None:
    for name, word in (("val", "validation"), ("test", "test")):
        if name in splits and has_seen(plan.lineage, data, name):
            is_search = plan.trial_config.role is Role.SEARCH
            result = "the search's scores will be too good" if is_search else f"this step gives no {word} scores"
            message = f"the weights to start from were refitted on the {word} items, so {result}"
            diagnostics.warn(data.plan.node, message)


def _check_augmenting(plan: TrainingSpec, shape: DataShape, inputs: object, diagnostics: Diagnostics) -> None:
    trainer = plan.trial_config.section["trainer"]
    if plan.settings.mixup and (shape.categories or not (torch.is_tensor(inputs) and inputs.is_floating_point())):
        reason = "blends inputs, so they must be one tensor of quantities, with no categories"
        diagnostics.error(trainer["mixup"], reason)
    if trainer["augment"].plain() and not (torch.is_tensor(inputs) and inputs.dim() == 4):
        diagnostics.error(trainer["augment"], "needs images, and this data has none")


class _OptimizerStandIn(torch.optim.Optimizer):
    """Stands in for an optimizer before torch's schedulers, since building a real one costs a second of imports."""

    def __init__(self, part: BoundComponent) -> None:
        self.defaults = {name: option.default for name, option in signature_of(part.component).options.items()}
        self.param_groups = [{**self.defaults, **part.arguments, "lr": 0.1}]

    def step(self, closure: object = None) -> None: ...  # type: ignore[override]


def _try_schedule(plan: TrainingSpec, batches: int) -> None:
    """Let the scheduler check its values, and check a fixed length, which would otherwise fail near the end."""
    part, settings = plan.schedule.part, plan.settings
    if part is None or not plan.trains:
        return
    if not all(own.component.__module__.startswith("torch.") for own in (part, plan.optimizer)):
        return
    steps = -(-min(batches, settings.max_train_steps or batches) // settings.grad_accumulation)
    scheduler = plan.schedule.build_scheduler(_OptimizerStandIn(plan.optimizer), settings.epochs, steps)
    needed = plan.schedule.length(settings.epochs, steps)
    if (given := getattr(scheduler, "total_steps", needed)) < needed:
        raise ValueError(f"the schedule has {given} steps, but training takes {needed}; leave its length out")


def _try_network(plan: TrainingSpec, network: NetworkSpec, data: TrialData, cache: Cache) -> object:
    """Try the network and its initial weights on a batch. Return its output, or None if the step has built enough."""
    shape, batch = data.shape, data.sample
    inputs, earlier = data.sample_inputs, plan.trial_config.candidate.trained_on
    # A file that is missing now was reported already, or an earlier step is still to write it.
    weights = plan.initial_weights if plan.initial_weights and plan.initial_weights.is_file() else None
    reshaped = earlier is not None and earlier != shape.to_json() and plan.settings.load_weights_file
    output = None
    if is_described(network):
        output = torch.zeros(batch_length(batch), *describe_layers(network, shape)[1].shape)
        if not (weights or reshaped or plan.model.freeze or plan.settings.calibrate):
            return output
    remaining = cache.get(("modules built", str(plan.trial_config.section.origin)), lambda: iter(range(_MODULES_BUILT)))
    if next(remaining, None) is None:
        return output
    module = plan.cpu_module(network, shape, inputs)
    with evaluating(module):
        output = call(module, inputs)
    with blame(plan.trial_config.section["model"]):
        plan.prepare(module, weights, data)
    if plan.settings.calibrate and trained_problem(plan.data.problem, None, shape.num_classes).target != "quantity":
        with blame(plan.trial_config.section["trainer"]["calibrate"]):
            output_weights(module, inputs)
    if reshaped and earlier and not weights:
        before = plan.cpu_module(network, DataShape.from_json(earlier))
        if reason := mismatch(module.state_dict(), before.state_dict(), plan.model.head_prefixes):
            advice = "set pipe_step.load_weights: false, or name the layers to leave out in model.head"
            message = f"the earlier step's weights will not fit this data: {reason}; {advice}"
            raise config_error(plan.data.node.origin, message)
    return output


def _try_scoring(plan: TrainingSpec, data: Data, size: int | None, output: object, target: object) -> None:
    is_ours = plan.loss.component.__module__.startswith(("torch.", "vega."))  # a user's loss may read any output
    if is_ours and isinstance(output, Mapping) and not plan.reads_dict_outputs:
        raise TypeError("the network returns a dict; on this back end, return a tensor or a tuple that begins with one")
    scores = main_tensor(output) if is_ours else output
    has_one_value = isinstance(target, torch.Tensor) and target.dim() == 1
    if isinstance(scores, torch.Tensor) and size and (data.plan.problem or has_one_value):
        trained_problem(data.plan.problem, None, size).check_outputs(scores.shape[1:], size)
    with blame(plan.loss.node):
        compute_loss(plan.cpu_loss(data), output, target)
    for part in plan.metric_parts + plan.evaluator_metrics:
        with blame(part.node):
            metric = part.build()
            metric.reset()
            metric(output, target)


def measure_untrained(plan: TrainingSpec, names: set[str], cache: Cache) -> Metrics:
    """Measure an untrained network: return at least the size, latency and training-free scores that `names` lists."""
    if (network := plan.network) is None:
        raise InputError("the step describes no network")
    with PrivateRandomness(0).active():
        batches = cache.get((_SampleBatches, str(plan.data.node.plain())), lambda: _SampleBatches(plan, cache))
        if is_described(network) and not names & {LATENCY, DEVICE_LATENCY}:
            found = described_size(network, batches.shape, names)
        else:
            found = plan.measure_built(network, batches.shape, batches.timed, names, cache)
    return found | {name: _score(name, plan, network, batches) for name in sorted(score_names(names))}


def score_names(names: set[str]) -> set[str]:
    """Return the metric names that are training-free scores (zero-cost proxies)."""
    return names & set(ClassFactory.names(ClassType.SCORE))


class _SampleBatches:
    """The batches on which all of a step's candidates are measured."""

    def __init__(self, plan: TrainingSpec, cache: Cache) -> None:
        self._plan, self._data = plan, plan.open_data(cache)
        self.shape = shape_of(self._data)

    @cached_property
    def timed(self) -> object:
        return self._plan.timed_batch(make_loader(self._data.val, training=False))

    @cached_property
    def scored(self) -> list[tuple[Any, Any]]:
        loader = make_loader(self._data.train, training=True, seed=0)
        return [split_batch(first_items(batch, _SCORED_ITEMS)) for batch in itertools.islice(loader, _SCORED_BATCHES)]

    @cached_property
    def loss(self) -> object:
        return partial(compute_loss, self._plan.cpu_loss(self._data))


def _score(name: str, plan: TrainingSpec, network: NetworkSpec, batches: _SampleBatches) -> float:
    with PrivateRandomness(0).active():  # a separate block, so that reading batches cannot alter initial weights
        scored = batches.scored
    with PrivateRandomness(0).active(), torch.enable_grad():
        model = work_around_onednn(plan.cpu_module(network, batches.shape, scored[0][0]))
        value = float(ClassFactory.get_cls(ClassType.SCORE, name)(model, scored, batches.loss))
    if not math.isfinite(value):
        raise InputError(f"its {name} is {value}")
    return value
