"""Finding a trained model by any path that may stand for one, and loading it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vega.config.findings import Findings, refusal
from vega.config.node import Node, Origin
from vega.errors import InputError
from vega.report.models import Model, find_model
from vega.report.server import ReportServer
from vega.results.export_folder import CARD, WEIGHTS, Export, folder_name
from vega.storage.layout import TaskFolder

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class Saved:
    model: Model
    place: str  # the file that describes it
    export: Export | None = None
    run: dict[str, Any] = field(default_factory=dict)  # the record of its task's last start

    @classmethod
    def of(cls, model: Model, run: dict[str, Any] | None = None) -> "Saved":
        place = model.weights.with_name(f"desc_{model.id}.json") if model.weights else f"model {model.id}"
        return cls(model, str(place), run=run or {})

    @property
    def desc(self) -> Node:
        return Node.of(self.model.desc, Origin(self.place, path="desc" if self.export else ""))


def locate(path: Path) -> Saved:
    """Take a task's folder, a step's output folder, an export, or a model's file in one of those."""
    if not (path := path.expanduser()).exists():
        raise InputError(f"{path} does not exist")
    if TaskFolder(path).database.exists():
        with ReportServer(path) as reports:
            if (step := reports.final_step()) is None:
                raise InputError(f"{path}: no step of this task has chosen a model yet")
            return Saved.of(reports.models(step.name)[0], reports.store.last_run())
    beside = [path.parent] if path.name in (CARD, WEIGHTS) or path.suffix.lower() == ".onnx" else []
    for folder in beside or [path, path / folder_name(1)]:
        if (folder / CARD).exists() or (folder / WEIGHTS).exists():
            export = Export.read(folder)
            return Saved(export.model, str(folder / CARD), export)
    for task in path.absolute().parents[1:3]:  # of a step's output folder, or of a file in one
        if TaskFolder(task).database.exists():
            with ReportServer(task) as reports:
                steps = (step for step in reports.store.steps() if step.best)
                own = next((s for s in steps if TaskFolder(task).step_output(s.name) == path.absolute()), None)
                return Saved.of(reports.models(own.name)[0] if own else find_model(path), reports.store.last_run())
    return Saved.of(find_model(path))


def gives_quantities(fitted_to: dict[str, Any]) -> bool:
    """Rather than scores of classes. Where the data has no classes to count, outputs are left as they are."""
    said = fitted_to.get("preprocessing", {}).keys() & {"scale", "gives_quantities"}
    return bool(said) or not fitted_to.get("num_classes", True)


def require_weights(saved: Saved) -> Path:
    model = saved.model
    if model.weights is None or not model.desc:
        raise InputError(f"{saved.place} has no {'weights' if model.desc else 'network description'}")
    return model.weights


def load_module(saved: Saved, head: Sequence[str] = ()) -> "nn.Module":
    from vega.networks.assembly import build_alone
    from vega.networks.blueprint import is_described, plan_network
    from vega.networks.mindspore.limits import users_cells
    from vega.networks.weights import load_weights

    weights = require_weights(saved)
    if (blueprint := plan_network(saved.desc, Findings())) and (cells := users_cells(blueprint)):
        raise refusal(cells[0].node["type"].origin, "is a MindSpore Cell; load it with backend='mindspore'")
    module = build_alone(saved.desc, saved.model.fitted_to)
    load_weights(module, weights, head, by_order=bool(blueprint and is_described(blueprint)))
    return module.eval()
