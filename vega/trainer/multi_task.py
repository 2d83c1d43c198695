"""Multi-task learning in one trial. Each of its epochs is a round, in which the tasks' batches alternate."""

import heapq
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import torch

from vega.config.diagnostics import Diagnostics
from vega.config.node import Node, typed
from vega.errors import TrialFailed
from vega.networks.weights import last_layer
from vega.registry.scope import current_scope, entered
from vega.report.ranking import DeclaredDirections
from vega.report.records import Metrics
from vega.seeding import derive_seed
from vega.trainer.cache import Cache
from vega.trainer.callbacks import CallbackList
from vega.trainer.job import Finished, JobContext
from vega.trainer.learner import Learner
from vega.trainer.loop import best_epoch_criterion, fit
from vega.trainer.metrics import MetricSet
from vega.trainer.network_plan import NetworkPlan, RunningTrainer
from vega.trainer.plan import DryRun, TrainerBase, TrialPlan
from vega.trainer.planning import on_mindspore, plan_trial
from vega.trainer.settings import TrainerSettings
from vega.trainer.state import Assignment, Loaders, LoopPlan, Stateful, Trainable, TrainState
from vega.trainer.timing import Workload
from vega.trainer.trial_config import Candidate, TrialConfig, resolve

SCORE = "score"  # the mean of the tasks' main metrics, with those to be minimized negated
_PROCESS_WIDE_KEYS = ("deterministic", "cudnn_benchmark", "tf32")
_BACKBONE_KEYS = ("pretrained", "pretrained_model_file", "freeze")


class MultiTaskTrainer(TrainerBase):
    """Trains several tasks in turn. They share the weights of one name and shape, except for their heads."""

    @classmethod
    def plan(cls, trial_config: TrialConfig, diagnostics: Diagnostics) -> TrialPlan | None:
        errors, sections = diagnostics.error_count, trial_config.section["tasks"].entries
        tasks: dict[str, NetworkPlan] = {}
        for name, section in sections.items():
            plan = plan_trial(resolve(section, Candidate(), trial_config.role), diagnostics)
            trainer = typed(section["trainer"])
            if on_mindspore(trainer["backend"]):
                reason = "tasks train together only on torch; set `backend: pytorch` in their trainers"
                diagnostics.error(trainer["backend"], reason)
            elif isinstance(plan, NetworkPlan) and plan.settings.average_weights:
                diagnostics.error(trainer["average_weights"], "is not available to tasks that share their weights")
            elif isinstance(plan, NetworkPlan) and _can_take_turns(plan):
                tasks[name] = plan
            elif plan is not None:
                reason = "tasks take turns by batch, so each must train with the built-in loop, on one device and fold"
                diagnostics.error(trainer, reason)
        first, *others = (section["model"] for section in sections.values())
        for key, model in itertools.product(_BACKBONE_KEYS, others):
            if model[key].given and model[key].plain() != first[key].plain():
                diagnostics.error(model[key], "must be as in the first task, whose backbone all tasks share")
        for (plan, other), key in itertools.product(itertools.pairwise(tasks.values()), _PROCESS_WIDE_KEYS):
            if getattr(plan.settings, key) != getattr(other.settings, key):
                reason = "must be the same in all tasks, since they share one process"
                diagnostics.error(other.trainer.node[key], reason)
        empty: dict[str, Any] = {key.name: Node() for key in fields(TrainerSettings) if key.type is Node}
        validates = any(plan.settings.validates for plan in tasks.values())
        rounds = trial_config.section["trainer"]["epochs"].value
        settings = TrainerSettings(epochs=rounds, with_valid=validates, **empty)
        return _MultiTaskPlan(settings, tasks) if diagnostics.error_count == errors else None


def _can_take_turns(plan: NetworkPlan) -> bool:
    return plan.can_be_shortened and plan.trains and plan.folds == 1 and not plan.distribution


@dataclass(frozen=True)
class _MultiTaskPlan(LoopPlan):
    """The plans of all tasks, with the settings of the loop over rounds."""

    settings: TrainerSettings
    tasks: dict[str, NetworkPlan]

    can_be_shortened = True

    def usable_gpus(self) -> int | None:
        return next(iter(self.tasks.values())).usable_gpus()

    def metrics(self) -> DeclaredDirections:
        return {SCORE: "max", "loss": "min"}

    def try_on_data(self, diagnostics: Diagnostics, cache: Cache) -> DryRun:
        whole = DryRun()
        for name, plan in self.tasks.items():
            own = plan.try_on_data(diagnostics, cache)
            whole.samples.update({f"{name} {split}": count for split, count in own.samples.items()})
            whole.digests.update({f"{name} {what}": digest for what, digest in own.digests.items()})
            for problem in own.misfits.problems:
                whole.misfits.add(problem)
        return whole

    def workload(self, cache: Cache) -> Workload:
        loads = [plan.workload(cache) for plan in self.tasks.values()]
        return replace(
            max(loads, key=lambda load: load.footprint),
            epochs=self.settings.epochs,
            valid_interval=1,
            **{key: sum(getattr(w, key) * w.epochs for w in loads) for key in ("train_batches", "train_items")},
            **{key: sum(getattr(w, key) for w in loads) for key in ("valid_batches", "valid_items", "ending_items")},
        )

    def run(self, context: JobContext, seed: int, total_epochs: int) -> Finished:
        context.folder.mkdir(parents=True, exist_ok=True)
        assignment = Assignment(context, self, seed, total_epochs)
        with entered(replace(current_scope(), job=assignment)), next(iter(self.tasks.values())).running(context):
            trainers = {name: _build_trainer(name, plan, assignment) for name, plan in self.tasks.items()}
            _share_weights(trainers)
            for trainer in trainers.values():
                trainer.build()
                trainer.vega_learner.build()
                trainer.vega_learner.callbacks.fire("before_train", {})
            tasks = _Tasks(assignment, {name: trainer.vega_learner for name, trainer in trainers.items()})
            fit(tasks.state, tasks, tasks.loaders, CallbackList())
            return tasks.conclude()


def _build_trainer(name: str, plan: NetworkPlan, joint: Assignment[_MultiTaskPlan]) -> RunningTrainer:
    """Build one task's trainer, whose schedule spans that task's passes in all rounds."""
    config = plan.trial_config
    job = replace(joint.context.job, desc=config.desc.plain() if config.desc else {}, most_epochs=None)
    seed = derive_seed(joint.seed, name) if plan.settings.seed is None else plan.settings.seed
    own = Assignment(replace(joint.context, job=job), plan, seed, joint.schedule_epochs * plan.settings.epochs)
    with entered(replace(current_scope(), job=own, section=config.section.plain())):
        trainer = plan.build_trainer(job)
    trainer.vega_learner.weights_file = str(joint.context.folder / f"model_{name}.pth")
    return trainer


def _share_weights(trainers: Mapping[str, RunningTrainer]) -> None:
    """Build each task's model, and give it the weights that an earlier task has under the same name and shape."""
    shared: dict[tuple[str, torch.Size], torch.nn.Parameter] = {}
    for number, (name, trainer) in enumerate(trainers.items()):
        trainer.vega_learner.callbacks.fire("init_trainer", {})
        trainer.vega_learner.build_model()
        model, shares_any = trainer.vega_learner.engine.model, False
        head = tuple(trainer.vega_learner.plan.model.head_prefixes or last_layer(model))
        for key, own in list(model.named_parameters()):
            if not key.startswith(head) and (first := shared.setdefault((key, own.shape), own)) is not own:
                owner, _, attribute = key.rpartition(".")
                setattr(model.get_submodule(owner), attribute, first)
                shares_any = True
        if number > 0 and not shares_any:
            raise TrialFailed(f"task '{name}' has no weight of the same name and shape as the tasks before it")


class _Turn(NamedTuple):
    """One batch of one task, with its place in the round."""

    place: float  # from 0 to 1
    task: str
    epoch: int  # the task's own, counted over all rounds
    batch_index: int
    batch: object


class _Rounds:
    """A loader of all tasks' batches, with each task's spread evenly over the round."""

    def __init__(self, learners: Mapping[str, Learner]) -> None:
        self._learners = learners
        self._round = 0

    def __len__(self) -> int:
        return sum(own.loaders.batches("train") * own.plan.settings.epochs for own in self._learners.values())

    def set_epoch(self, epoch: int) -> None:
        self._round = epoch

    def __iter__(self) -> Iterator[_Turn]:
        return heapq.merge(*itertools.starmap(self._turns, self._learners.items()), key=lambda turn: turn.place)

    def _turns(self, name: str, learner: Learner) -> Iterator[_Turn]:
        passes, count = learner.plan.settings.epochs, learner.loaders.batches("train")
        for number in range(passes):
            epoch = self._round * passes + number
            if hasattr(learner.loaders.train, "set_epoch"):
                learner.loaders.train.set_epoch(epoch)
            learner.engine.set_training(True)
            learner.callbacks.fire("before_epoch", epoch, {"train_num_batches": count})
            for index, batch in enumerate(itertools.islice(learner.loaders.train, count)):
                yield _Turn((number * count + index + 0.5) / (passes * count), name, epoch, index, batch)


class _Tasks(Trainable):
    """The learners of all tasks, as the one thing that `fit` trains. Each steps its own schedule."""

    def __init__(self, assignment: Assignment[_MultiTaskPlan], learners: Mapping[str, Learner]) -> None:
        self.assignment, self._learners = assignment, learners
        self.state = TrainState(assignment.total_epochs, assignment.context.job.pause_at)
        self.loaders = Loaders(train=_Rounds(learners))
        self.valid_metrics = MetricSet([])

    @contextmanager
    def training(self) -> Iterator[None]:
        with ExitStack() as stack:
            for learner in self._learners.values():
                stack.enter_context(learner.training())
            yield

    def after_resume(self, is_clone: bool) -> None:
        if is_clone:
            raise TrialFailed("the tasks' hyperparameters cannot change in the middle of training")
        if validated := [metrics for metrics in self.state.history.values() if SCORE in metrics]:
            self._give_each_its_metrics(validated[-1])  # a plateau scheduler watches them

    def _give_each_its_metrics(self, joint: Metrics) -> None:
        for name, learner in self._learners.items():
            own = dict.fromkeys([*learner.plan.metrics(), *(learner.state.performance or {})])
            learner.state.performance = {key: joint[f"{name}_{key}"] for key in own if f"{name}_{key}" in joint}

    def train_epoch(self) -> Metrics:
        totals: dict[str, float | torch.Tensor] = dict.fromkeys(self._learners, 0.0)
        steps: Counter[str] = Counter()
        for _, name, epoch, index, batch in itertools.islice(self.loaders.train, self.loaders.batches("train")):
            learner = self._learners[name]
            count = learner.loaders.batches("train")
            totals[name] = totals[name] + learner.train_batch(batch, index, count)
            steps[name] += 1
            if index + 1 == count:
                learner.end_epoch(learner.state.performance)
                learner.callbacks.fire("after_epoch", epoch, {"train_num_batches": count, "summary_perfs": {}})
        means = {f"{name}_train_loss": float(total) / steps[name] for name, total in totals.items() if steps[name]}
        return {"train_loss": sum(means.values()) / len(means)} | means

    def valid_epoch(self) -> Metrics:
        scores: Metrics = {}
        mains = []
        for name, learner in self._learners.items():
            if learner.plan.settings.validates:
                learner.state.performance = own = learner.valid_epoch()
                key, direction = next(iter(best_epoch_criterion(learner, own).items()))
                mains.append(own[key] if direction == "max" else -own[key])
                scores |= {f"{name}_{metric}": value for metric, value in own.items()}
        return {SCORE: sum(mains) / len(mains)} | scores

    def catch_up(self, epochs: float) -> None:
        for learner in self._learners.values():
            learner.catch_up(epochs * learner.plan.settings.epochs)

    def synchronize(self) -> None:
        next(iter(self._learners.values())).synchronize()

    def copy_weights(self) -> object:
        return {name: learner.copy_weights() for name, learner in self._learners.items()}

    def load_weights(self, weights: Mapping[str, object]) -> None:
        for name, learner in self._learners.items():
            learner.load_weights(weights[name])

    def stateful(self) -> dict[str, Stateful]:
        parts: dict[str, Stateful] = {}
        for name, learner in self._learners.items():
            parts |= {f"{name}/{key}": part for key, part in learner.stateful().items()}
            parts[f"{name}/callbacks"] = learner.callbacks
        return parts

    def conclude(self) -> Finished:
        """Return the joint result. Its notes hold each task's own result, which the step passes on."""
        joint = dict(self.state.performance or {})
        self._give_each_its_metrics(joint)
        score = {SCORE: joint[SCORE]} if SCORE in joint else {}
        tasks = {}
        for name, learner in self._learners.items():
            learner.callbacks.fire("after_train", {})
            result = learner.conclude()
            joint |= {f"{name}_{key}": value for key, value in result.performance.items() if key.startswith("test_")}
            tasks[name] = {"performance": result.performance | score, "fitted_to": result.fitted_to}
        return Finished(joint, notes={"tasks": tasks})
