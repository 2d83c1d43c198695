"""What it takes, beside the file and the data, to repeat a run."""

import importlib.metadata
import os
import platform
from contextlib import suppress
from typing import Any

from vega.version import VERSION

_PACKAGES = "torch numpy scipy scikit-learn pillow polars mindspore horovod ray optuna onnx onnxruntime"


def describe_environment() -> dict[str, Any]:
    packages = {}
    for name in _PACKAGES.split():
        with suppress(importlib.metadata.PackageNotFoundError):
            packages[name] = importlib.metadata.version(name)
    machine = f"{platform.system()} on {platform.machine()}, {os.cpu_count()} cores"
    return {"version": VERSION, "python": platform.python_version(), "packages": packages, "machine": machine}
