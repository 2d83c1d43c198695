"""The losses and metrics of segmentation, detection and super-resolution give the right values."""

import math

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter
from torch.nn import functional

from vega.problems.dense import BOX_REACH, IGNORED, PRIOR, detections
from vega.trainer.dense.detection import CocoMap, DetectionLoss
from vega.trainer.dense.segmentation import DiceCrossEntropyLoss, MeanIoU
from vega.trainer.dense.super_resolution import Psnr, Ssim


def test_mean_iou_counts_all_pixels_of_a_split_together_and_skips_ignored_ones_and_absent_classes():
    metric = MeanIoU()
    for predicted, true in (([0, 0, 1, 1], [0, 1, 1, IGNORED]), ([1, 1], [1, 1])):
        metric(functional.one_hot(torch.tensor([[predicted]]), 3).movedim(3, 1).float(), torch.tensor([[true]]))
    assert metric.summary() == {"miou": 0.625, "iou_0": 0.5, "iou_1": 0.75}


def test_the_segmentation_loss_is_cross_entropy_plus_dice():
    scores = torch.randn(2, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    target = torch.arange(32).view(2, 4, 4) % 3
    target[target == 2] = IGNORED
    probabilities = scores.softmax(1) * (target != IGNORED)[:, None]
    dice = [
        2 * probabilities[:, k][target == k].sum() / (probabilities[:, k].sum() + (target == k).sum()) for k in (0, 1)
    ]
    wanted = functional.cross_entropy(scores, target) + 0.5 * (1 - sum(dice) / 2)
    torch.testing.assert_close(DiceCrossEntropyLoss(0.5)(scores, target), wanted)
    assert DiceCrossEntropyLoss()(scores, torch.full_like(target, IGNORED)) == 0


def map_with(*cells):
    """Return a detector's 8 x 8 map for two classes, with (row, column, class, logit, half a side in cells) in it."""
    outputs = torch.full((1, 6, 8, 8), -20.0)
    for row, column, number, logit, half in cells:
        outputs[0, :4, row, column], outputs[0, 4 + number, row, column] = math.log(half / BOX_REACH), logit + PRIOR
    return outputs


def test_decoding_suppresses_overlaps_within_a_class_only():
    found = detections(map_with((2, 2, 0, 2, 2.5), (2, 3, 0, 1, 2.5), (3, 2, 1, 0, 2.5), (7, 7, 0, -4, 1))[0].numpy())
    wanted = [[0, 1 / (1 + math.exp(-2)), 0, 0, 5 / 8, 5 / 8], [1, 0.5, 0, 1 / 8, 5 / 8, 6 / 8]]
    np.testing.assert_allclose(found, wanted, atol=1e-6)


def test_map_is_cocos():
    first, second, crowd = [0, 0, 3 / 8, 3 / 8, 0, 0], [5 / 8, 5 / 8, 1, 1, 0, 0], [0, 5 / 8, 3 / 8, 1, 0, 1]
    metric = CocoMap()
    # By falling probability: a hit, one in the crowd, a false one, and one with an IoU of 0.64.
    metric(
        map_with((1, 1, 0, 3, 1.5), (6, 1, 0, 2, 1), (1, 6, 0, 1, 1), (6, 6, 0, 0, 1.2)),
        torch.tensor([[first, second, crowd]]),
    )
    metric(map_with(), torch.tensor([[[0, 0, 0, 0, -1.0, 0]]]))
    both, one = (51 + 50 * 2 / 3) / 101, 51 / 101
    assert metric.summary() == pytest.approx({"map50": both, "map": (3 * both + 7 * one) / 10})


def test_the_detection_loss_leads_to_the_true_boxes_and_leaves_an_unsure_one_alone():
    target = torch.tensor([[[0.1, 0.1, 0.6, 0.4, 1, 0], [0.8, 0.3, 0.9, 0.45, 0, 0], [0, 0.6, 1, 1, 0, 1]]])
    outputs = torch.zeros(1, 6, 8, 8, requires_grad=True)
    optimizer = torch.optim.Adam([outputs], 0.1)
    for _ in range(150):
        optimizer.zero_grad()
        DetectionLoss()(outputs, target).backward()
        optimizer.step()
    np.testing.assert_allclose(detections(outputs[0].detach().numpy())[:, 2:], target[0, [1, 0], :4], atol=0.04)
    assert not outputs[0, :, 5:].any()
    assert DetectionLoss()(outputs, torch.tensor([[[0, 0, 0, 0, -1.0, 0]]])).isfinite()


def test_psnr_is_the_mean_over_images_of_that_of_the_luma_inside_the_border():
    true = torch.full((2, 3, 12, 12), 100 / 255)
    found = true.clone()
    found[0, 1] += 10 / 255
    found[1] += 1.2 / 255  # which rounds to one level
    found[..., :2] = 1
    metric = Psnr(scale=2)
    metric(found, true)
    errors = 10 * 128.553 / 255, 219 / 255
    assert metric.summary() == pytest.approx(np.mean([20 * math.log10(255 / error) for error in errors]), abs=1e-3)


def test_ssim_is_that_of_its_definition():
    rng = np.random.default_rng(0)
    true = rng.integers(0, 200, (24, 30)).astype(float)
    found = true + rng.integers(0, 50, true.shape)

    def mean(values):
        return gaussian_filter(values, 1.5, radius=5)[5:-5, 5:-5]

    a, b = mean(found), mean(true)
    contrast = (2 * (mean(found * true) - a * b) + 58.5225) / (mean(found**2) - a**2 + mean(true**2) - b**2 + 58.5225)
    metric = Ssim()
    metric(*(torch.tensor(each / 255).float()[None, None] for each in (found, true)))
    assert metric.summary() == pytest.approx(
        ((2 * a * b + 6.5025) / (a**2 + b**2 + 6.5025) * contrast).mean(), abs=1e-5
    )
