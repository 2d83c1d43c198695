"""Every registered preprocessor and transform under its suite, and a user's own of each."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from dense_helpers import noise, save
from helpers import click_rows, open_data, write_images
from torch.utils.data import TensorDataset

import vega
from vega.datasets.new_data import read_inputs
from vega.datasets.preprocessor import input_placeholder
from vega.datasets.splits import Data, SourceCache
from vega.testing import PreprocessorContract, TransformContract

FLIPS = {"transforms": ["RandomHorizontalFlip", "RandomVerticalFlip"]}
REQUIRED_KEYS = {
    **dict.fromkeys(["RandomApply", "RandomChoice", "RandomOrder"], FLIPS),
    "Normalize": {"mean": 0.5, "std": 0.25},
    "Resize": {"size": [37, 50]},
    "CenterCrop": {"size": 14},
    "ResizedCenterCrop": {"size": 28},
    "RandomCrop": {"size": 20, "padding": 4},
    "RandomResizedCrop": {"size": 30, "scale": [0.3, 1]},
    "RandomAffine": {"degrees": 40, "translate": 0.2, "fill": 255},
    "RandomWarp": {"strength": 0.1, "fill": 255},
    "RandomRotation": {"degrees": 90},
    "Cutout": {"length": 2},
    "ColorJitter": {"brightness": 0.4, "contrast": 0.4, "hue": 0.2},
}


def images():
    write_images("data", count=4)
    section = {"type": "ClassificationDataset", "data_path": "data", "image_size": 8}
    return section, sorted(Path("data").iterdir())


def whole_images():
    for number in range(6):
        save(f"data/images/{number}.png", noise(number))
        save(f"data/masks/{number}.png", noise(number)[..., 0] // 128)
    return {"type": "SegmentationDataset", "data_path": "data", "reduction": 2}, sorted(Path("data/images").iterdir())


def write_halves(name, lines, header=""):
    for path, part in {name: lines, f"1{name}": lines[:20], f"2{name}": lines[20:]}.items():
        Path(path).write_text(header + "".join(f"{line}\n" for line in part))
    return [f"1{name}", f"2{name}"]


def table():
    lines = [f"{'' if n == 3 else n * 1.5},{['Bonn', 'Rome', 'Oslo'][n % 3]},{'ab'[n % 2]}" for n in range(40)]
    return {"type": "Table", "data_path": "t.csv", "target": "kind"}, write_halves("t.csv", lines, "x,town,kind\n")


def criteo():
    return {"type": "Criteo", "data_path": "log", "buckets": 7}, write_halves(
        "log", list(map("\t".join, click_rows(40)))
    )


@dataclass(frozen=True)
class Letters(vega.Preprocessor):
    alphabet: str
    placeholder = "LINES.txt"

    def read(self, source):
        yield np.array([[line.count(letter) for letter in self.alphabet] for line in source.read_text().split()], float)


class Words(TensorDataset):
    classes = ("short", "long")

    def __init__(self, data_path, preprocessor=None):
        words = Path(data_path).read_text().split()
        self.preprocessor = preprocessor or Letters("".join(sorted(set("".join(words)))))
        (counts,) = self.preprocessor.read(Path(data_path))
        super().__init__(torch.tensor(counts), torch.tensor([int(len(word) > 3) for word in words]))


class WordItems(Words):
    def __getitem__(self, index):
        return super().__getitem__(index)


def words(dataset=Words):
    vega.ClassFactory.register_cls(Letters, vega.ClassType.PREPROCESSOR)
    vega.ClassFactory.register_cls(dataset, vega.ClassType.DATASET, "Words")
    return {"type": "Words", "data_path": "w.txt"}, write_halves("w.txt", ["ab", "cabbage", "bed", "decade"] * 10)


@dataclass(frozen=True)
class Roll(vega.BatchTransform):
    """Shifts the columns round by `by`, and in training by up to `jitter` more."""

    by: int = 3
    jitter: int = 8
    geometry = "absolute"

    @property
    def draws(self):
        return int(self.jitter > 0)

    def __call__(self, images, uniform):
        shifts = self.by + (uniform.sum(1) * self.jitter).long()
        return torch.stack([image.roll(int(shift), 2) for image, shift in zip(images, shifts, strict=True)])

    def for_evaluation(self):
        return replace(self, jitter=0)


@pytest.mark.parametrize("name", [*vega.ClassFactory.names(vega.ClassType.PREPROCESSOR), "words"])
class TestPreprocessors(PreprocessorContract):
    @pytest.fixture(autouse=True)
    def _chosen(self, name):
        self.dataset, self.sources = globals()[name]()


@pytest.mark.parametrize("name", [*vega.ClassFactory.names(vega.ClassType.TRANSFORM), "Roll"])
class TestTransforms(TransformContract):
    @pytest.fixture(autouse=True)
    def _chosen(self, name):
        vega.ClassFactory.register_cls(Roll, vega.ClassType.TRANSFORM)
        self.transform = {"type": name, **REQUIRED_KEYS.get(name, {})}


def test_the_suites_fail_parts_that_break_their_promises(monkeypatch):
    def centred(self, images, uniform):
        return images.flip(3) - images.float().mean() + torch.rand(())

    broken = type("Broken", (vega.BatchTransform,), {"geometry": "none", "__call__": centred})
    vega.ClassFactory.register_cls(broken, vega.ClassType.TRANSFORM)
    suite = TransformContract()
    suite.transform = "Broken"
    for test in (
        "the_same_draws_give_the_same_result",
        "an_item_does_not_depend_on_its_batch",
        "a_mask_stays_on_its_image",
    ):
        with pytest.raises(AssertionError):
            getattr(suite, f"test_{test}")()

    suite = PreprocessorContract()
    section, suite.sources = words()
    monkeypatch.setattr(Letters, "to_json", lambda self: {"alphabet": self.alphabet[::-1]})
    for test in (
        suite.test_the_stored_form_gives_the_training_inputs_again,
        suite.test_storing_it_again_changes_nothing,
    ):
        with pytest.raises(AssertionError):
            test(open_data(section))


@pytest.mark.parametrize("dataset", [Words, WordItems])
def test_other_splits_and_later_steps_get_a_users_fitted_preprocessor(dataset):
    section, _ = words(dataset)
    Path("other.txt").write_text("zebra ox " * 10)
    data = open_data(section | {"test": {"data_path": "other.txt"}})
    stored = data.preprocessing
    assert stored == {"kind": "Letters", "alphabet": "abcdeg", "classes": ["short", "long"], "transforms": []}
    assert data.test.parts[0].source.preprocessor == Letters("abcdeg")
    later = open_data(section | {"data_path": "other.txt"})
    assert later.preprocessing != stored
    assert Data(replace(later.plan, fitted=stored), SourceCache()).preprocessing == stored
    assert input_placeholder({"preprocessing": stored}) == "LINES.txt"


def test_a_preprocessor_that_cannot_be_stored_or_found_is_named(monkeypatch):
    section, sources = words()
    stored = open_data(section).preprocessing
    for changed, message in [({"kind": "Gone"}, "registered as 'Gone'"), ({"alphabet": 1}, "'alphabet' is damaged")]:
        with pytest.raises(vega.InputError, match=message):
            list(read_inputs([Path(sources[0])], {"preprocessing": stored | changed}, "model.json"))
    monkeypatch.setattr(Letters, "to_json", lambda self: {"scale": 2})
    with pytest.raises(vega.InputError, match="Letters stores 'scale'"):
        open_data(section)
    monkeypatch.setattr(Letters, "kind", "letter counts")
    with pytest.raises(vega.InputError, match="under the name 'letter counts'"):
        open_data(section)


def test_a_users_items_that_are_files_are_found_in_folders_and_named(monkeypatch):
    section, _ = words()
    fitted_to = {"preprocessing": open_data(section).preprocessing}
    monkeypatch.setattr(Letters, "suffixes", (".txt",))
    Path("new").mkdir()
    for name, word in {"b.txt": "bed", "a.TXT": "abba", "c.md": "cab"}.items():
        Path("new", name).write_text(word)
    ((names, inputs),) = read_inputs([Path("new")], fitted_to, "model.json")
    assert (names, inputs.tolist()) == (["new/a.TXT", "new/b.txt"], [[2, 2, 0, 0, 0, 0], [0, 1, 0, 1, 1, 0]])
    with pytest.raises(vega.InputError, match=r"must give one item for w\.txt"):
        list(read_inputs([Path("w.txt")], fitted_to, "model.json"))


@pytest.mark.parametrize(("geometry", "message"), [("unknown", "State its `geometry`"), ("None", "must be one of")])
def test_a_users_transform_must_state_its_geometry_to_move_a_mask(monkeypatch, geometry, message):
    vega.ClassFactory.register_cls(Roll, vega.ClassType.TRANSFORM)
    monkeypatch.setattr(Roll, "geometry", geometry)
    suite = TransformContract()
    suite.transform = "Roll"
    with pytest.raises(vega.InputError, match=message):
        suite.test_a_mask_stays_on_its_image()
