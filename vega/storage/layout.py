"""The names inside a task folder. Records hold no paths, so the folder can be moved.

The running task's folders, under the names that plug-ins written for Vega use.
"""

from dataclasses import dataclass
from pathlib import Path

from vega.registry.scope import current_scope


def weights_name(trial: int | str) -> str:
    return f"model_{trial}.pth"


@dataclass(frozen=True)
class TaskFolder:
    root: Path

    @property
    def database(self) -> Path:
        return self.root / "records.sqlite"

    @property
    def lock(self) -> Path:
        return self.root / ".lock"

    @property
    def output(self) -> Path:
        return self.root / "output"

    @property
    def workers(self) -> Path:
        return self.root / "workers"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def workers_log(self) -> Path:
        """What workers print between trials."""
        return self.logs / "workers.log"

    @property
    def page(self) -> Path:
        return self.root / "report.html"

    @property
    def export(self) -> Path:
        """Where `vega export` writes, unless it is told."""
        return self.root / "export"

    @property
    def visual(self) -> Path:
        """TensorBoard's files."""
        return self.root / "visual"

    @property
    def temp(self) -> Path:
        return self.root / "temp"

    @property
    def backup(self) -> Path:
        """What the driver keeps here to make the backup, which is elsewhere."""
        return self.root / ".backup"

    def step_output(self, step: str) -> Path:
        return self.output / step

    def trial(self, step: str, trial: int) -> Path:
        return self.root.joinpath("workers", step, str(trial))

    def weights_folder(self, step: str, trial: int) -> Path:
        """Return where a trial's weights are: after a search's clean-up, the published copy is the only one."""
        own = self.trial(step, trial)
        return own if (own / weights_name(trial)).is_file() else self.step_output(step)

    def trial_log(self, step: str, trial: int) -> Path:
        return self.root.joinpath("logs", f"{step}_worker_{trial}.log")

    def files_of(self, step: str) -> list[Path]:
        """Return the files and folders that a step has left."""
        logs = [log for log in self.logs.glob("*_worker_*.log") if log.name.rpartition("_worker_")[0] == step]
        return [
            path for path in (self.step_output(step), self.workers / step, self.visual / step, *logs) if path.exists()
        ]

    def earlier(self, generation: int) -> "TaskFolder":
        """Return where the files of steps go when those steps are run again."""
        return TaskFolder(self.root / "earlier" / str(generation))


class TaskOps:
    @property
    def _task_folder(self) -> TaskFolder:
        if (root := current_scope().task_dir) is None:
            raise LookupError("this search keeps no files")
        return TaskFolder(root)

    @property
    def step_name(self) -> str:
        return current_scope().step_name

    @step_name.setter
    def step_name(self, name: str) -> None:
        """Plug-ins assign what the scope already knows."""

    @property
    def task_id(self) -> str:
        return self._task_folder.root.name

    @property
    def local_base_path(self) -> str:
        return str(self._task_folder.root)

    @property
    def local_output_path(self) -> str:
        return str(self._task_folder.output)

    @property
    def step_path(self) -> str:
        folder = self._task_folder.step_output(self.step_name)
        folder.mkdir(parents=True, exist_ok=True)
        return str(folder)

    def get_local_worker_path(self, step_name: str, worker_id: int) -> str:
        folder = self._task_folder.trial(step_name, worker_id)
        folder.mkdir(parents=True, exist_ok=True)
        return str(folder)
