"""Images with boxes: the three forms of labels, what is refused, and how boxes follow their images."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from dense_helpers import noise, save, write_text
from helpers import open_data

import vega
from vega.datasets.augmentations import RandomAffine, RandomHorizontalFlip
from vega.datasets.boxes import CLASS, IS_UNSURE, NOTHING, Boxes
from vega.datasets.loaders import make_loader
from vega.datasets.operations import Policy, Shear_X, Translate_Y

# Each image is 30 wide and 20 high. The last has no object.
OBJECTS = [[("cat", 3, 2, 15, 10), ("dog", 0, 10, 30, 20)], [("dog", 6, 4, 9, 8)], [("cat", 3, 2, 9, 8)], []]
NAMES = ["cat", "dog"]


def voc_text(objects, width=30):
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    entries = (f"<object><name>{name}</name><bndbox>{corners.format(*box)}</bndbox></object>" for name, *box in objects)
    return f"<annotation><size><width>{width}</width><height>20</height></size>{''.join(entries)}</annotation>"


def voc(images="JPEGImages/", labels="Annotations/"):
    for number, objects in enumerate(OBJECTS):
        save(f"d/{images}{number}.png", noise(number))
        write_text(f"d/{labels}{number}.xml", voc_text(objects))


def yolo(images="images/train/", labels="labels/train/", names=("data.yaml", "names:\n  0: cat\n  1: dog\n")):
    write_text(f"d/{names[0]}", names[1])
    for number, objects in enumerate(OBJECTS):
        save(f"d/{images}{number}.png", noise(number))
        lines = (
            f"{NAMES.index(name)} {(x + r) / 60} {(y + b) / 40} {(r - x) / 30} {(b - y) / 20}\n"
            for name, x, y, r, b in objects
        )
        if objects:
            write_text(f"d/{labels}{number}.txt", "".join(lines))


def coco(images="train2017/", labels="annotations/instances_train2017.json", first="cat", **changes):
    for number in range(len(OBJECTS)):
        save(f"d/{images}{number}.png", noise(number))
    content = {
        "images": [{"id": n + 5, "file_name": f"{n}.png", "width": 30, "height": 20} for n in range(len(OBJECTS))],
        "annotations": [
            {"image_id": n + 5, "category_id": 7 * NAMES.index(name) + 1, "bbox": [x, y, r - x, b - y], **changes}
            for n, objects in enumerate(OBJECTS)
            for name, x, y, r, b in objects
        ],
        "categories": [{"id": 1, "name": first}, {"id": 8, "name": "dog"}],
    }
    write_text(f"d/{labels}", json.dumps(content))


def opened(**keys):
    return open_data({"type": "DetectionDataset", "data_path": "d", "image_size": 32, **keys})


@pytest.mark.parametrize(
    "write",
    [
        voc,
        lambda: voc("", ""),
        yolo,
        lambda: yolo("train/images/", "train/labels/", ("data.yaml", "nc: 2\nnames: ['cat', 'dog']\n")),
        lambda: yolo("", "", ("classes.txt", "cat\r\ndog\r\n\r\n")),
        coco,
        lambda: coco("train/", "train/_annotations.coco.json"),
    ],
)
def test_every_form_gives_the_same_boxes(write):
    write()
    data = opened()
    assert data.preprocessing["classes"] == NAMES
    for found, objects in zip(data.whole_source.boxes, OBJECTS, strict=True):
        wanted = [[x / 30, y / 20, r / 30, b / 20, NAMES.index(name), 0] for name, x, y, r, b in objects]
        np.testing.assert_allclose(found, np.reshape(wanted, (-1, 6)), atol=1e-6)


def test_crowds_and_difficult_objects_are_unsure_and_a_box_without_area_is_left_out():
    voc()
    text = voc_text([("Cat", 1, 1, 5, 5), ("dog", 4, 4, 4, 4)]).replace("<bndbox>", "<difficult>1</difficult><bndbox>")
    write_text("d/Annotations/2.xml", text)
    source = opened().whole_source
    assert (source.num_classes, source.boxes[2][:, CLASS:].tolist()) == (2, [[0, 1]])
    assert "JPEGImages/2.png, have a box without area" in source.warnings[0]
    Path("d").rename("old")
    coco(iscrowd=1)
    assert opened().whole_source.boxes[0][:, IS_UNSURE].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("write", "file", "text", "message"),
    [
        (voc, "Annotations/1.xml", voc_text([("dog", 6, 4, 45, 8)]), r"1.xml, object 1: .*\(45, 8\) lies outside"),
        (voc, "Annotations/1.xml", voc_text([("dog", 9, 4, 6, 8)]), r"1.xml, object 1: .* ends before it begins"),
        (voc, "Annotations/1.xml", voc_text([("dog", 1, "a", 6, 8)]), r"1.xml, object 1: expected numbers"),
        (voc, "Annotations/1.xml", voc_text(OBJECTS[1], 60), r"1.xml: its boxes are for an image 60 wide"),
        (voc, "Annotations/1.xml", "<annotation>", r"1.xml is not whole XML"),
        (yolo, "labels/train/1.txt", "\n2 .5 .5 .1 .1", r"1.txt, line 2: the class 2 has no name in .*data.yaml"),
        (yolo, "labels/train/1.txt", "1 15 10 4 4", r"1.txt, line 1: .* this form counts from 0 to 1"),
        (yolo, "labels/train/1.txt", "1 .5 .5 .1", r"1.txt, line 1: it needs a class"),
        (lambda: coco(category_id=3), "x.md", "", r"2017.json, annotation 1: the class 3 has no name"),
        (lambda: coco(first=None), "x.md", "", r"2017.json, annotation \d: the class 1 has no name"),
        (lambda: coco(bbox=[1, 2]), "x.md", "", r"2017.json, annotation 1: .* four numbers"),
        (coco, "annotations/instances_train2017.json", '{"bbox": 1, "category_id": [', r"2017.json is not JSON"),
        (coco, "annotations/instances_train2017.json", '{"bbox": 1, "category_id": 1}', r"json: the key 'categories'"),
    ],
)
def test_a_bad_label_is_refused_with_its_place(write, file, text, message):
    write()
    write_text(f"d/{file}", text)
    with pytest.raises(vega.InputError, match=message):
        opened()


def test_a_pose_is_no_outline():
    yolo(names=("data.yaml", "kpt_shape: [1, 2]\nnames: [cat, dog]"))
    write_text("d/labels/train/1.txt", "1 0.5 0.5 0.2 0.4 0.55 0.6")
    np.testing.assert_allclose(opened().whole_source.boxes[1], [[0.4, 0.3, 0.6, 0.7, 1, 0]])


def test_mostly_unlabeled_images_are_not_taken_for_empty_ones():
    voc()
    for number in range(10, 15):
        save(f"d/JPEGImages/{number}.png", noise(number))
    with pytest.raises(vega.InputError, match=r"5 of the 9 images have no file of labels.*\n.*10\.png"):
        opened()


def assert_on_the_bright_part(images, rows):
    checked = 0
    for image, (box, *_) in zip(images, rows, strict=True):
        if box[CLASS] != NOTHING and not box[IS_UNSURE]:
            ys, xs = (image[0] > 0.5).nonzero().T
            found = box[:4] * torch.tensor(image.shape[:0:-1]).repeat(2)
            torch.testing.assert_close(
                found, torch.stack([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]).float(), atol=2, rtol=0
            )
            checked += 1
    assert checked >= len(images) / 2


@pytest.mark.parametrize(
    "transform",
    [
        "RandomHorizontalFlip",
        "RandomVerticalFlip",
        "RandomTranspose",
        {"type": "RandomCrop", "size": [40, 56], "padding": [2, 4, 6, 8]},
        {"type": "RandomResizedCrop", "size": 48, "scale": [0.6, 1]},
        {"type": "RandomAffine", "degrees": 20, "translate": 0.1, "scale": [0.8, 1.1], "shear": 10},
        {"type": "RandomRotation", "degrees": 40},
        *("Rotate", "Shear_X", "Shear_Y", "Translate_X", "Translate_Y"),
    ],
    ids=str,
)
def test_boxes_follow_the_zoom_and_each_transform(transform):
    for number in range(10):
        pixels = noise(number, 60, 80) // 8
        pixels[22:34, 30:50] = 255
        save(f"d/images/{number}.png", pixels)
        write_text(f"d/labels/{number}.txt", f"0 0.5 {28 / 60} 0.25 0.2")
    size = 64 if transform == "RandomTranspose" else [48, 64]
    split = opened(image_size=size, zoom=[0.7, 1.2], transforms=[transform], batch_size=6).train
    assert_on_the_bright_part(*next(iter(make_loader(split, training=True))))


def test_boxes_follow_a_policy_and_those_that_leave_the_image_are_dropped():
    images = torch.zeros(16, 1, 40, 60)
    images[..., 10:20, 12:30] = 1
    boxes = Boxes(torch.tensor([0.2, 0.25, 0.5, 0.5, 0, 0]).repeat(16, 1, 1))
    policy = Policy([(Shear_X(level=10), 1), (Translate_Y(level=6), 1), (RandomHorizontalFlip(), 1)])
    uniform = torch.rand(16, policy.draws, generator=torch.Generator().manual_seed(0))
    changed, moved = policy.apply(images, boxes, uniform)
    assert_on_the_bright_part(changed, moved.rows)
    shifts = torch.tensor([[0.5, 0.5, 0.5, x, 0.5] for x in (0.0, 0.3, 0.45)])
    moved = RandomAffine(translate=1).apply(images[:3], Boxes(boxes.rows[:3]), shifts)[1]
    assert moved.rows[:, 0, CLASS:].tolist() == [[NOTHING, 1], [0, 1], [0, 0]]
