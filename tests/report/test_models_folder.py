"""Which of a folder's models is the best, however its files were saved."""

import json
from pathlib import Path

import pytest

from vega.errors import InputError
from vega.report.models import best_first

ROWS = [["worker_id", "performance", "desc"], *([str(n), '"{""fit"": 1, ""size"": 2}"', "{}"] for n in (3, 1, 2))]


def table(separator=",", rows=ROWS):
    return "".join(separator.join(row) + "\n" for row in rows)


def order(content=None, **performances):
    for number in (1, 2, 3):
        Path(f"desc_{number}.json").write_text("{}")
        scores = {name: values[number - 1] for name, values in performances.items()}
        Path(f"performance_{number}.json").write_text(json.dumps(scores))
    if content is not None:
        Path("output.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return [model.id for model in best_first(Path())]


@pytest.mark.parametrize(
    "content",
    [
        table(),
        table() + "\n \n,,\n",
        "sep=;\n" + table(";"),
        table("\t").replace("\n", "\r\n").encode("utf-16"),
        "Results\n\n" + table(rows=[row[::-1] for row in ROWS]),
        table().replace("3,", "3.0,").replace("worker_id", "Worker ID"),
        table().replace("{}", "x" * 200_000),
    ],
    ids=["clean", "empty rows", "semicolons", "unicode text", "title and column order", "point", "long cell"],
)
def test_our_table_keeps_its_order_after_a_spreadsheet_has_saved_it(content):
    assert order(content) == [3, 1, 2]


def test_a_damaged_table_is_named():
    with pytest.raises(InputError, match=r"output\.csv: the worker_id 'three' is not a whole number"):
        order(table().replace("3,", "three,"))


def test_without_our_table_the_metrics_decide():
    assert order(mape=[0.3, 0.2, 0.1]) == [3, 2, 1]
    assert order(table().replace('""', "'"), accuracy=["0.5", "0.9", 0.1]) == [2, 1, 3]
