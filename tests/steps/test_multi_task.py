from pathlib import Path

import pytest
import torch
from helpers import TINY, problems, results, run, step_problems, trials, vega_run, write

import vega

CODE = """
import torch
from vega.datasets.published import Digits

@ClassFactory.register(ClassType.DATASET)
def Parity():
    images, labels = map(torch.from_numpy, Digits().read("train"))
    return torch.utils.data.TensorDataset(images / 255, (labels % 2).float())

@ClassFactory.register(ClassType.CALLBACK)
class Crash(vega.Callback):
    def before_epoch(self, epoch, logs):
        if epoch == 3 and Path("kill").exists() and once("killed"):
            kill_driver()
"""


def step(rounds=3, **changes):
    digit = {"dataset": {"type": "Digits"}, "model": {"model_desc": TINY | {"widths": 8}}}
    digit["trainer"] = {"multi_task": True, "optimizer": {"params": {"lr": 0.01}}, "lr_scheduler": "OneCycleLR"}
    parity = {
        "dataset": {"type": "Parity"},
        "model": {"ref": "both.digit.model", "model_desc": TINY | {"widths": 8, "num_classes": 1}},
        "trainer": {"epochs": 2, "loss": "BCEWithLogitsLoss", "metric": "auc", "callbacks": "Crash"},
    }
    parity["trainer"]["optimizer"] = {"type": "SGD", "params": {"lr": 0.05, "momentum": 0.9}}
    settings = {"type": "MultiTaskPipeStep", "tasks": ["digit", "parity"], "multi_task_epochs": rounds}
    return {"pipe_step": settings, "digit": digit, "parity": parity} | changes


@pytest.mark.slow
def test_both_tasks_learn_on_one_backbone_and_a_crash_changes_nothing():
    write(CODE, both=step())
    digit, parity = run("whole").models
    assert (digit.performance["test_accuracy"] > 0.9, parity.performance["test_auc"] > 0.95) == (True, True)
    first, second = (torch.load(f"tasks/whole/output/both/model_{name}.pth") for name in ("digit", "parity"))
    assert torch.equal(first["stage1.blocks.0.conv.weight"], second["stage1.blocks.0.conv.weight"])
    assert vega.load_model("tasks/whole/output/both/model_parity.pth")(torch.zeros(2, 1, 8, 8)).shape == (2, 1)
    Path("kill").touch()
    assert (vega_run().returncode, trials()[0]["epochs"]) == (-9, 1)
    run(resume=True)
    assert results() == results("tasks/whole")


@pytest.mark.slow
@pytest.mark.lengthy
def test_it_is_forecast_and_keeps_a_budget():
    write(CODE, both=step(rounds=5000))
    (forecast,) = vega.estimate("pipeline.yml", probe_seconds=1).steps
    assert forecast.seconds == pytest.approx(5000 * forecast.epoch_seconds, rel=0.2)
    assert run(budget=20).best.performance["test_accuracy"] > 0.9
    assert 3 < trials()[0]["epochs"] < 5000


def test_mistakes():
    own = {"dataset": {"type": "Digits"}, "model": {"model_desc": TINY, "freeze": True}}
    write(CODE, both=step(parity=own))
    assert "must be as in the first task" in problems()[0]
    assert "no section 'parity'; did you mean 'party'" in step_problems(
        {k: v for k, v in step().items() if k != "parity"} | {"party": {}}
    )
    write(CODE, both=step(parity={"dataset": {"type": "Digits"}, "model": {"model_desc": "MLP"}}))
    with pytest.raises(vega.RunFailed, match="'parity' has no weight of the same name"):
        run()


@pytest.mark.slow
@pytest.mark.usefixtures("inline")
def test_a_task_may_have_a_policy_of_augmentation():
    both = step(rounds=1)
    both["digit"] |= {"dataset": {"type": "Digits", "batch_size": 64}}
    write(CODE, both=both)
    plain = run("plain").models[0].performance["loss"]
    assert run(overrides={"both.digit.trainer.augment.Invert.probability": 1}).models[0].performance["loss"] > plain
