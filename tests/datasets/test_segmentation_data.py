"""Images with masks: their forms, their layouts, their crops, and what is refused."""

from pathlib import Path

import numpy as np
import pytest
import torch
from dense_helpers import noise, save, write_shapes, write_text
from helpers import open_data
from PIL import Image

import vega
from vega.datasets.dense import segmentation
from vega.datasets.loaders import make_loader
from vega.problems.dense import IGNORED

CLASSES = np.repeat(np.arange(30) // 10, 20).reshape(30, 20).T.astype(np.uint8)  # three stripes
COLORS = np.array([[0, 0, 0], [0, 200, 0], [200, 0, 0]], np.uint8)


def with_palette(indices, colors):
    picture = Image.fromarray(indices)
    picture.putpalette(colors.tobytes())
    return picture


def write(mask=lambda number: CLASSES, image="d/images/{}.png", name="d/masks/{}.png", numbers=range(6)):
    for number in numbers:
        save(image.format(number), noise(number))
        save(name.format(number), mask(number))


def opened(**keys):
    return open_data({"type": "SegmentationDataset", "data_path": "d", **keys})


def first_target(split):
    return next(iter(make_loader(split, training=False)))[1][0].numpy()


@pytest.mark.parametrize(
    ("mask", "names"),
    [
        (lambda _: CLASSES, ["0", "1", "2"]),
        (lambda _: CLASSES.astype(np.uint16) * 300, ["0", "300", "600"]),
        (lambda _: np.array([0, 128, 255], np.uint8)[CLASSES], ["0", "128", "255"]),
        (lambda _: COLORS[CLASSES], ["0", "#00c800", "#c80000"]),
        (lambda _: np.dstack([CLASSES] * 3), ["0", "1", "2"]),
        (lambda _: with_palette(CLASSES, COLORS), ["0", "1", "2"]),
        (lambda n: with_palette(2 - CLASSES, COLORS[::-1]) if n % 2 else with_palette(CLASSES, COLORS), None),
        (lambda n: COLORS[CLASSES] if n % 2 else with_palette(CLASSES, COLORS), None),
    ],
    ids=["index", "16 bits", "grays", "colors", "gray as RGB", "palette", "reordered palettes", "mixed modes"],
)
def test_every_form_of_mask_gives_the_same_classes(mask, names):
    write(mask)
    data = opened()
    assert data.preprocessing["classes"] == (names or ["0", "#00c800", "#c80000"])
    for number in range(6):
        assert np.array_equal(data.whole_source.raw(number)[1], CLASSES + 1)
    target = first_target(data.val)
    assert np.array_equal(target[:20, :30], CLASSES)
    assert (target.shape, (target == IGNORED).sum()) == ((32, 32), 32 * 32 - 600)


@pytest.mark.parametrize(
    ("values", "keys", "wanted"),
    [
        ([0, 255, 255], {}, [0, 1, 1]),
        ([0, 1, 255], {}, [0, 1, IGNORED]),
        ([0, 1, 255], {"ignore_value": []}, [0, 1, 2]),
        ([0, 1, 11], {"ignore_value": 0}, [IGNORED, 0, 1]),
        (COLORS, {"ignore_value": "#00C800"}, [0, IGNORED, 1]),
    ],
)
def test_what_is_ignored(values, keys, wanted):
    write(lambda _: np.array(values, np.uint8)[CLASSES])
    assert first_target(opened(**keys).val)[0, :30:10].tolist() == wanted


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("d/SPLIT/images/{}.jpg", "d/SPLIT/masks/{}.png"),
        ("d/Images/SPLIT/a{}.png", "d/annotations/SPLIT/A{}_mask.png"),
        ("d/SPLIT/{}.png", "d/SPLIT_masks/{}.gif"),
        ("d/SPLIT/{}.jpg", "d/SPLIT/{}_mask.png"),
    ],
)
def test_splits_are_found_above_or_below_the_roles_and_an_unlabeled_test_folder_is_none(image, mask):
    for split, numbers in (("train", range(5)), ("valid", range(5, 7))):
        write(image=image.replace("SPLIT", split), name=mask.replace("SPLIT", split), numbers=numbers)
    save(image.replace("SPLIT", "test").format(9), noise(9))
    data = opened(test_portion=0)
    assert (data.plan.own_splits, len(data.whole_source), len(data.val)) == (("train", "val"), 5, 2)


def test_a_test_folder_is_never_trained_on_and_images_of_no_split_are_counted():
    write()
    write(image="d/test/images/{}.png", name="d/test/masks/{}.png", numbers=[7, 8])
    assert (len(opened().whole_source), opened().test.names()) == (6, ["test/images/7.png", "test/images/8.png"])
    write(image="d/train/images/{}.png", name="d/train/masks/{}.png", numbers=range(10, 15))
    assert opened().train.warnings == ("6 image(s), such as images/0.png, belong to no split and are not used",)


def test_a_palette_is_heeded_by_colors_to_ignore_and_by_other_splits():
    colors = np.array([[0, 0, 0], [9, 0, 0], [255, 255, 255]], np.uint8)
    write(lambda _: with_palette(CLASSES, colors))
    assert opened(ignore_value="#ffffff").preprocessing["mask_values"] == [0, 1]
    write(lambda _: with_palette(CLASSES, colors[::-1]), "t/images/{}.png", "t/masks/{}.png", [7])
    with pytest.raises(vega.InputError, match=r"7\.png has another palette"):
        opened(test={"data_path": "t"}).test  # noqa: B018


def test_many_small_objects_are_no_blur_and_a_repainted_mask_changes_the_digest():
    many = np.zeros((20, 30), np.uint8)
    many[:6] = np.arange(45).reshape(3, 15).repeat(2, 0).repeat(2, 1)
    write(lambda _: many)
    assert (first := opened()).num_classes == 45
    save("d/masks/0.png", many[::-1])
    assert opened().whole_source.digest != first.whole_source.digest


def test_pascal_voc_is_read_by_its_lists():
    mask = with_palette(np.array([0, 15, 255], np.uint8)[CLASSES], np.arange(768).astype(np.uint8))
    write(lambda _: mask, "d/VOC2012/JPEGImages/{}.jpg", "d/VOC2012/SegmentationClass/{}.png")
    save("d/VOC2012/JPEGImages/boxes_only.jpg", noise(20))
    save("d/VOC2012/SegmentationObject/0.png", CLASSES)
    for name, stems in (("train", "0\n1\n2\n3\n"), ("val", "4\r\n5\r\n"), ("trainval", "0\n")):
        write_text(f"d/VOC2012/ImageSets/Segmentation/{name}.txt", stems)
    data = opened(test_portion=0)
    assert (data.preprocessing["mask_values"], data.val.names()[1]) == ([0, 15], "VOC2012/JPEGImages/5.jpg")


def test_cityscapes_has_its_19_classes_and_no_test_split():
    for split, numbers in (("train", range(4)), ("val", [4]), ("test", [5])):
        image, mask = f"d/leftImg8bit/{split}/ulm/ulm_{{}}_leftImg8bit.png", f"d/gtFine/{split}/ulm/ulm_{{}}_gtFine_"
        write(lambda _: np.array([7, 26, 4], np.uint8)[CLASSES], image, f"{mask}labelIds.png", numbers)
        write(lambda _: COLORS[CLASSES], image, f"{mask}color.png", numbers)
    data = open_data({"type": "Cityscapes", "data_path": "d"})
    assert (data.num_classes, data.preprocessing["classes"][13], data.is_test_carved) == (19, "car", True)
    assert first_target(data.val)[0, :30:10].tolist() == [0, 13, IGNORED]


def blurred():
    return np.array(Image.fromarray(np.kron(np.eye(2), np.full((32, 32), 255)).astype(np.uint8)).rotate(20, 3))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: Path("d/masks/3.png").unlink(), r"1 of the 6 images have no mask .*\n.*images/3.png"),
        (lambda: save("d/masks/3.png", CLASSES[:10]), r"masks/3.png: it has 10 x 30 pixels, but .* 20 x 30"),
        (lambda: save("d/masks/3.png", CLASSES * 99, format="JPEG"), r"masks/3.png: it has \d+ different .* JPEG"),
        (lambda: save("d/masks/3.png", blurred()), r"masks/3.png: it has \d+ different values.* blurred"),
        (lambda: write_text("d/masks/3.png", "text"), r"masks/3.png: it is not an image"),
        (lambda: write_text("d/images/3.png", "text"), r"images/3.png: it is not an image"),
        (lambda: save("d/masks/3.bmp", CLASSES), r"3.bmp and .*3.png have the same name"),
        (lambda: write(lambda _: CLASSES * 0), "1 value.* need from 2"),
        (
            lambda: write(lambda n: (CLASSES > 0).astype(np.uint8) * [1, 255][n % 2]),
            "0.png has the values 0 and 1, but",
        ),
    ],
)
def test_bad_data_is_refused_with_its_file(spoil, message):
    write()
    spoil()
    with pytest.raises(vega.InputError, match=message):
        opened()


def test_a_value_that_only_the_test_masks_have_is_refused():
    write()
    write(lambda _: CLASSES + 1, "t/images/{}.png", "t/masks/{}.png", [7])
    with pytest.raises(vega.InputError, match=r"7\.png has the value 3, which no training mask has"):
        opened(test={"data_path": "t"}).test  # noqa: B018


@pytest.mark.parametrize("cached", [True, False])
def test_a_crop_keeps_its_mask_on_its_image_and_depends_only_on_the_seed_and_the_epoch(cached):
    write_shapes("d")
    turns = ["RandomHorizontalFlip", "RandomTranspose", {"type": "RandomRotation", "degrees": 30}]
    split = opened(crop_size=48, zoom=[0.5, 2], transforms=turns, cached=cached, batch_size=4).train
    loader = make_loader(split, training=True)
    images, masks = (torch.cat(parts) for parts in zip(*loader, strict=True))
    is_red, is_blue = images[:, 0] > 0.6, images[:, 2] > 0.6
    assert ((is_red * 1 + is_blue * 2) == masks)[masks != IGNORED].float().mean() > 0.99
    assert set(masks.unique().tolist()) == {IGNORED, 0, 1, 2}
    assert torch.equal(next(iter(make_loader(split, training=True)))[0], images[:4])
    loader.set_epoch(1)
    assert not torch.equal(next(iter(loader))[0], images[:4])


def test_large_images_are_scored_in_tiles_that_cover_them_and_stay_in_one_split(monkeypatch):
    monkeypatch.setattr(segmentation, "TILE_SIDE", 16)
    write(numbers=range(10))
    data = opened()
    assert len(data.whole_source) == 40
    assert sum(int((target != IGNORED).sum()) for _, target in make_loader(data.test, training=False)) == 2 * 600
    assert len(set(data.test.names())) == 2


def test_scored_images_are_never_cut_and_a_resize_is_refused():
    write()
    data = opened(crop_size=32, transforms=[{"type": "RandomResizedCrop", "size": 16}])
    assert (first_target(data.train).shape, first_target(data.val).shape) == ((16, 16), (32, 32))
    with pytest.raises(vega.InputError, match="would resize or cut the images that are scored"):
        opened(transforms=[{"type": "Resize", "size": 16}])
