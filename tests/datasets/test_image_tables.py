"""Images that a table lists: finding the files, reading the targets, and predicting from such a table."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from helpers import digits, open_data
from PIL import Image

import vega
from vega.datasets.images.decoding import Sizing, raw_pixels
from vega.datasets.images.table_listing import TableColumns, image_column, list_table, problem_of
from vega.datasets.new_data import read_inputs
from vega.datasets.splits import Data, SourceCache
from vega.errors import InputError

TABLE = Path("set/train.csv")
SECTION = {"type": "ImageTable", "data_path": str(TABLE), "target": "y", "image_size": 8, "batch_size": 8}
COLORS = ["red", "green", "blue"]


def write_pictures(folder, count=12, seed=0):
    """Write noisy images, in which the lowest three bits of the number say which channels are bright."""
    Path(folder).mkdir(parents=True)
    rng = np.random.default_rng(seed)
    for number in range(count):
        pixels = rng.integers(0, 60, (8, 8, 3)) + [190 * (number >> bit & 1) for bit in range(3)]
        Image.fromarray(pixels.astype(np.uint8)).save(f"{folder}/{number}.png")


def write_table(path=TABLE, count=12, cell="images/{}.png", **columns):
    columns = {"file": [cell.format(number) for number in range(count)]} | (columns or {"y": ["a", "b"]})
    frame = pl.DataFrame({name: (values * count)[:count] for name, values in columns.items()})
    getattr(frame, f"write_{Path(path).suffix[1:]}")(path)


def listed(kind="class", path=TABLE, known=(), **keys):
    return list_table(Path(path), TableColumns(**{"target": "y"} | keys), kind, known)


def files(listing):
    return [(listing.folder / name).resolve() for name in listing.names]


@pytest.fixture(autouse=True)
def pictures():
    write_pictures("set/images")


@pytest.mark.parametrize(
    ("cell", "keys"),
    [
        ("images/{}.png", {}),
        (" .\\images\\{}.PNG ", {}),
        ("set/images/{}.png", {}),
        ("<here>/set/images/{}.png", {}),
        ("{}.png", {}),
        ("{}", {}),
        ("{}", {"image_root": "set/images", "image": "File"}),
        ("{}", {"image_root": "images"}),
        ("{}.png", {"image_root": "."}),
    ],
)
def test_ways_to_name_a_file(cell, keys):
    write_table(cell=cell.replace("<here>", str(Path.cwd())), y=["b", "A", "a"], age=[3, 4, 5])
    listing = listed(**keys)
    assert files(listing) == [Path(f"set/images/{number}.png").resolve() for number in range(12)]
    assert (listing.column, listing.classes, listing.labels[:3]) == ("file", ["A", "b"], [1, 0, 0])


def test_ids_that_two_folders_hold_go_by_the_tables_name():
    Path("set/images").rename("set/train_images")
    write_pictures("set/test_images", seed=1)
    for name in ("train", "test", "labels"):
        write_table(f"set/{name}.csv", cell="{}")
    assert listed(path="set/test.csv").folder.name == "test_images"
    data = open_data(SECTION | {"test": {"data_path": "set/test.csv"}})
    assert [split.paths()[0].parent.name for split in (data.train, data.test)] == ["train_images", "test_images"]
    Path("set/test_images/0.png").unlink()
    with pytest.raises(InputError, match=r"test.csv:2: there is no image .*test_images/0"):
        listed(path="set/test.csv")
    with pytest.raises(InputError, match=r"image_root: both .*test_images and .*train_images hold"):
        list_table(Path("set/labels.csv"), TableColumns(target="y"), "class", split="")


def test_which_tables_are_of_images():
    write_table(y=[0, 1], id=list(range(12)))
    assert image_column(TABLE, ["y"]) == "file"
    write_table(cell="https://example.org/{}.png", y=[0, 1], rooms=[1, 2, 3])
    assert image_column(TABLE, ["y"]) is None
    write_table(cell="posters/{}.png", y=[0, 1], rooms=[1, 2, 3], year=[1999])
    assert image_column(TABLE, ["y"]) is None
    shutil.copytree("set/images", "set/masks")
    write_table(y=[0, 1], mask=[f"masks/{number}.png" for number in range(12)])
    with pytest.raises(InputError, match="image: both 'file' and 'mask'"):
        image_column(TABLE, ["y"])


@pytest.mark.parametrize(
    ("suffix", "cells"),
    [
        ("csv", ["a b", "b", "", "a"]),
        ("csv", ["a; b", "b;", "", "A"]),
        ("csv", ["a|b", "b", "NaN", "a"]),
        ("csv", ["a, b", "b\u200b", "", "a"]),
        ("csv", ["['a','b']", '["b"]', "[]", "[a]"]),
        ("csv", ["['a' 'b']", "('b',)", "[]", "{'a'}"]),
        ("parquet", [["a", "b"], ["b"], [], ["a"]]),
        ("json", [["a", "b"], ["b"], None, ["a"]]),
    ],
)
def test_ways_to_list_labels(suffix, cells):
    write_table(path := TABLE.with_suffix(f".{suffix}"), y=cells)
    listing = listed("labels", path)
    assert (listing.classes, listing.values[:4].tolist()) == (["a", "b"], [[1, 1], [0, 1], [0, 0], [1, 0]])
    assert problem_of(path, ["y"]) == "MultiLabel"


def test_columns_of_flags_and_labels_of_several_words():
    write_table(y=[1, 0], z=["no", "yes"])
    assert listed("labels", target=["y", "z"]).values[:2].tolist() == [[1, 0], [0, 1]]
    assert listed("labels", known=["Z", "y"], target=["y", "z"]).values[0].tolist() == [0, 1]
    assert listed(target=["y", "z"]).labels[:2] == [0, 1]
    write_table(y=["polar bear;ice", "ice"])
    assert listed("labels").classes == ["ice", "polar bear"]
    write_table(y=["polar bear"])
    assert listed("labels", known=["ice", "polar bear"]).values[0].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("cells", "problem"),
    [
        (["polar bear", "brown bear", "cat"], "Classification"),
        (["tench, Tinca tinca", "goldfish"], "Classification"),
        (list(range(150)), "Classification"),
        (list(range(18, 168)), "Regression"),
        ([number / 7 for number in range(30)], "Regression"),
    ],
)
def test_the_problem_that_a_column_shows(cells, problem):
    write_table(count=300, y=cells)
    assert problem_of(TABLE, ["y"]) == problem


@pytest.mark.parametrize(
    ("columns", "keys", "message"),
    [
        ({"y": ["a", "b", ""]}, {}, r"train.csv:4: the empty cell in column 'y' leaves the row without a target"),
        ({"y": ["a", "c"]}, {"known": ["a", "b"]}, r"train.csv:3: 'c' .* is a class that the training file lacks"),
        ({"y": ["a", "a c"]}, {"kind": "labels", "known": ["a"]}, "train.csv:3: 'c' is a label that the training"),
        ({"y": [1, 0], "z": [1, -1]}, {"kind": "labels", "target": ["y", "z"]}, "csv:3: '-1' in column 'z' is neither"),
        ({"y": [1, 0], "z": [0]}, {"target": ["y", "z"]}, "train.csv:3: the row has 0 classes.*multilabel"),
        ({"y": ["1.5"] * 11 + ["tall"]}, {"kind": "quantity"}, "train.csv:13: 'tall'"),
        ({"y": ["a", "b"], "who": ["p", "q", "r", ""]}, {"group": "who"}, "train.csv:5: .* without a group"),
        (
            {"y": ["a", "b"], "file": ["images/0.png", "images/x.png"]},
            {},
            r"6 of the 12 rows.*\n.*csv:3: .*images/x.png",
        ),
        ({"y": ["a", "b"], "file": ["images/0.png", ""]}, {}, "train.csv:3: the cell in 'file' is empty"),
        ({"y": ["a", "b"], "file": ["elsewhere/0.png"]}, {}, "set `image_root`"),
        ({"y": ["a", "b"], "file": ["words"]}, {}, "image: no column of"),
        ({"y": ["a", "b"]}, {"image_root": "nowhere"}, "image_root: .*nowhere is no folder"),
    ],
)
def test_bad_tables(columns, keys, message):
    write_table(**columns)
    with pytest.raises(InputError, match=message):
        listed(**keys)


def test_damaged_and_doubtful_files_are_named():
    write_table(cell="{}")
    Path("set/images/3.png").write_text("<html>")
    with pytest.raises(vega.ConfigError, match=r"images/3\.png: it is not an image"):
        open_data(SECTION)
    shutil.copy("set/images/4.png", "set/images/3.jpg")
    with pytest.raises(vega.ConfigError, match=r"train\.csv:5: '3' may be 3\.jpg or 3\.png"):
        open_data(SECTION)


def test_a_group_column_keeps_rows_together_and_counts_for_a_resume():
    write_table(y=["a", "b"], who=["P1", "p1 ", "p2", "p2", "p3", "p3"])
    data = open_data(SECTION | {"group": "who"})
    groups = [{int(Path(name).stem) % 6 // 2 for name in split.names()} for split in (data.train, data.val, data.test)]
    assert sorted(map(tuple, groups)) == [(0,), (1,), (2,)]
    write_table(y=["a", "b"], who=["p1", "p2", "p3"])
    assert open_data(SECTION | {"group": "who"}).train.parts[0].source.digest != data.train.parts[0].source.digest


def test_a_regression_keeps_the_scale_of_its_training_data():
    write_table(y=[1000.0, 3000.0])
    data = open_data(SECTION | {"problem": "regression"})
    source, stored = data.train.parts[0].source, json.loads(json.dumps(data.preprocessing))
    assert (source.targets[:2].tolist(), stored["scale"]) == ([-1, 1], {"mean": 2000, "std": 1000})
    write_table(y=[4000.0, 0.0])
    later = Data(replace(data.plan, fitted=stored), SourceCache()).train.parts[0].source
    assert (later.targets[:2].tolist(), later.in_own_units(later.targets[:2]).tolist()) == ([2, -2], [4000, 0])
    with pytest.raises(vega.ConfigError, match="trained to predict a number"):
        Data(replace(open_data(SECTION).plan, fitted=stored), SourceCache())


def test_tables_frames_and_files_give_a_model_the_same_inputs():
    Path("set/images").rename("far")
    write_table(cell="{}")
    fitted_to = {"preprocessing": open_data(SECTION | {"image_root": "far"}).preprocessing}
    Path("set/new.csv").write_text("file\n7\n2\n7\n")
    paths = [Path(f"far/{number}.png") for number in (7, 2, 7)]
    ((_, expected),) = read_inputs(paths, fitted_to, "the model")
    for source, first in ((Path("set/new.csv"), "7"), (pl.DataFrame({"where": list(map(str, paths))}), "far/7.png")):
        ((names, inputs),) = read_inputs([source], fitted_to, "the model")
        assert names[0] == first
        assert torch.equal(inputs, expected)
    sizing = Sizing(rows=1, columns=1)
    whole = list(read_inputs([Path("set/new.csv")], fitted_to, "the model", lambda path: raw_pixels(path, sizing)))
    assert [names for names, _ in whole] == [["7"], ["2"], ["7"]]
    assert np.array_equal(whole[1][1][0], Image.open(paths[1]))


def test_a_network_learns_several_labels_and_predicts_them(inline):
    write_pictures("set/many", 64, seed=1)
    labels = [";".join(color for bit, color in enumerate(COLORS) if number >> bit & 1) for number in range(8)]
    write_table(count=64, cell="many/{}.png", y=labels)
    step = digits(
        dataset=SECTION | {"problem": "multilabel"}, epochs=8, optimizer={"type": "Adam", "params": {"lr": 0.02}}
    )
    vega.run({"pipeline": ["train"], "train": step}, task_id="t", quiet=True)
    write_table("set/new.csv", 8)
    predicted = vega.predict("tasks/t", "set/new.csv")
    assert predicted["input"][1] == "images/1.png"
    for bit, color in enumerate(COLORS):
        assert (predicted[f"probability_{color}"] > 0.5).to_list() == [bool(number >> bit & 1) for number in range(8)]
