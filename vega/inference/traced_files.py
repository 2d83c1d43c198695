"""The ONNX files of a user's own module, whose size and latency only a real export can tell."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from vega.config.limits import Limits
from vega.errors import InputError, causes, describe_with_place, users_place
from vega.inference.export_folder import ExportSettings
from vega.inference.onnx_int8 import in_form
from vega.inference.shipping import FORMS
from vega.models.base import Array, Inputs
from vega.models.network import Network
from vega.models.onnx_runner import OnnxRunner
from vega.networks.folding import Form
from vega.networks.spec import RECORD_KEY
from vega.storage.plain_data import to_json
from vega.trainer.batches import first_items

CALIBRATION_ITEMS = 128
HARMFUL_DRIFT = 0.1  # from which int8 is given up, and the network is to be pruned further instead
_CARD_BYTES = 1800  # for the scores, the hyperparameters and the fixed keys of the card in a file
_TIMINGS, _MOST_TIMINGS = 4, 30
_BUSY_MOMENT = 1.5  # a shared machine may be slower by this factor for about a second


def trace(network: Network, sample: Inputs, other: Inputs | None = None) -> bytes:
    """Return a network's graph in floats, from the first exporter whose result also suits a batch of another size.

    Raises InputError, with the user's own line if there is one, if none does.
    """
    faults = []
    for name, exporter in network.onnx_exporters().items():
        try:
            with tempfile.TemporaryDirectory() as scratch:
                exporter(path := Path(scratch, "model.onnx"), sample)
                graph = path.read_bytes()
            runner = OnnxRunner(graph)
            for inputs in [first_items(sample, 1), *([] if other is None else [other])]:
                found, wanted = runner.predict(inputs), network.predict(inputs)
                allowed = ExportSettings.tolerance * max(1.0, float(abs(wanted).max()))
                if found.shape != wanted.shape or not abs(found - wanted).max() <= allowed:
                    raise InputError("the file differs on other inputs; does `forward` branch on their size or values?")
            return graph
        except Exception as error:
            cause = next((link for link in reversed(list(causes(error))) if users_place(link)), error)
            faults.append(f"by {name}: {describe_with_place(cause, first_line=True)}")
    raise InputError("\n  ".join(["the network cannot be exported to ONNX:", *faults]))


def card_bytes(desc: Mapping[str, object], fitted_to: Mapping[str, object]) -> int:
    """Return an upper bound on what an export adds to a graph as metadata."""
    return len(to_json([{key: desc[key] for key in desc if key != RECORD_KEY}, fitted_to]).encode()) + _CARD_BYTES


@dataclass
class TracedFiles:
    """One graph in each of its forms, made and measured when they are asked for."""

    float_graph: bytes
    calibration: Callable[[], Iterable[Inputs]]
    item: Inputs
    further_bytes: int
    _graphs: dict[Form, bytes] = field(default_factory=dict)
    _timings: dict[bool, list[float]] = field(default_factory=dict)  # by whether it computes in integers

    def graph(self, form: Form) -> bytes:
        """Return the graph in a form."""
        if form not in self._graphs:
            self._graphs[form] = in_form(self.float_graph, form, self.calibration())
        return self._graphs[form]

    def size(self, form: Form) -> int:
        """Return the most bytes that the exported file will have."""
        return len(self.graph(form)) + self.further_bytes

    def latency(self, form: Form, aim: float | None = None) -> float:
        """Return the milliseconds for one item on one thread. Weights in bytes are floats once they are loaded.

        A file that is a little slower than `aim` is timed for longer, or a busy moment would have it pruned further.
        """
        timings, runner = self._timings.setdefault(form == "int8", []), None
        while len(timings) < _TIMINGS or (
            aim and 1 < min(timings) / aim < _BUSY_MOMENT and len(timings) < _MOST_TIMINGS
        ):
            runner = runner or OnnxRunner(self.graph(form), threads=1)
            timings.append(runner.latency(self.item))
        return min(timings)

    def forms_within(self, limits: Limits, margin: float) -> Iterator[Form]:
        """Yield the forms that meet the limit of size and `margin` times that of latency, the least lossy first."""
        for form in FORMS:
            is_small = limits.size is None or self.size(form) <= limits.size
            aim = limits.latency and margin * limits.latency
            if is_small and (not aim or self.latency(form, aim) <= aim):
                yield form

    def outputs(self, form: Form, batches: Sequence[Inputs]) -> Array:
        """Return a form's outputs for some batches."""
        return np.concatenate(list(map(OnnxRunner(self.graph(form)).predict, batches)))
