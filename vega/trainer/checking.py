"""Checking everything that the torch trainer reads, and making a plan of it.

Finding the preprocessing that comes with the weights a trial starts from.

Weights only make sense for inputs that are scaled and coded as their training data was, and for the same order of
classes. So a trial that takes trained weights takes their preprocessing too, instead of fitting its own.
Which callbacks a trainer has: those that the file names, and those that other keys or callbacks ask for.
"""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from vega.config.attributes import declared_config, private_config, read_mapping
from vega.config.binding import bind, build, find_component, signature_of
from vega.config.diagnostics import Diagnostics, suggestion
from vega.config.dialect import PLUGIN_GUIDE
from vega.config.node import Node
from vega.datasets.plan import DataPlan, plan_data
from vega.datasets.pretrained import ExpectedImages, only_restates, with_expected_images
from vega.networks.mindspore.limits import users_cells
from vega.networks.spec import Compressed, NetworkSpec, plan_network
from vega.registry import ClassType
from vega.report.models import FITTED_KEY, find_model
from vega.trainer.callbacks import REPLACEMENTS, Callback
from vega.trainer.distillation import plan_distillation
from vega.trainer.distribution import Distribution, read_distribution
from vega.trainer.evaluator import plan_evaluators
from vega.trainer.job import Role
from vega.trainer.network_plan import NetworkPlan, plan_metrics
from vega.trainer.parts import BoundComponent, plan_loss, plan_optimizer
from vega.trainer.replay import PbaTrainerCallback, PbtTrainerCallback, read_policy
from vega.trainer.schedule import plan_schedule
from vega.trainer.settings import ModelSettings, TrainerSettings
from vega.trainer.trial_config import Candidate, TrialConfig
from vega.users_code import is_built_in

_EXPORT_CARD = "model.json"
# Vega's callbacks whose work is the loop's own here.
_PARTS_OF_THE_LOOP = """ModelBuilder RuntimeCallback ModelStatistics MetricsEvaluator ModelCheckpoint PerformanceSaver
    LearningRateScheduler ProgressLogger ReportCallback""".split()  # noqa: SIM905
_VEGAS_ARGUMENTS = ("model", "id", "hps", "model_desc")
# With whether leaving it out would change the result.
_MINDSPORES_KEYS = {"amp_level": True, "export": True, "execute_mode": False, "dataset_sink_mode": False}
_LOSS_PARAMS = {"label_smoothing": "label_smoothing", "class_weights": "weight", "class_weight": "weight"}
_MODELS_KEYS = ("pretrained_model_file", "model_desc_file")


def inherited_preprocessing(
    candidate: Candidate, model: ModelSettings, loads_weights: bool, teacher: str | None
) -> Mapping[str, Any]:
    """Return the preprocessing that this trial must apply, or an empty mapping if it is to fit its own.

    `model.head` and `model.pretrained` say that the weights are being moved to another problem, which has classes and
    columns of its own. A student that starts from nothing takes its teacher's, since both see the same inputs.
    """
    is_same_problem = loads_weights and (model.pretrained or not model.head)
    if is_same_problem and (candidate.weights or candidate.preprocessing):
        return candidate.preprocessing
    if is_same_problem and model.pretrained_model_file:
        return _stored_with(Path(model.pretrained_model_file), model.model_desc_file)
    if teacher and Path(teacher).exists():  # during the check, an earlier step may still have to write it
        return dict(find_model(Path(teacher)).fitted_to.get("preprocessing") or {})
    return {}


def _stored_with(weights: Path, desc_file: str | None) -> Mapping[str, Any]:
    """Look in the description beside a file of weights, and then in the one that the step names."""
    beside = _EXPORT_CARD if weights.stem == "model" else f"desc_{weights.stem.removeprefix('model_')}.json"
    for path in (weights.parent / beside, *([Path(desc_file)] if desc_file else [])):
        if path.is_file() and (found := (read_mapping(path).get(FITTED_KEY) or {}).get("preprocessing")):
            return dict(found)
    return {}


def plan_callbacks(trainer: Node, role: Role, diagnostics: Diagnostics) -> tuple[type[Callback], ...]:
    node = trainer["callbacks"]
    found = _named(node, diagnostics)
    if choosers := [callback for callback in found if callback.enable_callbacks]:
        lists = [_named(Node.of(chooser.enable_callbacks, node.origin), diagnostics) for chooser in choosers]
        found = list(dict.fromkeys(chain(choosers, *lists)))
    disabled = {item.as_text for callback in found for item in Node.of(callback.disable_callbacks).items}
    found = [callback for callback in found if callback.__name__ not in disabled]
    if trainer["all_configs"].given and role is Role.TRAIN and PbtTrainerCallback not in found:
        found.append(PbtTrainerCallback)
    if read_policy(trainer["augment"], diagnostics) and PbaTrainerCallback not in found:
        found.append(PbaTrainerCallback)
    for name in REPLACEMENTS:
        if len(providers := [callback.__name__ for callback in found if hasattr(callback, name)]) > 1:
            diagnostics.error(node, f"{' and '.join(providers)} each replace {name}, and only one can")
    return tuple(found)


def declared_keys(owner: Any) -> list[str]:
    """Return the keys of the trainer section that a trainer class or a callback says it reads."""
    return [*owner.trainer_keys, *private_config(declared_config(owner))]


def _named(node: Node, diagnostics: Diagnostics) -> list[type[Callback]]:
    found: list[type[Callback]] = []
    for item in (item for item in node.items if item.as_text not in _PARTS_OF_THE_LOOP):
        callback = find_component(ClassType.CALLBACK, item, diagnostics)
        for key, child in item.without("type").entries.items():
            diagnostics.error(
                child, f"a callback takes no arguments; put '{key}' in the trainer section for it to read"
            )
        if inspect.isclass(callback) and issubclass(callback, Callback):
            found.append(callback)
        elif callback is not None:
            diagnostics.error(item, "a callback must extend vega.Callback")
    return found


def plan_network_trial(
    component: Any, trial_config: TrialConfig, diagnostics: Diagnostics, engine_keys: Sequence[str] = ()
) -> NetworkPlan | None:
    """Another engine, which goes on to translate the plan, names the keys that it reads itself."""
    errors, section = diagnostics.error_count, trial_config.section
    trainer = section["trainer"]
    if "amp" in trainer:  # its name before Vega 1.7
        trainer = trainer.without("amp").with_entries({"use_amp": trainer.entries.get("use_amp", trainer["amp"])})
    data = plan_data(section["dataset"], diagnostics)
    if data:
        suited = Node.of(data.trainer_defaults(), trainer.origin).entries
        trainer = trainer.with_entries({key: value for key, value in suited.items() if not trainer[key].given})
    callbacks = plan_callbacks(trainer, trial_config.role, diagnostics)
    own = [name for name in signature_of(component).options if name not in _VEGAS_ARGUMENTS]
    declared = [*own, *engine_keys, *(key for owner in (component, *callbacks) for key in declared_keys(owner))]
    for key in (_LOSS_PARAMS.keys() & trainer.entries.keys()) - set(declared):
        diagnostics.error(
            trainer[key], f"is an option of the loss: write loss: {{params: {{{_LOSS_PARAMS[key]}: ...}}}}"
        )
    for key in (_MINDSPORES_KEYS.keys() & trainer.entries.keys()) - set(declared):
        (diagnostics.error if _MINDSPORES_KEYS[key] else diagnostics.warn)(
            trainer[key], "is for the mindspore back end only"
        )
    for key in _MODELS_KEYS:
        if key not in declared and trainer[key].plain():
            diagnostics.error(trainer[key], "is not read here; move it to the step's `model` section")
    misplaced = (*_LOSS_PARAMS, *_MINDSPORES_KEYS, *_MODELS_KEYS)
    read_elsewhere = ["type", *declared, *(key for key in misplaced if key in trainer)]
    settings = TrainerSettings(**bind(TrainerSettings, trainer, diagnostics, elsewhere=read_elsewhere))
    own_section = Node({key: trainer[key] for key in own if key in trainer}, trainer.origin)
    arguments = bind(component, own_section, diagnostics, supplied=_VEGAS_ARGUMENTS)
    if settings.task != "Classification":
        diagnostics.error(trainer["task"], f"Vega's {settings.task} task is not in this version; see {PLUGIN_GUIDE}")
    if settings.refit and trial_config.role is Role.SEARCH:
        diagnostics.error(trainer["refit"], "a search needs its validation data; only a fully-train step can refit")

    if settings.refit and data and data.splits["train"].settings.folds > 1:
        diagnostics.error(
            trainer["refit"], "leaves nothing to validate on, so it cannot go with the data set's `folds`"
        )
    network = None
    if trial_config.desc is not None and trial_config.desc.given:
        network = plan_network(trial_config.desc, diagnostics)
    elif trial_config.desc is not None and all(map(is_built_in, (component, *callbacks))):
        diagnostics.error(section["model"], "no network is given; write model: {model_desc: {type: ...}}")
    if not section["dataset"].given:
        diagnostics.error(section["dataset"], "is required, as in dataset: {type: Digits}")
    distribution = read_distribution(trainer, diagnostics)
    if distribution and distribution.shards > 1 and section["evaluator"]["device_evaluator"].given:
        diagnostics.error(section["evaluator"]["device_evaluator"], "cannot go with a mesh; add a BenchmarkPipeStep")
    if not engine_keys:
        _refuse_mindspores(network, distribution, trainer, diagnostics)
    evaluator, device_evaluator = plan_evaluators(section["evaluator"], diagnostics)
    parts: dict[str, Any] = {
        "model": build(ModelSettings, section["model"], diagnostics),
        "data": data,
        "device_evaluator": device_evaluator,
        "distillation": plan_distillation(settings.distill, diagnostics),
        "optimizer": plan_optimizer(settings.optimizer, diagnostics),
        "schedule": plan_schedule(settings.lr_scheduler, diagnostics),
        "loss": plan_loss(settings.loss, diagnostics),
        "metric_parts": plan_metrics(settings.metric.items or (settings.metric,), diagnostics),
        "evaluator_metrics": plan_metrics(evaluator.metric.items if evaluator else (), diagnostics),
    }
    if diagnostics.error_count > errors:
        return None
    loads_weights = settings.load_weights_file or isinstance(network, Compressed)  # a search cuts its parent's to size
    teacher = parts["distillation"] and parts["distillation"].teacher
    with diagnostics.blaming(section["model"]):
        fitted = inherited_preprocessing(trial_config.candidate, parts["model"], loads_weights, teacher)
        earlier = fitted or (
            trial_config.candidate.preprocessing if loads_weights else {}
        )  # a new head keeps the scaling
        data = with_expected_images(parts["data"], lambda: ExpectedImages.stored(earlier))
        only_scores = trial_config.role is Role.EVALUATE and (not data.names_transforms or only_restates(data, fitted))
        parts["data"] = data.for_model(fitted, diagnostics, keep_transforms=only_scores)
    if distribution:
        settings = replace(settings, epochs=settings.epochs * distribution.size ** int(distribution.scale_epochs))
        parts |= _spread(distribution, parts["data"], parts["optimizer"], trainer["distributed"], diagnostics)
    plan = NetworkPlan(
        distribution=distribution,
        trial_config=trial_config,
        trainer=BoundComponent(trainer, component, arguments),
        settings=settings,
        network=network,
        callbacks=callbacks,
        evaluator=evaluator,
        **parts,
    )
    known = [*plan.new_metrics().directions(), "loss"]
    if (name := settings.perfs_cmp_key) and name not in known and not plan.runs_users_code:
        diagnostics.error(trainer["perfs_cmp_key"], f"'{name}' is not a validation metric{suggestion(name, known)}")
    return plan


def _refuse_mindspores(
    network: NetworkSpec | None, how: Distribution | None, trainer: Node, diagnostics: Diagnostics
) -> None:
    for cell in users_cells(network) if network else ():
        diagnostics.error(cell.node["type"], "is a MindSpore Cell, which needs `backend: mindspore`")
    if how and how.engine != "torch":
        diagnostics.error(trainer["distributed"], f"the launcher '{how.launcher}' needs `backend: mindspore`")


def _spread(
    how: Distribution, data: DataPlan, optimizer: BoundComponent, node: Node, diagnostics: Diagnostics
) -> dict[str, Any]:
    """Return the data and the optimiser as each rank has them."""
    train = data.splits["train"]
    if train.settings.folds > 1 or optimizer.component is torch.optim.LBFGS:
        diagnostics.error(node, "cannot go with the data set's `folds`, or with LBFGS")
    if not how.scale_batch_size:
        each, odd = divmod(train.settings.batch_size, how.size)
        if odd:
            diagnostics.error(train.node["batch_size"], f"cannot be divided among {how.size} ranks")
        train = replace(train, settings=replace(train.settings, batch_size=max(each, 1)))
    if how.lr_factor != 1:
        rate = optimizer.arguments.get("lr", signature_of(optimizer.component).options["lr"].default)
        optimizer = replace(optimizer, arguments=optimizer.arguments | {"lr": rate * how.lr_factor})
    return {"data": replace(data, splits=data.splits | {"train": train}), "optimizer": optimizer}
