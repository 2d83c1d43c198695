"""`vega.compress`, and the steps that it is made of, on a user's own module."""

import copy
import re
from pathlib import Path
from types import SimpleNamespace

import onnx
import onnxruntime
import pytest
import torch
from helpers import ROOT, command
from own_models import Net, accuracy, digits, parameters, trained
from torch import nn
from torch.utils.data import DataLoader

import vega

pytestmark = pytest.mark.usefixtures("inline")
SHORT = {"budget": "none", "quiet": True, "overrides": {"tune.trainer.epochs": 1, "prune.search_algorithm.trials": 3}}


def predictor(file):
    session = onnxruntime.InferenceSession(file)
    return lambda images: session.run(None, {"input": images.numpy()})[0]


def test_the_file_meets_the_limits_the_original_stays_and_the_module_loads_from_its_class():
    model, (train, val) = copy.deepcopy(trained()).train(), digits()
    limits = {"max_size": "30kB", "max_parameters": 30_000}
    result = vega.compress(model, DataLoader(train, 32, shuffle=True), val, task_id="t", **limits, **SHORT)
    assert 24_000 < result.size == result.onnx.stat().st_size <= 30_000
    assert type(result.model) is Net
    assert result.parameters == parameters(result.model) <= 30_000
    assert result.score == pytest.approx(accuracy(predictor(result.onnx)))
    assert min(result.score, accuracy(result.model)) > accuracy(trained()) - 0.04
    assert model.training
    assert all(value.equal(trained().state_dict()[name]) for name, value in model.state_dict().items())
    assert result.kept_layers == {"head": "it gives the network's output"}

    stages = result.curve["stage"].to_list()
    assert (stages[0], stages[-1], stages.count("pruned") > 2) == ("original", "shipped", True)
    assert result.curve["size"][:-1].is_sorted(descending=True)
    assert "<td>shipped</td>" in result._repr_html_()

    with pytest.raises(vega.InputError, match=re.escape("was the Python object <Net>; pass it again")):
        vega.load_model("tasks/t/export")
    images = val.tensors[0]
    for network in (Net, Net()):
        assert vega.load_model("tasks/t/export", network=network)(images).equal(result.model(images))
    again = vega.compress(model, DataLoader(train, 32), val, task_id="t", resume=True, **limits, **SHORT)
    assert again.model(images).equal(result.model(images))
    with pytest.raises(vega.InputError, match="network <Net> has changed"):
        vega.compress(Net(), DataLoader(train, 32), val, task_id="t", resume=True, **limits, **SHORT)


def test_a_network_that_only_needs_smaller_weights_is_not_cut_or_trained():
    result = vega.compress(trained(), *digits(), max_size="100kB", **SHORT)
    assert result.size < 100_000
    assert all(value.equal(trained().state_dict()[name]) for name, value in result.model.state_dict().items())


class Bag(nn.Module):
    """Takes and gives what a model of Hugging Face's does."""

    def __init__(self):
        super().__init__()
        self.words, self.hidden, self.head = nn.Embedding(40, 32), nn.Linear(32, 128), nn.Linear(128, 2)

    def forward(self, input_ids, attention_mask=None, labels=None):
        mean = (self.words(input_ids) * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)
        return SimpleNamespace(loss=None, logits=self.head(self.hidden(mean).relu()))


def padded(items):
    ids = nn.utils.rnn.pad_sequence([item["ids"] for item in items], batch_first=True)
    labels = torch.tensor([item["label"] for item in items])
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}


def hits(outputs, targets):
    return (outputs.argmax(1) == targets).float().mean()


def test_dicts_of_any_length_with_a_loss_and_a_metric_of_the_users():
    hits.objective = "MAX"
    items = [
        {"ids": torch.randint(1, 20, (3 + number % 9,)) + number % 2 * 20, "label": number % 2} for number in range(99)
    ]
    loader = DataLoader(items, 4, collate_fn=padded)
    result = vega.compress(Bag(), loader, loss=nn.functional.cross_entropy, metric=hits, **SHORT)
    assert (result.metric, result.parameters < 0.7 * parameters(Bag())) == ("hits", True)
    batch = padded([{"ids": torch.arange(1, 30), "label": 0}])
    feed = {name: batch[name].numpy() for name in ("input_ids", "attention_mask")}
    outputs = onnxruntime.InferenceSession(result.onnx).run(None, feed)[0]
    assert outputs == pytest.approx(result.model(**batch).logits.detach().numpy(), abs=0.02)


class Broken(Net):
    def forward(self, images):
        return self.head(images)  # the line to blame


class Branching(Net):
    def forward(self, images):
        return super().forward(images) + len(set(images.flatten().tolist()))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (Broken(), {}, rf"fails on the training data: RuntimeError.*\(at {re.escape(__file__)}:\d+\)"),
        pytest.param(Branching(), {}, r"(?s)cannot be exported to ONNX.*test_compress\.py:\d+", marks=pytest.mark.slow),
        (Net(), {"max_parameters": 100}, r"at the least, the network has [\d,]+ parameters, where the limit is 100"),
        (Net(), {"max_size": "much"}, "max_size: 'much' is not a size"),
        ("resnet18", {}, "must be a torch.nn.Module"),
    ],
)
def test_a_mistake_is_reported_before_any_work(model, options, message):
    with pytest.raises(vega.InputError, match=message):
        vega.compress(model, *digits(), **options, **SHORT)
    assert not Path("tasks").exists()


@pytest.mark.parametrize("network", ["own", "built-in"])
def test_searched_bit_widths_are_stored_as_such_and_measured(network):
    train, val = digits()
    desc = trained() if network == "own" else {"type": "ConvNet", "stages": 2, "widths": 32, "head": "flatten"}
    first = {"dataset": {"train": train, "val": val, "test_portion": 0}, "model": {"model_desc": desc}}
    algorithm = {"type": "QuantEA", "bits": [4, 8], "input_bits": [32], "mean_bits": 4.5, "trials": 2}
    pipeline = {
        "pipeline": ["train", "bits", "export"],
        "train": first | {"pipe_step": "FullyTrainPipeStep"},
        "bits": {
            "pipe_step": "SearchPipeStep",
            "search_algorithm": algorithm | {"constraints": "file_bytes < 1e6 and file_latency < 1000"},
            "dataset": {"ref": "train.dataset"},
            "trainer": {"with_train": False},
        },
        "export": {"pipe_step": {"type": "ExportPipeStep", "ship": True}},
    }
    best = vega.run(pipeline, task_id="t", quiet=True).best.performance
    file = Path("tasks/t/export/model.onnx")
    types = {tensor.data_type for tensor in onnx.load(file).graph.initializer}
    assert onnx.TensorProto.INT4 in types
    assert best["weight_bits"] <= 4.5
    assert best["weight_bits"] * best["parameters"] / 8.2 < best["file_bytes"] < best["parameters"] * 0.7
    assert best["file_bytes"] < file.stat().st_size < best["file_bytes"] + 4000
    assert accuracy(predictor(file)) == pytest.approx(best["accuracy"], abs=0.005)
    assert best["accuracy"] > 0.7


@pytest.mark.slow
def test_a_file_prunes_a_plug_ins_network_twice_and_a_new_process_predicts_with_it():
    Path("net.py").write_text(
        f"import sys; sys.path.append({str(ROOT / 'tests')!r})\n"
        "import own_models, vega\nvega.ClassFactory.register_cls(own_models.Net, 'network')"
    )
    pruning = {"pipe_step": "SearchPipeStep", "dataset": "Digits"}
    pipeline = {
        "general": {"plugins": ["net.py"]},
        "pipeline": ["train", "front", "again"],
        "train": {"pipe_step": "FullyTrainPipeStep", "dataset": "Digits", "model": {"model_desc": "Net"}},
        "front": pruning | {"search_algorithm": {"type": "PruneEA", "trials": 2}},
        "again": pruning | {"search_algorithm": {"type": "PruneEA", "trials": 2, "macs_ratio": 0.6}},
    }
    result = vega.run(pipeline, task_id="t", quiet=True)
    front = result.steps["front"].models
    assert len(front) > 1
    assert 0.4 < result.best.performance["macs"] / front[0].performance["macs"] < 0.61
    assert parameters(vega.load_model("tasks/t")) == result.best.performance["parameters"]
    assert command("vega", "export", "tasks/t", "--plugin", "net.py", "--form", "int8").returncode == 0
