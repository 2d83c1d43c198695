"""What a network may take and return, and how losses and metrics read that."""

from collections import OrderedDict, namedtuple
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import digits, performance, step_problems
from sklearn import metrics as reference
from torch import nn

import vega
from vega.trainer import builtin_metrics

register = vega.ClassFactory.register_cls
WRAPPINGS = {
    "one key": lambda scores: {"scores": scores},
    "as Hugging Face": lambda scores: OrderedDict(loss=None, hidden=scores[:, :2], logits=scores),
    "as torchvision": lambda scores: {"aux": scores * 2, "out": scores},
    "an object": lambda scores: SimpleNamespace(logits=scores),
    "a list": lambda scores: [scores, scores * 2],
}


def returning(wrap, inputs=64, outputs=10):
    class Wrapped(nn.Linear):
        def __init__(self):
            super().__init__(inputs, outputs)

        def forward(self, images):
            return wrap(super().forward(images.flatten(1)))

    register(Wrapped, "network")
    return "Wrapped"


@pytest.mark.parametrize("wrap", WRAPPINGS.values(), ids=WRAPPINGS)
def test_wrapped_scores_train_as_bare_ones(wrap):
    options = {"max_train_steps": 2, "metric": ["accuracy", "log_loss"], "use_amp": "bf16"}
    bare = performance(digits(desc=returning(lambda scores: scores), **options), folder="bare")
    section = digits(desc=returning(wrap), **options)
    assert (step_problems(section, reads_data=True), performance(section)) == ("", bare)


def test_an_unclear_output_is_refused_with_what_is_expected():
    section = digits(desc=returning(lambda scores: {"a": scores, "b": scores}))
    message = step_problems(section, reads_data=True)
    assert "returns a dict with the keys ['a', 'b']; it must return a tensor" in message


def test_a_users_loss_gets_the_whole_output_in_floats_and_outside_autocast():
    seen = set()

    class Own(nn.CrossEntropyLoss):
        def forward(self, output, target):
            seen.add((output["scores"].dtype, torch.is_autocast_enabled("cpu")))
            return super().forward(output["scores"], target)

    register(Own, "trainer.loss")
    performance(digits(desc=returning(WRAPPINGS["one key"]), loss="Own", use_amp="bf16", max_train_steps=1))
    assert seen == {(torch.float32, False)}


Pair = namedtuple("Pair", "left right")


def test_a_named_tuple_reaches_the_network_with_its_names_and_as_floats():
    class Pairs(torch.utils.data.Dataset):
        def __len__(self):
            return 40

        def __getitem__(self, index):
            return Pair(np.full(2, index / 40), np.ones(2)), index % 2

    class Reader(nn.Linear):
        def __init__(self):
            super().__init__(2, 2)

        def forward(self, pair):
            return super().forward(pair.left - pair.right)

    register(Pairs, "dataset"), register(Reader, "network")
    found = performance(digits(desc="Reader", dataset="Pairs", metric="log_loss"), objectives={"macs": "min"})
    assert found["macs"] == 6


@pytest.mark.parametrize("wrap", [lambda values: values, WRAPPINGS["one key"]], ids=["bare", "dict"])
def test_errors_in_the_users_units_do_not_depend_on_the_targets_offset(wrap):
    found = []
    for offset in (0, 1_700_000_000):
        rows = (f"{x / 200},{offset + x / 2 + 0.25}" for x in range(200))
        Path(f"{offset}.csv").write_text("\n".join(["x,y", *rows]))
        dataset = {"type": "Table", "data_path": f"{offset}.csv", "target": "y", "task": "regression"}
        section = digits(desc=returning(wrap, 1, 1), dataset=dataset, metric=["mae", "mse", "r2score"])
        found.append(performance(section, folder=str(offset)))
    assert found[0]["test_mae"] > 1
    assert found[1] == pytest.approx(found[0], rel=1e-5)


def test_scikit_learns_metrics_do_without_a_class_that_the_split_lacks():
    torch.manual_seed(0)
    scores, labels = torch.randn(60, 4), torch.tensor([0, 1, 3] * 20)
    chances, classes = scores.double().softmax(1), [0, 1, 2, 3]

    def value(name, outputs=scores, targets=labels, **arguments):
        metric = builtin_metrics.SklearnMetrics(name, **arguments)
        metric(outputs, targets)
        return metric.summary()

    def mean_over_classes(function):
        return np.mean([function(labels == label, chances[:, label]) for label in (0, 1, 3)])

    assert value("log_loss") == pytest.approx(nn.functional.cross_entropy(scores, labels).item())
    assert value("top_k_accuracy_score", k=2) == (scores.topk(2).indices == labels[:, None]).sum().item() / 60
    assert value("roc_auc_score") == pytest.approx(mean_over_classes(reference.roc_auc_score))
    assert value("average_precision_score") == pytest.approx(mean_over_classes(reference.average_precision_score))
    assert value("roc_auc_score", multi_class="ovo") == pytest.approx(
        reference.roc_auc_score(labels, chances, multi_class="ovo", labels=classes)
    )
    assert value("hinge_loss") == pytest.approx(reference.hinge_loss(labels, scores, labels=classes))
    assert value("log_loss", torch.zeros(3, 1), torch.zeros(3).long()) == pytest.approx(np.log(2))
