"""examples/headline.yml under a budget, beside what one might do instead with the same time and space.

  ours       the pipeline as it is, once for each seed
  third      the same, with a third of the time
  plain      Optuna's TPE and median pruner around a plain PyTorch loop (headline_peer.py)
  optuna     the pipeline with Optuna's TPE as its searcher, and the worse half stopped at each epoch
  middle     no search: the middle of each range, or a category's first choice, trained for the whole time

The runs follow one another, each in a fresh process that is timed from outside. All of them take 95 minutes.
"""

import argparse
import copy
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml
from common import ROOT, machine

from vega.budget.sharing import SEARCHES_PART
from vega.config.node import Node
from vega.report.status import task_status

CONTENDERS = ("ours", "third", "plain", "optuna", "middle")


def middle_of(entry):
    kind, values = entry["type"], entry["range"]
    if kind in ("CATEGORY", "ORDINAL"):
        return values[0 if kind == "CATEGORY" else len(values) // 2]
    value = statistics.geometric_mean(values) if kind.endswith("EXP") else statistics.mean(values)
    return math.floor(value + 0.5) if "INT" in kind else value


def pipeline_of(contender, config):
    config = copy.deepcopy(config)
    if contender == "optuna":
        stopping = {"type": "EarlyStopping", "min_epochs": 1, "eta": 2}
        config["search"]["search_algorithm"] |= {"type": "OptunaSearch", "scheduler": stopping}
    elif contender == "middle":
        config["pipeline"].remove("search")
        config["general"].pop("quota")
        step = Node.of(config["train"] | {"model": config["search"]["model"]})
        for entry in config["search"]["search_space"]["hyperparameters"]:
            step = step.with_path(entry["key"].replace("network.", "model.model_desc."), Node(middle_of(entry)))
        config["train"] = step.plain()
    return config


def measure(contender, config, seconds, seed, folder):
    (file := folder / "pipeline.yml").write_text(yaml.safe_dump(pipeline_of(contender, config)))
    command = ["-m", "vega", file, "-t", "task", "--output", folder, f"--budget={seconds:.0f}s", f"--seed={seed}"]
    if contender == "plain":
        command = [Path(__file__).with_name("headline_peer.py").absolute(), file, seconds, SEARCHES_PART, seed]
    begun = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, command)], cwd=folder, capture_output=True, text=True)
    took = time.perf_counter() - begun
    if done.returncode or not list(folder.rglob("model.onnx")):
        sys.exit(f"{contender} ended without an ONNX file:\n{done.stderr}")
    if contender == "plain":
        return json.loads(done.stdout.splitlines()[-1]) | {"seconds": took}
    *searches, training, _ = task_status(folder / "task")["steps"]
    model, trials = training["trials"][0], sum(len(step["trials"]) for step in searches)
    return model["performance"] | {"seconds": took, "trials": trials, "hps": model["hps"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=900)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--pipeline", type=Path, default=ROOT / "examples/headline.yml")
    parser.add_argument("--keep", type=Path, help="a new folder in which the tasks stay")
    options = parser.parse_args()
    config = yaml.safe_load(options.pipeline.read_text())
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        for contender in options.only:
            seconds, results = options.seconds / (3 if contender == "third" else 1), []
            for seed in range(options.first_seed, options.first_seed + (options.seeds if contender == "ours" else 1)):
                (folder := Path(options.keep or scratch, f"{contender}-{seed}").absolute()).mkdir(parents=True)
                found = measure(contender, config, seconds, seed, folder)
                results.append(found["test_accuracy"])
                values = [round(value, 4) if isinstance(value, float) else value for value in found["hps"].values()]
                print(
                    f"{contender}, seed {seed}: test accuracy {results[-1]:.2%} and {found['parameters']:,} weights, "
                    f"in {found['seconds']:.0f} s of {seconds:.0f}; {found['trials']} trials chose {values}",
                    flush=True,
                )
            if len(results) > 1:
                print(f"{contender}: {statistics.mean(results):.2%} ± {statistics.stdev(results):.2%}")


if __name__ == "__main__":
    main()
