"""The names of the files inside a task folder. Records hold no paths, so the folder can be moved."""

from dataclasses import dataclass
from pathlib import Path

from vega.registry.scope import current_scope


def weights_name(trial: int | str) -> str:
    """Return the name of the file that holds a trial's final weights."""
    return f"model_{trial}.pth"


class _Child:
    """An attribute of `TaskFolder` that gives the path with this name below its root."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, folder: "TaskFolder | None", owner: type) -> Path:
        return folder.root / self._name if folder else Path(self._name)


@dataclass(frozen=True)
class TaskFolder:
    """The paths inside one task's folder. Nothing is created by asking for one."""

    root: Path

    database = _Child("records.sqlite")
    lock = _Child(".lock")  # held by the driver while the task runs
    output = _Child("output")
    workers = _Child("workers")
    logs = _Child("logs")
    workers_log = _Child("logs/workers.log")  # what workers print between trials
    page = _Child("report.html")
    export = _Child("export")  # where `vega export` writes by default
    visual = _Child("visual")  # TensorBoard's files
    temp = _Child("temp")
    backup = _Child(".backup")  # the driver's working files for the backup, which itself is elsewhere

    def step_output(self, step: str) -> Path:
        """Return the folder in which a step publishes its results."""
        return self.output / step

    def trial(self, step: str, trial: int) -> Path:
        """Return a trial's working folder, which holds its checkpoint and weights."""
        return self.root.joinpath("workers", step, str(trial))

    def weights_folder(self, step: str, trial: int) -> Path:
        """Return the folder with a trial's weights: its own, or the step's output once a search has cleaned up."""
        own = self.trial(step, trial)
        return own if (own / weights_name(trial)).is_file() else self.step_output(step)

    def trial_log(self, step: str, trial: int) -> Path:
        """Return the file that collects what a trial prints."""
        return self.root.joinpath("logs", f"{step}_worker_{trial}.log")

    def files_of(self, step: str) -> list[Path]:
        """Return the files and folders that a step has left."""
        logs = [log for log in self.logs.glob("*_worker_*.log") if log.name.rpartition("_worker_")[0] == step]
        paths = [self.step_output(step), self.workers / step, self.visual / step, *logs]
        return [path for path in paths if path.exists()]

    def earlier(self, generation: int) -> "TaskFolder":
        """Return the folder `earlier/<generation>`, which keeps the old files of steps that are run again."""
        return TaskFolder(self.root / "earlier" / str(generation))


class TaskOps:
    """The running task's folders, under the names that plug-ins written for Vega use."""

    @property
    def _task_folder(self) -> TaskFolder:
        if (root := current_scope().task_dir) is None:
            raise LookupError("this search keeps no files")
        return TaskFolder(root)

    @property
    def step_name(self) -> str:
        """The name of the step that is running."""
        return current_scope().step_name

    @step_name.setter
    def step_name(self, name: str) -> None:
        """Ignore the assignment, which Vega's plug-ins make although the name is known already."""

    @property
    def task_id(self) -> str:
        """The task's id, which is also the name of its folder."""
        return self._task_folder.root.name

    @property
    def local_base_path(self) -> str:
        """The path of the task's folder."""
        return str(self._task_folder.root)

    @property
    def local_output_path(self) -> str:
        """The folder in which all steps publish their results."""
        return str(self._task_folder.output)

    @property
    def step_path(self) -> str:
        """The running step's output folder, which is created if need be."""
        folder = self._task_folder.step_output(self.step_name)
        folder.mkdir(parents=True, exist_ok=True)
        return str(folder)

    def get_local_worker_path(self, step_name: str, worker_id: int) -> str:
        """Return a trial's working folder, which is created if need be."""
        folder = self._task_folder.trial(step_name, worker_id)
        folder.mkdir(parents=True, exist_ok=True)
        return str(folder)
