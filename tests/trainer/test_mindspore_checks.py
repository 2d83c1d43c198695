"""What is decided about MindSpore without running it."""

import importlib.util
import json
from dataclasses import dataclass, fields, replace
from pathlib import Path

import numpy as np
import pytest
from helpers import digits, problems, search, write
from torch import nn

import vega
from vega import ClassFactory, ClassType
from vega.config.diagnostics import Diagnostics
from vega.execution.ranks.group import in_cluster, with_scheduler
from vega.execution.ranks.identity import this_copy
from vega.execution.ranks.rank import GroupSpec
from vega.execution.resources import share_npus
from vega.networks import layers
from vega.networks.mindspore.names import as_state_dict, without_training_state
from vega.networks.weights import read_tensors
from vega.pipeline.check import check_steps
from vega.pipeline.load import load_pipeline
from vega.pipeline.options import Options
from vega.trainer import checking
from vega.trainer.engines.mindspore.plan import MindSporePlan
from vega.trainer.engines.torch.plan import TorchPlan
from vega.trainer.evaluator import HostEvaluator
from vega.trainer.settings import MindSporeSettings, TrainerSettings

MINDSPORE = {"backend": "mindspore"}
INSTALL = "pip install 'vega-nas[mindspore]'"


def refusals(step, general=MINDSPORE, **options):
    write(general=general, step=step)
    return [problem for problem in problems(**options) if INSTALL not in problem]


@pytest.fixture
def _not_installed(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == "mindspore" else find(name, *rest)
    )


@pytest.mark.usefixtures("_not_installed")
def test_the_missing_extra_is_named_with_its_install_command():
    write(general=MINDSPORE, train=digits())
    assert problems() == [f"error: pipeline.yml:4: general.backend: MindSpore is not installed; run: {INSTALL}"]
    Path("old.ckpt").write_bytes(b"\n\x01")
    with pytest.raises(vega.InputError, match=r"old\.ckpt is a MindSpore checkpoint, but MindSpore is not installed"):
        read_tensors(Path("old.ckpt"))
    write(general=MINDSPORE, tune=search(), train=digits(backend="pytorch"))
    assert problems(strict=True) == []


class Rounded(layers.Family):
    def layers(self, shape, data):
        return layers.chain(layers.Flatten(), layers.Linear(10, layers.Bits(4, 4)))


class Mixed(layers.Family):
    def layers(self, shape, data):
        return layers.chain(layers.Choice("edge", (("none", None), ("norm", layers.Norm()))))


@pytest.mark.parametrize(
    ("step", "wanted"),
    [
        (
            digits(optimizer="LBFGS"),
            "trainer.optimizer: is not an optimizer of the MindSpore engine. It has: SGD, Adam",
        ),
        (digits(loss="KLDivLoss"), "trainer.loss: is neither a Cell nor a loss"),
        (digits(loss={"type": "MixAuxiliaryLoss", "params": {"loss_base": "KLDivLoss"}}), "is neither a Cell nor"),
        (digits(use_amp=True), "trainer.use_amp: is torch's mixed precision; on MindSpore write `amp_level"),
        (digits(amp_level="O4"), "trainer.amp_level: "),
        (digits(amp_levle="O2"), "did you mean 'amp_level'"),
        (digits(channels_last=True), "trainer.channels_last: is torch's memory layout"),
        (digits(dataset={"type": "Digits", "train": {"drop_last": False}}, dataset_sink_mode=True), "drop_last: must"),
        (digits(tf32=True), "trainer.tf32: is for the pytorch back end only"),
        (digits() | {"evaluator": {"device_evaluator": "Phone"}}, "device_evaluator: is for the pytorch back end only"),
        (digits(mesh="2x2"), "shards parameters, which only the launcher 'torch' can"),
        (digits("HorovodTrainStep"), "the launcher 'horovod' starts torch's ranks"),
        (
            search(objectives="accuracy") | digits("SearchPipeStep", export="mindir"),
            "trainer.export: only a fully-train",
        ),
        (digits(type="Mine"), "trainer.type: this step's trainer is written for torch"),
        (digits(desc={"type": "Identity"}), "model_desc.type: is a torch module"),
        (digits(desc={"type": "Rounded"}), "model_desc.type: has quantized layers"),
        (digits(desc={"type": "Mixed"}), "model_desc.type: is a weight-sharing supernet"),
    ],
)
def test_what_the_engine_cannot_honour_is_refused_with_its_place(step, wanted):
    ClassFactory.register_cls(type("Mine", (vega.Trainer,), {}), ClassType.TRAINER)
    for network in (nn.Identity, Rounded, Mixed):
        ClassFactory.register_cls(network, ClassType.NETWORK)
    assert any(wanted in problem and "pipeline.yml:" in problem for problem in refusals(step)), refusals(step)


def test_torch_refuses_what_only_mindspore_does():
    assert "trainer.amp_level: is for the mindspore back end" in refusals(digits(amp_level="O2"), {})[0]
    assert "the launcher 'hccl' needs `backend: mindspore`" in refusals(digits("HcclTrainStep"), {})[0]
    assert "NPUs need `backend: mindspore`" in refusals(digits(), {"device_category": "NPU"})[0]
    assert "is for the mindspore back end" in refusals(digits(execute_mode="graph"), {}, severity="warning")[0]
    assert "no step trains on MindSpore" in refusals(digits(), {"ms_execute_mode": 0}, severity="warning")[0]


@pytest.mark.parametrize("value", [0.99, 0])
def test_a_new_key_is_refused_on_an_engine_until_that_declares_it(monkeypatch, value):
    @dataclass(frozen=True, kw_only=True)
    class Extended(TrainerSettings):
        averaging: float | None = None

    def declare(plan):
        monkeypatch.setattr(plan, "keys", replace(plan.keys, honored=[*plan.keys.honored, "averaging"]))

    monkeypatch.setattr(checking, "TrainerSettings", Extended)
    declare(TorchPlan)
    assert refusals(digits(averaging=value), {}) == []
    assert "trainer.averaging: is for the pytorch back end only" in refusals(digits(averaging=value))[0]
    declare(MindSporePlan)
    assert refusals(digits(averaging=value)) == []


def test_the_engines_declare_exactly_the_keys_that_there_are():
    shared = {field.name for field in fields(TrainerSettings)} | {"device_evaluator"}
    shared |= {f"host_evaluator.{field.name}" for field in fields(HostEvaluator)}
    own = {field.name for field in fields(MindSporeSettings)}
    assert set(TorchPlan.keys.honored) == shared
    assert own <= set(MindSporePlan.keys.honored) <= shared | own


def test_features_that_mindspore_lacks_may_be_switched_off():
    off = {"deterministic": False, "tf32": False, "channels_last": "false", "distill": {}, "use_amp": False}
    assert refusals(digits(cudnn_benchmark=True, **off)) == []


def test_generals_settings_reach_the_trainer_unless_it_has_its_own():
    general = {"backend": "m", "ms_execute_mode": 1, "dataset_sink_mode": True, "devices_per_trainer": 2}
    write(general=general, train=digits(dataset_sink_mode=False))
    (step,) = check_steps(load_pipeline("pipeline.yml", Options(), Diagnostics()), Diagnostics(), False)
    spread = {"launcher": "mindspore", "world_size": 2}
    wanted = {"backend": "m", "execute_mode": "pynative", "dataset_sink_mode": False, "distributed": spread}
    assert step.section["trainer"].plain() == wanted


def test_only_a_norms_weights_are_renamed_and_an_optimizers_state_is_dropped():
    names = "bn.gamma bn.beta bn.moving_mean bn.moving_variance block.gamma moments.bn.beta global_step accum.weight"
    assert list(as_state_dict(without_training_state(dict.fromkeys(names.split(), np.ones(1))))) == [
        *("bn.weight", "bn.bias", "bn.running_mean", "bn.running_var", "bn.num_batches_tracked"),
        *("block.gamma", "accum.weight"),
    ]


def test_a_platforms_copies_know_their_device_and_where_to_meet(monkeypatch):
    for name, value in {"RANK_ID": "9", "RANK_SIZE": "16", "DEVICE_ID": "1"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(vega.InputError, match=r"copy 9 of 16 \(RANK_ID\).*MASTER_ADDR"):
        this_copy()
    servers = [{"server_id": f"10.0.0.{n}", "device": [{"device_id": "0", "rank_id": str(2 - n)}]} for n in (1, 2)]
    Path("table.json").write_text(json.dumps({"server_list": servers}))
    monkeypatch.setenv("RANK_TABLE_FILE", "table.json")
    assert (this_copy().host, this_copy().local_rank, this_copy().local_size) == ("10.0.0.2", 1, 8)
    Path("table.json").write_text("{}")
    with pytest.raises(vega.InputError, match=r"does not say where the copies meet.*table\.json"):
        this_copy()


def test_ascend_ranks_meet_by_their_table_only_if_they_are_all_of_it():
    meeting = GroupSpec(socket="", size=8, patience=1, use_gpus=False, use_npus=True)
    inherited = {"RANK_TABLE_FILE": "table.json", "MS_ROLE": "MS_WORKER"}
    whole, part = (in_cluster(inherited, with_scheduler(meeting, "127.0.0.1", size), 3) for size in (8, 16))
    assert whole == {"RANK_TABLE_FILE": "table.json", "RANK": "3", "RANK_ID": "3", "RANK_SIZE": "8"}
    assert (part["RANK_TABLE_FILE"], part["MS_NODE_ID"], part["MS_WORKER_NUM"]) == ("", "3", "8")


def test_each_worker_gets_an_ascend_device_of_its_own(monkeypatch):
    monkeypatch.setenv("NPU_VISIBLE_DEVICES", "2,5")
    assert [slot.environment()["DEVICE_ID"] for slot in share_npus(4, None)] == ["2", "5"]
    monkeypatch.setenv("ASCEND_DEVICE_ID", "2")
    assert [slot.npu for slot in share_npus(None, None)] == ["2"]
    monkeypatch.setenv("DEVICE_ID", "5")
    assert [slot.environment()["DEVICE_ID"] for slot in share_npus(None, None)] == ["5"]


def test_multi_task_training_is_left_to_torch():
    task = {key: value for key, value in digits().items() if key != "pipe_step"}
    step = {
        "pipe_step": {"type": "MultiTaskPipeStep", "tasks": ["a", "b"], "multi_task_epochs": 1},
        "a": task,
        "b": task,
    }
    assert "general.backend: tasks train together only on torch" in refusals(step)[0]


def test_synchronised_batch_norm_is_refused_on_several_ranks():
    ranks = {"launcher": "mindspore", "world_size": 2}
    assert "trainer.syncbn: is for the pytorch back end only" in refusals(digits(syncbn=True, distributed=ranks))[0]
    assert refusals(digits(syncbn=True)) == []
