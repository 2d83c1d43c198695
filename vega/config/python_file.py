"""A pipeline that is written in Python. Its module-level names are the keys."""

import runpy
from collections.abc import Mapping
from pathlib import Path

from vega.config.findings import refusal
from vega.config.node import Node, Origin
from vega.errors import describe_with_place

_DATA = (Mapping, list, tuple, str, int, float)


def run_file(path: Path) -> Node:
    """Names that start with `_` are left out, and so is what is no data, such as a module or a logger."""
    where = Origin(str(path))
    if not path.is_file():
        raise refusal(where, "cannot read the file: there is none")
    try:
        names = runpy.run_path(str(path), run_name="vega_pipeline_file")
    except (Exception, SystemExit) as error:
        raise refusal(where, describe_with_place(error)) from error
    return Node.of({k: v for k, v in names.items() if isinstance(v, _DATA) and not k.startswith("_")}, where)
