"""Checking every section that the training of a network reads, and making a plan of them."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import torch

from vega.config.attributes import declared_config, private_config, read_mapping
from vega.config.binding import bind, build, find_component, signature_of
from vega.config.diagnostics import Diagnostics, suggestion
from vega.config.node import Node, typed
from vega.datasets.plan import DataPlan, plan_data
from vega.datasets.pretrained import ExpectedImages, only_restates, with_expected_images
from vega.networks.spec import Compressed, plan_network
from vega.registry import ClassType
from vega.registry.scope import running_scope
from vega.report.models import FITTED_KEY, find_model
from vega.trainer.callbacks import REPLACEMENTS, Callback
from vega.trainer.distillation import Distillation
from vega.trainer.distribution import Distribution, read_distribution
from vega.trainer.engine import EngineKeys
from vega.trainer.evaluator import HostEvaluator, plan_evaluators
from vega.trainer.job import Role
from vega.trainer.lineage import TEMPERATURE, lineage_in
from vega.trainer.network_plan import NetworkPlan
from vega.trainer.parameter_groups import GROUPING_KEYS
from vega.trainer.parts import BoundComponent, plan_loss, plan_metrics, plan_optimizer
from vega.trainer.plan import TrainerBase
from vega.trainer.replay import PbaTrainerCallback, PbtTrainerCallback, read_policy
from vega.trainer.schedule import plan_schedule
from vega.trainer.settings import EvaluatorSettings, MindSporeSettings, ModelSettings, TrainerSettings
from vega.trainer.trial_config import TrialConfig
from vega.users_code import is_built_in

_EXPORT_CARD = "model.json"
# Vega's built-in callbacks. The loop does their work itself, so naming one changes nothing.
_PARTS_OF_THE_LOOP = """ModelBuilder RuntimeCallback ModelStatistics MetricsEvaluator ModelCheckpoint PerformanceSaver
    LearningRateScheduler ProgressLogger ReportCallback""".split()  # noqa: SIM905
_VEGAS_ARGUMENTS = ("model", "id", "hps", "model_desc")
_LOSS_PARAMS = {"label_smoothing": "label_smoothing", "class_weights": "weight", "class_weight": "weight"}
_MODELS_KEYS = ("pretrained_model_file", "model_desc_file")

Plan = TypeVar("Plan", bound=NetworkPlan)


def plan_network_trial(
    kind: type[Plan], component: type[TrainerBase], trial_config: TrialConfig, diagnostics: Diagnostics
) -> Plan | None:
    """Check a network's trial. Return a `kind`, the engine's plan class, or None after reporting every mistake."""
    errors, section = diagnostics.error_count, trial_config.section
    trainer = section["trainer"]
    if "amp" in trainer:  # its name before Vega 1.7
        trainer = trainer.without("amp").with_entries({"use_amp": trainer.entries.get("use_amp", trainer["amp"])})
    data = plan_data(section["dataset"], diagnostics)
    if data:
        suited = Node.of(data.trainer_defaults(), trainer.origin).entries
        trainer = trainer.with_entries({key: value for key, value in suited.items() if not trainer[key].given})
    callbacks = _plan_callbacks(trainer, trial_config.role, diagnostics)
    own = [name for name in signature_of(component).options if name not in _VEGAS_ARGUMENTS]
    plugins_keys = list(chain(own, _declared_keys(component), *map(_declared_keys, callbacks)))
    settings = _read_settings(trainer, plugins_keys, kind.keys, diagnostics)
    own_section = Node({key: trainer[key] for key in own if key in trainer}, trainer.origin)
    arguments = bind(component, own_section, diagnostics, supplied=_VEGAS_ARGUMENTS)
    if settings.refit and trial_config.role is Role.SEARCH:
        diagnostics.error(trainer["refit"], "a search needs its validation data; only a fully-train step can refit")
    if settings.refit and data and data.splits["train"].settings.folds > 1:
        reason = "leaves nothing to validate on, so it cannot go with the data set's `folds`"
        diagnostics.error(trainer["refit"], reason)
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
    kind.check_network_and_launcher(network, distribution, trainer, diagnostics)
    evaluator, device_evaluator = plan_evaluators(section["evaluator"], diagnostics)
    _check_evaluator_keys(section["evaluator"], kind.keys, diagnostics)
    model = build(ModelSettings, section["model"], diagnostics)
    distillation = build(Distillation, settings.distill, diagnostics) if settings.distill.plain() else None
    if distillation:
        scope = running_scope()
        distillation = distillation.located(scope.task_dir if scope else None, trial_config.candidate.weights)
    optimizer = plan_optimizer(settings.optimizer, diagnostics)
    for key in GROUPING_KEYS:
        if getattr(settings, key) and optimizer and optimizer.component is torch.optim.LBFGS:
            diagnostics.error(trainer[key], "cannot go with LBFGS, which treats all parameters alike")
    schedule = plan_schedule(settings.lr_scheduler, diagnostics)
    loss = plan_loss(settings.loss, diagnostics)
    facts = reader.metric_arguments() if data and (reader := data.reader("train")) else {}
    metric_parts = plan_metrics(settings.metric.items or (settings.metric,), diagnostics, facts)
    evaluator_metrics = plan_metrics(evaluator.metric.items if evaluator else (), diagnostics, facts)
    _check_problem(trainer, settings, data, diagnostics)
    if diagnostics.error_count > errors or not (model and data and optimizer and schedule and loss):
        return None
    plan = kind(
        trial_config=trial_config,
        trainer=BoundComponent(trainer, component, arguments),
        settings=settings,
        model=model,
        data=data,
        network=network,
        optimizer=optimizer,
        schedule=schedule,
        loss=loss,
        metric_parts=metric_parts,
        callbacks=callbacks,
        evaluator=evaluator,
        evaluator_metrics=evaluator_metrics,
        device_evaluator=device_evaluator,
        distillation=distillation,
        distribution=distribution,
    )
    with diagnostics.blaming(section["model"]):
        plan = replace(plan, data=_with_inherited_preprocessing(plan, diagnostics), lineage=_inherited_lineage(plan))
    if distribution:
        plan = _for_each_rank(plan, distribution, diagnostics)
    known = [*plan.new_metrics().directions(), "loss"]
    if (name := settings.perfs_cmp_key) and name not in known and not plan.runs_users_code:
        diagnostics.error(trainer["perfs_cmp_key"], f"'{name}' is not a validation metric{suggestion(name, known)}")
    return plan


def _read_settings(
    trainer: Node, plugins_keys: list[str], engine: EngineKeys, diagnostics: Diagnostics
) -> TrainerSettings:
    """Read the trainer section, and refuse each key that neither the engine honors nor a plug-in reads."""
    unclaimed = trainer.without(*plugins_keys)
    for key in _LOSS_PARAMS.keys() & unclaimed.entries.keys():
        written = f"loss: {{params: {{{_LOSS_PARAMS[key]}: ...}}}}"
        diagnostics.error(trainer[key], f"is an option of the loss: write {written}")
    for key in _MODELS_KEYS:
        if unclaimed[key].plain():
            diagnostics.error(trainer[key], "is not read here; move it to the step's `model` section")
    # `train_report_steps` is also a key of Vega's, and an engine that does not honor it leaves the warning to `bind`.
    others = [key for key in signature_of(MindSporeSettings).options if key not in TrainerSettings.vega_keys]
    elsewhere = ["type", *plugins_keys, *(key for key in (*_LOSS_PARAMS, *_MODELS_KEYS, *others) if key in trainer)]
    elsewhere += [key for key in signature_of(MindSporeSettings).options if key in engine.honored]
    settings = TrainerSettings(**bind(TrainerSettings, trainer, diagnostics, elsewhere=elsewhere))
    for key, node in trainer.entries.items():
        if node.given and (key in signature_of(TrainerSettings) or (key in others and key in unclaimed)):
            engine.check(key, node, getattr(settings, key, None) is False or not node.plain(), diagnostics)
    return settings


def _check_problem(trainer: Node, settings: TrainerSettings, data: DataPlan | None, diagnostics: Diagnostics) -> None:
    """Refuse the keys that do not go with the data's kind of problem."""
    problem = data.problem if data else None
    if data and settings.task not in ("Classification", type(problem).__name__):
        advice = f"use a {settings.task}Dataset, or give a data set of your own `problem: {settings.task}`"
        diagnostics.error(trainer["task"], f"follows from the data here; {advice}")
    if settings.calibrate and problem and problem.is_dense:
        diagnostics.error(trainer["calibrate"], f"is for classes and labels, and not for {type(problem).__name__}")


def _check_evaluator_keys(section: Node, engine: EngineKeys, diagnostics: Diagnostics) -> None:
    host = typed(section["host_evaluator"])
    nodes = {key: section[key] for key in signature_of(EvaluatorSettings).options.keys() - {"type", "host_evaluator"}}
    nodes |= {f"host_evaluator.{key}": host[key] for key in signature_of(HostEvaluator).options}
    for key, node in nodes.items():
        if node.given:
            engine.check(key, node, not node.plain(), diagnostics)


def _for_each_rank(plan: Plan, ranks: Distribution, diagnostics: Diagnostics) -> Plan:
    """Return the plan with the batch size, learning rate and epochs that each of several ranks has."""
    train, optimizer, settings = plan.data.splits["train"], plan.optimizer, plan.settings
    if train.settings.folds > 1 or optimizer.component is torch.optim.LBFGS:
        diagnostics.error(plan.trainer.node["distributed"], "cannot go with the data set's `folds`, or with LBFGS")
    if not ranks.scale_batch_size:
        each, odd = divmod(train.settings.batch_size, ranks.size)
        if odd:
            diagnostics.error(train.node["batch_size"], f"cannot be divided among {ranks.size} ranks")
        train = replace(train, settings=replace(train.settings, batch_size=max(each, 1)))
    if ranks.lr_factor != 1:
        rate = optimizer.arguments.get("lr", signature_of(optimizer.component).options["lr"].default)
        optimizer = replace(optimizer, arguments=optimizer.arguments | {"lr": rate * ranks.lr_factor})
    if ranks.scale_epochs:
        settings = replace(settings, epochs=settings.epochs * ranks.size)
    data = replace(plan.data, splits=plan.data.splits | {"train": train})
    return replace(plan, data=data, optimizer=optimizer, settings=settings)


def _loads_weights(plan: NetworkPlan) -> bool:
    return plan.settings.load_weights_file or isinstance(plan.network, Compressed)  # cut from its parent's


def _inherited_lineage(plan: NetworkPlan) -> Mapping[str, Any]:
    """Return the lineage of the weights that the trial starts from. A new head has no temperature."""
    candidate, model = plan.trial_config.candidate, plan.model
    lineage = candidate.lineage
    if model.pretrained_model_file and not (candidate.weights or lineage):
        lineage = lineage_in(_stored_with(Path(model.pretrained_model_file), model.model_desc_file))
    if model.head and not model.pretrained:
        lineage = {key: value for key, value in lineage.items() if key != TEMPERATURE}
    return lineage if _loads_weights(plan) else {}


def _with_inherited_preprocessing(plan: NetworkPlan, diagnostics: Diagnostics) -> DataPlan:
    """Return the plan's data with the preprocessing of the weights that the trial starts from.

    Weights only make sense for inputs that are scaled and coded as their training data was, and for the same order of
    classes. So a trial that takes trained weights takes their preprocessing too, instead of fitting its own.
    """
    loads_weights = _loads_weights(plan)
    fitted = earlier = _inherited_preprocessing(plan, loads_weights)
    if not fitted and loads_weights:
        earlier = plan.trial_config.candidate.preprocessing  # a new head has its own classes, but keeps the scaling
    data = with_expected_images(plan.data, lambda: ExpectedImages.stored(earlier))
    only_scores = plan.trial_config.role is Role.EVALUATE and (not data.names_transforms or only_restates(data, fitted))
    return data.for_model(fitted, diagnostics, keep_transforms=only_scores)


def _inherited_preprocessing(plan: NetworkPlan, loads_weights: bool) -> Mapping[str, object]:
    """Return the preprocessing that this trial must apply, or an empty mapping if it is to fit its own.

    `model.head` and `model.pretrained` say that the weights are being moved to another problem, which has classes and
    columns of its own. A student that starts from nothing takes its teacher's, since both see the same inputs.
    """
    candidate, model = plan.trial_config.candidate, plan.model
    is_same_problem = loads_weights and (model.pretrained or not model.head)
    if is_same_problem and (candidate.weights or candidate.preprocessing):
        return candidate.preprocessing
    if is_same_problem and model.pretrained_model_file:
        return dict(_stored_with(Path(model.pretrained_model_file), model.model_desc_file).get("preprocessing") or {})
    # During the check, an earlier step may still have to write the teacher.
    if plan.distillation and plan.distillation.teacher and (teacher := Path(plan.distillation.teacher)).exists():
        return dict(find_model(teacher).fitted_to.get("preprocessing") or {})
    return {}


def _stored_with(weights: Path, desc_file: str | None) -> Mapping[str, Any]:
    """Return the `fitted_to` of a weights file, from the description next to it or else from `desc_file`."""
    beside = _EXPORT_CARD if weights.stem == "model" else f"desc_{weights.stem.removeprefix('model_')}.json"
    found: dict[str, Any] = {}
    for path in (weights.parent / beside, *([Path(desc_file)] if desc_file else [])):
        if path.is_file() and not found.get("preprocessing"):
            found |= read_mapping(path).get(FITTED_KEY) or {}
    return found


def _plan_callbacks(trainer: Node, role: Role, diagnostics: Diagnostics) -> tuple[type[Callback], ...]:
    """Return the callbacks that the file names, and those that other keys or callbacks ask for."""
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


def _declared_keys(owner: type[TrainerBase | Callback]) -> list[str]:
    """Return the keys of the trainer section that a trainer class or a callback says it reads."""
    return [*owner.trainer_keys, *private_config(declared_config(owner))]


def _named(node: Node, diagnostics: Diagnostics) -> list[type[Callback]]:
    found: list[type[Callback]] = []
    for item in node.items:
        if item.as_text in _PARTS_OF_THE_LOOP:
            continue
        callback = find_component(ClassType.CALLBACK, item, diagnostics)
        for key, child in item.without("type").entries.items():
            diagnostics.error(child, f"a callback takes no arguments; put '{key}' in the trainer section instead")
        if inspect.isclass(callback) and issubclass(callback, Callback):
            found.append(callback)
        elif callback is not None:
            diagnostics.error(item, "a callback must extend vega.Callback")
    return found
