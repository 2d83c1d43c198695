"""Deciding how each column of a table is to be used, and finding targets that cannot be learned or are given away."""

from dataclasses import dataclass, field

import numpy as np
import polars as pl

from vega.datasets.tables import dates, text
from vega.datasets.tables.cells import is_nearly_all_distinct
from vega.datasets.tables.columns import Columns
from vega.datasets.tables.reading import read_classes
from vega.errors import InputError
from vega.models.base import Array
from vega.presets.survey import Survey

_SAMPLED_ROWS = 20_000
_FEWEST_ROWS = 10
_WORDS_OF_A_TEXT, _TEXTS_TO_JUDGE = 5.0, 50  # names and codes have fewer words, and categories recur
_RECURRING_SHARE = 0.1  # of the rows must have a value that recurs, for a column of mostly unique ones to be used
_SKEWED = 1.0
_MANY_CATEGORIES = 1000
_UNEXPLAINED, _ROWS_TO_SUSPECT = 0.03, 40  # the part of the trivial error that a giveaway leaves
_UNKNOWN_SHARE, _TOKENS_A_WORD = 0.02, 2.0  # beyond either, a text is in a language that the transformer does not know


@dataclass
class ColumnPlan:
    """The columns that need a key of the dataset, each with the reason, and what else the user should know."""

    ignore: dict[str, str] = field(default_factory=dict)
    categorical: dict[str, str] = field(default_factory=dict)
    text: dict[str, str] = field(default_factory=dict)
    split_dates: dict[str, str] = field(default_factory=dict)
    inputs: list[str] = field(default_factory=list)  # all that the model gets
    many_valued: list[str] = field(default_factory=list)
    giveaways: list[str] = field(default_factory=list)
    classes: int = 0
    is_skewed: bool = False


def plan_columns(columns: Columns, found: Survey, targets: list[str], given: dict[str, list[str]]) -> ColumnPlan:
    """Decide on each column that the user has not. `given` has the columns that the user names under each key.

    Raises InputError for a target from which nothing can be learned.
    """
    plan, sheet = ColumnPlan(), columns.sheet
    if len(sheet) < _FEWEST_ROWS:
        raise InputError(f"{sheet.source} has {len(sheet)} row(s), and at least {_FEWEST_ROWS} are needed")
    unused = {*targets, *given["ignore"], *given["group_by"], *given["time_by"]}
    names = [name for name in sheet.columns if name not in unused]
    decided = {*given["categorical"], *given["text"]}
    for name in (name for name in names if name not in decided):
        _decide(columns, name, found.left_out.get(name), plan, is_alone=len(names) == 1)
    plan.inputs = [name for name in names if name not in plan.ignore]
    if not plan.inputs:
        cause = next((f": {name!r} {reason}" for name, reason in plan.ignore.items()), "")
        raise InputError(f"{sheet.source} has no column to predict {found.target!r} from{cause}")
    if not found.has_labels:
        target = _target(columns, found, plan, found.target in given["categorical"])
        plain = [name for name in plan.inputs if name not in plan.text and name not in given["text"]]
        plan.giveaways = [name for name in plain if _gives_away(columns, name, target, found.is_quantity)]
    return plan


def vocabulary_for(columns: Columns, names: list[str]) -> tuple[str, str]:
    """Return the dataset's `vocabulary` for these text columns, and the reason."""
    try:
        tokens = text.pretrained_vocabulary()
        cells = pl.concat([columns[name].written.drop_nulls().head(1000) for name in names]).str.head(200)
        ids, unknown = text.token_ids(cells, tokens, text.MOST_TOKENS), tokens.split(" ").index("[UNK]")
        pieces = np.count_nonzero(ids) - 2 * len(ids)
        words = int(cells.str.count_matches(r"\w+|[^\w\s]").sum())
        if (ids == unknown).sum() > _UNKNOWN_SHARE * pieces or pieces > _TOKENS_A_WORD * words:
            return "learned", "the pretrained transformer knows too few of these words, so n-grams alone are used"
        text.minilm_file("model.safetensors")
    except InputError as error:
        return "learned", f"n-grams alone are used, since {error}"
    return "pretrained", "that of all-MiniLM-L6-v2, which is fine-tuned"


def _decide(columns: Columns, name: str, left_out: str | None, plan: ColumnPlan, is_alone: bool) -> None:
    cells = columns[name]
    if left_out:
        plan.ignore[name] = left_out
    elif cells.is_empty:
        plan.ignore[name] = "is empty"
    elif cells.raw.head(100).n_unique() == 1 and cells.keys.n_unique() == 1:
        plan.ignore[name] = "is the same in every row"
    elif dates.are_dates(cells, columns.conventions.date_format):
        plan.split_dates[name] = "also gives its weekday, day, month and hour"
    elif not columns.holds_numbers(name):
        keys = cells.keys.drop_nulls()
        counts, words = keys.unique_counts(), keys.head(_SAMPLED_ROWS).str.count_matches(r"\S+").to_numpy()
        is_unique = is_nearly_all_distinct(cells.keys)
        is_varied = is_unique or len(counts) > max(_TEXTS_TO_JUDGE, len(keys) / 5)
        letters = np.maximum(words, keys.head(_SAMPLED_ROWS).str.count_matches(r"\p{Han}").to_numpy() / 2)
        if is_varied and (is_alone or letters.mean() >= _WORDS_OF_A_TEXT):
            plan.text[name] = "holds free text"
        elif is_unique and counts.filter(counts > 1).sum() < _RECURRING_SHARE * len(cells.keys):
            plan.ignore[name] = "has nearly all values different; to read its words, list it under `text`"
        elif is_unique:
            plan.categorical[name] = "has many values, of which those that recur are used"
        if name not in (*plan.text, *plan.ignore) and (counts > 1).sum() > _MANY_CATEGORIES:
            plan.many_valued.append(name)


def _target(columns: Columns, found: Survey, plan: ColumnPlan, as_written: bool) -> Array:
    """Return the target as numbers, after refusing one that is constant or has a class with one row."""
    cells, source = columns[found.target], columns.sheet.source
    if cells.raw.head(100).n_unique() == 1 and cells.keys.n_unique() == 1:
        state = "is empty" if cells.is_empty else f"is {cells.written[0]!r} in every row"
        raise InputError(f"{source}: the target {found.target!r} {state}, so there is nothing to learn")
    if found.is_quantity:
        values = columns.numbers(found.target)[0]
        plan.is_skewed = (values.skew() or 0) > _SKEWED
        return values.fill_null(strategy="mean").to_numpy()
    labels, classes = read_classes(columns, found.target, (), as_written)
    counts, plan.classes = np.bincount(numbers := labels.to_numpy()), len(classes)
    if len(lone := np.flatnonzero(counts == 1)):
        place, more = columns.sheet.place(int(np.argmax(numbers == lone[0]))), len(lone) - 1
        others = f", and so do {more:,} more" if more else ""
        is_number = columns.holds_numbers(found.target)
        advice = ", or give --problem regression if the target is a quantity" if is_number else ""
        raise InputError(
            f"{place}: the class {classes[lone[0]]!r} of {found.target!r} has only this row{others}. One row cannot "
            f"both teach a class and test it; add rows, correct its spelling or remove it{advice}"
        )
    return numbers


def _gives_away(columns: Columns, name: str, target: Array, is_quantity: bool) -> bool:
    """Tell whether looking one column up in half of the rows gives the target of the other half almost exactly."""
    if len(target) < _ROWS_TO_SUSPECT:
        return False
    rows = np.random.default_rng(0).permutation(len(target))[:_SAMPLED_ROWS]
    cells, target, half = columns[name], target[rows], len(rows) // 2
    if cells.raw.dtype.is_numeric() or cells.is_plain:
        values = (cells.own_numbers if cells.raw.dtype.is_numeric() else cells.plain).gather(rows)
        order = np.argsort(known := values.fill_null(-1e300).to_numpy()[:half])
        nearest = np.searchsorted(
            (known[order][1:] + known[order][:-1]) / 2, values.fill_null(-1e300).to_numpy()[half:]
        )
        guesses = target[order[nearest]]
    else:
        keys = cells.keys.gather(rows).fill_null("")
        lookup, usual = dict(zip(keys[:half], target[:half], strict=True)), np.median(target)
        guesses = np.array([lookup.get(key, usual) for key in keys[half:]])
    true = target[half:]
    if is_quantity:
        return bool(np.abs(guesses - true).mean() < _UNEXPLAINED * np.abs(true - np.median(true)).mean())
    return bool((guesses != true).mean() < _UNEXPLAINED * (1 - np.bincount(true).max() / len(true)))
