"""Short pipelines that between them run most of what touches a device."""

from helpers import TINY, digits, nas

BRIEF = {"epochs": 2, "max_train_steps": 4, "max_valid_steps": 1}
CELLS = {"type": "NasBench201Space"}, {"width": 4, "cells": 1, "stages": 1}
TRANSFORMS = [
    {"type": "RandomCrop", "size": 8, "padding": 1},
    {"type": "RandomHorizontalFlip"},
    {"type": "RandomRotation", "degrees": 10},
    {"type": "RandomResizedCrop", "size": 8},
    {"type": "ColorJitter", "brightness": 0.2, "contrast": 0.2},
    {"type": "RandomAffine", "degrees": 5, "shear": 5},
    {"type": "RandomWarp"},
    {"type": "RandomApply", "transforms": [{"type": "RandomTranspose"}]},
    {"type": "RandomChoice", "transforms": [{"type": "Invert"}, {"type": "Equalize"}, {"type": "AutoContrast"}]},
    {"type": "ToTensor"},
    {"type": "Normalize", "mean": 0.3, "std": 0.3},
    {"type": "Cutout", "length": 2},
]
OPERATIONS = "Cutout Rotate Shear_X Translate_Y Brightness Color Contrast Sharpness Posterize Solarize"
RECIPE = {"mixup": 0.2, "grad_clip": 1, "average_weights": True, "calibrate": True, "loss": "BalancedSoftmaxLoss"}
COMPRESSED = {"pipe_step": {"type": "SearchPipeStep"}, "dataset": {"type": "Digits"}, "trainer": BRIEF}
FROZEN = digits(**BRIEF, cache_features=True) | {"model": {"model_desc": TINY, "freeze": True}}
PIPELINES = {
    "recipe": [digits(**BRIEF, **RECIPE, optimizer="SGD", metric=["accuracy", "auc"], calc_latency=True)],
    "transforms": [digits(dataset={"type": "Digits", "train": {"transforms": TRANSFORMS}}, **BRIEF)],
    "frozen": [FROZEN],
    "muon": [digits(**BRIEF, optimizer="MuonAdamW")],
    "policies": [digits(**BRIEF, augment={name: {"probability": 0.5, "level": 3} for name in OPERATIONS.split()})],
    "darts": [nas({"type": "DifferentialAlgorithm", "second_order": True}, *CELLS, **BRIEF)],
    "supernet": [nas({"type": "SupernetSearch", "trials": 2}, *CELLS, **BRIEF)],
    "pruning": [digits(**BRIEF), COMPRESSED | {"search_algorithm": {"type": "PruneEA", "trials": 2}}],
    "quantization": [digits(**BRIEF), COMPRESSED | {"search_algorithm": {"type": "QuantEA", "trials": 2}}],
}
