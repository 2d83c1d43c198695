"""The operations of augmentation policies, and their search."""

import numpy as np
import pytest
import torch
from helpers import digits, digits_search, one_trial, run, step_problems, trials, write
from PIL import Image, ImageEnhance, ImageOps

import vega
from vega.datasets.operations import Invert, Policy
from vega.registry.builtins import LEVELLED_OPERATIONS

PICTURE = Image.fromarray(np.random.default_rng(0).integers(40, 200, (6, 8, 3), np.uint8)).resize(
    (48, 32), Image.NEAREST
)


def moved(*matrix):
    return PICTURE.transform(PICTURE.size, Image.AFFINE, matrix, Image.BILINEAR)


PILLOWS = {
    **{
        name: getattr(ImageEnhance, name)(PICTURE).enhance(1.54)
        for name in ("Brightness", "Color", "Contrast", "Sharpness")
    },
    "Posterize": ImageOps.posterize(PICTURE, 5),
    "Solarize": ImageOps.solarize(PICTURE, 52),
    "Invert": ImageOps.invert(PICTURE),
    "AutoContrast": ImageOps.autocontrast(PICTURE),
    # Pillow divides by a whole number, which is right only for large pictures.
    "Equalize": ImageOps.equalize(PICTURE.resize((960, 640), Image.NEAREST)).resize(PICTURE.size, Image.NEAREST),
    "Rotate": PICTURE.rotate(-24, Image.BILINEAR),
    "Translate_X": moved(1, 0, 8, 0, 1, 0),
    "Translate_Y": moved(1, 0, 0, 0, 1, 8),
    "Shear_X": moved(1, 0.24, -0.24 * 16, 0, 1, 0),
    "Shear_Y": moved(1, 0, 0, 0.24, 1, -0.24 * 24),
}


def as_batch(picture):
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1)[None]


@pytest.mark.parametrize("name", LEVELLED_OPERATIONS.split())
def test_each_does_what_pillow_does_to_bytes_and_floats(name):
    operation = vega.ClassFactory.get_cls("dataset.transforms", name)(level=8)
    images, draws = as_batch(PICTURE), torch.full((1, operation.draws), 0.9)
    changed, expected = operation(images, draws).float(), as_batch(PILLOWS[name]).float()
    assert (changed - expected).abs().quantile(0.9) <= 1
    assert (changed - expected).abs().mean() < (images - expected).abs().mean() / 2
    assert (operation(images / 255, draws) * 255 - changed).abs().max() <= 0.51
    assert operation.for_evaluation() is None
    assert operation(torch.zeros(2, 1, 1, 1), draws.expand(2, -1)).isfinite().all()


def test_normalised_images_are_refused_before_step_one():
    data = {"type": "Digits", "transforms": [{"type": "Normalize", "mean": 0.5, "std": 0.2}, "Invert"]}
    assert "put it before Normalize" in step_problems(digits(dataset=data), reads_data=True)


def test_a_policy_applies_at_most_two_operations_with_their_probabilities():
    class Count(Invert):
        def _change(self, pixels, uniform):
            return pixels + self.level

    def shares(entries):
        policy, images = Policy(entries), torch.zeros(4000, 1, 1, 1, dtype=torch.uint8)
        draws = torch.rand(len(images), policy.draws, generator=torch.Generator().manual_seed(0))
        return (policy(images, draws).flatten().bincount() / len(images)).tolist()

    assert shares([(Count(level=1), 1)] * 5) == pytest.approx([0.2, 0.3, 0.5], abs=0.03)
    assert shares([(Count(level=1), 0.25), (Count(level=9), 0)]) == pytest.approx([0.8, 0.2], abs=0.03)


def test_a_schedule_is_replayed_round_by_round():
    brightness = []

    @vega.ClassFactory.register("trainer.callback")
    class Watch(vega.Callback):
        def after_train_step(self, index, logs):
            brightness.append(float(logs["train_batch"][0].mean()))

    rounds = {str(n): {"trainer.augment.Invert.probability": chance} for n, chance in enumerate([0, 1])}
    data = {"type": "Digits", "transforms": ["ToTensor"]}
    augment = {"Invert": {"probability": 1}}
    one_trial(digits(dataset=data, epochs=4, max_train_steps=1, callbacks="Watch", augment=augment, all_configs=rounds))
    assert [value > 0.45 for value in brightness] == [False, False, True, True]
    assert "did you mean 'Invert'" in step_problems(digits(augment={"Invret": {}}))


@pytest.mark.usefixtures("inline")
def test_pba_searches_the_named_operations_and_hands_its_schedule_on():
    step = digits_search([], max_train_steps=2)
    step["search_algorithm"] = {"type": "PBAHpo", "policy": {"config_count": 3, "each_epochs": 1, "total_rungs": 2}}
    step["search_space"] = {
        "type": "SearchSpace",
        "transformers": [{"Cutout": True}, {"Rotate": True}, {"Color": False}],
    }
    write("", pba=step, train=digits(epochs=2, max_train_steps=2, callbacks="PbaTrainerCallback"))
    run()
    (trained,) = trials(1)
    keys = {f"trainer.augment.{name}.{key}" for name in ("Cutout", "Rotate") for key in ("level", "probability")}
    assert [set(values) for values in trained["hps"]["trainer.all_configs"].values()] == [keys, keys]
