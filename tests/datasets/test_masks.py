"""Targets that lie on an image move with it, or the transform is refused."""

import itertools
from collections import namedtuple

import pytest
import torch
from helpers import digits, open_data, performance, step_problems
from PIL import Image
from torch.utils.data import TensorDataset

import vega
from vega.config.diagnostics import raising
from vega.config.node import Node
from vega.datasets.loaders import make_loader
from vega.trainer.replay import read_policy

MOVEMENTS = [
    "RandomHorizontalFlip",
    "RandomVerticalFlip",
    {"type": "RandomCrop", "size": 20, "padding": 4},
    {"type": "RandomCrop", "padding": 4, "padding_mode": "reflect"},
    {"type": "RandomResizedCrop", "size": [40, 36], "scale": [0.3, 1]},
    {"type": "RandomAffine", "degrees": 40, "translate": 0.2, "scale": [0.8, 1.2], "shear": 10},
    {"type": "RandomRotation", "degrees": 90},
    {"type": "Resize", "size": [37, 50]},
    {"type": "CenterCrop", "size": 14},
    {"type": "ResizedCenterCrop", "size": 28},
    {"type": "RandomWarp", "strength": 0.1},
    *({"type": name, "level": 9} for name in ("Rotate", "Shear_X", "Shear_Y", "Translate_X", "Translate_Y")),
]
FLIP_AND_CROP = ["RandomHorizontalFlip", {"type": "RandomCrop", "size": 20, "padding": 2}]
NUMBERS = itertools.count()
CLASSES = torch.tensor([0, 100, 250], dtype=torch.uint8)
# Each image shows its own mask, in blocks of 8 x 8 pixels, so the two can be compared after any movement.
MASKS = CLASSES[torch.randint(3, (30, 3, 4), generator=torch.Generator().manual_seed(0))]
MASKS = MASKS.repeat_interleave(8, 1).repeat_interleave(8, 2)
IMAGES = MASKS[:, None].repeat(1, 3, 1, 1)


def split_of(make, transforms):
    vega.ClassFactory.register_cls(make, "dataset", name := f"Own{next(NUMBERS)}")
    return open_data({"type": name, "batch_size": 7, "transforms": transforms}).train


def pairs(target, image=lambda row: IMAGES[row]):
    return lambda: [(image(row), target(row)) for row in range(len(IMAGES))]


def picture(row):
    return Image.fromarray(IMAGES[row].permute(1, 2, 0).numpy())


def epoch(split, policy=None):
    loader = make_loader(split, training=True)
    if policy:
        with raising() as diagnostics:
            loader.augment_first(read_policy(Node.of(policy), diagnostics))
    return [torch.cat(parts) for parts in zip(*loader, strict=True)]


def assert_aligned(images, masks):
    shown, masks = images[:, 0] * 255, masks.reshape(images[:, 0].shape)
    assert set(masks.unique().tolist()) == {0, 100, 250}
    is_plain = torch.isin(shown.round(), CLASSES.float())  # the others are blends at the blocks' edges
    assert is_plain.float().mean() > 0.5
    assert (shown.round() != masks)[is_plain].float().mean() < 0.004


@pytest.mark.parametrize("movement", MOVEMENTS, ids=str)
def test_each_movement_takes_the_mask_along(movement):
    for make in (lambda: TensorDataset(IMAGES, MASKS), pairs(lambda row: MASKS[row].long())):
        assert_aligned(*epoch(split_of(make, [movement])))


@pytest.mark.parametrize(
    "mask",
    [
        lambda row: MASKS[row].numpy(),
        lambda row: MASKS[row].numpy()[..., None],
        lambda row: MASKS[row][None].float(),
        lambda row: Image.fromarray(MASKS[row].numpy()),
        lambda row: Image.fromarray(MASKS[row].numpy()).convert("P"),
    ],
)
def test_masks_in_any_form(mask):
    assert_aligned(*epoch(split_of(pairs(mask, picture), [*FLIP_AND_CROP, {"type": "Rotate"}])))


def test_a_policy_moves_the_mask_and_changes_none_of_its_values():
    split = split_of(lambda: TensorDataset(IMAGES, MASKS), [])
    assert_aligned(*epoch(split, {name: {"level": 8} for name in ("Rotate", "Shear_X", "Translate_Y")}))
    images, masks = epoch(split, {"Invert": {}, "Cutout": {}})
    assert torch.equal(masks, epoch(split)[1])
    assert not torch.equal(images, epoch(split)[0])


def test_a_target_that_is_an_image_is_resampled_as_the_image_is_and_large_ids_stay_exact():
    noise = torch.rand(30, 3, 24, 32)
    for transforms in (MOVEMENTS[:8], ["RandomWarp"]):
        images, targets = epoch(split_of(lambda: TensorDataset(noise, noise), transforms))
        assert torch.allclose(images, targets, atol=1e-5)
    ids = epoch(split_of(lambda: TensorDataset(IMAGES, MASKS.long() + 2**40 + 1), MOVEMENTS[:2]))[1]
    assert (ids - 2**40 - 1).unique().tolist() == [0, 100, 250]


def test_a_target_of_another_resolution_is_flipped_but_not_cropped():
    half = pairs(lambda row: MASKS[row, ::2, ::2])
    images, masks = epoch(split_of(half, MOVEMENTS[:2]))
    assert_aligned(images[..., ::2, ::2], masks)
    assert_aligned(
        *epoch(split_of(half, [{"type": "Resize", "size": 12, "interpolation": "nearest"}, MOVEMENTS[2] | {"size": 8}]))
    )
    with pytest.raises(vega.InputError, match="RandomCrop moves the image, and a target of 12 x 16 values"):
        epoch(split_of(half, FLIP_AND_CROP))


def test_a_named_tuple_stays_one_and_all_its_masks_move():
    Item = namedtuple("Item", ["image", "extra", "mask"])
    items = [Item(IMAGES[row], {"edges": MASKS[row], "name": "a"}, MASKS[row]) for row in range(30)]
    batch = next(iter(make_loader(split_of(lambda: items, FLIP_AND_CROP), training=True)))
    assert_aligned(batch.image, batch.mask)
    assert torch.equal(batch.extra["edges"], batch.mask)


@pytest.mark.parametrize(
    ("target", "named"),
    [
        (lambda row: torch.tensor([[1.0, 2, 9, 8]] * 3), "look like points or boxes"),
        (lambda row: torch.tensor([1.0, 2, 9, 8 + row]), "the corners of a box"),
        (lambda row: {"boxes": torch.rand(4), "label": 1}, "the target's 'boxes'"),
    ],
)
def test_boxes_are_refused_before_step_one(target, named):
    vega.ClassFactory.register_cls(pairs(target), "dataset", "Own")
    found = step_problems(digits(dataset={"type": "Own", "transforms": FLIP_AND_CROP}), reads_data=True)
    assert "RandomHorizontalFlip moves the image" in found
    assert named in found


def test_rows_of_numbers_are_left_alone():
    numbers = torch.randn(30, 4, generator=torch.Generator().manual_seed(0))
    make = pairs(lambda row: numbers[row])
    assert torch.equal(epoch(split_of(make, FLIP_AND_CROP))[1], epoch(split_of(make, []))[1])


def test_a_users_transform_must_say_that_it_moves_nothing():
    @vega.ClassFactory.register(vega.ClassType.TRANSFORM)
    def shaken(image):
        return image + torch.rand(()) / 1000

    make = pairs(lambda row: MASKS[row])
    with pytest.raises(vega.InputError, match=r"shaken may move the image.*`moves_pixels = False`"):
        epoch(split_of(make, ["ToTensor", "shaken"]))
    shaken.moves_pixels = False
    assert_aligned(*epoch(split_of(make, [*FLIP_AND_CROP, "ToTensor", "shaken"])))


def written_for_vega(read):
    members = {"splits": ("train",), "__len__": lambda self: 30, "__getitem__": lambda self, row: read(self, row)}
    return type("Own", (vega.Dataset,), members)


def seeded_alike(self, row):
    seed = int(torch.randint(1000, ()))
    torch.manual_seed(seed)
    image = self.transforms(picture(row))
    torch.manual_seed(seed)
    return image, self.transforms(MASKS[row][None])


@pytest.mark.parametrize(
    "read",
    [
        lambda self, row: (self.transforms(picture(row)), MASKS[row].numpy()),
        lambda self, row: self.transforms(picture(row), Image.fromarray(MASKS[row].numpy())),
        seeded_alike,
    ],
)
def test_a_data_set_that_calls_its_transforms_itself(read):
    from vega.datasets import Adapter

    assert_aligned(*epoch(split_of(written_for_vega(read), FLIP_AND_CROP)))
    loader = Adapter(written_for_vega(read)(transforms=FLIP_AND_CROP, batch_size=30)).loader
    assert_aligned(*next(iter(loader)))


@pytest.mark.parametrize(
    "read",
    [
        lambda self, row: (self.transforms(picture(row)), self.transforms(MASKS[row][None])),
        lambda self, row: (self.transforms(IMAGES[row]).flip(1), MASKS[row].flip(0)),
    ],
)
def test_such_a_data_set_is_refused_where_the_two_would_part(read):
    with pytest.raises(vega.InputError, match=r"image, target = self\.transforms\(image, target\)"):
        epoch(split_of(written_for_vega(read), FLIP_AND_CROP))


def test_segmentation_is_learnt_with_flips_a_policy_and_mixup():
    masks = (MASKS > 0).long()
    vega.ClassFactory.register_cls(lambda: TensorDataset((masks[:, None] * 255).byte(), masks), "dataset", "Own")

    @vega.ClassFactory.register(vega.ClassType.METRIC)
    class Pixels(vega.MetricBase):
        __metric_name__ = "pixel_accuracy"

        def reset(self):
            self.right = []

        def __call__(self, output, target):
            self.right.append(float((output.argmax(1) == target).float().mean()))

        def summary(self):
            return min(self.right)

    step = digits(
        metric={"type": "Pixels"},
        desc={"type": "torch.nn.Conv2d", "in_channels": 1, "out_channels": 2, "kernel_size": 1},
        dataset={"type": "Own", "batch_size": 3, "transforms": MOVEMENTS[:2]},
        epochs=4,
        optimizer={"type": "Adam", "params": {"lr": 0.3}},
        augment={"Translate_X": {"level": 8}},
        mixup=0.05,
    )
    assert performance(step)["loss"] < 0.1


@pytest.mark.parametrize(
    "item_of",
    [
        lambda image: (image, image),
        lambda image: (image + 0.0, image),
        lambda image: (image + torch.randn(()) * 1e-6, image.clone()),
        lambda image: (image, (image[0] * 255).round().long()),
    ],
)
def test_a_target_that_is_made_from_the_transformed_image_is_not_moved_again(item_of):
    dataset = written_for_vega(lambda self, row: item_of(self.transforms(IMAGES[row] / 255)))
    images, targets = epoch(split_of(dataset, FLIP_AND_CROP))
    shown = images if targets.is_floating_point() else images[:, 0] * 255
    assert torch.allclose(shown, targets.float(), atol=1e-3)


@pytest.mark.parametrize("others", [[0], [1, 2]], ids=["two views", "a triplet"])
def test_several_images_of_an_item_are_augmented_each_on_its_own(others):
    def read(self, row):
        pictures = {step: picture((row + step) % 30) for step in (0, *others)}
        return tuple(self.transforms(pictures[step]) for step in (0, *others))

    first, second, *_ = epoch(split_of(written_for_vega(read), FLIP_AND_CROP))
    assert not torch.equal(first, second)


@pytest.mark.parametrize("shape", [(4,), (3, 4)])
def test_boxes_in_fractions_of_the_image_go_with_a_resizing(shape):
    boxes = torch.tensor([0.1, 0.2, 0.6, 0.7]).expand(shape)
    make = pairs(lambda row: boxes + row / 100)
    assert torch.equal(epoch(split_of(make, [{"type": "Resize", "size": [9, 9]}]))[1], epoch(split_of(make, []))[1])


@pytest.mark.parametrize("target", [torch.eye(10)[:4], torch.tensor([1.7, 30, 70, 2000])], ids=["codes", "numbers"])
def test_a_target_that_only_looks_spatial_can_be_left_alone(target):
    vega.ClassFactory.register_cls(pairs(lambda row: target), "dataset", "Own")
    section = {"type": "Own", "batch_size": 7, "transforms": FLIP_AND_CROP}
    with pytest.raises(vega.InputError, match="move_targets: false"):
        epoch(open_data(section).train)
    assert (epoch(open_data(section | {"move_targets": False}).train)[1] == target).all()
