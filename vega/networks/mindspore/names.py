"""Translating MindSpore's names for weights into torch's. Shapes and layouts are the same in both."""

from collections.abc import Collection, Mapping

import numpy as np
import torch
from numpy.typing import ArrayLike

_NORM_NAMES = {"gamma": "weight", "beta": "bias"}
_OTHER_NAMES = {"moving_mean": "running_mean", "moving_variance": "running_var", "embedding_table": "weight"}

# What MindSpore's own training saves besides the network.
_TRAINING_STATE = """global_step learning_rate momentum beta1_power beta2_power epoch_num step_num cur_step_num
    scale_sense loss_scale current_iterator_step last_overflow_iterator_step random_op""".split()  # noqa: SIM905
_FOR_EACH_WEIGHT = "moments moment moment1 moment2 accum stat adam_m adam_v vhat mean_square mean_grad".split()  # noqa: SIM905


def torch_names(names: Collection[str]) -> dict[str, str]:
    """Map MindSpore's parameter names to torch's. A `gamma` is renamed only if it has a `beta` and no `weight`."""
    found = {}
    for name in names:
        owner, dot, leaf = name.rpartition(".")
        prefix = owner + dot
        is_norm = all(prefix + own in names and prefix + other not in names for own, other in _NORM_NAMES.items())
        renamed = prefix + (_OTHER_NAMES | _NORM_NAMES if is_norm else _OTHER_NAMES).get(leaf, leaf)
        found[name] = name if renamed in names else renamed
    return found


def as_state_dict(arrays: Mapping[str, ArrayLike]) -> dict[str, torch.Tensor]:
    """Return copies of MindSpore's arrays under torch's names, with the counter that torch's batch norms need."""
    state = {}
    for own, name in torch_names(arrays).items():
        state[name] = torch.from_numpy(np.array(arrays[own]))
        if own.rpartition(".")[2] == "moving_variance":
            state[name.removesuffix("running_var") + "num_batches_tracked"] = torch.tensor(0)
    return state


def without_training_state(arrays: Mapping[str, ArrayLike]) -> dict[str, ArrayLike]:
    """Return a MindSpore checkpoint's arrays without those of the optimizer and the training loop."""

    def is_state(name: str) -> bool:
        prefix, _, weight = name.partition(".")
        return name in _TRAINING_STATE or (prefix in _FOR_EACH_WEIGHT and weight in arrays)

    return {name: value for name, value in arrays.items() if not is_state(name)}
