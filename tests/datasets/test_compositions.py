"""The transforms that apply others at random."""

import copy

import pytest
import torch

from vega.datasets.compositions import RandomApply, RandomChoice, RandomOrder
from vega.errors import SettingError

FLIPS = [{"type": "RandomHorizontalFlip", "p": 1}, {"type": "RandomVerticalFlip", "p": 1}]
IMAGES = torch.arange(4, dtype=torch.uint8).view(1, 1, 2, 2).repeat(400, 1, 1, 1)


def shares(transform):
    """Return how often each result comes, having checked that a mask moves alike."""
    uniform = torch.rand(len(IMAGES), transform.draws, generator=torch.Generator().manual_seed(0))
    images, masks = copy.deepcopy(transform).apply(IMAGES, IMAGES.long(), uniform)
    assert masks.equal(images.long())
    results, counts = images.flatten(1).unique(dim=0, return_counts=True)
    return {
        "".join(map(str, row.tolist())): float(count) / len(IMAGES) for row, count in zip(results, counts, strict=True)
    }


@pytest.mark.parametrize(
    ("transform", "wanted"),
    [
        (RandomApply(transforms=FLIPS, p=0.25), {"0123": 0.75, "3210": 0.25}),
        (RandomChoice(transforms=FLIPS, p=[3, 1]), {"1032": 0.75, "2301": 0.25}),
        (RandomOrder(transforms=[FLIPS[0], {"type": "RandomTranspose", "p": 1}]), {"1302": 0.5, "2031": 0.5}),
    ],
)
def test_each_outcome_has_its_share(transform, wanted):
    assert shares(transform) == pytest.approx(wanted, abs=0.06)


def test_a_member_that_resizes_is_refused():
    with pytest.raises(SettingError, match="Resize changes the size"):
        shares(RandomApply(transforms=[{"type": "Resize", "size": 4}]))
