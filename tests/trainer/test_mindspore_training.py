"""Trials and pipelines on real MindSpore, in one process."""

import io
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    TASK,
    TINY,
    command,
    digits,
    lines,
    one_trial,
    open_data,
    performance,
    problems,
    run,
    step_problems,
    trials,
    write,
)
from on_mindspore import MARKS, largest_difference, ms  # noqa: F401
from PIL import Image

import vega
from vega.datasets import mindrecord
from vega.datasets.loaders import make_loader
from vega.networks.weights import read_tensors

pytestmark = [*MARKS, pytest.mark.usefixtures("ms")]
SHORT = {"epochs": 2, "max_train_steps": 3, "lr_scheduler": "OneCycleLR"}
EAGER = {"backend": "mindspore", "execute_mode": "pynative"}


def weights(folder):
    return torch.load(f"{folder}/workers/step/1/model_1.pth")


def test_a_search_and_a_training_reach_95_percent_and_their_model_loads_everywhere(ms):  # noqa: F811
    done = command("vega-run", ROOT / "examples/mindspore.yml", "-t", "t", "--set", "search.search_algorithm.trials=2")
    assert done.returncode == 0, done.stdout + done.stderr
    (trained,) = trials(1)
    assert trained["performance"]["test_accuracy"] >= 0.95
    log = (TASK / f"logs/train_worker_{trained['id']}.log").read_text()
    assert re.search(r"epoch 10 step 40/40: loss [\d.]+, [\d.]+ ms a step", log)

    images, labels = make_loader(open_data({"type": "Digits"}).test, training=False).sample(100)
    module, exported = vega.load_model(TASK), TASK / f"output/train/model_{trained['id']}"
    scores = module(images).detach().numpy()
    assert (scores.argmax(1) == labels.numpy()).mean() > 0.9
    cell = vega.load_model(TASK, backend="mindspore")
    assert ms.load_param_into_net(cell, ms.load_checkpoint(f"{exported}.ckpt")) == ([], [])
    for network in (cell, ms.nn.GraphCell(ms.load(f"{exported}.mindir"))):
        assert np.abs(network(ms.Tensor(images.numpy())).asnumpy() - scores).max() < 1e-4
    assert largest_difference(read_tensors(exported.with_suffix(".ckpt")), module.state_dict()) == 0


def test_both_engines_go_on_from_torchs_weights_to_the_same_result():
    performance(digits(**SHORT), folder="first")
    settings = SHORT | {"optimizer": {"type": "SGD", "params": {"lr": 0.1}}, "grad_clip": 0.5, "grad_accumulation": 2}
    start = Path("first/workers/step/1/model_1.pth").absolute()
    theirs = performance(digits(**settings), folder="torch", weights=start)
    assert performance(digits(**settings, **EAGER), weights=start) == pytest.approx(theirs, abs=1e-5)
    assert (
        largest_difference(weights("here"), weights("torch"))
        < 1e-5
        < largest_difference(weights("here"), weights("first"))
    )


def test_a_trial_with_dropout_and_sunk_data_continues_exactly_but_only_on_its_own_engine():
    settings = SHORT | EAGER | {"epochs": 3, "mixup": 1, "keep_checkpoint_max": 2}
    plain, sunk = (digits(desc=TINY | {"dropout": 0.3}, dataset_sink_mode=on, **settings) for on in (False, True))
    unbroken = performance(plain, folder="unbroken")
    assert one_trial(sunk, pause_at=1)[0].paused
    assert "written by the mindspore back end" in one_trial(digits(desc=TINY | {"dropout": 0.3}), attempt=2)[0].error
    assert performance(sunk, attempt=2) == unbroken
    assert largest_difference(weights("here"), weights("unbroken")) == 0
    assert sorted(path.stem for path in Path("here").rglob("checkpoint_*")) == ["checkpoint_1", "checkpoint_2"]


def test_half_precision_stays_close_to_full():
    full = performance(digits(**SHORT, **EAGER), folder="full")
    for level in ("O2", "auto"):
        assert performance(digits(**SHORT, **EAGER, amp_level=level))["loss"] == pytest.approx(full["loss"], abs=1e-2)
        assert 0 < largest_difference(weights("here"), weights("full")) < 1e-2


OWN_CELL = """
from mindspore import nn, ops

@ClassFactory.register(ClassType.NETWORK)
class Own(nn.Cell):
    def __init__(self, num_classes, width=4):
        super().__init__()
        self.body = nn.SequentialCell(nn.Flatten(), nn.Dense(16, width), nn.BatchNorm1d(width), nn.ReLU())
        self.head = nn.Dense(width, num_classes)

    def construct(self, images):
        return self.head(self.body(images))

@ClassFactory.register(ClassType.LOSS)
def scaled(output, target, factor=1.0):
    return factor * ops.cross_entropy(output, target)

@ClassFactory.register(ClassType.CALLBACK)
class Watch(vega.Callback):
    def after_train_step(self, index, logs):
        log("steps", self.trainer.device, type(logs["train_batch"][0]).__module__, float(logs["loss"]))
"""


def write_records(ms, path, count=40, encoded=True):  # noqa: F811
    """The class sets the brightness. Returns the pixels."""
    Path(path).parent.mkdir(exist_ok=True, parents=True)
    pixels = np.random.default_rng(count).integers(0, 60, (count, 4, 4)) + np.arange(count)[:, None, None] % 2 * 150
    rows = []
    for number, image in enumerate(pixels.astype(np.uint8)):
        Image.fromarray(image).save(file := io.BytesIO(), "PNG")
        rows.append({"image": file.getvalue() if encoded else image.astype(np.float32), "label": number % 2})
    writer = ms.mindrecord.FileWriter(str(path), 2)
    stored = {"type": "bytes"} if encoded else {"type": "float32", "shape": [4, 4]}
    writer.add_schema({"image": stored, "label": {"type": "int32"}})
    writer.write_raw_data(rows)
    writer.commit()
    return torch.from_numpy(pixels)[:, None]


def test_a_users_cell_is_fine_tuned_on_mindrecord_from_a_mindspore_checkpoint(ms):  # noqa: F811
    write_records(ms, "data/train.mindrecord"), write_records(ms, "data/test.mindrecord", 10)
    data = {"type": "MindRecord", "data_path": "./data", "channels": 1, "batch_size": 8}
    loss = {"type": "scaled", "params": {"factor": 2.0}}
    step = digits(desc={"type": "Own"}, dataset=data, loss=loss, callbacks="Watch", calc_latency=True)
    step["model"] |= {"pretrained": "./old.ckpt", "freeze": True}
    write(OWN_CELL, {"backend": "mindspore"}, train=step)
    assert "needs `backend: mindspore`" in problems(overrides={"general.backend": "pytorch"})[0]
    old = vega.ClassFactory.get_cls("network", "Own")(num_classes=7)
    ms.save_checkpoint(ms.nn.TrainOneStepCell(old, ms.nn.Momentum(old.trainable_params(), 0.1, 0.9)), "old.ckpt")

    found = run().best.performance
    assert (found["parameters"], found["macs"]) == (17 * 4 + 8 + 5 * 2, 17 * 4 + 5 * 2)
    assert found["latency"] > 0
    assert [line.split()[:2] for line in lines("steps")] == [["CPU", "mindspore.common.tensor"]] * 4
    before, after = read_tensors(Path("old.ckpt")), read_tensors(TASK / "output/train/model_1.pth")
    assert [name for name in after if not torch.equal(before[name], after[name])] == ["head.weight", "head.bias"]
    assert np.array_equal(vega.load_model(TASK, backend="mindspore").head.bias.asnumpy(), after["head.bias"])
    with pytest.raises(vega.InputError, match="load it with backend='mindspore'"):
        vega.load_model(TASK)


@pytest.mark.parametrize("encoded", [True, False])
def test_mindrecord_gives_its_items_whether_held_or_not_and_names_mistakes(ms, monkeypatch, encoded):  # noqa: F811
    pixels = write_records(ms, "all.mindrecord", encoded=encoded)
    section = {"type": "MindRecord", "data_path": "all.mindrecord0", "channels": 1}
    for held in (2**30, 0):
        monkeypatch.setattr(mindrecord, "_HELD_BYTES", held)
        source = open_data(section).train.parts[0].source
        assert torch.equal(source.read(torch.tensor([39, 0, 21])).long(), pixels[[39, 0, 21]])
        assert (source.num_classes, source.labels.tolist()) == (2, [0, 1] * 20)
    assert "did you mean 'label'" in step_problems(digits(dataset=section | {"label": "lable"}), reads_data=True)
    Path("all.mindrecord0").write_bytes(b"damaged")
    assert "cannot be read as MindRecord" in step_problems(digits(dataset=section), reads_data=True)


def test_ascend_is_refused_before_any_work_where_there_is_none():
    write(general={"backend": "mindspore", "device_category": "NPU"}, train=digits())
    assert problems() == []
    (problem,) = problems(reads_data=True)
    assert "general.device_category: MindSpore finds no Ascend device" in problem


def test_errors_in_the_users_units_keep_their_digits():
    found = []
    for offset in (0, 1_700_000_000):
        Path(f"{offset}.csv").write_text("\n".join(["x,y", *(f"{x / 200},{offset + x / 2}" for x in range(200))]))
        dataset = {"type": "Table", "data_path": f"{offset}.csv", "target": "y", "task": "regression"}
        section = digits(desc={"type": "MLP", "widths": 4}, dataset=dataset, metric="mae", max_train_steps=1, **EAGER)
        found.append(performance(section, folder=str(offset))["test_mae"])
    assert found[1] == pytest.approx(found[0], rel=1e-5)


def test_a_cell_that_returns_a_dict_is_told_what_is_expected(ms):  # noqa: F811
    @vega.ClassFactory.register("network")
    class Named(ms.nn.Cell):
        def __init__(self):
            super().__init__()
            self.dense = ms.nn.Dense(64, 10)

        def construct(self, images):
            return {"logits": self.dense(images.reshape(-1, 64))}

    assert "return a tensor or a tuple" in step_problems(digits(desc="Named", **EAGER), reads_data=True)
