"""Python objects that a pipeline holds in place of a name. During the run they are registered like any part."""

import copy
from dataclasses import dataclass
from typing import Any


@dataclass(eq=False)
class GivenObject:
    """Stands in the registry for something that is built already, such as a module. Each call returns a copy."""

    value: Any
    code: object = None  # the class or function whose source a resume compares
    digest: str = ""  # of its state, which a resume compares too

    def __call__(self) -> Any:
        return copy.deepcopy(self.value)


def object_name(value: object, number: int = 1) -> str:
    """Return the name under which an object is registered. The brackets keep it apart from all other names."""
    own = getattr(getattr(value, "func", value), "__name__", type(value).__name__).strip("<>")
    return f"<{own}>" if number == 1 else f"<{own} {number}>"


def is_object_name(name: str) -> bool:
    """Tell whether a name in a description stands for an object that was passed in from Python."""
    return name.startswith("<") and name.endswith(">")
