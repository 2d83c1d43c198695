"""A trainer that is made outside a pipeline, or by a step. It becomes a trial of its own when told to train."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from vega.config.attributes import Config, declared_config, private_config
from vega.config.diagnostics import raising
from vega.config.general import GeneralSettings
from vega.config.node import Node, Origin, flatten, typed
from vega.datasets.base import SPLITS
from vega.datasets.plan import DataPlan, SplitPlan, SplitSettings
from vega.errors import InputError
from vega.registry import ClassFactory, ClassType
from vega.registry.scope import Scope, entered, running_scope
from vega.storage.layout import TaskFolder
from vega.trainer.cache import Cache
from vega.trainer.job import Job, JobContext, Role, StepSetup
from vega.trainer.plan import TrainerBase
from vega.trainer.settings import shown_defaults
from vega.trainer.spec import TrainingSpec
from vega.trainer.state import Assignment
from vega.trainer.timing import Stopwatch
from vega.trainer.trial_config import Candidate, resolve

_STEP = "train"
_ARGUMENTS = ("model", "id", "hps", "model_desc")


def get_trainer(name: str = "Trainer", **arguments: object) -> Any:
    """Build a registered trainer, as Vega's function of this name does."""
    return ClassFactory.get_cls(ClassType.TRAINER, name)(**arguments)


class StandaloneTrainer:
    """A proxy for a trainer whose constructor has to wait, since its `config` and loaders are still to be assigned.

    It stores assigned attributes until `train_process` builds the real trainer, and then forwards reads to that one.
    """

    def __init__(self, kind: type[TrainerBase], args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        given = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
        step = Node.of(scope.section if (scope := running_scope()) else {})
        parts = {name: value for name, value in shown_defaults().items() if isinstance(value, dict)}
        own = typed(step["trainer"]).without("type").plain() or {}
        config = Config({"epochs": 1}, parts, private_config(declared_config(kind)), own)
        vars(self).update(_kind=kind, _call=(args, kwargs), _given=given, _step=step)
        vars(self).update(config=config, _assigned={}, _real=None)

    @property  # type: ignore[misc]
    def __class__(self) -> type[Any]:
        """The class of the trainer that this stands for, so that `isinstance` accepts it."""
        kind: type[Any] = self._kind
        return kind

    def __reduce__(self) -> tuple[object, ...]:
        """Name the proxy's own class, since pickle would refuse it for differing from `__class__`."""
        return object.__new__, (StandaloneTrainer,), vars(self)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "epochs":
            self.config.epochs = value
        elif name == "config":
            vars(self)["config"] = private_config(value)
        else:
            self._assigned[name] = value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in self._assigned:
            return self._assigned[name]
        if self._real is not None:
            return getattr(self._real, name)
        if name in (known := {"model": None, **self._given, "epochs": self.config.get("epochs", 1)}):
            return known[name]
        raise AttributeError(f"outside a pipeline, a trainer has '{name}' only once train_process() has run")

    def train_process(self) -> Any:
        """Train in this process, keeping no files, and return the model with the weights of its best epoch."""
        loader, hps = self._assigned.get("train_loader"), flatten(self._given.get("hps") or {})
        batch = (torch.zeros(2, 1), torch.zeros(2)) if loader is None else next(iter(loader))
        stand_in = _StandInData(batch, getattr(getattr(loader, "dataset", None), "num_classes", None))
        desc = Config(self._given.get("model_desc") or {}).to_dict()
        if not desc and self._given.get("model") is None and "model" not in self._assigned:
            desc = typed(self._step["model"]["model_desc"]).plain() or {}
        described = Node.of(desc, Origin(path="model_desc")) if desc else None
        candidate = replace(Candidate.of("hps", hps, desc), desc=described)
        trial_config = resolve(self._section(loader is not None), candidate, Role.TRAIN)
        with raising() as diagnostics:
            plan: TrainingSpec = self._kind.plan(trial_config, diagnostics)
        if not self._step["dataset"].given:
            split = SplitPlan(Node({}), SplitSettings(transforms=Node(), problem=Node()), {}, ())
            plan = replace(plan, data=DataPlan(Node({}), lambda: stand_in, dict.fromkeys(SPLITS, split)))
        job = Job(trial=self._given.get("id") or 1, seed=plan.settings.seed or 0, hps=hps, desc=desc)
        with _in_a_scratch_task(plan, job):
            args, kwargs = self._call
            vars(self)["_real"] = real = self._kind(*args, **kwargs)
            stand_in.is_sealed = True
            for name, value in self._assigned.items():
                setattr(real, name, value)
            return real.train_process()

    def _section(self, has_loader: bool) -> Node:
        defaults = {"save_checkpoint": False, "channels_last": False}
        defaults["with_valid"] = "valid_loader" in self._assigned or not has_loader or self._step["dataset"].given
        given = {key: value for key, value in self.config.items() if not _is_empty(value)}
        model = {"pretrained_model_file": str(file)} if (file := self._given.get("pretrained_model_file")) else {}
        dataset = self._step["dataset"].plain() or {"type": "Digits"}  # which only passes the check, and is replaced
        return Node.of({"trainer": defaults | given, "model": model, "dataset": dataset}, Origin("config"))


@contextmanager
def _in_a_scratch_task(plan: TrainingSpec, job: Job) -> Iterator[None]:
    """Enter the scope of a job whose reports go nowhere, and whose task folder is removed afterwards."""
    section, outer = plan.trial_config.section, running_scope()
    category = outer.general.device_category if outer and outer.general else os.environ.get("DEVICE_CATEGORY", "GPU")
    general = GeneralSettings(device_category=category)  # type: ignore[arg-type]
    with tempfile.TemporaryDirectory() as scratch:
        folder = TaskFolder(Path(scratch))
        setup = StepSetup(name=_STEP, role=Role.TRAIN, section=section, general=general, objectives={}, folder=folder)
        context = JobContext(setup, job, lambda message: False, Cache(), Stopwatch())
        context.folder.mkdir(parents=True)
        assignment = Assignment(context, plan, job.seed, plan.settings.epochs)
        with entered(Scope(_STEP, section.plain(), folder.root, job=assignment, general=general, trial=job.trial)):
            yield


@dataclass
class _StandInData:
    """A placeholder dataset that gives the user's sample batch, to infer shapes. Once sealed, reading it raises."""

    batch: object
    num_classes: int | None
    is_sealed: bool = False

    def __len__(self) -> int:
        return 100

    def __getitem__(self, index: int) -> None:
        return None

    def collate_fn(self, items: object) -> object:
        if self.is_sealed:
            raise InputError("outside a pipeline, assign the trainer's train_loader and valid_loader")
        return self.batch


def _is_empty(section: object) -> bool:
    return isinstance(section, Mapping) and not any(section.values())
