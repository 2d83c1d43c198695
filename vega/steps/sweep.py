"""The step that trains every cell of a matrix of settings, and gives each a folder and a row in a table."""

import itertools
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from vega.config.binding import expect_mapping
from vega.config.diagnostics import Diagnostics, suggestion
from vega.config.node import Node
from vega.execution.context import CheckContext, StepContext, StepInfo, StepPlan
from vega.execution.placement import run_trials
from vega.execution.trial_loop import require_success
from vega.report.models import Model
from vega.report.progress import Progress, ProgressGroup
from vega.report.ranking import known_direction, rank_key
from vega.report.records import Metrics, Objectives, Status, TrialRecord
from vega.report.text import aligned, show_bytes, show_value, shown_metrics
from vega.report.views import as_csv, write_model_files
from vega.search.parameters import same
from vega.search.space import sample_key
from vega.search.strategy import FixedTrials, TrialRequest
from vega.steps.base import PipeStep, StepArguments
from vega.steps.inputs import check_files, check_inputs, going_on_from, going_on_from_best, section_with_files
from vega.steps.trial_check import SECTIONS, Directions, check_keys, check_sections, check_trials
from vega.storage.files import copy_file, remove, sync, write_text
from vega.storage.layout import TaskFolder, weights_name
from vega.trainer.job import Role
from vega.trainer.trial_config import DATASET_PARTS, ROUTED_PREFIXES, Candidate

MAX_CELLS = 10_000
_LONGEST_NAME = 100
_TRAINING_KEYS = ("batch_size", "transforms", "shuffle", "drop_last", "train_portion", "folds")
_RANK_KEYS = ("trainer.distributed", "trainer.mesh")
_COSTS = ("parameters", "macs", "samples_per_second", "peak_memory_bytes")
_EFFICIENCY = "scaling_efficiency"
_KEYS = ("matrix", "exclude", "include", "settings")
Values = dict[str, Node]  # by dotted key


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
        cells = _read_cells(context.section, Diagnostics())
        folders = _CellFolders(task, cells)
        step_plan = self._step_plan(replace(context, progress=ProgressGroup(context.progress, folders)), {})
        trials = run_trials(step_plan)
        for trial in trials:  # a crash may have come between a cell's record and its folder
            folders.trial_ended(context.name, trial)
        self.reports.publish(context.name, step_plan.choose(trials))
        lines = _write_table(task, context.name, cells, {trial.id: trial for trial in trials})
        context.progress.note("\n".join([f"[{context.name}] {task.step_output(context.name) / 'sweep.csv'}", *lines]))
        require_success(trials, of_all=True)

    @classmethod
    def _step_plan(cls, context: StepContext, arguments: StepArguments) -> StepPlan:
        cells, section = _read_cells(context.section, Diagnostics()), section_with_files(context)
        if not _sets_networks(cells):
            context, section = going_on_from_best(context, section)
        requests = [TrialRequest(trial=cell.id, hps=Node(cell.hps).plain()) for cell in cells]
        return StepPlan(
            context=context,
            section=section,
            role=Role.SWEEP,
            strategy=lambda: FixedTrials(requests),
            choose=lambda trials: _best_first(trials, context.info.objectives),
        )

    @classmethod
    def _check(cls, context: CheckContext) -> StepInfo:
        diagnostics = context.diagnostics
        check_sections(context, SECTIONS)
        cells = _read_cells(context.section, diagnostics)
        section, inputs = check_files(context, context.section, check_inputs(context))
        section, network_known = going_on_from(section, () if _sets_networks(cells) else inputs.candidates)
        candidates = [Candidate(hps=cell.hps, desc=Node() if network_known else None) for cell in cells]
        trials = check_trials(context, section, candidates, Role.SWEEP, sampled=True)
        if (plan := trials.plan) is None or plan.metrics():  # a function may read any key
            keys = {key: node for cell in cells for key, node in cell.hps.items()}
            check_keys(keys, diagnostics, diagnostics.error if plan and not plan.runs_users_code else None)
        objectives = Directions.of(context, inputs, plan).main_objective(context.section)
        return replace(trials.step_info(context.section, inputs), objectives=objectives, planned_trials=len(cells))


@dataclass(frozen=True)
class Cell:
    """One combination of a sweep's values, which is trained as one trial."""

    id: int
    axes: Values  # the values that tell it from the others
    hps: Values  # those, and the further `settings` that apply to it

    @property
    def name(self) -> str:
        """A name for the cell that is safe for a folder, such as `3-regnet_x_200mf,num_classes=10`."""
        words = []
        for key, node in self.axes.items():
            value, last = _label(node.plain()), key.rpartition(".")[2]
            words.append(value if last in ("type", *ROUTED_PREFIXES) else f"{last}={value}")
        return re.sub(r"[^\w.,=+-]+", "_", f"{self.id}-{','.join(words)}", flags=re.ASCII)[:_LONGEST_NAME].rstrip("._")


def _label(value: object) -> str:
    if isinstance(value, dict):
        return "_".join(map(_label, value.values()))
    if isinstance(value, list):
        return "x".join(map(_label, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _read_cells(section: Node, diagnostics: Diagnostics) -> list[Cell]:
    """Return the cells of a sweep. The last axis changes fastest, and included cells come at the end."""
    matrix, exclude, include, settings = (section["pipe_step"][key] for key in _KEYS)
    axes = {key: node.items for key, node in _values(matrix, diagnostics).items()}
    for key in (key for key, values in axes.items() if not values):
        diagnostics.error(matrix[key], "needs a list with at least one value")
    if (count := math.prod(map(len, axes.values())) + len(include.items)) > MAX_CELLS:
        diagnostics.error(matrix, f"gives {count:,} cells, and a sweep has at most {MAX_CELLS:,}; use a search")
        return []
    grid = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())] if axes else []
    for rule in exclude.items:
        unwanted = _matching(rule, grid, diagnostics)
        grid = [cell for cell in grid if not any(cell is other for other in unwanted)]
    grid += [_values(extra, diagnostics) for extra in include.items]
    grid = list({sample_key(Node(cell).plain()): cell for cell in grid if cell}.values())
    if not grid and not diagnostics.error_count:
        diagnostics.error(matrix, "leaves no cell to train; write it like matrix: {network.type: [vgg11, resnet18]}")
    further: dict[int, Values] = {id(cell): {} for cell in grid}
    for rule in settings.items:
        if expect_mapping(rule, diagnostics):
            for key, child in rule.without("when", "set").entries.items():
                diagnostics.error(child, f"a rule has 'when' and 'set', not '{key}'")
            for cell in _matching(rule["when"], grid, diagnostics):
                changes = _values(rule["set"], diagnostics)
                further[id(cell)] |= changes
                for key in changes.keys() & cell.keys():
                    message = "is an axis of a cell that this rule matches; use exclude and include"
                    diagnostics.error(changes[key], message)
    return [Cell(n, cell, _routed(cell | further[id(cell)])) for n, cell in enumerate(grid, start=1)]


def _values(node: Node, diagnostics: Diagnostics) -> Values:
    values: Values = {}
    for written, child in node.entries.items() if expect_mapping(node, diagnostics) else ():
        key = re.sub(r"^model\.model_desc", "network", written)
        if not all(key.split(".")):
            diagnostics.error(child, "the key has an empty part")
        elif key == "trainer" and child.is_mapping:
            values |= {f"trainer.{name}": value for name, value in child.entries.items()}
        else:
            values[key] = child
    return values


def _matching(rule: Node, cells: list[Values], diagnostics: Diagnostics) -> list[Values]:
    """Return the cells that match a rule, which may list several values for a key. Report values that no cell has."""
    wanted, errors = _values(rule, diagnostics), diagnostics.error_count

    def holds(key: str, cell: Values) -> bool:
        whole, _, part = key.partition(".")
        own = cell.get(key) or (cell[whole][part] if whole in cell else Node())
        return own.given and any(_alike(own.plain(), value.plain()) for value in (wanted[key], *wanted[key].items))

    for key, node in wanted.items():
        if not any(holds(key, cell) for cell in cells):
            seen = dict.fromkeys(cell[key].as_text for cell in cells if key in cell)
            keys = dict.fromkeys(name for cell in cells for name in cell)
            if seen:
                diagnostics.error(node, f"no cell has this value{suggestion(node.as_text, seen)}")
            else:
                diagnostics.error(node, f"no cell has this key{suggestion(key, keys)}")
    if not wanted and diagnostics.error_count == errors:
        diagnostics.error(rule, "needs keys and values, to say which cells are meant")
    return [cell for cell in cells if wanted and all(holds(key, cell) for key in wanted)]


def _alike(left: object, right: object) -> bool:
    return left.lower() == right.lower() if isinstance(left, str) and isinstance(right, str) else same(left, right)


def _routed(values: Values) -> Values:
    """Make `dataset.x` mean every split, unless it concerns only training. In a search it means the training split."""
    routed = {}
    for key, node in values.items():
        prefix, _, rest = key.partition(".")
        for_all = prefix == "dataset" and rest and rest.partition(".")[0] not in (*DATASET_PARTS, *_TRAINING_KEYS)
        whole = key in ("network", "dataset") and isinstance(node.value, str)
        routed[f"dataset.common.{rest}" if for_all else key] = Node({"type": node}, node.origin) if whole else node
    return routed


class _CellFolders(Progress):
    """Writes each cell's folder as soon as the cell has ended."""

    def __init__(self, task: TaskFolder, cells: Sequence[Cell]) -> None:
        self._task, self._names = task, {cell.id: cell.name for cell in cells}

    def trial_ended(self, step: str, trial: TrialRecord) -> None:
        output, name = self._task.step_output(step), weights_name(trial.id)
        folder, own = output / self._names[trial.id], self._task.trial(step, trial.id) / name
        write_model_files(folder, Model.of(trial, None))
        remove(folder / "error.txt")
        if trial.status is Status.FAILED:
            write_text(folder / "error.txt", f"{trial.error}\n\n{trial.traceback or ''}".rstrip() + "\n")
        elif own.is_file():  # moved and linked, since a sweep's weights add up
            own.replace(output / name)
            sync(output)
        if (output / name).is_file() and not (folder / name).exists():
            try:
                os.link(output / name, folder / name)
            except OSError:
                copy_file(output / name, folder / name)


def _write_table(task: TaskFolder, step: str, cells: Sequence[Cell], trials: Mapping[int, TrialRecord]) -> list[str]:
    """Write sweep.csv with everything, and return the lines of a narrower table."""
    keys = list(dict.fromkeys(key for cell in cells for key in cell.axes))
    results = [trials[cell.id].performance if cell.id in trials else {} for cell in cells]
    results = [result | extra for result, extra in zip(results, _scaling(cells, results), strict=True)]
    scaled = any(_EFFICIENCY in result for result in results)
    scores = list(dict.fromkeys(name for result in results for name in shown_metrics(result) if name not in _COSTS))
    rows: list[list[object]] = [["cell", *keys, "status", *scores, *_COSTS, "seconds", "error"]]
    shown = [["cell", "status", "validation", "test", "parameters", "MACs", "samples/s", "memory", "scaling"]]
    for cell, result in zip(cells, results, strict=True):
        trial = trials.get(cell.id) or TrialRecord(id=cell.id, status=Status.PENDING)
        values = [cell.axes[key].plain() if key in cell.axes else None for key in keys]
        values = [_label(value) if isinstance(value, dict | list) else value for value in values]
        figures = [result.get(name) for name in (*scores, *_COSTS)]
        error = (trial.error or "").partition("\n")[0]
        rows.append([cell.name, *values, trial.status.value, *figures, trial.seconds, error])
        efficiency = f"{result[_EFFICIENCY]:.0%}" if result.get(_EFFICIENCY) is not None else ""
        shown.append([cell.name, trial.status.value, *_summary(result), efficiency])
    write_text(task.step_output(step) / "sweep.csv", as_csv(rows))
    return aligned(shown if scaled else [row[:-1] for row in shown])


def _scaling(cells: Sequence[Cell], results: Sequence[Metrics]) -> list[Metrics]:
    """Return each cell's speed per rank, relative to the cell with the fewest ranks that is otherwise the same."""
    kinds = [sample_key({k: v.plain() for k, v in cell.axes.items() if not k.startswith(_RANK_KEYS)}) for cell in cells]
    timed = [(kind, r.get("ranks", 1), r.get("samples_per_second")) for kind, r in zip(kinds, results, strict=True)]
    found: list[Metrics] = []
    for kind, ranks, speed in timed:
        rivals = [(size, rate) for other, size, rate in timed if other == kind and rate] if speed else []
        least, base = min(rivals, key=lambda rival: rival[0], default=(0, 0))
        has_larger = any(size > least for size, _ in rivals)
        found.append({_EFFICIENCY: speed / ranks / (base / least)} if speed and has_larger else {})
    return found


def _summary(result: Metrics) -> list[str]:
    others = ("train_loss", "params", "flops", *_COSTS)
    main = next((name.removeprefix("test_") for name in result if name not in others), "")
    scores = [f"{main} {show_value(result[name])}" if name in result else "" for name in (main, f"test_{main}")]
    counts = [f"{result[name]:,.0f}" if result.get(name) is not None else "" for name in _COSTS[:3]]
    return [*scores, *counts, show_bytes(result[_COSTS[3]]) if _COSTS[3] in result else ""]


def _best_first(trials: list[TrialRecord], objectives: Objectives) -> list[TrialRecord]:
    """Sort finished cells by the objectives or, for a function trainer, by the first metric of known direction."""
    finished = [trial for trial in trials if trial.status is Status.FINISHED]
    names = (name for trial in finished for name in trial.performance if not name.startswith("test_"))
    criterion = objectives or next(({name: way} for name in names if (way := known_direction(name))), {})
    return sorted(finished, key=lambda trial: rank_key(trial.performance, criterion))


def _sets_networks(cells: list[Cell]) -> bool:
    """Tell whether cells choose whole networks, so that the step does not go on from its input model."""
    return any(key in cell.hps for cell in cells for key in ("network", "network.type"))
