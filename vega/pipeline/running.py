"""The tasks that this user is running on this machine. A task's driver is the process that holds its lock."""

import os
import signal
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from vega.storage.files import is_held
from vega.storage.layout import TaskFolder


@dataclass(frozen=True)
class RunningTask:
    """A task's folder, and the process that is running it."""

    folder: Path
    driver: psutil.Process


def running_tasks() -> list[RunningTask]:
    """Find this user's running tasks, by looking for processes that hold a task's lock."""
    holders = {process: folders for process in psutil.process_iter() if (folders := list(_locked_by(process)))}
    pids = {process.pid for process in holders}
    found = []
    for process, folders in holders.items():
        with suppress(psutil.Error):  # a child that was forked shares its driver's files
            found += [RunningTask(folder, process) for folder in folders if process.ppid() not in pids]
    return found


def stop(tasks: Iterable[RunningTask], patience: float, force: bool) -> list[RunningTask]:
    """Signal the tasks' drivers, whose workers end with them. Return those that still run after `patience` seconds."""
    tasks = list(tasks)
    for task in tasks:
        with suppress(psutil.NoSuchProcess):
            task.driver.send_signal(signal.SIGKILL if force else signal.SIGTERM)
    deadline = time.monotonic() + patience
    while (tasks := [task for task in tasks if is_held(TaskFolder(task.folder).lock)]) and time.monotonic() < deadline:
        time.sleep(0.05)
    return tasks


def _locked_by(process: psutil.Process) -> Iterator[Path]:
    with suppress(psutil.Error, OSError):
        for file in process.open_files() if process.uids().real == os.getuid() else ():
            task = TaskFolder(Path(file.path).parent)
            is_for_writing = getattr(file, "mode", "a") != "r"  # `vega status` reads it
            if Path(file.path) == task.lock and is_for_writing and task.database.exists() and is_held(task.lock):
                yield task.root
