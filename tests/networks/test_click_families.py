"""The networks for click logs learn what only a pair of columns tells."""

import numpy as np
import polars as pl
import pytest
from helpers import digits, performance


@pytest.mark.parametrize("family", ["DeepFM", "CrossNetwork"])
def test_it_learns_a_pair_of_categories_even_with_an_mlp_of_one_unit(family):
    first, second = np.random.default_rng(0).integers(4, size=(2, 1200))
    pl.DataFrame({"site": first, "app": second, "click": (first + second) % 2}).write_csv("t.csv")
    dataset = {"type": "Table", "data_path": "t.csv", "target": "click", "categorical": ["site", "app"]}
    desc = {"type": family, "widths": [1], "activation": "silu", "batch_norm": False, "dropout": 0}
    optimizer = {"type": "AdamW", "params": {"lr": 0.005}}
    assert performance(digits(desc=desc, dataset=dataset, epochs=8, optimizer=optimizer))["accuracy"] > 0.95
