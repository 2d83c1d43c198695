"""Small stand-ins for the reader's own files, which the pipelines in the docs name."""

from pathlib import Path

import numpy as np
import torch
from dense_helpers import write_shapes
from helpers import write_idx, write_images

import vega

SCRIPT = """
import os, sys, vega

given = dict(argument.removeprefix("--").split("=", 1) for argument in sys.argv[1:])
assert given and os.path.exists(given.get("data", "."))
agent = vega.TrialAgent()
for epoch in range(agent.epochs):
    agent.update(performance={"accuracy": epoch / 10})
"""


def supply_files(pipeline, upload=None):
    """Write the data, weights and scripts that the steps name. `upload(path, url)` puts those with a URL in place."""

    def supply(place, write):
        is_remote = place.startswith("s3://")
        path = Path("uploaded", place.removeprefix("s3://")) if is_remote else Path(place)
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            write(path)
            if is_remote:
                upload(path, place)

    for step in (pipeline[name] for name in pipeline["pipeline"]):
        dataset, model, trainer = (step.get(section, {}) for section in ("dataset", "model", "trainer"))
        if dataset.get("type") in ("Mnist", "FashionMnist"):
            dataset.setdefault("data_path", "./idx")
        if "data_path" in dataset:
            supply(dataset["data_path"], lambda path, dataset=dataset: write_data(path, dataset))
        if str(model.get("pretrained")).endswith(".pth"):
            supply(model["pretrained"], lambda path, model=model: write_weights(path, model["model_desc"]))
        if "script" in trainer:
            supply(trainer["script"], lambda path: path.write_text(SCRIPT))


def write_data(path, dataset):
    kind = dataset.get("type")
    if kind in ("Mnist", "FashionMnist"):
        write_idx(path, train=160)
    elif kind == "Table":
        write_table(path, dataset)
    elif kind == "ImageTable":
        write_image_table(path, dataset)
    elif kind in ("SegmentationDataset", "DetectionDataset", "SuperResolutionDataset"):
        write_shapes(path)
    elif kind == "MindRecord":
        write_mindrecord(path, dataset)
    else:
        write_images(path, count=8)


def write_table(path, dataset):
    """Write a table with every column that the section names."""
    rows, rng = range(120), np.random.default_rng(0)
    sizes = rng.uniform(1, 9, len(rows)).round(2)
    columns = {"size": sizes, "colour": rng.choice(["red", "green"], len(rows))}
    columns |= {name: list(rows) for name in dataset.get("ignore", [])}
    columns |= {name: [row % 3 for row in rows] for name in dataset.get("categorical", [])}
    if "group_by" in dataset:
        columns[dataset["group_by"]] = [f"group {row // 4}" for row in rows]
    if "time_by" in dataset:
        columns[dataset["time_by"]] = [np.datetime64("2024-01-01") + row for row in rows]
    is_regression = "regression" in (dataset.get("task"), dataset.get("problem"))
    columns[dataset["target"]] = sizes * 10 if is_regression else np.where(sizes > 5, "yes", "no")
    lines = [columns, *zip(*columns.values(), strict=True)]
    path.write_text("".join(",".join(map(str, line)) + "\n" for line in lines))


def write_image_table(path, dataset):
    """Write a table of images with a column of labels and a column of groups."""
    write_images(path.parent / "scans", count=8)
    files = sorted(file.relative_to(path.parent) for file in path.parent.glob("scans/*/*.png"))
    lines = [f"file,{dataset['target']},{dataset['group']}", *(f"{f},{f.parent.name},{f.stem}" for f in files)]
    path.write_text("\n".join(lines))


def write_mindrecord(folder, dataset):
    from mindspore.mindrecord import FileWriter

    write_images("pictures", count=14)
    image, label = dataset.get("input", "image"), dataset.get("label", "label")
    classes = sorted(Path("pictures").iterdir())
    rows = [
        {image: file.read_bytes(), label: number}
        for number, pictures in enumerate(classes)
        for file in sorted(pictures.iterdir())
        if int(file.stem) % 3 == 0  # These have the same size.
    ]
    folder.mkdir()
    writer = FileWriter(str(folder / "train.mindrecord"))
    writer.add_schema({image: {"type": "bytes"}, label: {"type": "int32"}})
    writer.write_raw_data(rows * 3)
    writer.commit()


def write_weights(path, desc):
    arguments = {key: value for key, value in desc.items() if key != "type"}
    torch.save(vega.get_network(desc["type"], **arguments).state_dict(), path)
