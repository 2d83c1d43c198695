"""The contract suites for preprocessors and transforms. Nothing is trained."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import Tensor

from vega.config.diagnostics import raising
from vega.config.node import Node
from vega.datasets.chain import PlannedTransform, TransformChain, for_evaluation, plan_transforms
from vega.datasets.loaders import make_loader
from vega.datasets.new_data import read_inputs
from vega.datasets.plan import plan_data
from vega.datasets.preprocessor import from_stored, to_stored
from vega.datasets.splits import Data, Part, SourceCache, Split
from vega.errors import SettingError
from vega.seeding import PrivateRandomness


class PreprocessorContract:
    """The tests that a preprocessor must pass. Set `dataset` to a section whose dataset has the preprocessor.

    Set `sources` to two or more raw files that together, in order, hold the items that the dataset gives for training.
    """

    dataset: Mapping[str, object]
    sources: Sequence[str | Path]

    @pytest.fixture
    def data(self) -> Data:
        """The dataset, opened as a trial opens it."""
        with raising() as diagnostics:
            plan = plan_data(Node.of(self.dataset), diagnostics)
        assert plan is not None
        return Data(plan, SourceCache())

    def test_the_stored_form_gives_the_training_inputs_again(self, data: Data) -> None:
        is_cropped = getattr(data.plan.source, "scores_whole_images", False)
        source = data.whole_source if is_cropped else data.train.parts[0].source
        everything = Split((Part(source, source.everything()),), data.plan.splits["test"])
        expected = torch.cat([batch[0] for batch in make_loader(everything, training=False)])
        torch.testing.assert_close(_predicted_inputs(data, self.sources), expected)

    def test_storing_it_again_changes_nothing(self, data: Data) -> None:
        stored = _through_json(data.preprocessing)
        preprocessor = from_stored(stored)
        assert preprocessor is not None, "the data set must keep it in the attribute `preprocessor`"
        assert _through_json(stored | to_stored(preprocessor)) == stored

    def test_an_item_does_not_depend_on_those_that_are_read_with_it(self, data: Data) -> None:
        assert len(self.sources) > 1, "`sources` needs two files or more"
        apart = torch.cat([_predicted_inputs(data, [source]) for source in self.sources])
        torch.testing.assert_close(apart, _predicted_inputs(data, self.sources))


class TransformContract:
    """The tests that a transform must pass on 24 x 32 color images. Set `transform` to an entry of `transforms`."""

    transform: str | Mapping[str, object]
    takes_bytes = True  # false if it must come after ToTensor
    takes_masks = True  # false if it refuses per-pixel targets, such as segmentation masks

    def test_the_same_draws_give_the_same_result(self) -> None:
        images = self._images(_noise())
        results = []
        for global_seed in (1, 2):
            with PrivateRandomness(global_seed).active():
                results.append(_run(_planned([self.transform]), images)[0])
        assert torch.equal(*results), "all its randomness must come from its draws"
        assert torch.equal(images, self._images(_noise())), "it must not change the images in place"

    def test_an_item_does_not_depend_on_its_batch(self) -> None:
        planned, images = _planned([self.transform]), self._images(_noise())
        alone = torch.cat([_run(planned, images, rows=slice(row, row + 1))[0] for row in range(len(images))])
        torch.testing.assert_close(alone, _run(planned, images)[0], atol=1.01 / 255, rtol=1e-5)  # bytes may round apart

    def test_a_mask_stays_on_its_image(self) -> None:
        masks = 1 + _noise()[:, 0, :3, :4].repeat_interleave(8, 1).repeat_interleave(8, 2).long() % 2
        planned = _planned([self.transform])
        images = self._images((masks[:, None] * 120 - 80).repeat(1, 3, 1, 1).byte())
        if not self.takes_masks:
            with pytest.raises(SettingError, match="cannot follow"):
                _run(planned, images, masks)
            return
        images, moved = _run(planned, images, masks)
        assert moved is not None
        assert moved.shape[1:] == images.shape[2:], "the mask must get the size of its image"
        matches = []
        for image, mask in zip(images.mean(1), moved, strict=True):
            dark, light = image[mask == 1], image[mask == 2]  # 0 has come from outside the image
            if len(dark) and len(light):
                for own, other in ((dark, light), (light, dark)):
                    matches.append((own - own.median()).abs() < (own - other.median()).abs())
        assert torch.cat(matches).float().mean() > 0.95, "its `geometry` and `move` must say what a call does"

    def test_a_model_stores_what_evaluation_does(self) -> None:
        evaluating, images = for_evaluation(_planned([self.transform]), keep_callables=True), self._images(_noise())
        replayed = _planned(_through_json([planned.to_json() for planned in evaluating]))
        assert not any(getattr(transform, "draws", 0) for transform, _ in replayed), "evaluation must not be random"
        assert torch.equal(_run(replayed, images)[0], _run(evaluating, images)[0])

    def _images(self, pixels: Tensor) -> Tensor:
        return pixels if self.takes_bytes else pixels / 255


def _through_json(value: object) -> Any:
    return json.loads(json.dumps(value, sort_keys=True))  # tools may sort the keys of a model's file


def _predicted_inputs(data: Data, sources: Sequence[str | Path]) -> Tensor:
    fitted_to = {"preprocessing": _through_json(data.preprocessing)}
    return torch.cat([inputs for _, inputs in read_inputs(list(map(Path, sources)), fitted_to, "the model")])


def _noise() -> Tensor:
    return torch.randint(256, (8, 3, 24, 32), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def _planned(entries: Sequence[object]) -> Sequence[PlannedTransform]:
    with raising() as diagnostics:
        return plan_transforms(Node.of(entries), diagnostics)


def _run(
    planned: Sequence[PlannedTransform], images: Tensor, masks: Tensor | None = None, rows: slice = slice(None)
) -> tuple[Tensor, Tensor | None]:
    chain = TransformChain([transform for transform, _ in planned])
    return chain(images[rows], masks, chain.draw(len(images), 0)[rows], torch.arange(len(images))[rows], 0)
