"""The examples of segmentation, detection and super-resolution learn, and their files agree with `vega predict`."""

import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import yaml
from dense_helpers import EXAMPLE, noise, save, write_shapes
from helpers import lengthy_except, results, start, status, step_problems, trials, wait_until
from PIL import Image

import vega
from vega.cli import using
from vega.datasets.dense.super_resolution import reduced
from vega.inference import image_answers
from vega.problems.dense import overlaps
from vega.trainer.dense.super_resolution import Psnr

WEIGHTS, FILE = "tasks/t/output/train", "tasks/t/export/model.onnx"  # the first runs in torch, between steps in NumPy
TINY = {"type": "Segmenter", "encoder": "mobilenetv3_small_100", "stride": 8, "levels": [2, 4], "width": 16}


def example(name):
    write_shapes(count=40)
    write_shapes("new", count=6, seed=1)
    pipeline = yaml.safe_load((EXAMPLE / f"{name}.yml").read_text())
    pipeline["search"]["search_algorithm"]["trials"] = 2
    return pipeline | {"general": {"seed": 0}}


def run(pipeline):
    vega.run(pipeline, task_id="t", quiet=True, strict=True)
    return trials(1)[0]["performance"]


def from_the_file(*paths):
    images = np.stack([Image.open(path).convert("RGB") for path in paths])
    return onnxruntime.InferenceSession(FILE).run(None, {"image": images})[0]


def written(model, source, folder):
    return {
        Path(row["input"]): Image.open(row["prediction"])
        for row in vega.predict(model, source, output=folder).to_dicts()
    }


def test_segmentation(inline, monkeypatch, capsys):
    scores = run(example("segmentation"))
    assert scores["test_miou"] > 0.75
    by_torch = written(WEIGHTS, "new/images", "a")
    for path, mask in written("tasks/t", "new/images", "b").items():
        assert np.array_equal(mask, from_the_file(path)[0])
        assert np.mean(np.array(mask) == by_torch[path]) > 0.999
        assert np.mean(np.array(mask) == Image.open(Path("new/masks", path.name))) > 0.9
    page = Path("tasks/t/report.html").read_text()
    assert (page.count("data:image/jpeg"), "</span>square</td>" in page, "test mean IoU" in page) == (8, True, True)

    save("large/l.png", np.tile(np.array(Image.open("new/images/1.png")), (5, 4, 1)))
    monkeypatch.setattr(image_answers, "TILE_SIDE", 128)
    using.predict(Path(FILE), [Path("large")], Path("b"), False, [])
    assert "Wrote 1 image to b" in capsys.readouterr().out
    assert np.mean(np.array(Image.open("b/l.png")) == from_the_file("large/l.png")[0]) > 0.99

    before = Path("new/masks/0.png").read_bytes()
    shutil.copytree("new/images", "again")
    for inputs, folder, message in (
        (["new/images"], "new/masks", "does not hold an earlier prediction"),
        (["new/images"], "new/images", "is read by this command"),
        (["new/images", "again"], "c", r"would both be c/0\.png"),
        (["new/images"], None, "name a folder"),
    ):
        with pytest.raises(vega.InputError, match=message):
            vega.predict(FILE, *inputs, output=folder)
    assert (Path("new/masks/0.png").read_bytes(), Path("c").exists()) == (before, False)


@pytest.mark.parametrize("form", ["colors", "palette"])
def test_masks_come_out_as_they_went_in_also_reduced_gray_pruned_and_in_int8(inline, form):
    write_shapes()
    colors = np.array([[9, 9, 9], [250, 0, 0], [0, 0, 250]], np.uint8)
    for path in Path("data/masks").iterdir():
        (mask := Image.open(path)).putpalette(colors.tobytes())
        (mask if form == "palette" else mask.convert("RGB")).save(path)
    dataset = {"type": "SegmentationDataset", "data_path": "data", "crop_size": 32, "reduction": 2, "channels": 1}
    steps = {
        "train": {"pipe_step": "FullyTrainPipeStep", "dataset": dataset, "model": {"model_desc": TINY}},
        "prune": {
            "pipe_step": "SearchPipeStep",
            "search_algorithm": {"type": "PruneEA", "trials": 1, "macs_ratio": 0.7},
            "dataset": dataset,
        },
        "quantize": {"pipe_step": {"type": "QuantizePipeStep", "form": "int8", "tolerance": 0, "steps": 2}},
        "export": {"pipe_step": {"type": "ExportPipeStep", "end_to_end": True, "int8_tolerance": 0.1}},
    }
    run({"pipeline": list(steps), **steps})
    assert trials(1)[0]["performance"]["parameters"] < trials(0)[0]["performance"]["parameters"]
    ((path, mask),) = written("tasks/t", "data/images/0.png", "out").items()
    assert (mask.mode, mask.size) == ("P" if form == "palette" else "RGB", Image.open(path).size)
    assert np.array_equal(mask, from_the_file(path)[0])
    assert {color for _, color in mask.convert("RGB").getcolors()} <= set(map(tuple, colors.tolist()))


def test_detection(inline):
    assert run(example("detection"))["test_map50"] > 0.8
    for path in Path("new/images").iterdir():  # so that the network's pixels are not the image's
        Image.open(path).resize((150, 100)).save(path)
    frame, paths = vega.predict("tasks/t", "new/images"), sorted(Path("new/images").iterdir())
    assert frame.columns == ["input", "prediction", "probability", "left", "top", "right", "bottom"]
    rows = from_the_file(*paths)
    rows = rows[np.lexsort((-rows[:, 2], rows[:, 0]))]
    assert frame[:, :2].rows() == [(str(paths[int(n)]), ["disk", "square"][int(k)]) for n, k in rows[:, :2]]
    np.testing.assert_allclose(frame[:, 2:].to_numpy(), rows[:, 2:], atol=0.011)
    likely, by_torch = (
        own.filter(own["probability"] > 0.3)[:, 3:].to_numpy() for own in (frame, vega.predict(WEIGHTS, "new/images"))
    )
    assert overlaps(likely, by_torch).max(1).mean() > 0.85
    true = np.array(
        [line.split()[1:] for path in Path("new/labels").iterdir() for line in path.read_text().splitlines()], float
    )
    corners = np.hstack([true[:, :2] - true[:, 2:] / 2, true[:, :2] + true[:, 2:] / 2]) * [150, 100, 150, 100]
    assert overlaps(corners, frame[:, 3:].to_numpy()).max(1).mean() > 0.6
    assert "AP at IoU 0.5" in Path("tasks/t/report.html").read_text()

    empty = next(path for path in paths if not Path("new/labels", f"{path.stem}.txt").read_text())
    found = vega.predict(FILE, empty)
    assert (found.columns, (found["probability"] > 0.3).sum()) == (frame.columns, 0)
    with pytest.raises(vega.InputError, match="--every-class needs a model that gives one row for each input"):
        vega.predict(FILE, empty, every_class=True)


def test_super_resolution(inline, monkeypatch):
    run(example("super_resolution"))
    large = {path.name: np.array(Image.open(path))[:56, :56] for path in Path("new/images").iterdir()}
    for name, pixels in large.items():
        save(f"small/{name}", reduced(pixels, 2))
    by_torch, errors = written(WEIGHTS, "small", "a"), []
    for path, enlarged in written("tasks/t", "small", "b").items():
        assert np.array_equal(enlarged, from_the_file(path)[0])
        assert np.abs(np.array(enlarged, int) - by_torch[path]).max() <= 1
        bicubic = Image.open(path).resize((56, 56), Image.BICUBIC)
        errors.append([np.square(np.array(own, float) - large[path.name]).mean() for own in (enlarged, bicubic)])
    assert np.sum(errors, 0)[0] < 0.9 * np.sum(errors, 0)[1]

    save("large.png", noise(0, 150, 101))
    monkeypatch.setattr(image_answers, "TILE_SIDE", 48)
    (tiled,) = written(FILE, "large.png", "b").values()
    assert np.abs(np.array(tiled, int) - from_the_file("large.png")[0]).max() <= 1
    assert "PSNR" in Path("tasks/t/report.html").read_text()


def test_psnr_takes_its_border_from_the_data(inline):
    write_shapes()
    save("test/t.png", true := noise(0, 48, 48))
    dataset = {"type": "Set5", "data_path": "data/images", "scale": 4, "crop_size": 8, "test": {"data_path": "test"}}
    step = {"pipe_step": "FullyTrainPipeStep", "dataset": dataset, "model": {"model_desc": {"type": "Upscaler"}}}
    vega.run({"pipeline": ["train"], "train": step | {"trainer": {"metric": "PSNR"}}}, task_id="t", quiet=True)
    small, large = (torch.tensor(each).permute(2, 0, 1)[None] / 255 for each in (reduced(true, 4), true))
    wanted = Psnr(4).of_each(vega.load_model("tasks/t")(small), large).item()
    assert trials()[0]["performance"]["test_psnr"] == pytest.approx(wanted, abs=1e-3)


def test_what_does_not_suit_a_dense_problem_is_refused_before_training():
    write_shapes()
    dataset = {"type": "SegmentationDataset", "data_path": "data", "crop_size": 32}
    step = {"pipe_step": "FullyTrainPipeStep", "dataset": dataset, "model": {"model_desc": TINY}}
    search = step | {"pipe_step": "SearchPipeStep", "search_algorithm": {"type": "AdelaideMutate"}}
    for steps, message in (
        ([step | {"model": {"model_desc": {"type": "ConvNet"}}}], "not a map of channels x rows x columns"),
        ([step | {"dataset": dataset | {"crop_size": 30}}], "must be multiples of 8, but are 30 x 30"),
        ([step | {"trainer": {"calibrate": True}}], "is for classes and labels"),
        ([step | {"trainer": {"task": "Detection"}}], "use a DetectionDataset"),
        ([step, {"pipe_step": "EnsemblePipeStep"}], "not those for Segmentation"),
        ([search], "use EvolutionAlgorithm with `search_space: SegmenterSpace`"),
    ):
        assert message in step_problems(*steps, reads_data=True)
    assert not step_problems(step | {"trainer": {"task": "Segmentation", "metric": "IoUMetric"}}, reads_data=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", lengthy_except("segmentation", ["segmentation", "detection", "super_resolution"]))
def test_a_killed_training_resumes_to_the_same_model(inline, name):
    pipeline = example(name)
    pipeline["search"]["search_algorithm"]["trials"] = 1
    Path("pipeline.yml").write_text(yaml.safe_dump(pipeline))
    process = start()
    try:
        wait_until(lambda: list(Path("tasks/t/workers/train").glob("*/checkpoint.pth")), seconds=100)
    finally:
        process.kill()
        process.communicate()
    assert status()["status"] != "finished"
    vega.run("pipeline.yml", task_id="t", resume=True, quiet=True)
    vega.run("pipeline.yml", task_id="whole", quiet=True)
    assert results() == results("tasks/whole")
    assert Path(FILE).is_file()
