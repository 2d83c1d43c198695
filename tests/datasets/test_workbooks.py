"""Tables in Excel workbooks."""

from datetime import datetime
from pathlib import Path

import pytest
import torch
import xlsxwriter
from helpers import open_data

import vega

ROWS = [[number * 1.5, "AB"[number % 2], datetime(2024, 1, number + 1, 6), number % 3] for number in range(30)]
HEADER = ["size", "kind, or sort", "day", "label"]


def write(**sheets):
    with xlsxwriter.Workbook("t.xlsx", {"default_date_format": "dd/mm/yy"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in rows.items() if isinstance(rows, dict) else enumerate(rows):
                sheet.write_row(number, 1, row)


def inputs(path):
    return open_data({"type": "Table", "data_path": path, "target": "label"}).train.parts[0].source


def test_the_sheet_with_the_target_is_read_as_its_csv_file_is():
    write(notes=[["about", "this"], [1, 2]], data=[["Sales in 2024"], [], HEADER, *ROWS], empty=[])
    Path("t.csv").write_text(
        'size,"kind, or sort",day,label\n' + "".join(",".join(map(str, row)) + "\n" for row in ROWS)
    )
    assert torch.equal(inputs("t.xlsx").inputs, inputs("t.csv").inputs)
    assert inputs("t.xlsx").table.classes == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        ({"north": [HEADER, *ROWS], "south": [HEADER, *ROWS]}, "any of the sheets 'north', 'south' could be the table"),
        ({"data": [HEADER, *ROWS, [1, "A", ROWS[0][2], None]]}, r"t\.xlsx:32: .* leaves the row without a target"),
        ({"data": {0: HEADER, 1_000_000: [None] * 500 + [1]}}, "spans over 20,000,000 cells"),
        ({"data": []}, "it has no rows"),
    ],
)
def test_a_doubtful_or_oversized_workbook_is_refused(sheets, message):
    write(**sheets)
    with pytest.raises(vega.InputError, match=message):
        inputs("t.xlsx")
