"""Finding the scores among what a network returns."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

# Hugging Face's models call their scores `logits`, and torchvision's segmentation models call them `out`.
_MAIN_NAMES = ("logits", "out", "output")
_AUXILIARY_NAMES = ("aux_logits", "aux")


def main_tensor(output: Any) -> Tensor:
    """Return the scores or predicted values, leaving out anything else that the network gives beside them."""
    if isinstance(output, Tensor):
        return output
    if isinstance(output, list | tuple) and output:
        return main_tensor(output[0])
    if (named := _named_tensor(output, _MAIN_NAMES)) is not None:
        return named
    found = "None" if output is None else f"a {type(output).__name__}"
    if isinstance(output, Mapping):
        tensors = [value for value in output.values() if isinstance(value, Tensor)]
        if len(tensors) == 1:
            return tensors[0]
        found += f" with the keys {list(output)}"
    raise TypeError(
        f"the network returns {found}; it must return a tensor, a tuple that begins with one, "
        "or a dict or object that has one named 'logits', 'out' or 'output'"
    )


def auxiliary_tensor(output: Any) -> Tensor | None:
    """Return the scores of an auxiliary head, if the network gives any."""
    if isinstance(output, list | tuple):
        return output[1] if len(output) > 1 else None
    return _named_tensor(output, _AUXILIARY_NAMES)


def _named_tensor(output: Any, names: tuple[str, ...]) -> Tensor | None:
    values = (output.get(name) if isinstance(output, Mapping) else getattr(output, name, None) for name in names)
    return next((value for value in values if isinstance(value, Tensor)), None)
