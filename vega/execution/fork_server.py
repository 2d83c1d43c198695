"""A process that imports torch once for a whole run, and forks every local worker with its supervisor.

The driver cannot fork them itself: it has threads, open records and users' plug-ins, and it may have used a GPU. The
server only ever imports, so each worker is as clean as a new process. `multiprocessing` has such a server too, but its
children run the user's script again, and it outlives the run.
"""

import importlib
import os
import select
import signal
import socket
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

from vega.execution import supervisor

_CHECK_SECONDS = 0.5


class Fork(NamedTuple):
    """A request for a worker. It is followed by `Descriptors`, over the same socket."""

    snapshot: str
    environment: dict[str, str]
    threads: int
    born: float  # when it was asked for, on the monotonic clock


class Descriptors(NamedTuple):
    """The open files that the driver gives to a forked supervisor."""

    lifeline: int  # the driver closes its end to have the worker killed
    log: int
    channel: int
    status: int  # takes a line with the supervisor's pid, and one with the worker's exit status


def main() -> None:
    """Serve the driver until it ends. The arguments are its pid, and a socket that brings module names and `Fork`s."""
    driver, requests, server = int(sys.argv[1]), Connection(int(sys.argv[2])), os.getpid()
    from vega.execution.worker import serve, use_threads

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the supervisors report their own ends, so none is waited for
    if (forked := _fork_on_request(driver, requests)) is None:
        os._exit(0)
    request, files = forked
    requests.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    os.write(files.status, b"%d\n" % os.getpid())
    for source, stream in ((files.lifeline, 0), (files.log, 1), (files.log, 2)):
        os.dup2(source, stream)
    os.close(files.lifeline)
    os.close(files.log)
    os.environ.clear()
    os.environ.update(request.environment)
    if supervisor.fork_worker(server, files.channel, files.status):
        use_threads(request.threads)
        serve(files.channel, request.snapshot, request.born)


def _fork_on_request(driver: int, requests: Connection) -> tuple[Fork, Descriptors] | None:
    """Return in each child with its request, and in the server with None once the driver has gone."""
    with suppress(EOFError, OSError), socket.socket(fileno=os.dup(requests.fileno())) as carrier:
        while os.getppid() == driver:  # a process that the driver forked can hold the socket open
            if not select.select([carrier], [], [], _CHECK_SECONDS)[0]:
                continue
            if isinstance(request := requests.recv(), str):
                with suppress(Exception):  # a worker that needs the module will report the error
                    importlib.import_module(request)
                continue
            files = Descriptors(*socket.recv_fds(carrier, 1, len(Descriptors._fields))[1])
            if os.fork() == 0:
                return request, files
            for descriptor in files:
                os.close(descriptor)
    return None
