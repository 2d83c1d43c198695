"""Predictions as a frame, and as a file in the format that its name asks for."""

import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from vega.errors import InputError
from vega.report.views import as_csv
from vega.storage.files import first_bytes

if TYPE_CHECKING:
    import polars as pl

Rows = Sequence[Sequence[object]]  # the header, and then a row for each item

COLUMNS = ("input", "prediction", "probability")
_ROWS_AT_ONCE = 2**15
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


def write_predictions(rows: Iterable[Sequence[object]], file: BinaryIO, suffix: str) -> int:
    """Write a header and predictions in the format that a suffix names, or else as CSV, and return their count.

    They are written a part at a time. Only a Parquet file and a JSON list wait for all, which a frame holds compactly.
    """
    rows, form, count, frames = iter(rows), _FRAME_FORMATS.get(suffix.lower()), 0, []
    header = next(rows)
    while part := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        if form is None:
            text = as_csv(part if count else [header, *part], "\t" if suffix.lower() == ".tsv" else ",")
            file.write(text.encode(errors="backslashreplace"))
        elif form == "ndjson":
            as_frame([header, *part]).write_ndjson(file)
        else:
            frames.append(as_frame([header, *part]))
        count += len(part)
    if frames:
        import polars as pl

        getattr(pl.concat(frames, how="vertical_relaxed"), f"write_{form}")(file)
    return count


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
