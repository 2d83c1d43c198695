"""Finding a trained model by any path that may stand for one, and loading it.

A task folder or an export may come from anywhere, so opening one never imports code that it names. The user imports
that code first, in Python or with `--plugin`, and the message for a missing part gives those flags.
"""

import importlib.util
import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vega.config.node import Node, Origin, typed
from vega.errors import InputError
from vega.inference.export_folder import CARD, PLUGINS, WEIGHTS, Export, folder_name
from vega.lazy import aliases
from vega.models.base import FittedModel, names_an_estimator
from vega.networks.spec import is_import_path, part_names
from vega.problems.choice import PROBLEM_KEY
from vega.registry import ClassType
from vega.registry.builtins import BUILT_INS
from vega.registry.factory import is_users_name
from vega.registry.kinds import kind_label
from vega.registry.objects import is_object_name
from vega.report.models import Model, find_model
from vega.report.server import ReportServer
from vega.storage.files import nearby
from vega.storage.layout import TaskFolder
from vega.users_code import is_users_file

if TYPE_CHECKING:
    from torch import nn

MODEL_KINDS = (ClassType.NETWORK, ClassType.MODEL)  # the parts that an ONNX file takes the place of
DATA_KINDS = (ClassType.PREPROCESSOR, ClassType.TRANSFORM, ClassType.PROBLEM)  # which run before and after the model


@dataclass(frozen=True)
class StoredModel:
    """A model's record, and where it was found."""

    model: Model
    place: str  # the file that describes it
    export: Export | None = None
    run: dict[str, Any] = field(default_factory=dict)  # the record of its task's last start

    @classmethod
    def of(cls, model: Model, run: dict[str, Any] | None = None) -> "StoredModel":
        """Wrap a model of a task. `run` is the record of that task's latest run or resume."""
        place = model.weights.with_name(f"desc_{model.id}.json") if model.weights else f"model {model.id}"
        return cls(model, str(place), run=run or {})

    @property
    def desc(self) -> Node:
        """The model's description, in a form whose mistakes name the file that it came from."""
        return Node.of(self.model.desc, Origin(self.place, path="desc" if self.export else ""))


def locate(path: Path) -> StoredModel:
    """Find the best model in a task, a step's output folder or an export, or the model that a file belongs to."""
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
                model = reports.models(own.name)[0] if own else find_model(path)
                return StoredModel.of(model, reports.store.last_run())
    return StoredModel.of(find_model(path))


def require_weights(stored: StoredModel) -> Path:
    """Return a model's weights file. Raises InputError if it lacks that or a description."""
    model = stored.model
    if model.weights is None or not model.desc:
        raise InputError(f"{stored.place} has no {'weights' if model.desc else 'network description'}")
    return model.weights


def load_fitted(stored: StoredModel) -> FittedModel:
    """Build a stored network or estimator from its description, and load its weights."""
    from vega.models.network import Network

    weights = require_weights(stored)
    if names_an_estimator(stored.desc):
        from vega.models.ensemble import load_estimator

        return load_estimator(stored.desc, weights)
    network = Network(stored.desc, stored.model.fitted_to)
    network.load(weights)
    return network


def load_module(stored: StoredModel, head: Sequence[str] = ()) -> "nn.Module":
    """Return a stored network as a torch module. Weights whose names start with a prefix in `head` stay untrained."""
    from vega.models.network import Network

    weights = require_weights(stored)
    network = Network(stored.desc, stored.model.fitted_to)
    network.load(weights, head)
    return network.module


def users_parts(model: Model) -> Iterator[tuple[str, str]]:
    """Yield the kind and the name of each of a model's parts that is not built in."""
    fitted_to = model.fitted_to
    # The record also lists a user's parts that have taken the name of one of ours.
    recorded = {(kind, name.strip()) for kind, name in fitted_to.get("plugged_in", ())}
    estimators = {name.lower() for kind, name in recorded if kind == ClassType.MODEL} | _built_in(ClassType.MODEL)
    estimators -= {name.lower() for kind, name in recorded if kind == ClassType.NETWORK}
    preprocessing, parts = Node.of(fitted_to.get("preprocessing")), list(_model_names(Node.of(model.desc)))
    named: dict[str, Iterable[str]] = {
        ClassType.MODEL: (name for name in parts if name.lower() in estimators),
        ClassType.NETWORK: (name for name in parts if name.lower() not in estimators),
        ClassType.TRANSFORM: (typed(entry)["type"].as_text.strip() for entry in preprocessing["transforms"].items),
        ClassType.PREPROCESSOR: part_names(preprocessing["kind"]),
        ClassType.PROBLEM: part_names(Node.of(fitted_to.get(PROBLEM_KEY))),
    }
    for kind, names in named.items():
        built_in = _built_in(kind)
        yield from ((kind, name) for name in names if name.lower() not in built_in or (kind, name) in recorded)


def _built_in(kind: str) -> set[str]:
    return {name.lower() for listed in BUILT_INS.get(kind, {}).values() for name in aliases(listed)}


def _model_names(desc: Node) -> Iterator[str]:
    """Yield the names that building a model looks up, also for the members of an ensemble."""
    yield from part_names(desc)
    for member in typed(desc)["members"].items:
        if member["model"].given:
            yield from _model_names(member["model"])


def require_imported(stored: StoredModel, *kinds: str) -> None:
    """Raise InputError if the model has a user's part of one of these kinds that has not been imported."""
    for kind, name in users_parts(stored.model):
        if kind in kinds and not _is_trusted(kind, name) and is_object_name(name):
            advice = "pass it again, as in vega.load_model(folder, network=MyNet())"
            raise InputError(f"{stored.place}: its {kind_label(kind)} was the Python object {name}; {advice}")
        if kind in kinds and not _is_trusted(kind, name):
            flags = shlex.join(plugin_flags(stored) or ["--plugin", "FILE"])
            raise InputError(
                f"{stored.place}: the {kind_label(kind)} '{name}' is not built in, and code that a stored model names "
                f"is not run unasked. If you trust it, import it first, or add {flags}"
            )


def plugin_flags(stored: StoredModel) -> list[str]:
    """Return the `--plugin` flags that import the user's code which was loaded when the model was made."""
    if stored.export:
        plugins = [str(path) for path in sorted((stored.export.folder / PLUGINS).glob("*.py"))]
    else:
        plugins = [str(nearby(Path(name))) for name in stored.run.get("plugins", ())]
    paths = (name for kind, name in users_parts(stored.model) if kind == ClassType.NETWORK and is_import_path(name))
    modules = (module for module in map(_module_of, paths) if not _is_installed(module))
    return [word for name in dict.fromkeys([*plugins, *modules]) for word in ("--plugin", name)]


def _is_trusted(kind: str, name: str) -> bool:
    """Tell whether a user's part can be built without importing code that the user has not asked for."""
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
