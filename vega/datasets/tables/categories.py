"""Categories: when two spellings are one value, and when a column has too many values to be of use."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from decimal import Decimal

import polars as pl

from vega.datasets.tables.cells import replaced

TRUTH = {"true": 1, "yes": 1, "1": 1, "false": 0, "no": 0, "0": 0}
# Letters and other languages' words count only against a column that is known to hold truth values.
_SHORT_TRUTH = dict.fromkeys(("t", "y", "on", "wahr", "ja", "vrai", "oui"), 1) | dict.fromkeys(
    ("f", "n", "off", "falsch", "nein", "faux", "non"), 0
)
_ROWS_TO_JUDGE, _NEARLY_ALL = 20, 0.75
_INVISIBLE = r"[\x00\u00ad\u200b\ufeff]|\x1b\[[\d;]*m"


def unified(keys: pl.Series) -> pl.Series:
    """Give all spellings of a value within a column the commonest one, as for `yes`, `yes.` and `true`."""
    counts = keys.drop_nulls().alias("key").value_counts().sort("count", "key", descending=[True, False])
    meanings = _tidied(counts["key"])
    if meanings.is_in(list(TRUTH)).all() and len(meanings):
        meanings = meanings.replace_strict(TRUTH)
    commonest = counts.with_columns(meaning=meanings).select(pl.col("key").first().over("meaning")).to_series()
    return replaced(keys, counts["key"], commonest)


def matched(keys: pl.Series, known: Collection[str]) -> pl.Series:
    """Respell each value that is not known, if it is another spelling of exactly one that is."""
    values = keys.drop_nulls().unique()
    unseen, known = values.filter(~values.is_in(list(known))), [key for key in known if key]
    if unseen.is_empty() or not known:
        return keys
    truth = (TRUTH | _SHORT_TRUTH) if are_truth_values(known) else {}
    by_meaning = defaultdict(list)
    for key, meaning in zip(known, _meanings(pl.Series(known), truth), strict=True):
        by_meaning[meaning].append(key)
    found = [by_meaning.get(meaning, []) for meaning in _meanings(unseen, truth)]
    spellings = [same[0] if len(same) == 1 else key for key, same in zip(unseen, found, strict=True)]
    return replaced(keys, unseen, pl.Series(spellings, dtype=pl.String))


def are_truth_values(keys: Iterable[str]) -> bool:
    """Tell whether a column's categories say yes or no. A third, such as `unknown`, may stand beside whole words."""
    keys = set(keys) - {""}
    if {"true", "false"} <= keys or {"yes", "no"} <= keys:
        return True
    short = [_SHORT_TRUTH.get(key) for key in keys]
    return bool(keys) and (keys <= TRUTH.keys() or (len(short) == 2 and set(short) == {0, 1}))


def is_nearly_all_distinct(keys: pl.Series) -> bool:
    """Tell whether most rows have a value of their own, as with names or free text, so that none can be learnt."""
    counts = keys.drop_nulls().unique_counts()
    singles = (counts == 1).sum()
    return len(keys) >= _ROWS_TO_JUDGE and singles > len(keys) / 2 and len(counts) >= _NEARLY_ALL * keys.count()


def _tidied(keys: pl.Series) -> pl.Series:
    """Drop what no reader would take for a difference: wide letters, invisible characters and a final full stop."""
    return keys.str.normalize("NFKC").str.replace_all(_INVISIBLE, "").str.replace(r"(\p{L})\.$", "${1}")


def _meanings(keys: pl.Series, truth: dict[str, int]) -> list[str | int | Decimal]:
    """Also equal are 2101 and 02101, 1.5 and 1,50, and words joined by a space, a hyphen or an underscore."""
    meanings: list[str | int | Decimal] = []
    for key in _tidied(keys):
        if key in truth:
            meanings.append(truth[key])
        elif re.fullmatch(r"[-+]?[0-9]+(\.[0-9]+|,[0-9]{1,2})?(e[-+]?[0-9]{1,3})?", key):
            meanings.append(Decimal(key.replace(",", ".")))
        else:
            meanings.append(re.sub(r"(?<=[^\W\d_])[ _-]+(?=\w)", " ", unicodedata.normalize("NFC", key.casefold())))
    return meanings
