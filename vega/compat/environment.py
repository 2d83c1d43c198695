"""Which back end and device are in use: the running step's, or else those given to `set_backend`.

Vega's helpers for local files.
"""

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
_CATEGORIES = ("GPU", "CPU", "NPU")
Place = str | os.PathLike[str]


def set_backend(backend: str = "pytorch", device_category: str = "GPU") -> None:
    """For code outside a pipeline. A pipeline has its own `general`."""
    if (name := _BACKENDS.get(backend.lower(), backend.lower())) not in _BACKENDS.values():
        raise InputError(f"the back end is {backend!r}; give 'pytorch' or 'mindspore'")
    if device_category.upper() not in _CATEGORIES:
        raise InputError(f"the device category is {device_category!r}; give one of {', '.join(_CATEGORIES)}")
    os.environ.update(BACKEND_TYPE=name.upper(), DEVICE_CATEGORY=device_category.upper())


def backend_name() -> str:
    name = os.environ.get("BACKEND_TYPE", "pytorch")
    if (scope := running_scope()) and scope.general:
        name = typed(Node.of(scope.section.get("trainer")))["backend"].value or scope.general.backend
    return _BACKENDS.get(name[:1].lower(), name.lower())


def device_category() -> str:
    scope = running_scope()
    return str(scope.general.device_category) if scope and scope.general else os.environ.get("DEVICE_CATEGORY", "GPU")


def get_devices() -> str:
    """Return the device as torch names it. `GPU` means the CPU where there is none."""
    if is_npu_device():
        return f"npu:{given_ascend_device() or 0}"
    from vega.trainer.engines.torch.device import choose_device

    return str(choose_device(device_category()))


def is_cpu_device() -> bool:
    return get_devices() == "cpu"


def is_gpu_device() -> bool:
    return not is_npu_device() and not is_cpu_device()


def is_npu_device() -> bool:
    return device_category() == "NPU"


def is_torch_backend() -> bool:
    return backend_name() == "pytorch"


def is_ms_backend() -> bool:
    return backend_name() == "mindspore"


def is_tf_backend() -> bool:
    return backend_name() == "tensorflow"


def module_existed(module_name: str) -> bool:
    return is_installed(module_name)


class FileOps:
    @staticmethod
    def join_path(*parts: Place) -> str:
        return str(Path(*parts))

    @staticmethod
    def exists(path: Place) -> bool:
        return Path(path).exists()

    @staticmethod
    def make_dir(*parts: Place) -> None:
        Path(*parts).mkdir(parents=True, exist_ok=True)

    @staticmethod
    def make_base_dir(*parts: Place) -> None:
        """Make the folder that is to hold this file."""
        FileOps.make_dir(Path(*parts).parent)

    @staticmethod
    def copy_file(src: Place, dst: Place) -> None:
        FileOps.make_base_dir(dst)
        shutil.copy(src, dst)

    @staticmethod
    def copy_folder(src: Place, dst: Place) -> None:
        shutil.copytree(src, dst, dirs_exist_ok=True)

    @staticmethod
    def remove(path: Place) -> None:
        files.remove(Path(path))
