"""Fine-tuning the finalists by successive halving. Each round gives all that remain about equally many steps."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from vega.config.diagnostics import raising
from vega.config.node import Node
from vega.errors import TrialFailed
from vega.nas.subnetworks.probe import Task
from vega.nas.subnetworks.recipe import training_work
from vega.nas.subnetworks.samples import Images
from vega.nas.subnetworks.space import Candidate
from vega.networks.torch_folding import folded
from vega.networks.weights import snapshot_weights, write_tensors
from vega.registry.scope import current_scope, entered
from vega.search.space import Sample
from vega.seeding import derive_seed, seed_globals
from vega.trainer import trial_config
from vega.trainer.engines.torch.plan import TorchPlan
from vega.trainer.job import Job, JobContext, Role
from vega.trainer.planning import plan_trial
from vega.trainer.state import Assignment
from vega.trainer.timing import Stopwatch

FIRST_ROUND_STEPS = 150  # at most. Each later round has twice as many
_EVEN_TRUST_ITEMS = 150  # with so many validation images, a fine-tuning counts as much as a probe
_BARE_TRAINING = {"with_valid": False, "save_checkpoint": False, "model_statistics": False, "calibrate": False}


@dataclass(kw_only=True)
class Finalist:
    """A candidate in the halving, with its latest weights and validation scores."""

    candidate: Candidate
    weights: dict[str, Tensor] | None  # None for a network from scratch that has not trained yet
    handicap: float = 1.0  # its probe's promise over the best one's
    probe_loss: float | None = None
    rounds: int = 0
    loss: float = math.inf
    metrics: dict[str, float] = field(default_factory=dict)


def rounds_for(finalists: int) -> int:
    """Return the number of rounds in which so many finalists are halved. The last round has two or three."""
    return max(1, int(math.log2(finalists)))


def plan_for(context: JobContext, hps: Sample, start: trial_config.Candidate | None = None) -> TorchPlan:
    """Return the plan of an ordinary trial with these hyperparameters, in the search's own step."""
    section = context.setup.section
    trainer = section["trainer"].without("type").with_entries(Node.of(_BARE_TRAINING).entries)
    chosen = replace(start or trial_config.Candidate(), hps=trial_config.Candidate.of("the search", hps, {}).hps)
    with raising() as diagnostics:
        config = trial_config.resolve(section.with_entries({"trainer": trainer}), chosen, Role.SEARCH)
        plan = plan_trial(config, diagnostics)
    assert isinstance(plan, TorchPlan)
    return plan


@dataclass(kw_only=True)
class Halving:
    """Trains finalists in rounds, and keeps the better half after each, until one is left."""

    context: JobContext
    seed: int
    validation: Images
    task: Task  # of the validation images
    device: torch.device
    batches: int  # of an epoch
    score: Callable[[Tensor, Tensor], dict[str, float]]
    recipe: Callable[[Candidate, int, float], Sample]  # given the most steps and seconds
    slowness: Callable[[Candidate], float]
    seconds_to_score: Callable[[Candidate], float]

    def best_first(self, finalists: Sequence[Finalist]) -> list[Finalist]:
        """Rank finalists by their rounds, and then by validation and probe together. Few images make a poor judge."""
        trust = len(self.validation) / (len(self.validation) + _EVEN_TRUST_ITEMS)

        def standing(finalist: Finalist) -> tuple[bool, int, float]:
            has_failed = bool(finalist.rounds) and finalist.loss == math.inf
            blend = (1 - trust) * math.log(finalist.handicap)
            if finalist.rounds:
                blend += trust * math.log(finalist.loss * self.slowness(finalist.candidate))
            return has_failed, -finalist.rounds, blend

        return sorted(finalists, key=standing)

    def run(self, finalists: Sequence[Finalist], until: float) -> Iterator[None]:
        """Run the rounds that are left, to end when the job's clock reads `until`. Yields after each training."""
        rounds, remaining = rounds_for(len(finalists)), list(finalists)
        for number in range(rounds):
            waiting = [finalist for finalist in remaining if finalist.rounds == number]
            now = self.context.stopwatch.elapsed
            end = now + (until - now) / (rounds - number)
            for place, finalist in enumerate(waiting):
                scoring = sum(self.seconds_to_score(each.candidate) for each in waiting[place:])
                # In equal times this short, the quickest network would win, though it stops improving soonest.
                works = [training_work(each.candidate) for each in waiting[place:]]
                seconds = (end - self.context.stopwatch.elapsed - scoring) * works[0] / sum(works)
                if seconds <= 0 and finalist.weights is not None and not place:
                    return
                self._tune(finalist, FIRST_ROUND_STEPS << number, max(seconds, 0.0))
                yield
            ahead = [finalist for finalist in remaining if finalist.rounds > number + 1]  # before a resume
            remaining = self.best_first(remaining)[: max(len(remaining) // 2, len(ahead))]

    def _tune(self, finalist: Finalist, steps: int, seconds: float) -> None:
        try:
            module = self._train(finalist, steps, seconds)
        except TrialFailed:  # it has diverged, which puts it last
            finalist.rounds, finalist.loss, finalist.metrics = finalist.rounds + 1, math.inf, {}
            return
        quick = folded(module)
        with torch.no_grad():
            batches = self.validation.batches(finalist.candidate.size, self.device)
            outputs = torch.cat([quick(batch) for batch in batches]).cpu()
        loss = self.task.calibrated_loss(outputs)
        finalist.rounds, finalist.weights = finalist.rounds + 1, snapshot_weights(module)
        finalist.loss, finalist.metrics = math.inf, {}
        if outputs.isfinite().all():
            finalist.loss, finalist.metrics = loss, self.score(outputs, self.task.targets) | {"loss": loss}

    def _train(self, finalist: Finalist, steps: int, seconds: float) -> nn.Module:
        """Train a finalist as an ordinary trial would, but without reports or files."""
        outer, file = self.context, None
        if finalist.weights is not None:
            write_tensors(file := outer.folder / "checkpoint_finalist.pth", finalist.weights)
        epochs = math.ceil(steps / self.batches)
        length = {"trainer.epochs": epochs, "trainer.max_train_steps": math.ceil(steps / epochs)}
        hps, start = self.recipe(finalist.candidate, steps, seconds) | length, trial_config.Candidate(weights=file)
        plan = plan_for(outer, hps, start)
        if steps < self.batches / 2 and hasattr(plan.data.reader("train"), "cached"):
            plan = plan_for(outer, hps | {"dataset.cached": False}, start)  # most images will not be needed
        plan.open_data(outer.cache)  # before its time begins, or a new size would count against it
        seed, limit = derive_seed(self.seed, "round", finalist.rounds), outer.job.time_limit
        job = Job(trial=outer.job.trial, seed=seed, time_limit=limit and limit.lasting(seconds))
        job = replace(job, under_budget=outer.job.under_budget)
        context = JobContext(outer.setup, job, lambda message: False, outer.cache, Stopwatch())
        with entered(replace(current_scope(), job=Assignment(context, plan, seed, epochs))):
            seed_globals(derive_seed(seed, "start"))
            module = plan.build_trainer(job).train_process()
        assert isinstance(module, nn.Module)
        return module
