"""A sweep's folders, one for each cell, and its closing table."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from vega.report.models import Model
from vega.report.progress import Progress
from vega.report.records import Metrics, Status, TrialRecord
from vega.report.spreadsheet import as_csv
from vega.report.text import aligned, show_bytes, show_value, shown_metrics
from vega.report.views import write_model_files
from vega.search.space import sample_key
from vega.steps.sweep_cells import Cell, label
from vega.storage.files import copy_file, remove, sync, write_text
from vega.storage.layout import TaskFolder, weights_name

_COSTS = ("parameters", "macs", "samples_per_second", "peak_memory_bytes")
_EFFICIENCY = "scaling_efficiency"


class CellFolders(Progress):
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


def write_table(task: TaskFolder, step: str, cells: Sequence[Cell], trials: Mapping[int, TrialRecord]) -> list[str]:
    """Write sweep.csv with everything, and return the lines of a narrower table."""
    keys = list(dict.fromkeys(key for cell in cells for key in cell.axes))
    results = [trials[cell.id].performance if cell.id in trials else {} for cell in cells]
    results = [result | extra for result, extra in zip(results, _scaling(cells, results), strict=True)]
    scaled = any(_EFFICIENCY in result for result in results)
    scores = list(dict.fromkeys(name for result in results for name in shown_metrics(result) if name not in _COSTS))
    rows: list[list[Any]] = [["cell", *keys, "status", *scores, *_COSTS, "seconds", "error"]]
    shown = [
        ["cell", "status", "validation", "test", "parameters", "MACs", "samples/s", "memory", *["scaling"] * scaled]
    ]
    for cell, result in zip(cells, results, strict=True):
        trial = trials.get(cell.id) or TrialRecord(id=cell.id, status=Status.PENDING)
        values = [cell.axes[key].plain() if key in cell.axes else None for key in keys]
        values = [label(value) if isinstance(value, dict | list) else value for value in values]
        figures = [result.get(name) for name in (*scores, *_COSTS)]
        rows.append(
            [cell.name, *values, trial.status.value, *figures, trial.seconds, (trial.error or "").partition("\n")[0]]
        )
        shown.append([cell.name, trial.status.value, *_summary(result), *[_percent(result.get(_EFFICIENCY))] * scaled])
    write_text(task.step_output(step) / "sweep.csv", as_csv(rows))
    return aligned(shown)


def _scaling(cells: Sequence[Cell], results: Sequence[Metrics]) -> list[Metrics]:
    """Return each cell's speed for a rank, over that of the cell with the fewest ranks that is otherwise the same."""
    kinds = [
        sample_key(
            {
                k: node.plain()
                for k, node in cell.axes.items()
                if not k.startswith(("trainer.distributed", "trainer.mesh"))
            }
        )
        for cell in cells
    ]
    timed = [(kind, r.get("ranks", 1), r.get("samples_per_second")) for kind, r in zip(kinds, results, strict=True)]
    found: list[Metrics] = []
    for kind, ranks, speed in timed:
        rivals = [(size, rate) for other, size, rate in timed if other == kind and rate] if speed else []
        least, base = min(rivals, key=lambda rival: rival[0], default=(0, 0))
        found.append(
            {_EFFICIENCY: speed / ranks / (base / least)} if speed and any(size > least for size, _ in rivals) else {}
        )
    return found


def _percent(fraction: float | None) -> str:
    return "" if fraction is None else f"{fraction:.0%}"


def _summary(result: Mapping[str, Any]) -> list[str]:
    main = next(
        (n.removeprefix("test_") for n in result if n != "train_loss" and n not in (*_COSTS, "params", "flops")), ""
    )
    scores = [f"{main} {show_value(result[name])}" if name in result else "" for name in (main, f"test_{main}")]
    counts = [f"{result[name]:,.0f}" if result.get(name) is not None else "" for name in _COSTS[:3]]
    return [*scores, *counts, show_bytes(result[_COSTS[3]]) if _COSTS[3] in result else ""]
