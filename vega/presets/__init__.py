"""Looks at a user's data and writes a first pipeline for it, which is what `vega init` does.

Each kind of data has a module that returns a `Draft`, and `pipeline_file` turns a draft into the file.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class Setting(NamedTuple):
    """One line of the `dataset` section."""

    key: str
    value: object
    comment: str = ""


@dataclass(frozen=True, kw_only=True)
class Draft:
    """The data-dependent parts of the pipeline that `vega init` writes: dataset, network, search space and sizes."""

    about: str  # a sentence on what was found
    dataset: list[Setting]
    network: str  # as YAML, as are the entries of `space`
    space: list[str]
    items: int
    batch_size: int
    when_small: Literal["folds", "refit"] | None = None  # how to make the most of few items
    keeps_epoch_by_loss: bool = False  # rather than by the main metric
    least_final_epochs: int = 10
    is_quick_to_read: bool = True  # if so, it is read once before the file is written
    guessed_target: str | None = None
