"""`choose` and `choose_layer`, by which a user marks searchable choices in the constructor of their own network."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from vega.config.diagnostics import nearest, suggestion
from vega.errors import InputError

if TYPE_CHECKING:
    from torch import nn

CHOICES_KEY = "choices"
Value = TypeVar("Value", bool, int, float, str)


@dataclass(frozen=True)
class Mark:
    """The options of one call of `choose` or `choose_layer`."""

    options: tuple[bool | int | float | str, ...]
    is_layer: bool


@dataclass
class Marks:
    """The options chosen for a network that is being built, and the `choose` calls that its constructor has made."""

    chosen: Mapping[str, Any]
    met: dict[str, Mark] = field(default_factory=dict)

    def meet(self, name: str, mark: Mark) -> Any:
        """Check and note a marked choice, and return its chosen option, or the list of those to mix."""
        if not name or "." in name:
            raise InputError(f"a choice needs a name without dots, not {name!r}")
        if not mark.options or not all(isinstance(option, bool | int | float | str) for option in mark.options):
            raise InputError(f"the choice '{name}' needs options that are numbers or text, and at least one")
        if self.met.setdefault(name, mark) != mark:
            raise InputError(f"the choice '{name}' is marked twice with different options")
        value = self.chosen.get(name, mark.options[0])
        if isinstance(value, list) and not mark.is_layer:
            raise InputError(f"the choice '{name}' is a value, and only layers can be mixed; use SupernetSearch")
        for one in value if isinstance(value, list) else [value]:
            if one not in mark.options:
                raise InputError(f"the choice '{name}' is never {one!r}{suggestion(str(one), map(str, mark.options))}")
        return value


_building: ContextVar[Marks | None] = ContextVar("marks", default=None)


def choose(name: str, options: Sequence[Value]) -> Value:
    """Mark a searchable value in a network's constructor. Return the option chosen for `name`, or else the first."""
    value: Value = (_building.get() or Marks({})).meet(name, Mark(tuple(options), is_layer=False))
    return value


def choose_layer(name: str, options: Mapping[str, "nn.Module | Callable[[], nn.Module]"]) -> "nn.Module":
    """Mark a searchable layer. Return the chosen one of the named modules or factories, or for DARTS their mixture."""
    from torch import nn

    from vega.networks.torch_builder import Mixture

    chosen = (_building.get() or Marks({})).meet(name, Mark(tuple(options), is_layer=True))
    wanted = {key: options[key] for key in (chosen if isinstance(chosen, list) else [chosen])}
    modules = OrderedDict((key, made if isinstance(made, nn.Module) else made()) for key, made in wanted.items())
    return Mixture(f"{CHOICES_KEY}.{name}", modules) if isinstance(chosen, list) else nn.Sequential(modules)


@contextmanager
def choosing(chosen: Mapping[str, Any]) -> Iterator[Marks]:
    """Apply these choices to the networks that are built in the block, and collect the marks that they meet.

    An unused name in `chosen` is no mistake in itself, since another choice may have switched it off.
    """
    outer, marks = _building.get(), Marks(chosen)
    token = _building.set(marks)
    try:
        yield marks
    finally:
        _building.reset(token)
    if outer:
        outer.met |= marks.met
    for name in chosen.keys() - marks.met.keys():
        if (guess := nearest(name, marks.met.keys() - chosen.keys())) or not marks.met:
            raise InputError(f"the network marks no choice '{name}'" + (f"; did you mean '{guess}'?" if guess else ""))
