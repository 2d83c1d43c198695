"""What `vega fit` does: write the pipeline into a new task's folder, or find it in a stored task's, and run it."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from vega.config.binding import build
from vega.config.diagnostics import raising
from vega.config.general import TaskSettings
from vega.config.node import Node
from vega.errors import InputError
from vega.execution.forking import ForkServer
from vega.execution.ranks.copies import leading_the_copies
from vega.execution.resources import usable_cores
from vega.pipeline.load import task_folder
from vega.pipeline.options import Options
from vega.pipeline.run import Machine, run_as_driver
from vega.presets import Request
from vega.presets.in_memory import InMemory
from vega.presets.pipeline_file import compose, refusing, with_dataset_keys
from vega.report.progress import Progress
from vega.storage.files import exclusive, remove, write_text
from vega.storage.layout import TaskFolder
from vega.storage.plain_data import to_json

_PIPELINE, _DATA = "pipeline.yml", "data"
# It marks a folder as ours, is locked while we work there, and keeps the flags with which the task began.
_FLAGS = ".fit"


@leading_the_copies()
def fit(request: Request, options: Options, display: Progress, in_memory: InMemory | None = None) -> Path:
    """Run or resume `vega fit`, and return the task's folder. `in_memory` takes the place of the request's data.

    Raises InputError before any work, and then a new task leaves nothing behind. Raises RunFailed later.
    """
    folder = _folder_of(options)
    arguments = [] if in_memory else _as_arguments(request, options)
    request, options = with_dataset_keys(request, options)
    flags = _flags_of(request, options, in_memory is not None)
    named = replace(options, task_id=folder.root.name, output=folder.root.parent)
    with closing(ForkServer()) as server:
        if usable_cores() > 1:  # it imports torch on a spare core, while this process looks at the data
            server.warm_up(with_torch=True)
        machine = Machine(fork_server=server)
        file, has_records = folder.root / _PIPELINE, folder.database.exists()
        # A task that was killed during its check has its file, and no records yet.
        if has_records or (options.resumes and file.exists() and (folder.root / _FLAGS).exists()):
            _require_same_start(folder, flags, options)
            if in_memory:
                display.note(f"the task goes on with its own copy of the data, in {folder.root / _DATA}")
            with exclusive(folder.root / _FLAGS):
                return run_as_driver(file, named, display, machine, has_new_folder=not has_records)

        with _claiming(folder, flags):
            with refusing(file, folder):
                if in_memory:
                    request = in_memory.save(request, folder.root / _DATA)
                written = compose(request, options, folder.root)
                write_text(file, written.text)
            for note in written.notes:
                display.note(note)
            with refusing(file, folder, written.draft):
                others = replace(_not_in_the_file(named), fit_arguments=arguments)
                return run_as_driver(file, others, display, machine, has_new_folder=True)


def _folder_of(options: Options) -> TaskFolder:
    if options.resumes and options.task_id is None:
        raise InputError("--resume: say which task, with -t ID")
    with raising() as diagnostics:
        root = Options(task_id=options.task_id, output=options.output).apply(Node({}), diagnostics)
        settings = build(TaskSettings, root["general"]["task"], diagnostics)
    assert settings is not None
    return task_folder(replace(settings, local_base_path=str(Path(settings.local_base_path).expanduser())))


def _not_in_the_file(options: Options) -> Options:
    """Return the options without those that the file holds, so that the run takes them from the file alone."""
    in_the_file = ("budget", "seed", "workers", "device_target", "assignments", "overrides", "flagged")
    return replace(options, **{name: getattr(Options(), name) for name in in_the_file})


@contextmanager
def _claiming(folder: TaskFolder, flags: dict[str, Any]) -> Iterator[None]:
    """Make a new task's folder for the block, and take it away again if the task never gets as far as its records."""
    root, mark = folder.root, folder.root / _FLAGS
    made = [path for path in (root, *root.parents) if not path.exists()]
    with ExitStack() as stack:
        try:
            if root.is_dir() and not mark.exists() and any(path.name[0] != "." for path in root.iterdir()):
                raise InputError(f"{root}: this folder holds other files and is not a task; choose another id")
            root.mkdir(parents=True, exist_ok=True)
            stack.enter_context(exclusive(mark))
            if folder.database.exists():
                raise InputError(f"{root}: another process has just created this task")
            _clear(folder)  # of what a start that was killed has left
            mark.write_text(to_json(flags))  # in place, since a new file would not be locked
        except OSError as error:
            raise InputError(f"cannot create the task folder {root}: {error.strerror}") from error
        try:
            yield
        finally:
            if not folder.database.exists():
                with suppress(OSError):  # a parent folder may have been filled by another task meanwhile
                    _clear(folder)
                    remove(mark)
                    for path in made:
                        path.rmdir()


def _clear(folder: TaskFolder) -> None:
    for path in (folder.root / _PIPELINE, folder.root / _DATA, folder.lock):
        remove(path)
    for path in (folder.logs, folder.output):
        with suppress(OSError):
            path.rmdir()


def _as_arguments(request: Request, options: Options) -> list[str]:
    """Return the command's arguments without the limits and the task, for the report to offer other limits with."""
    assignments = [*options.assignments, *(f"{key}={value}" for key, value in options.overrides.items())]
    pairs = [("--target", name) for name in request.targets] + [("--set", each) for each in assignments]
    single: dict[str, object] = {"--test": request.test, "--problem": request.problem, "--group": request.group}
    single |= {"--ignore-value": request.ignore_value, "--scale": request.scale}
    single |= {"--metric": request.metric, "--budget": options.budget, "--seed": options.seed}
    pairs += [(flag, str(value)) for flag, value in single.items() if value is not None]
    return [str(request.data), *(word for pair in pairs for word in pair)]


def _flags_of(request: Request, options: Options, is_in_memory: bool) -> dict[str, Any]:
    """Return the flags that shape the pipeline, as far as they are given. A resume may change all others."""
    flags = {
        "DATA": None if is_in_memory else request.data.expanduser().resolve(),
        "--test": request.test and request.test.expanduser().resolve(),
        "--target": list(request.targets) or None,
        "--problem": request.problem,
        "--group": request.group,
        "--ignore-value": None if request.ignore_value is None else str(request.ignore_value),
        "--scale": request.scale,
        "--metric": request.metric,
        **{f"--max-{key}": limit for key, limit in request.limits().to_json().items()},
        **{f"--set {key}": value for key, value in request.dataset_keys.items()},
    }
    given: dict[str, Any] = Node.of({flag: value for flag, value in flags.items() if value is not None}).plain()
    return given


def _require_same_start(folder: TaskFolder, flags: dict[str, Any], options: Options) -> None:
    """Refuse a resume that asks for another model than the stored pipeline makes, rather than ship the wrong one."""
    root = folder.root
    if not options.resumes:
        raise InputError(f"{root}: this task exists already; add --resume to continue it, or choose another id")
    try:
        first = json.loads((root / _FLAGS).read_text())
    except (OSError, ValueError) as error:
        raise InputError(f"{root}: `vega fit` did not start this task; resume it with vega-run and its file") from error
    changes = [
        f"{flag} was {_shown(first.get(flag))}, and is now {_shown(value)}"
        for flag, value in flags.items()
        if first.get(flag) != value
    ]
    if changes:
        raise InputError(
            f"{root}: a resume goes on with the stored pipeline, but {'; '.join(changes)}. "
            f"Undo that, or choose another id, or edit {root / _PIPELINE} and resume it with vega-run"
        )


def _shown(value: object) -> str:
    return "not given" if value is None else json.dumps(value, ensure_ascii=False)
