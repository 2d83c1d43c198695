"""Reading the table in an Excel workbook, as the text that a CSV file of it would hold."""

import csv
import io
import re
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path

from vega.errors import InputError

_MOST_UNPACKED_BYTES, _MOST_CELLS = 2**30, 20_000_000
_SHEETS_SHOWN, _TOP_ROWS = 5, 60


def workbook_text(path: Path, data: bytes, is_expected: Callable[[str], bool]) -> str:
    """Return the only visible sheet that is not empty, or the only one that has the most of the expected names."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        _require_small(path, zipfile.ZipFile(io.BytesIO(data)))
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        names = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
        sheets = {
            name: book.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
            for name in names
        }
    except (CalamineError, zipfile.BadZipFile, zlib.error, RuntimeError, EOFError) as error:
        raise InputError(f"{path} is not a whole .xlsx workbook ({error}); save the sheet as CSV") from error
    found = {
        name: len({cell for row in rows[:_TOP_ROWS] for cell in row if isinstance(cell, str) and is_expected(cell)})
        for name, rows in sheets.items()
        if rows
    }
    best = [name for name, count in found.items() if count == max(found.values())]
    if len(best) != 1:
        listed = ", ".join(map(repr, best[:_SHEETS_SHOWN]))
        cause = f"any of the sheets {listed} could be the table; save that one alone" if best else "it has no rows"
        raise InputError(f"{path}: {cause}")
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_written, row) for row in sheets[best[0]])
    return text.getvalue()


def _require_small(path: Path, archive: zipfile.ZipFile) -> None:
    """Refuse a workbook that would fill the memory. A sheet is held as one block, up to its farthest cell."""
    if sum(entry.file_size for entry in archive.infolist()) > _MOST_UNPACKED_BYTES:
        raise InputError(f"{path} unpacks to more than {_MOST_UNPACKED_BYTES // 2**30} GiB; save the sheet as CSV")
    for name in (name for name in archive.namelist() if "worksheets/" in name.lower()):
        rows = columns = 0
        for cell in re.finditer(rb"""\br=["']([A-Za-z]+)(\d{1,9})["'][^>/]*>""", archive.read(name)):  # with content
            rows, columns = max(rows, int(cell[2])), max(columns, _column_number(cell[1]))
        if rows * columns > _MOST_CELLS:
            raise InputError(f"{path} has a sheet that spans over {_MOST_CELLS:,} cells; save it as CSV")


def _column_number(letters: bytes) -> int:
    number = 0
    for letter in letters[:4].upper():
        number = number * 26 + letter - ord("A") + 1
    return number


def _written(cell: object) -> object:
    return int(cell) if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53 else cell
