"""Data-parallel training: the settings of `trainer.distributed`, and the `Collectives` through which ranks talk."""

import math
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field

from vega.config.binding import Count, Positive, build
from vega.config.diagnostics import Diagnostics
from vega.config.node import Node, typed
from vega.config.reader import parse_scalar
from vega.errors import SettingError

Launcher = Literal["torch", "horovod", "mindspore", "hccl"]
Value = TypeVar("Value")
_AXIS = re.compile(r"\s*(?:\w+\s*:)?\s*([1-9]\d{0,4})\s*")  # a size, perhaps after a name


@dataclass(frozen=True, kw_only=True)
class Distribution:
    """The settings of `trainer.distributed`, which say how one trial is spread over several ranks."""

    launcher: Launcher = "torch"
    world_size: Annotated[int, Field(ge=1, le=2**16)] | None = None
    mesh: str | dict[str, Count] | list[Count] | None = None
    scale_batch_size: bool = True  # else the ranks divide `batch_size` among them
    scale_epochs: bool = False
    scale_lr: Literal["none", "sqrt", "linear"] = "none"
    timeout: Positive = 60.0  # seconds that ranks wait for one which has stopped answering

    def __post_init__(self) -> None:
        if self.mesh is None:
            return
        if self.world_size not in (None, product := math.prod(self.axes)):
            raise SettingError("mesh", f"multiplies to {product}, but the world size is {self.world_size}")
        if self.shards > 1 and self.launcher != "torch":
            raise SettingError("mesh", "shards parameters, which only the launcher 'torch' can")

    @property
    def axes(self) -> tuple[int, int]:
        """The device mesh's shape: the number of model replicas, and the number of shards in each replica."""
        mesh = [self.world_size or 1] if self.mesh is None else self.mesh
        if isinstance(mesh, str):
            parts = [_AXIS.fullmatch(part) for part in re.split(r"[;,]|(?<=\d)x(?=\d)", mesh.strip(" ;"))]
            mesh = [int(part[1]) for part in parts if part] if all(parts) else []
        sizes = list(mesh.values() if isinstance(mesh, dict) else mesh)
        if not 1 <= len(sizes) <= 2:
            raise SettingError("mesh", 'takes one or two axes, as in "b1:2;b2:2" or {replicas: 2, shards: 2}')
        return sizes[0], math.prod(sizes[1:])

    @property
    def engine(self) -> Literal["torch", "mindspore"]:
        """The framework whose collectives the launcher sets up."""
        return "mindspore" if self.launcher in ("mindspore", "hccl") else "torch"

    @property
    def size(self) -> int:
        """The number of ranks, or world size."""
        return math.prod(self.axes)

    @property
    def shards(self) -> int:
        """Among how many ranks each replica's parameters are sharded."""
        return self.axes[1]

    @property
    def lr_factor(self) -> float:
        """The factor by which `scale_lr` multiplies the learning rate for this number of ranks."""
        return float(self.size ** {"none": 0, "sqrt": 0.5, "linear": 1}[self.scale_lr])


def written_distribution(trainer: Node) -> Node | bool | None:
    """Return `trainer.distributed` as a section; or True or False if it is only a switch, and None if it is absent."""
    trainer = typed(trainer)
    node = trainer["distributed"]
    value = parse_scalar(node.value) if isinstance(node.value, str) else node.value
    node = Node({"launcher": node}, node.origin) if isinstance(value, str) else node
    if trainer["mesh"].given and value is not False:
        return Node({**node.entries, "mesh": trainer["mesh"]}, node.origin)
    return value if value is None or isinstance(value, bool) else node


def read_distribution(trainer: Node, diagnostics: Diagnostics) -> Distribution | None:
    """Return a trainer's checked distribution, or None if it runs in one process."""
    written = written_distribution(trainer)
    return build(Distribution, Node() if written is True else written, diagnostics) if written else None


class Collectives:
    """The collective operations among a trial's ranks, which must all make the same calls in the same order.

    This base class serves a process that trains alone, and each launcher has a subclass.
    """

    rank, size = 0, 1

    def gather(self, value: Value) -> list[Value]:
        """All-gather a Python object: return the list of every rank's value, on every rank."""
        return [value]

    def agree(self, value: Value) -> Value:
        """Broadcast a Python object: return rank 0's value, on every rank."""
        return value

    def broadcast(self, tensor: Any) -> None:
        """Overwrite a tensor with rank 0's."""

    def add_up(self, tensor: Any) -> Callable[[], object]:
        """Start an asynchronous, in-place all-reduce (sum) of a tensor, and return a function that waits for it."""
        return lambda: None

    def total(self, tensor: Any) -> Any:
        """All-reduce a MindSpore tensor, and return its sum over the ranks."""
        return tensor

    def working_alone(self) -> AbstractContextManager[None]:
        """Mark a block of long work without collectives, so that this rank is not mistaken for hung."""
        return nullcontext()

    def begun(self) -> dict[str, int]:
        """Return how many collectives this rank has begun in each process group, if known, to diagnose a hang."""
        return {}
