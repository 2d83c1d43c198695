"""One network in training: passes over its batches, its learning-rate schedule, and its final scores and costs."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from vega.datasets.loader import Loader
from vega.datasets.loaders import make_loader
from vega.datasets.splits import Split
from vega.errors import TrialFailed
from vega.networks.weights import snapshot_weights, write_tensors
from vega.report.records import Metrics
from vega.seeding import derive_seed, seed_globals
from vega.storage.layout import weights_name
from vega.trainer import sharding
from vega.trainer.averaging import WeightAverage
from vega.trainer.batches import batch_length, split_batch
from vega.trainer.calibrator import Calibrator
from vega.trainer.callbacks import REPLACEMENTS, CallbackList
from vega.trainer.checkpoint import AVERAGE_KEY
from vega.trainer.costs import measure_costs
from vega.trainer.dry_run import shape_of
from vega.trainer.engine import TrialData
from vega.trainer.fitted_to import fitted_to
from vega.trainer.item_scoring import item_recorder
from vega.trainer.job import Finished, JobContext, Role
from vega.trainer.lineage import BALANCED, ORIGIN, TEMPERATURE, after_training, has_seen
from vega.trainer.loop import best_epoch_criterion
from vega.trainer.metrics import MetricSet, as_metrics
from vega.trainer.parameter_groups import set_options
from vega.trainer.parts import is_balanced
from vega.trainer.schedule import Schedule
from vega.trainer.scoring import Scorer
from vega.trainer.spec import TrainingSpec
from vega.trainer.state import Assignment, Loaders, Stateful, Trainable, TrainState


class Learner(Trainable):
    """Joins an engine with its data, schedule, metrics and callbacks, so that `fit` can train it."""

    def __init__(self, assignment: Assignment[TrainingSpec], callbacks: CallbackList) -> None:
        self.assignment, self.callbacks = assignment, callbacks
        self.plan, self.context = assignment.plan, assignment.context
        self.state = TrainState(assignment.total_epochs, self.context.job.pause_at)
        self.loaders = Loaders(self.plan.settings.max_train_steps, self.plan.settings.max_valid_steps)
        self.valid_metrics = self.plan.new_metrics()
        self.weights_file = str(self.context.folder / weights_name(self.context.job.trial))
        self.data = open_trial_data(self.plan, self.context, assignment.seed)
        self.engine = self.plan.new_engine(self.data, self.context)
        self.backend = self.engine.backend
        # The object whose `make_batch`, `train_step` and `valid_step` run, unless a callback has its own.
        self.steps: Any = self.engine
        self._configured_groups: list[dict[str, object]] = []  # empty if the scheduler is the user's own
        self._samples_trained = 0  # counted only in a sweep
        engine, horizon = self.engine, self.plan.settings.averaging_horizon
        self._average = WeightAverage(lambda: engine.weights.state_dict(), horizon) if horizon else None
        self._averaged_optimizer: object = None
        self._calibrator = Calibrator(self.plan, self.engine)

    @property
    def validates(self) -> bool:
        return self.plan.settings.validates and self._may_score("val")

    def _may_score(self, split: str) -> bool:
        """Tell whether a split is still held out from these weights. A search has only `val` to go by in any case."""
        if self.plan.trial_config.role is Role.SEARCH:
            return split == "val"
        data = self.data.splits
        return split not in self.plan.joining(data) and not has_seen(self.plan.lineage, data, split)

    def build_model(self) -> None:
        """Build the model unless one is assigned, and get it ready to train."""
        self.engine.build_model()

    def build(self) -> None:
        """Create those of the model, loaders, loss, optimizer and scheduler that are not assigned yet."""
        self.build_model()
        engine, loaders, splits, refit = self.engine, self.loaders, self.data.splits, self.plan.settings.refit
        if loaders.train is None:
            loaders.train = self.training_loader(self.plan.training_split(splits))
        loaders.train = sharding.for_training(loaders.train, self.context.ranks, self.assignment.seed)
        if loaders.valid is None and not refit:
            loaders.valid = self.data.loader(splits.val)
        if engine.loss is None:
            engine.loss = engine.new_loss()
        if engine.optimizer is None and self.plan.trains and engine.model is not None:
            engine.optimizer = engine.new_optimizer()
        if engine.lr_scheduler is None and engine.optimizer is not None:
            self._configured_groups = [dict(group) for group in engine.optimizer.param_groups]
            engine.lr_scheduler = self._new_scheduler()

    def training_loader(self, split: Split) -> Loader:
        """Return a loader that shuffles a split and gives this rank its shard."""
        return self.data.loader(split, training=True, share=(self.context.ranks.rank, self.context.ranks.size))

    @property
    def _steps_per_epoch(self) -> int:
        return -(-self.loaders.batches("train") // self.plan.settings.grad_accumulation)

    def _new_scheduler(self) -> object:
        epochs = self.assignment.schedule_epochs
        return self.plan.schedule.build_scheduler(self.engine.optimizer, epochs, self._steps_per_epoch)

    def _new_schedule(self) -> Schedule:
        return Schedule(self.plan.schedule, self.engine.optimizer, self.engine.lr_scheduler, self._steps_per_epoch)

    def training(self) -> AbstractContextManager[object]:
        engine = self.engine
        if engine.model is None:
            raise TrialFailed("there is no network: give model.model_desc, or assign trainer.model")
        # A scheduler that we made for an optimizer which has since been replaced would steer nothing.
        if getattr(engine.lr_scheduler, "optimizer", engine.optimizer) is not engine.optimizer:
            engine.lr_scheduler = None
        self.build()
        self._calibrator.before_training(self.score)
        self._schedule = self._new_schedule()
        return engine.training(self.loaders, self.state.epochs, not any(map(self.callbacks.replacement, REPLACEMENTS)))

    def after_resume(self, is_clone: bool) -> None:
        if is_clone:  # in population-based training: the copied trial's state, but its own hyperparameters
            self.retune({})

    def retune(self, params: Mapping[str, object]) -> None:
        """Change optimizer settings such as `lr` in mid-training, to the configured ones overridden by `params`."""
        position = self._schedule.state_dict()
        for index, group in enumerate(self.engine.optimizer.param_groups):
            if self._configured_groups:
                group.clear()
                group.update(self._configured_groups[index])
            set_options(group, {key: value for key, value in params.items() if key in group})
        if self._configured_groups:
            self._schedule.close()
            self.engine.lr_scheduler = self._new_scheduler()
            self._schedule = self._new_schedule()
            self._schedule.load_state_dict(position)

    def catch_up(self, epochs: float) -> None:
        self._schedule.catch_up(int(epochs * self._steps_per_epoch + 1e-6))

    def end_epoch(self, metrics: Metrics | None) -> None:
        watched = None
        if self._schedule.watches_metric and metrics:
            mode = self.engine.lr_scheduler.mode
            key, direction = next(iter(best_epoch_criterion(self, self.state.performance or {}).items()))
            if mode == "min" and "loss" in metrics:
                key, direction = "loss", "min"
            watched = metrics[key] if direction == mode else _reversed_order(metrics[key])
        self._schedule.after_epoch(watched)
        if self._average:  # also without validation, so that a pause, which validates, changes nothing
            self._average.update()

    def begin_epoch(self, epoch: int) -> None:
        self.engine.begin_epoch(epoch)
        # A hook sees the steps of a user's own loop too.
        if (average := self._average) and self._averaged_optimizer is not self.engine.optimizer:
            self._averaged_optimizer = self.engine.optimizer
            self.engine.optimizer.register_step_post_hook(lambda *_: average.step())

    @contextmanager
    def averaged(self) -> Iterator[None]:
        latest = snapshot_weights(self.engine.weights) if self._average else None  # type: ignore[arg-type]
        self.load_average()
        yield
        if latest is not None:
            self.load_weights(latest)

    def load_average(self) -> None:
        if self._average:
            self.load_weights(self._average.weights())
            self.share_buffers()  # each rank has averaged running statistics of its own

    def share_buffers(self) -> None:
        if self.context.ranks.size > 1:
            self.engine.share_buffers()

    def synchronize(self) -> None:
        self.engine.synchronize()

    def copy_weights(self) -> object:
        return snapshot_weights(self.engine.weights)  # type: ignore[arg-type]

    def load_weights(self, weights: object) -> None:
        self.engine.weights.load_state_dict(weights)

    def stateful(self) -> dict[str, Stateful]:
        # Replaying the schedule moves the rates, so the optimizer's state is loaded after it.
        parts = {"weight": self.engine.weights, "lr_scheduler": self._schedule, **self.engine.optimizer_state()}
        return parts | {AVERAGE_KEY: self._average} if self._average else parts

    def _step(self, name: str) -> Callable[[object], Any]:
        return self.callbacks.replacement(name) or getattr(self.steps, name)

    def train_epoch(self) -> Metrics | None:
        self.engine.set_training(True)
        count, index = self.loaders.batches("train"), 0
        total: float | torch.Tensor = 0.0  # summed on the device, since reading each value would wait for it
        for index, raw in enumerate(itertools.islice(self.loaders.train, count)):
            total = total + self.train_batch(raw, index, count)
        return {"train_loss": float(total) / (index + 1)}

    def train_batch(self, raw: object, index: int, count: int) -> float | torch.Tensor:
        """Train on one of an epoch's `count` batches, with its callbacks and schedule, and return the loss."""
        self.context.timing_lock.give_way()
        engine, group = self.engine, self.plan.settings.grad_accumulation
        batch = self._step("make_batch")(raw)
        epochs_passed = len(self.state.history) + self.assignment.pacer.skipped + index / count
        engine.schedule_progress = epochs_passed / self.assignment.schedule_epochs
        engine.accumulating = min(group, count - index // group * group)
        engine.step_due = (index + 1) % group == 0 or index + 1 == count or self.assignment.pacer.finished
        self.callbacks.fire("before_train_step", index, {"train_batch": batch})
        logs = {"train_batch": batch, "lr": engine.optimizer.param_groups[0]["lr"], **self._step("train_step")(batch)}
        self.callbacks.fire("after_train_step", index, logs)
        if engine.step_due:
            self._schedule.after_step()
        if self.plan.trial_config.role is Role.SWEEP:
            self._samples_trained += batch_length(raw) * self.context.ranks.size
        loss: float | torch.Tensor = logs["loss"]
        engine.after_batch(index, count, loss)
        return loss.detach() if isinstance(loss, torch.Tensor) else loss

    def valid_epoch(self) -> Metrics:
        return self.score(self.loaders.valid, self.valid_metrics, self.loaders.batches("valid"), hooks=True)

    def score(self, loader: object, metrics: MetricSet, batches: int | None = None, hooks: bool = False) -> Metrics:
        """Return the metrics and the loss over a loader. With `hooks`, the callbacks see each step."""
        scorer = Scorer(self, self.engine, self.callbacks, self._step, self.plan.is_sharded)
        return scorer.score(loader, metrics, batches, hooks)

    def conclude(self) -> Finished:
        """Score and measure the trained model, save its weights, and return the trial's result."""
        plan, engine, stopwatch = self.plan, self.engine, self.context.stopwatch
        searching, path = plan.trial_config.role is Role.SEARCH, Path(self.weights_file)
        performance = as_metrics(self.state.performance or self.state.best_performance or {})
        if engine.model is None:  # a subclass that does everything itself
            return engine.finish(Finished(performance), path)
        if not searching:
            engine.use_full_precision()  # the test split scores the model as it will be used
        self.build()
        seed_globals(derive_seed(self.assignment.seed, "conclusion"))
        evaluator_adds = searching and plan.evaluator and (plan.evaluator_metrics or not plan.settings.validates)
        if (evaluator_adds or not plan.trains) and self.loaders.valid is not None and self._may_score("val"):
            performance |= self.score(self.loaders.valid, plan.new_metrics(searching), self.loaders.batches("valid"))
        saves = (plan.settings.save_checkpoint or not searching) and not self.state.paused
        if saves:
            self._calibrator.after_training(self.score, self.loaders)
        fitted = self.fitted_to()
        if self.data.splits.has_test and self._may_score("test"):
            performance |= self._test(path, fitted)
        costs, notes = self.measure_costs()
        if saves:
            weights = self.copy_weights()  # on every rank, since they may be sharded
            if self.context.ranks.rank == 0:
                write_tensors(path, weights)
                stopwatch.note_size("weights_bytes", path.stat().st_size)
        if self._samples_trained:
            costs["samples_per_second"] = self._samples_trained / stopwatch.seconds("train")
            if plan.distribution:
                costs["ranks"] = self.context.ranks.size
        return engine.finish(Finished(performance | costs, fitted, notes, self.state.paused), path)

    def _test(self, weights: Path, fitted: Mapping[str, object]) -> Metrics:
        """Score the test split. A final model also stores its results on the single items, for the report."""
        self.context.stopwatch.switch("data")
        loader = self.data.loader(split := self.data.splits.test)
        self.context.stopwatch.switch("ending")
        recorder = item_recorder(split, self.engine.problem)
        records = self.plan.trial_config.role.inherits and self.context.ranks.rank == 0
        scores = self.score(
            loader, self.plan.new_metrics(with_evaluator=True).observed_by(recorder if records else None)
        )
        recorder.store(weights, fitted)
        self.context.stopwatch.note_size("results_bytes", recorder.likely_bytes())
        return {f"test_{name}": value for name, value in scores.items()}

    def fitted_to(self) -> dict[str, object]:
        """Return the model's `fitted_to`: the facts of its data, and the lineage of its weights."""
        plan, data, lineage = self.plan, self.data.splits, dict(self.plan.lineage)
        if plan.trains:
            lineage = after_training(lineage, data, plan.joining(data))
            lineage[BALANCED] = is_balanced(plan.loss, self.engine.loss)
        lineage |= {
            ORIGIN: lineage.get(ORIGIN) or plan.origin,
            TEMPERATURE: self._calibrator.temperature,
        }
        facts = fitted_to(data, self.data.shape, self.engine.problem, plan.trial_config.desc)
        return facts | {key: value for key, value in lineage.items() if value}

    def measure_costs(self) -> tuple[Metrics, dict[str, str]]:
        """Return the costs of the model that the step wants, and notes on them."""
        return measure_costs(self.plan, self.engine, lambda: self._timed_inputs)

    @cached_property
    def _timed_inputs(self) -> object:
        return split_batch(self.plan.timed_batch(self.data.loader(self.data.splits.val)))[0]


def open_trial_data(plan: TrainingSpec, context: JobContext, seed: int) -> TrialData:
    """Read a trial's data, or take it from the worker's cache."""
    device = plan.loader_device(context)
    context.stopwatch.switch("data")
    splits = plan.open_data(context.cache)
    sample = make_loader(splits.train, training=False, seed=seed, device=device).sample()
    context.stopwatch.switch("setup")
    return TrialData(splits, shape_of(splits), sample, device, seed)


def _reversed_order(value: float) -> float:
    """Map a metric to a positive value in reverse order, for ReduceLROnPlateau, whose threshold is relative."""
    return 1 / (1 + value) if value >= 0 else 1 - value
