"""Ways to write a pipeline and to run it: as a command, in this process, or one trial at a time."""

import gzip
import json
import os
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import yaml
from PIL import Image

import vega
from vega.config.diagnostics import ConfigError, Diagnostics, raising
from vega.config.node import Node
from vega.datasets.plan import plan_data
from vega.datasets.splits import Data, SourceCache
from vega.pipeline.check import check_steps
from vega.pipeline.load import load_pipeline
from vega.pipeline.options import Options
from vega.report.status import task_status
from vega.testing.trainers import finished, one_trial

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
TASK = Path("tasks/t")
X = {"key": "x", "type": "FLOAT", "range": [-5, 5]}
TINY = {"type": "ConvNet", "stages": 1, "widths": 4, "depths": 1, "head": "flatten"}
PLUGIN_HEADER = """import json, os, random, signal, subprocess, sys, time
from pathlib import Path
import vega
from vega import ClassFactory, ClassType
trainer = ClassFactory.register(ClassType.TRAINER)

def once(name):
    "True the first time only, across processes."
    return not Path(name).exists() and not Path(name).touch()

def kill_driver(number=signal.SIGKILL):
    import psutil
    above = psutil.Process().parents()[1:]  # the supervisor, which then comes from the fork server or the driver
    os.kill(next(each for each in above if "vega.execution.fork_server" not in " ".join(each.cmdline())).pid, number)
    time.sleep(60)

def log(name, *words):
    with open(name, "a") as file:
        print(*words, file=file)
"""
BOWL = """
@trainer
def fit(trial):
    return {"loss": (trial.hps["x"] - 1) ** 2}
"""


def search(trials=3, space=(X,), algorithm="RandomSearch", objectives=None, **trainer):
    return {
        "pipe_step": {"type": "SearchPipeStep"},
        "search_algorithm": {"type": algorithm, "trials": trials, "objective_keys": objectives or {"loss": "min"}},
        "search_space": {"hyperparameters": [dict(parameter) for parameter in space]},
        "trainer": {"type": "fit", **trainer},
    }


def train(folder=None, **trainer):
    return {"pipe_step": {"type": "TrainPipeStep", "models_folder": folder}, "trainer": {"type": "fit", **trainer}}


def digits(step_type="TrainPipeStep", desc=TINY, dataset=None, **trainer):
    return {
        "pipe_step": {"type": step_type},
        "dataset": dataset or {"type": "Digits"},
        "model": {"model_desc": desc},
        "trainer": trainer,
    }


def digits_search(space, trials=2, objectives="accuracy", **settings):
    found = search(trials, space, objectives=objectives)
    return found | digits("SearchPipeStep", **settings)


def nas(algorithm, space=None, desc=None, epochs=1, **trainer):
    """A search of networks on the digits."""
    recipe = {"optimizer": {"type": "AdamW", "params": {"lr": 0.01}}, "lr_scheduler": "OneCycleLR"}
    step = digits("SearchPipeStep", desc, epochs=epochs, **recipe | trainer) | {"search_algorithm": algorithm}
    return step | ({"search_space": space} if space else {})


def algorithms(needs_network):
    names = vega.ClassFactory.names(vega.ClassType.SEARCH_ALGORITHM)
    return [n for n in names if vega.ClassFactory.get_cls("search_algorithm", n).needs_network == needs_network]


def write(code=BOWL, general=None, **steps):
    """Write plugin.py and pipeline.yml. Without steps, there is one search over x."""
    steps = steps or {"hpo": search()}
    Path("plugin.py").write_text(PLUGIN_HEADER + textwrap.dedent(code))
    config = {"general": {"plugins": ["plugin.py"], **(general or {})}, "pipeline": list(steps), **steps}
    Path("pipeline.yml").write_text(yaml.safe_dump(json.loads(json.dumps(config)), sort_keys=False))
    return Path("pipeline.yml")


def run(task_id="t", **options):
    return vega.run("pipeline.yml", task_id=task_id, quiet=True, **options)


def start(*flags, task_id="t", **options):
    command = [BIN / "vega-run", "pipeline.yml", "-t", task_id, *flags]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def command(program, *arguments, **options):
    return subprocess.run([BIN / program, *map(str, arguments)], capture_output=True, text=True, timeout=240, **options)


def vega_run(*flags, task_id="t"):
    return command("vega-run", "pipeline.yml", "-t", task_id, *flags)


def status(task=TASK):
    return task_status(Path(task))


def trials(step=0, task=TASK):
    return status(task)["steps"][step]["trials"]


def results(task=TASK):
    """What must be equal between an unbroken run and a resumed one."""
    keys = ("id", "status", "hps", "desc", "epochs", "performance")
    return [(s["name"], s["best"], [{k: t[k] for k in keys} for t in s["trials"]]) for s in status(task)["steps"]]


def lines(name):
    return Path(name).read_text().splitlines() if Path(name).exists() else []


def problems(source="pipeline.yml", reads_data=False, severity="error", **options):
    diagnostics = Diagnostics(options.get("strict", False))
    try:
        check_steps(load_pipeline(source, Options(**options), diagnostics), diagnostics, reads_data)
    except ConfigError as error:
        for problem in error.problems:
            diagnostics.add(problem)
    return [str(problem) for problem in diagnostics.problems if problem.severity == severity]


def lengthy_except(kept, variants):
    """Return a slow test's parameters, of which CI runs only one."""
    assert kept in variants
    return [each if each == kept else pytest.param(each, marks=pytest.mark.lengthy) for each in variants]


def step_problems(*steps, **options):
    named = {f"s{number}": step for number, step in enumerate(steps, start=1)}
    return "\n".join(problems({"pipeline": list(named), **named}, **options))


def performance(section, **options):
    return finished(one_trial(section, **options)[0]).performance


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value


def alive(pids):
    found = []
    for pid in map(int, pids):
        with suppress(psutil.NoSuchProcess):
            found += [pid] if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE else []
    return found


def needs(available, what):
    """Skip where the system lacks something. CI installs it, so there that is a failure."""
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def write_idx(folder, train=60, test=20, zipped=False, seed=0):
    """Write a small data set in MNIST's format, in which the class sets the brightness."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    for prefix, count in (("train", train), ("t10k", test)):
        labels = (np.arange(count) % 10).astype(np.uint8)
        noise = np.random.default_rng([seed, count]).integers(0, 20, (count, 28, 28))
        images = (noise + labels[:, None, None].astype(int) * 25).astype(np.uint8)
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            data = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
            path = Path(folder, f"{prefix}-{name}-ubyte{'.gz' if zipped else ''}")
            path.write_bytes(gzip.compress(data, mtime=0) if zipped else data)


def assert_obeys(sample, section):
    declared = {entry["key"]: entry for entry in section["hyperparameters"]}

    def is_choice(key):
        return declared[key]["type"] in ("CATEGORY", "ORDINAL")

    def holds(condition):
        value, values = sample.get(condition["parent"]), condition["range"]
        if value is not None and condition["type"] == "IN" and not is_choice(condition["parent"]):
            return values[0] <= value <= values[1]
        return value is not None and (value in values) != (condition["type"] == "NOT_EQUAL")

    for key, entry in declared.items():
        conditions = [condition for condition in section["condition"] if condition["child"] == key]
        assert (key in sample) == (not conditions or any(map(holds, conditions)))
        if key in sample:
            assert (
                sample[key] in entry["range"]
                if is_choice(key)
                else entry["range"][0] <= sample[key] <= entry["range"][1]
            )
            assert is_choice(key) or type(sample[key]) is (float if "FLOAT" in entry["type"] else int)
    assert not any(combination.items() <= sample.items() for combination in section["forbidden"])


def open_data(section, fold=0):
    with raising() as diagnostics:
        plan = plan_data(Node.of(section), diagnostics)
    return Data(plan, SourceCache(), fold)


def write_images(folder, count=20, seed=0):
    """Write noisy images of several sizes, in which the class sets the colour."""
    rng = np.random.default_rng(seed)
    for channel, name in enumerate(["red", "green", "blue"]):
        Path(folder, name).mkdir(parents=True)
        for number in range(count):
            pixels = rng.integers(0, 90, (16 + number % 3, 20, 3), np.uint8)
            pixels[..., channel] += 150
            Image.fromarray(pixels).save(Path(folder, name, f"{number}.png"))


def click_rows(count, seed=0):
    """Return rows of the Criteo log's shape, in which a count and a category decide the label."""
    rng, rows = np.random.default_rng(seed), []
    for _ in range(count):
        counts, kinds = rng.integers(-1, 50, 13), rng.integers(1, 20, 26)
        cells = [*map(str, counts), *(f"{kind * 2654435761 % 2**32:08x}" for kind in kinds)]
        label = int(kinds[0] % 2 == 0 or counts[0] > 40)
        rows.append([str(label), *("" if i % 5 == 4 and rng.random() < 0.3 else cell for i, cell in enumerate(cells))])
    return rows
