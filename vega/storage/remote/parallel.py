"""Doing many transfers at once."""

import queue
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")

_THREADS = 16
_TICK_SECONDS = 0.5


def in_parallel(work: Callable[[Item], object], items: Sequence[Item], tick: Callable[[], None] = lambda: None) -> None:
    """After an error no more items are begun, and it is raised once those under way have ended.

    A thread pool would not do: Python waits for its threads at exit, so Ctrl-C would wait for a large file.
    """
    remaining, stop = iter(items), threading.Event()
    endings: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

    def take_items() -> None:
        try:
            for item in remaining:
                if stop.is_set():
                    break
                work(item)
        except Exception as error:
            stop.set()
            endings.put(error)
        else:
            endings.put(None)

    count, ended = min(_THREADS, len(items)), list[Exception | None]()
    try:
        for _ in range(count):
            threading.Thread(target=take_items, daemon=True).start()
        while len(ended) < count:
            try:
                ended.append(endings.get(timeout=_TICK_SECONDS))
            except queue.Empty:
                tick()
    finally:
        stop.set()
    if first := next(filter(None, ended), None):
        raise first
