"""A small parent process for each worker, which makes sure that nothing the worker started is left behind.

The worker cannot do that itself: it may be stuck, or be killed. The supervisor leads a session of its own, and its
standard input is a pipe from the driver, which closes when the driver dies.
"""

import ctypes
import fcntl
import os
import select
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import NoReturn

_PR_SET_CHILD_SUBREAPER = 36
SIGNAL_BASE = 128  # a worker's death by signal N is passed on as exit status 128 + N


def main() -> None:
    """Fork a worker and supervise it. The arguments are the driver's pid, and `serve FD SNAPSHOT` or `run COMMAND`."""
    born = time.monotonic()
    driver, mode, arguments = int(sys.argv[1]), sys.argv[2], sys.argv[3:]
    if not fork_worker(driver, int(arguments[0]) if mode == "serve" else None):
        return
    if mode == "run":
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.execvp(arguments[0], arguments)
    from vega.execution.worker import serve

    serve(int(arguments[0]), arguments[1], born)


def fork_worker(parent: int, channel: int | None, status: int | None = None) -> bool:
    """Become the supervisor of a new process. Only that one returns, with whether it may go on.

    The descriptor `channel` stays open in the worker alone. The worker's exit status is written to `status`, if given.
    """
    if sys.platform == "linux":  # orphans come to us, even those that left the session
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    armed, arming = os.pipe()  # the worker starts only once it is sure to be killed with us
    if worker := os.fork():
        if channel is not None:
            os.close(channel)
        _supervise(worker, parent, arming, status)
    os.close(arming)
    if status is not None:
        os.close(status)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    return bool(os.read(armed, 1))


def _supervise(worker: int, parent: int, arming: int, status: int | None) -> NoReturn:
    _tripwire = _kill_group_on_exit()
    signal.signal(signal.SIGTERM, lambda *_: _kill(worker))
    os.write(arming, b"!")
    threading.Thread(target=_watch_driver, args=(worker, parent), daemon=True).start()
    while (ended := os.wait())[0] != worker:
        pass
    _kill_descendants()
    code = os.waitstatus_to_exitcode(ended[1])
    code = code if code >= 0 else SIGNAL_BASE - code
    if status is not None:
        with suppress(BrokenPipeError):
            os.write(status, b"%d\n" % code)
    os._exit(code)


def _watch_driver(worker: int, parent: int) -> None:
    # The pipe alone would not do: a process that the driver forked can hold it open. A fork server ends with it.
    while not select.select([0], [], [], 0.5)[0] and os.getppid() == parent:
        pass
    _kill(worker)


def _kill(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signal.SIGKILL)


def _kill_descendants() -> None:
    if sys.platform != "linux":  # orphans went to init, so only the group can reach them
        import psutil

        for pid in psutil.pids():
            with suppress(OSError):
                if pid != os.getpid() and os.getpgid(pid) == os.getpid():
                    _kill(pid)
        return
    with suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                import psutil  # only now, since most workers leave nothing behind

                for process in psutil.Process().children(recursive=True):
                    _kill(process.pid)
                os.wait()


def _kill_group_on_exit() -> tuple[socket.socket, ...]:
    """Have the kernel kill our group if we are killed: closing one end of the pair signals the other's owner."""
    if sys.platform != "linux":
        return ()
    pair = socket.socketpair()
    for end in pair:
        fcntl.fcntl(end, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
    return pair
