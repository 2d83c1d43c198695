"""What the trainers of DARTS and of supernets have in common.

Fitting a network's running statistics to weights that were not trained in it.
"""

import itertools
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import nn

from vega.config.diagnostics import Diagnostics, raising
from vega.config.quota import read_quota
from vega.datasets.loaders import make_loader
from vega.execution.journal import DISCOVERED_KEY, DiscoveredCandidate
from vega.nas.one_shot import SEARCHED_KEY
from vega.networks.assembly import build_module, call
from vega.networks.quantization import InputQuantizer
from vega.networks.spec import NetworkSpec, plan_network
from vega.networks.weights import is_frozen_norm
from vega.report.ranking import DeclaredDirections
from vega.report.records import Metrics
from vega.search.space import Sample
from vega.search.strategy import SearchProblem
from vega.steps.search.screening import QuotaFilter, SampledNetworks
from vega.steps.search.setup import read_search
from vega.trainer.batches import split_batch
from vega.trainer.cache import Cache
from vega.trainer.engines.torch.trainer import Trainer
from vega.trainer.job import Finished
from vega.trainer.latency import LATENCY, TIMED_ON_KEY
from vega.trainer.network_plan import NetworkPlan
from vega.trainer.plan import TrialPlan
from vega.trainer.timing import Workload
from vega.trainer.trial_config import TrialConfig

_ITEMS = 512
_UNSUITED = {"trainer": ("distributed", "mesh"), "model": ("pretrained", "pretrained_model_file", "freeze")}


def calibration_batches(trainer: Any, count: int | None = None) -> list[Any]:
    """Return training batches that are the same for every trial."""
    loader = make_loader(trainer._data.train, training=True, seed=0, device=trainer.device)
    count = count or -(-_ITEMS // loader.batch_size)
    return [trainer.make_batch(batch) for batch in itertools.islice(loader, count)]


def calibrate(module: nn.Module, batches: Iterable[Any]) -> None:
    """Dropout stays off, as it will be when the statistics are used."""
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


@dataclass(frozen=True, kw_only=True)
class SharingPlan(NetworkPlan):
    """Its `network` is one that could be handed on, and `searched` the one that it trains."""

    searched: NetworkSpec | None

    def metrics(self) -> DeclaredDirections:
        return {name: way for name, way in super().metrics().items() if name != "train_loss"}  # a find has none

    def workload(self, cache: Cache) -> Workload:
        return NetworkPlan.workload(replace(self, network=self.searched), cache)


class SharingTrainer(Trainer):
    """Keeps its last epoch, and ends with the networks that it has found."""

    _plan: SharingPlan

    @classmethod
    def plan(cls, trial_config: TrialConfig, diagnostics: Diagnostics) -> TrialPlan | None:
        section = trial_config.section
        for node in (section[part][key] for part, keys in _UNSUITED.items() for key in keys):
            if node.plain():
                diagnostics.error(node, "cannot go with a search that shares weights")
        if not isinstance(plan := super().plan(trial_config, diagnostics), NetworkPlan):
            return None
        if plan.folds > 1 or not plan.trains:
            diagnostics.error(section["trainer"], "a search that shares weights needs one training, without `folds`")
        searched = plan_network(section[SEARCHED_KEY], Diagnostics()) if section[SEARCHED_KEY].given else None
        return plan.extended(SharingPlan, searched=searched)

    def __init__(self, model: Any = None, id: Any = None, hps: Any = None, model_desc: Any = None) -> None:
        super().__init__(model, id, hps, model_desc)
        setup, section = self._context.setup, self._context.setup.section
        with raising() as diagnostics:
            search, self._quota = read_search(section, diagnostics)[0], read_quota(setup.general.quota, diagnostics)
        assert search is not None
        self._search, self._handed_on = search, SampledNetworks(section, self._shape)
        problem = SearchProblem(
            space=search.space,
            objectives=setup.objectives,
            seed=self.seed,
            constraints=search.constraints,
            initial=search.initial,
            admits=QuotaFilter(self._quota, section, self._context.cache).admits,
        )
        self._problem = self._handed_on.posed(problem)

    @property
    def _epoch(self) -> int:
        return len(self._history)

    def _copy_weights(self) -> None:
        """No epoch is the best, since a lucky score of one network says nothing of the others."""

    @staticmethod
    def _blueprint(networks: SampledNetworks, sample: Sample) -> NetworkSpec:
        with raising() as diagnostics:
            spec = networks.spec(sample, diagnostics)
        assert spec is not None
        return spec

    def _built(self, networks: SampledNetworks, sample: Sample) -> tuple[nn.Module, NetworkSpec]:
        spec = self._blueprint(networks, sample)
        return build_module(spec, self._shape).to(self.device), spec

    @contextmanager
    def _standing_in(self, module: nn.Module, spec: NetworkSpec) -> Iterator[None]:
        """Let one network be scored and measured as if this trainer had trained it."""
        own = self.model, self._described, self._plan
        self.model, self._described, self._plan = module, module, replace(self._plan, network=spec)
        try:
            yield
        finally:
            self.model, self._described, self._plan = own

    def _costs_of(self, module: nn.Module, spec: NetworkSpec) -> Metrics:
        with self._standing_in(module, spec):
            return self._measure_costs()[0]

    def _conclude(self) -> Finished:
        discovered, notes = self._finds()
        if LATENCY in discovered[0].performance:
            notes[TIMED_ON_KEY] = self._plan.host.latency_device
        return Finished(
            discovered[0].performance,
            self._fitted_to(),
            notes | {DISCOVERED_KEY: [asdict(find) for find in discovered]},
        )

    @abstractmethod
    def _finds(self) -> tuple[list[DiscoveredCandidate], dict[str, Any]]:
        """Return the networks, best first, and notes for the record."""
