"""MindRecord files of encoded images are prepared as folders of images are."""

import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import open_data
from on_mindspore import MARKS, ms  # noqa: F401
from PIL import Image

import vega
from vega.datasets.splits import SourceCache

pytestmark = MARKS


def write_records(ms, path, values):  # noqa: F811
    """Each image is of 16 bits and has one value, which is odd for the label 1."""
    Path(path).parent.mkdir(exist_ok=True)
    rows = []
    for value in values:
        Image.fromarray(np.full((4, 12), value, np.uint16)).save(file := io.BytesIO(), "PNG")
        rows.append({"image": file.getvalue(), "label": value % 2})
    writer = ms.mindrecord.FileWriter(path, 1)
    writer.add_schema({"image": {"type": "bytes"}, "label": {"type": "int32"}})
    writer.write_raw_data(rows)
    writer.commit()


def test_twins_tones_and_a_trained_models_preprocessing(ms):  # noqa: F811
    write_records(ms, "data/train.mindrecord", range(1000, 1020))
    write_records(ms, "data/test.mindrecord", [1000, 512, 257])
    data = open_data({"type": "MindRecord", "data_path": "data", "transforms": [{"type": "Resize", "size": 4}]})
    (test,) = data.test.parts
    assert test.source.read(torch.as_tensor(test.indices))[:, 0, 0, 0].tolist() == [128, 64]

    stored = {"kind": "images", "classes": ["1", "10", "0"], "channels": 1, "rows": 2, "columns": 2, "crop": True}
    source = SourceCache().open(replace(data.plan, fitted=stored), "test")
    assert source.preprocessing == stored
    assert (source.num_classes, source.labels.tolist()) == (3, [2, 2, 0])
    with pytest.raises(vega.ConfigError, match="has the label 1, which is none of the model's 2 classes"):
        SourceCache().open(replace(data.plan, fitted=stored | {"classes": ["0", "2"]}), "train")
