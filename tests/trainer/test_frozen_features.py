import time
from collections import Counter
from pathlib import Path

import pytest
import torch
from helpers import digits, one_trial
from torch import nn

import vega
from vega import ClassFactory, ClassType
from vega.networks.weights import read_tensors
from vega.trainer.engines.torch import frozen_features
from vega.trainer.job import Probe

NETWORK = {"type": "ConvNet", "stages": 2, "widths": 4, "depths": 1, "head": "flatten", "dropout": 0.2}
FLIPS = [{"type": "RandomHorizontalFlip"}, {"type": "RandomVerticalFlip", "p": 0.2}]
TRAINING = 64  # items, and as many for validation
SIDES = 3, 16, 16
VIEWS = {"type": "Backbone", "name": "mobilenetv3_small_100", "depth": 1, "views": "mirrored"}


def section(transforms=(), epochs=4, desc=NETWORK, freeze="stage1", **keys):
    data = {"type": "Some", "batch_size": 32, "train": {"train_portion": 0.5, "transforms": list(transforms)}}
    step = digits(desc=desc, dataset=data, epochs=epochs, optimizer={"type": "SGD", "params": {"lr": 0.01}}, **keys)
    return step | {"model": {"model_desc": desc, "freeze": freeze}}


@pytest.fixture(autouse=True)
def seen(monkeypatch):
    """How many images the first convolution has seen, by whether they were for training."""

    @ClassFactory.register(ClassType.DATASET)
    class Some(torch.utils.data.TensorDataset):
        def __init__(self, mode):
            generator = torch.Generator().manual_seed(count := 2 * TRAINING if mode == "train" else 1)
            super().__init__(torch.rand(count, *SIDES, generator=generator), torch.arange(count) % 3)

    counts, convolve = Counter(), nn.Conv2d._conv_forward

    def counting(conv, images, *weights):
        if conv.in_channels == SIDES[0] and (conv.training or len(images) > 4):
            counts[conv.training] += len(images)
            time.sleep(counts["delay"])
        return convolve(conv, images, *weights)

    monkeypatch.setattr(nn.Conv2d, "_conv_forward", counting)
    return counts


def trained(folder, step, **job):
    ending, history = one_trial(step, folder=folder, **job)
    assert hasattr(ending, "performance"), ending.traceback
    return history, read_tensors(next(Path(folder).rglob("model_*.pth")))


@pytest.mark.parametrize(
    "keys", [{}, {"transforms": FLIPS, "epochs": 12}, {"desc": VIEWS, "freeze": True}], ids=["plain", "flips", "views"]
)
def test_the_cache_changes_no_result_and_computes_each_input_once(keys, seen):
    plain = trained("plain", section(**keys, cache_features=False))
    without = seen.copy()
    seen.clear()
    torch.testing.assert_close(trained("cached", section(**keys, cache_features=True)), plain, rtol=1e-3, atol=1e-4)
    assert seen[True] <= TRAINING * 2 ** len(keys.get("transforms", ())) < without[True]
    assert seen[False] < without[False] / 2


@pytest.mark.parametrize(
    ("keys", "job", "passes"),
    [
        ({}, {"under_budget": True}, 1),
        ({}, {}, 4),
        ({"mixup": 0.2}, {"under_budget": True}, 4),
        ({"transforms": [{"type": "RandomCrop", "padding": 1}]}, {"under_budget": True}, 4),
    ],
)
def test_by_default_it_serves_under_a_budget_where_inputs_repeat(keys, job, passes, seen):
    trained("here", section(**keys), **job)
    assert seen[True] == passes * TRAINING


def test_features_that_would_not_fit_into_memory_are_computed_each_time(seen, monkeypatch):
    monkeypatch.setattr(frozen_features, "available_memory", lambda: 10_000)
    trained("here", section(cache_features=True))
    assert seen[True] == 4 * TRAINING


def test_layers_that_a_callback_unfreezes_train_from_the_next_epoch(seen):
    @ClassFactory.register(ClassType.CALLBACK)
    class Thaw(vega.Callback):
        def before_epoch(self, epoch, logs=None):
            if epoch == 2:
                self.trainer.model.requires_grad_(True)

    trained("here", section(cache_features=True, callbacks="Thaw"))
    assert seen[True] == 3 * TRAINING


def test_a_probe_run_forecasts_the_mean_epoch_with_the_cache(seen):
    seen["delay"] = 0.1
    timings = {}
    for caches in (False, True):
        step = section(epochs=10, cache_features=caches)
        timings[caches] = one_trial(step, folder=str(caches), probe=Probe(seconds=0.5, patience=10))[0].timing
    assert timings[True].train < timings[False].train / 2
    assert timings[True].valid < timings[False].valid / 2
