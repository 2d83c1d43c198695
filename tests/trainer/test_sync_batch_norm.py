"""`trainer.syncbn`, on real ranks."""

import runpy
import subprocess

import pytest
import torch
from helpers import BIN, TASK, digits, needs, one_trial, step_problems, write
from hosts import HOROVOD, offline

CODE = """
import copy
from torch import nn

class NormAndActivation(nn.BatchNorm2d):
    def forward(self, features):
        return super().forward(features).tanh()

@ClassFactory.register(ClassType.NETWORK)
class Normed(nn.Sequential):
    def __init__(self):
        images = nn.Conv2d(1, 4, 3, bias=False), NormAndActivation(4), nn.Flatten()
        rows = nn.Linear(144, 8, bias=False), nn.BatchNorm1d(8, affine=False, momentum=None), nn.Linear(8, 10)
        super().__init__(*images, *rows)

@ClassFactory.register(ClassType.CALLBACK)
class Copier(vega.Callback):
    "A copy of the model that only one rank runs must not wait for the others."
    def after_train_step(self, index, logs):
        if self.trainer.is_chief:
            copy.deepcopy(self.trainer.model)(logs["train_batch"][0])
"""


def training(batch_size, **settings):
    optimizer = {"type": "SGD", "params": {"lr": 0.1, "momentum": 0.9}}
    dataset = {"type": "Digits", "train": {"batch_size": batch_size}}
    return digits(desc="Normed", dataset=dataset, seed=3, optimizer=optimizer, max_train_steps=6, **settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    "ranks",
    [{"world_size": 2}, {"launcher": "horovod", "world_size": 2}, {"mesh": [1, 2]}],
    ids=["torch", "horovod", "sharded"],
)
def test_two_ranks_equal_one_process_with_the_doubled_batch(ranks):
    needs("launcher" not in ranks or HOROVOD, "Horovod")
    callbacks = None if "mesh" in ranks else "Copier"  # torch cannot copy a sharded model
    write(CODE, train=training(8, distributed=ranks, syncbn=True, callbacks=callbacks))
    command = offline(BIN / "vega-run", "pipeline.yml", "-t", "t")
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stdout + done.stderr
    runpy.run_path("plugin.py")
    one_trial(training(16))
    alone, together = torch.load("here/workers/step/1/model_1.pth"), torch.load(TASK / "output/train/model_1.pth")
    torch.testing.assert_close(together, alone, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("use_unsupervised_pretrain", True, "does not support"),
        ("adaptive_muti_loss", True, "does not support"),
        ("pretrained_model_file", "weights.pth", "move it to the step's `model` section"),
    ],
)
def test_a_key_of_vegas_that_would_change_the_result_is_not_passed_over(key, value, message):
    assert message in step_problems(digits(**{key: value}))
    assert step_problems(digits(**{key: False})) == ""
