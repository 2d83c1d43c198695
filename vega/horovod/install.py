"""`vega install-horovod`: building Horovod against the torch that is installed.

Horovod's build asks for C++14, which torch refuses, and its source has a bug that opens ports on the wrong interface.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from vega.errors import InputError
from vega.execution.resources import usable_cores

_RELEASE = "horovod==0.28.1"
PATCH_MARK = "KEEPS_TO_ITS_INTERFACE"  # an attribute of the package `horovod`, if we have built it
_NEEDS = ("setuptools", "wheel", "packaging", "cffi", "cloudpickle")
_SWITCHES = {
    "CMAKE_POLICY_VERSION_MINIMUM": "3.5",
    "HOROVOD_WITH_PYTORCH": "1",
    "HOROVOD_WITH_GLOO": "1",
    "HOROVOD_WITHOUT_TENSORFLOW": "1",
    "HOROVOD_WITHOUT_MXNET": "1",
}


def install_horovod(quick: bool) -> int:
    """Download, patch and build Horovod, and return pip's exit status. The user's HOROVOD_ variables are heeded."""
    compiler = os.environ.get("CXX", "g++")
    if missing := [tool for tool in (compiler, "cmake", "make") if not shutil.which(tool)]:
        raise InputError(f"building Horovod needs {' and '.join(missing)}; on Debian: apt install g++ cmake make")
    pip = [sys.executable, "-m", "pip"]
    without_mpi = {} if "HOROVOD_WITH_MPI" in os.environ else {"HOROVOD_WITHOUT_MPI": "1"}
    with tempfile.TemporaryDirectory() as folder:
        wrapper = Path(folder, "cxx17")
        wrapper.write_text(f'#!/bin/sh\nexec {shlex.quote(compiler)} "$@" -std=c++17 -g0 -w {"-O0" if quick else ""}\n')
        wrapper.chmod(0o755)
        # The MAKEFLAGS of a `make` above us name a job server that pip closes.
        own = {"CXX": str(wrapper), "MAKEFLAGS": f"-j{usable_cores()}"}
        environment = {**_SWITCHES, **without_mpi, **os.environ, **own}
        alone = ["--no-cache-dir", "--no-build-isolation", "--no-deps"]
        download = [*pip, "download", *alone, "--no-binary=horovod", f"--dest={folder}", _RELEASE]
        if status := subprocess.call([*pip, "install", *_NEEDS]) or subprocess.call(download, env=environment):
            return status
        with tarfile.open(next(Path(folder).glob("*.tar.gz"))) as archive:
            archive.extractall(folder)  # its setup.py is about to be run, so a filter would guard nothing
        source = Path(folder, _RELEASE.replace("==", "-"))
        _patch(source)
        return subprocess.call([*pip, "install", *alone, "--force-reinstall", source], env=environment)


def _patch(source: Path) -> None:
    """Make Horovod's second round of connections use HOROVOD_GLOO_IFACE, as its first does.

    As released it reads an empty copy of that setting, so each rank listens at whatever its host's name stands for.
    """
    path = source / "horovod/common/gloo/gloo_context.cc"
    first_round, second_round = path.read_bytes().split(b"::InitializeForProcessSet(")
    before, after = second_round.split(b"device_attr.iface = gloo_iface_;")
    second_round = before + b"device_attr.iface = global_context.gloo_iface_;" + after
    path.write_bytes(first_round + b"::InitializeForProcessSet(" + second_round)
    with (source / "horovod/__init__.py").open("ab") as package:
        package.write(f"\n{PATCH_MARK} = True\n".encode())
