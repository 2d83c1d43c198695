"""What the benchmarks of architecture search share: the data, the spaces, and running pipelines one to a core."""

import argparse
import hashlib
import json
import os
import queue
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import machine

from vega.report.status import task_status

PLUGIN = Path(__file__).with_name("fashion_part.py").absolute()
_BACKBONES = {"base_channel": [8, 12, 16], "doublechannel": [1, 2, 3], "downsample": [1, 2, 3]}
SPACES = {
    "cells": (
        {"type": "NasBench201Space"},
        {"type": "NasBench201Network", "width": 16, "cells": 1, "stages": 2, "stem_halvings": 1},
    ),
    "inverted": (
        {"type": "InvertedResidualSpace", "widths": [[8, 16], [16, 32]], "expansions": [1, 2, 4], "depths": [1, 2]},
        {"type": "InvertedResidualNet", "stem_width": 8, "stem_halvings": 1, "head_width": 64},
    ),
    "backbones": (
        {
            "hyperparameters": [
                {"key": f"network.backbone.{k}", "type": "CATEGORY", "range": v} for k, v in _BACKBONES.items()
            ]
        },
        {"modules": ["backbone"], "backbone": {"type": "ResNet", "depth": 18, "small_input": False}},
    ),
}
FULL_EPOCHS = 4


def parser(description):
    found = argparse.ArgumentParser(description=description)
    found.add_argument("--keep", type=Path, default=Path("tasks/benchmarks"), help="finished runs here are used again")
    found.add_argument("--seeds", type=int, default=3)
    found.add_argument("--steps", type=int, help="batches an epoch, to try the benchmark in small")
    return found


class BudgetRefused(Exception):
    """Not even one epoch fits on this machine."""


class Lab:
    """Runs pipelines side by side, each pinned to one core, and remembers them by their content."""

    def __init__(self, options):
        print(machine(), flush=True)
        self._folder, self._steps = options.keep.absolute(), options.steps
        self._folder.mkdir(parents=True, exist_ok=True)
        self._cores = queue.Queue()
        for core in sorted(os.sched_getaffinity(0)):
            self._cores.put(core)
        self.map = ThreadPoolExecutor(self._cores.qsize()).map

    def step(self, kind, epochs=FULL_EPOCHS, desc=None, lr=0.01, **trainer):
        short = {"max_train_steps": self._steps, "max_valid_steps": 1} if self._steps else {}
        recipe = {"optimizer": {"type": "AdamW", "params": {"lr": lr}}, "lr_scheduler": {"type": "OneCycleLR"}}
        return {
            "pipe_step": {"type": kind},
            "dataset": {"type": "FashionPart", "train": {"batch_size": 64}},
            "trainer": {"epochs": epochs, **recipe, **short, **trainer},
        } | ({"model": {"model_desc": desc}} if desc else {})

    def search(self, space, algorithm, epochs=FULL_EPOCHS, **trainer):
        section, desc = SPACES[space]
        step = self.step("SearchPipeStep", epochs, desc, **trainer)
        return step | {"search_space": section, "search_algorithm": algorithm}

    def run(self, steps, **general):
        """Return the task's status, with its steps by name."""
        config = {"general": general, "pipeline": list(steps), **steps}
        name = hashlib.sha256(json.dumps(config).encode()).hexdigest()[:12]
        task, file = self._folder / name, self._folder / f"{name}.json"
        if not task.exists() or task_status(task)["status"] != "finished":
            file.write_text(json.dumps(config | {"general": general | {"plugins": [str(PLUGIN)]}}))
            flags = ["-t", name, "--output", self._folder, *["--resume"] * task.exists()]
            core = self._cores.get()
            try:
                command = ["taskset", "-c", str(core), sys.executable, "-m", "vega", file, *flags]
                ended = subprocess.run(command, capture_output=True, text=True, cwd=self._folder)
            finally:
                self._cores.put(core)
            if ended.returncode:
                raise (BudgetRefused if "is too short" in ended.stderr else RuntimeError)(ended.stderr)
        status = task_status(task)
        return status | {"steps": {step["name"]: step for step in status["steps"]}}

    def train(self, descs, seed):
        """Train networks fully, from nothing, and return their metrics."""
        name = hashlib.sha256(json.dumps(descs).encode()).hexdigest()[:12]
        (folder := self._folder / f"models-{name}").mkdir(exist_ok=True)
        for number, desc in enumerate(descs, start=1):
            (folder / f"desc_{number}.json").write_text(json.dumps(desc))
        step = self.step("FullyTrainPipeStep", save_checkpoint=False, valid_interval=FULL_EPOCHS)
        step["pipe_step"]["models_folder"] = folder.name
        return [trial["performance"] for trial in self.run({"train": step}, seed=seed)["steps"]["train"]["trials"]]


def winner(step):
    return next(trial for trial in step["trials"] if trial["id"] == step["best"][0])


def spread(values, digits=2):
    values = list(values)
    return f"{statistics.mean(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"
