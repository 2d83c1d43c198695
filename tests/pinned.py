"""Describing a task and its predictions as plain data, and comparing that with what a release gave.

The scripts that record such data run under that release, so this file uses only what the manual promises to users.
"""

import json
import math
import tarfile
from pathlib import Path

from typer.testing import CliRunner

import vega
from vega.cli.commands import app

FIXTURES = Path(__file__).parent / "fixtures"
_MEASURED_BY_THE_CLOCK = ("latency", "seconds", "per_second", "memory")
_ONE_ANSWER = 0.007  # of the digits' 144 validation items; the least rounding can turn one that is a near tie


def vega_command(*arguments):
    """Run `vega ...` in this process, and return what it printed."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, obj={})
    assert result.exit_code == 0, result.output
    return result.stdout


def unpack(name, version=1):
    """Put a stored task, an export or a backup in the working folder, with the pipelines and data that it came from."""
    folder = FIXTURES / f"format-{version}"
    for source in (folder / "pipelines").glob("*.*"):
        Path(source.name).write_bytes(source.read_bytes())
    for archive in ("data", name):
        with tarfile.open(folder / f"{archive}.tar.xz") as files:
            files.extractall(filter="data")


def without_timings(metrics):
    return {name: value for name, value in metrics.items() if not any(word in name for word in _MEASURED_BY_THE_CLOCK)}


def describe_task(task):
    """Return each step's state, choice and trials, with their learning curves."""
    status = json.loads(vega_command("status", task, "--json"))
    with vega.ReportServer(task) as reports:
        steps = {
            step["name"]: {
                "status": step["status"],
                "best": step["best"],
                "trials": [
                    _describe_trial(trial, reports.epochs(step["name"], trial["id"])) for trial in step["trials"]
                ],
            }
            for step in status["steps"]
        }
    return {"status": status["status"], "seed": status["seed"], "budget": status["budget_seconds"], "steps": steps}


def _describe_trial(trial, epochs):
    described = {key: trial[key] for key in ("id", "status", "hps", "desc", "epochs")}
    described["performance"] = without_timings(trial["performance"])
    described["losses"] = [epoch.get("loss") for epoch in epochs]
    return described


def predictions(model, inputs):
    """Return the columns that `vega predict --every-class` gives."""
    return vega.predict(model, inputs, every_class=True).to_dict(as_series=False)


def differences(found, recorded, tolerance=0.0, place=""):
    """List where a result departs from a recorded one. A mapping may have gained keys, but may not have lost any.

    A float may be off by `tolerance`, as a part of its recorded size or of 1, whichever is larger.
    """
    if isinstance(recorded, dict) and isinstance(found, dict):
        pairs = {f"{place}/{key}": (found.get(key, "nothing"), value) for key, value in recorded.items()}
    elif isinstance(recorded, list) and isinstance(found, list) and len(found) == len(recorded):
        pairs = {f"{place}/{number}": pair for number, pair in enumerate(zip(found, recorded, strict=True))}
    else:
        if isinstance(recorded, float) and isinstance(found, int | float):
            allowed = max(tolerance, _ONE_ANSWER) if tolerance and "accuracy" in place else tolerance
            same = math.isclose(found, recorded, rel_tol=allowed, abs_tol=allowed)
        else:
            same = found == recorded
        return [] if same else [f"{place} is {found!r:.200}, but was recorded as {recorded!r:.200}"]
    return [line for inner, pair in pairs.items() for line in differences(*pair, tolerance, inner)]


def assert_as_recorded(found, recorded, tolerance=0.0):
    __tracebackhide__ = True
    lines = differences(found, recorded, tolerance)
    assert not lines, "\n".join([f"{len(lines)} values differ:", *lines[:20]])


def write_record(path, record):
    """Write a mapping of mappings as JSON, with a line for each inner entry so that a change has a readable diff."""
    parts = [
        f"{json.dumps(name)}: {{\n" + ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in inner.items()) + "\n}"
        for name, inner in record.items()
    ]
    path.write_text("{\n" + ",\n".join(parts) + "\n}\n")
