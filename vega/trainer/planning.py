"""Choosing between a function and the training loop."""

import inspect

from vega.config.binding import find_component
from vega.config.findings import Findings
from vega.registry import ClassType
from vega.trainer.function import plan_function
from vega.trainer.loop import TrainerBase
from vega.trainer.plan import TrialPlan
from vega.trainer.recipe import Recipe


def plan_trial(recipe: Recipe, findings: Findings) -> TrialPlan | None:
    """Return the plan, or None after reporting every mistake."""
    component = find_component(ClassType.TRAINER, recipe.section["trainer"], findings, default="Trainer")
    if component is None:
        return None
    if inspect.isclass(component) and issubclass(component, TrainerBase):
        return component.plan(recipe, findings)
    return plan_function(component, recipe, findings)
