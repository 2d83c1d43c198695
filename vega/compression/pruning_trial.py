"""The one trial in which PruneEA searches a user's own module: its check, its timing run, and its results."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from vega.compression.algorithms import KEPT_LAYERS_KEY, TICKS, WHOLE_KEY, ModulePruning
from vega.compression.pruner import Pruner
from vega.compression.pruning_search import PruningSearch
from vega.compression.shipped import Measured, ShippedCosts
from vega.config.diagnostics import Diagnostics
from vega.config.limits import Limits
from vega.config.node import Node
from vega.config.quota import read_quota
from vega.datasets.loaders import make_loader
from vega.datasets.tensors import to_device
from vega.errors import InputError, TrialFailed, describe_with_place
from vega.execution.journal import DISCOVERED_KEY, FINDINGS_KEY, DiscoveredCandidate, candidate_weights_name
from vega.inference.export_folder import FORM_KEY
from vega.inference.shipping import FORMS
from vega.networks.spec import RECORD_KEY, Compressed, PruningRecord, brings_weights, is_quantized
from vega.networks.weights import snapshot_weights, write_tensors
from vega.problems.choice import trained_problem
from vega.registry.scope import current_scope
from vega.report.ranking import DeclaredDirections
from vega.search.setup import built_in_algorithm
from vega.seeding import PrivateRandomness, seed_globals
from vega.steps.shipping import NOISY_LATENCY
from vega.storage.layout import weights_name
from vega.storage.plain_data import plain
from vega.trainer import dry_run
from vega.trainer.batches import split_batch
from vega.trainer.cache import Cache
from vega.trainer.engines.torch.plan import TorchPlan
from vega.trainer.engines.torch.trainer import Trainer
from vega.trainer.evaluator import FILE_METRICS, SIZE_METRICS
from vega.trainer.fitted_to import fitted_to
from vega.trainer.job import Finished, JobContext
from vega.trainer.plan import DryRun, TrialPlan
from vega.trainer.trial_config import TrialConfig

_FULL_PASSES, _FULL_FILES_SECONDS = 12_000, 40.0  # of a search that no budget shortens, roughly
_LIGHT_DISTORTION, _MOST_LR_FACTOR = 0.2, 10.0
_NAMES_SHOWN = 4


class PruningTrainer(Trainer):
    """Runs a whole pruning of a user's module as one trial."""

    @classmethod
    def plan(cls, trial_config: TrialConfig, diagnostics: Diagnostics) -> TrialPlan | None:
        plan, algorithm = super().plan(trial_config, diagnostics), built_in_algorithm(trial_config.section)
        if isinstance(plan, TorchPlan) and isinstance(algorithm, ModulePruning):
            return plan.extended(PruningPlan, algorithm=algorithm)
        return plan


@dataclass(frozen=True, kw_only=True)
class PruningPlan(TorchPlan):
    """A checked pruning of a user's module."""

    algorithm: ModulePruning

    def metrics(self) -> DeclaredDirections:
        scores = self.new_metrics(with_evaluator=True).directions()
        return {**scores, **dict.fromkeys((*SIZE_METRICS, *FILE_METRICS), "min")}

    def try_on_data(self, diagnostics: Diagnostics, cache: Cache) -> DryRun:
        found, general = dry_run.try_on_data(self, diagnostics, cache), current_scope().general
        if found.data_shape is None or found.misfits.error_count or diagnostics.error_count or self.network is None:
            return found
        if read_quota(general.quota, Diagnostics()).screens_networks:
            diagnostics.error(general.quota, "cannot steer the pruning of your own module; use general.limits")
        if is_quantized(self.network):
            diagnostics.error(self.network.node, "has bit widths; prune it first, and search those afterwards")
        with PrivateRandomness(0).active(), diagnostics.blaming(self.trial_config.section["search_algorithm"]):
            self._require_reachable(*self._open(cache, torch.device("cpu"))[:2], general.limits)
        limits = {"general.limits": str(general.limits.to_json())} if general.limits else {}
        return replace(found, digests=found.digests | limits)

    def _open(self, cache: Cache, device: torch.device) -> tuple[Pruner, ShippedCosts, dict[str, Any]]:
        """Build the network with its weights, if those exist yet, and find what can be cut out of it."""
        assert self.network is not None
        data = self.open_data(cache)
        shape, inputs = dry_run.shape_of(data), split_batch(make_loader(data.train, training=False).sample())[0]
        module, weights = self.cpu_module(self.network, shape, inputs), self.initial_weights
        replace(self, model=replace(self.model, freeze=False)).prepare(
            module, weights if weights and weights.is_file() else None
        )
        try:
            pruner = Pruner(module.to(device), to_device(inputs, device))
        except Exception as error:
            raise InputError(f"the network cannot be traced for pruning: {describe_with_place(error)}") from error
        problem = trained_problem(data.plan.problem, self.cpu_loss(data), shape.num_classes)
        facts = fitted_to(data, shape, problem, self.trial_config.desc) | dict(self.lineage)
        return pruner, ShippedCosts(self, data, pruner, problem, facts), facts

    def _require_reachable(self, pruner: Pruner, shipped: ShippedCosts, limits: Limits) -> None:
        """Raise InputError if the network cannot be exported, or if not even all cuts together would be enough."""
        whole, least = (pruner.costs(each) for each in (pruner.whole, pruner.smallest))
        if (ratio := self.algorithm.macs_ratio) and least["macs"] > ratio * whole["macs"]:
            reach = f"the least is {least['macs'] / whole['macs']:.3g}"
            raise InputError(
                "; ".join([f"the target of {ratio:g} is out of reach: {reach}", *_kept_lines(pruner.kept)])
            )
        files = shipped.files(pruner.smallest)
        size = min(map(files.size, FORMS)) if limits.size else None
        latency = min(map(files.latency, FORMS)) if limits.latency else None
        is_slow = latency and limits.latency and latency > limits.latency * NOISY_LATENCY
        if over := limits.exceeded(least["parameters"], size, latency if is_slow else None):
            refusal = f"no pruning meets the limits: at the least, the network has {'; '.join(over)}"
            raise InputError("; ".join([refusal, *_kept_lines(pruner.kept)]))

    def run(self, context: JobContext, seed: int, total_epochs: int) -> Finished:
        context.folder.mkdir(parents=True, exist_ok=True)
        if self.initial_weights is None and not brings_weights(self.trial_config.desc or Node()):
            raise TrialFailed("the model to prune has no weights")
        with self.running(context):
            seed_globals(seed)
            pruner, shipped, facts = context.cache.get(
                (Pruner, self.initial_weights), lambda: self._open(context.cache, self.loader_device(context))
            )
            context.stopwatch.switch("train", lap=bool(context.job.probe))
            if context.job.probe:
                return Finished(self._forecast(context, pruner, shipped), facts)
            limits = context.setup.general.limits
            search = PruningSearch(
                algorithm=self.algorithm, limits=limits, pruner=pruner, shipped=shipped, context=context, seed=seed
            )
            files = shipped.files(pruner.whole)
            whole = {"file_bytes": files.size("float32"), "file_latency": files.latency("float32")}
            measured = search.run()
        context.stopwatch.switch("ending")
        has_target = bool(limits or self.algorithm.macs_ratio)
        found = [
            self._discovered(context, pruner, each, place, is_stopped=has_target and place > 0)
            for place, each in enumerate(measured)
        ]
        findings = [*_kept_lines(pruner.kept), *search.findings]
        found[0].extras.update({FINDINGS_KEY: findings, KEPT_LAYERS_KEY: pruner.kept, WHOLE_KEY: whole})
        return Finished(found[0].performance, facts, {DISCOVERED_KEY: [asdict(each) for each in found]})

    def _forecast(self, context: JobContext, pruner: Pruner, shipped: ShippedCosts) -> dict[str, float]:
        """Record what the whole search would take at the speed of one pass, and leave the network as it is."""
        context.stopwatch.move((shipped.pass_seconds * _FULL_PASSES + _FULL_FILES_SECONDS) / TICKS, None, "train")
        context.stopwatch.switch("ending")
        write_tensors(context.folder / weights_name(context.job.trial), snapshot_weights(pruner.module))
        return dict.fromkeys([*self.metrics(), *context.setup.objectives], 0.0)

    def _discovered(
        self, context: JobContext, pruner: Pruner, measured: Measured, place: int, is_stopped: bool
    ) -> DiscoveredCandidate:
        assert self.trial_config.desc is not None
        earlier = self.network.how.pruning_record if isinstance(self.network, Compressed) else PruningRecord()
        record, weights = pruner.record(measured.selection, earlier), None
        if not is_stopped:
            weights = candidate_weights_name(place)
            write_tensors(context.folder / weights, snapshot_weights(pruner.cut(measured.selection)))
        return DiscoveredCandidate(
            hps=_tuning_for(measured.distortion) if self.algorithm.plans_tuning else {},
            desc=self.trial_config.desc.plain() | ({RECORD_KEY: plain(asdict(record))} if record else {}),
            performance=measured.performance,
            weights=weights,
            extras={FORM_KEY: measured.form},
            is_stopped=is_stopped,
        )


def _tuning_for(distortion: float) -> dict[str, object]:
    """Return how to fine-tune a pruned network. A light pruning is only mended, and a heavy one must learn anew."""
    if not distortion:
        return {"trainer.with_train": False}
    factor = round(min(max(distortion / _LIGHT_DISTORTION, 1) ** 2, _MOST_LR_FACTOR), 1)
    return {"trainer.lr_factor": factor, "trainer.keep_norm_statistics": distortion < 1.5 * _LIGHT_DISTORTION}


def _kept_lines(kept: Mapping[str, str]) -> list[str]:
    """Name the layers that cannot be cut, with a line for each reason."""
    by_reason = defaultdict(list)
    for name, reason in kept.items():
        by_reason[reason].append(name)
    lines = []
    for reason, names in by_reason.items():
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        lines.append(f"not narrowed, since {reason}: {', '.join(names[:_NAMES_SHOWN])}{more}")
    return lines
