"""Our schedulers beside Optuna's Hyperband pruner, on real learning curves.

Every contender is offered the rows in the same seeded order, so only the scheduling differs. A row counts once it has
run all its epochs. Regret is as on the tables, and 1 until a row counts. The yardstick is random search that runs
100 rows at full length; the figure is the share of its epochs with which a contender's mean regret is as low.
"""

import csv
import gzip
import json
from functools import cache
from pathlib import Path

import numpy as np
import optuna
from search_common import options, over_seeds, ratio

from vega.pipeline.optimize import simulate

EPOCHS, FULL_LENGTH_ROWS = 50, 100
BUDGET = EPOCHS * FULL_LENGTH_ROWS // 2
SCHEDULERS = ["EarlyStopping", "SuccessiveHalving", "Hyperband"]


@cache
def curves(folder, name):
    facts = json.loads(Path(folder, "index.json").read_text())[name]
    with gzip.open(Path(folder, facts["file"]), "rt") as file:
        values = np.array(
            [[float(row[f"step_{n + 1}"] or "nan") for n in range(EPOCHS)] for row in csv.DictReader(file)]
        )
    return (values - facts["best"]) / (facts["median"] - facts["best"])


class OutOfBudget(BaseException):
    pass


class Meter:
    """Hands out the values of one seed's rows, and keeps the best regret after each epoch spent."""

    def __init__(self, folder, name, seed, budget=BUDGET):
        self.order = np.random.default_rng(seed).permutation(len(curves(folder, name)))
        self.rows = curves(folder, name)[self.order]
        self.regrets, self.budget = [1.0], budget

    def __call__(self, row, epoch):
        if len(self.regrets) > self.budget:
            raise OutOfBudget
        value = float(self.rows[row, epoch])
        self.regrets.append(np.fmin(self.regrets[-1], value) if epoch == EPOCHS - 1 else self.regrets[-1])
        return value


def run_ours(scheduler, meter):
    space = [{"key": "row", "type": "INT", "range": [0, len(meter.rows) - 1]}]
    algorithm = {"type": "GridSearch", "scheduler": scheduler, "objective_keys": "loss"}
    simulate(lambda job, epoch: (1, {"loss": meter(job.hps["row"], epoch)}), space, algorithm, epochs=EPOCHS)


def run_optuna(meter, seed):
    def objective(trial):
        for epoch in range(EPOCHS):
            trial.report(value := meter(trial.number, epoch), epoch + 1)
            if epoch < EPOCHS - 1 and trial.should_prune():
                raise optuna.TrialPruned
        return value

    pruner = optuna.pruners.HyperbandPruner(max_resource=EPOCHS)
    study = optuna.create_study(study_name=f"seed {seed}", sampler=optuna.samplers.RandomSampler(seed), pruner=pruner)
    study.optimize(objective, len(meter.rows))


def regrets(contender, folder, name, seed):
    meter = Meter(folder, name, seed, 2 * BUDGET if contender == "FullLength" else BUDGET)
    try:
        run_optuna(meter, seed) if contender == "Optuna" else run_ours(contender, meter)
    except OutOfBudget:
        return meter.regrets
    return meter.regrets + meter.regrets[-1:] * (meter.budget + 1 - len(meter.regrets))


def main():
    settings = options(__doc__, curves="a folder of learning curves, with their index.json")
    names = list(json.loads(Path(settings.curves, "index.json").read_text()))
    marks = [BUDGET // 5, 2 * BUDGET // 5, BUDGET]
    found = {}
    for contender in ["FullLength", "Optuna", *SCHEDULERS]:
        found[contender] = np.array(
            [over_seeds(regrets, settings, contender, settings.curves, n).mean(0) for n in names]
        ).T
    yardstick = found["FullLength"][-1]
    print(f"yardstick regrets {yardstick.round(3)}; ratios to Optuna's pruner after {marks} epochs")
    for contender in ["Optuna", *SCHEDULERS]:
        mine = found[contender]
        overall = next((epochs for epochs, now in enumerate(mine) if ratio(now, yardstick) <= 1), None)
        each = [next(iter(np.flatnonzero(curve <= goal)), None) for curve, goal in zip(mine.T, yardstick, strict=True)]
        shares = [f"{epochs / (2 * BUDGET):.2f}" if epochs else ">0.5" for epochs in (overall, *each)]
        ratios = " ".join(f"{ratio(mine[mark], found['Optuna'][mark]):.2f}" for mark in marks)
        print(f"{contender:18} share {shares[0]} (by table {' '.join(shares[1:])})   ratios {ratios}")


if __name__ == "__main__":
    main()
