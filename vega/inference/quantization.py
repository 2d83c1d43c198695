"""Quantizing a trained network: calibration, and quantization-aware fine-tuning where that alone loses too much."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from vega.datasets.loaders import Loader
from vega.inference.export_validation import ExportValidator
from vega.inference.onnx_outputs import drift
from vega.models.network import Network
from vega.models.onnx_runner import OnnxRunner
from vega.networks.folding import Form
from vega.networks.onnx_layers import write_graph
from vega.trainer.batches import split_batch
from vega.trainer.distillation import Distillation

_CALIBRATION_ITEMS = 128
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

    calibrated = judged(network.calibrated(form, validator.calibration_inputs(_CALIBRATION_ITEMS)))
    if calibrated.drift <= tuning.tolerance:
        return calibrated
    student = calibrated.network.copy()
    steps = _fine_tune(student, network, validator, tuning)
    if not (steps and all(weight.isfinite().all() for weight in student.module.parameters())):
        return calibrated
    return min(calibrated, judged(student, steps, calibrated.drift), key=lambda result: result.drift)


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
