"""Plug-ins and scripts as Vega's users write them, with Vega's import paths."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from helpers import (
    ROOT,
    TASK,
    TINY,
    digits,
    digits_search,
    one_trial,
    performance,
    run,
    search,
    trials,
    write,
)
from vega.common import (
    ClassFactory,
    ClassType,
    Config,
    ConfigSerializable,
    FileOps,
    General,
    Status,
    UserConfig,
    update_dict,
)
from vega.core.pipeline.conf import PipelineConfig, PipeStepConfig
from vega.core.pipeline.pipe_step import PipeStep
from vega.core.search_algs import EAConfig, ParetoFront, SearchAlgorithm
from vega.core.search_algs.codec import Codec
from vega.core.search_space import SearchSpace, SpaceSet
from vega.datasets.common.dataset import Dataset
from vega.datasets.conf.base import BaseConfig
from vega.datasets.conf.dataset import DatasetConfig
from vega.metrics.pytorch.metrics import Metrics
from vega.model_zoo import ModelZoo
from vega.modules.module import Module
from vega.trainer.conf import TrainerConfig
from vega.trainer.trainer_base import TrainerBase

import vega
from vega.datasets import Adapter
from vega.report import ReportClient, ReportServer
from vega.testing.algorithms import MIXED_SPACE


class Policy(EAConfig):
    random_samples = 4


class WideningConfig(ConfigSerializable):
    codec = "WidthCodec"
    policy = Policy()

    @classmethod
    def rules(cls):
        return {"codec": {"type": str, "required": True}}


@pytest.mark.usefixtures("inline")
def test_an_algorithm_with_a_config_a_codec_a_front_and_the_quota():
    fronts = []

    @ClassFactory.register(ClassType.CODEC)
    class WidthCodec(Codec):
        def decode(self, code):
            return {"modules": ["body"], "body": TINY | {"widths": code}}

    @ClassFactory.register(ClassType.SEARCH_ALGORITHM)
    class Widening(SearchAlgorithm):
        config = WideningConfig()

        def __init__(self, search_space=None, **kwargs):
            super().__init__(search_space, **kwargs)
            codes = range(self.config.policy.random_samples, 0, -1)
            self.codes = [code for code in codes if vega.get_quota().verify_sample(self.codec.decode(code))]
            self.front = ParetoFront(1, [0])

        def search(self):
            code = self.codes.pop()
            self.front._add_to_board(code, {"width": code})
            return code, self.codec.decode(code)

        def update(self, record):
            self.front.add_pareto_score(record["worker_id"], [record["performance"]["params"]])
            fronts.append((record["status"] == Status.finished, self.front.get_pareto_front()))

        @property
        def is_completed(self):
            return not self.codes

    step = digits("SearchPipeStep", max_train_steps=1) | {
        "search_algorithm": {"type": "Widening", "policy": {"random_samples": 5}}
    }
    write("", {"quota": "params < 1.5"}, nas=step)
    run()
    assert [trial["desc"]["body"]["widths"] for trial in trials()] == [1, 2]
    assert fronts[-1] == (True, {2: {"width": 2}})
    assert WideningConfig.policy.random_samples == 4


def test_configuration_objects():
    assert WideningConfig.get_config() == {"policy": Policy}
    WideningConfig.from_dict({"codec": "Other", "policy": {"num_generation": 9}, "more": 1}, skip_check=False)
    changed = WideningConfig().to_json()
    WideningConfig.renew()
    assert (changed["codec"], changed["policy"]["num_generation"], changed["more"]) == ("Other", 9, 1)
    assert WideningConfig().to_dict() == {"codec": "WidthCodec", "policy": EAConfig().to_dict() | {"random_samples": 4}}
    with pytest.raises(ValueError, match="codec: is required"):
        WideningConfig.from_dict({}, skip_check=False)
    FileOps.make_base_dir("a/b/c.yml")
    Config({"a": {"b": [{"c": 1e-5}]}}).dump_yaml(FileOps.join_path("a/b", "c.yml"))
    FileOps.copy_folder("a", "d")
    assert Config("d/b/c.yml", a={"e": 2}).to_dict() == {"a": {"b": [{"c": 1e-5}], "e": 2}}
    assert update_dict({"a": {"b": 1}}, {"a": {"b": 0, "c": 2}}) == {"a": {"b": 1, "c": 2}}
    with pytest.raises(AttributeError, match="read-only"):
        General.backend = "tensorflow"


def test_a_space_as_rows_of_numbers():
    bits = {"key": "bits", "type": "BINARY_CODE", "range": [6, 2]}
    space = SearchSpace(MIXED_SPACE | {"hyperparameters": [*MIXED_SPACE["hyperparameters"], bits]})
    rows = space.get_sample_space(200)
    assert rows.shape == (200, 5)
    assert all(space.contains(space.decode(row)) for row in rows)
    assert space.decode([9, -1, 2.2, 0, 1]).keys() == {"x", "kind", "bits"}
    assert (space.get_hp("x").range, [entry.name for entry in space.params()]) == ([-5, 5], space.get_hp_names())
    grid = SpaceSet().add("a", "CATEGORY", ["p", "q"]).load([("n", "INT", [1, 2])])
    assert [tuple(grid.decode(row).values()) for row in grid.get_sample_space(gridding=True)] == [
        ("p", 1),
        ("p", 2),
        ("q", 1),
        ("q", 2),
    ]


@pytest.mark.usefixtures("inline")
def test_a_space_class_describes_its_samples():
    code = f"""
    @ClassFactory.register(ClassType.SEARCHSPACE)
    class Widths:
        @classmethod
        def get_space(cls, desc):
            return {{"hyperparameters": [{{"key": "half", "type": "CATEGORY", "range": desc.halves}}]}}

        def to_desc(self, sample):
            return {TINY} | {{"widths": 2 * sample["half"]}}
    """
    step = digits_search([], max_train_steps=1) | {"search_space": {"type": "Widths", "halves": [1, 3]}, "model": None}
    write(code, nas=step, train=digits(max_train_steps=1))
    assert run(strict=True).best.desc["widths"] in (2, 6)
    assert sorted(trial["desc"]["widths"] for trial in trials()) == [2, 6]


def test_a_step_reads_the_global_settings_and_writes_its_own_records():
    seen = []

    @ClassFactory.register(ClassType.PIPE_STEP)
    class Rescore(PipeStep):
        def do(self):
            seen.extend(
                [
                    PipeStepConfig.pipe_step["factor"],
                    PipeStepConfig.trainer.epochs,
                    DatasetConfig.type,
                    TrainerConfig().mixup,
                ]
            )
            seen.extend(
                [General.step_name, General.task.task_id, PipelineConfig.steps, UserConfig().data.hpo.trainer.type]
            )
            for record in ReportServer().get_pareto_front_records("hpo"):
                ReportClient().update("again", 7, hps=record.hps, performance={"loss": 1}, note={"a": 1})
                ReportClient().update("again", 7, performance={"gain": torch.tensor(2.0)}, note={"b": 2})
                seen.append(ReportClient().set_finished("again", 7).note)
            ReportServer().output_step_all_records("again")

    write(
        hpo=search(1),
        again={"pipe_step": {"type": "Rescore", "factor": 3}, "dataset": "Digits", "trainer": {"epochs": 4}},
    )
    assert run().best.performance == {"loss": 1, "gain": 2}
    assert seen == [3, 4, "Digits", False, "again", "t", ["hpo", "again"], "fit", {"a": 1, "b": 2}]
    assert json.loads((TASK / "output/again/hps_7.json").read_text()) == trials()[0]["hps"]


def test_a_callback_reports_through_the_client_and_switches_others_off():
    code = """
    from vega.common import ConfigSerializable, General
    from vega.report import ReportClient

    class BonusConfig(ConfigSerializable):
        bonus = 1
        penalty = 5

    @ClassFactory.register(ClassType.CALLBACK)
    class Bonus(vega.Callback):
        config = BonusConfig()
        disable_callbacks = ["ModelStatistics", "Breaks"]

        def after_train(self, logs=None):
            step, number = General.step_name, self.trainer.worker_id
            desc = ReportClient().get_record(step, number).desc | {"dropout": 0.0}
            score = self.config.bonus - self.config.penalty + vega.is_torch_backend()
            ReportClient().update(step, number, performance={"score": score}, desc=desc, colour="red")

    @ClassFactory.register(ClassType.CALLBACK)
    class Breaks(vega.Callback):
        def before_train(self, logs=None):
            1 / 0
    """
    bonus = {"key": "trainer.bonus", "type": "CATEGORY", "range": [10, 20]}
    write(
        code,
        nas=digits_search(
            [bonus], objectives="score", max_train_steps=1, callbacks=["Breaks", "Bonus", "ProgressLogger"]
        ),
    )
    best = run(strict=True).best
    assert (best.performance["score"], best.desc) == (16, TINY | {"dropout": 0.0})
    with ReportServer(TASK) as reports:
        assert reports.get_record("nas", best.id).colour == "red"


def test_callbacks_replace_the_set_of_callbacks_with_all_that_they_enable():
    called, choosers = [], {"Chooser": ["Wanted", "ModelCheckpoint"], "Second": "Also"}
    for name, enabled in (choosers | {"Wanted": [], "Also": [], "Listed": []}).items():
        members = {"enable_callbacks": enabled, "before_train": lambda self, logs=None, name=name: called.append(name)}
        ClassFactory.register_cls(type(name, (vega.Callback,), members), ClassType.CALLBACK)
    performance(digits(max_train_steps=1, callbacks=["Listed", "Chooser", "Second"]))
    assert called == ["Chooser", "Second", "Wanted", "Also"]


class TwoLayers(Module):
    def __init__(self):
        super().__init__()
        self.flatten = torch.nn.Flatten()
        self.linear = torch.nn.Linear(64, 10)


class SignsConfig(ConfigSerializable):
    class common(BaseConfig):
        batch_size = 8

    class val(BaseConfig):
        batch_size = 64


class Signs(Dataset):
    config = SignsConfig()

    def dataset_init(self):
        self.inputs = torch.randn(64, 64, generator=torch.Generator().manual_seed(len(self.mode)))
        self.inputs[:, 1:] = 0

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return self.inputs[index], int(self.inputs[index, 0] > 0)


def test_a_trainer_outside_a_pipeline(monkeypatch):
    for name in ("BACKEND_TYPE", "DEVICE_CATEGORY"):
        monkeypatch.setenv(name, "")
    vega.set_backend("pytorch", "CPU")
    assert (vega.is_cpu_device(), vega.is_ms_backend(), vega.module_existed("no.such")) == (True, False, False)
    model = TwoLayers()
    trainer = vega.get_trainer(model=model)
    trainer.config.epochs = 3
    trainer.config.optimizer.params.lr = 0.02
    trainer.train_loader = vega.get_dataset("Digits", mode="train", batch_size=64).loader
    trainer.valid_loader = Adapter(vega.get_dataset("Digits", mode="val")).loader
    assert trainer.train_process() is model
    assert trainer.best_performance["accuracy"] > 0.8
    metrics = Metrics({"type": "accuracy"})
    for inputs, labels in trainer.valid_loader:
        metrics(model(inputs), labels)
    assert (metrics.results["accuracy"], metrics.objectives["accuracy"]) == (trainer.performance["accuracy"], "MAX")
    assert not torch.equal(next(iter(trainer.train_loader))[1], next(iter(trainer.train_loader))[1])
    assert not list(Path().iterdir())


def test_a_trainer_subclass_builds_its_own_parts_outside_a_pipeline():
    class OwnConfig(TrainerConfig):
        epochs = 6
        rate = 0.5

    class Own(TrainerBase):
        config = OwnConfig()

        def build(self):
            self.train_loader, self.valid_loader = Signs(mode="train").loader, Signs(mode="val").loader
            self.optimizer = torch.optim.SGD(self.model.parameters(), self.config.rate)

    (trainer := Own(model=TwoLayers())).train_process()
    assert (trainer.performance["accuracy"] > 0.8, len(trainer.train_loader), len(trainer.valid_loader)) == (True, 8, 1)
    with pytest.raises(vega.InputError, match="assign the trainer's train_loader"):
        TrainerBase(TwoLayers()).train_process()


@pytest.mark.parametrize("as_list", [False, True])
def test_a_data_set_that_has_only_a_loader(as_list):
    @ClassFactory.register(ClassType.DATASET)
    class Loaded(Dataset):
        @property
        def data_loader(self):
            loader = Signs(mode=self.mode).loader
            return list(loader) if as_list else loader

    step = digits(desc="MLP", dataset={"type": "Loaded", "batch_size": 8}, epochs=5, optimizer={"params": {"lr": 0.01}})
    assert performance(step)["test_accuracy"] > 0.8


def test_the_model_zoo_builds_loads_and_leaves_a_head_out():
    one_trial(digits(max_train_steps=1))
    desc, file = TINY | {"fitted_to": {"input_shape": [1, 8, 8], "num_classes": 10}}, "here/workers/step/1/model_1.pth"
    stored = torch.load(file)
    for head, fresh in ((None, []), ("fc", ["fc.weight", "fc.bias"])):
        loaded = ModelZoo.get_model(desc, file, head).state_dict()
        assert [name for name in stored if not torch.equal(stored[name], loaded[name])] == fresh
    assert ModelZoo.get_model({"modules": ["a"], "a": {"type": "ResNet", "num_class": 7}})(
        torch.ones(2, 3, 8, 8)
    ).shape == (2, 7)


def test_a_step_trains_by_itself_with_its_sections_and_publishes_the_front():
    seen = {}

    class Settings(ConfigSerializable):
        rounds = 1
        kind = float

    @ClassFactory.register(ClassType.PIPE_STEP)
    class ByHand(PipeStep):
        config = Settings()

        def __init__(self, name=None, **kwargs):
            super().__init__(name)
            seen.update(rounds=self.config.rounds, kind=self.config.kind, layout=General.data_format)

        def do(self):
            seen["batch"] = len(next(iter(ClassFactory.get_cls(ClassType.DATASET)(mode="train").loader))[1])
            model = ClassFactory.get_instance(ClassType.NETWORK, TINY, input_shape=(1, 8, 8))
            trainer = ClassFactory.get_cls("trainer")(model=model, id=1)
            trainer.train_process()
            seen.update(epochs=trainer.epochs, optimizer=type(trainer.optimizer).__name__)
            for number, error in enumerate([0.3, 0.1, 0.2], start=1):
                fields = {"performance": {"slip": error}, "objectives": {"slip": "MIN"}, "status": Status.finished}
                ReportClient().update(self.name, number, **fields)
            with ReportServer() as reports:
                reports.output_pareto_front(self.name)

    step = digits("ByHand", dataset={"type": "Digits", "batch_size": 7}, epochs=2, max_train_steps=1, optimizer="SGD")
    step["pipe_step"]["rounds"] = 3
    write("", own=step)
    assert [model.id for model in run().models] == [2]
    assert seen == {"rounds": 3, "kind": float, "layout": "channels_first", "batch": 7, "epochs": 2, "optimizer": "SGD"}


def test_constructors_see_their_settings_and_nested_hyperparameters():
    seen = []

    class Settings(ConfigSerializable):
        patience = 1

    @ClassFactory.register(ClassType.CALLBACK)
    class Patient(vega.Callback):
        config = Settings()

        def __init__(self):
            seen.append(self.config.patience)

    @ClassFactory.register(ClassType.TRAINER)
    class Curious(vega.Trainer):
        def __init__(self, hps=None, **kwargs):
            super().__init__(hps=hps, **kwargs)
            seen.append((hps["trainer"]["grad_clip"], self.config.optimizer.params))

    performance(
        digits(type="Curious", callbacks="Patient", patience=4, max_train_steps=1), hps={"trainer.grad_clip": 2}
    )
    assert seen == [4, (2, {})]


def test_vegas_names_are_added_when_the_package_is_imported_from_a_zip_file():
    with zipfile.ZipFile("package.zip", "w") as archive:
        for file in (ROOT / "vega").rglob("*.py"):
            archive.write(file, file.relative_to(ROOT))
    program = (
        "import sys; sys.path.insert(0, 'package.zip'); from vega.report import ReportClient; "
        "import vega.budget; print(vega.budget.__file__)"
    )
    assert "package.zip" in subprocess.check_output([sys.executable, "-c", program], text=True)
