"""How busy one driver keeps 1,000 simulated workers, with its own real time on the clock and its records on disk.

An epoch takes about a minute. `AshaHpo`'s jobs are mostly one epoch long, and `AutoSearch`'s trials always. Busy is
the workers' share of the time from the start, when all are idle, until the last new trial is started.
"""

import argparse
import tempfile
from pathlib import Path
from random import Random

from common import machine

from vega.pipeline.optimize import simulate
from vega.report.progress import Progress

SPACE = [{"key": f"x{n}", "type": "FLOAT", "range": [0, 1]} for n in range(6)]


def busy_share(algorithm, workers):
    spans, starts, clock = [], {}, []

    def epoch(job, number):
        rng = Random(f"{job.seed} {number}")
        seconds, now = rng.uniform(45, 75), clock[0]()
        spans.append((now, now + seconds))
        starts.setdefault(job.trial, now)
        return seconds, {"loss": sum((x - 0.3) ** 2 for x in job.hps.values()) + rng.random() / 10 + 1 / (number + 1)}

    def watcher(executor):
        clock.append(executor.now)
        return Progress()

    with tempfile.TemporaryDirectory() as folder:
        simulate(
            epoch,
            SPACE,
            algorithm | {"objective_keys": "loss"},
            workers=workers,
            watcher=watcher,
            records=Path(folder),
            real_driver=True,
        )
    end = max(starts.values())
    return sum(max(0.0, min(last, end) - first) for first, last in spans) / (workers * end), end


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=1000)
    parser.add_argument("--trials", type=int, default=8000)
    options = parser.parse_args()
    print(machine())
    for name in ("AshaHpo", "AutoSearch"):
        share, seconds = busy_share({"type": name, "trials": options.trials}, options.workers)
        print(
            f"{name}: {share:.1%} busy over {seconds / 60:.0f} simulated minutes and {options.trials:,} trials",
            flush=True,
        )


if __name__ == "__main__":
    main()
