"""What a user would write instead: Optuna's TPE and median pruner around a plain PyTorch loop. See headline.py.

It has the pipeline's space, networks, quota, augmentation, batch sizes, schedule, loss, objective, and count and length
of trials, with torch's AdamW in single precision. It searches for at most the same part of the time, and then trains
the winner on all training images, on a schedule that follows the clock.
"""

import json
import math
import sys
import time

BEGUN = time.monotonic()

import optuna  # noqa: E402 (the imports count)
import torch  # noqa: E402
import yaml  # noqa: E402
from throughput import MEAN, STD, PerImage  # noqa: E402
from torch.nn import functional  # noqa: E402

import vega  # noqa: E402
from vega.config.node import nest  # noqa: E402
from vega.datasets.published import FashionMnist  # noqa: E402

MOST_PARAMETERS, VALIDATION_ITEMS, CLOSING_SECONDS = 100_000, 6000, 8


def suggest(trial, entry):
    key, kind, values = entry["key"], entry["type"], entry["range"]
    if kind in ("CATEGORY", "ORDINAL"):
        return trial.suggest_categorical(key, values)
    return (trial.suggest_int if "INT" in kind else trial.suggest_float)(key, *values, log=kind.endswith("EXP"))


def network_of(step, sample):
    desc = step["model"]["model_desc"] | nest(sample)["network"]
    desc = {key: list(value.values()) if isinstance(value, dict) else value for key, value in desc.items()}
    return vega.get_network(desc.pop("type"), input_shape=(1, 28, 28), **desc)


def training(step, sample, model, data, position):
    """Yield after each batch. `position` gives how much of the one-cycle schedule has passed after so many."""
    settings, peak = step["trainer"], sample["trainer.optimizer.params.lr"]
    optimizer = torch.optim.AdamW(model.parameters(), **settings["optimizer"]["params"])
    ticks, done = 1000, 0
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, peak, ticks, **settings["lr_scheduler"].get("params", {}))
    loader = torch.utils.data.DataLoader(data, step["dataset"]["train"]["batch_size"], shuffle=True, drop_last=True)
    while True:
        for inputs, labels in loader:
            model.train()
            optimizer.zero_grad()
            functional.cross_entropy(model(inputs), labels, **settings["loss"]["params"]).backward()
            optimizer.step()
            done += 1
            while schedule.last_epoch < min(position(done) * ticks, ticks - 1):
                schedule.step()
            yield done


def scores(model, images):
    inputs = (torch.from_numpy(images) / 255 - MEAN) / STD
    with torch.no_grad():
        return torch.cat([model.eval()(part) for part in inputs.split(256)])


def trained(study):
    return sum(bool(trial.intermediate_values) for trial in study.trials)


def main(pipeline, seconds, search_part, seed):
    torch.manual_seed(seed)
    with open(pipeline) as file:  # noqa: PTH123
        config = yaml.safe_load(file)
    step = config["search"]
    settings, (images, labels) = step["trainer"], FashionMnist().read("train")
    searched_on = PerImage(images[VALIDATION_ITEMS:], labels[VALIDATION_ITEMS:], padding=1)
    scored = slice(min(settings.get("max_valid_steps", math.inf) * 256, VALIDATION_ITEMS))

    def objective(trial):
        sample = {entry["key"]: suggest(trial, entry) for entry in step["search_space"]["hyperparameters"]}
        model, each = network_of(step, sample), settings["max_train_steps"]
        if sum(weight.numel() for weight in model.parameters()) > MOST_PARAMETERS:
            raise optuna.TrialPruned
        for done in training(step, sample, model, searched_on, lambda done: done / each / settings["epochs"]):
            if done % each == 0:
                outputs, targets = scores(model, images[scored]), torch.from_numpy(labels[scored])
                found = float(functional.cross_entropy(outputs, targets, **settings["loss"]["params"]))
                trial.report(found, done // each)
                if done == each * settings["epochs"]:
                    return found
                if trial.should_prune():
                    raise optuna.TrialPruned

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(direction="minimize", sampler=optuna.samplers.TPESampler(seed=seed))
    most_trials, until = step["search_algorithm"]["trials"], time.monotonic() + seconds * search_part
    while not study.best_trials or (trained(study) < most_trials and time.monotonic() < until):
        study.optimize(objective, n_trials=1)
    model, start, end = network_of(step, study.best_params), time.monotonic(), BEGUN + seconds - CLOSING_SECONDS
    data, step = PerImage(images, labels, padding=1), step | {"dataset": config["train"]["dataset"]}
    for _ in training(step, study.best_params, model, data, lambda done: (time.monotonic() - start) / (end - start)):
        if time.monotonic() > end:
            break
    images, labels = FashionMnist().read("test")
    found = float((scores(model, images).argmax(1).numpy() == labels).mean())
    torch.onnx.export(model, (torch.zeros(1, 1, 28, 28),), "model.onnx", dynamo=False)
    parameters = sum(weight.numel() for weight in model.parameters())
    trials = trained(study)
    print(json.dumps({"test_accuracy": found, "parameters": parameters, "trials": trials, "hps": study.best_params}))


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]), float(sys.argv[3]), int(sys.argv[4]))
