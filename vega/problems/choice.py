"""The one place that decides which kind of problem a model solves."""

from collections.abc import Mapping
from typing import Any

from vega.config.binding import build, find_component
from vega.config.diagnostics import Diagnostics, raising
from vega.config.node import Node, Origin, typed
from vega.problems.base import ProblemType
from vega.problems.builtin import Classification, Regression
from vega.problems.dense import DenseProblem
from vega.registry import ClassType

PROBLEM_KEY = "problem"  # in a dataset section, and in a model's `fitted_to`
# By name, since MindSpore's losses are other classes with the same names.
_REGRESSION_LOSSES = ("MSELoss", "L1Loss", "SmoothL1Loss", "HuberLoss")


def stated_problem(problem: Node, table_task: Node, diagnostics: Diagnostics) -> ProblemType | None:
    """Return the problem that a dataset section states, with its key `problem` or with a table's key `task`."""
    is_regression = table_task.as_text.strip().lower() == "regression"
    if not problem.given:
        return Regression() if is_regression else None
    stated = _build(problem, diagnostics)
    if stated and table_task.given and stated.target != ("quantity" if is_regression else "class"):
        diagnostics.error(table_task, f"contradicts `{PROBLEM_KEY}`; leave one of them out")
    return stated


def trainer_defaults(stated: ProblemType | None) -> dict[str, Any]:
    """Return the `loss` and `metric` of a trainer section that gives none."""
    problem = stated or Classification()
    return {"loss": problem.loss, "metric": problem.metrics}


def trained_problem(stated: ProblemType | None, loss: object, num_classes: int | None) -> ProblemType:
    """Return the problem that a training solves. Where the file states none, its loss and its data decide."""
    if stated:
        return stated
    return Regression() if type(loss).__name__ in _REGRESSION_LOSSES or not num_classes else Classification()


def classes_compete(stated: ProblemType | None, loss: object) -> bool:
    """Tell whether a network's outputs are logits of one softmax, so that distillation should use KL divergence."""
    if stated:
        return stated.target == "class"
    return type(loss).__name__ not in (*_REGRESSION_LOSSES, "BCELoss", "BCEWithLogitsLoss", "PoissonNLLLoss")


def stored_problem(fitted_to: Mapping[str, Any], place: str = "the model") -> ProblemType:
    """Return the problem of a stored model. `place` names its file in messages.

    A model of format 1, or from a user's own step, names no problem, so that is inferred from its preprocessing.
    """
    if PROBLEM_KEY in fitted_to:
        with raising() as diagnostics:
            problem = _build(Node.of(fitted_to[PROBLEM_KEY], Origin(place, path="fitted_to.problem")), diagnostics)
        assert problem is not None
        return problem
    marks = (fitted_to.get("preprocessing") or {}).keys() & {"scale", "gives_quantities"}
    return Regression() if marks or not fitted_to.get("num_classes", True) else Classification()


def _build(section: Node, diagnostics: Diagnostics) -> ProblemType | None:
    section = typed(section)
    if (component := find_component(ClassType.PROBLEM, section, diagnostics)) is None:
        return None
    if not (isinstance(component, type) and issubclass(component, ProblemType)):
        diagnostics.error(section["type"], "a problem must extend vega.ProblemType")
        return None
    if missing := [name for name in ("target", "loss", "metrics") if not hasattr(component, name)]:
        diagnostics.error(section["type"], f"{component.__name__} must set `{missing[0]}`")
        return None
    if component.target not in ("class", "quantity", "labels") and not issubclass(component, DenseProblem):
        diagnostics.error(section["type"], f"{component.__name__}.target must be 'class', 'quantity' or 'labels'")
        return None
    problem: ProblemType | None = build(component, section, diagnostics, elsewhere=["type"])
    if problem:
        vars(problem)["_section"] = section.plain()  # not setattr, since it may be a frozen dataclass
    return problem
