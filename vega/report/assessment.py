"""What is stored beside an ensemble for the report: how sure its score is, its curves, and what it is made of."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from vega.storage.files import write_text
from vega.storage.plain_data import to_json

Points = list[list[float]]  # each a pair


@dataclass(frozen=True, kw_only=True)
class Assessment:
    """A model's results on items that it has not trained on."""

    split: Literal["test", "cross-validated", "validation"]
    items: int
    metric: str
    interval: list[float] | None  # 95%
    baseline: float | None  # the score of the best answer that ignores the inputs
    baseline_name: str  # what that answer is, as the start of a sentence
    roc: Points = field(default_factory=list)  # the false and the true positive rate, for two classes
    calibration: Points = field(default_factory=list)  # a mean probability, and how often it came true
    residuals: Points = field(default_factory=list)  # a prediction, and the true value less that
    importances: dict[str, float] = field(default_factory=dict)  # the rise of the loss with a column shuffled
    leaderboard: list[dict[str, Any]] = field(default_factory=list)  # a row for each candidate, best first

    def write(self, path: Path) -> None:
        """Store this as JSON."""
        write_text(path, to_json(vars(self)))


def assessment_name(trial: int | str) -> str:
    """Return the name of the file, beside a model's weights, that holds its assessment."""
    return f"assessment_{trial}.json"


def read_assessment(folder: Path, trial: int | str) -> Assessment | None:
    """Return the assessment that is stored in a folder, or None if there is none that can be read."""
    try:
        return Assessment(**json.loads((folder / assessment_name(trial)).read_bytes()))
    except (OSError, ValueError, TypeError):  # a report must not fail for a damaged extra
        return None
