"""`vega estimate` beside two real runs of each pipeline, and beside Vega's one-epoch method.

The order is run, estimate, run. An error is relative to the mean of the two runs, and the noise is their difference
over that mean. Memory is the summed resident size of all processes, and disk the task folder's size, each at its
peak when looked at twice a second. The folder is also looked at once the run has ended.

Vega's method times one epoch of the first trial, e. A search then takes e x epochs x trials / workers, and a
training e x epochs. It is given the first trial's real time for an epoch, and the algorithm's true longest length.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from common import machine
from forecast_pipelines import PIPELINES, write

from vega.report.status import task_status


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def watched_run(folder, file, task, flags):
    begun = time.perf_counter()
    process = psutil.Popen(
        [sys.executable, "-m", "vega", file, "-t", task, *flags], cwd=folder, stdout=subprocess.DEVNULL
    )
    memory = disk = 0
    while process.poll() is None:
        with suppress(psutil.Error, OSError):
            memory = max(memory, sum(p.memory_info().rss for p in [process, *process.children(recursive=True)]))
            disk = max(disk, size_of(folder / "tasks" / task))
        with suppress(psutil.TimeoutExpired):
            process.wait(0.5)
    seconds, status = time.perf_counter() - begun, task_status(folder / "tasks" / task)
    assert status["status"] == "finished", status["message"]
    disk = max(disk, size_of(folder / "tasks" / task))
    return {"seconds": seconds, "memory": memory, "disk": disk, "steps": status["steps"]}


def vegas_forecast(steps, workers):
    first = steps[0]["trials"][0]
    epoch, total = first["seconds"] / max(first["epochs"], 1), 0
    for step in steps:
        trials = len(step["trials"]) / workers if step["type"] == "SearchPipeStep" else 1
        total += epoch * max((trial["epochs"] for trial in step["trials"]), default=0) * trials
    return total


def measure(config, flags):
    with tempfile.TemporaryDirectory() as path:
        folder = Path(path)
        file = write(config, folder)
        first = watched_run(folder, file, "first", flags)
        begun = time.perf_counter()
        command = [sys.executable, "-m", "vega", "estimate", file, "--json", *flags]
        estimate = json.loads(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True).stdout)
        took = time.perf_counter() - begun
        runs = [first, watched_run(folder, file, "second", flags)]
    real = {name: statistics.mean(run[name] for run in runs) for name in ("seconds", "memory", "disk")}
    return {
        "runs": [run["seconds"] for run in runs],
        "forecast": [estimate[name] for name in ("low", "seconds", "high")],
        "error": estimate["seconds"] / real["seconds"] - 1,
        "noise": abs(runs[0]["seconds"] - runs[1]["seconds"]) / real["seconds"],
        "held": sum(estimate["low"] <= run["seconds"] <= estimate["high"] for run in runs),
        "vega": vegas_forecast(first["steps"], config["general"]["workers"]) / real["seconds"] - 1,
        "memory": estimate["peak_memory_bytes"] / real["memory"] - 1,
        "disk": estimate["disk_bytes"] / real["disk"] - 1,
        "took": took,
        "starting": sum(step["measured"].get("startup", 0) for step in estimate["steps"]),
        "steps": [
            (ours["seconds"], *(run["steps"][n]["seconds"] for run in runs)) for n, ours in enumerate(estimate["steps"])
        ],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="those whose name holds this")
    options, flags = parser.parse_known_args()
    if not any(options.only in name for name in PIPELINES):
        parser.error(f"the pipelines are: {'; '.join(PIPELINES)}")
    print(machine())
    rows = []
    for name, config in PIPELINES.items():
        if options.only in name:
            rows.append(row := measure(config, flags))
            low, middle, high = row["forecast"]
            steps = "; ".join("{:.0f} for {:.0f} and {:.0f}".format(*step) for step in row["steps"])
            print(
                f"{name}: ran {row['runs'][0]:.0f} s and {row['runs'][1]:.0f} s; forecast {middle:.0f} s "
                f"({low / middle - 1:+.0%} to {high / middle - 1:+.0%}), error {row['error']:+.0%}, Vega's "
                f"{row['vega']:+.0%}; memory {row['memory']:+.0%}, disk {row['disk']:+.0%}; estimating took "
                f"{row['took']:.1f} s, {row['took'] - row['starting']:.1f} s beyond starting workers; steps {steps}",
                flush=True,
            )
    for name in ("error", "noise", "vega", "memory", "disk"):
        sizes = [abs(row[name]) for row in rows]
        print(f"{name}: median {statistics.median(sizes):.1%}, worst {max(sizes):.1%}")
    print(f"the range held {sum(row['held'] for row in rows)} of {2 * len(rows)} runs")


if __name__ == "__main__":
    main()
