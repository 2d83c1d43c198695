"""DARTS, the supernet and CARS."""

import json
import signal
from pathlib import Path

import pytest
import torch
from helpers import (
    TASK,
    digits,
    finished,
    lengthy_except,
    nas,
    one_trial,
    results,
    run,
    start,
    status,
    step_problems,
    trials,
    write,
)
from torch import nn

import vega
from vega.config.diagnostics import Diagnostics
from vega.execution.journal import DISCOVERED_KEY
from vega.nas.supernet import Supernet
from vega.pipeline.check import check_steps
from vega.pipeline.load import load_pipeline
from vega.pipeline.options import Options
from vega.trainer.job import Role

METHODS = {
    "DARTS": {"type": "DifferentialAlgorithm"},
    "second-order DARTS": {"type": "DifferentialAlgorithm", "second_order": True},
    "supernet": {"type": "SupernetSearch", "trials": 8},
    "CARS": {"type": "CARSAlgorithm", "policy": {"num_individual": 2, "warmup": 1}},
}
CELLS = {"type": "NasBench201Space", "operations": ["skip_connect", "nor_conv_1x1", "nor_conv_3x3"]}
SMALL = {"width": 4, "cells": 1, "stages": 1}
PLANTED = """
import torch
from torch import nn

class Blur(nn.Module):
    def forward(self, features):
        return features.mean((2, 3), keepdim=True).expand_as(features)

@ClassFactory.register(ClassType.NETWORK)
class Planted(nn.Sequential):
    def __init__(self):
        def choice(name):
            conv = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
            return vega.choose_layer(name, {"blur": Blur, "conv": conv})

        super().__init__(nn.Conv2d(1, 8, 1), choice("a"), choice("b"), nn.Flatten(), nn.Linear(512, 10))
"""
KILLER = """
@ClassFactory.register(ClassType.CALLBACK)
class Killer(vega.Callback):
    def before_epoch(self, epoch, logs=None):
        log("epochs", epoch)
        if epoch == 2 and Path("armed").exists() and once("killed"):
            kill_driver()
"""
every_method = pytest.mark.parametrize("algorithm", METHODS.values(), ids=METHODS)


def test_a_path_trains_the_first_channels_and_the_middle_of_the_shared_kernel():
    supernet = Supernet([nn.Conv2d(1, 4, 5), path := nn.Conv2d(1, 2, 3)])
    supernet.follow(path)
    output = supernet(images := torch.ones(1, 1, 3, 3))
    output.sum().backward()
    touched = torch.zeros(4, 1, 5, 5)
    touched[:2, :, 1:4, 1:4] = 1
    assert torch.equal(supernet.shared["weight:4"].grad, touched)
    supernet.hand_down(path)
    assert torch.equal(path(images), output)


@pytest.mark.slow
@every_method
@pytest.mark.usefixtures("inline")
def test_it_prefers_a_convolution_to_a_planted_useless_operation(algorithm):
    search = nas(algorithm, {"type": "MarkedChoices"}, {"type": "Planted"}, epochs=5)
    write(
        PLANTED, {"seed": 0}, search=search, train=digits(desc=None, epochs=4, optimizer=search["trainer"]["optimizer"])
    )
    best = run().best
    assert best.desc == {"type": "Planted", "choices": dict.fromkeys("ab", "conv")}
    assert best.performance["test_accuracy"] > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("name", lengthy_except("CARS", list(METHODS)[1:]))
def test_a_killed_search_goes_on_from_its_epoch_to_the_same_end(name):
    write(KILLER, {"seed": 0}, search=nas(METHODS[name], CELLS, SMALL, 4, callbacks="Killer", max_train_steps=4))
    run("unbroken")
    Path("epochs").unlink()
    Path("armed").touch()
    with start() as killed:
        killed.communicate()
    assert killed.returncode == -signal.SIGKILL
    run(resume=True)
    assert Path("epochs").read_text().split() == list("01223")
    assert results() == results("tasks/unbroken")


@pytest.mark.slow
@pytest.mark.parametrize("name", lengthy_except("supernet", ["DARTS", "supernet", "CARS"]))
def test_finds_keep_to_the_quota_and_a_budget_shortens_the_training(name):
    more = {"trials": 10_000} if name == "supernet" else {}  # far more than there is time to score
    search = nas(METHODS[name] | more, CELLS, SMALL, epochs=2000)
    write("", {"quota": "parameters < 400"}, search=search, train=digits(desc=None))
    result = run(budget=20)
    assert 0 < trials()[0]["epochs"] < 2000
    assert all(trial.performance["parameters"] < 400 for step in result.steps.values() for trial in step.trials)


@pytest.mark.slow
@pytest.mark.lengthy
def test_the_next_step_gets_the_inherited_weights_and_is_forecast_for_every_find():
    search = nas(METHODS["supernet"] | {"hand_on": 3}, CELLS, SMALL, epochs=2)
    write("", search=search, check=digits("BenchmarkPipeStep", None))
    searching, checking = vega.estimate("pipeline.yml", probe_seconds=2).steps
    assert (searching.epochs, checking.trials) == (2, 3)
    found, checked = ({m.id: m.performance["loss"] for m in step.models} for step in run().steps.values())
    assert (len(trials()), len(found), checked) == (8, 3, pytest.approx(found))


@pytest.mark.slow
@pytest.mark.usefixtures("inline")
def test_darts_as_a_vega_user_writes_it():
    operations = ["none", "skip_connect", "max_pool_3x3", "dil_conv_3x3"]
    cell = {"steps": 2, "concat": [2, 3], "genotype": [[operations, n, s] for n in (2, 3) for s in range(n)]}
    cells = {"modules": ["normal", "reduce"], "normal": cell | {"type": "NormalCell"}, "reduce": cell}
    network = {"type": "DartsNetwork", "stem": {"type": "PreOneStem", "init_channels": 2, "stem_multi": 3}}
    network |= {"init_channels": 2, "num_classes": 10, "search": True, "auxiliary": False, "cells": cells}
    template = network | {"search": False, "auxiliary": True, "auxiliary_layer": 1, "drop_path_prob": 0.2}
    template["cells"] = {"modules": ["normal", "reduce", "normal"], "normal": {}, "reduce": {}}
    Path("template.json").write_text(json.dumps({"modules": ["super_network"], "super_network": template}))
    algorithm = {"type": "DifferentialAlgorithm", "codec": "DartsCodec", "arch_optim": {"type": "Adam", "lr": 3e-4}}
    space = {"type": "SearchSpace", "modules": ["super_network"], "super_network": network}
    trainer = {"callbacks": "DartsTrainerCallback", "darts_template_file": "template.json", "unrolled": True}
    retraining = {"callbacks": "DartsFullTrainerCallback", "loss": "MixAuxiliaryLoss", "max_train_steps": 2}
    write(
        "",
        nas=nas(algorithm | {"max_skips": 0}, space, max_train_steps=2, **trainer),
        fully_train=digits(desc=None, epochs=2, **retraining),
    )
    found = run(strict=True).best.desc["super_network"]
    assert (found["cells"]["modules"], found["auxiliary"]) == (["normal", "reduce", "normal"], True)
    for kind in ("normal", "reduce"):
        assert [node for _, node, _ in found["cells"][kind]["genotype"]] == [2, 2, 3, 3]
        assert {name for name, _, _ in found["cells"][kind]["genotype"]} <= {"max_pool_3x3", "dil_conv_3x3"}
    assert (status()["status"], (TASK / "output/nas/desc_1.json").exists()) == ("finished", True)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (nas(METHODS["DARTS"], {"type": "InvertedResidualSpace"}), "SupernetSearch can search it"),
        (nas(METHODS["supernet"] | {"objective_keys": "train_loss"}, CELLS), "gives no 'train_loss'"),
        (nas(METHODS["DARTS"] | {"screen": True}, CELLS), "searches within one training"),
        (nas(METHODS["supernet"], CELLS, distributed={"world_size": 2}), "cannot go with a search that shares weights"),
        (nas(METHODS["supernet"], CELLS, backend="mindspore"), "written for torch"),
        (
            nas(METHODS["CARS"], CELLS | {"hyperparameters": [{"key": "trainer.mixup", "type": "BOOL"}]}),
            "cannot search 'trainer.mixup'",
        ),
    ],
)
def test_mistakes_are_found_by_the_check(step, message):
    assert message in step_problems(step)


def search_here(algorithm, space, desc, **trainer):
    """Run the one trial of a search in this process, and return its finds."""
    diagnostics = Diagnostics()
    source = {"pipeline": ["search"], "search": nas(algorithm, space, desc, **trainer)}
    (step,) = check_steps(load_pipeline(source, Options(), diagnostics), diagnostics, reads_data=True)
    diagnostics.raise_errors()
    section = step.info.section.plain()
    return finished(one_trial(section, Role.SEARCH, {"accuracy": "max"})[0]).notes[DISCOVERED_KEY]


@pytest.mark.parametrize("kind", ["reduce", "normal"])
def test_darts_searches_a_network_with_only_one_kind_of_cell(kind):
    space = {"type": "DartsSpace", "steps": 2, "operations": ["skip_connect", "max_pool_3x3"]}
    desc = {"init_channels": 2, "cells": {"modules": [kind]}}
    algorithm = METHODS["DARTS"] | {"max_skips": 3}
    (find,) = search_here(algorithm, space, desc, max_train_steps=2, max_valid_steps=1, lr_scheduler=None)
    assert all(find["hps"][key] != "skip_connect" for key in find["hps"] if kind not in key)


def test_a_supernet_builds_no_layer_twice_while_it_trains(monkeypatch):
    built, counts, reset = [], [], nn.Conv2d.reset_parameters
    monkeypatch.setattr(nn.Conv2d, "reset_parameters", lambda conv: (built.append(conv.weight.shape), reset(conv)))

    @vega.ClassFactory.register("trainer.callback")
    class Count(vega.Callback):
        def after_train_step(self, index, logs=None):
            counts.append(len(built))

    search_here(METHODS["supernet"] | {"trials": 1}, CELLS, SMALL, max_train_steps=20, callbacks="Count")
    assert counts[-1] - counts[0] <= 2 * 6  # two convolutions for each edge


def test_a_supernet_trains_with_sgd_and_momentum_as_it_does_unfused():
    losses = []
    for more in ({}, {"fused": False}):
        optimizer = {"type": "SGD", "params": {"lr": 0.1, "momentum": 0.9} | more}
        (find,) = search_here(METHODS["supernet"] | {"trials": 1}, CELLS, SMALL, max_train_steps=8, optimizer=optimizer)
        losses.append(find["performance"]["loss"])
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
