"""Which images train, validate and test: portions, groups and copies, at any size."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import open_data, write_images
from PIL import Image, ImageDraw

import vega
from vega.datasets import splits
from vega.datasets.cutting import first_part
from vega.datasets.images import decoding, files
from vega.datasets.images.listing import list_images, refuse_lone_images, with_groups
from vega.errors import InputError
from vega.storage.cache import prepared_folder


def folder(size=12, **settings):
    transforms = [{"type": "Resize", "size": size if isinstance(size, list) else [size, size]}]
    return {"type": "ClassificationDataset", "data_path": "data", "transforms": transforms} | settings


def photo(seed, size=(64, 48)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (9, 12, 3), np.uint8)).resize(size)


def save(image, name, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    image.save(name, **options)


def write_photos(root="data", count=10, first=0, size=(64, 48), suffix="png"):
    for number in range(first, first + 2 * count):
        save(photo(number, size), f"{root}/{'ab'[number % 2]}/{number}.{suffix}")


def names(data):
    return [split.names() for split in (data.train, data.val, data.test)]


def test_test_portion_and_everything():
    write_photos(count=20)
    data = open_data(folder(test_portion=0.1, train_portion=0.75))
    assert list(map(len, names(data))) == [27, 9, 4]
    assert data.is_test_carved
    assert sorted(data.everything.names()) == sorted(name for split in names(data) for name in split)
    assert data.test.paths() == [Path("data", name).absolute() for name in data.test.names()]
    assert data.train.groups() is None
    write_photos("val", 2, first=100)
    write_photos("test", 3, first=200)
    assert len(open_data(folder(val={"data_path": "val"})).everything) == 44
    own = open_data(folder(test={"data_path": "test"}))
    assert (own.is_test_carved, len(own.everything)) == (False, 40)


def test_a_dataset_that_takes_test_portion_itself_keeps_the_key():
    @vega.ClassFactory.register(vega.ClassType.DATASET)
    def percentages(test_portion):
        return torch.utils.data.TensorDataset(torch.zeros(test_portion, 2), torch.arange(test_portion) % 2)

    assert len(open_data({"type": "percentages", "test_portion": 30}).test) == 6


def test_the_typical_size_is_stored_and_gray_is_told_by_the_pixels():
    write_images("data")
    data = open_data(folder())
    assert (data.preprocessing["typical_size"], data.survey.is_gray) == ([17, 20], False)
    for path in Path("data").rglob("*.png"):
        Image.open(path).convert("L").convert("RGB").save(path)
    assert open_data(folder()).survey.is_gray


def test_groups_stay_whole_in_splits_and_folds_and_classes_keep_their_shares():
    for number in range(80):
        patient = number // 2
        save(photo(number, (8, 8)), f"data/{'ill' if patient % 4 == 0 else 'well'}/p{patient}_{number}.png")
    validated = []
    for fold in range(4):
        data = open_data(folder(group=r"/p(\d+)_", folds=4), fold)
        patients = [{name.split("_")[0] for name in split} for split in names(data)]
        assert sum(map(len, patients)) == 40
        assert [Counter(name[:3] for name in split) for split in patients[1:]] == [{"ill": 2, "wel": 6}] * 2
        validated += patients[1]
    assert len(set(validated)) == 32
    assert set(Counter(data.train.groups()).values()) == {2}
    shutil.copytree("data/ill", "test/ill")
    save(photo(99), "test/ill/unnamed.png")
    assert (
        "10 group(s) of the test" in open_data(folder(group=r"/p(\d+)_", test={"data_path": "test"})).test.warnings[0]
    )


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("(", "is not a regular expression"), ("^a/.", "nothing in 10 of the 20 paths .* 'b/1.png'"), ("^.", "too few")],
)
def test_patterns_that_give_no_groups(pattern, message):
    write_photos()
    with pytest.raises(vega.ConfigError, match=message):
        open_data(folder(group=pattern))


@pytest.mark.parametrize("seed", range(5))
def test_cuts_of_uneven_groups_are_nested_whole_and_train_every_label(seed):
    rng = np.random.default_rng(seed)
    groups, flags = rng.geometric(0.03, 300), rng.random((300, 6)) < [0.5, 0.3, 0.1, 0.03, 0.02, 0.02]
    small, large = (first_part(300, portion, flags, groups) for portion in (0.3, 0.8))
    assert large[small].all()
    assert not set(groups[large]) & set(groups[~large])
    assert abs(large.sum() - 240) <= np.bincount(groups).max() / 2
    assert (flags[small].any(0) == flags.any(0)).all()


def test_every_class_trains_and_a_lone_image_is_refused_only_on_request():
    write_photos(count=20)
    save(photo(99), "data/rare/only.png")
    assert "rare/only.png" in open_data(folder(train_portion=0.2)).train.names()
    assert "1 class(es), such as" in open_data(folder(train_portion=0.07)).train.warnings[0]
    with pytest.raises(InputError, match=r"the class 'rare' has only one image, data/rare/only\.png"):
        refuse_lone_images(list_images(Path("data")))
    save(photo(98), "data/rare/other.png")
    refuse_lone_images(list_images(Path("data")))
    with pytest.raises(InputError, match="all images of the class 'rare' are in the group 'o'"):
        refuse_lone_images(with_groups(list_images(Path("data")), "/(.)", is_cut=True))


def test_altered_copies_stay_on_one_side_at_every_size():
    write_photos()
    for number in range(0, 20, 2):
        changed = photo(number).resize([(64, 48), (48, 36), (300, 300)][number % 3], Image.Resampling.LANCZOS)
        save(changed, f"data/{'b' if number == 4 else 'a'}/{number}.jpg", quality=90)
    data = open_data(folder())
    assert sum(map(len, names(data))) == 30
    assert sum(len({Path(name).stem for name in split}) for split in names(data)) == 20
    counted, conflicting = data.train.warnings
    assert "10 of the 30 images are copies of others" in counted
    assert conflicting.endswith("labeled differently from their copies: a/4.png (a) and b/4.jpg (b)")
    assert data.test.warnings == ()
    for other in (folder(4), folder(100, channels=1), folder(cached=False)):
        assert names(open_data(other)) == names(data)


def test_altered_copies_are_left_out_of_the_users_own_splits():
    for first, split in enumerate(["train", "val", "test"]):
        write_photos(f"data/{split}", 3, 10 * first)
    save(photo(0), "data/val/a/of train.jpg", quality=90)
    save(photo(1, (128, 96)), "data/test/b/of train.jpg", quality=90)
    save(photo(10), "data/test/a/of val.jpg", quality=90)
    data = open_data(folder())
    assert list(map(len, names(data))) == [6, 6, 6]
    assert data.test.warnings[0].startswith("2 of the 8 test images are copies")


def test_similar_images_are_not_copies():
    rng = np.random.default_rng(0)
    for number in range(6):
        drawing, marked = Image.new("1", (105, 105), 1), photo(0, (200, 200))
        ImageDraw.Draw(drawing).line([30, 20, 50 + 2 * number, 80], width=2)
        ImageDraw.Draw(marked).rectangle([20 * number, 9, 20 * number + 4, 13], "white")
        texture = np.linspace(90, 130, 64) + rng.normal(0, 3, (64, 64))
        tinted = Image.new("RGB", (30, 30), [(200, 60, 60), (60, 131, 60), (102, 102, 102)][number % 3])
        ImageDraw.Draw(tinted).rectangle([5, 5, 12 + 9 * (number // 3), 20], "black")
        kinds = {"drawing": drawing, "marked": marked, "texture": Image.fromarray(texture.astype(np.uint8))}
        for kind, image in (kinds | {"tinted": tinted}).items():
            save(image, f"data/{kind}/{number}.png")
    assert open_data(folder()).everything.groups() is None


def test_the_first_version_cuts_as_if_there_were_no_copies(monkeypatch):
    write_photos()
    expected = names(open_data(folder()))
    for number in range(0, 10, 2):
        shutil.copy(f"data/a/{number}.png", f"data/a/{number + 10}.png")
    assert names(open_data(folder())) != expected
    for module in (files, splits):
        monkeypatch.setattr(module, "data_preparation", lambda: 1)
    assert names(open_data(folder())) == expected


@pytest.mark.parametrize("channels", [1, 3])
def test_small_images_are_decoded_once_and_give_the_same_bytes_at_any_size(channels, monkeypatch):
    write_photos(size=(24, 18), suffix="jpg")
    monkeypatch.setattr(files, "_REMEMBERED_BYTES", 7 * channels * 50 * 41)
    paths = open_data(folder([18, 24], channels=channels)).everything.paths()
    for size, decodes_again in (([50, 41], False), ([20, 9], False), ([3, 3], True)):
        expected = np.stack(
            [decoding.decode(path, decoding.Sizing(rows=size[0], columns=size[1]), channels) for path in paths]
        )
        stored = set(prepared_folder().glob("*.data"))
        with monkeypatch.context() as patch:
            if not decodes_again:
                patch.setattr(decoding, "opened_picture", None)
            source = open_data(folder(size, channels=channels)).train.parts[0].source
            for rows in (torch.tensor([12, 3, 5]), torch.arange(20), torch.arange(20)):
                assert np.array_equal(source.read(rows), expected[rows])
        assert (set(prepared_folder().glob("*.data")) == stored) == (size[0] == 50)
