"""Starting and ending our own processes sooner.

Importing torch makes a great many objects that all stay, and searching them for garbage adds a fifth to its time. The
collector is therefore paused during such imports, which happen late and in many places. Raising its threshold instead
would also keep dead tensors alive for longer during training. `benchmarks/start_up.py` compares the two.
"""

import atexit
import gc
import io
import sys
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

_LARGE = frozenset(
    """torch torch._dynamo torch.distributed.fsdp torch.onnx mindspore ray optuna polars s3fs timm onnxscript
    sklearn sklearn.metrics scipy.optimize scipy.stats vega.pipeline.run vega.execution.worker""".split()  # noqa: SIM905
)
_STANDARD_ERROR = 2


def hurry() -> None:
    """Only for a process that we own, since it changes how that imports and exits."""
    if not any(isinstance(finder, _Uncollected) for finder in sys.meta_path):
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _Uncollected())
        atexit.register(_skip_the_last_collection)


def _skip_the_last_collection() -> None:
    """Unless a file is open for writing, since a plug-in may count on that collection to close it."""
    files = (each for each in gc.get_objects() if type(each) is io.FileIO and not each.closed)
    if not any(file.writable() and file.fileno() > _STANDARD_ERROR for file in files):
        gc.freeze()


class _Uncollected:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path, target) if name in _LARGE else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_uncollected(module: Any) -> None:
            if not gc.isenabled():
                execute(module)
                return
            gc.disable()
            try:
                execute(module)
            finally:
                if not gc.get_freeze_count():  # these two make everything old, without looking at it
                    gc.freeze()
                    gc.unfreeze()
                gc.enable()

        spec.loader.exec_module = execute_uncollected
        found: ModuleSpec = spec
        return found
