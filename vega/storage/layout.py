"""The names inside a task folder. Records hold no paths, so the folder can be moved."""

from dataclasses import dataclass
from pathlib import Path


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
