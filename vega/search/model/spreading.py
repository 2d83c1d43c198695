"""First trials that cover the space evenly, by kernel herding (Y. Chen, M. Welling and A. Smola, 2010).

A few plain random draws often tie two parameters together, and a model then blames the one for the other's effect.
"""

import numpy as np
from numpy.random import Generator

from vega.search.model.coding import Array, Coding

_CANDIDATES, _REFERENCES = 140, 60
_LIKENESS, _FALL = 0.5, 3.0


def evenest_first(coding: Coding, taken: Array, rng: Generator) -> Array:
    """Return random rows, led by those that make the taken ones most like a large random sample."""
    rows = coding.draw(_CANDIDATES, rng)
    points = coding.embed(rows)
    crowding = _likeness(coding, points, coding.embed(taken)).sum(1) / (len(taken) + 1)
    usual = _likeness(coding, points, coding.embed(coding.draw(_REFERENCES, rng))).mean(1)
    return rows[np.argsort(crowding - usual, kind="stable")]


def _likeness(coding: Coding, left: Array, right: Array) -> Array:
    """A product of one plus each parameter's likeness, so that being alike in any one or two of them counts."""
    product = np.ones((len(left), len(right)))
    for owner in range(coding.owners[-1] + 1):
        columns = coding.owners == owner
        distances = np.linalg.norm(left[:, None, columns] - right[None, :, columns], axis=2)
        product *= (1 + _LIKENESS * np.exp(-_FALL * distances)) / (1 + _LIKENESS)
    return product
