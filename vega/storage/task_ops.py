"""The running task's folders, under the names that plug-ins written for Vega use."""

from vega.registry.scope import current_scope
from vega.storage.layout import TaskFolder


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
