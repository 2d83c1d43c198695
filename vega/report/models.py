"""`Model`, the result that one step hands to the next, and reading models from a step's output folder."""

import csv
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vega.config.attributes import read_mapping
from vega.config.node import flatten
from vega.config.reader import as_number, decode
from vega.errors import InputError
from vega.report.ranking import known_direction, rank_key
from vega.report.records import Metrics, Objectives, TrialRecord
from vega.storage.layout import weights_name

FITTED_KEY = "fitted_to"
TABLE_NAME = "output.csv"
_MODEL_FILE = re.compile(r"(?:desc|hps)_([0-9]+)\.json")
_HEADER = re.compile(r"^(?=.*worker.?id)(?=.*performance).*?(?P<separator>[,;\t])", re.IGNORECASE | re.MULTILINE)


@dataclass(frozen=True, kw_only=True)
class Model:
    """A chosen model: its network description, flat hyperparameters, metrics and weights file."""

    id: int
    desc: dict[str, Any] = field(default_factory=dict)
    hps: dict[str, Any] = field(default_factory=dict)
    performance: Metrics = field(default_factory=dict)
    weights: Path | None = None
    fitted_to: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, trial: TrialRecord, folder: Path | None) -> "Model":
        """Return a trial's model, whose weights are in `folder` if it has any."""
        fields = {"desc": trial.desc, "hps": trial.hps, "performance": trial.performance, "fitted_to": trial.fitted_to}
        return cls(id=trial.id, weights=_weights_in(folder, trial.id), **fields)


def read_models(folder: Path) -> list[Model]:
    """Return the models in a step's output folder, by id. Either a description or hyperparameters suffice."""
    if not folder.is_dir():
        raise InputError(f"there is no folder {folder}")
    numbers = {match[1] for path in folder.iterdir() if (match := _MODEL_FILE.fullmatch(path.name))}
    return sorted((_read_model(folder, number) for number in numbers), key=lambda model: model.id)


def find_model(path: Path) -> Model:
    """Return the model that a file belongs to, or a folder's best."""
    match = re.fullmatch(r"(?:model|desc)_(.+)", path.stem) or re.fullmatch(r"\w+_([0-9]+)", path.stem)
    if match and path.is_file():
        return _read_model(path.parent, match[1])
    if not (models := best_first(path)):
        raise InputError(f"{path} holds no desc_N.json or hps_N.json")
    return models[0]


def best_first(folder: Path) -> list[Model]:
    """Return a folder's models, best first: in the order of its output.csv, or else by accuracy, loss and so on."""
    models, places = read_models(folder), _published_places(folder / TABLE_NAME)
    if places.keys() >= {model.id for model in models}:
        return sorted(models, key=lambda model: places[model.id])
    scores = {model.id: {name: as_number(value) for name, value in model.performance.items()} for model in models}
    names = ["accuracy", "loss", *(name for own in scores.values() for name in own if not name.startswith("test_"))]
    criteria: list[Objectives] = [{name: way} for name in dict.fromkeys(names) if (way := known_direction(name))]
    return sorted(models, key=lambda model: [rank_key(scores[model.id], criterion)[0] for criterion in criteria])


def _published_places(table: Path) -> dict[int, int]:
    """Return each model's place in our table, also after a spreadsheet has saved it again.

    Vega's own table gives no places: it is in no order of merit, and its cells are Python's text and not JSON.
    """
    try:
        text = decode(table.read_bytes(), str(table)) if table.exists() else ""
    except OSError as error:
        raise InputError(f"cannot read {table}: {error.strerror}") from error
    if (header := _HEADER.search(text)) is None:
        return {}
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # a description can be longer than the usual limit
    names, *rows = csv.reader(text[header.start() :].split("\n"), delimiter=header["separator"], skipinitialspace=True)
    places: dict[int, int] = {}
    for row in rows:
        cells = {re.sub(r"[\W_]", "", name.lower()): cell.strip() for name, cell in zip(names, row, strict=False)}
        if cells.get("performance", "").startswith(('{"', "{}")):
            number = as_number(cells.get("workerid"))
            if number is None or number % 1:
                raise InputError(f"{table}: the worker_id {cells.get('workerid')!r} is not a whole number")
            places.setdefault(int(number), len(places))
    return places


def _read_model(folder: Path, number: str) -> Model:
    paths = (folder / f"{kind}_{number}.json" for kind in ("desc", "hps", "performance"))
    desc, hps, performance = (read_mapping(path) if path.exists() else {} for path in paths)
    return Model(
        id=int(number) if number.isdecimal() else 0,  # a multi-task step names its models instead
        fitted_to=desc.pop(FITTED_KEY, None) or {},
        desc=desc,
        hps=flatten(hps),
        performance=performance,
        weights=_weights_in(folder, int(number) if number.isdecimal() else number),
    )


def _weights_in(folder: Path | None, trial: int | str) -> Path | None:
    return path if folder and (path := folder / weights_name(trial)).is_file() else None


def preprocessing_of(models: Iterable[Model], weights: Path | None) -> dict[str, Any]:
    """Return the preprocessing of the model that has these weights. It is empty if none has."""
    owners = (model for model in models if weights and model.weights == weights)
    return next((model.fitted_to.get("preprocessing") or {} for model in owners), {})
