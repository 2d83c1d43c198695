"""Quantizing a trained network: calibration, and quantization-aware fine-tuning where that alone loses too much."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from vega.config.limits import Limits
from vega.datasets.loader import Loader
from vega.inference.export_validation import ExportValidator
from vega.inference.onnx_outputs import drift
from vega.inference.traced_files import CALIBRATION_ITEMS, HARMFUL_DRIFT, TracedFiles, trace
from vega.models.base import Array
from vega.models.network import Network
from vega.models.onnx_runner import OnnxRunner
from vega.networks.folding import Form
from vega.networks.onnx_layers import write_graph
from vega.trainer.batches import split_batch
from vega.trainer.distillation import Distillation

_WARM_UP_STEPS = 5


@dataclass(frozen=True)
class FineTuning:
    """When and for how long a quantized network learns to give the float network's outputs."""

    tolerance: float  # the drift above which it does
    steps: int
    lr: float
    seed: int
    seconds_left: Callable[[], float]


@dataclass(frozen=True)
class Quantized:
    """A quantized network, with its ONNX graph and how closely that follows the float network."""

    network: Network
    graph: bytes
    drift: float
    agreement: dict[str, float]  # the problem's own figures, such as `same_class`
    calibrated_drift: float  # before any fine-tuning
    steps: int = 0


def quantize(network: Network, form: Form, validator: ExportValidator, tuning: FineTuning) -> Quantized:
    """Calibrate a float network, fine-tune a copy if it drifts too far, and return the one that is closer to it."""
    reference = validator.evaluate(network.predict).outputs.numpy()

    def judged(candidate: Network, steps: int = 0, before: float | None = None) -> Quantized:
        graph = write_graph(candidate.ops, candidate.module, candidate.quantization).SerializeToString()
        outputs = validator.evaluate(OnnxRunner(graph).predict).outputs.numpy()
        change = drift(validator.problem, outputs, reference)
        agreement = validator.problem.agreement(outputs, reference)
        return Quantized(candidate, graph, change, agreement, change if before is None else before, steps)

    calibrated = judged(network.calibrated(form, validator.calibration_inputs(CALIBRATION_ITEMS)))
    if calibrated.drift <= tuning.tolerance:
        return calibrated
    student = calibrated.network.copy()
    steps = _fine_tune(student, network, validator, tuning)
    if not (steps and all(weight.isfinite().all() for weight in student.module.parameters())):
        return calibrated
    return min(calibrated, judged(student, steps, calibrated.drift), key=lambda result: result.drift)


class TracedQuantizer:
    """Quantizes the ONNX graph of a user's own module. That is only calibrated, since the module cannot simulate it."""

    def __init__(self, network: Network, validator: ExportValidator, further_bytes: int) -> None:
        self._network, self._validator = network, validator
        calibration = partial(validator.calibration_inputs, CALIBRATION_ITEMS)
        self.files = TracedFiles(trace(network, validator.sample), calibration, validator.one_item, further_bytes)
        self._judged: dict[Form, Quantized] = {}

    def _outputs(self, form: Form) -> Array:
        return self._validator.evaluate(OnnxRunner(self.files.graph(form)).predict).outputs.numpy()

    def quantized(self, form: Form) -> Quantized:
        """Return the graph in a form, and how closely it follows the one in floats."""
        if form not in self._judged:
            outputs, reference, problem = self._outputs(form), self._outputs("float32"), self._validator.problem
            change, agreement = drift(problem, outputs, reference), problem.agreement(outputs, reference)
            self._judged[form] = Quantized(self._network, self.files.graph(form), change, agreement, change)
        return self._judged[form]

    def least_lossy(self, limits: Limits, margins: Sequence[float]) -> Form | None:
        """Return the least lossy form within the limits, by each margin on latency in turn. A harmful one is last."""
        if limits.exceeded(self._network.cost()["parameters"]):
            return None
        fitting = (form for margin in margins for form in self.files.forms_within(limits, margin))
        harmful = None
        for form in fitting:
            if form != "int8" or self.quantized(form).drift <= HARMFUL_DRIFT:
                return form
            harmful = form
        return harmful


def _fine_tune(student: Network, teacher: Network, validator: ExportValidator, tuning: FineTuning) -> int:
    """Distill the float network into its quantized copy, and return how many steps there was time for.

    Labels play no part, so the probabilities stay as well calibrated as the teacher's are.
    """
    seconds, begun = tuning.seconds_left(), time.monotonic()
    if seconds <= 0:
        return 0
    simulated, distillation = student.as_shipped(), Distillation(teacher="", weight=1.0)
    optimizer = torch.optim.Adam(student.module.parameters(), tuning.lr, fused=True)
    done = 0
    for inputs in itertools.islice(_endless(validator.fine_tuning_loader(tuning.seed)), tuning.steps):
        # The schedule follows whichever runs out first, the steps or the time.
        progress = max((done + 0.5) / tuning.steps, (time.monotonic() - begun) / seconds)
        if progress >= 1:
            break
        warmth = min((done + 1) / _WARM_UP_STEPS, 1)
        optimizer.param_groups[0]["lr"] = tuning.lr * warmth * (1 + math.cos(math.pi * progress)) / 2
        with torch.no_grad():
            taught = teacher.module(inputs)
        loss = distillation.blend(torch.zeros(()), simulated(inputs), taught, validator.problem.target == "class")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        done += 1
    return done


def _endless(loader: Loader) -> Iterator[Tensor]:
    for epoch in itertools.count():
        loader.set_epoch(epoch)
        for batch in loader:
            inputs = split_batch(batch)[0]
            yield inputs.contiguous(memory_format=torch.channels_last) if inputs.dim() == 4 else inputs
