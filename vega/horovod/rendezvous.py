"""The small web server at which Horovod's ranks leave their addresses for each other.

Horovod's own listens on every interface and serves anyone. Ours is the same server at one address, and serves only
paths that begin with a token, which is made of the run's secret.
"""

import hmac
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any

from vega.workers.ranks.signing import derive


def client_settings(address: str, port: int, secret: bytes) -> dict[str, str]:
    """Return the variables that lead a rank's Horovod to the server.

    It cannot send a password. But it asks for http://ADDR:PORT/SCOPE/KEY, so ADDR can bring the start of a path along.
    """
    return {
        "HOROVOD_GLOO_RENDEZVOUS_ADDR": f"{address}:{port}/{_token(secret)}",
        "HOROVOD_GLOO_RENDEZVOUS_PORT": str(port),
    }


@contextmanager
def serving(address: str, secret: bytes, slots: Sequence[Any]) -> Iterator[int]:
    """Serve during the block, and yield the port. `slots` are Horovod's own descriptions of the ranks."""
    from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer

    class Handler(RendezvousHandler):  # type: ignore[misc]
        path: str

        def parse_request(self) -> bool:
            if not super().parse_request():
                return False
            start = f"/{_token(secret)}:{self.server.server_port}"
            if not hmac.compare_digest(self.path[: len(start)].encode(), start.encode()):
                self.send_error(HTTPStatus.FORBIDDEN)
                return False
            self.path = self.path.removeprefix(start)
            return True

    with RendezvousHTTPServer((address, 0), Handler, verbose=False) as server:
        server.init(slots)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def _token(secret: bytes) -> str:
    return derive(secret, b"rendezvous").hex()
