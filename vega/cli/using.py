"""The commands that write a file from a task: its predictions and its report."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import BinaryIO

from vega.cli.output import INFERENCE_FILE, print_line
from vega.errors import InputError, describe
from vega.html_report.page import write_page
from vega.inference.prediction_files import Rows, holds_predictions, require_known_format, write_predictions
from vega.pipeline.stored_task import open_predictor
from vega.report.server import ReportServer
from vega.report.text import counted
from vega.report.views import as_csv
from vega.storage.files import atomic_write, first_bytes, is_held, nearby, require_replaceable
from vega.storage.layout import TaskFolder


def predict(
    model: Path,
    inputs: Sequence[Path],
    output: Path | None,
    every_class: bool,
    plugins: list[str],
    keep: Sequence[str] = (),
) -> None:
    """Write a model's predictions for the inputs to `output`, or print them if that is None."""
    from vega.inference.image_predictions import ImagePredictor, refuse_columns  # which imports torch

    with redirect_stdout(sys.stderr):  # for what plug-ins print
        predictor = open_predictor(model, plugins)
    if output and isinstance(predictor, ImagePredictor) and predictor.writes_images:
        refuse_columns(every_class, keep)
        print_line(f"Wrote {counted(len(predictor.write(inputs, output)), 'image')} to {output}")
        return
    if output:
        _require_free(output, [model, *inputs], holds_predictions)
        require_known_format(output)
    suffix = output.suffix if output and (output.is_file() or not output.exists()) else ""

    def write(file: BinaryIO) -> int:
        return write_predictions(predictor.rows(inputs, every_class, keep), file, suffix)

    _deliver(write, output)


def write_class_numbers(answer: Callable[[], Rows], model: Sequence[Path], images: Path, output: Path) -> None:
    """Write the rows that `answer` computes as CSV without a header, as `vega-inference` does."""
    _require_free(output, [*model, images], lambda path: _holds_class_numbers(path, images))

    def write(file: BinaryIO) -> int:
        file.write(as_csv(rows := answer()).encode(errors="backslashreplace"))
        return len(rows)

    _deliver(write, output)


def _holds_class_numbers(path: Path, images: Path) -> bool:
    """Tell an earlier output from a user's list of labels, which has the same form, by its name or its images."""
    row = re.match(rb'"?([^\n]+\.\w+)"?,[0-9]+\r?\n', first_bytes(path))
    return bool(row and (path.name == INFERENCE_FILE or os.fsdecode(row[1]).startswith(str(images))))


def _require_free(output: Path, inputs: Sequence[Path], is_earlier_output: Callable[[Path], bool]) -> None:
    if output.is_file() and any(path.exists() and output.samefile(path) for path in inputs):
        raise InputError(f"{output} is read by this command; write the predictions to another file")
    require_replaceable(output, "earlier predictions", is_earlier_output)


def _deliver(write: Callable[[BinaryIO], int], output: Path | None) -> None:
    """Have predictions written to a file or to standard output. What plug-ins print meanwhile goes elsewhere."""
    if output is None or (output.exists() and not output.is_file()):  # such as a pipe
        with output.open("wb") if output else nullcontext(sys.stdout.buffer) as stream, redirect_stdout(sys.stderr):
            write(stream)
            stream.flush()
        return
    try:
        with atomic_write(output) as file, redirect_stdout(sys.stderr):
            count = write(file)
    except OSError as error:
        raise InputError(f"cannot write {output}: {error.strerror or error}") from error
    print_line(f"Wrote {counted(count, 'prediction')} to {output}")


def write_report(task_dir: Path, file: Path | None) -> None:
    """Write a task's report as a web page, to `file` or else into the task's folder."""
    if file:
        require_replaceable(file, "a report", _holds_a_report)
        if file.exists() and not file.is_file():  # writing by rename would put a file in the place of a device
            raise InputError(f"cannot write the report to {file}, which is not a file")
    has_driver = is_held(TaskFolder(task_dir.expanduser()).lock)  # asked first, as for a status
    with ReportServer(task_dir) as reports:
        try:
            print_line(f"Wrote {nearby(write_page(reports, has_driver, file))}")
        except OSError as error:
            raise InputError(f"cannot write the report: {describe(error)}; -o names another file") from error


def _holds_a_report(path: Path) -> bool:
    start = first_bytes(path)
    return start.lstrip().startswith(b"<!doctype html>") and b" vega-nas</title>" in start
