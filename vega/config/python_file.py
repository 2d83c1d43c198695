"""A pipeline that is written in Python. Its module-level names are the keys."""

import inspect
import runpy
from pathlib import Path

from vega.config.findings import refusal
from vega.config.node import Node, Origin
from vega.errors import describe_with_place


def run_file(path: Path) -> Node:
    """Modules, classes, functions and names that start with `_` are left out."""
    where = Origin(str(path))
    if not path.is_file():
        raise refusal(where, "cannot read the file: there is none")
    try:
        names = runpy.run_path(str(path), run_name="vega_pipeline_file")
    except (Exception, SystemExit) as error:
        raise refusal(where, describe_with_place(error)) from error
    is_data = {name: not (inspect.ismodule(value) or callable(value)) for name, value in names.items()}
    return Node.of({name: names[name] for name in names if is_data[name] and not name.startswith("_")}, where)
