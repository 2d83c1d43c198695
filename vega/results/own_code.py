"""Finding the parts of a stored model that are a user's own code.

A task folder or an export may come from anywhere, so opening one never imports code that it names. The user imports
that code first, in Python or with `--plugin`, and the message for a missing part gives those flags.
"""

import importlib.util
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from vega.config.node import Node, typed
from vega.errors import InputError
from vega.lazy import aliases
from vega.networks.import_path import is_import_path
from vega.networks.part_names import part_names
from vega.registry import ClassType
from vega.registry.builtins import BUILT_INS
from vega.registry.factory import is_users_name
from vega.registry.kinds import kind_label
from vega.report.models import Model
from vega.results.export_folder import PLUGINS
from vega.results.saved import Saved
from vega.storage.files import nearby
from vega.users_code import is_users_file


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


def require_imported(saved: Saved, *kinds: str) -> None:
    """Raise InputError if the model has a user's part of one of these kinds that has not been imported."""
    for kind, name in users_parts(saved.model):
        if kind in kinds and not _is_at_hand(kind, name):
            flags = shlex.join(plugin_flags(saved) or ["--plugin", "FILE"])
            raise InputError(
                f"{saved.place}: the {kind_label(kind)} '{name}' is not built in, and code that a stored model names "
                f"is not run unasked. If you trust it, import it first, or add {flags}"
            )


def plugin_flags(saved: Saved) -> list[str]:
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
