"""Telling the user's own Python files from ours and from installed ones."""

import sysconfig
from pathlib import Path


def is_users_file(filename: str) -> bool:
    """Tell whether a file is Python source outside this package, the standard library and installed packages."""
    path = Path(filename)
    libraries = (Path(__file__).parent, Path(sysconfig.get_path("stdlib")))
    installed = {"site-packages", "dist-packages"} & set(path.parts) or any(map(path.is_relative_to, libraries))
    return path.suffix == ".py" and not installed


def is_built_in(component: object) -> bool:
    """Tell whether a class, a function or an instance's class is defined in this package."""
    return (getattr(component, "__module__", None) or "").startswith("vega.")
