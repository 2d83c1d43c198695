"""Writing the pipeline for a user's data: choosing the kind of data and the budget, and applying the flags."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from vega.config.diagnostics import ConfigError, Diagnostic, Diagnostics, raising
from vega.config.node import Node, Origin
from vega.config.quota import Quota, read_budget
from vega.config.reader import parse, parse_scalar
from vega.datasets.base import names_split
from vega.datasets.images.listing import images_in, split_folder
from vega.errors import InputError
from vega.execution.resources import usable_cores, visible_gpus
from vega.pipeline.check import check_steps
from vega.pipeline.load import load_pipeline
from vega.pipeline.options import Options
from vega.presets import Draft, Request, Section, is_table_file
from vega.presets.images import draft_for_folders
from vega.presets.layouts import dense_problem, unused_boxes
from vega.presets.yaml_text import yaml_text
from vega.report.text import counted
from vega.storage.files import write_text
from vega.storage.layout import TaskFolder

_INVITATION = "These are ordinary steps. Edit them as you like, and run the file with `vega-run`."
_MINUTES = (1, 2, 3, 5, 10, 15, 20, 30, 45)  # a chosen budget is one of these, or whole hours
_FIXED_SECONDS = 40  # for starting, reading the data and exporting, on a slow machine
_START_SECONDS = 10  # the same on a fast one
_MOST_CORES = 8  # that small networks keep busy; a GPU counts as so many
_FLAGS = {f"general.limits.{key}": f"--max-{key}" for key in ("parameters", "size", "latency")}
_FLAGS |= {f"general.{key}": f"--{key}" for key in ("budget", "seed", "workers")}


@dataclass(frozen=True)
class PipelineFile:
    """The text of a pipeline, with the draft behind it and the lines that tell the user what was decided."""

    text: str
    draft: Draft
    notes: list[str]


def write_starter(request: Request, options: Options, file: Path) -> list[str]:
    """Write the pipeline to `file`, as `vega init` does, and return lines that say what was found and decided.

    Raises InputError if the data or a flag cannot be used, and then no file is left.
    """
    if os.path.lexists(file):
        raise InputError(f"{file} exists already; name another file with -o")
    if not file.absolute().parent.is_dir():
        raise InputError(f"cannot write {file}: its folder does not exist")
    request, options = with_dataset_keys(request, options)
    with refusing(file):
        written = compose(request, options, file.absolute().parent)
    try:
        write_text(file, written.text)
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}") from error
    try:
        with refusing(file, draft=written.draft), raising() as diagnostics:
            check_steps(load_pipeline(file, Options(), diagnostics), diagnostics, written.draft.is_quick_to_read)
    except BaseException:
        file.unlink()
        raise
    return written.notes


def compose(request: Request, options: Options, home: Path) -> PipelineFile:
    """Return the pipeline for a request, for a file in the folder `home`. The run's flags become keys of the file."""
    request.limits()  # a mistyped flag should not have to wait for the data
    with raising() as diagnostics:
        given = read_budget(Node.of({"budget": options.budget}), Quota(), diagnostics)
    if given and given.is_set:
        request = replace(request, core_seconds=max(given.seconds - _START_SECONDS, 1) * usable_cores())
    draft = _draft_for(replace(request, data=_existing(request.data), test=request.test and _existing(request.test)))

    budget, machine = chosen_budget(draft.core_seconds)
    general: Section = {"budget": budget, "limits": request.written_limits, "seed": 0, **draft.general}
    if not general["limits"]:
        del general["limits"]
    sections = _with_paths_as_text({"general": general, "pipeline": list(draft.steps), **draft.steps}, home)
    with raising() as diagnostics:  # the task's name and place are no part of its pipeline
        root = replace(options, task_id=None, output=None, train_url=None).apply(Node.of(sections), diagnostics)

    warnings = [f"warning: {line}" for line in draft.warnings]
    notes = [draft.about, *draft.decisions, *warnings]
    comments = {"general.limits": "they hold for the file that is shipped", **draft.comments}
    if not root["general"]["budget"].origin.source:  # no flag has set it
        comments["general.budget"] = f"chosen for this data on {machine}"
        notes.append(f"The budget is {budget}, chosen for this data on {machine}; --budget sets another.")
    heading = [draft.about, *warnings, _INVITATION]
    return PipelineFile(yaml_text(heading, root.plain(), comments), draft, notes)


def chosen_budget(core_seconds: float) -> tuple[str, str]:
    """Return a round budget in which this machine does so much work, and a few words that describe the machine."""
    has_gpu, cores = bool(visible_gpus()), usable_cores()
    minutes = (_FIXED_SECONDS + core_seconds / (_MOST_CORES if has_gpu else min(cores, _MOST_CORES))) / 60
    budget = next((f"{each}m" for each in _MINUTES if each >= minutes), f"{math.ceil(minutes / 60)}h")
    return budget, "a GPU" if has_gpu else counted(cores, "core")


def with_dataset_keys(request: Request, options: Options) -> tuple[Request, Options]:
    """Move each `--set` of a plain key, such as `date_format`, to the request. Dotted keys are the pipeline's."""
    keys, assignments, overrides = dict(request.dataset_keys), [], {}
    for assignment in options.assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise InputError(f"--set {assignment}: expected KEY=VALUE")
        if name := _dataset_key(key):
            with raising() as diagnostics:
                keys[name] = _read_value(text, diagnostics)
        else:
            assignments.append(assignment)
    for key, value in options.overrides.items():
        if name := _dataset_key(key):
            keys[name] = Node.of(value, Origin("overrides", path=key)).plain()
        else:
            overrides[key] = value
    return replace(request, dataset_keys=keys), replace(options, assignments=assignments, overrides=overrides)


@contextmanager
def refusing(file: Path, task: TaskFolder | None = None, draft: Draft | None = None) -> Iterator[None]:
    """Reword an InputError for a user who wrote no file: it names flags and keys, and not the lines of `file`.

    Once the `task` has records it stays, with its file, so later errors pass as they are.
    """
    try:
        yield
    except InputError as error:
        if task and task.database.exists():
            raise
        problems = error.problems if isinstance(error, ConfigError) else []
        firsts = {problem.message: problem for problem in reversed(problems) if problem.severity == "error"}
        lines = [_without_line(problem, file) for problem in reversed(firsts.values())] or [str(error)]
        if draft and draft.guessed_target:
            lines.append(f"The column to predict was guessed to be {draft.guessed_target!a}; --target names another.")
        names_a_key = any(re.search(r"^\w+: |`\w+[`:]", line) for line in lines)
        advice = " A key of the dataset is given as --set KEY=VALUE." if names_a_key else ""
        raise InputError("\n".join([*lines, f"Nothing was written.{advice}"])) from error


def _without_line(problem: Diagnostic, file: Path) -> str:
    origin = problem.origin
    if origin.source in (str(file), ""):
        key = re.sub(r"^search\.(dataset\.?|search_algorithm$)", "", origin.path)
        origin = Origin(_FLAGS.get(key, "--budget" if key == "budget" else key))
    return ": ".join(filter(None, [str(origin), problem.message]))


def _draft_for(request: Request) -> Draft:
    if problem := dense_problem(request):
        from vega.presets.dense import draft_for_dense  # which imports torch

        return draft_for_dense(request, problem)
    if request.data.is_dir() and _holds_class_folders(request):
        return replace(draft_for_folders(request), warnings=unused_boxes(request))
    from vega.presets.tables import draft_for_files  # class folders can do without Polars

    return draft_for_files(request)


def _holds_class_folders(request: Request) -> bool:
    """Tell class folders from a folder of tables, which may come with the images that the tables list."""
    if not next(images_in(str(request.data)), None):
        return False
    entries = [path for path in request.data.iterdir() if not path.name.startswith(".")]
    if not any(map(is_table_file, entries)):
        if request.targets:
            raise InputError(f"--target names a column, but {request.data} holds images and no table")
        return True
    if request.targets:
        return False
    names = [path.name for path in entries if path.is_dir()]
    are_stores = any("image" in name.lower() or names_split(name, "train") for name in names)
    return bool(split_folder(request.data, "train")) or (len(names) > 1 and not are_stores)


def _dataset_key(key: str) -> str | None:
    name = key.strip().removeprefix("dataset.")
    return None if "." in name else name


def _read_value(text: str, diagnostics: Diagnostics) -> object:
    """Read only a list as YAML, since values such as `,` and `%d/%m/%Y` are not valid there."""
    return parse(text, "--set", diagnostics).plain() if text.startswith("[") else parse_scalar(text)


def _existing(path: Path) -> Path:
    if not (path := path.expanduser().absolute()).exists():
        raise InputError(f"{path} does not exist")
    return path


def _with_paths_as_text(value: object, home: Path) -> object:
    """Turn paths into text. One below the pipeline's folder `home` is relative, so that the two can move together."""
    if isinstance(value, dict):
        return {key: _with_paths_as_text(member, home) for key, member in value.items()}
    if isinstance(value, Path):
        return f"./{value.relative_to(home)}" if value.is_relative_to(home) else str(value)
    return value
