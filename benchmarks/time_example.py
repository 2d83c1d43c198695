"""Run an example whole, and give its time, its result, and the share of the time spent on checkpoints.

Checkpoints are timed directly, since two whole runs differ by more than they cost.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import machine

from vega.report.status import task_status

STOPWATCH = """
import time
from vega.trainer import loop

def timed(*arguments, save=loop.save_checkpoint):
    begun = time.perf_counter()
    save(*arguments)
    with open("checkpoint-seconds", "a") as file:
        print(time.perf_counter() - begun, file=file)

loop.save_checkpoint = timed
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("example", type=Path)
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "stopwatch.py").write_text(STOPWATCH)
        command = [
            sys.executable,
            "-m",
            "vega",
            options.example.absolute(),
            "-t",
            "t",
            "--set=general.plugins=./stopwatch.py",
        ]
        begun = time.perf_counter()
        subprocess.run([*command, *flags], cwd=folder, stdout=subprocess.DEVNULL, check=True)
        seconds = time.perf_counter() - begun
        saving = sum(map(float, Path(folder, "checkpoint-seconds").read_text().split()))
        steps = task_status(Path(folder, "tasks", "t"))["steps"]
    print(f"{machine()}\n{seconds:.0f} s in all; checkpoints {saving:.2f} s, {saving / seconds:.2%}")
    for step in steps:
        trials = step["trials"]
        best = next(trial["performance"] for trial in trials if trial["id"] == step["best"][0])
        stopped, epochs = (
            sum(trial["status"] == "stopped" for trial in trials),
            sum(trial["epochs"] for trial in trials),
        )
        print(f"{step['name']}: {len(trials)} trials, {stopped} stopped, {epochs} epochs; best {json.dumps(best)}")


if __name__ == "__main__":
    main()
