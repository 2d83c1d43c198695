"""Telling the user's own Python files from ours and from installed ones."""

import sysconfig
from pathlib import Path


def is_users_file(filename: str) -> bool:
    path = Path(filename)
    libraries = (Path(__file__).parent, Path(sysconfig.get_path("stdlib")))
    installed = {"site-packages", "dist-packages"} & set(path.parts) or any(map(path.is_relative_to, libraries))
    return path.suffix == ".py" and not installed


def is_built_in(component: object) -> bool:
    return component.__module__.startswith("vega.")
