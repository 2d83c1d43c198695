"""Our own networks and trainers, and an installed package's parts, under the suites of `vega.testing`."""

import os
import random
import shutil
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, TASK, TINY, command, digits, trials

import vega
from vega.testing import AlgorithmContract, NetworkContract, TrainerContract

SMALL_MEMBERS = [
    TINY,
    {"type": "ResNet", "depth": 18, "base_channel": 4, "stages": 2},
    {"type": "RegNet", "depth": 2, "se_ratio": 0.25},
    {"type": "vgg11_bn", "base_channel": 4, "hidden": 32, "pooled_side": 1},
    {"type": "MobileNetV2", "width_mult": 0.1, "last_channel": 16},
    {"type": "MobileNetV3Large", "cfgs": [[3, 2, 8, 1, 1, 1], [3, 2, 8, 0, 0, 1]]},
    {"type": "InvertedResidualNet", "widths": [8], "depths": 1},
    {"type": "NasBench201Network", "width": 4, "cells": 1, "stages": 1},
    {"type": "SimpleCnn", "blocks": 1, "channels": 4},
    {"type": "MLP"},
]


@pytest.mark.parametrize("desc", SMALL_MEMBERS, ids=lambda desc: desc["type"])
class TestNetworks(NetworkContract):
    @pytest.fixture(autouse=True)
    def _chosen(self, desc):
        self.desc = desc


class TestTrainer(TrainerContract):
    step = digits(max_train_steps=3, lr_scheduler="OneCycleLR")


def test_the_suites_fail_parts_that_break_their_promises(tmp_path):
    @vega.ClassFactory.register("search_algorithm")
    class Unseeded(vega.SearchAlgorithm):
        count, is_completed = 0, False

        def search(self):
            self.count += 1
            return self.count, self.search_space.sample() | {"x": 5 + random.SystemRandom().random()}

    @vega.ClassFactory.register("trainer")
    def forgetful(trial):
        for done, epoch in enumerate(trial.epochs):
            trial.report(epoch, accuracy=done)

    @vega.ClassFactory.register("network")
    class Mixing(torch.nn.Linear):
        def __init__(self):
            super().__init__(64, 10)

        def forward(self, inputs):
            return super().forward((inputs - inputs.mean(0)).flatten(1))

    algorithm, trainer, network = AlgorithmContract(), TrainerContract(), NetworkContract()
    algorithm.algorithm, trainer.step, network.desc = {"type": "Unseeded"}, {"trainer": "forgetful"}, {"type": "Mixing"}
    for broken, reason in [
        (algorithm.test_the_same_seed_gives_the_same_trials, "global generators"),
        (lambda: algorithm.test_samples_are_in_the_space_and_no_epoch_runs_twice(1), "'x': 5"),
        (lambda: trainer.test_a_paused_trial_goes_on_as_an_unbroken_one(tmp_path), "save its state"),
        (lambda: network.test_it_loads_as_it_was_counted_and_treats_each_item_alone(tmp_path), "not close"),
    ]:
        with pytest.raises(AssertionError, match=reason):
            broken()


@pytest.mark.slow
def test_the_example_package_registers_its_parts_once_it_is_installed(tmp_path):
    package = shutil.copytree(ROOT / "examples/plugin_package", tmp_path / "source")
    assert (
        "no search algorithm is registered as 'Annealing'" in command("vega", "check", package / "pipeline.yaml").stderr
    )
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target=site", package], check=True)
    shutil.rmtree(package / "vega_annealing")
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    installed = {"env": os.environ | {"PYTHONPATH": path}}
    assert "temperature" in command("vega", "list", "search_algorithm", **installed).stdout
    assert "9 passed" in command("pytest", package / "test_contracts.py", **installed).stdout
    done = command("vega-run", package / "pipeline.yaml", "-t", "t", **installed)
    assert done.returncode == 0, done.stderr
    assert max(trial["performance"]["accuracy"] for trial in trials()) > 0.8
    assert command("vega", "export", TASK, "--no-onnx", **installed).returncode == 0
