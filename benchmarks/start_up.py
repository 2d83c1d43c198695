"""What the garbage collector costs while a worker imports torch, with our import hook and without it.

The collector is timed inside each process, as CPU time, so that other work on the machine changes its share little.
"""

import argparse
import json
import statistics
import subprocess
import sys

# What each way does before the imports, and after them.
WAYS = {
    "Python's defaults": ("", ""),
    "gc.freeze() after the imports": ("", "gc.freeze()"),
    "gc.set_threshold(50_000)": ("gc.set_threshold(50_000)", ""),
    "gc.set_threshold(200_000)": ("gc.set_threshold(200_000)", ""),
    "quick_start.speed_up_process()": ("import vega.quick_start; vega.quick_start.speed_up_process()", ""),
}
PROGRAM = """
import gc, json, time, weakref
stamps = []
gc.callbacks.append(lambda phase, info: stamps.append(time.process_time()))
{before}
import vega.execution.worker, vega.trainer.engines.torch.trainer
import torch
torch.optim.SGD([torch.nn.Parameter(torch.ones(1))]).step()
{after}
collecting = sum(stamps[1::2]) - sum(stamps[::2])
importing = time.process_time() - collecting

# A training step that leaves a reference cycle keeps its tensors until the collector comes by.
class Step:
    pass
alive, most = weakref.WeakSet(), 0
for _ in range(20_000):
    step = Step()
    step.itself = step
    alive.add(step)
    most = max(most, len(alive))
print(json.dumps([importing, collecting, collecting / importing, most]))
"""


def measure(before: str, after: str) -> list[float]:
    command = [sys.executable, "-c", PROGRAM.format(before=before, after=after)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    print("| | Imports, s | Collector, s | Added by it | Dead cycles held at once, of 20,000 |\n|---|---|---|---|---|")
    for name, way in WAYS.items():
        runs = [measure(*way) for _ in range(rounds)]
        importing, collecting, share, held = map(statistics.median, zip(*runs, strict=True))
        print(f"| {name} | {importing:.2f} | {collecting:.2f} | {share:.1%} | {held:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
