"""Reading, writing, loading and freezing weights. Reading never runs code from the file."""

import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from vega.config.diagnostics import suggestion
from vega.errors import InputError
from vega.networks.mindspore.limits import require_mindspore
from vega.storage.files import atomic_write

_NAMES_SHOWN = 4


def read_tensors(path: Path) -> Any:
    """Return what a torch, safetensors or MindSpore file holds. Raises InputError if it cannot be read safely."""
    try:
        if path.suffix.lower() == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        if _is_mindspore_checkpoint(path):
            require_mindspore()
            from vega.networks.mindspore.exchange import read_checkpoint

            return read_checkpoint(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except InputError as error:
        raise InputError(f"{path} is a MindSpore checkpoint, but {error}") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except pickle.UnpicklingError as error:
        reason = "is damaged or holds more than tensors, and loading that could run code"
        raise InputError(f"{path} {reason}; save `model.state_dict()`") from error
    except Exception as error:  # a damaged file can raise anything
        raise InputError(f"{path} is not a whole torch weights file ({type(error).__name__})") from error


def _is_mindspore_checkpoint(path: Path) -> bool:
    """Tell a MindSpore .ckpt from Lightning's by its first byte, the tag of a protocol buffer's first field."""
    with path.open("rb") as file:
        return path.suffix.lower() == ".ckpt" and file.read(1) == b"\n"


def write_tensors(path: Path, value: object) -> None:
    """Save tensors in torch's format, so that even after a power cut the file is whole or absent."""
    with atomic_write(path, durable=True) as file:
        torch.save(value, file)


def snapshot_weights(module: nn.Module) -> dict[str, Tensor]:
    """Return a copy of the state dict, contiguous and on the CPU, that later training does not change."""
    return {
        name: value.detach().to("cpu", copy=True).contiguous() if isinstance(value, Tensor) else value
        for name, value in module.state_dict().items()
    }


def load_weights(
    module: nn.Module, path: Path, head: Sequence[str] = (), any_classes: bool = False, by_order: bool = False
) -> None:
    """Load a file of weights into a module strictly, except for those whose names start with a prefix in `head`.

    With `any_classes`, a last layer that is of another size, or that the file lacks, stays as it is too.
    With `by_order`, the file may name its tensors differently, as Vega does.
    """
    stored = read_tensors(path)
    if isinstance(stored, Mapping):
        stored = next((stored[key] for key in ("weight", "state_dict") if isinstance(stored.get(key), Mapping)), stored)
    if not isinstance(stored, Mapping):
        raise InputError(f"{path} holds a {type(stored).__name__}, not a state dict")
    if by_order:
        stored = _renamed(stored, module.state_dict(), head or last_layer(module))
    if any_classes and not head and mismatch(module.state_dict(), stored):
        head = last_layer(module)
    if reason := mismatch(module.state_dict(), stored, head):
        raise InputError(f"{path} does not fit the network: {reason}")
    module.load_state_dict(_without(stored, head), strict=False)


def _renamed(stored: Mapping[str, Tensor], wanted: Mapping[str, Tensor], head: Sequence[str]) -> Mapping[str, Tensor]:
    """Give the tensors the network's names by their order, if roles and shapes agree and no shared name would move."""

    def matches(old: str, new: str) -> bool:
        shapes = {getattr(value, "shape", None) for value in (stored[old], wanted[new])}
        same_role = str(old).rpartition(".")[2] == new.rpartition(".")[2]
        return same_role and (len(shapes) == 1 or new.startswith(tuple(head))) and (old == new or old not in wanted)

    fits = len(stored) == len(wanted) and all(map(matches, stored, wanted))
    return dict(zip(wanted, stored.values(), strict=True)) if fits else stored


def last_layer(module: nn.Module) -> list[str]:
    """Return the name prefix of the last layer that has weights, in a list that can serve as `head`."""
    owner = [name for name, _ in module.named_parameters()][-1].rpartition(".")[0]
    return [f"{owner}."] if owner else []


def freeze(module: nn.Module, prefixes: Sequence[str] | None, head: Sequence[str]) -> None:
    """Freeze the weights and batch norm statistics under these name prefixes or, for None, all but the `head`."""
    names = [name for name, _ in module.named_parameters()]
    head = tuple(head or last_layer(module))
    if unused := [prefix for prefix in prefixes or () if not any(name.startswith(prefix) for name in names)]:
        tops = dict.fromkeys(name.partition(".")[0] for name in names)
        raise InputError(f"no weight's name starts with '{unused[0]}'{suggestion(unused[0], tops)}")
    for name, parameter in module.named_parameters():
        is_frozen = not name.startswith(head) if prefixes is None else name.startswith(tuple(prefixes))
        if is_frozen:
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise InputError("every weight would be frozen, which leaves nothing to train")
    for part in filter(is_frozen_norm, module.modules()):
        part.register_forward_pre_hook(_stay_in_eval_mode)


def is_frozen_norm(part: nn.Module) -> bool:
    """Tell whether a module is a batch norm whose weights are frozen, and whose statistics must then stay too."""
    return isinstance(part, nn.modules.batchnorm._BatchNorm) and part.affine and not part.weight.requires_grad


def _stay_in_eval_mode(part: nn.Module, inputs: object) -> None:
    part.training = False


def mismatch(wanted: Mapping[str, Tensor], stored: Mapping[str, Tensor], head: Sequence[str] = ()) -> str | None:
    """Describe the missing, unexpected and misshapen tensors in `stored`, or return None if it fits `wanted`."""
    if unused := [prefix for prefix in head if not any(name.startswith(prefix) for name in wanted)]:
        return f"no weight's name starts with the head prefix '{unused[0]}'; the last is '{list(wanted)[-1]}'"
    wanted, stored = _without(wanted, head), _without(stored, head)
    differing = [
        f"{name} is {list(stored[name].shape)}, not {list(value.shape)}"
        for name, value in wanted.items()
        if isinstance(stored.get(name), Tensor) and not is_lazy(value) and stored[name].shape != value.shape
    ]
    groups = {
        "missing ": [name for name in wanted if name not in stored],
        "unexpected ": [name for name in stored if name not in wanted],
        "": differing,
    }
    return "; ".join(label + _first_few(names) for label, names in groups.items() if names) or None


def _without(weights: Mapping[str, Tensor], head: Sequence[str]) -> dict[str, Tensor]:
    return {str(name): value for name, value in weights.items() if not str(name).startswith(tuple(head))}


def _first_few(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
