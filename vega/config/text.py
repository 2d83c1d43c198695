"""Turning a file's bytes into text, however it was saved."""

import json
import re
from pathlib import Path

from vega.config.findings import refusal
from vega.config.node import Origin

MAX_FILE_BYTES = 2 * 2**20

_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ufffe\uffff]")


def read_text(path: Path) -> str:
    where = Origin(str(path))
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise refusal(where, f"cannot read the file: {getattr(error, 'strerror', error)}") from error
    if len(data) > MAX_FILE_BYTES:
        raise refusal(where, f"the file is larger than {MAX_FILE_BYTES // 2**20} MiB")
    return decode(data, str(path))


def decode(data: bytes, source: str) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        message = (
            f"byte 0x{error.object[error.start]:02x} is not valid {error.encoding.upper()}; save the file as UTF-8"
        )
        raise refusal(Origin(source, line), message) from error
    # Ctrl-Z is the end mark that some Windows tools append.
    text = text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
    if control := _CONTROL.search(text):
        line = text.count("\n", 0, control.start()) + 1
        raise refusal(Origin(source, line), f"control character U+{ord(control[0]):04X}; is this a text file?")
    return text
