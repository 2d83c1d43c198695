"""`vega.Trainer`, which offers the original Vega trainer's hooks and attributes on top of the `fit` loop."""

from operator import attrgetter
from types import SimpleNamespace
from typing import Any, ClassVar

from vega.config.attributes import Config, declared_config, private_config
from vega.config.diagnostics import Diagnostics
from vega.registry.scope import current_scope, running_scope
from vega.report.records import Metrics
from vega.report.views import nested_hps
from vega.trainer.callbacks import CallbackList
from vega.trainer.checking import plan_network_trial
from vega.trainer.engines.torch.plan import TorchPlan
from vega.trainer.learner import Learner
from vega.trainer.loop import Passes, fit
from vega.trainer.plan import TrainerBase, TrialPlan
from vega.trainer.settings import TrainerSettings, shown_defaults
from vega.trainer.spec import TrainingSpec
from vega.trainer.standalone import StandaloneTrainer
from vega.trainer.state import Assignment
from vega.trainer.trial_config import TrialConfig


class _Forwarded:
    """A descriptor that forwards a trainer attribute to its owner, such as `model` to `vega_learner.engine.model`."""

    def __init__(self, path: str) -> None:
        self._owner_path, _, self._name = f"vega_learner.{path}".rpartition(".")

    def _owner(self, trainer: object) -> object:
        if hasattr(trainer, "vega_learner"):
            return attrgetter(self._owner_path)(trainer)
        # A subclass may use the attribute until it calls the base's constructor, which starts afresh.
        return vars(trainer).setdefault("_assigned_early", SimpleNamespace())

    def __get__(self, trainer: object, kind: type | None = None) -> Any:
        return self if trainer is None else getattr(self._owner(trainer), self._name)

    def __set__(self, trainer: object, value: object) -> None:
        setattr(self._owner(trainer), self._name, value)

    def __delete__(self, trainer: object) -> None:
        self.__set__(trainer, None)


class Trainer(TrainerBase):
    """Trains a torch module. Subclasses may override `build`, `_train_epoch` and `_valid_epoch`."""

    settings_class = TrainerSettings
    learner_class: ClassVar[type[Learner]] = Learner

    model = _Forwarded("engine.model")
    loss = _Forwarded("engine.loss")
    optimizer = _Forwarded("engine.optimizer")
    lr_scheduler = _Forwarded("engine.lr_scheduler")
    device = _Forwarded("engine.device")
    train_loader = _Forwarded("loaders.train")
    valid_loader = _Forwarded("loaders.valid")
    epochs = _Forwarded("state.epochs")
    performance = _Forwarded("state.performance")
    best_performance = _Forwarded("state.best_performance")
    should_stop = _Forwarded("state.should_stop")
    valid_metrics = _Forwarded("valid_metrics")
    weights_file = _Forwarded("weights_file")
    callbacks = _Forwarded("callbacks")

    def __init_subclass__(cls, **kwargs: object) -> None:
        """Keep a class attribute such as `model = None` from hiding the engine's."""
        super().__init_subclass__(**kwargs)
        for name, attribute in vars(Trainer).items():
            if isinstance(attribute, _Forwarded):
                if isinstance(getattr(cls, name), property):  # the engine would never call it
                    raise TypeError(f"{cls.__name__}.{name} cannot be a property; assign it in build() instead")
                setattr(cls, name, attribute)

    def __new__(cls, *args: object, **kwargs: object) -> Any:
        scope = running_scope()
        if scope is None or scope.job is None:
            return StandaloneTrainer(cls, args, kwargs)
        return super().__new__(cls)

    def __init__(
        self, model: Any = None, id: Any = None, hps: Any = None, model_desc: Any = None, **kwargs: Any
    ) -> None:
        assignment: Assignment[TrainingSpec] = current_scope().job
        job, ranks = assignment.context.job, assignment.context.ranks
        given = assignment.plan.trial_config.section["trainer"].plain() or {}
        self.config = Config(shown_defaults(), private_config(declared_config(type(self))), given)
        self.hps = Config(nested_hps(job.hps, job.desc))
        self.model_desc = Config(job.desc)
        self.worker_id, self.step_name, self.seed = job.trial, assignment.context.setup.name, assignment.seed
        self.rank, self.world_size, self.is_chief = ranks.rank, ranks.size, ranks.rank == 0
        # The prefix leaves the plain name free for subclasses.
        self.vega_learner = self.learner_class(assignment, CallbackList(assignment.plan.callbacks, given))
        self.vega_learner.steps = self
        if model is not None:
            self.model = model
        self.callbacks.fire("set_trainer", self)

    @classmethod
    def plan(cls, trial_config: TrialConfig, diagnostics: Diagnostics) -> TrialPlan | None:
        return plan_network_trial(TorchPlan, cls, trial_config, diagnostics)

    def get_local_worker_path(self) -> str:
        """Return the folder for this trial's files."""
        return str(self.vega_learner.context.folder)

    def build(self) -> None:
        """Create those of the model, loaders, loss, optimizer and scheduler that are not assigned yet."""
        self.vega_learner.build()

    def train_process(self) -> Any:
        """Train, and return the model with the weights of its best epoch."""
        learner = self.vega_learner
        learner.callbacks.fire("init_trainer", {})
        learner.build_model()
        self.build()
        learner.build()  # the parts that a subclass's `build` has left out
        # Looked up at each call, since a callback may assign them.
        passes = Passes(lambda: self._train_epoch(), lambda: self._valid_epoch())
        fit(learner.state, learner, learner.loaders, learner.callbacks, passes)
        return self.model

    def _train_epoch(self) -> Metrics | None:
        """Train for one epoch, and return its metrics or None."""
        return self.vega_learner.train_epoch()

    def _valid_epoch(self) -> Metrics | None:
        """Validate for one epoch. An override may return metrics, assign `performance`, or feed `valid_metrics`."""
        return self.vega_learner.valid_epoch()

    def make_batch(self, batch: Any) -> Any:
        """Return a loader's batch as the engine's tensors, on its device."""
        return self.vega_learner.engine.make_batch(batch)

    def train_step(self, batch: Any) -> dict[str, Any]:
        """Train on one batch, and return at least `loss`."""
        return self.vega_learner.engine.train_step(batch)

    def valid_step(self, batch: Any) -> dict[str, Any]:
        """Run the model on one validation batch, and return at least `valid_batch_output`."""
        return self.vega_learner.engine.valid_step(batch)
