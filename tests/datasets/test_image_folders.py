import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import command, digits, open_data, performance, problems, step_problems, write_images
from PIL import Image

import vega
from vega.datasets.augmentations import ColorJitter, RandomResizedCrop
from vega.datasets.images import decoding
from vega.datasets.images.decoding import Sizing, decode
from vega.datasets.loaders import make_loader
from vega.datasets.splits import Data, SourceCache

FOLDER = {"type": "ClassificationDataset", "data_path": "data", "image_size": 14, "batch_size": 8}
RED, SIZE = (200, 30, 30), Sizing(rows=4, columns=8)


def everything(split, training=False):
    return [torch.cat(parts) for parts in zip(*make_loader(split, training=training), strict=True)]


def data_problems(**settings):
    return step_problems(digits(dataset=FOLDER | settings), reads_data=True)


@pytest.mark.parametrize("name", ["a.JPG", "a.jpeg", "a.Png", "a.bmp", "a.gif", "a.TIFF", "a.webp"])
def test_formats_in_any_case(name):
    write_images("data")
    Image.new("RGB", (30, 20), RED).save(f"data/red/{name}")
    assert np.abs(decode(Path("data/red", name), SIZE, 3).mean((1, 2)) - RED).max() < 4
    assert len(open_data(FOLDER).train.parts[0].source) == 61


def test_grey_alpha_deep_and_turned_images():
    def decoded(image, name="a.png", **options):
        image.save(name, **options)
        return decode(Path(name), SIZE, 3)

    assert (decoded(Image.new("L", (9, 9), 77)) == 77).all()
    assert (decoded(Image.new("RGBA", (9, 9), (0, 0, 0, 0))) == 255).all()
    assert (decoded(Image.new("P", (9, 9), 0), transparency=0) == 255).all()
    assert (decoded(Image.new("I;16", (9, 9), 77 * 257)) == 77).all()
    assert np.abs(decoded(Image.new("RGB", (9, 9), RED).convert("CMYK"), "a.jpg").mean((1, 2)) - RED).max() < 4
    upright, exif = Image.new("L", (80, 40)), Image.Exif()
    upright.paste(255, (0, 0, 40, 40))
    exif[0x0112] = 6
    turned = decoded(upright.transpose(Image.Transpose.ROTATE_90), "a.jpg", exif=exif)
    assert turned[:, :, :3].min() > 240 > 15 > turned[:, :, 5:].max()


def test_stray_files_change_nothing_and_a_network_learns():
    write_images("data")
    clean = open_data(FOLDER).train.parts[0].source.digest
    for stray in (
        ".DS_Store",
        "red/._0.png",
        "red/Thumbs.db",
        "notes.txt",
        "__MACOSX/red/0.png",
        ".git/x.png",
        "empty/a.txt",
    ):
        Path("data", stray).parent.mkdir(parents=True, exist_ok=True)
        Path("data", stray).write_text("not an image")
    assert open_data(FOLDER).train.parts[0].source.digest == clean
    assert performance(digits(dataset=FOLDER, epochs=6, optimizer={"params": {"lr": 0.02}}))["test_accuracy"] == 1


@pytest.mark.parametrize(
    ("kind", "folders", "sizes"),
    [
        ("ClassificationDataset", {"Train": 20, "valid": 3, "TEST": 4}, (60, 9, 12)),
        ("ClassificationDataset", {"seg_train": 20, "seg_test": 4}, (54, 6, 12)),
        ("ClassificationDataset", {"train": 20, "val": 3}, (48, 9, 12)),
        ("Imagenet", {"train": 20, "val": 3}, (54, 6, 9)),
    ],
)
def test_split_folders(kind, folders, sizes):
    for seed, (name, count) in enumerate(folders.items()):
        write_images(f"data/{name}", count, seed)
    data = open_data(FOLDER | {"type": kind})
    assert (len(data.train), len(data.val), len(data.test)) == sizes
    assert everything(data.refit, training=True)[0].shape == ((sizes[0] + sizes[1]) // 8 * 8, 3, 14, 14)


def test_a_split_that_lacks_a_class_keeps_the_training_labels():
    write_images("data/train")
    write_images("other", 2, seed=1)
    shutil.rmtree("other/blue")
    Path("other/red").rename("other/Red")
    data = open_data(FOLDER | {"test": {"data_path": "other"}})
    assert sorted(everything(data.test)[1].tolist()) == [1, 1, 2, 2]
    Path("other/Red").rename("other/reed")
    assert "did you mean 'red'" in data_problems(test={"data_path": "other"})


def test_a_trained_models_classes_and_decoding_are_applied_as_they_are():
    write_images("data")
    shutil.rmtree("data/blue")
    Path("data/red").rename("data/Red")
    stored = {"kind": "images", "classes": ["blue", "green", "red"], "channels": 1, "rows": 6, "columns": 6}
    stored["crop"] = True
    plan = replace(open_data(FOLDER).plan, fitted=stored)
    images = Data(plan, SourceCache()).test.parts[0].source
    assert images.preprocessing == stored
    assert (images.num_classes, images.labels.tolist()) == (3, [2] * 20 + [1] * 20)
    assert images.read(torch.arange(2)).shape == (2, 1, 6, 6)
    Path("data/Red").rename("data/reed")
    with pytest.raises(
        vega.ConfigError, match=r"reed is a class that the model was not trained on; did you mean 'red'"
    ):
        Data(plan, SourceCache())


def test_streamed_batches_equal_cached_ones_and_the_cache_is_decoded_once(monkeypatch):
    write_images("data")
    section = FOLDER | {"type": "Imagenet"}
    cached, streamed = (everything(open_data(section | {"cached": flag}).train, True) for flag in (True, False))
    assert torch.equal(cached[1], streamed[1])
    assert (cached[0] - streamed[0]).abs().max() < 0.05  # rounding to bytes may differ with the batch's size
    Image.new("RGB", (9, 9)).save("data/red/0.png")
    changed = everything(open_data(section).refit)[0], everything(open_data(section).test)[0]
    assert min(images.mean((1, 2, 3)).min() for images in changed) < -1.9
    monkeypatch.setattr(decoding, "decode", None)
    assert torch.equal(everything(open_data(section).test)[0], changed[1])


@pytest.mark.parametrize("cached", [True, False])
def test_corrupt_images_are_named_before_step_one(cached):
    write_images("data")
    Path("data/red/3.png").write_text("<html>")
    Path("data/blue/4.png").write_bytes(b"")
    found = data_problems(cached=cached)
    assert "red/3.png: it is not an image" in found
    assert "blue/4.png" in found


def test_other_bad_layouts():
    assert "does not exist" in data_problems()
    write_images("data")
    assert "its images lie loose" in data_problems(data_path="data/red")
    assert "begin `transforms` with Resize" in data_problems(transforms=["ToTensor"])
    Path("data/red/0.png").write_bytes(Path("data/red/0.png").read_bytes()[:200])
    assert "red/0.png: image file is truncated" in data_problems()


def test_resized_crops_and_colour_jitter():
    ramp = torch.linspace(0, 1, 32).expand(50, 3, 32, 32)
    crops = RandomResizedCrop(size=16, scale=(0.25, 0.25), ratio=(1, 1))(ramp, torch.rand(50, 4))
    assert (crops[..., -1] - crops[..., 0] - 15 / 31).abs().max() < 0.02
    assert crops[..., 0].min() < 0.1 < 0.4 < crops[..., 0].max()
    red, draws = torch.tensor([0.6, 0.3, 0.3]).view(1, 3, 1, 1), torch.zeros(1, 4)
    assert torch.allclose(ColorJitter(brightness=0.5)(red, draws), red / 2)
    assert ColorJitter(saturation=1)(red, draws).std() < 1e-3
    assert [ColorJitter(hue=(turn, turn))(red, draws).argmax() for turn in (0, 1 / 3, -1 / 3)] == [0, 1, 2]


@pytest.mark.slow
def test_init_writes_a_clean_pipeline_and_overwrites_none():
    write_images("my data")
    assert "60 images in 3 classes" in command("vega", "init", "my data").stdout
    assert "exists already" in command("vega", "init", "my data").stderr
    assert problems(reads_data=True, strict=True) == []  # the tutorial runs one
