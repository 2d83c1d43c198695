import json
from pathlib import Path

import pytest
import torch
from helpers import (
    BOWL,
    ROOT,
    TINY,
    X,
    digits,
    digits_search,
    problems,
    run,
    search,
    step_problems,
    train,
    vega_run,
    write,
    write_idx,
)

import vega
from vega.config.node import Node

MISTAKES = """\
general: {wrokers: 2}
pipeline: [search, trian, finish]
search:
  pipe_step: {type: SearchPipeStep}
  search_algorithm: {type: RandomSearch, trials: many, objective_keys: acuracy}
  search_space:
    hyperparameters:
      - {key: trainer.optimizer.params.lr, type: FLOAT, range: [0.1, 0.001]}
      - {key: trainer.grad_clip, type: FLOAT_EXP, range: [0, 1]}
      - {key: trainer.mixup, type: CATEGORY, range: []}
      - {key: network.block, type: CATEGORY, range: [plain, residul]}
  dataset: {type: Digits, train: {batch_sise: 8}}
  model: {model_desc: {type: ConvNet}}
  trainer: {epoch: 3, optimizer: {type: Adamm}}
train: {}
finish:
  pipe_step: {type: TrainPipeStep, models_folder: "{local_base_path}/output/nas9"}
  dataset: {type: Cifar11}
"""


def test_every_mistake_is_reported_at_once_with_line_key_and_suggestion():
    Path("pipeline.yml").write_text(MISTAKES)
    done = vega_run()
    assert done.returncode == 2
    assert not Path("tasks").exists()
    for expected in [
        ":1: general.wrokers: unknown key; did you mean 'workers'?",
        ":2: pipeline[1]: there is no section 'trian'; did you mean 'train'?",
        ":5: search.search_algorithm.trials: expected a whole number, got 'many'",
        ":5: search.search_algorithm.objective_keys: the trainer gives no 'acuracy'; did you mean 'accuracy'?",
        ":8: search.search_space.hyperparameters[0].range: the low end 0.1 is above the high end 0.001",
        ":9: search.search_space.hyperparameters[1].range: a log range must start above 0",
        ":10: search.search_space.hyperparameters[2].range: needs a list with at least one value",
        ":11: search.search_space.hyperparameters[3] (network.block): 'residul' is not a choice; did you mean",
        ":12: search.dataset.train.batch_sise: unknown key; did you mean 'batch_size'?",
        ":14: search.trainer.epoch: unknown key; did you mean 'epochs'?",
        ":14: search.trainer.optimizer.type: no optimizer is registered as 'Adamm'; did you mean 'Adam'?",
        ":17: finish.pipe_step.models_folder: 'nas9' is not an earlier step",
        ":18: finish.dataset.type: no dataset is registered as 'Cifar11'; did you mean 'Cifar10'?",
    ]:
        assert done.stderr.count(f"pipeline.yml{expected}") == 1, done.stderr


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/**/*.yml")), ids=lambda p: str(p.relative_to(ROOT)))
def test_every_example_is_clean(path):
    found = problems(path, strict=True) + problems(path, strict=True, severity="warning")
    assert [problem for problem in found if "MindSpore is not installed" not in problem] == []


def test_a_stray_key_warns_unless_strict_and_vegas_keys_are_named_as_such():
    step = digits(banana=1, valid_freq=2, optimizer={"type": "Adam", "params": {"momentum": 0.9}})
    assert step_problems(step) == ""
    warnings = step_problems(step, severity="warning")
    assert "trainer.banana: unknown key" in warnings
    assert "trainer.valid_freq: is a Vega setting that has no effect here" in warnings
    assert "momentum: is not an option of this optimizer" in warnings
    assert [line.split(": ")[1] for line in step_problems(step, strict=True).split("\n")] == ["s1.trainer.banana"]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (digits(epochs=True), "epochs: expected a number, got True"),
        (digits(epochs=0), "greater than or equal to 1"),
        (digits(grad_clip="0,5"), "write a decimal point"),
        (digits(optimizer={"type": "SGD", "lr": 1}), "belongs under 'params'"),
        (digits(optimizer={"type": "SGD", "params": {"lr": -1}}), "Invalid learning rate"),
        (digits(lr_scheduler="StepLR"), "'step_size' is required"),
        (digits(label_smoothing=0.1), "is an option of the loss"),
        (digits(perfs_cmp_key="acc"), "not a validation metric"),
        (digits(desc={"type": "NAGO"}), "in place of Vega's network 'NAGO', use NasBench201Network"),
        (digits(desc={"modules": ["a", "b"], "a": TINY}), "'b' is listed, but not described"),
        (digits(desc=None), "no network is given"),
        (digits(dataset={"type": "Digits", "validation": {"batch_size": 2}}), "did you mean 'val'?"),
        (digits("BenchmarkPipeStep"), "a benchmark needs weights"),
        (digits_search([X], refit=True), "only a fully-train step can refit"),
        (digits_search([X], objectives="test_accuracy"), "a search never sees the test split"),
        (digits_search([X | {"key": "trainr.epochs"}]), "did you mean 'trainer'?"),
        (digits_search([X | {"key": "trainer.optimizer.params.lrr"}]), "did you mean 'lr'?"),
        (digits_search([{"key": "trainer.epochs", "type": "INT", "range": [0, 3]}]), "(trainer.epochs): expected"),
    ],
)
def test_mistakes_in_a_step(step, message):
    assert message in step_problems(step)


def test_quoted_numbers_and_other_letter_case_give_the_same_run():
    write(BOWL)
    clean = run("clean")
    odd = search(
        "3", [{"key": "x", "type": "float", "range": ["-5", "5.0"]}], "randomsearch", {"loss": "MIN"}, type="FIT"
    )
    write(BOWL, general={"seed": "0", "parallel_search": "no"}, hpo=odd | {"pipe_step": "searchpipestep"})
    assert [trial.hps for trial in run("odd").trials] == [trial.hps for trial in clean.trials]


@pytest.mark.parametrize("name", ["../up", "/abs", "a/b", "..", ".hidden", "", "a\nb", "x" * 300])
def test_names_cannot_leave_the_task_folder(name):
    write()
    assert any("--task-id" in problem for problem in problems(task_id=name))
    write(BOWL, **{name: search()})
    assert any("pipeline[0]" in problem for problem in problems())


def test_what_this_version_cannot_honour_is_refused():
    write(
        general={
            "quota": "affinity > 1",
            "cluster": {"slaves": ["a"]},
            "backend": "tensorflow",
        }
    )
    keys = [problem.split(": ")[2] for problem in problems()]
    assert sorted(keys) == ["general.backend", "general.cluster.master_ip", "general.quota"]
    write(general={"requires": ["no-such-distribution>=1"]})
    assert "pip install 'no-such-distribution>=1'" in problems(reads_data=True)[0]
    assert problems() == []


def test_set_and_flags_beat_the_file_and_pass_through_refs():
    write(
        "@trainer\ndef fit(trial, size: int = 0, tag: str = ''): return {'loss': size, 'tag': tag}",
        general={"seed": 1},
        hpo=search(size=1),
        again=train(ref="hpo.trainer"),
    )
    flags = ["--set", "hpo.trainer.size=1e1", "--set=hpo.trainer.tag=1.10", "--seed", "9"]
    assert vega_run(*flags, "--set", "hpo.search_space.hyperparameters[0].range=[2, 2]").returncode == 0
    assert json.loads(Path("tasks/t/output/again/performance_1.json").read_text()) == {"loss": 10, "tag": "1.10"}
    assert json.loads(Path("tasks/t/output/again/hps_1.json").read_text()) == {"x": 2}
    assert "seed: 9" in Path("tasks/t/output/pipeline.yml").read_text()
    assert "did you mean 'hpo'?" in problems(assignments=["hop.trainer.size=1"])[0]
    assert "expected dotted.key=value" in problems(assignments=["hpo.trainer.size"])[0]


def test_paths_with_tilde_spaces_and_accents(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_idx("mes données/é 1")
    for path in ("~/mes données/é 1", "./é 1", "mes données/é 1"):
        config = {"pipeline": ["s"], "s": digits(dataset={"type": "Mnist", "common": {"data_path": path}})}
        Path("mes données/p.json").write_text(json.dumps(config))
        assert problems("mes données/p.json", reads_data=True) == []


def test_check_reads_no_data_but_a_run_finds_a_later_steps_bad_path_first():
    write(hpo=search(), last=digits(dataset={"type": "Mnist", "common": {"data_path": "nowhere"}}))
    assert problems() == []
    with pytest.raises(vega.ConfigError, match=r"last\.dataset\.common\.data_path: there is no folder .*nowhere"):
        run()
    assert not Path("tasks").exists()


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (digits(desc=TINY | {"num_classes": 5}), "num_classes: is 5, but the data has 10 classes"),
        (digits(desc={"type": "ResNetGeneral"}), "does it lack a head?"),
        (digits(loss="MSELoss"), "got outputs [2, 10] for targets [2]"),
        (digits(loss={"params": {"weight": [1, 2]}}), "weight tensor should be defined"),
        (
            digits(dataset={"type": "Digits", "train": {"transforms": [{"type": "RandomCrop", "size": 32}]}}),
            "cannot cut 32",
        ),
        (
            digits(dataset={"type": "Digits", "train_portion": 0.0001}),
            "train_portion: 0.0001 leaves the train split empty",
        ),
        (digits(epochs=2, lr_scheduler={"type": "OneCycleLR", "params": {"total_steps": 9}}), "training takes 80"),
        (digits(lr_scheduler={"type": "OneCycleLR", "params": {"pct_start": 5}}), "pct_start"),
    ],
)
def test_shapes_are_checked_before_step_one(step, message):
    assert step_problems(step) == ""
    assert message in step_problems(step, reads_data=True)


def test_a_users_network_is_tried_on_real_data():
    vega.ClassFactory.register_cls(lambda: torch.nn.Conv2d(3, 10, 8), "network", "Colour")
    assert "to have 3 channels" in step_problems(digits(desc="Colour"), reads_data=True)


def test_a_misfit_in_part_of_a_space_only_warns():
    step = digits_search([{"key": "network.num_classes", "type": "ORDINAL", "range": [5, 10]}])
    assert step_problems(step, reads_data=True) == ""
    assert "some samples will fail" in step_problems(step, reads_data=True, severity="warning")


def test_weights_that_will_not_fit_a_later_steps_data():
    write_idx("idx")
    first = digits_search([{"key": "network.widths", "type": "ORDINAL", "range": [4]}])
    second = digits(dataset={"type": "Mnist", "data_path": "idx"})
    assert "fc.weight is [10, 256], not [10, 3136]" in step_problems(first, second, reads_data=True)
    assert step_problems(first, second | {"model": {"head": "fc"}}, reads_data=True) == ""
    assert (
        step_problems(first, second | {"pipe_step": {"type": "TrainPipeStep", "load_weights": False}}, reads_data=True)
        == ""
    )


@pytest.mark.parametrize("key", ["optimizer", "search_algorithm", "dataset"])
def test_settings_that_are_laid_over_a_bare_name_keep_it(key):
    step, whole = Node.of({key: "Named", "tag": "a"}), {key: {"type": "Named", "size": 1}, "tag": "a"}
    assert step.with_path(f"{key}.size", Node(1)).plain() == whole
    assert step.merged(Node.of({key: {"size": 1}})).plain() == whole
    assert step.merged(Node.of({key: "Other", "tag": {"b": 1}})).plain() == {key: "Other", "tag": {"b": 1}}


def test_a_warm_start_from_a_missing_step_is_refused():
    second = search()
    second["search_algorithm"]["warm_start"] = {"step": "nas9"}
    write(first=search(), second=second)
    assert "warm_start.step: is not an earlier step. Known: first" in problems()[0]


def test_whole_networks_may_be_searched():
    step = digits_search([{"key": "network", "type": "CATEGORY", "range": [TINY, {"type": "MLP"}]}])
    assert step_problems(step, strict=True) == ""
