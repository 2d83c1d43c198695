"""Ranking many untrained networks by cheap scores, so that the best of them are tried first."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated

import numpy as np
from pydantic import Field

from vega.config.values import Count
from vega.errors import InputError, SettingError
from vega.report.records import Metrics
from vega.search.problem import SearchProblem
from vega.search.searcher import RandomSearcher
from vega.search.space import Sample

SIZE_SCORES = ("parameters", "macs")


@dataclass(frozen=True, kw_only=True)
class ScreenSettings:
    """With several scores in `by`, their ranks are added up. Without `keep`, a tenth is kept."""

    by: str | Annotated[list[str], Field(min_length=1)] = field(default_factory=lambda: ["naswot", "synflow"])
    candidates: Annotated[int, Field(ge=2, le=100_000)] = 200
    keep: Count | None = None

    def __post_init__(self) -> None:
        if (self.keep or 0) > self.candidates:
            raise SettingError("keep", f"is more than the {self.candidates} candidates")

    @property
    def names(self) -> list[str]:
        return [self.by] if isinstance(self.by, str) else self.by


@dataclass(frozen=True)
class Shortlist:
    samples: Sequence[Sample]  # best first
    screened: int
    seconds: float


def shortlist(
    settings: ScreenSettings,
    problem: SearchProblem,
    measure: Callable[[Sample, set[str]], Metrics | str],
    seconds: float,
) -> Shortlist:
    """`measure` gives a network's scores, or why it has none."""
    begun, drawer = time.monotonic(), RandomSearcher(replace(problem, initial=()))
    samples, scores, reason = list[Sample](), list[list[float]](), "the space has none within the quota"
    for number in range(settings.candidates):
        if len(samples) > 1 and time.monotonic() - begun > seconds:
            break
        if (sample := drawer.propose(problem.rng("screen", number))) is None:
            break
        drawer.adopt(number, sample)
        if isinstance(found := measure(sample, set(settings.names)), str):
            reason = found
        else:
            samples.append(sample)
            scores.append([found[name] for name in settings.names])
    if not samples:
        raise InputError(f"no network could be screened: {reason}")
    ranks = (-np.array(scores, float)).argsort(0, kind="stable").argsort(0).sum(1)
    best = ranks.argsort(kind="stable")[: settings.keep or -(-(number + 1) // 10)]
    return Shortlist([samples[index] for index in best], len(samples), time.monotonic() - begun)
