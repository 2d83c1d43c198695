"""What runs on a node: an actor that keeps one ordinary worker, in a task folder of its own.

Keeping a trial's folder alike on two hosts, by sending what has changed.
"""

import os
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from vega.execution import snapshot
from vega.execution.local import GRACE_SECONDS, Worker, ending_of
from vega.execution.resources import Slot
from vega.storage.files import atomic_write, remove
from vega.storage.layout import TaskFolder
from vega.trainer.job import Failed, Job, Message, Started

_Stamp = tuple[int, int, int]
_BRIEF_SECONDS = 0.05  # a job this short is reported in one answer
_QUIET_SECONDS = 1.0


@dataclass(frozen=True)
class Changes:
    written: dict[str, bytes] = field(default_factory=dict)
    removed: list[str] = field(default_factory=list)

    def apply(self, folder: Path) -> None:
        """What is new comes first, so that a crash in between leaves a state to go on from."""
        for name, content in self.written.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(folder / name, durable=True) as file:
                file.write(content)
        for name in self.removed:
            remove(folder / name)


class Mirror:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sent: dict[str, _Stamp | None] = {}

    def mark_sent(self) -> None:
        self._sent = self._stamps()

    def changes(self) -> Changes:
        before, self._sent = self._sent, self._stamps()
        changed = (name for name, stamp in self._sent.items() if stamp and stamp != before.get(name))
        written = {name: (self._folder / name).read_bytes() for name in changed}
        return Changes(written, [name for name in before if name not in self._sent])

    def _stamps(self) -> dict[str, _Stamp | None]:
        """A folder has None."""
        stamps: dict[str, _Stamp | None] = {}
        for parent, folders, files in os.walk(self._folder):
            for name in (*folders, *files):
                if not (path := Path(parent, name)).is_symlink():
                    status = path.stat()
                    stamp = None if name in folders else (status.st_size, status.st_mtime_ns, status.st_ino)
                    stamps[str(path.relative_to(self._folder))] = stamp
        return stamps


@dataclass(frozen=True)
class Parcel:
    """A job with its files."""

    job: Job
    folder: Changes
    weights: tuple[str, bytes] | None


@dataclass(frozen=True)
class Report:
    messages: list[Message]
    folder: Changes
    printed: bytes


class NodeWorker:
    def __init__(self, content: bytes, files: dict[str, dict[str, bytes]], threads: int) -> None:
        """`files` are those that the step names and that only the driver has, by their paths there."""
        self._task = TaskFolder(Path(tempfile.mkdtemp(prefix="vega-node-")))
        self._task.logs.mkdir()
        taken, moved = snapshot.unpacked(content), {}
        for number, (path, contents) in enumerate(files.items()):
            Changes(contents).apply(folder := self._task.root / str(number))
            moved[path] = str(folder / Path(path).name)
        section = taken.setup.section.map_text(lambda text: moved.get(text, text))
        self._step, self._path = taken.setup.name, self._task.root / "snapshot.pkl"
        self._path.write_bytes(
            snapshot.packed(replace(taken, setup=replace(taken.setup, folder=self._task, section=section)))
        )
        os.environ["OMP_NUM_THREADS"] = str(threads)
        self._slot = Slot(threads)
        self._worker: Worker | None = Worker(self._slot, self._path, self._task.workers_log)

    def ready(self) -> bool:
        return True

    def start(self, parcel: Parcel) -> Report:
        job = parcel.job
        remove(self._task.workers)
        folder, self._log = self._task.trial(self._step, job.trial), self._task.trial_log(self._step, job.trial)
        remove(self._log)
        parcel.folder.apply(folder)
        self._mirror, self._printed = Mirror(folder), 0
        self._mirror.mark_sent()
        if parcel.weights:
            job = replace(job, weights=self._task.root / f"weights{parcel.weights[0]}")
            (self._task.root / f"weights{parcel.weights[0]}").write_bytes(parcel.weights[1])
        self._worker = self._worker or Worker(self._slot, self._path, self._task.workers_log)
        return self.go_on(job)

    def go_on(self, answer: object = None) -> Report:
        """Pass on any answer, and return once the worker waits for another, has ended its job, or has been quiet."""
        worker, messages = self._worker, list[Message]()
        assert worker is not None
        try:
            if answer is not None:
                worker.channel.send(answer)
            while all(isinstance(message, Started) for message in messages):
                if not worker.channel.poll(_BRIEF_SECONDS if messages else _QUIET_SECONDS):
                    if worker.supervisor.poll() is not None:
                        raise EOFError
                    return Report(messages, Changes(), self._read_log())  # it may be writing its files
                messages.append(worker.channel.recv())
        except (EOFError, OSError):
            self._worker = None
            messages.append(ending_of(worker.end(GRACE_SECONDS), "the worker", [self._log, self._task.workers_log]))
        if isinstance(messages[-1], Failed) and messages[-1].spoils_its_worker:
            self.stop()
        return Report(messages, self._mirror.changes(), self._read_log())

    def stop(self) -> None:
        """End the worker, whatever it is doing."""
        worker, self._worker = self._worker, None
        if worker:
            worker.end()

    def close(self) -> None:
        self.stop()
        shutil.rmtree(self._task.root, ignore_errors=True)

    def _read_log(self) -> bytes:
        with suppress(OSError), self._log.open("rb") as file:
            file.seek(self._printed)
            self._printed += len(printed := file.read())
            return printed
        return b""
