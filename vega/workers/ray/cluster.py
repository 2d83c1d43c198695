"""Connecting to a Ray cluster, or starting one here, and what it can hold."""

import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from vega.config.general import GeneralSettings
from vega.errors import InputError, describe
from vega.extras import require_extra
from vega.workers.resources import usable_cores

_CONNECT_SECONDS = 5


@dataclass(frozen=True)
class Request:
    cpus: int
    gpus: float

    def __str__(self) -> str:
        return f"{self.cpus} CPU(s)" + f" and {self.gpus:g} GPU(s)" * bool(self.gpus)


def require_ray() -> None:
    require_extra("ray", "a cluster", "ray")


def connect(general: GeneralSettings) -> Any:
    """Return the module, connected. A session that the user's script has opened is used as it is."""
    require_ray()
    address = general.cluster.ray_address
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    if ray.is_initialized():
        return ray
    if address != "local" and os.environ.get("RAY_AUTH_MODE", "").lower() == "disabled":
        raise InputError(
            f"RAY_AUTH_MODE is 'disabled', so anyone who reaches the Ray cluster at {address} could run code here. "
            "Unset it, run `ray get-auth-token --generate`, copy ~/.ray/auth_token to every node, and restart Ray"
        )
    try:
        if address and ":" in address:  # Ray itself would go on trying for minutes
            host, _, port = address.partition(":")
            socket.create_connection((host, int(port)), _CONNECT_SECONDS).close()
        own: dict[str, Any] = {"include_dashboard": False, "num_cpus": usable_cores()} if address == "local" else {}
        handler = signal.getsignal(signal.SIGTERM)
        with _on_loopback() if address == "local" else nullcontext():
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **own)
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
    except (OSError, ValueError, OverflowError, RuntimeError) as error:
        raise InputError(f"cannot reach the Ray cluster at {address}: {describe(error)}") from error
    return ray


@contextmanager
def _on_loopback() -> Iterator[None]:
    """Have a cluster that is started in the block take loopback as its address, to which all its services then keep.

    Ray replaces an address of 127.0.0.1 by the machine's own unless it is in its mode for one machine. Its processes
    read that from a variable when they import it, which the user's script may have done long ago.
    """
    from ray._private import ray_constants

    variable = ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR
    before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    os.environ[variable] = "0"
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER, os.environ[variable] = before, str(int(before))


@contextmanager
def own_session() -> Iterator[None]:
    """End any session that the block opens."""
    theirs = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    try:
        yield
    finally:
        if not theirs and (ray := sys.modules.get("ray")):
            with suppress(Exception):
                ray.shutdown()


def request_of(general: GeneralSettings, ray: Any) -> Request:
    gpus = general.worker.gpus
    if gpus is None:
        gpus = int(general.device_category == "GPU" and any(node.get("GPU") for node in _nodes(ray)))
    return Request(general.worker.cpus, gpus)


def capacity(request: Request, ray: Any) -> int:
    """Return how many trials the nodes that are up can run at once."""
    wanted = {name: amount for name, amount in (("CPU", request.cpus), ("GPU", request.gpus)) if amount}
    return sum(min(int(node.get(name, 0) / amount + 1e-9) for name, amount in wanted.items()) for node in _nodes(ray))


def require_room(general: GeneralSettings) -> int:
    ray = connect(general)
    if not (count := capacity(request := request_of(general, ray), ray)):
        most = Request(*(int(max(node.get(name, 0) for node in _nodes(ray))) for name in ("CPU", "GPU")))
        raise InputError(
            f"a trial asks for {request} (general.worker), but no node of the cluster has more than {most}"
        )
    return count


def _nodes(ray: Any) -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]
