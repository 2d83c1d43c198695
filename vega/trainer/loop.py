"""The loop over epochs: callbacks, the best epoch, checkpoints and reports. An engine does the arithmetic."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from vega.config.attributes import Config, declared_config, private_config
from vega.config.diagnostics import Diagnostics, suggestion
from vega.errors import TrialFailed
from vega.registry.scope import current_scope, running_scope
from vega.report.ranking import is_finite, known_direction, rank_key
from vega.report.records import Metrics
from vega.report.views import nested_hps
from vega.seeding import derive_seed, seed_globals
from vega.storage.files import copy_file
from vega.storage.layout import weights_name
from vega.trainer.callbacks import Callback, CallbackList
from vega.trainer.job import JobContext, Role
from vega.trainer.metrics import MetricSet, as_metrics, require_finite
from vega.trainer.pacing import Metered, Pacer
from vega.trainer.plan import TrialPlan
from vega.trainer.settings import TrainerSettings, shown_defaults
from vega.trainer.trial_config import TrialConfig

CHECKPOINT_NAME = "checkpoint.pth"
CHECKPOINT_FORMAT = 1


@dataclass(frozen=True)
class Assignment:
    """What a trainer finds in the scope, so that a subclass's constructor need not pass anything on."""

    context: JobContext
    plan: Any
    seed: int
    total_epochs: int


class TrainerBase(ABC):
    trainer_keys: ClassVar[Sequence[str]] = ()  # further keys of the trainer section that it reads from `config`
    settings_class = TrainerSettings

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        scope = running_scope()
        if scope is None or scope.job is None:
            return importlib.import_module("vega.compat.lone_trainer").LoneTrainer(cls, args, kwargs)
        return super().__new__(cls)

    def __init__(
        self, model: Any = None, id: Any = None, hps: Any = None, model_desc: Any = None, **kwargs: Any
    ) -> None:
        assignment: Assignment = current_scope().job
        self._context, self._plan = assignment.context, assignment.plan
        self._settings: TrainerSettings = self._plan.settings
        self._callback_classes: Sequence[type[Callback]] = self._plan.callbacks
        self._history: dict[int, Metrics] = {}
        self._best_weights: Any = None
        job = self._context.job
        self._given_settings = self._plan.trial_config.section["trainer"].plain() or {}
        self.config = Config(shown_defaults(), private_config(declared_config(type(self))), self._given_settings)
        self.worker_id, self.step_name, self.seed = job.trial, self._context.setup.name, assignment.seed
        self.hps = Config(nested_hps(job.hps, job.desc))
        self.model_desc = Config(job.desc)
        self.model = model
        self.epochs = assignment.total_epochs
        self._stopwatch, self._ranks, self._timing_lock = (
            self._context.stopwatch,
            self._context.ranks,
            self._context.timing_lock,
        )
        self.rank, self.world_size, self.is_chief = self._ranks.rank, self._ranks.size, self._ranks.rank == 0
        self._schedule_epochs = max(self.epochs, self._settings.epochs) if job.most_epochs else self.epochs
        self._pacer = Pacer(self._context, self.epochs, self._schedule_epochs)
        self.optimizer: Any = None
        self.lr_scheduler: Any = None
        self.loss: Any = None
        self.train_loader: Any = None
        self.valid_loader: Any = None
        self.valid_metrics: MetricSet = self._plan.new_metrics()
        self.performance: Metrics | None = None
        self.best_performance: Metrics | None = None
        self.should_stop = False  # a callback sets it to end after this epoch
        self.weights_file = str(self._context.folder / weights_name(job.trial))
        self.callbacks = CallbackList(self._callback_classes, self)

    @classmethod
    @abstractmethod
    def plan(cls, trial_config: TrialConfig, diagnostics: Diagnostics) -> TrialPlan | None:
        """Check a recipe for this trainer."""

    def get_local_worker_path(self) -> str:
        return str(self._context.folder)

    def build(self) -> None:
        """Create the model, loaders, loss, optimiser and scheduler. Whatever is already assigned is kept."""
        self._build_missing()

    def train_process(self) -> Any:
        """Train, and return the model with the weights of its best epoch."""
        self.callbacks.fire("init_trainer", {})
        self._build_model()
        self.build()
        self._build_missing()
        self.callbacks.fire("before_train", {})
        if self._plan.trains:
            self._start_schedule()
            for epoch in range(self._restore(), self._last_epoch + 1):
                if not self.should_stop:
                    self._run_epoch(epoch)
        self._stopwatch.switch("ending")
        if self._best_weights is not None and not self._paused:
            self._load_weights(self._best_weights)
        if self._history:
            self.performance = (not self._paused and self.best_performance) or self._history[max(self._history)]
        self.callbacks.fire("after_train", {"summary_perfs": self._summary()})
        return self.model

    def _run_epoch(self, epoch: int) -> None:
        self._stopwatch.switch("train", lap=True)
        seed_globals(derive_seed(self.seed, "epoch", epoch, *[self.rank] * (not self.is_chief)))
        if hasattr(self.train_loader, "set_epoch"):
            self.train_loader.set_epoch(epoch)
        sizes = {"train_num_batches": self._train_batches, "valid_num_batches": self._valid_batches}
        self.callbacks.fire("before_epoch", epoch, sizes)
        self._begin_epoch()
        with self._metered("train_loader", self._train_batches, epoch):
            metrics = as_metrics(self._train_epoch() or {})
        metrics = self._merge_ranks(metrics)
        if self._pacer.epochs != self.epochs and self._context.job.time_limit:
            self.epochs = max(self._pacer.epochs, epoch + 1)
        self.should_stop |= self._pacer.finished and bool(self._pacer.skipped)
        summary: dict[str, Any] = {"loss_avg": metrics.get("train_loss"), "cur_train_perfs": dict(metrics)}
        summary |= {"cur_valid_perfs": None, "best_changed": False}
        settings, watched = self._settings, None
        due = settings.validates and (epoch % settings.valid_interval == 0 or epoch == self._last_epoch)
        if due and is_finite(metrics.get("train_loss", 0)):
            summary |= self._validate(metrics)
            metrics |= summary["cur_valid_perfs"]
            watched = metrics
        if not is_finite(metrics.get("train_loss", 0)):
            self._context.report(epoch, metrics)
            raise TrialFailed(
                f"the training loss is {metrics['train_loss']} in epoch {epoch + 1}; is the learning rate too high?"
            )
        self._after_epoch(watched)
        self.callbacks.fire("after_epoch", epoch, sizes | {"summary_perfs": self._summary(metrics) | summary})
        self._history[epoch] = metrics
        self.should_stop = any(self._ranks.gather(self.should_stop))
        # The checkpoint first: on resume it can supply a missing report, but no report could supply it.
        self._stopwatch.switch("checkpoint", lap=True)
        self._save_checkpoint(epoch)
        self._stopwatch.switch("train")
        self._context.report(epoch, metrics, self.epochs)
        self.should_stop |= self._stopwatch.has_seen_enough

    def _summary(self, *latest: Metrics) -> dict[str, Any]:
        """Vega's `summary_perfs`."""
        epochs = [*self._history.values(), *latest]
        last = epochs[-1] if epochs else {}
        return {
            "loss_avg": last.get("train_loss"),
            "cur_train_perfs": last,
            "best_train_perfs": min(epochs, key=lambda metrics: metrics.get("train_loss", 0), default={}),
            "cur_valid_perfs": last,
            "best_valid_perfs": self.best_performance,
            "best_changed": False,
        }

    @contextmanager
    def _metered(self, name: str, count: int, epoch: int | None = None) -> Iterator[None]:
        """Shorten a pass through its loader, so that a subclass's own loop is shortened too."""
        loader = getattr(self, name)
        if loader is not None and epoch is not None and self._pacer.active and not self._context.job.probe:
            metered = Metered(loader, lambda batches: self._pacer.pace(batches, count, epoch, self._catch_up))
        else:
            metered = self._sampled(loader, count)
        setattr(self, name, metered)
        try:
            yield
        finally:
            if getattr(self, name) is metered:
                setattr(self, name, loader)

    def _begin_epoch(self) -> None:  # noqa: B027
        """The callbacks have made their changes."""

    def _merge_ranks(self, metrics: Metrics) -> Metrics:
        """Return the mean of what the ranks have made of their parts of an epoch."""
        if len(each := self._ranks.gather(metrics)) == 1:
            return metrics
        numeric = (name for name in each[0] if all(isinstance(own.get(name), float) for own in each))
        return each[0] | {name: sum(own[name] for own in each) / len(each) for name in numeric}

    def _sampled(self, loader: Any, count: int) -> Any:
        if loader is None or not (self._context.job.probe or self._context.setup.role is Role.SWEEP):
            return loader
        return Metered(loader, lambda batches: self._stopwatch.sample(batches, count, self._synchronize))

    def _validate(self, training: Metrics) -> dict[str, Any]:
        self.callbacks.fire("before_valid", {})
        self.performance = None
        self.valid_metrics.reset()
        self._stopwatch.switch("valid", lap=True)
        with self._metered("valid_loader", self._valid_batches):
            scores = self._ranks.agree(
                as_metrics(self._valid_epoch() or self.performance or self.valid_metrics.results)
            )
        self._stopwatch.switch("train")
        self.performance = scores
        criterion = self._criterion(scores)
        improved = rank_key(scores, criterion) < rank_key(self.best_performance or {}, criterion)
        if improved:
            self.best_performance, self._best_weights = training | scores, self._copy_weights()
        logs = {"cur_valid_perfs": scores, "best_valid_perfs": self.best_performance, "best_changed": improved}
        self.callbacks.fire("after_valid", logs)
        if improved:  # with anything that a callback has added
            self.best_performance = training | as_metrics(scores)
        return logs | {"cur_valid_perfs": as_metrics(scores)}

    def _criterion(self, scores: Metrics) -> dict[str, Any]:
        """Return what makes an epoch the best: the chosen metric and, among equals, the validation loss."""
        preferred = [name for name in self._context.setup.objectives if name in scores]
        key = self._settings.perfs_cmp_key or next(iter([*preferred, *scores]), "")
        if key not in scores:
            raise TrialFailed(f"perfs_cmp_key '{key}' is not a validation metric{suggestion(key, scores)}")
        require_finite(scores, [key])
        directions: Mapping[str, Any] = {"loss": "min"} | self._plan.metrics() | self._context.setup.objectives
        way = self._settings.perfs_cmp_mode or directions.get(key) or self.valid_metrics.directions(True).get(key)
        if (way := way or known_direction(key)) is None:
            raise TrialFailed(f"it is not known whether a lower or a higher '{key}' is better; set perfs_cmp_mode")
        return {key: way} | ({"loss": "min"} if key != "loss" and is_finite(scores.get("loss")) else {})

    def _save_checkpoint(self, epoch: int) -> None:
        if not self._settings.save_checkpoint and not self._last_epoch == epoch < self.epochs - 1:
            return
        progress = {
            "format": CHECKPOINT_FORMAT,
            "epoch": epoch,
            "hps": self._context.job.hps,
            "history": self._history,
            "best_performance": self.best_performance,
            "best_weight": self._best_weights,
            "should_stop": self.should_stop,
            "skipped": self._pacer.skipped,
            "callbacks": self.callbacks.state_dict(),
        }
        path = self._context.folder / CHECKPOINT_NAME
        self._write_checkpoint(path, progress)
        if not self.is_chief:
            return
        self._stopwatch.note_size("checkpoint_bytes", path.stat().st_size * self._settings.checkpoints_kept)
        if (keep := self._settings.keep_checkpoint_max) > 1:
            path.with_stem(f"checkpoint_{epoch - keep}").unlink(missing_ok=True)
            copy_file(path, path.with_stem(f"checkpoint_{epoch}"))

    def _restore(self) -> int:
        """Take up this trial's own checkpoint, if it has one, and return the next epoch."""
        path = self._context.folder / CHECKPOINT_NAME
        if self._context.job.attempt == 1 or not path.exists():
            return 0
        progress = self._read_checkpoint(path)
        self._history, self.should_stop = progress["history"], progress["should_stop"]
        self.best_performance, self._best_weights = progress["best_performance"], progress["best_weight"]
        self.callbacks.load_state_dict(progress["callbacks"])
        self._pacer.skipped = progress["skipped"]
        if progress["hps"] != self._context.job.hps:  # a clone takes its donor's state, but not its values
            self._retune({})
        for epoch in sorted(self._history.keys() - self._context.job.history.keys()):
            self._context.report(epoch, self._history[epoch])
        return int(progress["epoch"]) + 1

    @property
    def _last_epoch(self) -> int:
        """Of this job."""
        return min(self._context.job.pause_at or self.epochs, self.epochs) - 1

    @property
    def _paused(self) -> bool:
        return 0 < len(self._history) < self.epochs and self._last_epoch in self._history and not self.should_stop

    @property
    def _train_batches(self) -> int:
        return _capped(self.train_loader, self._settings.max_train_steps)

    @property
    def _valid_batches(self) -> int:
        return _capped(self.valid_loader, self._settings.max_valid_steps)

    @abstractmethod
    def _train_epoch(self) -> Metrics | None:
        """Train for one epoch; may return metrics."""

    @abstractmethod
    def _valid_epoch(self) -> Metrics | None:
        """Return the validation metrics, or assign them to `performance`, or feed `valid_metrics`."""

    @abstractmethod
    def _build_model(self) -> None: ...

    @abstractmethod
    def _build_missing(self) -> None: ...

    @abstractmethod
    def _start_schedule(self) -> None: ...

    @abstractmethod
    def _catch_up(self, epochs: float) -> None:
        """Move the schedule on to this position."""

    @abstractmethod
    def _synchronize(self) -> None:
        """Wait for the device."""

    @abstractmethod
    def _retune(self, params: Mapping[str, Any]) -> None:
        """Go on as if the optimiser had been built with its configured values, and these over them."""

    @abstractmethod
    def _after_epoch(self, validation: Metrics | None) -> None: ...

    @abstractmethod
    def _copy_weights(self) -> Any: ...

    @abstractmethod
    def _load_weights(self, weights: Any) -> None: ...

    @abstractmethod
    def _write_checkpoint(self, path: Path, progress: dict[str, Any]) -> None: ...

    @abstractmethod
    def _read_checkpoint(self, path: Path) -> dict[str, Any]:
        """Restore the engine's own state, and return the progress that was saved with it."""


def _capped(loader: Any, limit: int | None) -> int:
    return 0 if loader is None else min(len(loader), limit or len(loader))
