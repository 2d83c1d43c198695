"""The plan of the one trial that runs a `SubnetworkSearch`: its check on the data, its timing run, and its start."""

import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

from vega.config.diagnostics import Diagnostics
from vega.config.limits import Limits
from vega.config.node import Node
from vega.datasets.loaders import make_loader
from vega.datasets.preprocessor import StoredPreprocessing
from vega.datasets.sources import RowSource
from vega.datasets.splits import Data
from vega.errors import InputError
from vega.execution.journal import DISCOVERED_KEY
from vega.inference.shipping import Shipment
from vega.nas.subnetworks.algorithm import TICKS, SubnetworkSearch
from vega.nas.subnetworks.search import FULL_WORK, Search
from vega.nas.subnetworks.space import STAND_IN, Space
from vega.networks.assembly import build_module
from vega.networks.layers import DataShape
from vega.networks.public_weights import fetch, origin_of
from vega.networks.published import PUBLISHED, BackboneName
from vega.networks.torch_folding import folded
from vega.networks.weights import snapshot_weights, write_tensors
from vega.problems.choice import trained_problem
from vega.registry.scope import current_scope
from vega.report.ranking import DeclaredDirections
from vega.search.setup import built_in_algorithm
from vega.storage.layout import weights_name
from vega.trainer import dry_run
from vega.trainer.cache import Cache
from vega.trainer.engines.torch.plan import TorchPlan
from vega.trainer.engines.torch.trainer import Trainer
from vega.trainer.fitted_to import fitted_to
from vega.trainer.job import Finished, JobContext
from vega.trainer.plan import DryRun, TrialPlan
from vega.trainer.trial_config import TrialConfig

_TIMED_IMAGES, _TIMINGS = 16, 3


class SubnetworkTrainer(Trainer):
    """Runs a whole `SubnetworkSearch` as one trial."""

    @classmethod
    def plan(cls, trial_config: TrialConfig, diagnostics: Diagnostics) -> TrialPlan | None:
        plan, algorithm = super().plan(trial_config, diagnostics), built_in_algorithm(trial_config.section)
        if isinstance(plan, TorchPlan) and isinstance(algorithm, SubnetworkSearch):
            return plan.extended(SubnetworkPlan, algorithm=algorithm)
        return None


@dataclass(frozen=True, kw_only=True)
class SubnetworkPlan(TorchPlan):
    """A checked `SubnetworkSearch`. Its `network` is only a stand-in for the one that it will find."""

    algorithm: SubnetworkSearch

    def metrics(self) -> DeclaredDirections:
        scores = self.new_metrics(with_evaluator=True).directions()
        return {**scores, "loss": "min"}

    def try_on_data(self, diagnostics: Diagnostics, cache: Cache) -> DryRun:
        node = self.trial_config.section["search_algorithm"]
        with diagnostics.blaming(self.data.node):
            _require_images(self.open_data(cache))
        if diagnostics.error_count:
            return DryRun()
        found = dry_run.try_on_data(self, diagnostics, cache)
        if found.data_shape is None:
            return found
        limits: Limits = current_scope().general.limits
        space = self._space(DataShape.from_json(found.data_shape), found.preprocessing, limits)
        if nearest := space.nearest_limits():
            wanted = " and ".join(f"{name} {value}" for name, value in nearest.items())
            diagnostics.error(node, f"no network meets the limits; the nearest that can be met is {wanted}")
            return found
        with diagnostics.blaming(node):
            self._files(node, diagnostics)
        return replace(found, digests=found.digests | ({"general.limits": str(limits.to_json())} if limits else {}))

    def _files(self, node: Node, diagnostics: Diagnostics) -> Mapping[BackboneName, Path]:
        """Return the public weights that can be had, and warn of any that cannot."""
        files, failure = fetch(self.algorithm.backbones)
        if failure and not files and self.algorithm.from_scratch is False:
            raise InputError(f"there are no pretrained weights, and `from_scratch` is false: {failure}")
        if failure:
            outcome = f"only {', '.join(files)} can be searched" if files else "the network will train from scratch"
            diagnostics.warn(node, f"pretrained weights are not cached and cannot be fetched, so {outcome}: {failure}")
        return files

    def _space(self, shape: DataShape, preprocessing: StoredPreprocessing, limits: Limits) -> Space:
        assert shape.input_shape is not None
        assert shape.num_classes is not None
        longest = max((origin_of(published) for published in PUBLISHED.values()), key=lambda origin: len(str(origin)))
        classes, raw_size = preprocessing.get("classes") or (), preprocessing.get("typical_size")
        shipment = Shipment(classes=classes, raw_size=raw_size, origin=longest)
        return Space(shape.input_shape[0], shape.num_classes, limits, shipment)

    def run(self, context: JobContext, seed: int, total_epochs: int) -> Finished:
        context.folder.mkdir(parents=True, exist_ok=True)
        with self.running(context):
            context.stopwatch.switch("data")
            data = self.open_data(context.cache)
            shape = dry_run.shape_of(data)
            context.stopwatch.switch("setup")
            problem = trained_problem(data.plan.problem, self.cpu_loss(data), shape.num_classes)
            facts = fitted_to(data, shape, problem, self.trial_config.desc)
            if context.job.probe:
                return Finished(self._time_stand_in(context, data, shape), facts)
            search = Search(
                plan=self,
                algorithm=self.algorithm,
                context=context,
                seed=seed,
                data=data,
                problem=problem,
                fitted_to=facts,
                space=self._space(shape, data.preprocessing, context.setup.general.limits),
                files=self._files(Node(), Diagnostics()),
            )
            discovered = search.run()
        return Finished(discovered[0].performance, facts, {DISCOVERED_KEY: [asdict(each) for each in discovered]})

    def _time_stand_in(self, context: JobContext, data: Data, shape: DataShape) -> dict[str, float]:
        """Time a few forward passes, and record what the whole search would take at that speed, for a forecast."""
        assert self.network is not None
        device, stopwatch = self.loader_device(context), context.stopwatch
        module = build_module(self.network, shape)
        write_tensors(context.folder / weights_name(context.job.trial), snapshot_weights(module))
        inputs, targets = make_loader(data.train, training=False).sample(_TIMED_IMAGES)
        quick, seconds = folded(module.to(device)), []
        with torch.no_grad():
            for _ in range(_TIMINGS):
                begun = time.monotonic()
                outputs = quick(inputs.to(device, memory_format=torch.channels_last)).cpu()
                seconds.append(time.monotonic() - begun)
        stopwatch.switch("train", lap=True)
        stopwatch.move(min(seconds) / (STAND_IN.work * len(inputs)) * FULL_WORK / TICKS, None, "train")
        stopwatch.switch("ending")
        metrics = self.new_metrics(with_evaluator=True)
        metrics(outputs, targets)
        return dict.fromkeys(metrics.results, 0.0) | {"loss": 0.0}


def _require_images(data: Data) -> None:
    source = data.train.parts[0].source
    first = source.read(torch.arange(1)) if isinstance(source, RowSource) else None
    if first is None or first.dim() != 4 or first.dtype != torch.uint8:
        kinds = "ClassificationDataset, ImageTable or a built-in data set of images"
        raise InputError(f"SubnetworkSearch reads the images itself, so it needs {kinds}")
