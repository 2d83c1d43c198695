"""Finding the parts of a stored model that are a user's own code.

A task folder or an export may come from anywhere, so opening one never imports code that it names. The user imports
that code first, in Python or with `--plugin`, and the message for a missing part gives those flags.

Finding a trained model by any path that may stand for one, and loading it.
"""

import importlib.util
import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vega.config.diagnostics import Diagnostics, refusal
from vega.config.node import Node, Origin, typed
from vega.errors import InputError
from vega.inference.export_folder import CARD, PLUGINS, WEIGHTS, Export, folder_name
from vega.lazy import aliases
from vega.networks.spec import is_import_path, part_names
from vega.registry import ClassType
from vega.registry.builtins import BUILT_INS
from vega.registry.factory import is_users_name
from vega.registry.kinds import kind_label
from vega.report.models import Model, find_model
from vega.report.server import ReportServer
from vega.storage.files import nearby
from vega.storage.layout import TaskFolder
from vega.users_code import is_users_file

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class StoredModel:
    model: Model
    place: str  # the file that describes it
    export: Export | None = None
    run: dict[str, Any] = field(default_factory=dict)  # the record of its task's last start

    @classmethod
    def of(cls, model: Model, run: dict[str, Any] | None = None) -> "StoredModel":
        place = model.weights.with_name(f"desc_{model.id}.json") if model.weights else f"model {model.id}"
        return cls(model, str(place), run=run or {})

    @property
    def desc(self) -> Node:
        return Node.of(self.model.desc, Origin(self.place, path="desc" if self.export else ""))


def locate(path: Path) -> StoredModel:
    """Take a task's folder, a step's output folder, an export, or a model's file in one of those."""
    if not (path := path.expanduser()).exists():
        raise InputError(f"{path} does not exist")
    if TaskFolder(path).database.exists():
        with ReportServer(path) as reports:
            if (step := reports.final_step()) is None:
                raise InputError(f"{path}: no step of this task has chosen a model yet")
            return StoredModel.of(reports.models(step.name)[0], reports.store.last_run())
    beside = [path.parent] if path.name in (CARD, WEIGHTS) or path.suffix.lower() == ".onnx" else []
    for folder in beside or [path, path / folder_name(1)]:
        if (folder / CARD).exists() or (folder / WEIGHTS).exists():
            export = Export.read(folder)
            return StoredModel(export.model, str(folder / CARD), export)
    for task in path.absolute().parents[1:3]:  # of a step's output folder, or of a file in one
        if TaskFolder(task).database.exists():
            with ReportServer(task) as reports:
                steps = (step for step in reports.store.steps() if step.best)
                own = next((s for s in steps if TaskFolder(task).step_output(s.name) == path.absolute()), None)
                return StoredModel.of(
                    reports.models(own.name)[0] if own else find_model(path), reports.store.last_run()
                )
    return StoredModel.of(find_model(path))


def require_weights(saved: StoredModel) -> Path:
    model = saved.model
    if model.weights is None or not model.desc:
        raise InputError(f"{saved.place} has no {'weights' if model.desc else 'network description'}")
    return model.weights


def load_module(saved: StoredModel, head: Sequence[str] = ()) -> "nn.Module":
    from vega.networks.assembly import build_alone
    from vega.networks.mindspore.limits import users_cells
    from vega.networks.spec import is_described, plan_network
    from vega.networks.weights import load_weights

    weights = require_weights(saved)
    if (spec := plan_network(saved.desc, Diagnostics())) and (cells := users_cells(spec)):
        raise refusal(cells[0].node["type"].origin, "is a MindSpore Cell; load it with backend='mindspore'")
    module = build_alone(saved.desc, saved.model.fitted_to)
    load_weights(module, weights, head, by_order=bool(spec and is_described(spec)))
    return module.eval()


def users_parts(model: Model) -> Iterator[tuple[str, str]]:
    """Yield the kind and name of each part that is not built in."""
    transforms = Node.of(model.fitted_to.get("preprocessing", {}).get("transforms")).items
    named = {
        ClassType.NETWORK: part_names(Node.of(model.desc)),
        ClassType.TRANSFORM: (typed(entry)["type"].as_text.strip() for entry in transforms),
    }
    recorded = {(kind, name.strip()) for kind, name in model.fitted_to.get("plugged_in", ())}  # also under our names
    for kind, names in named.items():
        built_in = {name.lower() for listed in BUILT_INS[kind].values() for name in aliases(listed)}
        yield from ((kind, name) for name in names if name.lower() not in built_in or (kind, name) in recorded)


def require_imported(saved: StoredModel, *kinds: str) -> None:
    """Raise InputError if the model has a user's part of one of these kinds that has not been imported."""
    for kind, name in users_parts(saved.model):
        if kind in kinds and not _is_at_hand(kind, name):
            flags = shlex.join(plugin_flags(saved) or ["--plugin", "FILE"])
            raise InputError(
                f"{saved.place}: the {kind_label(kind)} '{name}' is not built in, and code that a stored model names "
                f"is not run unasked. If you trust it, import it first, or add {flags}"
            )


def plugin_flags(saved: StoredModel) -> list[str]:
    """Return the flags that import the code which was at hand when the model was made."""
    if saved.export:
        plugins = [str(path) for path in sorted((saved.export.folder / PLUGINS).glob("*.py"))]
    else:
        plugins = [str(nearby(Path(name))) for name in saved.run.get("plugins", ())]
    paths = (name for kind, name in users_parts(saved.model) if kind == ClassType.NETWORK and is_import_path(name))
    modules = (module for module in map(_module_of, paths) if not _is_installed(module))
    return [word for name in dict.fromkeys([*plugins, *modules]) for word in ("--plugin", name)]


def _is_at_hand(kind: str, name: str) -> bool:
    if kind == ClassType.NETWORK and is_import_path(name):
        return _module_of(name) in sys.modules or _is_installed(_module_of(name))
    return is_users_name(kind, name)


def _module_of(import_path: str) -> str:
    """Return the module of `package.module:Net`, `package.module.Net`, or Vega's `torchvision_resnet18`."""
    separator = ":" if ":" in import_path else "."
    return import_path.rpartition(separator)[0] or "torchvision.models"


def _is_installed(module: str) -> bool:
    """Tell whether a module is part of a library that was installed with pip, which the user trusts already.

    Only the top package is looked for, since looking for anything below it would run that package.
    """
    package = module.partition(".")[0]
    if package in ("timm", "torchvision") and not importlib.util.find_spec(package):
        return True  # importing it then fails with the command that installs it
    if package in sys.stdlib_module_names or "__main__" in module:  # these hold programs, and no networks
        return False
    spec = getattr(sys.modules.get(package), "__spec__", None) or importlib.util.find_spec(package)
    return bool(spec and spec.origin and spec.origin.endswith(".py") and not is_users_file(spec.origin))
