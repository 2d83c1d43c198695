"""How the copies of the command meet: copy 0 listens at one address until all the others have proved the secret."""

import os
import secrets
import socket
import threading
import time
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import partial
from typing import Any

from vega.errors import InputError, RunFailed
from vega.workers.ranks.addresses import is_loopback, listen_at, resolve
from vega.workers.ranks.identity import Copy
from vega.workers.ranks.link import RANDOM_BYTES, Link, admit, join
from vega.workers.ranks.run_secret import ADVICE, found_secret, offered_secret
from vega.workers.ranks.signing import WrongSecret

_POLL_SECONDS = 0.1


class Reception:
    """Admits the other copies in the background, so that the driver waits only once it has work for them."""

    def __init__(self, copy: Copy) -> None:
        self.links: dict[int, Link] = {}
        self._copy, self._run = copy, secrets.token_bytes(RANDOM_BYTES)
        self._refused: set[str] = set()
        self._closing = threading.Event()
        with ExitStack() as stack:
            try:
                self.address = _own_address(copy)
                self._listener = stack.enter_context(listen_at(self.address, 0 if _port_is_torchruns() else copy.port))
                self.secret = stack.enter_context(offered_secret(self._run, self.address))
                self._port = self._listener.getsockname()[1]
                if _port_is_torchruns():
                    _torchruns_store(copy).set(_port_key(), str(self._port))
            except (OSError, RuntimeError, OverflowError) as error:
                advice = "MASTER_ADDR, or a rank table's host_ip, must be an address of copy 0's host, with a free port"
                raise _cannot_meet(copy, f"{_first_line(error)}; {advice}") from error
            self._thread = threading.Thread(target=self._accept, args=(stack.pop_all(),), daemon=True)
        self._thread.start()

    def wait_for(self, size: int, seconds: float) -> list[int]:
        """Wait for the copies whose ranks are below `size`, and return those that have not come."""
        deadline = time.monotonic() + seconds
        while (missing := [rank for rank in range(1, size) if rank not in self.links]) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return missing

    def require(self, size: int) -> None:
        if missing := self.wait_for(size, self._copy.patience):
            problem = (
                f"copy {missing[0]} has not come to {self.address}:{self._port} in {self._copy.patience:g} seconds"
            )
            if refused := ", ".join(sorted(self._refused.copy())):
                raise RunFailed(f"{problem}, and {refused} did not prove the run's secret; {ADVICE}")
            raise RunFailed(f"{problem}. MASTER_ADDR must be an address at which every copy reaches copy 0")

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        for link in list(self.links.values()):
            link.connection.close()

    def _accept(self, port_and_secret: ExitStack) -> None:
        self._listener.settimeout(_POLL_SECONDS)
        with port_and_secret:
            while len(self.links) < self._copy.size - 1 and not self._closing.is_set():
                with suppress(OSError):
                    # Each has a thread, so that a caller who says nothing holds up no other.
                    threading.Thread(target=self._admit, args=self._listener.accept(), daemon=True).start()

    def _admit(self, connection: socket.socket, peer: tuple[Any, ...]) -> None:
        connection.settimeout(self._copy.patience)
        try:
            rank, link = admit(connection, self._run, self.secret)
            if 0 < rank < self._copy.size and self.links.setdefault(rank, link) is link:
                return
        except (OSError, WrongSecret):
            self._refused.add(peer[0])
        connection.close()


def reach_the_driver(copy: Copy) -> Link:
    """Return this copy's link to copy 0, which may not have started yet."""
    deadline = time.monotonic() + copy.patience
    try:
        store = _torchruns_store(copy) if _port_is_torchruns() else None
        while True:
            port = int(store.get(_port_key())) if store else copy.port
            try:
                connection = socket.create_connection((copy.driver, port), copy.patience)
                break
            except OSError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(_POLL_SECONDS)
        with ExitStack() as stack:
            stack.enter_context(connection)
            link = join(connection, copy.rank, partial(found_secret, driver=connection.getpeername()[0]))
            stack.pop_all()
    except WrongSecret as error:
        raise _cannot_meet(copy, f"{error}; {ADVICE}") from error
    except (OSError, RuntimeError, ValueError, OverflowError) as error:
        raise _cannot_meet(copy, _first_line(error)) from error
    connection.settimeout(None)
    return link


def _own_address(copy: Copy) -> str:
    address = resolve(copy.driver)
    if copy.hosts == "several" and is_loopback(address) and copy.host not in (address, "localhost"):
        raise OSError(f"the copies are on several hosts, but here that name means {address}, which no other can reach")
    return address


def _port_is_torchruns() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _port_key() -> str:
    """Several jobs may share one store of torchrun's, and a job that is restarted keeps it."""
    return f"vega-nas/{os.environ.get('TORCHELASTIC_RUN_ID')}/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/port"


def _torchruns_store(copy: Copy) -> Any:
    """Anyone may write to this store, so it is trusted with nothing but the number of the driver's own port."""
    from torch import distributed

    return distributed.TCPStore(copy.host, copy.port, timeout=timedelta(seconds=copy.patience))


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _cannot_meet(copy: Copy, cause: str) -> InputError:
    return InputError(f"copy {copy.rank} of {copy.size} cannot meet the others at {copy.driver}:{copy.port}: {cause}")
