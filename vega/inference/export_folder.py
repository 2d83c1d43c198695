"""The format of an export: its settings, the files in its folder, and its `model.json`, called the card."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from vega.config.binding import Count, NonNegative
from vega.config.diagnostics import suggestion
from vega.config.node import Node
from vega.config.reader import json_fault
from vega.errors import InputError, SettingError
from vega.networks.folding import Form
from vega.report.models import Model
from vega.report.text import show_bytes, show_value

FORMAT = 1
CARD, WEIGHTS, ONNX, INT8, PLUGINS = "model.json", "model.safetensors", "model.onnx", "model.int8.onnx", "plugins"
TOKENIZER = "tokenizer.json"
CONTENTS = (WEIGHTS, ONNX, INT8, TOKENIZER, PLUGINS, CARD)  # the card is written last
DRAFT = ".partial"
ONNX_PROPERTY = "vega.model"  # an ONNX file holds its card too, so that it can travel alone
MODEL_FIELDS = ("id", "desc", "hps", "performance", "fitted_to")  # which the card copies from the model
FORM_KEY = "file_form"  # among a search trial's extras: the form of the file whose costs it reports
_MAX_CARD_BYTES = 64 * 2**20
_MAPPINGS = ("desc", "fitted_to", "hps", "performance", "files")
_CARD_TYPES: dict[str, type] = {**dict.fromkeys(_MAPPINGS, dict), "id": int, "checked_on": int, "metric": str}


@dataclass(frozen=True)
class Export:
    """An exported model's folder, and its card, which is the content of `model.json`."""

    folder: Path
    card: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "Export":
        """Open the export in a folder. Raises InputError if its card is missing or damaged."""
        path = folder / CARD
        try:
            with path.open("rb") as file:
                data = file.read(_MAX_CARD_BYTES + 1)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from error
        if len(data) > _MAX_CARD_BYTES:
            raise InputError(f"{path} is larger than {_MAX_CARD_BYTES // 2**20} MiB")
        return cls(folder, parse_card(data, str(path)))

    @property
    def model(self) -> Model:
        """The exported model, with this folder's weights."""
        parts = {name: self.card[name] for name in MODEL_FIELDS}
        return Model(**parts, weights=self.folder / WEIGHTS)

    @property
    def notes(self) -> list[str]:
        """Sentences for whoever ships the export: the limits that it exceeds, and the license of its weights."""
        notes = [f"{ONNX} is over a limit: {phrase}." for phrase in self.card.get("over_limits", ())]
        if (origin := self.card["fitted_to"].get("origin")) and isinstance(origin, dict):
            notes.append(f"Its weights derive from {origin.get('name')}, under the license {origin.get('license')}.")
        return notes


def is_replaceable(folder: Path) -> bool:
    """Tell whether an export may be written to a path, because nothing is there or only an earlier export."""
    if not folder.is_dir():
        return not folder.exists()
    if not (present := {path.name for path in folder.iterdir()} - {DRAFT}):
        return True
    try:
        Export.read(folder)
    except InputError:
        return False
    return present <= set(CONTENTS)


def folder_name(rank: int) -> str:
    """Return the name of the folder to which a step exports its best model (rank 1), its second best, and so on."""
    return "model" if rank == 1 else f"model-{rank}"


def exports_in(step_output: Path) -> list[Export]:
    """Return the exports in a step's output folder, with that of the best model first."""
    found: list[Export] = []
    while ((folder := step_output / folder_name(len(found) + 1)) / CARD).is_file():
        found.append(Export.read(folder))
    return found


def parse_card(data: bytes, place: str) -> dict[str, Any]:
    """Parse and check the content of a `model.json`. `place` names it in messages."""
    try:
        card = json.loads(data)
    except json.JSONDecodeError as error:
        raise InputError(f"{place}:{error.lineno}: not valid JSON: {json_fault(error.doc, error)}") from error
    except (UnicodeDecodeError, RecursionError, ValueError) as error:
        raise InputError(f"{place}: not a JSON file in UTF-8 ({type(error).__name__})") from error
    if not isinstance(card, dict) or "format" not in card:
        raise InputError(f"{place}: the key 'format' is missing, so it does not describe an exported model")
    if type(card["format"]) is not int:
        raise InputError(f"{place}: the key 'format' must be a whole number, without quotes or a point")
    if card["format"] > FORMAT:
        raise InputError(f"{place}: written in format {card['format']} by a newer vega-nas; upgrade to open it")
    for key, kind in _CARD_TYPES.items():
        if not isinstance(card.get(key), kind):
            raise InputError(f"{place}: the key '{key}' is {'not of the right kind' if key in card else 'missing'}")
    if not {"type", "modules"} & card["desc"].keys():
        raise InputError(f"{place}: desc: the key 'type' is missing, which names the network")
    return card


def export_table(export: Export) -> tuple[list[str], list[list[str]]]:
    """Return the headers and rows of the table of an export's files, for the terminal and the HTML report."""
    metric, files = export.card["metric"], export.card["files"]
    # A problem's own figures of agreement, such as `same_class`, are fractions.
    shares = list(dict.fromkeys(key for figures in files.values() for key in figures if key.startswith("same_")))
    # A score on items that the model was trained on would pass for one on new items.
    metrics = [] if export.card.get("trained_on_checked_items") else [metric]
    rows = [
        [
            name,
            show_bytes(figures["bytes"]),
            *(show_value(figures["metrics"].get(each)) for each in metrics),
            *(f"{figures[key]:.2%}" if key in figures else "" for key in shares),
            f"{figures['largest_difference']:.2g}" if "largest_difference" in figures else "",
            f"{figures['latency']:.3g} ms",
        ]
        for name, figures in files.items()
    ]
    headers = [key.replace("_", " ") for key in shares]
    return ["file", "size", *metrics, *headers, "largest difference", "one item"], rows


@dataclass(frozen=True, kw_only=True)
class ExportSettings:
    """Which files an export holds, and how closely they must agree with the model."""

    onnx: bool = True
    end_to_end: bool = False  # the ONNX files take raw input and give final answers
    form: Form | None = None  # of `model.onnx`; by default the model's own
    int8: bool = False
    tolerance: NonNegative = 1e-3  # the difference allowed in an output, as a fraction of the largest output
    int8_tolerance: NonNegative = 0.02  # the loss allowed in the main metric
    max_items: Count | None = None  # how many validation items the files are compared on

    def __post_init__(self) -> None:
        if self.form not in (None, *get_args(Form)):  # a flag's value has not been checked
            raise SettingError("form", f"{self.form!r} is not a choice{suggestion(str(self.form), get_args(Form))}")
        if self.int8 and not self.onnx:
            raise SettingError("int8", "is made from the ONNX file, so it needs that too")
        for key in ("end_to_end", "form"):
            if getattr(self, key) and not self.onnx:
                raise SettingError(key, "is about the ONNX file, so it needs that too")

    @property
    def items(self) -> int:
        """The most items to compare on. The end-to-end form, which ends runs under a tight budget, takes fewer."""
        return self.max_items or (256 if self.end_to_end else 10_000)


def has_data(section: Node) -> bool:
    """Tell whether a step names a dataset to check an export on: itself, in multi-task sections or in sweep cells."""
    cells = (section["pipe_step"]["matrix"], *section["pipe_step"]["include"].items)
    in_cells = any(key in ("dataset", "dataset.type") for cell in cells for key in cell.entries)
    return section["dataset"].given or section["pipe_step"]["tasks"].given or in_cells


def own_section(section: Node, hps: Mapping[str, Any]) -> Node:
    """Return the settings that trained the model with these `hps`: the step's, or in a multi-task step its task's."""
    return section[str(hps.get("task"))] if section["pipe_step"]["tasks"].given else section
