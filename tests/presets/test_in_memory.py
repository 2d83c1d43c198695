"""The files that `vega.fit` makes of frames, arrays and torch datasets."""

import datetime
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from PIL import Image
from torch.utils.data import Subset, TensorDataset

import vega
from vega.presets import Request
from vega.presets.in_memory import InMemory

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 5, 6, 3), np.uint8)
PIXELS[0, 0, :2, 0] = 0, 255
LABELS = ["a/b", "..", "a/b", "Train"]


def saved(data, targets=(), **more):
    request = InMemory(data, **more).save(Request(data=Path(), targets=targets), Path("data").absolute())
    return request, pl.read_parquet(request.data)


def pixels_of(table):
    return np.stack([np.asarray(Image.open(Path("data", name))) for name in table["image"]])


@pytest.mark.parametrize(
    ("images", "expected", "warning"),
    [
        (PIXELS, PIXELS, ""),
        (PIXELS.transpose(0, 3, 1, 2), PIXELS, ""),
        (PIXELS[..., 0], PIXELS[..., 0], ""),
        (PIXELS[:, None, :, :, 0].astype(np.float64), PIXELS[..., 0], ""),
        (list(map(Image.fromarray, PIXELS)), PIXELS, ""),
        (torch.tensor(PIXELS).permute(0, 3, 1, 2) / 255, PIXELS, "multiplied by 255. The"),
        (PIXELS * 0.999, PIXELS, "rounded to whole numbers"),
        (PIXELS.astype(np.uint16) * 16, PIXELS, "give it round(255 * (x - 0) / 4080)"),
        (PIXELS / 63.75 - 2, PIXELS, "give it round(255 * (x + 2) / 4)"),
    ],
)
def test_images_keep_their_pixels_or_a_warning_gives_the_formula(images, expected, warning, caplog):
    request, table = saved((images, LABELS))
    assert np.array_equal(pixels_of(table), expected)
    assert (request.targets, table["target"].to_list()) == (["target"], LABELS)
    assert (warning in caplog.text, bool(caplog.text)) == (True, bool(warning))


def test_test_images_get_the_scale_of_the_training_images():
    request, _ = saved((PIXELS * 2.0, LABELS), test=(np.full((1, 5, 6, 3), 0.9), ["a/b"]))
    assert pixels_of(pl.read_parquet(request.test)).max() == 0


def test_a_dataset_names_its_classes_through_a_subset():
    whole = TensorDataset(torch.tensor(PIXELS), torch.tensor([1, 0, 1, 1]))
    whole.classes = ["cat", "dog"]
    request, table = saved(Subset(whole, [1, 3]), groups=[7, 8])
    assert np.array_equal(pixels_of(table), PIXELS[[1, 3]])
    assert (table["target"].to_list(), table[request.group].to_list()) == (["cat", "dog"], [7, 8])


def test_rows_keep_every_digit_and_a_matrix_of_targets_becomes_labels():
    rows = np.array([[1e9 + 1e-6, np.nan], [0.1, 2]])
    request, table = saved((rows, np.eye(2, dtype=int)), ["red", "round"])
    assert table.rows() == [(1e9 + 1e-6, None, 1, 0), (0.1, 2, 0, 1)]
    assert (table.columns, request.targets) == (["array_0", "array_1", "red", "round"], ["red", "round"])


def test_a_pandas_frame_keeps_its_types_and_its_missing_cells():
    pd = pytest.importorskip("pandas")
    columns = {
        "count": pd.array([2**60 + 1, None], "Int64"),
        "town": pd.Categorical(["Bonn", None]),
        "day": pd.to_datetime(["2024-03-04", None]),
        "mixed": [1.5, "ND"],
        "tags": [["a", "b"], []],
        7: [True, False],
    }
    request, table = saved((pd.DataFrame(columns), pd.Series([0.5, 1], name="price")))
    first = (2**60 + 1, "Bonn", datetime.datetime(2024, 3, 4), "1.5", ["a", "b"], True, 0.5)
    assert table.rows() == [first, (None, None, None, "ND", [], False, 1)]
    assert (table.columns[-2:], request.image_root) == (["7", "price"], Path.cwd())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (PIXELS, "cannot fit to a ndarray; give a path"),
        ((PIXELS, [0, 1]), "4 inputs and 2 targets"),
        ((np.zeros((2, 5, 6, 7)), [0, 1]), r"image 0 holds float64 in the shape \[5, 6, 7\]"),
        ((np.full((2, 5, 6), np.nan), [0, 1]), "image 0 has a pixel that is not a finite number"),
        (([PIXELS[0], PIXELS[1] / 255], [0, 1]), "image 1 holds float64, unlike the first"),
        ((np.zeros(2), [0, 1]), r"the inputs have the shape \[2\]"),
        ((pl.DataFrame({"target": [1, 2]}), [0, 1]), "two columns named 'target'"),
        (TensorDataset(torch.zeros(3, 2)), "item 0 of the dataset is not a pair"),
    ],
)
def test_data_that_cannot_be_saved_is_refused_and_leaves_nothing(data, message):
    with pytest.raises(vega.InputError, match=message):
        vega.fit(data, budget="none", quiet=True)
    assert not list(Path().iterdir())
