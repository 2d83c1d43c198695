"""What the commands show that use a finished task: predictions, its page and comparisons."""

import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

from vega.cli.output import print_line, print_table
from vega.errors import InputError, describe
from vega.pipeline.afterwards import open_predictor
from vega.report.server import ReportServer
from vega.report.spreadsheet import as_csv
from vega.report.text import counted, show_seconds, show_value
from vega.results.page.writing import write_page
from vega.storage.files import nearby, write_text
from vega.storage.layout import TaskFolder
from vega.storage.lock import is_held

_LONGEST_CELL = 40


def predict(model: Path, inputs: Sequence[Path], output: Path | None, every_class: bool, plugins: list[str]) -> None:
    write_answers(lambda: open_predictor(model, plugins).rows(inputs, every_class), [model, *inputs], output)


def write_answers(
    answer: Callable[[], Iterable[Sequence[Any]]], inputs: Sequence[Path], output: Path | None, header: bool = True
) -> None:
    """Nothing is written unless every item has its answer."""
    if output and (output.is_dir() or not output.absolute().parent.is_dir()):
        raise InputError(
            f"cannot write {output}: {'it is a folder' if output.is_dir() else 'its folder does not exist'}"
        )
    if output and output.exists() and any(path.exists() and output.samefile(path) for path in inputs):
        raise InputError(f"{output} is read by this command; write the predictions to another file")
    with redirect_stdout(sys.stderr):  # plug-ins may print
        rows = list(answer())
    if output is None or (output.exists() and not output.is_file()):  # such as a pipe
        with output.open("wb") if output else nullcontext(sys.stdout.buffer) as stream:
            stream.write(as_csv(rows).encode(errors="backslashreplace"))
            stream.flush()
        return
    try:
        write_text(output, as_csv(rows))
    except OSError as error:
        raise InputError(f"cannot write {output}: {error.strerror}") from error
    print_line(f"Wrote {counted(len(rows) - header, 'prediction')} to {output}")


def write_report(task_dir: Path, file: Path | None) -> None:
    has_driver = is_held(TaskFolder(task_dir.expanduser()).lock)  # asked first, as for a status
    with ReportServer(task_dir) as reports:
        try:
            print_line(f"Wrote {nearby(write_page(reports, has_driver, file))}")
        except OSError as error:
            raise InputError(f"cannot write the report: {describe(error)}; -o names another file") from error


def show_comparison(comparison: dict[str, Any]) -> None:
    """A column for each task."""
    tasks = comparison["tasks"]
    headers = [task["name"] for task in tasks]
    mains = [task["metric"] for task in tasks if task["metric"]]
    metrics = dict.fromkeys([*mains, *(name for task in tasks for name in task["performance"])])
    rows = [
        ["status", *(task["status"] for task in tasks)],
        ["time", *(show_seconds(task["seconds"]) for task in tasks)],
        ["trials", *(task["trials"] for task in tasks)],
        ["best", *(f"{task['model']} of {task['step']}" if task["step"] else "" for task in tasks)],
        *([name, *(_cell(task["performance"].get(name)) for task in tasks)] for name in metrics),
    ]
    print_table("", ["", *headers], rows)
    for title, part in (("Chosen values", "hps"), ("Settings that differ", "settings")):
        if keys := dict.fromkeys(key for task in tasks for key in task[part]):
            print_table(
                f"\n{title}", ["", *headers], [[key, *(_cell(t[part].get(key)) for t in tasks)] for key in keys]
            )


def _cell(value: Any) -> Any:
    if value is None or type(value) is int:
        return "" if value is None else value
    return text if len(text := show_value(value)) <= _LONGEST_CELL else f"{text[: _LONGEST_CELL - 3]}..."
