"""Decides what runs a trial: a function, a script, an estimator, or the training loop on one of the engines."""

import inspect

from vega.config.binding import find_component
from vega.config.diagnostics import Diagnostics
from vega.config.node import Node, typed
from vega.models.base import names_an_estimator
from vega.registry import ClassType
from vega.trainer.function import plan_function
from vega.trainer.job import Role
from vega.trainer.plan import TrainerBase, TrialPlan
from vega.trainer.script import ScriptPlan, ScriptRunner
from vega.trainer.trial_config import Candidate, TrialConfig, resolve
from vega.users_code import is_built_in


def plan_trial(trial_config: TrialConfig, diagnostics: Diagnostics) -> TrialPlan | None:
    """Check one trial's configuration and return its plan, or None after reporting every mistake."""
    component = find_component(ClassType.TRAINER, trial_config.section["trainer"], diagnostics, default="Trainer")
    if component is None:
        return None
    if inspect.isclass(component) and issubclass(component, ScriptRunner):
        return plan_function(component, trial_config, diagnostics, ScriptPlan)
    if not (inspect.isclass(component) and issubclass(component, TrainerBase)):
        return plan_function(component, trial_config, diagnostics)
    if is_built_in(component) and trial_config.desc and names_an_estimator(trial_config.desc):
        from vega.trainer.estimator import plan_estimator

        return plan_estimator(trial_config, diagnostics, lambda scoring: plan_trial(scoring, diagnostics))
    trainer = typed(trial_config.section["trainer"])
    if not on_mindspore(trainer["backend"]):
        return component.plan(trial_config, diagnostics)
    from vega.trainer.engines.mindspore.plan import plan_mindspore
    from vega.trainer.engines.torch.trainer import Trainer

    if component is Trainer:
        return plan_mindspore(trial_config, diagnostics)
    reason = "this step's trainer is written for torch; set `backend: pytorch` in its trainer section"
    diagnostics.error(trainer["type"] if trainer["type"].origin.line else trainer["backend"], reason)
    return None


def on_mindspore(backend: Node) -> bool:
    """Tell whether the value of a `backend` key names MindSpore."""
    return backend.as_text.strip().lower() in ("mindspore", "m")


def plan_metrics_only(section: Node) -> TrialPlan | None:
    """Plan a step with mistakes elsewhere from just the keys that decide its metrics, to check its objectives too."""
    trainer = typed(section["trainer"])
    deciding = Node({key: trainer[key] for key in ("type", "metric", "callbacks") if key in trainer})
    reduced = Node({"trainer": deciding, "evaluator": section["evaluator"], "dataset": Node("Digits")})
    with_own_data = reduced.with_entries({"dataset": section["dataset"]})  # which may choose the metrics
    plans = (plan_trial(resolve(s, Candidate(desc=None), Role.SEARCH), Diagnostics()) for s in (with_own_data, reduced))
    return next(filter(None, plans), None)
