"""A checkpoint on disk: Vega's keys (epoch, weight, optimizer, lr_scheduler), and ours beside them."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from vega.errors import InputError, TrialFailed
from vega.networks.weights import read_tensors, write_tensors
from vega.trainer.loop import CHECKPOINT_FORMAT

_PLAIN = (torch.Tensor, torch.dtype, torch.Size, bool, int, float, str, bytes, type(None))


def write(path: Path, parts: dict[str, Any], progress: dict[str, Any], is_chief: bool = True) -> None:
    state = progress | {name: part.state_dict() for name, part in parts.items()}  # which may need every rank
    if not is_chief:
        return
    write_tensors(
        path,
        state | {name: _loadable(state[name], name) for name in state if name.endswith(("optimizer", "callbacks"))},
    )


def read(path: Path, parts: dict[str, Any], backend: str = "pytorch") -> dict[str, Any]:
    state: dict[str, Any] = read_tensors(path)
    if state["format"] > CHECKPOINT_FORMAT:
        raise InputError(f"{path} was written in format {state['format']} by a newer vega-nas; upgrade to resume it")
    if (earlier := state.get("backend", "pytorch")) != backend:
        raise InputError(
            f"{path} was written by the {earlier} back end; go back to it, or start afresh with --from-step"
        )
    for name, part in parts.items():
        part.load_state_dict(state[name])
    return state


def _loadable(value: Any, place: str) -> Any:
    """Refuse now, rather than on the day of the crash, what could not be read back without running code."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, dict):
        return {key: _loadable(item, f"{place}.{key}") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_loadable(item, place) for item in value)
    if not isinstance(value, _PLAIN):
        raise TrialFailed(f"{place} holds a {type(value).__name__}; a checkpoint takes tensors and plain data only")
    return value
