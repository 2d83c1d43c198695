"""Making our own processes start and exit sooner. `benchmarks/start_up.py` measures it.

Importing torch makes a great many objects that all stay, and searching them for garbage adds a fifth to its time. The
collector is therefore paused during such imports, which happen late and in many places. Raising its threshold instead
would also keep dead tensors alive for longer during training.

torch's optimizers import Dynamo, which takes as long as importing torch, only to exclude themselves from compilation.
Nothing can be compiled until other code has imported Dynamo, so until then those guards are skipped.
"""

import atexit
import gc
import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, wraps
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from vega.lazy import ImportWrapper, wrap_imports

_LARGE = """torch torch._dynamo torch.distributed.fsdp torch.onnx mindspore ray optuna polars s3fs timm onnxscript
    sklearn sklearn.metrics scipy.optimize scipy.stats vega.pipeline.run vega.execution.worker"""
# torch's two decorators, by the names of the functions that they return. One that torch renames just stays in force.
_GUARD, _STEP_GUARD = "_disable_dynamo.<locals>.inner", "_use_grad_for_differentiable.<locals>._use_grad"
_STANDARD_ERROR = 2


def python_command(module: str, function: str = "main") -> list[str]:
    """Return the command that calls a function of a module in a new process, with this very copy of the package.

    `multiprocessing` would instead run the user's script again.
    """
    boot = (
        "import sys; sys.path.insert(0, sys.argv.pop(1)); "
        "from vega.quick_start import speed_up_process; speed_up_process(); "
        f"import {module} as _m; del sys.path[0]; _m.{function}()"
    )
    return [sys.executable, "-P", "-u", "-c", boot, str(Path(__file__).parents[1])]


@cache
def speed_up_process() -> None:
    """Speed up this process's imports and its exit. Call it only in a process that we own, never in a user's."""
    wrappers: dict[str, ImportWrapper] = dict.fromkeys(_LARGE.split(), _collector_paused)
    wrap_imports(wrappers | {"torch.optim": _compiler_guards_deferred})
    atexit.register(_skip_the_last_collection)


@contextmanager
def _collector_paused(module: ModuleType) -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            if not gc.get_freeze_count():  # these two move all objects to the oldest generation, without a scan
                gc.freeze()
                gc.unfreeze()
            gc.enable()


def _skip_the_last_collection() -> None:
    """Skip the garbage collection at exit, unless a file is open for writing and may rely on it to be closed."""
    files = (each for each in gc.get_objects() if type(each) is io.FileIO and not each.closed)
    if not any(file.writable() and file.fileno() > _STANDARD_ERROR for file in files):
        gc.freeze()


@contextmanager
def _compiler_guards_deferred(optim: ModuleType) -> Iterator[None]:
    yield
    for optimizer in (value for value in vars(optim).values() if isinstance(value, type)):
        for name, method in list(vars(optimizer).items()):
            if isinstance(method, FunctionType) and method.__code__.co_qualname in (_GUARD, _STEP_GUARD):
                setattr(optimizer, name, _guarded_on_demand(method))


def _guarded_on_demand(guarded: FunctionType) -> Callable[..., object]:
    torch, plain = sys.modules["torch"], vars(guarded)["__wrapped__"]
    is_step = guarded.__code__.co_qualname == _STEP_GUARD  # which also switches autograd off

    @wraps(guarded)
    def method(self: Any, *args: object, **kwargs: object) -> object:
        if "torch._dynamo" in sys.modules:
            return guarded(self, *args, **kwargs)
        with torch.set_grad_enabled(self.defaults["differentiable"]) if is_step else nullcontext():
            return plain(self, *args, **kwargs)

    return method
