"""The step that trains every cell of a matrix."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vega.config.findings import Findings
from vega.config.node import Node
from vega.report.directions import known_direction
from vega.report.progress import Everyone
from vega.report.ranking import rank_key
from vega.report.records import Objectives, Status, TrialRecord
from vega.search.strategy import Listed, Order
from vega.steps.base import PipeStep
from vega.steps.context import CheckContext, StepContext
from vega.steps.execution import run_trials
from vega.steps.failures import require_success
from vega.steps.inputs import check_files, check_inputs, going_on_from, going_on_from_best, section_with_files
from vega.steps.objectives import main_objective
from vega.steps.sweep_cells import Cell, read_cells
from vega.steps.sweep_output import CellFolders, write_table
from vega.steps.trial_check import SECTIONS, check_keys, check_sections, check_trials
from vega.steps.work import Work
from vega.trainer.job import Role
from vega.trainer.recipe import Candidate

_KEYS = ("matrix", "exclude", "include", "settings")


class SweepPipeStep(PipeStep):
    """Train every cell of `matrix`, less `exclude` and plus `include`. `settings` are rules of `when` and `set`."""

    _has_a_trainer = True

    def __init__(
        self,
        name: str | None = None,
        matrix: Node = Node(),
        exclude: Node = Node(),
        include: Node = Node(),
        settings: Node = Node(),
    ) -> None:
        super().__init__(name)

    def do(self) -> None:
        context, task = self._context, self.reports.folder
        assert task is not None
        cells = _cells(context.section, Findings())
        folders = CellFolders(task, cells)
        work = self._work(replace(context, progress=Everyone(context.progress, folders)), {})
        trials = run_trials(work)
        for trial in trials:  # a crash may have come between a cell's record and its folder
            folders.trial_ended(context.name, trial)
        self.reports.publish(context.name, work.choose(trials))
        lines = write_table(task, context.name, cells, {trial.id: trial for trial in trials})
        context.progress.note("\n".join([f"[{context.name}] {task.step_output(context.name) / 'sweep.csv'}", *lines]))
        require_success(trials, of_all=True)

    @classmethod
    def _work(cls, context: StepContext, arguments: Mapping[str, Any]) -> Work:
        cells, section, objectives = (
            _cells(context.section, Findings()),
            section_with_files(context),
            context.outlook.objectives,
        )
        if not _name_networks(cells):
            context, section = going_on_from_best(context, section)
        orders = [Order(trial=cell.id, hps={key: node.plain() for key, node in cell.hps.items()}) for cell in cells]
        return Work(
            context=context,
            section=section,
            role=Role.SWEEP,
            strategy=lambda: Listed(orders),
            choose=lambda trials: _best_first(trials, objectives),
        )

    @classmethod
    def _check(cls, context: CheckContext) -> None:
        check_sections(context, SECTIONS)
        cells, inputs = _cells(context.section, context.findings), check_inputs(context)
        section, network_known = check_files(context)
        if inputs and not section["model"]["model_desc"].given and not _name_networks(cells):
            section, network_known = going_on_from(section, inputs[0]), network_known and inputs[0].desc is not None
        candidates = [Candidate(hps=cell.hps, desc=Node() if network_known else None) for cell in cells]
        plan = check_trials(context, section, candidates, Role.SWEEP, sampled=True)
        if plan is None or plan.metrics():  # a function may read any key
            keys = {key: node for cell in cells for key, node in cell.hps.items()}
            check_keys(keys, context.findings, context.findings.error if plan and not plan.runs_users_code else None)
        context.outlook.objectives, context.outlook.planned_trials = main_objective(context, plan), len(cells)


def _best_first(trials: list[TrialRecord], objectives: Objectives) -> list[TrialRecord]:
    """A function declares no metrics, so its cells are ranked by the first that it reports with a known direction."""
    finished = [trial for trial in trials if trial.status is Status.FINISHED]
    names = (name for trial in finished for name in trial.performance if not name.startswith("test_"))
    criterion = objectives or next(({name: way} for name in names if (way := known_direction(name))), {})
    return sorted(finished, key=lambda trial: rank_key(trial.performance, criterion))


def _cells(section: Node, findings: Findings) -> list[Cell]:
    matrix, exclude, include, settings = (section["pipe_step"][key] for key in _KEYS)
    return read_cells(matrix, exclude, include, settings, findings)


def _name_networks(cells: list[Cell]) -> bool:
    return any(key in cell.hps for cell in cells for key in ("network", "network.type"))
