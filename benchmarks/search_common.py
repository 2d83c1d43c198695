"""Running our searches and Optuna's on the same problems. A problem is a space and a function from values to costs."""

import argparse
import math
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import optuna
from common import machine

import vega

optuna.logging.set_verbosity(optuna.logging.ERROR)


def options(description, **data_folders):
    parser = argparse.ArgumentParser(description=description)
    for name, text in data_folders.items():
        parser.add_argument(name, help=text)
    parser.add_argument("--seeds", type=int, default=30)
    parser.add_argument("--processes", type=int, default=1)
    parsed = parser.parse_args()
    print(f"{machine()}, Optuna {optuna.__version__}, {parsed.seeds} seeds")
    return parsed


def over_seeds(function, settings, *arguments):
    """Return `function(*arguments, seed)` for each seed, as an array."""
    with ProcessPoolExecutor(settings.processes) as pool:
        futures = [pool.submit(function, *arguments, seed) for seed in range(settings.seeds)]
        return np.array([future.result() for future in futures])


def ours(algorithm, space, objective, trials, seed, objectives=1):
    """Return the values tried, in order."""
    direction = {f"cost{number}": "min" for number in range(objectives)}
    result = vega.optimize(objective, space, trials=trials, algorithm=algorithm, direction=direction, seed=seed)
    return [trial.hps for trial in result.trials]


def theirs(sampler, space, objective, trials, seed, objectives=1):
    """As `ours`. Optuna gets an ordinal as an integer index, which suits it better than a category."""
    study = optuna.create_study(
        sampler=getattr(optuna.samplers, sampler)(seed=seed), directions=["minimize"] * objectives
    )
    tried = []
    study.optimize(lambda trial: tried.append(suggest(trial, space)) or objective(tried[-1]), trials)
    return tried


def suggest(trial, space):
    hps = {}
    for entry in space["hyperparameters"]:
        key, kind, values = entry["key"], entry["type"], entry["range"]
        conditions = [condition for condition in space.get("condition", []) if condition["child"] == key]
        if conditions and not any(hps.get(condition["parent"]) in condition["range"] for condition in conditions):
            continue
        if kind == "CATEGORY":
            hps[key] = trial.suggest_categorical(key, values)
        elif kind == "ORDINAL":
            hps[key] = values[trial.suggest_int(key, 0, len(values) - 1)]
        else:
            draw = trial.suggest_int if kind.startswith("INT") else trial.suggest_float
            hps[key] = draw(key, *values, log=kind.endswith("EXP"))
    return hps


def random_costs(space, objective, count=2000):
    sampled = ours({"type": "RandomSearch", "repeats": True}, space, lambda hps: 0, count, seed=10**6)
    return np.array([objective(hps) for hps in sampled])


def ratio(our_regrets, their_regrets):
    """The geometric mean over problems of (ours + 0.01) / (theirs + 0.01)."""
    pairs = zip(our_regrets, their_regrets, strict=True)
    return math.exp(np.mean([math.log((mine + 0.01) / (other + 0.01)) for mine, other in pairs]))
