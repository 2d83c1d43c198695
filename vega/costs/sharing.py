"""Sharing time among steps, and among the models of a step."""

import heapq
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

# When not everything fits. A worse model costs less accuracy than a training that is much too short.
SEARCHES_PART = 1 / 3
MARGIN = 1.05  # that a claim adds to its forecast


@dataclass(frozen=True)
class Claim:
    least: float
    wanted: float  # infinite for a search that goes on as long as it may
    searches: bool = False

    def fits(self, seconds: float) -> bool:
        return seconds * MARGIN >= self.wanted


def divide(seconds: float, claims: Sequence[Claim]) -> list[float]:
    """Give each step its least. Of the rest, trainings get what they want, but leave the searches their part."""
    spare = max(0.0, seconds - sum(claim.least for claim in claims))
    more = {
        kind: {i: max(0.0, claim.wanted - claim.least) for i, claim in enumerate(claims) if claim.searches == kind}
        for kind in (True, False)
    }
    wanted = {kind: sum(wishes.values()) for kind, wishes in more.items()}
    part = SEARCHES_PART * seconds - sum(claim.least for claim in claims if claim.searches)
    searching = min(wanted[True], spare, max(0.0, part, spare - wanted[False]))
    extra = _spread(searching, more[True]) | _spread(spare - searching, more[False])
    return [claim.least + extra[index] for index, claim in enumerate(claims)]


def most_for_first(seconds: float, claims: Sequence[Claim], shares: Sequence[float]) -> float:
    """The running step may use what the others are not given. A search that outlasts its forecast keeps its part."""
    unclaimed = seconds - sum(shares[1:])
    if not claims[0].searches:
        return unclaimed
    searching = min(SEARCHES_PART * seconds, seconds - sum(claim.least for claim in claims if not claim.searches))
    later = sum(share for claim, share in zip(claims[1:], shares[1:], strict=True) if claim.searches)
    return max(unclaimed, searching - later)


def _spread(seconds: float, wishes: dict[int, float]) -> dict[int, float]:
    """In proportion to the wishes. Beside endless ones, each of the others has its wish, up to an equal part."""
    endless = [index for index, wish in wishes.items() if wish == math.inf]
    if not endless:
        scale = min(1.0, seconds / (sum(wishes.values()) or 1.0))
        return {index: wish * scale for index, wish in wishes.items()}
    given = {index: min(wish, seconds / len(wishes)) for index, wish in wishes.items() if wish < math.inf}
    return given | dict.fromkeys(endless, (seconds - sum(given.values())) / len(endless))


def makespan(jobs: Iterable[float], workers: int, busy: Sequence[float] = ()) -> float:
    """Return when the last job ends if each goes to the first free worker. `busy` are the jobs under way."""
    free_at = sorted([*busy, *[0.0] * (workers - len(busy))])
    for seconds in jobs:
        heapq.heapreplace(free_at, free_at[0] + seconds)
    return max(free_at)
