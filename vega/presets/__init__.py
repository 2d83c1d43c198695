"""Looks at a user's data and writes a pipeline for it: all that `vega init` and `vega fit` decide.

Each kind of data has a module that turns a `Request` into a `Draft` of the steps. `pipeline_file` chooses the module
and adds the budget and the limits, and `fitting` runs the file in a task folder.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vega.config.limits import Limits
from vega.errors import InputError, SettingError

Section = dict[str, Any]  # a part of a pipeline, as plain data and paths


@dataclass(frozen=True, kw_only=True)
class Request:
    """What the user says about the data and the model. Each field is a flag of `vega init` and `vega fit`."""

    data: Path
    targets: Sequence[str] = ()
    test: Path | None = None
    problem: str | None = None
    group: str | None = None
    ignore_value: int | str | None = None
    scale: int | None = None
    metric: str | None = None
    max_parameters: str | float | None = None
    max_size: str | float | None = None
    max_latency: str | float | None = None
    dataset_keys: Mapping[str, Any] = field(default_factory=dict)  # from `--set`, and not yet checked
    core_seconds: float = math.inf  # that the budget has, on all cores together
    image_root: Path | None = None  # from where a table's paths of images lead, if not from the table's folder

    @property
    def written_limits(self) -> dict[str, str | float]:
        """The section `general.limits`, with the user's own spelling of each limit."""
        limits = {"parameters": self.max_parameters, "size": self.max_size, "latency": self.max_latency}
        return {key: limit for key, limit in limits.items() if limit is not None}

    def limits(self) -> Limits:
        """Return the limits as numbers. Raises InputError, naming the flag, for one that cannot be read."""
        try:
            return Limits(**self.written_limits)
        except SettingError as error:
            raise InputError(f"--max-{error.key}: {error.reason}") from error

    def given_keys(self, group_key: str) -> Section:
        """Return the dataset's keys that flags give. `group_key` is that dataset's name for `--group`."""
        test = {"data_path": self.test} if self.test else None
        flagged = {"problem": self.problem, group_key: self.group, "test": test}
        return {key: value for key, value in flagged.items() if value} | dict(self.dataset_keys)


@dataclass(frozen=True, kw_only=True)
class Draft:
    """The steps that suit some data, of which the first is `search` and holds the `dataset` section."""

    about: str  # a sentence on what was found
    steps: dict[str, Section]
    comments: dict[str, str]  # for the file's lines, by dotted key
    core_seconds: float  # a generous guess of what the steps take on one core, from which a budget is chosen
    general: Section = field(default_factory=dict)
    decisions: Sequence[str] = ()  # lines for the log
    warnings: Sequence[str] = ()  # lines for the log, and for the top of the file
    is_quick_to_read: bool = True  # if so, `vega init` reads it once before it writes the file
    guessed_target: str | None = None


def is_table_file(path: Path) -> bool:
    """Tell by its name whether a file in the user's folder is a table."""
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    return not path.name.startswith((".", "~$")) and not suffixes.isdisjoint({".csv", ".tsv", ".parquet", ".xlsx"})
