"""Reading several labels for each row: from a column of zeros and ones for each label, or from one column of lists."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from vega.config.diagnostics import suggestion
from vega.datasets.tables.cells import TRUTH, Cells, without_invisible
from vega.datasets.tables.columns import Columns
from vega.datasets.tables.sheet import folded
from vega.errors import InputError, SettingError

_BRACKETED = re.compile(r"\[.*\]|\{.*\}|\(.*\)", re.DOTALL)
_QUOTED = re.compile(r"""\s*,?\s*(?:'([^']*)'|"([^"]*)")\s*,?\s*""")
_SEPARATORS = ";|,"
_MOST_LABELS = 10_000


def read_labels(columns: Columns, names: Sequence[str], known: Sequence[str]) -> tuple[NDArray[np.bool_], list[str]]:
    """Return a row of flags for each row of a table, and their labels, which are `known` if any are."""
    places = {folded(label): place for place, label in enumerate(known)}
    if len(names) > 1 or (_holds_flags(columns[names[0]]) and (not known or folded(names[0]) in places)):
        flags = np.column_stack([_flags(columns[name]) for name in names])
        if not known:
            return flags, list(names)
        given = list(map(folded, names))
        if given_only := [name for name in names if folded(name) not in places]:
            raise SettingError("target", f"'{given_only[0]}' is a label that the training data lacks")
        if lacking := [label for label in known if folded(label) not in given]:
            raise SettingError("target", f"needs a column for the label '{lacking[0]}' too")
        return flags[:, [given.index(label) for label in places]], list(known)
    rows = _lists(columns[names[0]], known)
    labels = list(known) or _sorted_labels(rows, names[0])
    places = {folded(label): place for place, label in enumerate(labels)}
    flags = np.zeros((len(rows), len(labels)), bool)
    for row, listed in enumerate(rows):
        if unknown := [label for label in listed if folded(label) not in places]:
            fault = f"'{unknown[0]}' is a label that the training data lacks{suggestion(unknown[0], labels)}"
            raise InputError(f"{columns.sheet.place(row)}: {fault}")
        flags[row, [places[folded(label)] for label in listed]] = True
    return flags, labels


def holds_lists(cells: Cells) -> bool:
    """Tell whether a column has several labels in a cell, and not only names of several words such as `polar bear`."""
    if not cells.has_single_values:
        return cells.raw.dtype in (pl.List, pl.Array)
    texts = set(without_invisible(cells.keys.drop_nulls()))
    if all(map(_BRACKETED.fullmatch, texts)) or any(re.search(r"[;|]", text) for text in texts):
        return bool(texts)
    # Labels combine, so a few make many different cells, of different lengths. Names bring new words instead.
    separator = _separator(texts, ())
    words = [] if cells.is_plain else [_split(text, separator) for text in texts]
    return len(set(map(len, words))) > 1 and len(texts) > len(set().union(*words))


def _holds_flags(cells: Cells) -> bool:
    return cells.has_single_values and not cells.is_empty and bool(cells.keys.drop_nulls().is_in(list(TRUTH)).all())


def _flags(cells: Cells) -> NDArray[np.bool_]:
    flags = cells.keys.replace_strict(TRUTH, default=None, return_dtype=pl.Int8)
    cells.refuse(flags.is_null(), "is neither 0 nor 1, as each of several target columns must be")
    return flags.to_numpy().astype(bool)


def _lists(cells: Cells, known: Sequence[str]) -> list[list[str]]:
    """Return the labels in each cell. An empty one has none."""
    if cells.raw.dtype in (pl.List, pl.Array):
        return [_tidied(map(str, (label for label in cell or () if label is not None))) for cell in cells.raw.to_list()]
    texts = without_invisible(cells.text.fill_null("")).to_list()
    separator = _separator(set(texts), known)
    split = {text: _split(text, separator) for text in set(texts)}
    return [split[text] for text in texts]


def _separator(texts: set[str], known: Sequence[str]) -> str | None:
    """Return what parts the labels in a column, or None for spaces, which do so only if nothing else does."""
    found = [mark for mark in _SEPARATORS if any(mark in text for text in texts)]
    found = [mark for mark in found if not any(mark in label for label in known)]
    return found[0] if found else (";" if any(" " in label for label in known) else None)


def _split(text: str, separator: str | None) -> list[str]:
    if _BRACKETED.fullmatch(text):
        text = text[1:-1]
        if not _QUOTED.sub("", text):
            return _tidied(single or double for single, double in _QUOTED.findall(text))
    return _tidied(text.split(separator))


def _tidied(labels: Iterable[str]) -> list[str]:
    return [unicodedata.normalize("NFC", label.strip()) for label in labels if label.strip()]


def _sorted_labels(rows: list[list[str]], column: str) -> list[str]:
    """Return the labels that occur, each as it is first written."""
    spellings = {folded(label): label for row in reversed(rows) for label in row}
    if not 1 <= len(spellings) <= _MOST_LABELS:
        raise SettingError("target", f"'{column}' has {len(spellings):,} labels, and needs 1 to {_MOST_LABELS:,}")
    order = sorted(spellings, key=int) if all(map(str.isdecimal, spellings)) else sorted(spellings)
    return [spellings[key] for key in order]
