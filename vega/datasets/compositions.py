"""Transforms that apply a list of others at random, under torchvision's names."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vega.config.binding import Fraction
from vega.config.diagnostics import raising
from vega.config.node import Node, Origin
from vega.datasets.chain import plan_transforms
from vega.datasets.tensors import as_float, send
from vega.datasets.transforms import BatchTransform
from vega.errors import SettingError

_Change = Callable[[BatchTransform, Tensor, Tensor], Tensor]  # of a batch by a member, with its random numbers


@dataclass(frozen=True, kw_only=True)
class _Composition(BatchTransform):
    """Decides for each image which of its `transforms` run, and in which order. Those must keep the image's size."""

    __slots__ = ("_members",)  # apart from `vars`, which a model stores as the settings

    transforms: list[Any]
    draws_on_host = True  # which members run must be known there

    def __post_init__(self) -> None:
        with raising() as diagnostics:
            planned = plan_transforms(Node.of(self.transforms, Origin(path="transforms")), diagnostics)
        members = [each.transform for each in planned]
        if not members or not all(isinstance(member, BatchTransform) for member in members):
            raise SettingError("transforms", "needs a list of built-in transforms, or of subclasses of BatchTransform")
        object.__setattr__(self, "_members", members)

    def __reduce__(self) -> tuple[object, ...]:
        return partial(type(self), **vars(self)), ()

    @property
    def members(self) -> list[BatchTransform]:
        """The transforms, built."""
        return self._members  # type: ignore[attr-defined, no-any-return]

    @property
    def draws(self) -> int:  # type: ignore[override]
        """A number for each member, with which to choose, and then the members' own."""
        return sum(1 + member.draws for member in self.members)

    @property
    def geometry(self) -> str:  # type: ignore[override]
        """The most demanding of the members' geometries."""
        own = {member.geometry for member in self.members}
        return next((each for each in ("unknown", "absolute", "relative") if each in own), "none")

    @abstractmethod
    def _turns(self, uniform: Tensor) -> Tensor:
        """Return which member runs for each image (row) in each turn (column), or -1 for none."""

    def __call__(self, images: Tensor, uniform: Tensor) -> Tensor:
        return self._run(images, uniform, lambda member, batch, own: member(batch, own))

    def move(self, maps: Tensor, uniform: Tensor, nearest: bool) -> Tensor:
        def moved(member: BatchTransform, batch: Tensor, own: Tensor) -> Tensor:
            return batch if member.geometry == "none" else member.move(batch, own, nearest)

        return self._run(maps, uniform, moved)

    def _run(self, images: Tensor, uniform: Tensor, change: _Change) -> Tensor:
        choosing, *draws = uniform.split([len(self.members), *(member.draws for member in self.members)], 1)
        for turn in self._turns(choosing).T:
            for number, (member, own) in enumerate(zip(self.members, draws, strict=True)):
                if not (is_chosen := turn == number).any():
                    continue
                changed = change(member, images, own if member.draws_on_host else send(own, images.device))
                if changed.shape != images.shape:
                    raise SettingError(
                        "transforms", f"{member.describe()} changes the size, so it must run on all images"
                    )
                if changed.dtype != images.dtype:
                    images, changed = as_float(images), as_float(changed)
                images = torch.where(send(is_chosen, images.device).view(-1, 1, 1, 1), changed, images)
        return images


@dataclass(frozen=True, kw_only=True)
class RandomApply(_Composition):
    """Apply all of `transforms`, in their order, with probability `p`."""

    p: Fraction = 0.5

    def _turns(self, uniform: Tensor) -> Tensor:
        return torch.where(uniform[:, :1] < self.p, torch.arange(uniform.shape[1]), -1)


@dataclass(frozen=True, kw_only=True)
class RandomChoice(_Composition):
    """Apply one of `transforms`. They are equally likely, unless `p` has a weight for each."""

    p: list[float] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.p is not None and (len(self.p) != len(self.members) or min(self.p) < 0 or not any(self.p)):
            raise SettingError("p", f"needs {len(self.members)} weights, none below 0 and at least one above")

    def _turns(self, uniform: Tensor) -> Tensor:
        ends = uniform.new_tensor(self.p or [1.0] * len(self.members)).cumsum(0)
        return (uniform[:, :1] * ends[-1] >= ends[:-1]).sum(1, keepdim=True)


@dataclass(frozen=True, kw_only=True)
class RandomOrder(_Composition):
    """Apply all of `transforms`, in a random order."""

    def _turns(self, uniform: Tensor) -> Tensor:
        return uniform.argsort(1)
