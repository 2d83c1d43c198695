"""Whole runs on a stand-in for a GPU: no tensor is left on the CPU, and the host never waits within an epoch."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import stand_in_device
import torch
from dense_helpers import write_shapes
from device_pipelines import BRIEF, PIPELINES
from helpers import digits, lengthy_except, write, write_images
from own_models import digits as own_digits
from own_models import trained

import vega

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("stand-in")]


@pytest.fixture(scope="module")
def on_device():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), stand_in_device.install) as process:

        def call(function, *arguments, **options):
            place = Path.cwd(), dict(os.environ)
            return process.submit(stand_in_device.watched, *place, function, *arguments, **options).result()

        yield call


def assert_trains_without_waiting(watched):
    steps, waits = watched
    assert steps > 1
    assert waits == {}


def test_the_device_refuses_a_tensor_that_was_left_behind_and_counts_waits(on_device):
    code = """
    import torch

    @ClassFactory.register(ClassType.LOSS)
    def careless(output, target):
        return (output * torch.ones(10)).sum()

    @ClassFactory.register(ClassType.CALLBACK)
    class Reader(vega.Callback):
        def after_train_step(self, index, logs=None):
            float(logs["loss"])
    """
    write(code, train=digits(**BRIEF, callbacks="Reader"), careless=digits(**BRIEF, loss="careless"))
    with pytest.raises(vega.RunFailed, match="mul got standin and cpu"):
        on_device(vega.run, "pipeline.yml", quiet=True)
    steps, waits = on_device(vega.run, "pipeline.yml", overrides={"pipeline": ["train"]}, quiet=True)
    assert (steps, list(waits.values())) == (8, [6])


@pytest.mark.parametrize("name", PIPELINES)
def test_a_pipeline(on_device, name):
    steps = {f"step{number}": step for number, step in enumerate(PIPELINES[name])}
    config = {"general": {"skip_trainer_error": False}, "pipeline": list(steps), **steps}
    assert_trains_without_waiting(on_device(vega.run, config, quiet=True))


@pytest.mark.parametrize("name", ["recipe", "transforms", "frozen", "pruning", "quantization"])
def test_a_pipeline_does_without_what_mps_lacks(on_device, name, monkeypatch):
    monkeypatch.setenv("STAND_IN_FOR", "MPS")
    test_a_pipeline(on_device, name)


def test_the_device_refuses_doubles_where_it_stands_in_for_mps(on_device, monkeypatch):
    monkeypatch.setenv("STAND_IN_FOR", "MPS")
    with pytest.raises(TypeError, match=r"MPS has no torch\.float64"):
        on_device(torch.zeros, 1, dtype=torch.float64, device=stand_in_device.NAME)


@pytest.mark.parametrize("problem", lengthy_except("segmentation", ["segmentation", "detection", "super-resolution"]))
def test_a_dense_fit(on_device, problem):
    write_shapes(count=40)
    data = "data/images" if problem == "super-resolution" else "data"
    overrides = {"search.search_algorithm.trials": 2, "general.skip_trainer_error": False}
    for step in ("search", "train", "refit"):
        overrides |= {f"{step}.trainer.epochs": 1, f"{step}.trainer.max_train_steps": 3}
    assert_trains_without_waiting(on_device(vega.fit, data, problem=problem, budget="none", overrides=overrides))


def test_a_fit_of_photographs(on_device):
    write_images("photos", count=40)
    assert_trains_without_waiting(on_device(vega.fit, "photos", budget="40s", max_parameters="50k"))


@pytest.mark.parametrize("kind", ["CUDA", "MPS"])
def test_compressing_a_module(on_device, kind, monkeypatch):
    monkeypatch.setenv("STAND_IN_FOR", kind)
    overrides = {"tune.trainer.epochs": 1, "prune.search_algorithm.trials": 2}
    options = {"max_parameters": 30_000, "max_size": "30kB", "budget": "none", "overrides": overrides}
    assert_trains_without_waiting(on_device(vega.compress, trained(), *own_digits(), **options))
