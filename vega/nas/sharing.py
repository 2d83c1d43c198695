"""The base classes of the DARTS and supernet trainers, and batch-norm recalibration for inherited weights."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace

import torch
from torch import nn

from vega.config.diagnostics import Diagnostics, raising
from vega.config.quota import read_quota
from vega.datasets.loaders import make_loader
from vega.execution.journal import DISCOVERED_KEY, DiscoveredCandidate
from vega.nas.one_shot import SEARCHED_KEY
from vega.networks.assembly import build_module, call
from vega.networks.quantization import InputQuantizer
from vega.networks.spec import NetworkSpec, plan_network, require_network
from vega.networks.weights import is_frozen_norm
from vega.report.ranking import DeclaredDirections
from vega.report.records import Metrics
from vega.search.setup import read_search
from vega.search.space import Sample
from vega.search.strategy import SearchProblem
from vega.steps.screening import QuotaFilter, SampledNetworks
from vega.trainer.batches import split_batch
from vega.trainer.cache import Cache
from vega.trainer.callbacks import CallbackList
from vega.trainer.engines.torch.engine import TorchEngine
from vega.trainer.engines.torch.plan import TorchPlan
from vega.trainer.engines.torch.trainer import Trainer
from vega.trainer.fitted_to import fitted_to
from vega.trainer.job import Finished
from vega.trainer.latency import LATENCY, TIMED_ON_KEY
from vega.trainer.learner import Learner
from vega.trainer.plan import TrialPlan
from vega.trainer.spec import TrainingSpec
from vega.trainer.state import Assignment
from vega.trainer.timing import Workload
from vega.trainer.trial_config import TrialConfig

_CALIBRATION_ITEMS = 512
_UNSUITED = {"trainer": ("distributed", "mesh", "compile"), "model": ("pretrained", "pretrained_model_file", "freeze")}


@dataclass(frozen=True, kw_only=True)
class SharingPlan(TorchPlan):
    """The plan of a weight-sharing search, which trains `searched`. Its `network` is only one sample of the space."""

    searched: NetworkSpec | None

    def metrics(self) -> DeclaredDirections:
        # A discovered network has had no training of its own.
        return {name: direction for name, direction in super().metrics().items() if name != "train_loss"}

    def workload(self, cache: Cache) -> Workload:
        return TorchPlan.workload(replace(self, network=self.searched), cache)


class SharingTrainer(Trainer):
    """The base of the trainers that run a whole search as one trial, with a `SharingLearner`."""

    @classmethod
    def plan(cls, trial_config: TrialConfig, diagnostics: Diagnostics) -> TrialPlan | None:
        section = trial_config.section
        for node in (section[part][key] for part, keys in _UNSUITED.items() for key in keys):
            if node.plain():
                diagnostics.error(node, "cannot go with a search that shares weights")
        if not isinstance(plan := super().plan(trial_config, diagnostics), TorchPlan):
            return None
        if plan.folds > 1 or not plan.trains:
            diagnostics.error(section["trainer"], "a search that shares weights needs one training, without `folds`")
        searched = plan_network(section[SEARCHED_KEY], Diagnostics()) if section[SEARCHED_KEY].given else None
        return plan.extended(SharingPlan, searched=searched)


class SharingLearner(Learner):
    """Trains weights that many networks share, and concludes with the networks that it has discovered."""

    plan: SharingPlan
    engine: TorchEngine

    def __init__(self, assignment: Assignment[TrainingSpec], callbacks: CallbackList) -> None:
        super().__init__(assignment, callbacks)
        setup, section = self.context.setup, self.context.setup.section
        with raising() as diagnostics:
            search = read_search(section, diagnostics)[0]
            self._quota = read_quota(setup.general.quota, diagnostics)
        assert search is not None
        self._search = search
        self._full_size = SampledNetworks(section, self.data.shape)  # as the next step trains them
        problem = SearchProblem(
            space=search.space,
            objectives=setup.objectives,
            seed=self.assignment.seed,
            constraints=search.constraints,
            initial=search.initial,
            admits=QuotaFilter(self._quota, section, self.context.cache).admits,
        )
        self._problem = self._full_size.posed(problem)

    @property
    def _epoch(self) -> int:
        return len(self.state.history)

    def copy_weights(self) -> None:
        """Keep no best epoch, since a lucky score of one network says nothing about the others."""

    def _build(self, networks: SampledNetworks, sample: Sample) -> tuple[nn.Module, NetworkSpec]:
        spec = require_network(networks.desc(sample))
        return build_module(spec, self.data.shape).to(self.engine.device), spec

    @contextmanager
    def _standing_in(self, module: nn.Module, spec: NetworkSpec) -> Iterator[None]:
        """Within the block, swap `module` in as the engine's model, so that a candidate can be scored and measured."""
        engine = self.engine
        own = self.plan, engine.model, engine.built
        self.plan = replace(self.plan, network=spec)
        engine.model, engine.built = module, (module, spec)
        try:
            yield
        finally:
            self.plan, engine.model, engine.built = own

    def _costs_of(self, module: nn.Module, spec: NetworkSpec) -> Metrics:
        with self._standing_in(module, spec):
            return self.measure_costs()[0]

    def conclude(self) -> Finished:
        discovered, notes = self._discover()
        if LATENCY in discovered[0].performance:
            notes[TIMED_ON_KEY] = self.plan.host.latency_device
        notes[DISCOVERED_KEY] = [asdict(candidate) for candidate in discovered]
        fitted = fitted_to(self.data.splits, self.data.shape, self.engine.problem, self.plan.trial_config.desc)
        return Finished(discovered[0].performance, fitted, notes)

    @abstractmethod
    def _discover(self) -> tuple[list[DiscoveredCandidate], dict[str, object]]:
        """Return the discovered networks with the best one first, and notes for the trial's record."""


def calibration_batches(learner: Learner, count: int | None = None) -> list[object]:
    """Return training batches for recalibrating batch norms or ranking channels. Every trial gets the same ones."""
    loader = make_loader(learner.data.splits.train, training=True, seed=0, device=learner.data.device)
    count = count or math.ceil(_CALIBRATION_ITEMS / loader.batch_size)
    return [learner.steps.make_batch(batch) for batch in itertools.islice(loader, count)]


def calibrate(module: nn.Module, batches: Iterable[object]) -> None:
    """Recompute the running statistics of batch norms and input quantizers on `batches`, with dropout off."""
    norms = {part: part.momentum for part in module.modules() if isinstance(part, nn.modules.batchnorm._BatchNorm)}
    module.eval()
    for part in module.modules():
        if isinstance(part, nn.modules.batchnorm._BatchNorm | InputQuantizer) and not is_frozen_norm(part):
            part.train().reset_running_stats()
    for norm in norms:
        norm.momentum = None  # a plain mean
    with torch.no_grad():
        for batch in batches:
            call(module, split_batch(batch)[0])
    for norm, momentum in norms.items():
        norm.momentum = momentum
    module.eval()
