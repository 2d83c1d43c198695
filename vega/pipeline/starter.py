"""Looking at a user's data, and writing a first pipeline for it."""

import json
import os
import statistics
from dataclasses import dataclass
from pathlib import Path

from vega.config.findings import ConfigError, raising
from vega.config.node import Node, Origin
from vega.datasets.images.decoding import describe_image
from vega.datasets.images.listing import images_in, list_images, split_folder
from vega.datasets.plan import plan_data
from vega.datasets.splits import Data, SourceCache
from vega.datasets.tables.click_files import is_click_log
from vega.datasets.tables.survey import survey
from vega.errors import InputError

_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")
_LARGEST_SIDE = 64
_RATE = "{key: trainer.optimizer.params.lr, type: FLOAT_EXP, range: [0.0005, 0.02]}"
_TEMPLATE = """\
# {about}
# `vega estimate` tells how long this takes, and `vega-run --budget 30m` fits it into that time.
general: {{parallel_search: true}}
pipeline: [search, train]

search:
  pipe_step: {{type: SearchPipeStep}}
  search_algorithm: {{type: AutoSearch, trials: {trials}}}    # without `trials`, it fills a budget
  search_space:
    hyperparameters:
{space}
  dataset:
{dataset}
  model:
    model_desc: {network}
  trainer: {{epochs: {epochs}, optimizer: AdamW, lr_scheduler: OneCycleLR{short}}}

train:    # the winner again, for longer; only this step sees the test split
  pipe_step: {{type: FullyTrainPipeStep, load_weights: false}}
  dataset: {{ref: search.dataset}}
  trainer: {{ref: search.trainer, epochs: {final_epochs}}}
"""


@dataclass(frozen=True, kw_only=True)
class _Draft:
    about: str
    dataset: list[tuple[str, object, str]]  # key, value and comment
    network: str
    space: list[str]
    items: int
    batch_size: int


def write_starter(data: Path, file: Path, target: str | None) -> str:
    """Return a line that says what was found. Raises InputError if the data cannot be used."""
    if file.exists():
        raise InputError(f"{file} exists already; name another file with -o")
    if not (data := data.expanduser().absolute()).exists():
        raise InputError(f"{data} does not exist")
    draft = _draft(data, target)
    home = file.absolute().parent
    path = f"./{os.path.relpath(data, home)}" if data.is_relative_to(home) else str(data)
    lines = [draft.dataset[0], ("data_path", path, ""), *draft.dataset[1:]]
    batches = max(1, draft.items // draft.batch_size)
    text = _TEMPLATE.format(
        about=draft.about,
        trials=12,
        space="\n".join(f"      - {entry}" for entry in [*draft.space, _RATE]),
        dataset="\n".join(f"    {key}: {_as_yaml(value)}" + f"    # {note}" * bool(note) for key, value, note in lines),
        network=draft.network,
        epochs=min(max(150 // batches, 3), 20),
        short=", max_train_steps: 150" * (batches > 150),
        final_epochs=min(max(3000 // batches, 1 if draft.dataset[0][1] == "Criteo" else 10), 60),
    )
    try:
        with file.open("x", encoding="utf-8") as output:
            output.write(text)
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}") from error
    try:
        _try_reading({"data_path": str(data)} | {key: value for key, value, _ in draft.dataset})
    except ConfigError as error:
        guess = "\nThe target was a guess; --target names it." * any(
            key == "target" and note != "" for key, _, note in lines
        )
        raise InputError(f"wrote {file}, but it cannot run yet: {error.problems[0].message}{guess}") from error
    return draft.about


def _try_reading(dataset: dict[str, object]) -> None:
    if dataset["type"] != "Criteo":  # which could take hours to convert
        with raising() as findings:
            plan = plan_data(Node.of(dataset, Origin("vega init")), findings)
        assert plan is not None
        Data(plan, SourceCache()).val  # noqa: B018


def _as_yaml(value: object) -> str:
    plain = isinstance(value, str) and value in ("Table", "Criteo", "ClassificationDataset", "regression")
    return str(value) if plain else json.dumps(value, ensure_ascii=not str(value).isprintable())


def _draft(data: Path, target: str | None) -> _Draft:
    if data.is_dir() and next(images_in(str(data)), None):
        return _for_images(data)
    files = sorted(path for path in data.iterdir() if path.is_file()) if data.is_dir() else [data]
    if any(map(is_click_log, files)):
        space = ["{key: network.embedding, type: ORDINAL, range: [4, 8, 16]}"]
        dataset: list[tuple[str, object, str]] = [
            ("type", "Criteo", ""),
            ("buckets", 10_000, "codes for each category"),
        ]
        items = sum(path.stat().st_size for path in files) // 240
        return _Draft(
            about="A click log.", dataset=dataset, network="{type: WideDeep}", space=space, items=items, batch_size=1024
        )
    if data.is_dir():
        tables = [path.name for path in files if path.suffix.lower() in _TABLE_SUFFIXES]
        hint = f"; for a table, give the file itself, such as {data / tables[0]}" if tables else ""
        raise InputError(f"{data} holds no images{hint}")
    return _for_table(data, target)


def _for_images(data: Path) -> _Draft:
    listing = list_images(split_folder(data, "train") or data)
    seen = [describe_image(listing.folder / name) for name in listing.names[:: len(listing.names) // 50 + 1]]
    side = max(4, min(int(statistics.median(min(rows, columns) for rows, columns, _ in seen)), _LARGEST_SIDE))
    transforms = [{"type": "Resize", "size": [side, side]}, {"type": "RandomCrop", "padding": side // 16}]
    dataset: list[tuple[str, object, str]] = [
        ("type", "ClassificationDataset", ""),
        ("channels", 1 if all(grey for *_, grey in seen) else 3, ""),
        (
            "transforms",
            [*transforms, {"type": "Normalize", "mean": 0.5, "std": 0.25}],
            "add RandomHorizontalFlip if mirror images are alike",
        ),
    ]
    return _Draft(
        about=f"{len(listing.names):,} images in {len(listing.classes)} classes, used at {side} x {side} pixels.",
        dataset=dataset,
        network=f"{{type: ConvNet, stages: {min(max(side.bit_length() - 2, 2), 4)}}}",
        space=[
            "{key: network.widths, type: INT_EXP, range: [8, 32]}",
            "{key: network.depths, type: INT, range: [1, 2]}",
        ],
        items=len(listing.names),
        batch_size=32,
    )


def _for_table(data: Path, target: str | None) -> _Draft:
    found = survey(data, target)
    name, rows, quantity, unique = found.target, found.rows, found.is_quantity, found.identifiers
    dataset: list[tuple[str, object, str]] = [
        ("type", "Table", ""),
        ("target", name, "" if target else "a guess; change it if it is wrong"),
    ]
    dataset += [("task", "regression", "")] * quantity
    dataset += [("ignore", unique, "these only number the rows")] * bool(unique)
    return _Draft(
        about=f"{rows:,} rows, to predict the {'number' if quantity else 'class'} {name!a}.",
        dataset=dataset,
        network="{type: MLP}",
        space=[
            "{key: network.widths, type: INT_EXP, range: [16, 256]}",
            "{key: network.depth, type: INT, range: [1, 3]}",
            "{key: network.dropout, type: FLOAT, range: [0, 0.4]}",
        ],
        items=rows,
        batch_size=64,
    )
