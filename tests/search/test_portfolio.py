"""The order of `PortfolioSearch`'s trials, where its time goes, and what it hands on."""

import dataclasses
from collections import Counter

import pytest
from helpers import step_problems

from vega import ClassFactory, ClassType
from vega.report.records import Status, TrialRecord
from vega.search import portfolio
from vega.search.portfolio import PortfolioSearch
from vega.search.space import Space
from vega.search.strategy import SearchProblem, TrialRequest

PROBLEM = SearchProblem(space=Space({}), objectives={"rmse": "min"})
LOSSES = {"LightGBM": 1.0, "CatBoost": 1.0, "RealMLP": 1.0, "TabM": 1.5, "LinearModel": 3.0}
SECONDS = {"LightGBM": 1.0, "CatBoost": 5.0, "RealMLP": 1.0, "TabM": 1.0, "LinearModel": 1.0}


def run(strategy, replayed=()):
    records = []
    while isinstance(request := strategy.ask() if len(records) >= len(replayed) else None, TrialRequest | None):
        if request is None:
            strategy.recall(request := TrialRequest(trial=len(records) + 1, hps=replayed[len(records)].hps))
        kind = request.hps["network.type"]
        result = {"performance": {"rmse": LOSSES[kind] + request.trial * 1e-6}, "seconds": SECONDS[kind]}
        records.append(TrialRecord(id=request.trial, status=Status.FINISHED, hps=request.hps, **result))
        strategy.tell(records[-1])
    return records


def test_after_the_portfolio_the_time_goes_to_learners_that_are_good_and_quick_and_a_resume_goes_on_alike():
    first, records = run(PortfolioSearch().strategy(PROBLEM)), run(PortfolioSearch(trials=80).strategy(PROBLEM))
    assert records[: len(first)] == first
    later = Counter(record.hps["network.type"] for record in records[len(first) :])
    assert later["LightGBM"] > 3 * later["CatBoost"] > 0
    assert later["TabM"] + later["LinearModel"] <= 2
    assert len({str(sorted(record.hps.items())) for record in records}) == 80
    assert run(PortfolioSearch(trials=80).strategy(PROBLEM), records[:30]) == records

    handed_on = PortfolioSearch().choose(records, PROBLEM.objectives, ())
    assert handed_on[0].id == 1
    assert set(Counter(record.hps["network.type"] for record in handed_on)) == set(LOSSES)
    assert len(handed_on) <= 20


def test_some_trials_keep_to_the_limits_and_some_try_a_skewed_target_as_it_is():
    records = run(PortfolioSearch(max_bytes=1000, skewed_target=True).strategy(PROBLEM))
    assert {record.hps.get("network.max_bytes") for record in records} >= {None, 500, 1000}
    assert {record.hps.get("network.loss") for record in records} == {None, "poisson"}


@pytest.mark.parametrize("learner", portfolio._CHOICES)
def test_the_search_knows_each_estimators_defaults(learner):
    defaults = {
        field.name: field.default for field in dataclasses.fields(ClassFactory.get_cls(ClassType.MODEL, learner))
    }
    for key, (default, values) in portfolio._CHOICES[learner].items():
        assert default == defaults[key] or defaults[key] is None
        assert {default, *(e.settings.get(key, default) for e in portfolio._PORTFOLIO if e.learner == learner)} <= {
            *values
        }


def test_a_model_or_a_space_of_the_users_is_refused():
    step = {"pipe_step": {"type": "SearchPipeStep"}, "search_algorithm": "PortfolioSearch", "dataset": "Digits"}
    assert step_problems(step) == ""
    assert "chooses the models itself" in step_problems(step | {"model": {"model_desc": {"type": "MLP"}}})
