"""A search begins with the settings that its step has anyway."""

import pytest
from helpers import digits, digits_search, run, write

from vega.config.node import Node
from vega.search.parameters import Choice
from vega.search.space import Space
from vega.steps.own_settings import own_settings

DESC = {"type": "ConvNet", "widths": [8, 24]}
DATASET = {"type": "Digits", "batch_size": 16, "train": {"transforms": [{"type": "RandomCrop", "padding": 3}]}}
STEP = Node.of(digits(desc=DESC, dataset=DATASET, epochs=7, optimizer={"type": "AdamW", "params": {"lr": 0.02}}))


def own(key, *choices, step=STEP, inherited=None):
    return own_settings(step, inherited or {}, Space({key: Choice(list(choices))}))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("network.widths.1", 24),
        ("network.block", "plain"),
        ("trainer.epochs", 7),
        ("trainer.grad_accumulation", 1),
        ("trainer.optimizer.type", "AdamW"),
        ("trainer.optimizer.params.lr", 0.02),
        ("trainer.optimizer.params.weight_decay", 0.01),
        ("dataset.batch_size", 16),
        ("dataset.train.batch_size", 16),
        ("dataset.transforms.0.padding", 3),
    ],
)
def test_a_value_is_the_written_one_or_the_default(key, value):
    assert own(key, "other", value) == {key: value}
    assert own(key, "other") == {}
    assert own(key, "other", value, inherited={key: "other"}) == {key: "other"}


@pytest.mark.parametrize("name", ["Trainer", "trainer"])
def test_the_trainer_has_its_defaults_in_any_letter_case(name):
    step = Node.of({"trainer": {"type": name}})
    assert own("trainer.grad_accumulation", 2, 1, step=step) == {"trainer.grad_accumulation": 1}


def test_what_has_no_value_is_left_out():
    assert own("x", 1) == own("network.widths.2", 8, 24) == own("trainer.nothing.at.all", 1) == {}
    assert own("trainer.grad_accumulation", 1, step=Node.of({"trainer": {"type": "fit"}})) == {}


@pytest.mark.usefixtures("inline")
def test_the_first_trial_has_them_unless_the_quota_forbids_it(capsys):
    space = [
        {"key": "trainer.optimizer.params.lr", "type": "FLOAT_EXP", "range": [1e-5, 1]},
        {"key": "network.widths", "type": "INT", "range": [1, 5]},
    ]
    write(hpo=digits_search(space, max_train_steps=1) | {"search_algorithm": {"trials": 2}})
    first = run().trials[0]
    assert first.hps == {"trainer.optimizer.params.lr": 0.001, "network.widths": 4}
    limited = run("limited", overrides={"general.quota": f"parameters < {first.performance['parameters']}"})
    assert [trial.hps["network.widths"] < 4 for trial in limited.trials] == [True, True]
    assert "left out" not in "".join(capsys.readouterr())
