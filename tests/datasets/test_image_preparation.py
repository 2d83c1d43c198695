"""What of an image reaches the model: its whole length, its tones, and no copy of a training image in a score."""

import json
import os
import shutil
import struct
import threading
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import digits, open_data, step_problems, write_images
from PIL import Image

import vega
from vega.datasets.images import decoding
from vega.datasets.loaders import make_loader
from vega.datasets.splits import SourceCache

FOLDER = {"type": "ClassificationDataset", "data_path": "data", "image_size": 16, "batch_size": 8}
PLAIN = FOLDER | {"transforms": [{"type": "Resize", "size": [4, 4]}]}


def save(pixels, path, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


def write_long_images(folder, count=10):
    """Only the last twentieth of each image shows its class."""
    rng = np.random.default_rng(0)
    for channel, name in enumerate(["red", "green"]):
        for number in range(count):
            pixels = rng.integers(0, 30, (16, 160, 3), np.uint8)
            pixels[:, -8:, channel] = 255
            save(pixels, f"{folder}/{name}/{number}.png")


def batches(split, training=False):
    return [torch.cat(parts) for parts in zip(*make_loader(split, training=training), strict=True)]


@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize(
    "settings", [{}, {"type": "Imagenet"}, {"transforms": [{"type": "Resize", "size": 16}]}], ids=str
)
def test_the_ends_of_a_long_image_are_seen_in_training_and_evaluation(settings, cached):
    write_long_images("data")
    data = open_data(FOLDER | settings | {"cached": cached})
    for split, training, share in ((data.test, False, 1), (data.train, True, 0.1)):
        images, labels = batches(split, training)
        redness = (images[:, 0] - images[:, 1]).mean(1)
        lead = (redness.amax(1) + redness.amin(1)) * (2 * labels - 1)
        assert (lead > 0.4).float().mean() >= share


@pytest.mark.slow
def test_a_class_that_shows_only_at_an_end_is_predicted():
    write_long_images("data")
    dataset = FOLDER | {"transforms": [{"type": "Resize", "size": 8}], "batch_size": 4}
    step = digits(dataset=dataset, epochs=8, optimizer={"type": "Adam", "params": {"lr": 0.02}})
    vega.run({"pipeline": ["train"], "train": step}, task_id="t", quiet=True)
    assert list(vega.predict("tasks/t", "data/red", "data/green")["prediction"]) == ["red"] * 10 + ["green"] * 10


def test_a_centre_crop_that_is_asked_for_keeps_the_proportions():
    write_long_images("data")
    data = open_data(FOLDER | {"transforms": [{"type": "Resize", "size": 16}, {"type": "CenterCrop", "size": 14}]})
    assert batches(data.test)[0].max() < 0.12


def shown(images, suffix="png", fitted=None, **options):
    """Return what a model gets of these images, from 0 to 255, with the data set's preprocessing."""
    shutil.rmtree("data", ignore_errors=True)
    for number, pixels in enumerate(images):
        for name in "ab":
            save(pixels, f"data/{name}/{number}.{suffix}", **options)
    plan = open_data(PLAIN).plan
    files = SourceCache().open(replace(plan, fitted=fitted) if fitted else plan, "train")
    return files.read(torch.arange(len(images))).int(), files.preprocessing


def flat(value, kind):
    return np.full((4, 4), value, kind)


@pytest.mark.parametrize(
    ("values", "kind", "expected"),
    [
        ([4000, 1000], np.uint16, [249, 62]),
        ([200, 50], np.uint16, [200, 50]),
        ([60000, 1000], np.uint16, [233, 4]),
        ([1.01, 0.4], np.float32, [255, 102]),
        ([250.0, 100.0], np.float32, [250, 100]),
        ([0.003, float("nan")], np.float32, [196, 0]),
        ([2000, -1000], np.int32, [251, 2]),
    ],
)
def test_deep_images_fill_the_range_and_keep_their_order_of_brightness(values, kind, expected):
    images = shown([flat(value, kind) for value in values], "tif")[0]
    assert images[:, 0, 0, 0].tolist() == expected


def test_new_deep_images_get_the_models_levels_and_an_older_model_its_own_tones():
    fitted = json.loads(json.dumps(shown([flat(4000, np.uint16)])[1]))
    assert shown([flat(1000, np.uint16)], fitted=fitted)[0].unique().tolist() == [62]
    first_version = {key: value for key, value in fitted.items() if key not in ("version", "levels")}
    assert shown([flat(1000, np.uint16)], fitted=first_version)[0].unique().tolist() == [4]


def test_sixteen_bit_colour_keeps_its_low_bytes():
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    pixels = zlib.compress((b"\0" + struct.pack(">3H", 1000, 500, 100) * 4) * 4)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 4, 4, 16, 2, 0, 0, 0))
    for name in "ab":
        Path("data", name).mkdir(parents=True)
        Path("data", name, "0.png").write_bytes(
            b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")
        )
    assert SourceCache().open(open_data(PLAIN).plan, "train").read(torch.arange(1))[0, :, 0, 0].tolist() == [
        249,
        125,
        25,
    ]


@pytest.mark.parametrize(("ink", "ground"), [(255, 0), (0, 255), (120, 255)])
def test_a_drawing_on_a_transparent_ground_stands_out(ink, ground):
    pixels = np.full((4, 4, 4), ink, np.uint8)
    pixels[..., 3] = np.eye(4) * 255
    assert shown([pixels])[0][0, 0, 0].tolist() == [ink, ground, ground, ground]


def write_noise(folder, count, seed):
    rng = np.random.default_rng(seed)
    for name in "ab":
        for number in range(count):
            save(rng.integers(0, 255, (4, 4, 3), np.uint8), f"{folder}/{name}/{number}.png")


@pytest.mark.parametrize("cached", [True, False])
def test_copies_of_training_images_are_left_out_of_the_scores_and_counted(cached):
    for seed, name in enumerate(["train", "val", "test"]):
        write_noise(f"data/{name}", 5, seed)
    shutil.copy("data/train/a/0.png", "data/val/a/copy.png")
    shutil.copy("data/val/b/0.png", "data/test/b/copy.png")
    Image.open("data/train/a/1.png").save("data/test/b/other format and class.bmp")
    section = PLAIN | {"cached": cached}
    data = open_data(section)
    assert (len(data.train), len(data.val), len(data.test)) == (10, 10, 10)
    warnings = step_problems(digits(dataset=section), reads_data=True, severity="warning")
    assert "1 of the 11 val images are copies of training images" in warnings
    assert "2 of the 12 test images are copies" in warnings
    for name in "ab":
        shutil.rmtree(f"data/test/{name}")
        shutil.copytree(f"data/train/{name}", f"data/test/{name}", ignore=shutil.ignore_patterns("0.png"))
    assert "all 8 test images are copies" in step_problems(digits(dataset=section), reads_data=True)


def test_our_own_cut_keeps_twins_on_one_side():
    write_noise("data", 40, 0)
    clean = open_data(PLAIN)
    assert (len(clean.train), len(clean.val), len(clean.test)) == (57, 7, 16)
    for number in range(20):
        shutil.copy(f"data/a/{number}.png", f"data/a/{number + 20}.png")
    data = open_data(PLAIN)
    assert len(data.train) + len(data.val) + len(data.test) == 80
    seen, scored = (batches(split)[0].flatten(1) for split in (data.train, data.test))
    assert not (seen[:, None] == scored).all(2).any()
    assert abs(len(scored) - 16) <= 1


@pytest.mark.parametrize("name", ["train", "toy_train", "test tube"])
def test_a_class_named_like_a_split_drops_no_other_class(name):
    write_images("data", 3)
    write_images(f"data/{name}", 3, seed=1)
    assert f"{name} may be the" in step_problems(digits(dataset=FOLDER), reads_data=True)


def test_folders_beside_clear_splits_are_left_out():
    write_images("data/train", 5)
    write_images("data/seg_pred", 1, seed=1)
    assert open_data(FOLDER).num_classes == 3
    write_images("data/test", 2, seed=2)
    save(flat(0, np.uint8), "data/figures/plot.png")
    assert len(open_data(FOLDER).test) == 6


def flat_val(folder="data/val"):
    """Return the name and class of each image."""
    write_images("data/train", 4)
    write_images("sorted", 2, seed=1)
    Path(folder).mkdir(parents=True)
    files = sorted(Path("sorted").glob("*/*.png"), key=lambda path: path.name)
    return [(path.rename(f"{folder}/val_{n}.PNG").name, path.parent.name) for n, path in enumerate(files)]


@pytest.mark.parametrize(
    ("file", "header", "line"),
    [
        ("LOC_val_solution.csv", "ImageId,PredictionString\n", "{stem},{label} 1 2 3 4"),
        ("val.csv", ",class,file\n", "0,{number}.0,val/{name}"),
        ("val.txt", "", "{name} {number}"),
        ("val/val_annotations.txt", "", "{name}\t{label}\t0\t3\t9\t8"),
        ("imagenet_2012_validation_synset_labels.txt", "", "{label}"),
    ],
)
def test_imagenets_flat_val_folder_is_read_by_its_label_file(file, header, line):
    images = flat_val("data/val/images" if "annotations" in file else "data/val")
    numbers = {"blue": 0, "green": 1, "red": 2}
    lines = [line.format(name=name, stem=name[:-4], label=label, number=numbers[label]) for name, label in images]
    Path("data", file).write_text(header + "\r\n".join(lines), "utf-8-sig")
    pixels, labels = batches(open_data(FOLDER | {"type": "Imagenet"}).test)
    assert len(labels) == 6
    assert torch.equal(2 - pixels.mean((2, 3)).argmax(1), labels)


def test_a_flat_val_folder_without_clear_labels_says_what_is_needed():
    def problem(**settings):
        return step_problems(digits(dataset=FOLDER | {"type": "Imagenet", **settings}), reads_data=True)

    images = flat_val()
    assert "lie loose, so their classes are not known" in problem()
    Path("data/ILSVRC2012_validation_ground_truth.txt").write_text("1\n2\n3\n1\n2\n3\n")
    assert "holds only numbers" in problem()
    Path("list.txt").write_text("".join(f"{name} {label}\n" for name, label in images[1:]))
    assert "gives no class for 1 image(s), such as val_0.PNG" in problem(label_file="list.txt")
    Path("list.txt").write_text("".join(f"{name} {label.replace('red', 'reed')}\n" for name, label in images))
    assert "'reed' is no class of the training data; did you mean 'red'" in problem(label_file="list.txt")


@pytest.mark.parametrize("cached", [True, False])
def test_decoding_uses_the_processs_cores_whatever_torchs_count(cached, monkeypatch):
    write_images("data", 10)
    both, decode = threading.Barrier(2), decoding.decode

    def in_company(*arguments):
        if not met.is_set():
            both.wait(20)
            met.set()
        return decode(*arguments)

    met = threading.Event()
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1})
    monkeypatch.setattr(decoding, "decode", in_company)
    assert torch.get_num_threads() == 1
    data = open_data(FOLDER | {"cached": cached})
    met.clear()
    assert len(batches(data.train)[0]) == 21


@pytest.mark.slow
def test_a_task_keeps_the_preparation_with_which_it_began():
    write_long_images("data", 5)
    step = digits(dataset=FOLDER | {"type": "Imagenet"}, max_train_steps=1)
    vega.run({"general": {"data_preparation": 1}, "pipeline": ["first"], "first": step}, task_id="t", quiet=True)
    later = step | {"pipe_step": {"type": "TrainPipeStep", "load_weights": False}}
    vega.run({"pipeline": ["first", "later"], "first": step, "later": later}, task_id="t", quiet=True, resume=True)
    first, then = (json.loads(path.read_text())["fitted_to"] for path in Path("tasks/t/output").glob("*/desc_*.json"))
    assert first == then
    assert then["preprocessing"]["crop"]


@pytest.mark.parametrize(("stray", "files"), [(-9999, 1), (-9999, 20), (-3.4e38, 20), (500, 1)])
def test_a_stray_value_does_not_blank_the_other_pixels(stray, files):
    pixels = np.full((20, 4, 4), 0.8, np.float32)
    pixels[:files, 3, 3] = stray
    images = shown(list(pixels), "tif")[0]
    assert images[:, 0, 0, 0].unique().tolist() == [204]
