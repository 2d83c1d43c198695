"""What a description computes, whatever its parts are called and in whichever order it adds them up."""

import hashlib
from typing import assert_never

from vega.networks.layers import (
    INPUT,
    Chain,
    Choice,
    Conv,
    Embedding,
    Gate,
    Graph,
    Layer,
    Linear,
    Norm,
    Residual,
    Sum,
    Weightless,
)

_Terms = tuple[str, ...]  # of a sum


def fingerprint(layer: Layer) -> str:
    learnt: list[str] = []  # tells two like layers with their own weights from one that is read twice
    return _digest(_apply(layer, (INPUT,), learnt), sorted(learnt))


def _apply(layer: Layer | None, terms: _Terms, learnt: list[str]) -> _Terms:
    match layer:
        case None:
            return terms
        case Chain():
            for _, inner in layer.layers:
                terms = _apply(inner, terms, learnt)
            return terms
        case Residual():
            return _apply(
                layer.after, _added(*(_apply(p, terms, learnt) for p in (layer.body, layer.shortcut))), learnt
            )
        case Sum():
            return _added(*(_apply(branch, terms, learnt) for _, branch in layer.branches))
        case Gate():
            return (_digest("gate", terms, _apply(layer.body, terms, learnt)),)
        case Choice():
            return (_digest(layer.key, [option and _apply(option, terms, learnt) for _, option in layer.options]),)
        case Graph():
            values = {INPUT: terms}
            for name, vertex in layer.vertices:
                inputs = [values[source] for source in vertex.inputs]
                joined = (_digest("side by side", sorted(inputs)),) if vertex.concatenates else _added(*inputs)
                values[name] = terms = _apply(vertex.layer, joined, learnt)
            return terms
    digest = _digest(layer, terms)
    if isinstance(layer, Conv | Linear | Norm | Embedding):
        learnt.append(digest)
    elif not isinstance(layer, Weightless):
        assert_never(layer)
    return (digest,)


def _added(*sums: _Terms) -> _Terms:
    terms = tuple(sorted(term for terms in sums for term in terms))
    return terms if len(terms) <= 16 else (_digest(terms),)  # through many shortcuts, the count would explode


def _digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=12).hexdigest()
