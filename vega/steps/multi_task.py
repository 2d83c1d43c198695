"""The step that trains several tasks on one backbone."""

from collections.abc import Mapping
from dataclasses import replace

from vega.config.binding import Count
from vega.config.diagnostics import suggestion
from vega.config.general import unsafe_name_reason
from vega.config.node import Node
from vega.config.reader import as_number
from vega.execution.context import UNKNOWN_MODEL, CheckContext, StepContext, StepInfo, StepPlan
from vega.execution.placement import run_trials
from vega.execution.trial_loop import require_success
from vega.report.models import Model
from vega.report.records import Status
from vega.report.views import write_model_files
from vega.search.strategy import FixedTrials, TrialRequest
from vega.steps.base import PipeStep, StepArguments
from vega.steps.inputs import check_inputs
from vega.steps.trial_check import Directions, check_sections, check_trials
from vega.storage.files import copy_file
from vega.trainer.job import Role
from vega.trainer.trial_config import Candidate, compose_desc

_JOINT = 0  # the id of the training; the tasks' models count from 1
_SECTIONS = ("dataset", "model", "trainer", "evaluator")


class MultiTaskPipeStep(PipeStep):
    """Train `tasks` for `multi_task_epochs` rounds. Each is a key of the step, with a model, dataset and trainer."""

    _has_tasks = True

    def __init__(self, name: str | None = None, *, tasks: list[str], multi_task_epochs: Count) -> None:
        super().__init__(name)

    def do(self) -> list[Model]:
        context, task = self._context, self.reports.folder
        assert task is not None
        step_plan = self._step_plan(context, {})
        trials = [trial for trial in run_trials(step_plan) if trial.id == _JOINT]
        require_success(trials, of_all=True)
        models, output = [], task.step_output(context.name)
        for number, (name, section) in enumerate(step_plan.section["tasks"].entries.items(), start=1):
            weights = task.trial(context.name, _JOINT) / f"model_{name}.pth"
            desc = compose_desc(section, {}).plain() or {}
            results = trials[0].extras["tasks"][name]
            models.append(Model(id=number, desc=desc, weights=weights, hps={"task": name}, **results))
            write_model_files(output, models[-1], name)
            copy_file(weights, output / weights.name)
        return models

    @classmethod
    def _step_plan(cls, context: StepContext, arguments: StepArguments) -> StepPlan:
        return StepPlan(
            context=context,
            section=_joint(context.section, context.inputs[0].desc if context.inputs else None),
            role=Role.TRAIN,
            hands_on_trials=False,
            strategy=lambda: FixedTrials([TrialRequest(trial=_JOINT)]),
            choose=lambda trials: [trial for trial in trials if trial.status is Status.FINISHED],
        )

    @classmethod
    def _check(cls, context: CheckContext) -> StepInfo:
        diagnostics, section, listed = context.diagnostics, context.section, context.section["pipe_step"]["tasks"]
        errors, names = diagnostics.error_count, [item.as_text for item in listed.items]
        for item, name in zip(listed.items, names, strict=True):
            if reason := unsafe_name_reason(name):
                diagnostics.error(item, reason)
            elif name.isdecimal():
                diagnostics.error(item, "a task's name cannot be a number")
            elif not section[name].is_mapping:
                advice = suggestion(name, section.without("pipe_step").entries)
                diagnostics.error(item, f"the step has no section '{name}'{advice}")
            for key, child in section[name].without(*_SECTIONS).entries.items():
                diagnostics.unknown_key(child, key, _SECTIONS)
            for key in ("model_desc_file", "models_folder"):
                if (file := section[name]["model"][key]).given:
                    diagnostics.error(file, "a task takes `model_desc`, or else the step's input")
        if len(set(names)) < max(len(names), 2):
            diagnostics.error(listed, "needs a list of two or more different names")
        check_sections(context, ["pipe_step", *names])
        inputs = check_inputs(context)
        if diagnostics.error_count > errors:
            return StepInfo(section=section, inputs=inputs)
        desc = inputs.candidates[0].desc if inputs.candidates else None
        joint = _joint(section, desc.plain() if desc else None)
        trials = check_trials(context, joint, [Candidate()], Role.TRAIN, sampled=False)
        objectives = Directions.of(context, inputs, trials.plan).main_objective(section)
        info = trials.step_info(section, inputs)
        return replace(info, objectives=objectives, planned_trials=1, outputs=[UNKNOWN_MODEL])


def _joint(section: Node, inherited: Mapping[str, object] | None) -> Node:
    """Return the settings of the one trial that trains all tasks. A task without a network takes `inherited`."""
    tasks = {item.as_text: section[item.as_text] for item in section["pipe_step"]["tasks"].items}
    for name, own in tasks.items():
        if inherited and not own["model"]["model_desc"].given:
            tasks[name] = own.with_path("model.model_desc", Node.of(inherited, own.origin))
    rounds = max(1, int(as_number(section["pipe_step"]["multi_task_epochs"].value) or 1))
    return Node({"trainer": Node.of({"type": "_Tasks", "epochs": rounds}), "tasks": Node(tasks)}, section.origin)
