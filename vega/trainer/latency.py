"""Timing a forward pass."""

import statistics
import time
from collections.abc import Callable

LATENCY, DEVICE_LATENCY = "latency", "device_latency"
TIMED_ON_KEY = "latency_device"  # among a trial's notes: CPU, GPU or NPU
_WARM_UP = (2, 5, 0.02)  # passes at least, passes at most, and the seconds after which no further one starts
_TIMED = (5, 50, 0.1)


def median_milliseconds(forward: Callable[[], object], agree: Callable[[bool], bool] = bool) -> float:
    """`forward` waits for its device. `agree` gives all ranks one count of passes."""
    _times(forward, agree, *_WARM_UP)
    return statistics.median(_times(forward, agree, *_TIMED)) * 1000


def _times(
    forward: Callable[[], object], agree: Callable[[bool], bool], fewest: int, most: int, seconds: float
) -> list[float]:
    times: list[float] = []
    while len(times) < fewest or agree(len(times) < most and sum(times) < seconds):
        start = time.perf_counter()
        forward()
        times.append(time.perf_counter() - start)
    return times
