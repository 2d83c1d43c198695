"""Pipelines with more to do than fits, under `--budget`: alone, and with a process that takes a core half-way through.

The time is the command's, from outside. Real work is the trials' summed time, divided by the step's workers.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from common import machine
from forecast_pipelines import DEPTH, LR, pipeline, search, train, widths, write

from vega.report.status import task_status

RATES = """
import vega

@vega.ClassFactory.register(vega.ClassType.CALLBACK)
class Note(vega.Callback):
    def init_trainer(self, logs=None):
        self.rates = []

    def after_train_step(self, index, logs):
        self.rates.append(logs["lr"])

    def after_train(self, logs=None):
        if ".vega-probe" not in self.trainer.get_local_worker_path():
            with open("last-rate", "w") as file:
                print(self.rates[-1] / max(self.rates), file=file)
"""
FINAL = train(epochs=30, callbacks="Note")
SPACE = [widths(4, 20), DEPTH, LR]
CELLS = {"type": "NasBench201Network", "width": 16, "cells": 1, "stages": 2, "stem_halvings": 1}
CELL_SPACE = {"search_space": {"type": "NasBench201Space"}, "model": {"model_desc": CELLS}}
PIPELINES = {
    "open-ended AutoSearch, 2 workers": pipeline(
        2, search=search({}, SPACE, epochs=6, max_train_steps=50), train=FINAL
    ),
    "AshaHpo": pipeline(
        1,
        search=search({"type": "AshaHpo", "policy": {"total_epochs": 2000}}, SPACE, max_train_steps=50),
        train=FINAL,
    ),
    "PBTHpo, 2 workers": pipeline(
        2, search=search({"type": "PBTHpo"}, [LR], {"widths": 12}, max_train_steps=50), train=FINAL
    ),
    "long random search, short training": pipeline(
        1,
        search=search({"type": "RandomSearch", "trials": 500}, SPACE, epochs=2, max_train_steps=50),
        train=train(epochs=1, callbacks="Note"),
    ),
    **{
        f"{name} alone": pipeline(
            1, search=search({"type": name}, [], epochs=200, max_train_steps=50, callbacks="Note") | CELL_SPACE
        )
        for name in ("SupernetSearch", "CARSAlgorithm")
    },
}


def measure(config, seconds, disturbed, flags):
    with tempfile.TemporaryDirectory() as path:
        folder = Path(path)
        (folder / "rates.py").write_text(RATES)
        command = [sys.executable, "-m", "vega", write(config, folder), "-t", "t", f"--budget={seconds}s", *flags]
        begun, rival = time.perf_counter(), None
        run = subprocess.Popen([*command, "--set=general.plugins=[./rates.py]"], cwd=folder, stdout=subprocess.DEVNULL)
        try:
            with suppress(subprocess.TimeoutExpired):
                run.wait(seconds / 2)
            rival = subprocess.Popen([sys.executable, "-c", "while True: pass"]) if disturbed else None
            exit_status, took = run.wait(), time.perf_counter() - begun
        finally:
            for process in filter(None, (run, rival)):
                process.kill()
                process.wait()
        if exit_status:
            return f"FAILED with status {exit_status} after {took:.1f} s"
        searching, *later = task_status(folder / "tasks" / "t")["steps"]
        rate = float((folder / "last-rate").read_text())
    models, trials = [step["trials"][0] for step in later], searching["trials"]
    work = sum(trial["seconds"] for trial in trials) / config["general"]["workers"]
    work += sum(model["seconds"] for model in models)
    trained = (
        f"trained {m['epochs']} epochs to a test accuracy of {m['performance']['test_accuracy']:.3f}, " for m in models
    )
    return (
        f"{took:.1f} s of {seconds}; real work {work / seconds:.0%}; "
        f"{len(trials)} trials in {searching['seconds']:.0f} s; {''.join(trained)}"
        f"ending at {rate:.1e} of the peak rate"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=120)
    parser.add_argument("--only", default="", help="those whose name holds this")
    options, flags = parser.parse_known_args()
    print(machine())
    for name, config in PIPELINES.items():
        for disturbed in (False, True) if options.only in name else ():
            result = measure(config, options.seconds, disturbed, flags)
            print(f"{name}{', disturbed' * disturbed}: {result}", flush=True)


if __name__ == "__main__":
    main()
