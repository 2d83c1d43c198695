"""What a trial's model costs: its size and latency, and its training-free scores."""

import copy
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from vega.errors import TrialFailed
from vega.networks.measure import PRECISION_METRICS
from vega.report.records import Metrics
from vega.trainer.batches import first_items
from vega.trainer.dry_run import score_names
from vega.trainer.engine import Engine
from vega.trainer.evaluator import FILE_METRICS, SIZE_METRICS, measure_on_device
from vega.trainer.latency import LATENCY, TIMED_ON_KEY
from vega.trainer.spec import TrainingSpec


def measure_costs(
    plan: TrainingSpec, engine: Engine, timed_inputs: Callable[[], object]
) -> tuple[Metrics, dict[str, str]]:
    """Return the model's size, latency and training-free scores as far as the step wants them, and notes."""
    context = engine.context
    setup, ranks = context.setup, context.ranks
    needed = {*setup.objectives, *setup.limited}
    costs: Metrics = {}
    notes: dict[str, str] = {}
    if plan.settings.model_statistics or needed & {*SIZE_METRICS, *PRECISION_METRICS}:
        costs, notes = engine.size(needed)
    if plan.reports_latency(setup):
        inputs = timed_inputs()  # read before the other trials have to wait
        with context.timing_lock.alone():
            costs[LATENCY], notes[TIMED_ON_KEY] = engine.latency(inputs)
    if needed & {*FILE_METRICS}:
        costs |= {name: value for name, value in _measure_file(plan, engine).items() if name in needed}
    if scores := score_names(needed):
        untrained = plan.measure(scores, context.cache)
        costs |= {name: value for name, value in untrained.items() if name in scores}
    if evaluator := plan.device_evaluator:
        on_device: Metrics = {}
        if ranks.rank == 0:
            with context.timing_lock.in_turn("device"), ranks.working_alone():
                on_device = measure_on_device(evaluator, engine.model, timed_inputs(), context.cache)
        costs |= ranks.agree(on_device)
    return costs, notes


def _measure_file(plan: TrainingSpec, engine: Engine) -> Metrics:
    """Write the model's ONNX graph, and return its bytes and its milliseconds for one item on one thread."""
    from vega.models.network import Network, as_arrays
    from vega.models.onnx_runner import OnnxRunner

    if not (isinstance(engine.model, torch.nn.Module) and plan.trial_config.desc) or plan.is_sharded:
        raise TrialFailed("only a whole torch network that the step describes can be measured as a file")
    network = Network(plan.trial_config.desc, engine.data.shape.to_json(), copy.deepcopy(engine.model).cpu())
    sample = as_arrays(engine.data.sample_inputs)
    with tempfile.TemporaryDirectory() as scratch:
        network.to_onnx(path := Path(scratch, "model.onnx"), sample)
        runner, size = OnnxRunner(path, threads=1), path.stat().st_size
    return {"file_bytes": size, "file_latency": runner.latency(first_items(sample, 1))}
