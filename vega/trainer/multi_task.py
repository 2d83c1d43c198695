"""Several tasks as one trial. Its epoch is a round, in which the tasks' batches alternate."""

import heapq
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from vega.config.diagnostics import Diagnostics
from vega.config.node import Node, typed
from vega.errors import TrialFailed
from vega.networks.weights import last_layer
from vega.registry.scope import current_scope, entered
from vega.report.ranking import DeclaredDirections
from vega.report.records import Metrics
from vega.seeding import derive_seed
from vega.trainer import checkpoint
from vega.trainer.cache import Cache
from vega.trainer.engines.torch.device import ARITHMETIC_KEYS, gpu_arithmetic
from vega.trainer.engines.torch.trainer import Trainer
from vega.trainer.job import Finished, JobContext
from vega.trainer.loop import Assignment, TrainerBase
from vega.trainer.metrics import MetricSet
from vega.trainer.network_plan import NetworkPlan
from vega.trainer.plan import DryRun, TrialPlan
from vega.trainer.planning import on_mindspore, plan_trial
from vega.trainer.settings import TrainerSettings
from vega.trainer.timing import Workload
from vega.trainer.trial_config import Candidate, TrialConfig, resolve

SCORE = "score"  # the mean of the tasks' main metrics, those to be minimised negated


@dataclass(frozen=True)
class MultiTaskPlan(TrialPlan):
    trial_config: TrialConfig
    settings: TrainerSettings
    tasks: dict[str, NetworkPlan]

    callbacks = ()
    trains = can_be_shortened = True

    def usable_gpus(self) -> int:
        return next(iter(self.tasks.values())).usable_gpus()

    def new_metrics(self) -> MetricSet:
        return MetricSet([])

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
        with (
            entered(replace(current_scope(), job=Assignment(context, self, seed, total_epochs))),
            gpu_arithmetic(next(iter(self.tasks.values())).settings),
        ):
            trainer = MultiTaskTrainer()
            trainer.train_process()
            return trainer.conclude()


class _Rounds:
    """The batches of all tasks, each task's spread evenly over the round."""

    def __init__(self, trainers: Mapping[str, Trainer]) -> None:
        self._trainers, self._round = trainers, 0

    def __len__(self) -> int:
        return sum(trainer._train_batches * trainer._settings.epochs for trainer in self._trainers.values())

    def set_epoch(self, epoch: int) -> None:
        self._round = epoch

    def __iter__(self) -> Iterator[tuple[float, str, int, Any]]:
        return heapq.merge(*itertools.starmap(self._passes, self._trainers.items()), key=lambda turn: turn[0])

    def _passes(self, name: str, trainer: Trainer) -> Iterator[tuple[float, str, int, Any]]:
        passes, count = trainer._settings.epochs, trainer._train_batches
        for number in range(passes):
            if hasattr(trainer.train_loader, "set_epoch"):
                trainer.train_loader.set_epoch(self._round * passes + number)
            trainer.model.train()
            trainer.callbacks.fire("before_epoch", self._round * passes + number, {"train_num_batches": count})
            for index, batch in enumerate(itertools.islice(trainer.train_loader, count)):
                yield (number * count + index + 0.5) / (passes * count), name, number * count + index, batch


class MultiTaskTrainer(TrainerBase):
    """Each task has a trainer of its own. Weights of one name and shape are shared, but for the heads."""

    _plan: MultiTaskPlan

    def __init__(self) -> None:
        super().__init__()
        self._tasks: dict[str, Trainer] = {}
        for name, plan in self._plan.tasks.items():
            job = replace(
                self._context.job,
                desc=plan.trial_config.desc.plain() if plan.trial_config.desc else {},
                most_epochs=None,
            )
            seed = derive_seed(self.seed, name) if plan.settings.seed is None else plan.settings.seed
            own = Assignment(replace(self._context, job=job), plan, seed, self._schedule_epochs * plan.settings.epochs)
            with entered(replace(current_scope(), job=own, section=plan.trial_config.section.plain())):
                self._tasks[name] = plan.build_trainer(job)
            self._tasks[name].weights_file = str(self._context.folder / f"model_{name}.pth")

    @classmethod
    def plan(cls, trial_config: TrialConfig, diagnostics: Diagnostics) -> TrialPlan | None:
        errors, tasks = diagnostics.error_count, {}
        for name, section in trial_config.section["tasks"].entries.items():
            plan = plan_trial(resolve(section, Candidate(), trial_config.role), diagnostics)
            if on_mindspore(backend := typed(section["trainer"])["backend"]):
                diagnostics.error(
                    backend, "tasks train together only on torch; set `backend: pytorch` in their trainers"
                )
            elif (
                isinstance(plan, NetworkPlan)
                and plan.can_be_shortened
                and plan.trains
                and plan.folds == 1
                and not plan.distribution
            ):
                tasks[name] = plan
            elif plan is not None:
                reason = "tasks take turns by batch, so each must train with the built-in loop, on one device and fold"
                diagnostics.error(typed(section["trainer"]), reason)
        first, *others = (section["model"] for section in trial_config.section["tasks"].entries.values())
        for key in ("pretrained", "pretrained_model_file", "freeze"):
            for node in (
                model[key] for model in others if model[key].given and model[key].plain() != first[key].plain()
            ):
                diagnostics.error(node, "must be as in the first task, whose backbone all tasks share")
        for plan, other in itertools.pairwise(tasks.values()):
            for key in (key for key in ARITHMETIC_KEYS if getattr(plan.settings, key) != getattr(other.settings, key)):
                diagnostics.error(
                    other.trainer.node[key], "must be the same in all tasks, since they share one process"
                )
        parts: Any = {key.name: Node() for key in fields(TrainerSettings) if key.type is Node}
        validates = any(plan.settings.validates for plan in tasks.values())
        settings = TrainerSettings(
            epochs=trial_config.section["trainer"]["epochs"].value, with_valid=validates, **parts
        )
        return MultiTaskPlan(trial_config, settings, tasks) if diagnostics.error_count == errors else None

    def _build_model(self) -> None:
        shared: dict[tuple[str, Any], Any] = {}
        for name, trainer in self._tasks.items():
            trainer.callbacks.fire("init_trainer", {})
            trainer._build_model()
            head, taken = tuple(trainer._plan.model.head_prefixes or last_layer(trainer.model)), 0
            for key, own in list(trainer.model.named_parameters()):
                if not key.startswith(head) and (first := shared.setdefault((key, own.shape), own)) is not own:
                    owner, _, attribute = key.rpartition(".")
                    setattr(trainer.model.get_submodule(owner), attribute, first)
                    taken += 1
            if not taken and name != next(iter(self._tasks)):
                raise TrialFailed(f"task '{name}' has no weight of the same name and shape as the tasks before it")

    def _build_missing(self) -> None:
        if self.train_loader is None:
            for trainer in self._tasks.values():
                trainer.build()
                trainer._build_missing()
                trainer.callbacks.fire("before_train", {})
            self.train_loader = _Rounds(self._tasks)

    def _start_schedule(self) -> None:
        for trainer in self._tasks.values():
            trainer._start_schedule()

    def _restore(self) -> int:
        epoch = super()._restore()
        if validated := [metrics for metrics in self._history.values() if SCORE in metrics]:
            self._share_out(validated[-1])  # a plateau watches it
        return epoch

    def _share_out(self, joint: Metrics) -> None:
        for name, trainer in self._tasks.items():
            own = dict.fromkeys([*trainer._plan.metrics(), *(trainer.performance or {})])
            trainer.performance = {key: joint[f"{name}_{key}"] for key in own if f"{name}_{key}" in joint}

    def _train_epoch(self) -> Metrics | None:
        losses: dict[str, list[Any]] = {name: [0.0, 0] for name in self._tasks}
        for _, name, position, batch in itertools.islice(self.train_loader, self._train_batches):
            trainer, count = self._tasks[name], self._tasks[name]._train_batches
            epoch, index = divmod(len(self._history) * trainer._settings.epochs * count + position, count)
            losses[name] = [losses[name][0] + trainer._train_batch(batch, index, count), losses[name][1] + 1]
            if index + 1 == count:
                trainer._after_epoch(trainer.performance)
                trainer.callbacks.fire("after_epoch", epoch, {"train_num_batches": count, "summary_perfs": {}})
        means = {f"{name}_train_loss": float(total) / count for name, (total, count) in losses.items() if count}
        return {"train_loss": sum(means.values()) / len(means)} | means

    def _valid_epoch(self) -> Metrics | None:
        scores, mains = dict[str, Any](), []
        for name, trainer in self._tasks.items():
            if trainer._settings.validates:
                loader = trainer.valid_loader
                trainer.performance = own = trainer._score(loader, trainer.valid_metrics, trainer._valid_batches, True)
                key, way = next(iter(trainer._criterion(own).items()))
                mains.append(own[key] if way == "max" else -own[key])
                scores |= {f"{name}_{metric}": value for metric, value in own.items()}
        return {SCORE: sum(mains) / len(mains)} | scores

    def conclude(self) -> Finished:
        """The notes carry each task's own result, for the step to hand on."""
        joint = dict(self.performance or {})
        self._share_out(joint)
        results = {}
        for name, trainer in self._tasks.items():
            trainer.callbacks.fire("after_train", {})
            results[name] = trainer._conclude()
            joint |= {
                f"{name}_{key}": value for key, value in results[name].performance.items() if key.startswith("test_")
            }
        score = {SCORE: joint[SCORE]} if SCORE in joint else {}
        notes: Any = {
            name: {"performance": r.performance | score, "fitted_to": r.fitted_to} for name, r in results.items()
        }
        return Finished(joint, notes={"tasks": notes})

    def _catch_up(self, epochs: float) -> None:
        for trainer in self._tasks.values():
            trainer._catch_up(epochs * trainer._settings.epochs)

    def _synchronize(self) -> None:
        next(iter(self._tasks.values()))._synchronize()

    def _retune(self, params: Mapping[str, Any]) -> None:
        raise TrialFailed("the tasks' hyperparameters cannot change in the middle of training")

    def _after_epoch(self, validation: Metrics | None) -> None:
        """Each task's schedule has moved on with its own passes."""

    def _copy_weights(self) -> Any:
        return {name: trainer._copy_weights() for name, trainer in self._tasks.items()}

    def _load_weights(self, weights: Any) -> None:
        for name, trainer in self._tasks.items():
            trainer._load_weights(weights[name])

    def _stateful(self) -> dict[str, Any]:
        parts = (
            (name, trainer._stateful() | {"callbacks": trainer.callbacks}) for name, trainer in self._tasks.items()
        )
        return {f"{name}/{key}": part for name, own in parts for key, part in own.items()}

    def _write_checkpoint(self, path: Path, progress: dict[str, Any]) -> None:
        checkpoint.write(path, self._stateful(), progress)

    def _read_checkpoint(self, path: Path) -> dict[str, Any]:
        return checkpoint.read(path, self._stateful())
