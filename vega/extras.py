"""Optional parts, which come with an extra of the package."""

import importlib.util

from vega.errors import InputError


def is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # of a dotted name's parent
        return False


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Raises InputError, with the command that installs it. Nothing is imported."""
    if missing := [name for name in modules if not is_installed(name)]:
        raise InputError(f"{purpose} needs {missing[0]}; run: pip install 'vega-nas[{extra}]'")
