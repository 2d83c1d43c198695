import math
from collections import Counter
from random import Random

import pytest
from helpers import X, assert_obeys
from hypothesis import assume, given
from hypothesis import strategies as st

import vega
from vega.config.diagnostics import ConfigError, raising
from vega.config.node import Node
from vega.search.space_reader import SpaceReader


def space_of(*hyperparameters, **rest):
    with raising() as diagnostics:
        return SpaceReader(diagnostics).read(Node.of({"hyperparameters": hyperparameters, **rest}))


def parameter(type, range=None, key="p", **rest):
    return {"key": key, "type": type, "range": range, **rest}


def draws(entry, count=3000, **rest):
    space, rng = space_of(entry, **rest), Random(0)
    return [space.draw(rng)["p"] for _ in range(count)]


@pytest.mark.parametrize(
    ("entry", "values"),
    [
        (parameter("CATEGORY", ["a", "b", "c"]), ["a", "b", "c"]),
        (parameter("ordinal", [8, 16, 32]), [8, 16, 32]),
        (parameter("BOOL"), [False, True]),
        (parameter("INT", [2, 5]), [2, 3, 4, 5]),
        (parameter("INT", [2]), [0, 1, 2]),
    ],
)
def test_discrete_types_are_uniform_with_both_ends(entry, values):
    counts = Counter(draws(entry))
    assert sorted(counts) == values
    assert max(counts.values()) < 1.2 * min(counts.values())


def test_log_types():
    whole = Counter(draws(parameter("INT_EXP", [1, 4])))
    assert whole[4] / 3000 == pytest.approx(math.log(5 / 4) / math.log(5), abs=0.02)
    assert sum(value < 1e-2 for value in draws(parameter("FLOAT_EXP", [1e-4, 1]))) == pytest.approx(1500, abs=100)


def test_bit_and_list_types():
    assert {sum(bits) for bits in draws(parameter("BINARY_CODE", [10, 3]), 50)} == {3}
    assert sum(map(sum, draws(parameter("BINARY_CODE", [100]), 200))) / 20_000 == pytest.approx(0.875, abs=0.02)
    halves = Counter(map(sum, draws(parameter("HALF", [64]), 1000, prune_ratio=0.5)))
    assert halves == {32: pytest.approx(500, abs=60), 64: pytest.approx(500, abs=60)}
    assert set(map(sum, draws(parameter("HALF", [32]), 50))) == {32}
    assert set(map(tuple, draws(parameter("ADJACENCY_LIST", ["a", "b", "c"]), 50))) == {
        ("a", "b"),
        ("a", "c"),
        ("b", "c"),
    }
    assert all(
        len(pairs) == 2 for pairs in draws(parameter("CATEGORY", [1, 2, 3], generator="AdjacencyList", sample_num=2), 9)
    )
    assert len(set(map(tuple, draws(parameter("CATEGORY", [1, 2, 3], sample_num=2), 200)))) == 6


def test_grid_has_even_points_and_no_duplicates_from_inactive_children():
    assert [s["p"] for s in space_of(parameter("FLOAT_EXP", [1e-3, 1], slice=4)).grid()] == [0.001, 0.01, 0.1, 1]
    assert [s["p"] for s in space_of(parameter("INT", [0, 10], slice=3)).grid()] == [0, 5, 10]
    space = space_of(
        parameter("INT", [1, 2], "child"),
        parameter("CATEGORY", ["a", "b"]),
        condition=[{"key": "label", "child": "child", "parent": "p", "type": "EQUAL", "range": ["b"]}],
    )
    assert list(space.grid()) == [{"p": "a"}, {"p": "b", "child": 1}, {"p": "b", "child": 2}]


def test_a_huge_grid_is_refused_or_only_begun():
    axes = [parameter("INT", [0, 10**9], f"p{n}") for n in range(30)]
    with pytest.raises(ConfigError, match="more than 100,000 cells"):
        vega.optimize(lambda hps: 0, axes, algorithm="GridSearch")
    assert [t.hps["p29"] for t in vega.optimize(lambda hps: 0, axes, algorithm="GridSearch", trials=3).trials] == [
        0,
        1,
        2,
    ]
    with pytest.raises(ConfigError, match="give it a `slice`"):
        vega.optimize(lambda hps: 0, [X], algorithm="GridSearch")


def rule(child, parent, type, range):
    return {"child": child, "parent": parent, "type": type, "range": range}


A, B = parameter("CATEGORY", ["x", "y"], "a"), parameter("INT", [1, 3], "b")


@pytest.mark.parametrize(
    ("parameters", "rest", "message"),
    [
        ([A, A], {}, "already declared"),
        ([parameter("FLAOT", [0, 1])], {}, "did you mean 'FLOAT'"),
        ([parameter("INT", [0.5, 2])], {}, "not a whole number"),
        ([parameter("FLOAT", [0, 1, 2])], {}, "use ORDINAL"),
        ([parameter("FLOAT", [0, math.inf])], {}, "not a number that FLOAT can use"),
        ([A, B], {"condition": [rule("b", "c", "EQUAL", ["x"])]}, "'c' is not a hyperparameter"),
        ([A, B], {"condition": [rule("b", "a", "EQUAL", ["z"])]}, "'a' is never z"),
        ([A, B], {"condition": [rule("b", "a", "EQUAL", ["x", "y"])]}, "exactly one value"),
        ([A, B], {"condition": [rule("b", "a", "IN", ["x"]), rule("a", "b", "IN", [1, 2])]}, "cycle"),
        ([A], {"forbidden": [{"a": "x"}, {"a": "y"}]}, "leave next to nothing"),
    ],
)
def test_bad_spaces(parameters, rest, message):
    with pytest.raises(ConfigError, match=message):
        space_of(*parameters, **rest)


@st.composite
def sections(draw):
    parameters, conditions = [], []
    for key in "abcde"[: draw(st.integers(1, 5))]:
        kind = draw(st.sampled_from(["CATEGORY", "ORDINAL", "INT", "INT_EXP", "FLOAT", "FLOAT_EXP"]))
        number = st.floats(1e-12, 1e12) if "FLOAT" in kind else st.integers(1, 6)
        values = sorted(
            draw(st.lists(number, min_size=2, max_size=2 if "T" in kind[2:5] and kind != "CATEGORY" else 4))
        )
        for parent in draw(st.lists(st.sampled_from(parameters), max_size=2)) if parameters else []:
            type = draw(st.sampled_from(["EQUAL", "NOT_EQUAL", "IN"]))
            picked = sorted(draw(st.lists(st.sampled_from(parent["range"]), min_size=2, max_size=2)))
            conditions.append(rule(key, parent["key"], type, picked[:1] if type == "EQUAL" else picked))
        parameters.append(parameter(kind, values, key, slice=3))
    banned = st.lists(st.sampled_from(parameters), min_size=1, max_size=2)
    forbidden = [{p["key"]: draw(st.sampled_from(p["range"])) for p in ps} for ps in draw(st.lists(banned, max_size=2))]
    return {"hyperparameters": draw(st.permutations(parameters)), "condition": conditions, "forbidden": forbidden}


def readable_space(section):
    try:
        return space_of(*section["hyperparameters"], condition=section["condition"], forbidden=section["forbidden"])
    except ConfigError as error:
        assert "leave next to nothing" in str(error)  # noqa: PT017
        assume(False)


@given(sections(), st.integers(0, 99))
def test_every_sample_obeys_bounds_conditions_and_forbidden_combinations(section, seed):
    space, rng = readable_space(section), Random(seed)
    grid = list(space.grid())
    assert len({str(sorted(sample.items())) for sample in grid}) == len(grid)
    for sample in [*(space.draw(rng) for _ in range(10)), *grid, *space.probes()]:
        assert_obeys(sample, section)
