"""Writing a training's checkpoint, and resuming from it. Torch is imported only for that."""

import numpy as np

from vega.errors import InputError, TrialFailed
from vega.storage.files import copy_file
from vega.trainer.callbacks import CallbackList
from vega.trainer.state import DEFAULT_BACKEND, Trainable, TrainState

CHECKPOINT_NAME = "checkpoint.pth"
AVERAGE_KEY = "average"  # of the averaged weights in a checkpoint
SPEED_KEY = "speed"  # of what timing has chosen, such as the precision
_OPTIONAL_KEYS = (AVERAGE_KEY, SPEED_KEY)  # a clone may need these although its source did not
_CHECKPOINT_FORMAT = 1


def save_checkpoint(epoch: int, state: TrainState, learner: Trainable, callbacks: CallbackList) -> None:
    """Store the state after an epoch. Every rank must call it, since gathering sharded weights needs them all."""
    from vega.networks.weights import write_tensors

    context, settings = learner.assignment.context, learner.assignment.plan.settings
    pauses_here = state.last_epoch == epoch < state.epochs - 1
    if not (settings.save_checkpoint or pauses_here):
        return
    stored = {
        "format": _CHECKPOINT_FORMAT,
        "epoch": epoch,
        "hps": context.job.hps,
        "history": state.history,
        "best_performance": state.best_performance,
        "best_weight": state.best_weights,
        "should_stop": state.should_stop,
        "skipped": learner.assignment.pacer.skipped,
        "callbacks": callbacks.state_dict(),
    }
    if learner.backend != DEFAULT_BACKEND:
        stored["backend"] = learner.backend
    stored |= {key: part.state_dict() for key, part in learner.stateful().items()}
    if context.ranks.rank != 0:
        return
    stored |= {key: _loadable(stored[key], key) for key in stored if key.endswith(("optimizer", "callbacks"))}
    write_tensors(path := context.folder / CHECKPOINT_NAME, stored)
    context.stopwatch.note_size("checkpoint_bytes", path.stat().st_size * settings.checkpoints_kept)
    if (keep := settings.keep_checkpoint_max) > 1:
        path.with_stem(f"checkpoint_{epoch - keep}").unlink(missing_ok=True)
        copy_file(path, path.with_stem(f"checkpoint_{epoch}"))


def resume(state: TrainState, learner: Trainable, callbacks: CallbackList) -> int:
    """Load the trial's checkpoint, if it has one, and return the next epoch to run."""
    from vega.networks.weights import read_tensors

    context = learner.assignment.context
    path = context.folder / CHECKPOINT_NAME
    if context.job.attempt == 1 or not path.exists():
        return 0
    stored = read_tensors(path)
    if stored["format"] > _CHECKPOINT_FORMAT:
        raise InputError(f"{path} was written in format {stored['format']} by a newer vega-nas; upgrade to resume it")
    if (other := stored.get("backend", DEFAULT_BACKEND)) != learner.backend:
        raise InputError(f"{path} was written by the {other} back end; go back to it, or start afresh with --from-step")
    for key, part in learner.stateful().items():
        if key in stored or key not in _OPTIONAL_KEYS:
            part.load_state_dict(stored[key])
    state.history, state.should_stop = stored["history"], stored["should_stop"]
    state.best_performance, state.best_weights = stored["best_performance"], stored["best_weight"]
    callbacks.load_state_dict(stored["callbacks"])
    learner.assignment.pacer.skipped = stored["skipped"]
    learner.after_resume(is_clone=stored["hps"] != context.job.hps)
    for epoch in sorted(state.history.keys() - context.job.history.keys()):
        context.report(epoch, state.history[epoch])
    return int(stored["epoch"]) + 1


def _loadable(value: object, place: str) -> object:
    """Return state as tensors and plain data. Raise now, not at a resume, for a value that would need unpickling."""
    import torch

    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, dict):
        return {key: _loadable(item, f"{place}.{key}") for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_loadable(item, place) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if value is not None and not isinstance(value, (torch.Tensor, torch.dtype, int, float, str, bytes)):
        raise TrialFailed(f"{place} holds a {type(value).__name__}; a checkpoint takes tensors and plain data only")
    return value
