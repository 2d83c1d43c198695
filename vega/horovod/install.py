"""Building Horovod against the torch that is installed. Its own recipe asks for C++14, which torch now refuses."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from vega.errors import InputError
from vega.workers.resources import usable_cores

_RELEASE = "horovod==0.28.1"
_NEEDS = ("setuptools", "wheel", "packaging", "cffi", "cloudpickle")
_SWITCHES = {
    "CMAKE_POLICY_VERSION_MINIMUM": "3.5",
    "HOROVOD_WITH_PYTORCH": "1",
    "HOROVOD_WITH_GLOO": "1",
    "HOROVOD_WITHOUT_TENSORFLOW": "1",
    "HOROVOD_WITHOUT_MXNET": "1",
}


def install_horovod(quick: bool) -> int:
    """Return pip's exit status. The caller's own HOROVOD_ variables are heeded."""
    compiler = os.environ.get("CXX", "g++")
    if missing := [tool for tool in (compiler, "cmake", "make") if not shutil.which(tool)]:
        raise InputError(f"building Horovod needs {' and '.join(missing)}; on Debian: apt install g++ cmake make")
    pip = [sys.executable, "-m", "pip", "install"]
    without_mpi = {} if "HOROVOD_WITH_MPI" in os.environ else {"HOROVOD_WITHOUT_MPI": "1"}
    with tempfile.TemporaryDirectory() as folder:
        wrapper = Path(folder, "cxx17")
        wrapper.write_text(f'#!/bin/sh\nexec {shlex.quote(compiler)} "$@" -std=c++17 -g0 -w{" -O0" * quick}\n')
        wrapper.chmod(0o755)
        environment = {
            **_SWITCHES,
            **without_mpi,
            **os.environ,
            "CXX": str(wrapper),
            "MAKEFLAGS": f"-j{usable_cores()}",  # those of a `make` above us name a job server that pip closes
        }
        build = [*pip, "--no-cache-dir", "--no-build-isolation", "--force-reinstall", "--no-deps", _RELEASE]
        return subprocess.call([*pip, *_NEEDS]) or subprocess.call(build, env=environment)
