"""Predictions as a frame, and as a file in the format that its name asks for."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from vega.errors import InputError
from vega.report.views import as_csv
from vega.storage.files import atomic_write, first_bytes

if TYPE_CHECKING:
    import polars as pl

Rows = Sequence[Sequence[object]]  # the header, and then a row for each item

COLUMNS = ("input", "prediction", "probability")
_FRAME_FORMATS = {".parquet": "parquet", ".pq": "parquet", ".json": "json", ".jsonl": "ndjson", ".ndjson": "ndjson"}
_OTHER_FORMATS = re.compile(
    r"\.(xls[xmb]?|ods|feather|arrow|ipc|orc|avro|np[yz]|pkl|pickle|h5|hdf5|sqlite|db|gz|bz2|xz|zst|zip|html?|xml"
    r"|ya?ml|py|pth?|onnx|safetensors|png|jpe?g|pdf)"
)
_TEXT_START = re.compile(rb'input[,\t]prediction[,\t]probability|\[?\{"input":("(\\.|[^"\\])*"|\d+),"prediction":')


def require_known_format(path: Path) -> None:
    """Raise InputError for a suffix of a format that we cannot write, such as `.xlsx`. Unknown suffixes get CSV."""
    if _OTHER_FORMATS.fullmatch(suffix := path.suffix.lower()):
        raise InputError(f"cannot write predictions as {suffix}; name a .csv, .tsv, .parquet, .json or .jsonl file")


def holds_predictions(path: Path) -> bool:
    """Tell whether `write_predictions` wrote this file."""
    start = first_bytes(path)
    if not start.startswith(b"PAR1"):
        return bool(_TEXT_START.match(start))
    import polars as pl

    try:
        with path.open("rb") as file:
            return tuple(pl.read_parquet_schema(file))[: len(COLUMNS)] == COLUMNS
    except pl.exceptions.PolarsError:
        return False


def write_predictions(rows: Rows, path: Path) -> None:
    """Write predictions in the format that the file's suffix names, or else as CSV."""
    suffix = path.suffix.lower()
    with atomic_write(path) as file:
        if suffix in _FRAME_FORMATS:
            getattr(as_frame(rows), f"write_{_FRAME_FORMATS[suffix]}")(file)
        else:
            file.write(as_text(rows, "\t" if suffix == ".tsv" else ","))


def as_text(rows: Rows, separator: str = ",") -> bytes:
    """Return predictions as the bytes of a CSV or TSV file."""
    return as_csv(rows, separator).encode(errors="backslashreplace")


def as_frame(rows: Rows) -> "pl.DataFrame":
    """Return predictions as a Polars frame."""
    import polars as pl

    # A file's name need not be valid Unicode, and a frame's text must be.
    items = [[_unicode(name) if isinstance(name, str) else name, *answer] for name, *answer in rows[1:]]
    headers = [str(header) for header in rows[0]]
    types = {"probability": pl.Float64}  # also for a regression, which has none
    return pl.DataFrame(items, headers, schema_overrides=types, orient="row", infer_schema_length=None)


def _unicode(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()
