"""Exports, and predictions from them and from tasks."""

import csv
import io
import itertools
import json
import shutil
from collections import UserDict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import (
    TINY,
    click_rows,
    command,
    digits,
    digits_search,
    needs,
    one_trial,
    open_data,
    run,
    step_problems,
    write,
    write_images,
)
from PIL import Image

import vega
from vega.cli import using
from vega.config.node import Node
from vega.datasets.loaders import make_loader
from vega.datasets.published import FashionMnist
from vega.inference import export_validation
from vega.inference.best_model import BestModel
from vega.inference.export import export_model
from vega.inference.export_folder import ExportSettings
from vega.inference.stored_model import locate
from vega.models.network import Network
from vega.pipeline.stored_task import export_from_task

EXPORT = {"pipe_step": {"type": "ExportPipeStep"}}
FAST = {"optimizer": {"type": "AdamW", "params": {"lr": 0.02}}}
CROPS = [
    {"type": "RandomResizedCrop", "size": 12},
    "RandomHorizontalFlip",
    {"type": "Normalize", "mean": 0.4, "std": 0.3},
]
PHOTOS = {"type": "ClassificationDataset", "data_path": "photos", "batch_size": 8, "transforms": CROPS}
NETWORKS = """
import torch

@ClassFactory.register(ClassType.NETWORK)
class Mine(torch.nn.Module):
    def __init__(self, num_classes, input_shape, trick=None):
        super().__init__()
        self.fc, self.trick = torch.nn.Linear(torch.Size(input_shape).numel(), num_classes), trick

    def forward(self, x):
        scores = self.fc(x.flatten(1))
        return scores * 2 if self.trick == "reads a value" and x.abs().sum().item() > 500 else scores

@ClassFactory.register(ClassType.TRANSFORM, "Grayscale")  # a built-in one's name
def invert(image, top=255):
    return image.point(lambda value: top - value)
"""


def trained(section, name="model"):
    """Train in this process, and return the model."""
    ending, _ = one_trial(section, folder=name, desc=section["model"]["model_desc"])
    assert hasattr(ending, "performance"), ending.traceback or ending.error
    desc, weights = section["model"]["model_desc"], Path(name, "workers/step/1/model_1.pth").absolute()
    return vega.Model(id=1, desc=desc, weights=weights, performance=ending.performance, fitted_to=ending.fitted_to)


def exported(section, folder="out", **settings):
    return export_model(trained(section), Node.of(section), Path(folder), ExportSettings(**settings))


def as_evaluated(dataset, source):
    """What the model gives for the test split's items, as the trainer loads them."""
    split = open_data(dataset).test
    inputs = torch.cat([batch[0] for batch in make_loader(split, training=False)])
    with torch.no_grad():
        return list(split.parts[0].indices), vega.load_model(source)(inputs)


def write_table(name="t.csv", rows=120):
    rng = np.random.default_rng(0)
    lines = [["size", "day", "colour", "kind", "price"]]
    for size, day, colour in zip(
        rng.normal(size=rows), rng.integers(1, 28, rows), rng.integers(0, 3, rows), strict=True
    ):
        kind = "=big" if size > 0 else "-1"
        lines.append(
            [f"{size:.2f}", f"{day}/01/2024", ["red", "Blue", "none yet"][colour], kind, f"{50 + 9 * size:.1f}"]
        )
    Path(name).write_text("".join(",".join(line) + "\n" for line in lines))
    return {"type": "Table", "data_path": name, "date_format": "%d/%m/%Y", "missing": ["none yet"]}


def odd_inputs(collate, forward):
    """Return a step whose data set batches its inputs by `collate`, for a network that reads them by `forward`."""

    @vega.ClassFactory.register("dataset")
    class Odd(torch.utils.data.Dataset):
        def __len__(self):
            return 40

        def __getitem__(self, index):
            return torch.arange(4) * index / 100, index % 2

        def collate_fn(self, items):
            inputs, targets = torch.utils.data.default_collate(items)
            return collate(inputs), targets

    @vega.ClassFactory.register("network")
    class Reader(torch.nn.Linear):
        def __init__(self):
            super().__init__(4, 2)

        def forward(self, x, **others):
            return forward(super().forward, x, **others)

    return digits(desc={"type": "Reader"}, dataset={"type": "Odd"}, max_train_steps=1)


@pytest.mark.parametrize(
    ("collate", "forward"),
    [
        (lambda x: UserDict(x=x, shift=x * 2), lambda layer, x, shift: layer(x + shift)),
        (lambda x: (x, x * 2), lambda layer, x: layer(x[0] + x[1])),
        (lambda x: x.half(), lambda layer, x: layer(x.float()).half()),
    ],
    ids=["mapping", "tuple", "half"],
)
def test_a_network_with_unusual_inputs_is_exported(collate, forward):
    files = exported(odd_inputs(collate, forward)).card["files"]
    assert files["model.onnx"]["largest_difference"] < 1e-3
    assert files["model.onnx"]["metrics"] == files["model.safetensors"]["metrics"]


@pytest.mark.parametrize(
    ("collate", "kind"),
    [(lambda x: x.bfloat16(), "tensor of torch.bfloat16"), (lambda x: {"x": x, "words": ["a"] * len(x)}, "list")],
    ids=["bfloat16", "text"],
)
def test_inputs_that_onnx_cannot_take_still_allow_an_export_of_the_weights(collate, kind):
    section = odd_inputs(collate, lambda layer, x, words=None: layer(x.float()))
    assert list(exported(section, onnx=False).card["files"]) == ["model.safetensors"]
    with pytest.raises(vega.RunFailed, match=f"ONNX takes tensors.* is a {kind}"):
        exported(section)


def test_images_are_prepared_as_the_test_split_was_by_every_form_of_an_export():
    write_images("photos")
    export = exported(digits(dataset=PHOTOS, epochs=3, **FAST), int8=True)
    rows, scores = as_evaluated(PHOTOS, "out")
    names = sorted(str(path) for path in Path("photos").rglob("*.png"))
    Path("alone").mkdir()
    for source, closeness in [
        ("out", 1e-5),
        ("out/model.safetensors", 1e-5),
        (shutil.copy("out/model.onnx", "alone/copy.onnx"), 1e-5),
        ("out/model.int8.onnx", 0.1),
    ]:
        found = vega.predict(source, "photos", every_class=True)
        assert found.columns == [
            "input",
            "prediction",
            "probability",
            *(f"probability_{c}" for c in ("blue", "green", "red")),
        ]
        assert found["input"].to_list() == names
        assert found["prediction"].to_list() == [Path(name).parent.name for name in names]
        assert found[rows, 3:].to_numpy() == pytest.approx(scores.softmax(1).numpy(), abs=closeness)
    session = onnxruntime.InferenceSession("out/model.onnx")
    assert [session.run(None, {"input": np.zeros((n, 3, 12, 12), "f")})[0].shape for n in (1, 7)] == [(1, 3), (7, 3)]
    for name, figures in export.card["files"].items():
        assert (figures["bytes"], figures["metrics"]["accuracy"]) == (Path("out", name).stat().st_size, 1)
        assert figures["latency"] > 0
    assert export.card["files"]["model.onnx"]["largest_difference"] < 1e-4


@pytest.mark.parametrize(
    "desc",
    [
        {"type": "ConvNet", "stages": 2, "widths": 4, "block": "inverted", "activation": "hardswish", "dropout": 0.2},
        {"type": "RegNet", "depth": 2, "w0": 8, "wa": 8, "wm": 2, "group_width": 8, "se_ratio": 0.25},
        {"type": "DartsNetwork", "init_channels": 4, "cells": {"modules": ["normal", "reduce"]}},
        {"type": "NasBench201Network", "width": 4, "cells": 1, "stages": 2},
        TINY | {"nbit_w_list": [4, 4], "nbit_a_list": [8, 4]},
    ],
    ids=lambda desc: desc["type"],
)
def test_built_in_networks_export(desc):
    files = exported(digits(desc=desc, max_train_steps=3)).card["files"]
    assert files["model.onnx"]["same_class"] > 0.98


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_new_rows_are_read_by_the_training_tables_columns_however_they_are_saved(task):
    dataset = write_table() | {"task": task, "target": "kind" if task == "classification" else "price"}
    exported(
        digits(desc={"type": "MLP", "widths": 8}, dataset=dataset, epochs=20, **FAST), int8=True, int8_tolerance=0.2
    )
    rows, outputs = as_evaluated(dataset, "out")
    clean, table = vega.predict("out", "t.csv"), list(csv.DictReader(Path("t.csv").read_text().splitlines()))
    assert clean["input"].to_list() == list(range(1, 121))
    if task == "regression":
        assert np.median(abs(clean["prediction"].to_numpy() - [float(row["price"]) for row in table])) < 1.5
        assert clean["probability"].null_count() == 120
    else:
        assert clean[rows]["probability"].to_list() == pytest.approx(outputs.softmax(1).amax(1).tolist(), abs=1e-5)
        assert np.mean(clean["prediction"].to_numpy() == [row["kind"] for row in table]) > 0.9
        using.predict(Path("out"), [Path("t.csv")], Path("p.csv"), False, [])
        assert {row[1] for row in csv.reader(Path("p.csv").read_text().splitlines())} == {"prediction", "'=big", "-1"}
    kept = [name for name in reversed(table[0]) if name != dataset["target"]]
    lines = ["New rows", ";".join(["note", *map(str.upper, kept)]), ""]
    lines += [";".join(["x", *(row[name].replace(".", ",").upper() for name in kept)]) for row in table]
    Path("new.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    assert vega.predict("out", "new.csv").equals(clean)
    Path("new.csv").write_text("\n".join(lines).replace("DAY", "DAYS"))
    with pytest.raises(vega.InputError, match=r"new\.csv has no column 'day'; did you mean 'DAYS'"):
        vega.predict("out", "new.csv")


def test_a_model_of_one_column_takes_a_file_of_that_column_or_one_with_its_own_separator():
    dataset = write_table() | {"target": "kind", "ignore": ["day", "colour", "price"], "separator": ":"}
    Path("t.csv").write_text(Path("t.csv").read_text().replace(",", ":"))
    exported(digits(desc={"type": "MLP", "widths": 8}, dataset=dataset, epochs=20, **FAST), onnx=False)
    Path("new.csv").write_text("Size\n2.5\n-2.5\n")
    assert vega.predict("out", "new.csv")["prediction"].to_list() == ["=big", "-1"]
    assert len(vega.predict("out", "t.csv")) == 120


def test_a_click_log_is_read_with_or_without_its_labels():
    rows, dataset = click_rows(300), {"type": "Criteo", "data_path": "clicks.txt", "buckets": 50}
    Path("clicks.txt").write_text("".join("\t".join(row) + "\n" for row in rows))
    Path("new.txt").write_text("".join("\t".join(row[1:]) + "\n" for row in rows))
    exported(digits(desc={"type": "WideDeep", "widths": 8}, dataset=dataset))
    tested, scores = as_evaluated(dataset, "out")
    found = vega.predict("out", "new.txt", every_class=True)
    assert found[tested]["probability_1"].to_list() == pytest.approx(scores.softmax(1)[:, 1].tolist(), abs=1e-5)
    assert found.equals(vega.predict("out", "clicks.txt", every_class=True))


def test_what_cannot_be_used_is_named_and_nothing_is_written():
    write_images("photos", 10)
    exported(digits(dataset=PHOTOS), onnx=False)
    Path("photos/red/broken.png").write_text("no")
    Path("empty").mkdir()
    np.save("wrong.npy", np.zeros((2, 5), "f"))
    for source, given, message in [
        ("out", "photos", r"broken\.png: it is not an image"),
        ("out", "empty", "empty holds no images"),
        ("out", "nowhere", "nowhere does not exist"),
        ("out", "wrong.npy", r"takes items of \[3, 12, 12\]"),
        ("empty", "photos", "holds no desc_N.json"),
    ]:
        with pytest.raises(vega.InputError, match=message):
            using.predict(Path(source), [Path(given)], Path("p.csv"), False, [])
    assert not Path("p.csv").exists()
    with pytest.raises(vega.InputError, match="is read by this command"):
        using.predict(Path("out"), [Path("wrong.npy")], Path("wrong.npy"), False, [])
    whole = Path("out/model.json").read_text()
    for damage, message in [
        (lambda card: card["desc"].pop("type"), r"model\.json: desc: the key 'type' is missing"),
        (lambda card: card["fitted_to"]["preprocessing"].pop("rows"), r"model\.json: .*the key 'rows' is missing"),
        (lambda card: card["fitted_to"]["preprocessing"].pop("transforms"), "the key 'transforms' is missing"),
        (lambda card: card.pop("fitted_to"), "the key 'fitted_to' is missing"),
        (lambda card: card.update(format=2), "newer vega-nas"),
        (lambda card: card.update(format="1"), "must be a whole number"),
    ]:
        damage(card := json.loads(whole))
        Path("out/model.json").write_text(json.dumps(card))
        with pytest.raises(vega.InputError, match=message):
            vega.predict("out", "photos/blue")
    Path("out/model.json").write_text(whole.replace("\n", "\r\n"), encoding="utf-8-sig")
    np.save("ready.npy", np.zeros((2, 3, 12, 12)))
    assert len(vega.predict("out", "photos/blue")) + len(vega.predict("out", "ready.npy")) == 12


def test_int8_that_loses_too_much_fails_and_leaves_the_earlier_export():
    section = digits(epochs=2, metric="log_loss", **FAST)
    exported(section, onnx=False)
    weights = torch.load((model := trained(section)).weights)
    weights["stage1.blocks.0.bn.bias"][0], weights["fc.weight"][:, :64] = (
        1e5,
        0,
    )  # an idle channel takes the whole range
    torch.save(weights, model.weights)
    with pytest.raises(vega.RunFailed, match=r"int8 form: log_loss goes from .* on 144 items"):
        export_model(model, Node.of(section), Path("out"), ExportSettings(int8=True))
    assert sorted(path.name for path in Path().glob("*out*/*")) == ["model.json", "model.safetensors"]


def test_mistakes_in_an_export_step_are_found_beforehand():
    def export(**settings):
        return {"pipe_step": {"type": "ExportPipeStep", **settings}}

    assert step_problems(digits(), export(int8=True, models="all"), reads_data=True, strict=True) == ""
    assert "has nothing to export" in step_problems(export())
    assert "did you mean 'int8'" in step_problems(digits(), export(int_8=True))
    assert "needs that too" in step_problems(digits(), export(int8=True, onnx=False))
    unsaved = digits_search([{"key": "network.widths", "type": "INT", "range": [2, 4]}], save_checkpoint=False)
    assert "hands on no weights" in step_problems(unsaved, export())
    assert "needs that too" in step_problems(digits(), export(end_to_end=True, onnx=False))


def test_only_a_module_that_cannot_be_traced_needs_the_extra(monkeypatch):
    monkeypatch.setattr("vega.lazy.is_installed", lambda module: module != "onnxscript")
    section = odd_inputs(lambda x: x, lambda layer, x: layer(x) * (2 if x.sum().item() > 0.5 else 1))
    with pytest.raises(vega.RunFailed, match=r"by torch.export: .*pip install 'vega-nas\[onnx\]'"):
        exported(section)


@pytest.mark.slow
@pytest.mark.usefixtures("inline")
def test_a_mismatch_fails_the_step_and_its_settings_can_then_change():
    write(NETWORKS, train=digits(desc={"type": "Mine", "trick": "reads a value"}, max_train_steps=1), export=EXPORT)
    with pytest.raises(vega.RunFailed, match=r"(?s)step 'export' failed.*by tracing: outputs differ by"):
        run()
    assert not list(Path("tasks/t/output").rglob("*.onnx"))
    run(resume=True, overrides={"export.pipe_step.onnx": False})
    assert Path("tasks/t/output/export/model/model.safetensors").is_file()


@pytest.mark.slow
def test_a_users_own_parts_and_data_that_has_moved():
    write_images("photos")
    dataset = PHOTOS | {"transforms": [{"type": "Resize", "size": [8, 8]}, {"type": "Grayscale", "top": 250}]}
    write(NETWORKS, train=digits(desc={"type": "Mine"}, dataset=dataset, epochs=10, **FAST))
    run()
    Path("elsewhere").mkdir()
    export_from_task(Path("tasks/t"), None, ExportSettings(onnx=False))
    Path("photos").rename("moved")
    lost = command("vega", "export", "../tasks/t", "--plugin=../plugin.py", cwd="elsewhere")
    assert (lost.returncode, "say where with --data" in lost.stderr) == (2, True)
    done = command(
        "vega", "export", "../tasks/t", "--plugin=../plugin.py", "--data=../moved", "-o", "out", cwd="elsewhere"
    )
    assert "model.onnx" in done.stdout, done.stderr
    from_task = command("vega", "predict", "tasks/t", "moved/red", "--plugin=plugin.py").stdout
    assert [row["prediction"] for row in csv.DictReader(io.StringIO(from_task))] == ["red"] * 20
    Path("plugin.py").unlink()
    unasked = command("vega", "predict", "elsewhere/out", "moved/red")
    assert unasked.returncode == 2
    assert "'Grayscale' is not built in" in unasked.stderr
    assert unasked.stderr.endswith("add --plugin elsewhere/out/plugins/plugin.py\n")
    asked = command("vega", "predict", "elsewhere/out", "moved/red", *unasked.stderr.split()[-2:]).stdout
    assert [line.split(",")[:2] for line in asked.split()] == [line.split(",")[:2] for line in from_task.split()]
    Path("theirs").mkdir()
    Path("theirs/model.json").write_text("{}")
    for folder in ("moved", "theirs"):
        with pytest.raises(vega.InputError, match="holds something other than an export"):
            export_from_task(Path("tasks/t"), Path(folder), ExportSettings())


@pytest.mark.slow
@pytest.mark.usefixtures("inline")
def test_each_folder_stands_for_its_own_steps_choice():
    sweep = {"pipe_step": {"type": "SweepPipeStep", "matrix": {"dataset": ["Digits"], "trainer.epochs": [3, 1]}}}
    sweep |= {"model": {"model_desc": TINY}, "trainer": {"metric": "mine"}}
    code = """
    from vega.trainer.builtin_metrics import LogLoss

    @ClassFactory.register(ClassType.METRIC)
    class mine(LogLoss):
        objective = "MAX"
    """
    export = {
        "pipe_step": {"type": "ExportPipeStep", "models_folder": "{local_base_path}/output/sweep", "models": "all"}
    }
    write(code, sweep=sweep, again=digits(max_train_steps=1), export=export)
    assert run().best.id == 2  # though the other has the lower loss
    assert locate(Path("tasks/t/output/sweep")).model.id == 2
    assert [locate(Path("tasks/t/output/export", name)).model.id for name in ("", "model-2")] == [2, 1]
    with vega.ReportServer("tasks/t") as reports:
        assert (BestModel.of(reports).step.name, BestModel.of(reports).export.folder.name) == ("sweep", "model")


@pytest.mark.slow
@pytest.mark.lengthy
def test_fashion_mnist_saved_as_pictures_gives_the_recorded_test_accuracy():
    needs(Path(FashionMnist.installed_in[0]).is_dir(), "Debian's dataset-fashion-mnist")
    steps = {"max_train_steps": 60, "max_valid_steps": 2, "use_amp": "auto"}
    write("", train=digits(dataset={"type": "FashionMnist"}, **steps, **FAST), export=EXPORT)
    recorded = run().best.performance["test_accuracy"]
    images, labels = FashionMnist().read("test")
    Path("png").mkdir()
    for number, image in enumerate(images):
        Image.fromarray(image[0]).save(f"png/{number:05}.png")
    truth = np.array(FashionMnist().class_names())[labels]
    assert (recorded > 0.7, truth[0]) == (True, "Ankle boot")
    for source in ("tasks/t", "tasks/t/output/export/model/model.onnx"):
        assert command("vega", "predict", source, "png", "-o", "p.csv").stdout == "Wrote 10,000 predictions to p.csv\n"
        found = [row["prediction"] for row in csv.DictReader(Path("p.csv").read_text().splitlines())]
        assert np.mean(truth == found) == pytest.approx(recorded, abs=1.5e-4)  # a tie may go either way


@pytest.mark.usefixtures("inline")
def test_a_task_is_exported_with_the_preparation_of_data_that_it_ran_with():
    write_images("photos/train", 10)
    shutil.copytree("photos/train/red", "photos/samples")  # a layout that only the first version takes
    write("", {"data_preparation": 1}, train=digits(dataset=PHOTOS))
    run()
    assert export_from_task(Path("tasks/t"), None, ExportSettings(onnx=False)).card["checked_on"] == 3


@pytest.mark.parametrize(
    ("seconds", "int8", "items"), [(1000, False, "all"), (64, False, 64), (-5, False, 16), (64, True, "all")]
)
def test_a_slow_model_is_checked_on_as_many_items_as_its_time_allows(monkeypatch, seconds, int8, items):
    section = digits(dataset={"type": "Digits", "batch_size": 16}, max_train_steps=1)
    model, predict, seen = trained(section), Network.predict, []
    monkeypatch.setattr(Network, "predict", lambda self, inputs: seen.append(len(inputs)) or predict(self, inputs))
    monkeypatch.setattr(export_validation, "time", SimpleNamespace(perf_counter=lambda: sum(seen) / 4))
    settings = ExportSettings(int8=int8, int8_tolerance=1)
    card = export_model(model, Node.of(section), Path("out"), settings, seconds=seconds).card
    assert card["checked_on"] == (len(open_data(section["dataset"]).val) if items == "all" else items)


@pytest.mark.usefixtures("inline")
def test_a_budget_shortens_the_checks_of_an_export_step(monkeypatch):
    hours = itertools.count(step=3600)
    monkeypatch.setattr(export_validation, "time", SimpleNamespace(perf_counter=lambda: next(hours)))
    write("", {"budget": "10m"}, train=digits(max_train_steps=1), export=EXPORT)
    run()
    assert json.loads(Path("tasks/t/output/export/model/model.json").read_text())["checked_on"] == 16


def test_large_images_are_checked_a_few_at_a_time():
    dataset = {"type": "Digits", "batch_size": 64, "transforms": [{"type": "Resize", "size": [224, 224]}]}
    validator = export_validation.ExportValidator(Node.of({"dataset": dataset}), vega.Model(id=1, desc={}), 32)
    seen = []
    validator.evaluate(lambda images: seen.append(len(images)) or np.zeros((len(images), 10), np.float32))
    assert seen == [8] * 4
