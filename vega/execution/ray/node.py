"""The node's side of Ray: an actor that runs one ordinary worker, and exchanges files with the driver."""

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

_Stamp = tuple[int, int, int]  # a file's size, time and inode
_BRIEF_SECONDS = 0.05  # a job this short is reported in one answer
_QUIET_SECONDS = 1.0


@dataclass(frozen=True)
class Changes:
    """The files that were written or removed in a trial's folder, by their paths inside it."""

    written: dict[str, bytes] = field(default_factory=dict)
    removed: list[str] = field(default_factory=list)

    def apply(self, folder: Path) -> None:
        """Make the same changes in `folder`. Writes come first, so that a crash leaves a state to resume from."""
        for name, content in self.written.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(folder / name, durable=True) as file:
                file.write(content)
        for name in self.removed:
            remove(folder / name)


@dataclass(frozen=True)
class Update:
    """What a node sends back: the worker's new messages, changed files and output."""

    messages: list[Message]
    folder: Changes
    printed: bytes


class NodeWorker:
    """The Ray actor, which keeps a worker in a scratch task folder and relays its messages."""

    def __init__(self, content: bytes, files: dict[str, dict[str, bytes]], threads: int) -> None:
        """Start the worker from a packed snapshot. `files` holds the step's weights, by their paths on the driver."""
        self._task = TaskFolder(Path(tempfile.mkdtemp(prefix="vega-node-")))
        self._task.logs.mkdir()
        taken, moved = snapshot.unpacked(content), {}
        for number, (path, contents) in enumerate(files.items()):
            folder = self._task.root / str(number)
            Changes(contents).apply(folder)
            moved[path] = str(folder / Path(path).name)
        section = taken.setup.section.map_text(lambda text: moved.get(text, text))
        self._step, self._path = taken.setup.name, self._task.root / "snapshot.pkl"
        setup = replace(taken.setup, folder=self._task, section=section)
        self._path.write_bytes(snapshot.packed(replace(taken, setup=setup)))
        os.environ["OMP_NUM_THREADS"] = str(threads)
        self._slot = Slot(threads)
        self._worker: Worker | None = Worker(self._slot, self._path, self._task.workers_log)

    def ready(self) -> bool:
        """Do nothing. Ray answers this call once the actor has started."""
        return True

    def start(self, job: Job, files: Changes, weights: bytes | None) -> Update:
        """Give the worker a job, with its trial's folder and the content of its weights. Return the first update."""
        remove(self._task.workers)
        folder, self._log = self._task.trial(self._step, job.trial), self._task.trial_log(self._step, job.trial)
        remove(self._log)
        files.apply(folder)
        self._sync, self._printed = FolderSync(folder), 0
        self._sync.mark_sent()
        if job.weights and weights is not None:
            copied = self._task.root / f"weights{job.weights.suffix}"
            copied.write_bytes(weights)
            job = replace(job, weights=copied)
        self._worker = self._worker or Worker(self._slot, self._path, self._task.workers_log)
        return self.proceed(job)

    def proceed(self, answer: object = None) -> Update:
        """Send the worker `answer`, if any, and return an update once an epoch or the job ends, or after a second."""
        worker, messages = self._worker, list[Message]()
        assert worker is not None
        try:
            if answer is not None:
                worker.channel.send(answer)
            while all(isinstance(message, Started) for message in messages):
                if not worker.channel.poll(_BRIEF_SECONDS if messages else _QUIET_SECONDS):
                    if worker.supervisor.poll() is not None:
                        raise EOFError
                    return Update(messages, Changes(), self._read_log())  # it may be writing its files
                messages.append(worker.channel.recv())
        except (EOFError, OSError):
            self._worker = None
            messages.append(ending_of(worker.end(GRACE_SECONDS), "the worker", [self._log, self._task.workers_log]))
        if isinstance(messages[-1], Failed) and messages[-1].spoils_its_worker:
            self.stop()
        return Update(messages, self._sync.changes(), self._read_log())

    def stop(self) -> None:
        """Kill the worker process, even in the middle of a job."""
        worker, self._worker = self._worker, None
        if worker:
            worker.end()

    def close(self) -> None:
        """End the worker, and remove the scratch folder."""
        self.stop()
        shutil.rmtree(self._task.root, ignore_errors=True)

    def _read_log(self) -> bytes:
        with suppress(OSError), self._log.open("rb") as file:
            file.seek(self._printed)
            self._printed += len(printed := file.read())
            return printed
        return b""


class FolderSync:
    """Finds what has changed in a folder since it was last sent to the other host."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sent: dict[str, _Stamp | None] = {}

    def mark_sent(self) -> None:
        """Mark the folder's present contents as already sent to the other host."""
        self._sent = self._stamps()

    def changes(self) -> Changes:
        """Return what has changed since the last call, and count that as sent."""
        before, self._sent = self._sent, self._stamps()
        changed = (name for name, stamp in self._sent.items() if stamp and stamp != before.get(name))
        written = {name: (self._folder / name).read_bytes() for name in changed}
        return Changes(written, [name for name in before if name not in self._sent])

    def _stamps(self) -> dict[str, _Stamp | None]:
        """Return each file's stamp by its path, with None for a folder."""
        stamps: dict[str, _Stamp | None] = {}
        for parent, folders, files in os.walk(self._folder):
            for name in (*folders, *files):
                if not (path := Path(parent, name)).is_symlink():
                    status = path.stat()
                    stamp = None if name in folders else (status.st_size, status.st_mtime_ns, status.st_ino)
                    stamps[str(path.relative_to(self._folder))] = stamp
        return stamps
