"""Looking at a user's data, to choose the data set, network and search space of a first pipeline."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from vega.datasets.base import SPLITS
from vega.datasets.holdout import names_split
from vega.datasets.images.decoding import describe_image
from vega.datasets.images.listing import images_in, list_images, split_folder
from vega.datasets.tables.click_files import is_click_log
from vega.errors import InputError
from vega.presets.tables import has_column, survey

_TABLE_SUFFIXES = {".csv", ".tsv", ".parquet"}
_LARGEST_SIDE = 64
_CLICK_ROW_BYTES = 240


class Setting(NamedTuple):
    """One line of the `dataset` section."""

    key: str
    value: Any
    comment: str = ""


@dataclass(frozen=True, kw_only=True)
class Draft:
    """What the data decides of a first pipeline."""

    about: str
    dataset: list[Setting]
    network: str
    space: list[str]
    items: int
    batch_size: int
    kind: Literal["images", "click log", "table of classes", "table of quantities"]
    guessed_target: str | None = None


def draft_for(data: Path, target: str | None, test: Path | None, options: Mapping[str, Any]) -> Draft:
    """Tell what kind of data this is, and draft for it. `test` and `options` replace what is found."""
    files = sorted(path for path in data.iterdir() if path.is_file()) if data.is_dir() else [data]
    if data.is_dir() and next(images_in(str(data)), None):
        draft = _for_images(data)
    elif any(map(is_click_log, files)):
        draft = _for_click_log(data, files)
    else:
        tables = _tables_by_split(data, files) if data.is_dir() else {"train": data}
        draft = _for_tables(
            {split: path for split, path in tables.items() if not (test and split == "test")}, target, options
        )
    settings = {setting.key: setting for setting in draft.dataset}
    if test:
        settings["test"] = Setting("test", {"data_path": test})
    for key, value in options.items():
        if key != "ignore" or key not in settings:  # the survey has joined that list with its own
            settings[key] = Setting(key, value)
    return replace(draft, dataset=list(settings.values()))


def _for_images(data: Path) -> Draft:
    listing = list_images(split_folder(data, "train") or data)
    seen = [describe_image(listing.folder / name) for name in listing.names[:: len(listing.names) // 50 + 1]]
    side = max(4, min(int(statistics.median(min(rows, columns) for rows, columns, _ in seen)), _LARGEST_SIDE))
    transforms = [
        {"type": "Resize", "size": [side, side]},
        {"type": "RandomCrop", "padding": side // 16},
        {"type": "Normalize", "mean": 0.5, "std": 0.25},
    ]
    return Draft(
        about=f"{len(listing.names):,} images in {len(listing.classes)} classes, used at {side} x {side} pixels.",
        dataset=[
            Setting("type", "ClassificationDataset"),
            Setting("data_path", data),
            Setting("channels", 1 if all(grey for *_, grey in seen) else 3),
            Setting("transforms", transforms, "add RandomHorizontalFlip if mirror images are alike"),
        ],
        network=f"{{type: ConvNet, stages: {min(max(side.bit_length() - 2, 2), 4)}}}",
        space=[
            "{key: network.widths, type: INT_EXP, range: [8, 32]}",
            "{key: network.depths, type: INT, range: [1, 2]}",
        ],
        items=len(listing.names),
        batch_size=32,
        kind="images",
    )


def _for_click_log(data: Path, files: list[Path]) -> Draft:
    return Draft(
        about="A click log.",
        dataset=[
            Setting("type", "Criteo"),
            Setting("data_path", data),
            Setting("buckets", 10_000, "codes for each category"),
        ],
        network="{type: WideDeep}",
        space=["{key: network.embedding, type: ORDINAL, range: [4, 8, 16]}"],
        items=sum(path.stat().st_size for path in files) // _CLICK_ROW_BYTES,
        batch_size=1024,
        kind="click log",
    )


def _tables_by_split(folder: Path, files: list[Path]) -> dict[str, Path]:
    """Tell from their names which of a folder's tables is for training, and which for validation or the test."""
    tables = [path for path in files if _TABLE_SUFFIXES & {suffix.lower() for suffix in path.suffixes[-2:]}]
    tables = [path for path in tables if not path.name.startswith(".")]
    if not tables:
        raise InputError(f"{folder} holds no images and no table")
    named = {path: [split for split in SPLITS if names_split(path.name, split)] for path in tables}
    if len(tables) == 1 and not named[tables[0]]:
        return {"train": tables[0]}
    found = {split: [path for path in tables if named[path] == [split]] for split in SPLITS}
    if not found["train"] or any(len(paths) > 1 for paths in found.values()):
        listed = ", ".join(path.name for path in tables[:5]) + (", ..." if len(tables) > 5 else "")
        raise InputError(
            f"{folder} holds {listed}, and the names do not tell which to train on; "
            "give that file itself, and a test table with --test"
        )
    return {split: paths[0] for split, paths in found.items() if paths}


def _for_tables(tables: dict[str, Path], target: str | None, options: Mapping[str, Any]) -> Draft:
    target = target or options.get("target")
    found = survey(tables["train"], target, options)
    about = f"{found.rows:,} rows, to predict the {'number' if found.is_quantity else 'class'} {found.target!a}."
    dataset = [
        Setting("type", "Table"),
        Setting("data_path", tables["train"]),
        Setting("target", found.target, "" if target else "a guess; change it if it is wrong"),
    ]
    if found.is_quantity:
        dataset.append(Setting("task", "regression"))
    if found.left_out:
        own = options.get("ignore") or []
        reasons = "; ".join(f"{name!a} {reason}" for name, reason in found.left_out.items())
        dataset.append(Setting("ignore", [*([own] if isinstance(own, str) else own), *found.left_out], reasons))
    for split in (split for split in tables if split != "train"):
        if has_column(tables[split], found.target, options):
            dataset.append(Setting(split, {"data_path": tables[split]}))
            about += f" {tables[split].name!a} is the {split} split."
        else:  # as in a competition, where it is there to be predicted
            about += f" {tables[split].name!a} lacks that column, so it is not used."
    return Draft(
        about=about,
        dataset=dataset,
        network="{type: MLP}",
        space=[
            "{key: network.widths, type: INT_EXP, range: [16, 256]}",
            "{key: network.depth, type: INT, range: [1, 3]}",
            "{key: network.dropout, type: FLOAT, range: [0, 0.4]}",
        ],
        items=found.rows,
        batch_size=64,
        guessed_target=None if target else found.target,
        kind="table of quantities" if found.is_quantity else "table of classes",
    )
