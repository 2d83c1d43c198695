"""Running and timing an ONNX file with onnxruntime."""

import os
import statistics
import time
from pathlib import Path

import torch

from vega.errors import InputError, describe
from vega.models.base import Array, Inputs
from vega.models.network import onnx_inputs

_WARM_UP_RUNS, _ROUNDS = 2, 5
_RUNS_A_ROUND, _ROUND_SECONDS = (3, 30), 0.012  # at least and at most, and the seconds after which it may end


class OnnxRunner:
    """Runs an ONNX file, or the bytes of one, on the CPU with onnxruntime."""

    def __init__(self, source: Path | bytes, threads: int | None = None) -> None:
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self._threads = threads or torch.get_num_threads()
        options.log_severity_level = 4  # only fatal errors, since the others reach us as exceptions
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch needs the cores in between
        content, name = (source, "the graph") if isinstance(source, bytes) else (os.fspath(source), source)
        try:
            self._session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        except Exception as error:  # its errors have no common base
            raise InputError(f"onnxruntime cannot load {name}: {describe(error)}") from error
        self.properties: dict[str, str] = self._session.get_modelmeta().custom_metadata_map
        self.takes_images = all(len(entry.shape) == 4 for entry in self._session.get_inputs())
        self._names = [entry.name for entry in self._session.get_inputs()]

    def feed(self, inputs: Inputs) -> dict[str, Array]:
        """Return a batch under the names that the file has for its inputs. A single input may have any name."""
        named = onnx_inputs(inputs)
        if len(named) == len(self._names) == 1:
            return dict(zip(self._names, named.values(), strict=True))
        return {name: named[name] for name in self._names}  # an exporter drops the inputs that a network ignores

    def run(self, inputs: Inputs) -> Array:
        """Return the file's first output for a batch, in its own type."""
        outputs: Array = self._session.run(None, self.feed(inputs))[0]
        return outputs

    def run_all(self, inputs: Inputs) -> list[Array]:
        """Return all of the file's outputs for a batch."""
        return list(self._session.run(None, self.feed(inputs)))

    def predict(self, inputs: Inputs) -> Array:
        """Return the file's first output for a batch, as floats or doubles, which is how a network gives it."""
        outputs = self.run(inputs)
        return outputs if outputs.dtype == "float64" else outputs.astype("float32", copy=False)

    def latency(self, item: Inputs, rounds: int = _ROUNDS) -> float:
        """Return the median milliseconds for an item, in the quietest of a few rounds. Other work only adds time."""
        feed = self.feed(item)

        def seconds() -> float:
            wall, processor = time.perf_counter(), time.thread_time()
            self._session.run(None, feed)
            wall, processor = time.perf_counter() - wall, time.thread_time() - processor
            # The thread's own time leaves out the turns of other processes. Some systems count it too coarsely.
            return min(wall, processor or wall) if self._threads == 1 else wall

        once = min(seconds() for _ in range(_WARM_UP_RUNS))
        runs = min(max(int(_ROUND_SECONDS / once), _RUNS_A_ROUND[0]), _RUNS_A_ROUND[1])
        rounds = min(max(int(rounds * _ROUND_SECONDS / (runs * once)), 1), rounds)
        return 1000 * min(statistics.median(seconds() for _ in range(runs)) for _ in range(rounds))
