"""A connection between copy 0 and another copy of the command, on which both have proved the run's secret.

Copy 0 greets with the run's name and a random challenge, and the other copy answers with a challenge of its own. From
then on every message is signed with a key that is made of the secret and both challenges, so a recording is of no use.
"""

import secrets
import select
import socket
from collections.abc import Callable

from vega.workers.ranks.signing import HEADER_BYTES, Signer, WrongSecret, derive

RANDOM_BYTES = 16
_GREETING = b"vega-nas copies 1\n"


class Link:
    """Its calls raise OSError when the connection is lost, and WrongSecret for a message that is not the peer's."""

    def __init__(self, connection: socket.socket, secret: bytes, challenges: bytes, own: str, peer: str) -> None:
        self.connection, self.secret = connection, secret
        key = derive(secret, b"link " + challenges)
        self._own, self._peer = Signer(key, own), Signer(key, peer)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if hasattr(socket, "TCP_KEEPIDLE"):  # or a host that has lost power would be missed for two hours
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)

    def fileno(self) -> int:
        return self.connection.fileno()

    def has_news(self, seconds: float = 0.0) -> bool:
        """Tell whether a message has begun to arrive, or the connection has ended."""
        poller = select.poll()
        poller.register(self, select.POLLIN)
        return bool(poller.poll(seconds * 1000))

    def send(self, word: str, content: bytes = b"") -> None:
        message = word.encode() + b" " + content
        self.connection.sendall(self._own.header_for(message) + message)

    def receive(self) -> tuple[str, bytes]:
        header = _read(self.connection, HEADER_BYTES)
        message = self._peer.checked(header, _read(self.connection, self._peer.length_in(header)))
        word, _, content = message.partition(b" ")
        return word.decode(), content


def admit(connection: socket.socket, run: bytes, secret: bytes) -> tuple[int, Link]:
    """In copy 0, return the rank of the copy that has connected, once it has proved the secret."""
    challenge = secrets.token_bytes(RANDOM_BYTES)
    connection.sendall(_GREETING + run + challenge)
    link = Link(connection, secret, challenge + _read(connection, RANDOM_BYTES), "the driver", "a copy")
    rank = int(link.receive()[1])
    link.send("welcome")
    return rank, link


def join(connection: socket.socket, rank: int, secret_of: Callable[[bytes], bytes]) -> Link:
    """In any other copy, return the link once copy 0 has proved the secret. `secret_of` is given the run's name."""
    if _read(connection, len(_GREETING)) != _GREETING:
        raise ConnectionError("another program answers there")
    run, challenge = _read(connection, RANDOM_BYTES), _read(connection, RANDOM_BYTES)
    own = secrets.token_bytes(RANDOM_BYTES)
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
