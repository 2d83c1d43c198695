"""Vega's helpers that tell a plug-in which back end and device are in use, and that handle local files."""

import os
import shutil
from pathlib import Path

from vega.config.general import given_ascend_device
from vega.config.node import Node, typed
from vega.errors import InputError
from vega.lazy import is_installed
from vega.registry.scope import running_scope
from vega.storage import files

_BACKENDS = {"p": "pytorch", "m": "mindspore"}
_CATEGORIES = ("GPU", "CPU", "NPU", "MPS")
_PathLike = str | os.PathLike[str]


def set_backend(backend: str = "pytorch", device_category: str = "GPU") -> None:
    """Choose the back end and device for code outside a pipeline. Inside one, its `general` section decides."""
    if (name := _BACKENDS.get(backend.lower(), backend.lower())) not in _BACKENDS.values():
        raise InputError(f"the back end is {backend!r}; give 'pytorch' or 'mindspore'")
    if device_category.upper() not in _CATEGORIES:
        raise InputError(f"the device category is {device_category!r}; give one of {', '.join(_CATEGORIES)}")
    os.environ.update(BACKEND_TYPE=name.upper(), DEVICE_CATEGORY=device_category.upper())


def backend_name() -> str:
    """Return the running step's back end, or else the one given to `set_backend`."""
    name = os.environ.get("BACKEND_TYPE", "pytorch")
    if (scope := running_scope()) and scope.general:
        name = typed(Node.of(scope.section.get("trainer")))["backend"].value or scope.general.backend
    return _BACKENDS.get(name[:1].lower(), name.lower())


def device_category() -> str:
    """Return CPU, GPU or NPU as the running pipeline asks, or else as given to `set_backend`."""
    scope = running_scope()
    return str(scope.general.device_category) if scope and scope.general else os.environ.get("DEVICE_CATEGORY", "GPU")


def get_devices() -> str:
    """Return the device as torch names it, such as `cpu`. The category `GPU` falls back to the CPU without a GPU."""
    if is_npu_device():
        return f"npu:{given_ascend_device() or 0}"
    from vega.trainer.engines.torch.device import choose_device

    return str(choose_device(device_category()))


def is_cpu_device() -> bool:
    """Tell whether the work runs on the CPU, which it also does when no GPU is found."""
    return get_devices() == "cpu"


def is_gpu_device() -> bool:
    """Tell whether the work runs on a GPU that torch has found."""
    return not is_npu_device() and not is_cpu_device()


def is_npu_device() -> bool:
    """Tell whether the work is to run on an Ascend device."""
    return device_category() == "NPU"


def is_torch_backend() -> bool:
    """Tell whether the back end is PyTorch."""
    return backend_name() == "pytorch"


def is_ms_backend() -> bool:
    """Tell whether the back end is MindSpore."""
    return backend_name() == "mindspore"


def is_tf_backend() -> bool:
    """Tell whether the back end is TensorFlow, which no pipeline here can run on."""
    return backend_name() == "tensorflow"


def module_existed(module_name: str) -> bool:
    """Tell whether a module could be imported."""
    return is_installed(module_name)


class FileOps:
    """Handles local files and folders under the names that Vega gives these operations."""

    @staticmethod
    def join_path(*parts: _PathLike) -> str:
        """Join the parts into one path."""
        return str(Path(*parts))

    @staticmethod
    def exists(path: _PathLike) -> bool:
        """Tell whether a file or folder exists."""
        return Path(path).exists()

    @staticmethod
    def make_dir(*parts: _PathLike) -> None:
        """Make a folder and its parents, unless it exists."""
        Path(*parts).mkdir(parents=True, exist_ok=True)

    @staticmethod
    def make_base_dir(*parts: _PathLike) -> None:
        """Make the folder that is to hold this file."""
        FileOps.make_dir(Path(*parts).parent)

    @staticmethod
    def copy_file(src: _PathLike, dst: _PathLike) -> None:
        """Copy a file, making the folder for the copy if need be."""
        FileOps.make_base_dir(dst)
        shutil.copy(src, dst)

    @staticmethod
    def copy_folder(src: _PathLike, dst: _PathLike) -> None:
        """Copy a folder's contents into another, which may exist already."""
        shutil.copytree(src, dst, dirs_exist_ok=True)

    @staticmethod
    def remove(path: _PathLike) -> None:
        """Remove a file or a whole folder, if it exists."""
        files.remove(Path(path))
