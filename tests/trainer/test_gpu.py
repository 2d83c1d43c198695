"""What only a real GPU can show. Each test also has a case for the CPU, which checks the test itself."""

from pathlib import Path

import pytest
import torch
from dense_helpers import write_shapes
from device_pipelines import PIPELINES
from helpers import TINY, digits, digits_search, lines, needs, run, write
from own_models import digits as own_digits
from own_models import trained

import vega

pytestmark = pytest.mark.slow
WATCH = """
@ClassFactory.register(ClassType.CALLBACK)
class Watch(vega.Callback):
    def after_train_step(self, index, logs):
        if index == 0:
            log("seen", logs["train_batch_output"].device.type, logs["train_batch_output"].dtype, os.getpid())

    def after_epoch(self, epoch, logs):
        if epoch == 1 and Path("strike").exists() and once("struck"):
            os.kill(os.getpid(), signal.SIGKILL)
"""
LEARNING = {"epochs": 4, "optimizer": {"params": {"lr": 0.01}}, "callbacks": "Watch"}


@pytest.fixture(params=[pytest.param("GPU", marks=pytest.mark.gpu), pytest.param("CPU", marks=pytest.mark.lengthy)])
def general(request):
    needs(request.param == "CPU" or torch.cuda.is_available(), "a GPU")
    return {"device_category": request.param, "skip_trainer_error": False, "seed": 0}


def seen(general):
    devices, types, processes = map(set, zip(*map(str.split, lines("seen")), strict=True))
    assert devices == {"cuda" if general["device_category"] == "GPU" else "cpu"}
    return types, processes


@pytest.mark.parametrize(
    ("keys", "computed_in"),
    [
        ({"tf32": False}, "float32"),
        ({"tf32": True}, "float32"),
        ({"use_amp": "bf16"}, "bfloat16"),
        ({"use_amp": "fp16", "grad_clip": 5}, "float16"),
        ({"compile": True}, "float32"),
        ({"cuda_graphs": True}, "float32"),
    ],
    ids=str,
)
def test_every_arithmetic_learns_and_exports(general, keys, computed_in):
    write(WATCH, general, train=digits(**LEARNING, **keys), export={"pipe_step": {"type": "ExportPipeStep"}})
    assert run().best.performance["test_accuracy"] > 0.9
    assert seen(general)[0] == {f"torch.{computed_in}"}


def test_a_deterministic_training_survives_a_kill_bit_for_bit(general, tmp_path):
    write(WATCH, general, train=digits(desc=TINY | {"dropout": 0.2}, **LEARNING, deterministic=True))
    unbroken = run("unbroken").best.performance
    (tmp_path / "strike").touch()
    assert run("killed").best.performance == unbroken
    assert len(seen(general)[1]) == 3


def test_several_forked_workers_share_one_device(general):
    step = digits_search([{"key": "trainer.optimizer.params.lr", "type": "FLOAT_EXP", "range": [1e-3, 1e-2]}], trials=6)
    step["trainer"] |= {"callbacks": "Watch"}
    write(WATCH, general | {"workers": 3}, hpo=step)
    assert [trial.status for trial in run().trials] == ["finished"] * 6
    assert len(seen(general)[1]) == 3


@pytest.mark.parametrize("name", PIPELINES)
def test_a_pipeline(general, name):
    steps = {f"step{number}": step for number, step in enumerate(PIPELINES[name])}
    result = vega.run({"general": general, "pipeline": list(steps), **steps}, quiet=True)
    assert 0 < result.best.performance["accuracy"] <= 1


@pytest.mark.parametrize("problem", ["segmentation", "detection", "super-resolution"])
def test_a_dense_fit(general, problem):
    write_shapes(count=40)
    overrides = {"search.search_algorithm.trials": 2, **{f"general.{key}": value for key, value in general.items()}}
    overrides |= {f"{step}.trainer.epochs": 4 for step in ("search", "train", "refit")}
    data = "data/images" if problem == "super-resolution" else "data"
    result = vega.fit(data, problem=problem, budget="none", overrides=overrides)
    assert Path(result.task_dir, "export/model.onnx").is_file()


def test_compressing_a_module(general):
    overrides = {"tune.trainer.epochs": 1, "prune.search_algorithm.trials": 2}
    overrides |= {f"general.{key}": value for key, value in general.items()}
    limits = {"max_parameters": 30_000, "max_size": "30kB"}
    result = vega.compress(trained(), *own_digits(), **limits, budget="none", overrides=overrides)
    assert Path(result.task_dir, "export/model.onnx").stat().st_size <= 30_000
