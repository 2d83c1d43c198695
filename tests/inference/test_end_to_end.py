"""Files that take raw pixels and give final answers, their limits, and the step that quantizes for those."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import TASK, TINY, digits, problems, run, status, step_problems, write, write_images
from PIL import Image
from test_export import FAST, NETWORKS, PHOTOS, exported, trained, write_table

import vega
from vega.config.limits import Limits
from vega.config.node import Node
from vega.datasets.new_data import read_inputs
from vega.inference import shipping
from vega.inference.best_model import BestModel
from vega.inference.end_to_end import EndToEnd
from vega.inference.export import export_model
from vega.inference.export_folder import ExportSettings
from vega.inference.export_validation import ExportValidator
from vega.inference.quantization import FineTuning, quantize
from vega.inference.shipping import Shipment, file_bytes, least_lossy
from vega.inference.stored_model import StoredModel, load_fitted
from vega.models.onnx_runner import OnnxRunner
from vega.networks import layers as nn
from vega.networks.folding import fold
from vega.networks.int8 import Quantization
from vega.networks.onnx_layers import write_graph
from vega.networks.spec import stored_layers
from vega.pipeline.stored_task import export_from_task, import_plugins, open_predictor

SHIP = {"pipe_step": {"type": "ExportPipeStep", "end_to_end": True}}
QUANTIZE = {"pipe_step": {"type": "QuantizePipeStep"}}
WIDE = TINY | {"widths": 16, "stages": 2}
NORMALIZE = {"type": "Normalize", "mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4]}


def pixels(path, mode="RGB"):
    return np.atleast_3d(Image.open(path).convert(mode))[None]


def flattening_file(fitted_to):
    """Return an end-to-end file whose network only flattens, so that it gives out the inputs that it has prepared."""
    graph = write_graph(fold(nn.Flatten(), tuple(fitted_to["input_shape"])), torch.nn.Flatten(), Quantization())
    EndToEnd.of(fitted_to).wrap(graph)
    return OnnxRunner(graph.SerializeToString())


@pytest.mark.parametrize(
    ("sizing", "transforms"),
    [
        ({}, [{"type": "Resize", "size": [12, 16]}, NORMALIZE]),
        ({"channels": 1}, []),
        ({"channels": 1}, [{"type": "Grayscale", "num_output_channels": 3}, "ToTensor"]),
        ({"crop": True}, [{"type": "Resize", "size": 12}, {"type": "CenterCrop", "size": [9, 19]}]),
        ({}, [{"type": "ResizedCenterCrop", "size": 7}, "Grayscale"]),
        ({}, [{"type": "Resize", "size": [7, 21], "interpolation": "bicubic"}]),
        ({}, ["ToTensor", {"type": "Resize", "size": 7, "interpolation": "bicubic", "antialias": False}]),
        ({}, [{"type": "Resize", "size": [5, 7], "interpolation": "nearest"}]),
    ],
)
def test_the_graph_prepares_images_of_any_size_as_training_does(sizing, transforms):
    stored = {"kind": "images", "rows": 12, "columns": 16, "channels": 3, "crop": False, "version": 2, **sizing}
    fitted_to = {"preprocessing": stored | {"transforms": transforms}, "problem": {"type": "Regression"}}
    for size, mode in [((50, 31), "RGB"), ((7, 9), "RGB"), ((12, 16), "RGB"), ((23, 64), "L")]:
        Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)).convert(mode).save("a.png")
        ((_, wanted),) = read_inputs([Path("a.png")], fitted_to, "here")
        shape = {"input_shape": list(wanted.shape[1:]), "num_classes": wanted.numel()}
        found = flattening_file(fitted_to | shape).predict(pixels("a.png", mode))
        level = 1 / 255 / (0.2 if NORMALIZE in transforms else 1)
        assert found[0] == pytest.approx(wanted.flatten().numpy(), abs=2.1 * level)
        assert abs(found[0] - wanted.flatten().numpy()).mean() < level / 2


@pytest.mark.parametrize(
    ("problem", "scale", "name", "wanted"),
    [
        ("Classification", None, "probabilities", [1 / (1 + np.e), 1 / (1 + 1 / np.e)]),
        ("MultiLabel", None, "probabilities", [0.5, 1 / (1 + 1 / np.e)]),
        ("Regression", {"mean": 100, "std": 20}, "value", [100, 120]),
    ],
)
def test_each_problem_gives_its_final_answer(problem, scale, name, wanted):
    stored = {"kind": "images", "rows": 1, "columns": 2, "channels": 1, "crop": False, "scale": scale}
    fitted_to = {"preprocessing": stored, "problem": {"type": problem}, "input_shape": [1, 1, 2], "num_classes": 2}
    found = flattening_file(fitted_to).predict(np.array([0, 255], np.uint8).reshape(1, 1, 2, 1))
    answer = EndToEnd.of(fitted_to).answer
    assert (answer.name, found[0].tolist()) == (name, pytest.approx(wanted, rel=1e-5))
    assert answer.canonical(answer.undo(found)) == pytest.approx(answer.canonical(np.array([[0.0, 1.0]])), abs=1e-5)


@pytest.mark.usefixtures("inline")
def test_a_run_ships_a_file_within_its_limits_that_needs_only_onnxruntime():
    write_images("photos")
    Path("photos/red").rename("photos/röd")
    first = digits(desc=WIDE, dataset=PHOTOS, epochs=3, **FAST)
    refit = {"pipe_step": first["pipe_step"], "dataset": PHOTOS, "trainer": {"refit": "all"}}
    write("", {"limits": {"size": "14kB", "latency": "50ms"}}, train=first, refit=refit, quantize=QUANTIZE, export=SHIP)
    best = run().best
    file, card = TASK / "export/model.onnx", json.loads((TASK / "export/model.json").read_text())
    assert file.read_bytes() == (TASK / "output/export/model/model.onnx").read_bytes()
    assert (card["form"], card["parameters"] * 4 > 14_000) == ("int8_weights", True)
    layer = stored_layers(best.desc, best.fitted_to)[0]
    foretold = file_bytes(layer, (3, 12, 12), "int8_weights", Shipment(classes=["blue", "green", "röd"]))
    assert card["files"]["model.onnx"]["bytes"] == file.stat().st_size <= foretold <= file.stat().st_size + 1000
    assert not [name for name in best.performance if "accuracy" in name]
    assert card["earlier_test_scores"]["step"] == "train"
    with vega.ReportServer(TASK) as reports:
        assert BestModel.of(reports).export.folder == (TASK / "export").absolute()

    session = onnxruntime.InferenceSession(shutil.copy(file, "alone.onnx"))
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    predicted = vega.predict("alone.onnx", "photos", every_class=True)
    found = np.concatenate([session.run(["probabilities"], {"image": pixels(path)})[0] for path in predicted["input"]])
    assert [classes[best] for best in found.argmax(1)] == [Path(path).parent.name for path in predicted["input"]]
    assert predicted[:, 3:].to_numpy() == pytest.approx(found, abs=1e-5)
    assert vega.predict(TASK, "photos", every_class=True).equals(predicted)
    in_torch = vega.predict(TASK / "export/model.safetensors", "photos", every_class=True)
    assert in_torch[:, 3:].to_numpy() == pytest.approx(found, abs=5e-3)

    write("", {"limits": {"size": "13kB"}}, train=first, refit=refit, quantize=QUANTIZE, export=SHIP)
    with pytest.raises(vega.InputError, match=r"general\.limits has changed"):
        run(resume=True)


@pytest.mark.usefixtures("inline")
def test_a_file_over_a_limit_fails_the_step_and_only_the_command_writes_it():
    space = {"hyperparameters": [{"key": "network.widths", "type": "CATEGORY", "range": [15, 16]}]}
    search = digits("SearchPipeStep", WIDE, max_train_steps=1) | {"search_space": space}
    search["search_algorithm"] = {"type": "GridSearch"}
    write("", {"limits": {"size": "15kB"}, "clean_worker_dir": False}, search=search, export=SHIP)
    with pytest.raises(vega.RunFailed, match=r"has [\d,]+ bytes, where the limit is 15,000 bytes. Choose"):
        run()
    assert not list(TASK.rglob("*.onnx"))
    (loser,) = {1, 2} - set(status()["steps"][0]["best"])
    export = export_from_task(TASK, None, ExportSettings(end_to_end=True), step_name="search", model_id=loser)
    assert export.card["id"] == loser
    assert export.notes[0].startswith("model.onnx is over a limit")
    with pytest.raises(vega.InputError, match="no model 3 with weights; these have them: 1, 2"):
        export_from_task(TASK, None, ExportSettings(), step_name="search", model_id=3)


@pytest.mark.usefixtures("inline")
def test_a_model_that_fits_in_floats_is_handed_on_and_a_named_form_is_scored_afresh():
    named = {"pipe_step": {"type": "QuantizePipeStep", "form": "int8", "tolerance": 1}}
    export = {"pipe_step": {"type": "ExportPipeStep", "ship": True}}
    write("", {"limits": {"size": "1MB"}}, train=digits(epochs=2, **FAST), auto=QUANTIZE, named=named, export=export)
    best = run().best
    assert (TASK / "output/auto/model_1.pth").read_bytes() == (TASK / "output/train/model_1.pth").read_bytes()
    card = json.loads((TASK / "export/model.json").read_text())
    assert (card["form"], card["end_to_end"]) == ("int8", False)
    assert best.performance["accuracy"] == card["files"]["model.onnx"]["metrics"]["accuracy"]
    assert (best.performance["test_accuracy"] > 0.8, "loss" in best.performance) == (True, False)


def test_fine_tuning_brings_a_quantized_network_back_to_the_float_one_and_keeps_to_its_time():
    section = digits(epochs=2, **FAST)
    model = trained(section)
    network, validator = load_fitted(StoredModel.of(model)), ExportValidator(Node.of(section), model, 256)
    with torch.no_grad():  # one large weight leaves a few coarse steps to the others, which start as if untrained
        network.module.get_parameter("stage1.blocks.0.bn.bias")[0] = -100
        network.module.get_parameter("fc.weight")[:, 0] = 200
    tuned = quantize(network, "int8_weights", validator, FineTuning(0.01, 60, 0.02, 0, lambda: 60))
    assert (tuned.steps, tuned.drift < 0.8 * tuned.calibrated_drift) == (60, True)
    late = quantize(network, "int8_weights", validator, FineTuning(0.01, 60, 0.02, 0, lambda: 0))
    assert (late.steps, late.drift) == (0, tuned.calibrated_drift)


@pytest.mark.parametrize(
    ("limits", "int8_latency", "form"),
    [
        ({}, 1, "float32"),
        ({"parameters": 100}, 1, None),
        ({"size": "15kB"}, 1, "int8_weights"),
        ({"size": "5kB"}, 1, None),
        ({"latency": 13}, 1, "float32"),
        ({"latency": 11}, 5, "int8"),  # floats would leave no margin
        ({"latency": 11}, 8.5, None),  # too small a gain for what int8 loses
        ({"latency": 5}, 5, None),
    ],
)
def test_the_least_lossy_form_that_meets_the_limits_is_chosen(limits, int8_latency, form, monkeypatch):
    monkeypatch.setattr(shipping, "file_latency", lambda layer, shape, form, *_: int8_latency if form == "int8" else 10)
    layer = stored_layers(WIDE, {"input_shape": (3, 12, 12), "num_classes": 3})[0]
    cost = least_lossy(layer, (3, 12, 12), Limits(**limits), Shipment())
    assert (cost and cost.form) == form


def test_latency_counts_the_resizing_of_a_typical_image():
    layer = stored_layers(TINY, {"input_shape": (3, 12, 12), "num_classes": 3})[0]
    small, large = (shipping.file_latency(layer, (3, 12, 12), "int8", Shipment(raw_size=(n, n))) for n in (12, 600))
    assert 0 < small < large / 5


def test_the_origin_travels_with_the_file_and_a_users_own_module_can_be_end_to_end():
    write(NETWORKS)
    import_plugins(["plugin.py"])
    section, origin = digits(desc={"type": "Mine"}, epochs=2, **FAST), {"name": "timm/x", "license": "apache-2.0"}
    (model := trained(section)).fitted_to["origin"] = origin
    export = export_model(model, Node.of(section), Path("out"), ExportSettings(end_to_end=True, int8=True))
    for name in ("model.onnx", "model.int8.onnx"):
        runner = OnnxRunner(Path("out", name))
        assert (json.loads(runner.properties["origin"]), runner.properties["model_license"]) == (origin, "apache-2.0")
        assert runner.predict(np.zeros((3, 20, 9, 3), np.uint8)).sum(1) == pytest.approx([1, 1, 1], abs=1e-5)
    assert export.notes == ["Its weights derive from timm/x, under the license apache-2.0."]


def test_what_cannot_be_shipped_is_refused_before_the_run():
    assert "will do nothing" in step_problems(digits(), QUANTIZE, severity="warning")
    write(NETWORKS, train=digits(dataset={"type": "Digits", "transforms": ["Grayscale"]}), export=SHIP)
    assert "invert prepares the model's input, and has no ONNX form" in problems(reads_data=True)[0]
    write("", train=digits(desc={"type": "LinearModel"}), q={"pipe_step": {"type": "QuantizePipeStep", "form": "int8"}})
    assert "only a network can have this form" in problems(reads_data=True)[0]
    write("", {"limits": {"size": "2kB"}}, train=digits(desc=WIDE), quantize=QUANTIZE, export=SHIP)
    assert "at best it has" in problems(reads_data=True)[0]


def test_columns_of_a_table_are_kept_beside_the_predictions():
    exported(digits(desc={"type": "MLP", "widths": 8}, dataset=write_table() | {"target": "kind"}), onnx=False)
    Path("new.csv").write_text("ID;size;day;colour;price;input\n007;1;1/01/2024;red;5;a\n\n=8;2;2/01/2024;red;5;b\n")
    predictor = open_predictor(Path("out"))
    header, *rows = predictor.rows([Path("new.csv")] * 2, keep=["id", "input"])
    assert (header[3:], [row[3:] for row in rows]) == (["id", "kept_input"], [("007", "a"), ("=8", "b")] * 2)
    with pytest.raises(vega.InputError, match=r"new\.csv has no column 'idd'; did you mean 'ID'"):
        list(predictor.rows([Path("new.csv")], keep="idd"))
    with pytest.raises(vega.InputError, match="is not a table"):
        list(predictor.rows([Path()], keep="id"))


@pytest.mark.parametrize(("target", "problem"), [("weight", "Regression"), (["red", "odd"], "MultiLabel")])
def test_a_table_of_images_is_predicted_by_its_end_to_end_file_as_by_its_weights(target, problem):
    write_images("photos", 8)
    paths = sorted(Path("photos").rglob("*.png"))
    rows = [f"n{row},{path},{1000 + 7 * row},{int('red' in str(path))},{row % 2}" for row, path in enumerate(paths)]
    Path("t.csv").write_text("\n".join(["id,file,weight,red,odd", *rows]))
    dataset = PHOTOS | {"type": "ImageTable", "data_path": "t.csv", "target": target, "problem": problem}
    exported(digits(dataset=dataset), end_to_end=True)
    (header, *found), (_, *wanted) = (
        open_predictor(Path("out", name)).rows([Path("t.csv")], keep="id")
        for name in ("model.onnx", "model.safetensors")
    )
    assert (header[-1], [row[-1] for row in found]) == ("id", [f"n{row}" for row in range(24)])
    column = header.index("prediction" if problem == "Regression" else "probability_odd")
    assert [row[column] for row in found] == pytest.approx([row[column] for row in wanted], rel=5e-3)
