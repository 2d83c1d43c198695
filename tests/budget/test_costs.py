"""The arithmetic behind forecasts and budgets."""

import math
from dataclasses import replace
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vega.budget.cost_model import CostModel, Observation
from vega.budget.sharing import Demand, divide, most_for_first
from vega.budget.timekeepers import makespan
from vega.config.limits import parse_duration
from vega.errors import InputError
from vega.trainer.timing import Timing, Workload


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 90),
        ("45s", 45),
        ("30m", 1800),
        ("1.5H", 5400),
        ("1h30m", 5400),
        (" 2 days 1 min", 172860),
        ("1:30:05", 5405),
    ],
)
def test_lengths_of_time(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "0", "-5m", "soon", "5 parsecs", "1,5h", "1:30", "1h30", "nan", "9" * 400])
def test_what_is_no_length_of_time_is_refused(text):
    with pytest.raises(InputError, match="write"):
        parse_duration(text)


def network(width, batch):
    sizes = {"layers": 10, "parameters": 90 * width**2, "macs": 9000 * width**2, "activations": 4000 * width}
    return Workload(train_batches=6400 // batch, train_items=6400, **sizes)


def true_seconds(work):
    return work.train_batches * 2e-3 + work.train_items * (work.macs * 3e-11 + work.activations * 2e-9)


def test_a_few_noisy_timings_predict_other_sizes_and_batches():
    rng, model = Random(0), CostModel()
    seen = [network(*pair) for pair in ((4, 16), (48, 128), (4, 128), (16, 32), (32, 16), (8, 64))]
    model.fit([Observation({}, work, Timing(train=true_seconds(work) * rng.gauss(1, 0.03))) for work in seen])
    for work in (network(width, batch) for width in (6, 12, 24, 40) for batch in (16, 64)):
        assert model.predict({}, work).train == pytest.approx(true_seconds(work), rel=0.12)


def test_a_functions_cost_follows_the_hyperparameters_that_matter():
    rng, model = Random(1), CostModel()

    def cost(hps):
        return hps["size"] ** 2 * (3 if hps["kind"] == "slow" else 1)

    samples = [
        {"size": rng.uniform(1, 10), "kind": rng.choice(["slow", "a", "b"]), "lr": rng.random()} for _ in range(30)
    ]
    model.fit([Observation(hps, Workload(), Timing(train=cost(hps) * rng.gauss(1, 0.03))) for hps in samples[:12]])
    assert [model.predict(hps, Workload()).train for hps in samples] == pytest.approx(
        list(map(cost, samples)), rel=0.15
    )


def test_a_later_step_follows_what_an_earlier_one_learns():
    search, small, large = CostModel(), network(4, 64), network(32, 64)
    search.fit([Observation({}, work, Timing(train=true_seconds(work))) for work in (small, network(12, 64), large)])
    train = CostModel(search)
    train.fit([Observation({}, small, Timing(train=true_seconds(small) / 2))])
    assert train.predict({}, large).train == pytest.approx(true_seconds(large) / 2, rel=0.05)
    search.pace = 3
    assert train.predict({}, large).train == pytest.approx(true_seconds(large) * 1.5, rel=0.05)


DEMANDS = st.builds(
    lambda least, more, searches: Demand(least, least + more, searches),
    st.floats(0, 50),
    st.floats(0, 1e4) | st.just(math.inf),
    st.booleans(),
)


@given(st.lists(DEMANDS, min_size=1, max_size=5), st.floats(0, 1e4))
def test_shares_fit_the_budget_and_lie_between_least_and_wanted(demands, spare):
    seconds = sum(demand.least for demand in demands) + spare
    shares = divide(seconds, demands)
    assert sum(shares) == pytest.approx(min(seconds, sum(demand.wanted for demand in demands)), abs=1e-6)
    assert all(demand.least <= share <= demand.wanted + 1e-6 for demand, share in zip(demands, shares, strict=True))


def test_a_training_is_reserved_first_but_leaves_a_search_its_third():
    assert divide(90, [Demand(1, math.inf, True), Demand(1, 20)]) == pytest.approx([70, 20])
    assert divide(90, [Demand(1, math.inf, True), Demand(1, 900)]) == pytest.approx([30, 60])
    assert makespan([4, 1, 1, 1], 2, busy=[2]) == 5


def test_a_search_that_outlasts_its_forecast_may_go_on_for_a_third_but_leaves_the_others_their_least():
    def most(*demands):
        return most_for_first(300, demands, divide(300, demands))

    search = Demand(5, 50, searches=True)
    assert most(search, Demand(10, 1000)) == pytest.approx(100)
    assert most(search, Demand(10, 60)) == pytest.approx(240)
    assert most(search, Demand(230, 1000)) == pytest.approx(70)
    assert most(search, Demand(5, 30, searches=True), Demand(10, 1000)) == pytest.approx(70)
    assert most(Demand(10, 1000), search) == pytest.approx(250)


def test_trainings_whose_first_epochs_do_not_fit_are_cut_in_proportion():
    demands = [Demand(400, 4000), Demand(400, 500)]
    assert most_for_first(300, demands, divide(300, demands)) == pytest.approx(150)


def test_frozen_first_layers_are_forecast_without_a_backward_pass():
    whole = Workload(train_batches=10, train_items=320, macs=10**9)
    model = CostModel()
    model.fit([Observation({}, whole, Timing(train=30.0))])
    assert model.predict({}, replace(whole, frozen_part=1.0)).train == pytest.approx(10.0, rel=0.01)
