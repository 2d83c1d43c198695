"""Images for super-resolution, alone or in pairs."""

from pathlib import Path

import numpy as np
import pytest
import torch
from dense_helpers import noise, save
from helpers import open_data
from PIL import Image

import vega
from vega.datasets.dense import super_resolution
from vega.datasets.loaders import make_loader


def opened(**keys):
    return open_data({"type": "SuperResolutionDataset", "data_path": "d", **keys})


def write_pairs(small="d/lr/{}.png", large="d/hr/{}.png", scale=2, numbers=range(6)):
    for number in numbers:
        save(small.format(number), pixels := noise(number, 10 + number, 14))
        save(large.format(number), pixels.repeat(scale, 0).repeat(scale, 1))


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_a_plain_folder_is_cut_to_the_scale_and_reduced_by_antialiased_bicubic(scale):
    for number in range(6):
        save(f"d/{number}.png", noise(number, 41, 50))
    small, large = opened(scale=scale).whole_source.raw(0)
    assert np.array_equal(large, noise(0, 41, 50)[: 41 // scale * scale, : 50 // scale * scale])
    assert np.array_equal(small, Image.fromarray(large).resize((50 // scale, 41 // scale), Image.BICUBIC))


def test_crops_of_pairs_stay_aligned_under_all_turns_also_where_an_image_is_smaller_than_the_crop():
    write_pairs()
    small, large = next(iter(make_loader(opened(crop_size=12).train, training=True)))
    assert small.shape[1:] == (3, 12, 12)
    assert torch.equal(small.repeat_interleave(2, 2).repeat_interleave(2, 3), large)


def test_div2k_gives_the_small_images_of_the_scale():
    for split, numbers in (("train", range(5)), ("valid", [5, 6])):
        for scale in (2, 3):
            small = f"d/DIV2K_{split}_LR_bicubic/X{scale}/000{{}}x{scale}.png"
            write_pairs(small, f"d/DIV2K_{split}_HR/000{{}}.png", scale, numbers)
    data = open_data({"type": "DIV2K", "data_path": "d", "scale": 3})
    assert [target.shape[2:] for _, target in make_loader(data.val, training=False)] == [(45, 42), (48, 42)]
    with pytest.raises(vega.InputError, match=r"scale: is 4, but the small images .* have other scales"):
        opened(scale=4)


@pytest.mark.parametrize(
    ("small", "large"),
    [("d/image_SRF_2/i{}_SRF_2_LR.png", "d/image_SRF_2/i{}_SRF_2_HR.png"), ("d/LRbicx2/{}.png", "d/GTmod12/{}.png")],
)
def test_the_usual_downloads_of_the_test_sets_are_pairs_and_large_ones_are_tiled(small, large, monkeypatch):
    monkeypatch.setattr(super_resolution, "TILE_SIDE", 8)
    write_pairs(small, large)
    assert len(source := opened().whole_source) == 24
    assert np.array_equal(source.raw(3)[0], noise(0, 10, 14)[5:, 7:])
    assert np.array_equal(source.raw(3)[1][::2, ::2], source.raw(3)[0])
    assert "tiles of one may be both trained on and scored" in source.warnings[0]


def test_bad_pairs_and_transforms_that_would_spoil_the_target_are_refused():
    write_pairs()
    with pytest.raises(vega.InputError, match=r"lr/0.png: it has 10 x 14 pixels, but hr/0.png at scale 4 needs 5 x 7"):
        opened(scale=4)
    with pytest.raises(vega.InputError, match="would make the targets of a SuperResolution problem untrue"):
        opened(transforms=[{"type": "ColorJitter", "brightness": 0.2}])
    Path("d/lr/2.png").unlink()
    with pytest.raises(vega.InputError, match=r"have no small image .*\n.*hr/2\.png"):
        opened()
