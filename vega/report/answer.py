"""A task's answer for a person who must ship: which file, what it is, whether it meets the limits, and how good it is.

The report's opening, the closing lines of a run and the result of `vega.fit` all show this one answer.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from vega.config.limits import Limits
from vega.errors import SettingError
from vega.report.ranking import is_finite
from vega.report.records import StepRecord, TrialRecord
from vega.report.score import Score, score_of
from vega.report.server import ReportServer
from vega.report.store import RecordStore
from vega.report.text import printable, show_bytes, show_metric
from vega.storage.files import nearby

_SHIPPED_FILE = "model.onnx"
_FORMS = {"int8": " The file computes in int8.", "int8_weights": " The file stores its weights in int8."}


class _Export(Protocol):
    """An export's folder, with the content of its `model.json`."""

    @property
    def folder(self) -> Path: ...
    @property
    def card(self) -> dict[str, Any]: ...


class _FinalModel(Protocol):
    """What the answer needs of a `BestModel`, which lies in a package above this one."""

    @property
    def step(self) -> StepRecord: ...
    @property
    def trial(self) -> TrialRecord: ...
    @property
    def export(self) -> _Export | None: ...


@dataclass(frozen=True)
class Cost:
    """One of a model's costs, beside the user's limit on it."""

    name: str  # "parameters", "size" in bytes, or "latency" in milliseconds
    value: float
    limit: float | None = None

    @property
    def holds(self) -> bool:
        """Whether the cost is within its limit, or has none."""
        return self.limit is None or self.value <= self.limit

    @property
    def verdict(self) -> str | None:
        """A phrase such as `within the limit of 500 kB`, or None without a limit."""
        if self.limit is None:
            return None
        return f"{'within' if self.holds else 'over'} the limit of {show_cost(self.name, self.limit)}"


@dataclass(frozen=True, kw_only=True)
class Answer:
    """What a task has made, and how good that is."""

    file: Path | None  # the ONNX file to ship, if the model has been exported
    network: str | None  # the name of the pretrained network that it comes from, or else its own type
    depth: int | None  # how many of the public network's blocks it keeps, if it is cut
    members: Sequence[str] = ()  # if it is an ensemble, the type of each
    input_size: tuple[int, int] | None  # the rows and columns of the images that its layers see
    form: str | None  # of the file: "float32", "int8_weights" or "int8"
    origin: dict[str, Any] | None  # the public weights that it began from
    costs: dict[str, Cost]  # by name, as far as they are known
    score: Score | None
    caveat: str | None  # says so if the score is not that of the final model

    @property
    def description(self) -> str | None:
        """A sentence that says what the model is."""
        if self.network is None:
            return None
        if self.members:
            kinds = [f"{count} x {name}" if count > 1 else name for name, count in Counter(self.members).items()]
            return f"The model is {'an ensemble of' if self.members[1:] else 'of the type'} {', '.join(kinds)}."
        kind = f"comes from the pretrained {self.network}" if self.origin else f"is of the type {self.network}"
        cut = f", cut after block {self.depth}" if self.depth else ""
        size = ", and sees images at {} x {} pixels".format(*self.input_size) if self.input_size else ""
        return f"The model {kind}{cut}{size}." + _FORMS.get(self.form or "", "")

    @property
    def credit(self) -> str | None:
        """Sentences that name the source and the license of the pretrained weights, if there are any."""
        if not (origin := self.origin):
            return None
        revision = f" at revision {str(origin['revision'])[:12]}" if origin.get("revision") else ""
        url = f" ({origin['url']})" if origin.get("url") else ""
        terms = f"under the license {origin['license']}" if origin.get("license") else "whose license is not known"
        note = f" {origin['note']}" if origin.get("note") else ""
        return f"It began from the public weights {origin.get('name')}{revision}{url}, {terms}.{note}"

    def lines(self) -> list[str]:
        """Return the answer as lines for a terminal."""
        costs = (
            f"{name} {show_cost(name, cost.value)}" + (f" ({cost.verdict})" if cost.verdict else "")
            for name, cost in self.costs.items()
        )
        lines = [self.description, _capitalized(", ".join(costs))]
        if score := self.score:
            interval = f" ({score.shown_interval})" if score.interval else ""
            lines += [f"{_capitalized(score.label)} {show_metric(score.metric, score.value)}{interval}", score.context]
        head = f"Ship this file: {nearby(self.file)}" if self.file else "The best model"
        return [printable(head), *(f"  {printable(line)}" for line in [*lines, self.caveat, self.credit] if line)]


def answer_of(reports: ReportServer, best: _FinalModel) -> Answer:
    """Return the answer of a task whose final model is `best`, a `BestModel`."""
    trial, limits = best.trial, limits_of(reports.store)
    shipped = best.export.card["files"].get(_SHIPPED_FILE, {}) if best.export else {}
    measured: dict[str, Any] = {
        "parameters": trial.performance.get("parameters"),
        "size": shipped.get("bytes"),
        "latency": shipped.get("latency"),
    }
    shape = trial.fitted_to.get("input_shape") or []
    takes_any_size = (trial.fitted_to.get("preprocessing") or {}).get("kind") == "whole_images"
    score, caveat = score_of(reports, best.step, trial)
    return Answer(
        file=best.export.folder / _SHIPPED_FILE if best.export and shipped else None,
        network=network_name(trial),
        depth=depth_of(trial),
        members=_member_types(trial),
        input_size=(shape[1], shape[2]) if len(shape) == 3 and not takes_any_size else None,
        form=best.export.card.get("form") if best.export else None,
        origin=trial.fitted_to.get("origin"),
        costs={name: Cost(name, value, getattr(limits, name)) for name, value in measured.items() if is_finite(value)},
        score=score,
        caveat=caveat,
    )


def limits_of(store: RecordStore) -> Limits:
    """Return the limits that a task's last run set on the shipped file."""
    written = (store.last_run().get("config", {}).get("general") or {}).get("limits")
    try:
        return Limits(**written) if isinstance(written, Mapping) else Limits()
    except (SettingError, TypeError):  # a version without limits only warned of the key, whatever it held
        return Limits()


def network_name(trial: TrialRecord) -> str | None:
    """Return the name of the public network that a trial's model comes from, or else the type of its own."""
    if trial.desc.get("type") == "Backbone":
        return str(trial.desc.get("name"))
    if origin := trial.fitted_to.get("origin"):
        return str(origin.get("name")).rpartition("/")[2].partition(".")[0]  # as in timm/resnet18.a1_in1k
    name = trial.desc.get("type")
    return name if isinstance(name, str) else None


def _member_types(trial: TrialRecord) -> list[str]:
    members = trial.desc.get("members", ()) if trial.desc.get("type") == "Ensemble" else ()
    return [str(member["model"].get("type", "Sequential")) for member in members]


def depth_of(trial: TrialRecord) -> int | None:
    """Return the block after which a trial's model cuts a public network, if it does."""
    return trial.desc.get("depth") if trial.desc.get("type") == "Backbone" else None


def show_cost(name: str, value: float) -> str:
    """Return a number of parameters, a size or a latency as text, with its unit."""
    if name == "parameters":
        return f"{value:,.0f}"
    return show_bytes(value) if name == "size" else f"{value:.3g} ms"


def _capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]
