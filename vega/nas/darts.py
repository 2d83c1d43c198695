"""DARTS: training a mixed network's weights and its architecture weights in turn (Liu, Simonyan and Yang, 2019)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from vega.config.diagnostics import Diagnostics
from vega.config.node import Node
from vega.errors import TrialFailed
from vega.execution.journal import DiscoveredCandidate
from vega.nas.one_shot import SEARCHED_KEY, DifferentialAlgorithm, Weighting, count_skips, relax
from vega.nas.sharing import SharingLearner, SharingPlan, SharingTrainer
from vega.networks.assembly import build_module, call, evaluating
from vega.networks.layers import DataShape
from vega.networks.spec import plan_network
from vega.networks.torch_builder import DropPath, Mixture
from vega.search.space import MAX_DRAWS, Sample
from vega.seeding import PrivateRandomness, derive_seed, seed_globals
from vega.trainer.batches import split_batch
from vega.trainer.cache import Cache
from vega.trainer.callbacks import Callback, CallbackList, Logs
from vega.trainer.parts import BoundComponent, build_optimizer, plan_optimizer
from vega.trainer.plan import DryRun, TrialPlan
from vega.trainer.spec import TrainingSpec
from vega.trainer.state import Assignment, Stateful
from vega.trainer.trial_config import TrialConfig

_USUAL_OPTIMIZER = {"lr": 3e-3, "betas": [0.5, 0.999], "weight_decay": 1e-3}
_NUDGE = 0.01  # how far the weights are moved for the finite difference


@dataclass(frozen=True, kw_only=True)
class _DartsPlan(SharingPlan):
    """The plan of a DARTS search, with the optimizer of its architecture weights (the "weighting")."""

    weighting_optimizer: BoundComponent

    def try_on_data(self, diagnostics: Diagnostics, cache: Cache) -> DryRun:
        dry_run = super().try_on_data(diagnostics, cache)
        desc = self.trial_config.section[SEARCHED_KEY]

        def try_mixed_network(shape: DataShape) -> None:
            with diagnostics.blaming(desc), PrivateRandomness(0).active():
                if spec := plan_network(desc, diagnostics):
                    with evaluating(module := build_module(spec, shape)):
                        if shape.input_shape:
                            call(module, torch.zeros(2, *shape.input_shape))

        if desc.given and (shape := dry_run.data_shape):  # only once: all trials train the same mixed network
            cache.get(("mixed", str(desc.origin)), lambda: try_mixed_network(DataShape.from_json(shape)))
        return dry_run


class _DartsLearner(SharingLearner):
    """Updates the architecture weights on a validation batch before each training step of the network weights."""

    plan: _DartsPlan

    def __init__(self, assignment: Assignment[TrainingSpec], callbacks: CallbackList) -> None:
        super().__init__(assignment, callbacks)
        assert isinstance(self._search.algorithm, DifferentialAlgorithm)
        self._algorithm = self._search.algorithm
        assert self.plan.searched is not None
        seed_globals(derive_seed(self.assignment.seed, "model"))
        self.engine.model = build_module(self.plan.searched, self.data.shape)
        self._mixtures = [part for part in self.engine.model.modules() if isinstance(part, Mixture)]
        self._names = {mixture.key: mixture.names for mixture in self._mixtures}
        logits = nn.ParameterList(1e-3 * torch.randn(len(names)) for names in self._names.values())
        self._logits = logits.to(self.engine.device)
        self._weighting_optimizer = build_optimizer(self.plan.weighting_optimizer, self._logits)
        self._held_out: Iterator[object] = iter(())

    def stateful(self) -> dict[str, Stateful]:
        return super().stateful() | {"weighting": self._logits, "weighting_optimizer": self._weighting_optimizer}

    def begin_epoch(self, epoch: int) -> None:
        self._held_out = self._held_out_batches(epoch)

    def _held_out_batches(self, epoch: int) -> Iterator[object]:
        loader = self.training_loader(self.data.splits.val)
        count = self.loaders.batches("train")
        for turn in range(count):
            loader.set_epoch(epoch * count + turn)
            yield from map(self.engine.make_batch, loader)

    def train_batch(self, raw: object, index: int, count: int) -> float | Tensor:
        position = self._epoch + index / count + self.assignment.pacer.skipped
        progress = min(1.0, position / self.assignment.schedule_epochs)
        for mixture in self._mixtures:
            mixture.bypass = (1 - progress) * self._algorithm.fading_shortcut
        if self._learns_weighting(progress, index):
            held_out = next(self._held_out)
            if self._algorithm.second_order:
                grads = self._unrolled(self.engine.make_batch(raw), held_out)
            else:
                grads = self._gradients(held_out, list(self._logits))
            for logits, grad in zip(self._logits, grads, strict=True):
                logits.grad = grad
            self._weighting_optimizer.step()
        with torch.no_grad():
            self._apply_weighting()
        return super().train_batch(raw, index, count)

    def _learns_weighting(self, progress: float, index: int) -> bool:
        warm_up = self._algorithm.warm_up
        if self.context.job.probe:  # a timing run needs steps with and without an update, in their real proportion
            return int((index + 1) * warm_up) == int(index * warm_up)
        return progress >= warm_up

    def _apply_weighting(self) -> None:
        shares = dict(zip(self._names, (logits.softmax(0) for logits in self._logits), strict=True))
        for mixture in self._mixtures:
            mixture.shares = shares[mixture.key]

    def _gradients(self, batch: object, of: Sequence[Tensor]) -> Sequence[Tensor]:
        self._apply_weighting()
        inputs, target = split_batch(batch)
        loss = self.engine.loss_of(self.engine.forward(inputs), target)
        return torch.autograd.grad(loss, of, materialize_grads=True)

    def _unrolled(self, batch: object, held_out: object) -> Sequence[Tensor]:
        """Return second-order DARTS's architecture gradient: of the validation loss after one unrolled weight step."""
        logits, group = list(self._logits), self.engine.optimizer.param_groups[0]
        weights = [weight for weight in self.engine.model.parameters() if weight.requires_grad]
        rate = group["lr"]
        starts = [weight.detach().clone() for weight in weights]

        def move_by(length: float | Tensor, directions: Sequence[Tensor]) -> None:
            for weight, start, direction in zip(weights, starts, directions, strict=True):
                weight.data.copy_(start + length * direction)

        decay, momentum, state = group.get("weight_decay", 0), group.get("momentum", 0), self.engine.optimizer.state
        steps = [
            grad + decay * start + momentum * state.get(weight, {}).get("momentum_buffer", 0)
            for weight, start, grad in zip(weights, starts, self._gradients(batch, weights), strict=True)
        ]
        move_by(-rate, steps)
        grads = self._gradients(held_out, logits + weights)
        direct, directions = grads[: len(logits)], grads[len(logits) :]
        nudge = _NUDGE / torch.stack([direction.norm() for direction in directions]).norm().clamp_min(1e-12)
        sides = []
        for sign in (1, -1):
            move_by(sign * nudge, directions)
            sides.append(self._gradients(batch, logits))
        move_by(0.0, directions)
        return [own - rate * (up - down) / (2 * nudge) for own, up, down in zip(direct, *sides, strict=True)]

    def _discover(self) -> tuple[list[DiscoveredCandidate], dict[str, object]]:
        """Return the discretized network, with the mixed network's validation scores and its own size and latency."""
        sample = self._strongest_allowed()
        performance = dict(self.state.performance or {}) | self._costs_of(*self._build(self._full_size, sample))
        shares = {key: {name: round(share, 4) for name, share in own.items()} for key, own in self._weighting().items()}
        return [DiscoveredCandidate(sample, performance)], {"weighting": shares}

    def _weighting(self, noise: float = 0.0) -> Weighting:
        """Return each edge's softmax over its operations, after adding noise of `noise` times the logits' spread."""
        logits = {key: own.detach().cpu() for key, own in zip(self._names, self._logits, strict=True)}
        spread = noise * float(torch.cat([own - own.mean() for own in logits.values()]).square().mean().sqrt())
        shares = {key: (own + spread * torch.randn_like(own)).softmax(0).tolist() for key, own in logits.items()}
        return {key: dict(zip(names, shares[key], strict=True)) for key, names in self._names.items()}

    def _strongest_allowed(self) -> Sample:
        """Discretize the architecture weights, adding ever more noise until the result meets the quota and rules."""
        problem, most_skips = self._problem, self._algorithm.max_skips
        relaxation = relax(problem.space)
        with PrivateRandomness(self.assignment.seed).active():
            for attempt in range(MAX_DRAWS):
                sample = relaxation.strongest(self._weighting(noise=(attempt / 200) ** 2))
                too_many_skips = most_skips is not None and count_skips(sample) > most_skips
                if not (too_many_skips or problem.space.is_forbidden(sample)) and problem.admits(sample, None):
                    return sample
        raise TrialFailed(f"none of {MAX_DRAWS:,} networks near the learnt weighting is within the quota and max_skips")


class DartsTrainer(SharingTrainer):
    """Runs a DARTS search as one trial."""

    learner_class = _DartsLearner

    @classmethod
    def plan(cls, trial_config: TrialConfig, diagnostics: Diagnostics) -> TrialPlan | None:
        plan = super().plan(trial_config, diagnostics)
        flat = trial_config.section["search_algorithm"]["arch_optim"]  # its params lie beside its type
        kind = flat["type"] if flat["type"].given else Node("Adam", flat.origin)
        usual = Node.of(_USUAL_OPTIMIZER if kind.as_text == "Adam" else {}, flat.origin)
        params = usual.with_entries(flat.without("type").entries)
        optimizer = plan_optimizer(Node({"type": kind, "params": params}, flat.origin), diagnostics)
        if not isinstance(plan, SharingPlan) or optimizer is None:
            return None
        return plan.extended(_DartsPlan, weighting_optimizer=optimizer)


class DartsFullTrainerCallback(Callback):
    """Raises a DartsNetwork's `drop_path_prob` from 0 over the epochs, as the paper's retraining does."""

    needs_torch = True

    def before_epoch(self, epoch: int, logs: Logs = None) -> None:
        for part in self.trainer.model.modules():
            if isinstance(part, DropPath):
                part.rate = part.full_rate * epoch / self.trainer.epochs
