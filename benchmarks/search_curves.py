"""AutoSearch beside Optuna's TPE with its Hyperband pruner, on real learning curves and a simulated clock.

Each set holds the curves of 1,000 random configurations. Both tools search the ranges that these were drawn from, and
a proposal gets the curve of the nearest configuration that has not been used yet. Every epoch takes the same time.
A trial counts once it has run all its epochs. Regret is as on the tables, and 1 until a trial counts. The figure is the
share of Optuna's time after which our mean regret is as low as its own.
"""

import csv
import gzip
import json
from functools import cache, partial
from pathlib import Path

import numpy as np
import optuna
from search_common import options, over_seeds, ratio, suggest
from search_schedulers import EPOCHS, Meter, OutOfBudget

from vega.pipeline.optimize import simulate

MARKS, OUR_EPOCHS = (20 * EPOCHS, 50 * EPOCHS), 35 * EPOCHS


@cache
def configurations(folder, name):
    """Return each row's place in a unit cube. The values were drawn on a log scale, the betas by their gap to 1."""
    facts = json.loads(Path(folder, "index.json").read_text())[name]
    with gzip.open(Path(folder, facts["file"]), "rt") as file:
        values = np.array([[float(row[key]) for key in facts["parameters"]] for row in csv.DictReader(file)])
    is_beta = [key.startswith("beta") for key in facts["parameters"]]
    logs = np.log(np.maximum(np.where(is_beta, 1 - values, values), 1e-12))
    return (logs - logs.min(0)) / np.ptp(logs, axis=0)


class Nearest:
    """Gives each trial the unused row that is nearest to its values."""

    def __init__(self, points):
        self.points, self.rows = points, {}
        keys = [f"x{number}" for number in range(points.shape[1])]
        self.space = {"hyperparameters": [{"key": key, "type": "FLOAT", "range": [0, 1]} for key in keys]}

    def __call__(self, trial, hps):
        if trial not in self.rows:
            distances = np.square(self.points - [hps[f"x{number}"] for number in range(len(hps))]).sum(1)
            distances[list(self.rows.values())] = np.inf
            self.rows[trial] = int(distances.argmin())
        return self.rows[trial]


def run_ours(scheduler, meter, nearest, seed):
    def epoch_of(job, epoch):
        return 1, {"loss": meter(nearest(job.trial, job.hps), epoch)}

    algorithm = {"type": "AutoSearch", "trials": len(meter.rows), "objective_keys": "loss", "scheduler": scheduler}
    simulate(epoch_of, nearest.space, algorithm, epochs=EPOCHS, seed=seed)


def run_optuna(meter, nearest, seed):
    def objective(trial):
        row = nearest(trial.number, suggest(trial, nearest.space))
        for epoch in range(EPOCHS):
            trial.report(value := meter(row, epoch), epoch + 1)
            if epoch < EPOCHS - 1 and trial.should_prune():
                raise optuna.TrialPruned
        return value

    sampler, pruner = optuna.samplers.TPESampler(seed=seed), optuna.pruners.HyperbandPruner(max_resource=EPOCHS)
    optuna.create_study(study_name=f"seed {seed}", sampler=sampler, pruner=pruner).optimize(objective, len(meter.rows))


def regrets(contender, budget, folder, name, seed):
    meter = Meter(folder, name, seed, budget)
    try:
        contender(meter, Nearest(configurations(folder, name)[meter.order]), seed)
    except OutOfBudget:
        return meter.regrets
    return meter.regrets + meter.regrets[-1:] * (budget + 1 - len(meter.regrets))


def share(ours, theirs, mark):
    """Both are mean regrets, by epoch and by set."""
    reached = next((epochs for epochs, now in enumerate(ours) if ratio(now, theirs[mark]) <= 1), None)
    return f"{reached / mark:.2f}" if reached else f">{(len(ours) - 1) / mark:.2f}"


def main():
    settings = options(__doc__, curves="a folder of learning curves, with their index.json")
    names = list(json.loads(Path(settings.curves, "index.json").read_text()))

    def mean_regrets(contender, budget):
        return np.array([over_seeds(regrets, settings, contender, budget, settings.curves, n).mean(0) for n in names]).T

    theirs = mean_regrets(run_optuna, MARKS[-1])
    print(f"Optuna's regrets after {MARKS} epochs: {[theirs[mark].round(3).tolist() for mark in MARKS]}")
    for scheduler in ("CurveRacing", "EarlyStopping", "SuccessiveHalving"):
        ours = mean_regrets(partial(run_ours, scheduler), OUR_EPOCHS)
        for mark in MARKS:
            each = " ".join(share(ours[:, [column]], theirs[:, [column]], mark) for column in range(len(names)))
            print(f"{scheduler:18} our share of {mark} epochs {share(ours, theirs, mark)} (by set {each})", flush=True)


if __name__ == "__main__":
    main()
