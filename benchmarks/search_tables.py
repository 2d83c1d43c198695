"""AutoSearch beside Optuna's default TPE on tables of real results, and with one simulated worker beside eight.

Regret is the best value's distance from the table's best, divided by the median's; it is averaged over seeds.
"""

import csv
import gzip
import json
from functools import cache
from pathlib import Path

import numpy as np
from search_common import options, ours, over_seeds, ratio, theirs

from vega.pipeline.optimize import simulate

TRIALS, WORKERS = 100, 8


@cache
def table(folder, name):
    facts = json.loads(Path(folder, "index.json").read_text())[name]
    parameters, regrets = facts["parameters"], {}
    with gzip.open(Path(folder, facts["file"]), "rt") as file:
        for row in csv.DictReader(file):
            values = tuple(row[key] if p["kind"] == "categorical" else float(row[key]) for key, p in parameters.items())
            regrets[values] = (float(row["value"]) - facts["best"]) / (facts["median"] - facts["best"])
    kinds = {"categorical": "CATEGORY", "ordinal": "ORDINAL"}
    space = {
        "hyperparameters": [{"key": k, "type": kinds[p["kind"]], "range": p["choices"]} for k, p in parameters.items()]
    }
    return space, lambda hps: regrets[tuple(hps[key] for key in parameters)]


def curve(contender, algorithm, folder, name, seed):
    space, regret = table(folder, name)
    return np.minimum.accumulate([regret(hps) for hps in contender(algorithm, space, regret, TRIALS, seed)])


def parallel_curve(folder, name, seed):
    """Every trial takes a minute. Returns the best regret after each minute."""
    space, regret = table(folder, name)
    algorithm = {"type": "AutoSearch", "trials": TRIALS + 4, "objective_keys": "loss"}
    result = simulate(lambda job, epoch: (60, {"loss": regret(job.hps)}), space, algorithm, workers=WORKERS, seed=seed)
    assert result.steps["optimize"].seconds == 60 * len(result.trials) / WORKERS
    return np.minimum.accumulate([trial.performance["loss"] for trial in result.trials])[WORKERS - 1 :: WORKERS]


def main():
    settings = options(__doc__, tables="a folder of tables, with their index.json")
    rows = []
    print(f"{'mean regret':34} {'ours 50':>8} {'TPE 50':>8} {'ours 100':>8} {'TPE 100':>8}")
    for name in json.loads(Path(settings.tables, "index.json").read_text()):
        table(settings.tables, name)
        auto = over_seeds(curve, settings, ours, "AutoSearch", settings.tables, name).mean(0)
        tpe = over_seeds(curve, settings, theirs, "TPESampler", settings.tables, name).mean(0)
        rows.append((auto, tpe, over_seeds(parallel_curve, settings, settings.tables, name).mean(0)))
        print(f"{name:34} {auto[49]:8.4f} {tpe[49]:8.4f} {auto[99]:8.4f} {tpe[99]:8.4f}", flush=True)
    auto, tpe, parallel = (np.array(curves).T for curves in zip(*rows, strict=True))
    print(f"ratio at 50 trials {ratio(auto[49], tpe[49]):.2f}, at 100 trials {ratio(auto[99], tpe[99]):.2f}")
    matched = next((trials for trials, regrets in enumerate(auto, start=1) if ratio(regrets, tpe[99]) <= 1), None)
    print(f"trials to match TPE's 100: {matched}")
    for trials in (30, 50, 70):
        minutes = next(
            (n for n, regrets in enumerate(parallel, start=1) if ratio(regrets, auto[trials - 1]) <= 1), None
        )
        outcome = f"in {minutes}: {trials / minutes:.1f} times sooner" if minutes else f"not within {len(parallel)}"
        print(f"the regret that 1 worker reaches in {trials} minutes, {WORKERS} reach {outcome}")


if __name__ == "__main__":
    main()
