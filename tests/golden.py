"""Seeded pipelines whose proposals, metrics and weights are on record. Run this file to record them again:

    python tests/golden.py [NAME ...]

A record changes only when a wrong result is put right or an algorithm is changed on purpose, and the commit says why.
"""

import json
import os
import sys
import tempfile
from contextlib import chdir

import numpy as np
import yaml
from pinned import FIXTURES, describe_task, unpack, write_record

import vega

FOLDER = FIXTURES / "golden"
RECORD = FOLDER / "recorded.json"
_PROJECTIONS = 3


def pipelines():
    steps_by_name = yaml.safe_load((FOLDER / "pipelines.yml").read_bytes())
    general = {"plugins": [str(FOLDER / "objectives.py")], "seed": 7, "device_category": "CPU"}
    whole = {name: {"general": general, "pipeline": list(steps), **steps} for name, steps in steps_by_name.items()}
    return json.loads(json.dumps(whole))  # so that no two share a section


def results_of(pipeline, **options):
    """Run a pipeline in the working folder, and return each step's trials and a digest of its models' weights."""
    if "data_path" in json.dumps(pipeline):
        unpack("data")
    result = vega.run(pipeline, task_id="task", output=".", quiet=True, **options)
    found = {}
    for name, step in describe_task("task")["steps"].items():
        extras = {trial.id: trial.extras for trial in result.steps[name].trials}
        found[f"{name}: best"] = step["best"]
        for trial in step["trials"]:
            learnt = {key: value for key, value in extras[trial["id"]].items() if key == "weighting"}
            found[f"{name}: trial {trial['id']}"] = trial | learnt
        for model in result.steps[name].models:
            if model.weights:
                found[f"{name}: weights of {model.id}"] = digest(vega.load_model(model))
    return found


def digest(network):
    """Sum weights up in a few numbers that rounding hardly moves, unlike a hash.

    A change to the weights moves each sum with random signs by about the length of that change.
    """
    described = {}
    for kind, tensors in (("parameters", network.parameters()), ("buffers", network.buffers())):
        values = np.concatenate([[], *(t.detach().double().numpy().ravel() for t in tensors if t.is_floating_point())])
        signs = np.random.RandomState(0).choice([-1, 1], (_PROJECTIONS, len(values)))  # NumPy never changes this stream
        described[kind] = {
            "count": len(values),
            "norm": np.linalg.norm(values).item(),
            "sums": (signs @ values).tolist(),
        }
    return described


def recorded():
    return json.loads(RECORD.read_bytes())


def main(names):
    os.environ["OMP_NUM_THREADS"] = "1"
    known, results = pipelines(), recorded() if names else {}
    for name in names or known:
        print("recording", name, flush=True)
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            results[name] = results_of(known[name])
    write_record(RECORD, {name: results[name] for name in known if name in results})


if __name__ == "__main__":
    main(sys.argv[1:])
