"""The pipelines on which forecasts and budgets are measured. Most train on Fashion-MNIST, some on made-up data."""

import json
import runpy

import numpy as np
from common import ROOT

LR = {"key": "trainer.optimizer.params.lr", "type": "FLOAT_EXP", "range": [1e-3, 3e-2]}
BATCH = {"key": "dataset.batch_size", "type": "ORDINAL", "range": [16, 32, 64, 128]}
BLOCK = {"key": "network.block", "type": "CATEGORY", "range": ["plain", "residual", "separable"]}
DEPTH = {"key": "network.depths", "type": "INT", "range": [1, 2]}

FUNCTION = """
import numpy as np
from vega import ClassFactory, ClassType

@ClassFactory.register(ClassType.TRAINER)
def factorise(trial):
    rng = np.random.default_rng(0)
    target, rank = rng.normal(size=(700, 700)), trial.hps["rank"]
    left, right = rng.normal(size=(700, rank)) / 10, rng.normal(size=(rank, 700)) / 10
    for epoch in trial.epochs:
        for _ in range(40):
            error = left @ right - target
            left, right = left - trial.hps["lr"] * error @ right.T, right - trial.hps["lr"] * left.T @ error
        trial.report(epoch, loss=float((error**2).mean()))
"""


def widths(low, high):
    return {"key": "network.widths", "type": "INT_EXP", "range": [low, high]}


def step(kind, desc=None, portion=0.9, **trainer):
    return {
        "pipe_step": {"type": kind},
        "dataset": {"type": "FashionMnist", "train": {"batch_size": 64, "train_portion": portion}},
        "trainer": {"optimizer": "AdamW", "lr_scheduler": "OneCycleLR", "max_valid_steps": 4, **trainer},
    } | ({"model": {"model_desc": {"type": "ConvNet", "depths": 1, **desc}}} if desc is not None else {})


def search(algorithm, space, desc=None, **trainer):
    sections = {"search_algorithm": algorithm, "search_space": {"hyperparameters": space}}
    return step("SearchPipeStep", desc or {}, **trainer) | sections


def train(desc=None, **trainer):
    return step("FullyTrainPipeStep", desc, **trainer)


def pipeline(workers, **steps):
    return {"general": {"workers": workers}, "pipeline": list(steps), **steps}


def dense(dataset, network):
    trainer = {"epochs": 12, "optimizer": "MuonAdamW", "lr_scheduler": "OneCycleLR"}
    model = {"model_desc": {"type": network, "encoder": "mobilenetv3_small_100", "levels": [8], "width": 32}}
    return train() | {"dataset": dataset | {"data_path": SHAPES}, "model": model, "trainer": trainer}


SHAPES, TABLE = "shapes", "table.csv"
EXPORT = {"pipe_step": {"type": "ExportPipeStep", "end_to_end": True}}

PIPELINES = {
    "random, tenfold space": pipeline(
        1,
        search=search({"type": "RandomSearch", "trials": 14}, [widths(4, 24), DEPTH, LR], epochs=3, max_train_steps=80),
    ),
    "random, 2 workers, batch sizes, then train": pipeline(
        2,
        search=search({"type": "RandomSearch", "trials": 16}, [BATCH, LR], {"widths": 8}, portion=0.12, epochs=3),
        train=train(epochs=3, portion=0.5),
    ),
    "halving, 2 workers, tenfold space": pipeline(
        2,
        search=search(
            {"type": "RandomSearch", "trials": 54, "scheduler": "SuccessiveHalving"},
            [widths(4, 20), BLOCK, LR],
            epochs=9,
            max_train_steps=60,
        ),
    ),
    "AshaHpo, then train": pipeline(
        1,
        search=search({"type": "AshaHpo", "policy": {"total_epochs": 108}}, [LR], {"widths": 8}, max_train_steps=50),
        train=train(epochs=3),
    ),
    "population, 2 workers, then train": pipeline(
        2,
        search=search(
            {"type": "PBTHpo", "policy": {"config_count": 8, "each_epochs": 1, "total_rungs": 10}},
            [LR],
            {"widths": 12},
            max_train_steps=70,
        ),
        train=train(epochs=2),
    ),
    "AutoSearch, 2 workers, tenfold space, then train": pipeline(
        2,
        search=search({"trials": 26}, [widths(4, 20), DEPTH, LR], epochs=6, max_train_steps=50),
        train=train(epochs=2, portion=0.3),
    ),
    "grid to a front, train, benchmark": pipeline(
        2,
        search=search(
            {"type": "GridSearch", "objective_keys": ["accuracy", "macs"]},
            [{"key": "network.widths", "type": "ORDINAL", "range": [4, 8, 12, 20]}, DEPTH],
            epochs=2,
            max_train_steps=200,
        ),
        train=train(epochs=2, max_train_steps=150),
        benchmark=step("BenchmarkPipeStep"),
    ),
    "a ResNet trained": pipeline(
        1,
        train=train(epochs=4, max_train_steps=90)
        | {"model": {"model_desc": {"type": "ResNet", "depth": 20, "base_channel": 16, "stages": 3}}},
    ),
    "a function, 2 workers": pipeline(
        2,
        search={
            "pipe_step": {"type": "SearchPipeStep"},
            "search_algorithm": {"type": "RandomSearch", "trials": 54, "objective_keys": "loss"},
            "search_space": {
                "hyperparameters": [
                    {"key": "rank", "type": "INT_EXP", "range": [8, 200]},
                    {"key": "lr", "type": "FLOAT_EXP", "range": [1e-4, 3e-3]},
                ]
            },
            "trainer": {"type": "factorise", "epochs": 10},
        },
    ),
    "train, quantize, export": pipeline(
        1,
        train=train({"widths": 16, "depths": 2}, epochs=3, max_train_steps=300),
        quantize={"pipe_step": {"type": "QuantizePipeStep", "form": "int8_weights"}},
        export=EXPORT,
    ),
    "segmentation, export": pipeline(
        1, train=dense({"type": "SegmentationDataset", "crop_size": 64}, "Segmenter"), export=EXPORT
    ),
    "detection, export": pipeline(
        1, train=dense({"type": "DetectionDataset", "image_size": 64}, "Detector"), export=EXPORT
    ),
    "a portfolio for a table, ensemble, export": pipeline(
        2,
        search={
            "pipe_step": {"type": "SearchPipeStep"},
            "search_algorithm": {"type": "PortfolioSearch", "trials": 8},
            "dataset": {"type": "Table", "data_path": TABLE, "target": "y", "task": "regression", "folds": 5},
        },
        ensemble={"pipe_step": {"type": "EnsemblePipeStep"}},
        export=EXPORT,
    ),
}


def write_table(path):
    rng = np.random.default_rng(0)
    columns = rng.normal(size=(4000, 12))
    target = np.sin(2 * columns[:, 0]) + columns[:, 1] * columns[:, 2] + columns[:, 3:8].sum(1) / 3
    header = ",".join([*(f"x{number}" for number in range(12)), "y"])
    np.savetxt(path, np.c_[columns, target + rng.normal(size=4000) / 2], "%.4f", ",", header=header, comments="")


def write(config, folder):
    (folder / "factorise.py").write_text(FUNCTION)
    paths = {step.get("dataset", {}).get("data_path") for step in map(config.get, config["pipeline"])}
    if TABLE in paths:
        write_table(folder / TABLE)
    if SHAPES in paths:
        runpy.run_path(ROOT / "examples/dense/make_data.py")["make"](folder / SHAPES, count=600)
    general = config["general"] | {"plugins": ["factorise.py"]}
    (folder / "pipeline.json").write_text(json.dumps(config | {"general": general}))
    return "pipeline.json"
