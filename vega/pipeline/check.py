"""Checking every step before the first one runs."""

import inspect
import math
from dataclasses import dataclass, replace
from typing import Any

from vega.config.binding import bind, find_component
from vega.config.findings import Findings, suggestion
from vega.config.node import Node, typed
from vega.config.signature import signature_of
from vega.extras import require_extra
from vega.pipeline.load import Pipeline, Step
from vega.pipeline.requirements import check_requirements
from vega.registry import ClassType
from vega.registry.scope import Scope, entered
from vega.steps.backend import warn_of_unused_keys, with_backend, with_backend_of_tasks
from vega.steps.base import PipeStep
from vega.steps.context import CheckContext, Outlook
from vega.steps.distributed import with_distribution
from vega.steps.inputs import FOLDER_KEYS
from vega.steps.placement import check_machines
from vega.trainer.plan import DATA_FACTS


@dataclass(frozen=True)
class CheckedStep:
    name: str
    written: Node
    section: Node
    component: type[PipeStep]
    arguments: dict[str, Any]
    outlook: Outlook


def check_steps(pipeline: Pipeline, findings: Findings, reads_data: bool) -> list[CheckedStep]:
    """Report every mistake, and return the steps that could be checked."""
    quota, names = pipeline.general.quota, [step.name for step in pipeline.steps]
    for name, child in (item for key in ("duration", "trials") for item in quota["restrict"][key].entries.items()):
        if name not in names:
            findings.error(child, f"is not a step of the pipeline{suggestion(name, names)}")
    check_requirements(pipeline.root["general"]["requires"], findings, before_a_run=reads_data)
    if reads_data:
        check_machines(pipeline.general, pipeline.root["general"], findings)
    if reads_data and pipeline.general.tensorboard:
        with findings.blaming(pipeline.root["general"]["tensorboard"]):
            require_extra("tensorboard", "logging for TensorBoard", "tensorboard")
    outlooks: dict[str, Outlook] = {}
    data_facts: dict[str, Any] = {}
    cache: dict[str, Any] = {DATA_FACTS: data_facts}
    checked = []
    for step in pipeline.steps:
        context = CheckContext(
            name=step.name,
            section=(step.section or Node()).with_entries({"pipe_step": typed((step.section or Node())["pipe_step"])}),
            general=pipeline.general,
            quota=pipeline.quota,
            folder=pipeline.folder,
            findings=findings,
            reads_data=reads_data,
            earlier=dict(outlooks),
            cache=cache,
            stored_objectives=pipeline.stored_objectives.get(step.name),
            outlook=Outlook(
                data_facts=data_facts, budget_seconds=pipeline.budget.seconds if pipeline.budget else math.inf
            ),
        )
        if found := _check_step(step, context, pipeline.root):
            checked.append(found)
        outlooks[step.name] = context.outlook
    warn_of_unused_keys([step.section for step in checked], pipeline.root["general"], findings)
    return checked


def _check_step(step: Step, context: CheckContext, root: Node) -> CheckedStep | None:
    findings, settings, general = context.findings, context.section["pipe_step"], root["general"]
    if step.written is None:
        return None
    if not settings.given:
        findings.error(settings, "is required, as in pipe_step: {type: SearchPipeStep}")
        return None
    component = find_component(ClassType.PIPE_STEP, settings, findings)
    if component is None:
        return None
    if not (inspect.isclass(component) and issubclass(component, PipeStep)):
        findings.error(settings["type"], "a step must extend vega.PipeStep")
        return None
    further = signature_of(component.settings_class).options if component.settings_class else ()
    known = ["type", *FOLDER_KEYS, "load_weights", *further]
    arguments = bind(component, settings, findings, supplied=["name"], elsewhere=known)
    section = with_backend_of_tasks(context.section, general) if component._has_tasks else context.section
    if component._has_a_trainer:
        section = with_backend(section, general)
        section = with_distribution(section, context.general, component._launcher, component._trains_finally)
    context = replace(context, section=section)
    context.outlook.section = context.section
    with entered(
        Scope(step.name, context.section.plain(), context.folder.root, general=context.general, pipeline=root)
    ):
        component._check(context)
    named = {"name": step.name} if "name" in signature_of(component) else {}
    return CheckedStep(step.name, step.written, context.section, component, arguments | named, context.outlook)
