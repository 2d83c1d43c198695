"""Python objects in the place of registered names."""

import threading
from collections import namedtuple
from pathlib import Path

import pytest
import torch
from helpers import command
from own_models import Net, accuracy, digits, trained
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset, WeightedRandomSampler

import vega
from vega.datasets.given import given_data
from vega.networks.assembly import call
from vega.registry.factory import user_entries
from vega.trainer.batches import split_batch

NUMBERED = TensorDataset(torch.arange(20.0)[:, None], torch.arange(20) % 2)


def run(task_id="t", **step):
    return vega.run({"pipeline": ["s"], "s": {"pipe_step": "FullyTrainPipeStep", **step}}, task_id=task_id, quiet=True)


def numbers(items):
    return [int(items[index][0]) for index in range(len(items))]


def test_loaders_that_share_a_data_set_keep_their_samplers_items():
    loaders = (DataLoader(NUMBERED, 4, sampler=SubsetRandomSampler(part)) for part in (range(15), range(15, 20)))
    data, keys = given_data(dict(zip(("train", "val"), loaders, strict=True)))
    assert (numbers(data("train")), numbers(data("val"))) == (list(range(15)), list(range(15, 20)))
    assert keys["train"]["batch_size"] == 4


def test_a_weighted_sampler_draws_by_its_weights_but_never_where_items_are_held_out():
    loader = DataLoader(NUMBERED, 4, sampler=WeightedRandomSampler([0] * 18 + [1, 1], 20))
    assert set(numbers(given_data({"train": loader, "val": NUMBERED})[0]("train"))) == {18, 19}
    assert numbers(given_data({"train": loader})[0]("train")) == list(range(20))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(NUMBERED)


@pytest.mark.parametrize(
    "given", [Stream(), DataLoader(Stream(), 3), iter(DataLoader(NUMBERED, 3)), NUMBERED.tensors, list(NUMBERED)]
)
def test_other_kinds_of_data_give_the_same_items(given):
    assert numbers(given_data({"train": given})[0]("train")) == list(range(20))


class Two(nn.Module):
    def forward(self, first, second=None):
        return first + 10 * second


def test_a_batch_reaches_forward_in_the_way_that_it_takes_it():
    one, label = torch.ones(2), torch.zeros(2)
    cases = [
        (Two(), (one, 2 * one, label), 21),
        (Two(), {"second": one, "first": 2 * one, "path": ["a", "b"], "labels": label}, 12),
        (nn.Identity(), {"image": one, "path": ["a", "b"], "label": label}, 1),
        (nn.Identity(), namedtuple("Item", "label image")(label, one), 1),
    ]
    for module, batch, wanted in cases:
        inputs, target = split_batch(batch)
        assert (call(module, inputs).tolist(), target is label) == ([wanted] * 2, True)


@pytest.mark.usefixtures("inline")
def test_a_search_chooses_among_objects_and_lets_go_of_them():
    def error_rate(outputs, targets):
        return (outputs.argmax(1) != targets).float().mean()

    def small(num_classes, width=16):
        return nn.Sequential(nn.Flatten(), nn.Linear(64, width), nn.ReLU(), nn.Linear(width, num_classes))

    train, val = digits()
    result = run(
        pipe_step="SearchPipeStep",
        search_algorithm="GridSearch",
        search_space={
            "network.width": vega.Choice([32]),
            "trainer.optimizer.type": vega.Choice([torch.optim.SGD, torch.optim.Adam]),
        },
        dataset={"train": DataLoader(train, 16), "val": val},
        model=small,
        trainer={"epochs": 3, "loss": nn.CrossEntropyLoss(label_smoothing=0.1), "metric": error_rate},
    )
    assert result.best_hps["trainer.optimizer.type"] == "<Adam>"
    assert result.best_value == pytest.approx(1 - accuracy(vega.load_model("tasks/t")))
    assert result.best_value < 0.5
    assert list(user_entries()[0]) == [("network", "<small>")]


class Bytes(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = trained()

    def forward(self, images):
        return self.net(images / 16)


@pytest.mark.usefixtures("inline")
def test_a_module_brings_its_weights_and_gets_bytes_as_bytes():
    train, val = (((images * 16).byte(), labels) for images, labels in (each.tensors for each in digits()))
    result = run(pipe_step="BenchmarkPipeStep", dataset={"train": train, "val": val}, model=Bytes())
    assert result.best_value == pytest.approx(accuracy(trained()))


def test_an_object_that_cannot_be_used_is_refused_with_its_place():
    with pytest.raises(
        vega.InputError, match=r"s\.trainer\.optimizer: each trial builds its own, so give the class SGD"
    ):
        run(dataset=NUMBERED, model=Net, trainer={"optimizer": torch.optim.SGD(Net().parameters())})
    (locked := Net()).lock = threading.Lock()
    with pytest.raises(vega.InputError, match=r"s\.model\.model_desc: <Net> cannot be copied"):
        run(dataset=NUMBERED, model=locked)
    with pytest.raises(vega.InputError, match=r"s\.dataset: `train` is missing"):
        run(dataset={"val": NUMBERED}, model=Net)


SCRIPT = """
import os, torch, vega

class Rows(torch.utils.data.Dataset):
    def __len__(self): return 64
    def __getitem__(self, index): return {"row": torch.tensor([index % 2 - 0.5]) * SCALE, "label": index % 2}

class Line(torch.nn.Linear):
    def __init__(self): super().__init__(1, 2)

SCALE = 4
step = {
    "pipe_step": "SearchPipeStep",
    "search_algorithm": {"type": "RandomSearch", "trials": 4},
    "search_space": {"trainer.optimizer.params.lr": vega.Float(0.1, 0.2)},
    "dataset": torch.utils.data.DataLoader(Rows(), 4),
    "model": Line(),
    "trainer": {"epochs": 2, "loss": lambda output, target: torch.nn.functional.cross_entropy(output, target)},
}
result = vega.run({"pipeline": ["s"], "s": step}, workers=2, quiet=True)
print(result.best_value, len({trial.worker for trial in result.trials}))
"""


@pytest.mark.slow
def test_a_scripts_objects_reach_two_workers():
    Path("script.py").write_text(SCRIPT)
    done = command("python", "script.py")
    assert done.stdout.split() == ["1.0", "2"], done.stderr
