"""The pipeline that `vega fit` and `vega init` write for images."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
import yaml
from helpers import open_data, problems, write_images
from PIL import Image

import vega
from vega.budget.sharing import Demand, divide
from vega.datasets.images.listing import Listing
from vega.pipeline.options import Options
from vega.presets import Request
from vega.presets.images import draft_for_images
from vega.presets.pipeline_file import compose


def pipeline(data="photos", **more):
    text = compose(Request(data=Path(data), **more), Options(), Path.cwd()).text
    Path("pipeline.yml").write_text(text)
    return yaml.safe_load(text)


def test_every_form_of_the_pipeline_passes_the_check():
    write_images("photos", count=4)
    write_images("others", count=1, seed=1)
    for flags in ({}, {"metric": "loss", "max_size": "1MB"}, {"metric": "accuracy", "test": Path("others")}):
        pipeline(**flags)
        assert problems(strict=True) == problems(severity="warning") == []


def test_only_a_carved_test_split_is_trained_on_and_only_a_limit_on_the_file_quantizes():
    write_images("photos/train", count=10)
    carved = pipeline(max_parameters="50k")
    assert carved["pipeline"] == ["search", "train", "refit", "export"]
    assert (carved["train"]["trainer"]["refit"], carved["refit"]["trainer"]["refit"]) == (True, "all")
    data = open_data(carved["search"]["dataset"])
    assert [len(data.train), len(data.val), len(data.test)] == [21, 6, 3]

    write_images("photos/test", count=2, seed=1)
    own = pipeline(max_latency="5ms")
    assert own["pipeline"] == ["search", "train", "refit", "quantize", "export"]
    assert ("refit" in own["train"]["trainer"], own["refit"]["trainer"]["refit"]) == (False, True)
    data = open_data(own["search"]["dataset"])
    assert [len(data.train), len(data.val), len(data.test)] == [24, 6, 6]


@pytest.mark.parametrize("sizes", [[3, 3, 3], [2, 40], [3, 5, 9, 60], [2] * 12 + [30]])
def test_every_class_trains_and_validates(sizes):
    rng = np.random.default_rng(0)
    for label, size in enumerate(sizes):
        Path(f"photos/{label}").mkdir(parents=True)
        for number in range(size):
            Image.fromarray(rng.integers(0, 256, (8, 8), np.uint8)).save(f"photos/{label}/{number}.png")
    section = pipeline()["search"]["dataset"]
    data = open_data(section | {"image_size": 8})
    for (part,) in (data.train.parts, data.val.parts):
        assert len(set(part.source.labels[part.indices])) == len(sizes)
    assert section["channels"] == 1


@pytest.mark.parametrize(
    ("count", "epochs", "portions", "affordable", "part"),
    # With few images, refit's first epoch counts for more.
    [(300, 100, (0.8, 0.1), 60, 1 / 13), (5000, 42, (0.8, 0.1), 5, 1 / 16), (10**5, 10, (0.98, 0.02), 2, 1 / 16)],
)
def test_lengths_follow_the_data_and_a_tight_budget_leaves_refit_its_part(count, epochs, portions, affordable, part):
    write_images("photos", count=1)
    listing = Listing(Path("photos"), ["red", "blue"], ["red/0.png"] * count, [0, 1] * (count // 2))
    steps = draft_for_images(Request(data=Path("photos")), listing, {}, "class", set()).steps
    assert steps["train"]["trainer"]["epochs"] == epochs
    assert (steps["search"]["dataset"]["train_portion"], steps["search"]["dataset"]["test_portion"]) == portions

    # With one second for a batch.
    refit, epoch = steps["refit"]["trainer"], count * (1 - portions[1]) // 32
    short = refit.get("max_train_steps", count // 32)
    shares = divide(affordable * epoch, [Demand(epoch, epoch * epochs), Demand(short, short * refit["epochs"])])
    assert shares[1] / shares[0] == pytest.approx(part, rel=0.1)


@pytest.mark.parametrize(
    ("count", "core_seconds", "epochs"),
    [(1000, 100, 100), (1000, 720, 200), (1000, 10**6, 300), (300, 10**6, 100), (10_000, 1800, 50)],
)
def test_a_long_budget_buys_more_epochs_unless_the_images_are_few(count, core_seconds, epochs):
    write_images("photos", count=1)
    listing = Listing(Path("photos"), ["red", "blue"], ["red/0.png"] * count, [0, 1] * (count // 2))
    request = Request(data=Path("photos"), core_seconds=core_seconds + 0.1)
    assert draft_for_images(request, listing, {}, "class", set()).steps["train"]["trainer"]["epochs"] == epochs


@pytest.mark.parametrize(
    ("count", "flags", "smoothing"),
    [(1000, {}, 0.1), (300, {}, None), (1000, {"core_seconds": 60}, None), (1000, {"metric": "log_loss"}, None)],
)
def test_labels_are_smoothed_only_in_a_long_training_on_enough_images(count, flags, smoothing):
    write_images("photos", count=1)
    listing = Listing(Path("photos"), ["red", "blue"], ["red/0.png"] * count, [0, 1] * (count // 2))
    steps = draft_for_images(Request(data=Path("photos"), **flags), listing, {}, "class", set()).steps
    for name in ("train", "refit"):
        assert steps[name]["trainer"].get("loss") == (smoothing and {"params": {"label_smoothing": smoothing}})


@pytest.mark.parametrize(
    ("targets", "problem", "objective"),
    [
        ([], "classification", "balanced_accuracy"),
        (["size"], "regression", "mse"),
        (["a", "b"], "multilabel", "mean_ap"),
    ],
)
def test_a_table_of_paths_gets_the_pipeline_for_images(targets, problem, objective):
    write_images("photos/images", count=10)
    files = sorted(Path("photos/images").glob("*/*.png"))
    columns = {"file": [str(file.relative_to("photos")) for file in files], "label": [f.parent.name for f in files]}
    pl.DataFrame(columns | {"size": np.arange(30) / 7, "a": [0, 1] * 15, "b": [0, 0, 1] * 10}).write_csv(
        "photos/all.csv"
    )
    search = pipeline(targets=targets)["search"]
    assert (search["dataset"]["problem"], search["search_algorithm"]["objective_keys"]) == (problem, objective)
    assert len(open_data(search["dataset"]).test) == 3
    assert problems(strict=True) == []


def test_a_lone_image_and_an_unreadable_file_are_refused_by_name():
    write_images("photos", count=4)
    Path("photos/odd").mkdir()
    Path("photos/red/0.png").rename("photos/odd/alone.png")
    with pytest.raises(vega.InputError, match=r"alone\.png"):
        vega.fit("photos", budget="none", quiet=True)
    Path("photos/odd/cut.png").write_bytes(Path("photos/red/1.png").read_bytes()[:90])
    with pytest.raises(vega.InputError, match=r"odd/cut\.png"):
        vega.fit("photos", budget="none", quiet=True)
    assert not Path("tasks").exists()
