"""How the processes that torchrun or Slurm started ("copies") connect to copy 0 and authenticate by a shared secret.

Either the user gives every copy the secret in a variable, or copy 0 makes one up and leaves it in a private folder
until the others have read it. Only that folder's name goes over the network.

Copy 0 greets with the run's name and a random challenge, and the other copy answers with a challenge of its own. From
then on every message is signed with a key that is made of the secret and both challenges, so a recording is of no use.
"""

import os
import secrets
import select
import shutil
import socket
import stat
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from vega.errors import InputError, RunFailed
from vega.execution.ranks.identity import Copy, is_loopback, listen_at, resolve
from vega.execution.ranks.signing import HEADER_BYTES, Signer, WrongSecret, derive

if TYPE_CHECKING:
    from torch.distributed import TCPStore

_RANDOM_BYTES = 16
_GREETING = b"vega-nas copies 1\n"
_VARIABLE = "VEGA_RUN_SECRET"
_ADVICE = f"give every copy the same {_VARIABLE}, such as the output of `openssl rand -hex 32`"
_SHORTEST = 16  # characters of a secret
_POLL_SECONDS = 0.1


class Link:
    """A socket with signed messages, between the driver and another process that torchrun or Slurm started.

    Its methods raise OSError when the connection is lost, and WrongSecret for a message that is not the peer's.
    """

    def __init__(self, connection: socket.socket, secret: bytes, challenges: bytes, own: str, peer: str) -> None:
        self.connection, self.secret = connection, secret
        key = derive(secret, b"link " + challenges)
        self._own, self._peer = Signer(key, own), Signer(key, peer)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if hasattr(socket, "TCP_KEEPIDLE"):  # or a host that has lost power would be missed for two hours
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)

    def fileno(self) -> int:
        """Return the socket's descriptor, so that `select` can wait on the link."""
        return self.connection.fileno()

    def has_news(self, seconds: float = 0.0) -> bool:
        """Tell whether a message has begun to arrive, or the connection has ended."""
        poller = select.poll()
        poller.register(self, select.POLLIN)
        return bool(poller.poll(seconds * 1000))

    def send(self, word: str, content: bytes = b"") -> None:
        """Send a message, which is one word and any bytes."""
        message = word.encode() + b" " + content
        self.connection.sendall(self._own.header_for(message) + message)

    def receive(self) -> tuple[str, bytes]:
        """Wait for the next message, and return its word and its bytes."""
        header = _read(self.connection, HEADER_BYTES)
        message = self._peer.checked(header, _read(self.connection, self._peer.length_in(header)))
        word, _, content = message.partition(b" ")
        return word.decode(), content


class CopyServer:
    """Accepts and authenticates, in a thread of the driver, the other processes that torchrun or Slurm started."""

    def __init__(self, copy: Copy) -> None:
        self.links: dict[int, Link] = {}
        self._copy, self._run = copy, secrets.token_bytes(_RANDOM_BYTES)
        self._refused: set[str] = set()
        self._closing = threading.Event()
        with ExitStack() as stack:
            try:
                self.address = _own_address(copy)
                self._listener = stack.enter_context(listen_at(self.address, 0 if _port_is_torchruns() else copy.port))
                self.secret = stack.enter_context(offer_secret(self._run, self.address))
                self._port = self._listener.getsockname()[1]
                if _port_is_torchruns():
                    _torchruns_store(copy).set(_port_key(), str(self._port))
            except (OSError, RuntimeError, OverflowError) as error:
                advice = "MASTER_ADDR, or a rank table's host_ip, must be an address of copy 0's host, with a free port"
                raise _cannot_meet(copy, f"{_first_line(error)}; {advice}") from error
            self._thread = threading.Thread(target=self._accept, args=(stack.pop_all(),), daemon=True)
        self._thread.start()

    def wait_for(self, size: int, seconds: float) -> list[int]:
        """Wait up to `seconds` for the processes of ranks below `size` to connect, and return the missing ranks."""
        deadline = time.monotonic() + seconds
        while (missing := [rank for rank in range(1, size) if rank not in self.links]) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return missing

    def require(self, size: int) -> None:
        """Wait for the processes of ranks below `size` to connect, and raise RunFailed if one is too late."""
        if missing := self.wait_for(size, self._copy.patience):
            place = f"{self.address}:{self._port}"
            problem = f"copy {missing[0]} has not come to {place} in {self._copy.patience:g} seconds"
            if refused := ", ".join(sorted(self._refused.copy())):
                raise RunFailed(f"{problem}, and {refused} did not prove the run's secret; {_ADVICE}")
            raise RunFailed(f"{problem}. MASTER_ADDR must be an address at which every copy reaches copy 0")

    def close(self) -> None:
        """Stop listening, and close the connection to every other process."""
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

    def _admit(self, connection: socket.socket, peer: tuple[str, ...]) -> None:
        connection.settimeout(self._copy.patience)
        try:
            rank, link = admit(connection, self._run, self.secret)
            if 0 < rank < self._copy.size and self.links.setdefault(rank, link) is link:
                return
        except (OSError, WrongSecret):
            self._refused.add(peer[0])
        connection.close()


def reach_the_driver(copy: Copy) -> Link:
    """Connect a process that torchrun or Slurm started to the driver, retrying until the driver listens."""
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
            link = _join(connection, copy.rank, partial(find_secret, driver=connection.getpeername()[0]))
            stack.pop_all()
    except WrongSecret as error:
        raise _cannot_meet(copy, f"{error}; {_ADVICE}") from error
    except (OSError, RuntimeError, ValueError, OverflowError) as error:
        raise _cannot_meet(copy, _first_line(error)) from error
    connection.settimeout(None)
    return link


def admit(connection: socket.socket, run: bytes, secret: bytes) -> tuple[int, Link]:
    """In the driver, authenticate a process that has connected by challenge and response. Return its rank and link."""
    challenge = secrets.token_bytes(_RANDOM_BYTES)
    connection.sendall(_GREETING + run + challenge)
    link = Link(connection, secret, challenge + _read(connection, _RANDOM_BYTES), "the driver", "a copy")
    rank = int(link.receive()[1])
    link.send("welcome")
    return rank, link


def _join(connection: socket.socket, rank: int, secret_of: Callable[[bytes], bytes]) -> Link:
    """Do the connecting side of the handshake that `admit` serves. `secret_of` maps the run's name to its secret."""
    if _read(connection, len(_GREETING)) != _GREETING:
        raise ConnectionError("another program answers there")
    run, challenge = _read(connection, _RANDOM_BYTES), _read(connection, _RANDOM_BYTES)
    own = secrets.token_bytes(_RANDOM_BYTES)
    link = Link(connection, secret_of(run), challenge + own, "a copy", "the driver")
    try:
        connection.sendall(own)
        link.send("rank", b"%d" % rank)
        link.receive()
    except ConnectionError as error:
        raise WrongSecret("copy 0 did not accept this copy's secret") from error
    return link


def _read(connection: socket.socket, count: int) -> bytes:
    content = bytearray()
    while len(content) < count:
        if not (part := connection.recv(min(count - len(content), 2**20))):
            raise ConnectionError("the other end has hung up")
        content += part
    return bytes(content)


@contextmanager
def offer_secret(run: bytes, driver: str) -> Iterator[bytes]:
    """In the driver, yield the run's secret: VEGA_RUN_SECRET, or a new one that the other processes read from disk."""
    if given := _given_secret():
        yield given
        return
    secret, folder = secrets.token_bytes(32), _folder(run, driver)
    with ExitStack() as stack:
        try:
            folder.mkdir(mode=0o700)
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            (folder / "secret").touch(mode=0o600)
            (folder / "secret").write_bytes(secret)
        except OSError as error:
            problem = f"cannot leave the run's secret in {folder.parent} ({error.strerror})"
            raise InputError(f"{problem}; {_ADVICE}") from error
        yield secret


def find_secret(run: bytes, driver: str) -> bytes:
    """Outside the driver, return the run's secret: VEGA_RUN_SECRET, or the file that `offer_secret` wrote."""
    if given := _given_secret():
        return given
    folder = _folder(run, driver)
    try:
        # Whoever answers at the driver's port names the folder, and anyone may make one in /tmp.
        status = folder.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
            raise InputError(f"{folder} is not this user's private folder, so its secret is not trusted; {_ADVICE}")
        return (folder / "secret").read_bytes()
    except OSError as error:
        problem = f"this copy cannot read the run's secret, since it does not share {folder.parent} with copy 0"
        raise InputError(f"{problem}; {_ADVICE}") from error


def _given_secret() -> bytes:
    given = os.fsencode(os.environ.get(_VARIABLE, "").strip())
    if 0 < len(given) < _SHORTEST:
        raise InputError(f"{_VARIABLE} must have at least {_SHORTEST} characters; {_ADVICE}")
    return given


def _folder(run: bytes, driver: str) -> Path:
    """Return where the secret is left. Hosts usually share the home folder, but a container may have none."""
    return (Path("/tmp") if is_loopback(driver) else Path.home()) / f".vega-nas-run-{run.hex()}"


def _own_address(copy: Copy) -> str:
    address = resolve(copy.driver)
    if copy.is_one_host is False and is_loopback(address) and copy.host not in (address, "localhost"):
        raise OSError(f"the copies are on several hosts, but here that name means {address}, which no other can reach")
    return address


def _port_is_torchruns() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _port_key() -> str:
    """Return this run's key in torchrun's store, which several jobs and their restarts may share."""
    return f"vega-nas/{os.environ.get('TORCHELASTIC_RUN_ID')}/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/port"


def _torchruns_store(copy: Copy) -> "TCPStore":
    """Connect to torchrun's store. Anyone may write to it, so it is trusted with nothing but the driver's port."""
    from torch import distributed

    return distributed.TCPStore(copy.host, copy.port, timeout=timedelta(seconds=copy.patience))


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _cannot_meet(copy: Copy, cause: str) -> InputError:
    return InputError(f"copy {copy.rank} of {copy.size} cannot meet the others at {copy.driver}:{copy.port}: {cause}")
