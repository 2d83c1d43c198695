"""Kill a search-then-train pipeline at random moments, resume it, and compare with an unbroken run.

Each round is a whole task, killed again and again until it finishes. A kill is SIGKILL to the driver, the worker or
both, or SIGTERM or SIGINT to the driver. A third of them come at a random time after the start, to hit imports, the
check and the opening of the records; the others come a random time after the next epoch begins, to hit training,
checkpoints, records and hand-overs. After each kill the processes, records and files are checked.
"""

import argparse
import json
import os
import random
import signal
import sqlite3
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

import psutil
import torch
from common import machine

from vega.report.status import task_status

PLUGIN = """
import subprocess
from vega import Callback, ClassFactory, ClassType

@ClassFactory.register(ClassType.CALLBACK)
class Witness(Callback):
    def before_train(self, logs=None):
        subprocess.Popen(["sleep", "600"], start_new_session=True)  # must not outlive the run

    def before_epoch(self, epoch, logs=None):
        with open("epochs.log", "a") as file:
            print(self.trainer.step_name, self.trainer.worker_id, epoch, file=file)
"""
PIPELINE = """
general: {plugins: [witness.py], device_category: CPU}
pipeline: [search, train]
search:
  pipe_step: {type: SearchPipeStep}
  search_algorithm: {type: RandomSearch, trials: 6, objective_keys: [accuracy, macs]}
  search_space:
    hyperparameters:
      - {key: network.widths, type: INT, range: [2, 8]}
      - {key: trainer.optimizer.params.lr, type: FLOAT_EXP, range: [0.003, 0.1]}
  dataset: {type: Digits, train: {transforms: [{type: RandomCrop, padding: 1}]}}
  model: {model_desc: {type: ConvNet, stages: 1, dropout: 0.2, head: flatten}}
  trainer: {epochs: 3, max_train_steps: 8, mixup: 0.2, lr_scheduler: OneCycleLR, callbacks: Witness}
train:
  pipe_step: {type: FullyTrainPipeStep}
  dataset: {ref: search.dataset}
  trainer: {ref: search.trainer, epochs: 4, max_train_steps: 8, callbacks: Witness}
"""
KINDS = ["driver", "driver", "worker", "worker", "both", "both", "SIGTERM", "SIGINT"]
MARK = "VEGA_CRASH_RUN"


class Task:
    def __init__(self, folder):
        self.folder, self.root = folder, folder / "tasks" / "t"
        folder.mkdir()
        (folder / "witness.py").write_text(PLUGIN)
        (folder / "pipeline.yml").write_text(PIPELINE)
        self.recorded = {}  # trial -> (its record, how many epochs the witness had seen by then)

    def start(self):
        environment = os.environ | {"OMP_NUM_THREADS": "1", MARK: str(self.folder)}
        command = [sys.executable, "-m", "vega", "pipeline.yml", "-t", "t", "--resume"]
        with (self.folder / "output.log").open("w") as log:
            return psutil.Popen(command, cwd=self.folder, env=environment, stdout=log, stderr=log)

    def epochs_begun(self):
        log = self.folder / "epochs.log"
        return [tuple(line.split()) for line in log.read_text().splitlines()] if log.exists() else []

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                found += [process] if process.environ().get(MARK) == str(self.folder) else []
        return found

    def trials(self):
        steps = task_status(self.root)["steps"] if (self.root / "records.sqlite").exists() else []
        keys = ("status", "hps", "desc", "epochs", "performance")
        return {(s["name"], str(t["id"])): {key: t[key] for key in keys} for s in steps for t in s["trials"]}

    def faults(self):
        """Yield what is wrong, once the driver has ended."""
        deadline = time.monotonic() + 10
        while self.processes() and time.monotonic() < deadline:
            time.sleep(0.02)
        for process in self.processes():
            yield "stray process"
            process.kill()
        trials, begun = self.trials(), self.epochs_begun()
        for trial, (record, seen) in self.recorded.items():
            if trial not in trials or trials[trial]["epochs"] < record["epochs"]:
                yield "lost work"
            elif record["status"] == "finished" and trials[trial] != record:
                yield "changed result"
            if any(line[:2] == trial and int(line[2]) < record["epochs"] for line in begun[seen:]):
                yield "repeated work"
        self.recorded = {trial: (record, len(begun)) for trial, record in trials.items()}
        yield from ("failed trial" for record in trials.values() if record["status"] == "failed")
        for path in self.root.rglob("[!.]*"):
            try:
                if path.suffix == ".json":
                    json.loads(path.read_text())
                elif path.suffix == ".pth":
                    torch.load(path, weights_only=True)
                elif path.suffix == ".sqlite":
                    with closing(sqlite3.connect(path)) as connection:
                        assert connection.execute("PRAGMA integrity_check").fetchone() == ("ok",)
            except Exception:
                yield f"corrupt {path.name}"

    def outcome(self):
        weights = {
            str(path.relative_to(self.root)): {
                name: value.numpy().tobytes() for name, value in torch.load(path).items()
            }
            for path in self.root.glob("output/*/*.pth")
        }
        return self.trials(), weights


def strike(task, driver, kind, rng, start_up_seconds):
    """Wait for a random moment and kill. Returns whether there was anything to kill."""
    if kind != "worker" and rng.random() < 1 / 3:
        time.sleep(rng.uniform(0, start_up_seconds))
    else:
        seen = len(task.epochs_begun())
        while len(task.epochs_begun()) == seen and driver.poll() is None:
            time.sleep(0.005)
        time.sleep(rng.uniform(0, 0.25))
    if driver.poll() is not None:
        return False
    victims = [] if kind == "worker" else [driver]
    with suppress(psutil.Error):
        if kind in ("worker", "both"):
            victims += [
                worker
                for server in driver.children()
                for supervisor in server.children()
                for worker in supervisor.children()
            ]
    for victim in victims:
        with suppress(psutil.Error):
            victim.send_signal(getattr(signal, kind, signal.SIGKILL))
    return bool(victims)


def crash_run(folder, kills, seed):
    """Return the kills by kind, the number of rounds, and the faults by kind."""
    rng, reference = random.Random(seed), Task(folder / "unbroken")
    begun, driver = time.monotonic(), reference.start()
    while not reference.epochs_begun() and driver.poll() is None:
        time.sleep(0.02)
    start_up_seconds = time.monotonic() - begun
    assert driver.wait() == 0, (reference.folder / "output.log").read_text()

    made, faults, rounds = Counter(), Counter(), 0
    while made.total() < kills:
        rounds += 1
        task, status = Task(folder / f"round-{rounds}"), None
        while status != 0:
            driver, kind, in_a_row = task.start(), "worker", 0
            while kind == "worker" and made.total() < kills and driver.poll() is None:
                # Three kills of a worker within one epoch count as lack of memory, by design.
                kind = rng.choice(KINDS if in_a_row < 2 else ["driver"])
                made[kind] += strike(task, driver, kind, rng, start_up_seconds)
                in_a_row += 1
            status = driver.wait()
            if status in (1, 2):
                faults[f"exit {status}: {(task.folder / 'output.log').read_text()[-500:]}"] += 1
                return made, rounds, faults
            faults.update(task.faults())
        faults.update(["result differs"] if task.outcome() != reference.outcome() else [])
    return made, rounds, faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        made, rounds, faults = crash_run(Path(folder), options.kills, options.seed)
    print(machine())
    print(f"{made.total()} kills over {rounds} tasks: {dict(made)}")
    print(f"faults: {dict(faults) or 'none'}")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
