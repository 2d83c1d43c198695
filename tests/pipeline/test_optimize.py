"""`vega.optimize` and `vega.Study`."""

import math
from pathlib import Path

import pytest

import vega

SPACE = {"x": vega.Float(-5, 5)}


def descent(hps):
    for epoch in range(9):
        yield (hps["x"] - 1) ** 2 + 1 / (epoch + 1)


def outline(result):
    return [(trial.hps, trial.status, trial.epochs, trial.performance) for trial in result.trials]


def test_a_dict_of_distributions():
    space = {
        "rate": vega.Float(1e-6, 1, log=True),
        "share": vega.Float(0.1, 0.3, step=0.1),
        "width": vega.Int(16, 64, step=16),
        "depth": vega.Int(1, 3),
        "kind": vega.Choice(["a", None]),
        "fixed": 7,
    }
    trials = vega.optimize(lambda hps: 0, space, algorithm="RandomSearch", trials=60).trials
    drawn = {key: {trial.hps[key] for trial in trials} for key in space}
    assert 15 < sum(rate < 1e-3 for rate in drawn.pop("rate")) < 45
    assert list(drawn.values()) == [{0.1, 0.2, 0.3}, {16, 32, 48, 64}, {1, 2, 3}, {"a", None}, {7}]


@pytest.mark.parametrize(
    ("objective", "options", "message"),
    [
        (descent, {}, "needs `epochs`"),
        (descent, {"epochs": 0}, "`epochs` must be a whole number above 0"),
        (descent, {"epochs": 9, "algorithm": "PBTHpo"}, "needs a `task_id`"),
        (abs, {"space": SPACE | {"y": [1, 2]}}, r"'y': write vega.Choice\(\[1, 2\]\)"),
        (abs, {"space": {"x": vega.Float(0, 1, step=0)}}, "`step` must be above 0"),
        (abs, {"resume": True}, "say which task"),
        (3, {}, "must be a function"),
    ],
)
def test_mistakes(objective, options, message):
    with pytest.raises(vega.InputError, match=message):
        vega.optimize(objective, **{"space": SPACE} | options)


def test_yielding_reporting_and_ask_and_tell_give_one_search_with_early_stopping():
    def reporting(hps, trial):
        for epoch, loss in enumerate(descent(hps)):
            trial.report(epoch, loss)

    result = vega.optimize(descent, SPACE, epochs=9, trials=12, initial=[{"x": 3}])
    assert result.trials[0].hps == {"x": 3}
    assert sum(trial.epochs for trial in result.trials) < 0.8 * 9 * 12
    assert result.best_value == pytest.approx(1 / 9, abs=0.1)
    assert outline(vega.optimize(reporting, SPACE, epochs=9, trials=12, initial=[{"x": 3}])) == outline(result)
    study = vega.Study(SPACE, epochs=9, initial=[{"x": 3}])
    for _ in range(12):
        trial = study.ask()
        for epoch, loss in enumerate(descent(trial.hps)):
            if study.report(trial, epoch, loss):
                break
        study.tell(trial)
    assert outline(study.result) == outline(result)
    assert not list(Path().iterdir())


def test_the_code_after_a_generators_loop_runs_and_one_that_is_too_long_fails():
    def objective(hps):
        yield from (3, 1, 2)
        return {"after": 1}

    assert vega.optimize(objective, SPACE, epochs=3, trials=1).best.performance == {"value": 1, "after": 1}
    with pytest.raises(vega.RunFailed, match="yields more than 2 times"):
        vega.optimize(objective, SPACE, epochs=2, trials=1)


def test_a_paused_generator_catches_up():
    result = vega.optimize(descent, SPACE, epochs=9, trials=9, algorithm={"scheduler": "SuccessiveHalving"})
    assert result.best_value == (result.best_hps["x"] - 1) ** 2 + 1 / 9


def test_constraints():
    result = vega.optimize(lambda hps: {"value": hps["x"], "size": -hps["x"]}, SPACE, constraints="size < 2", trials=15)
    assert -2 < result.best_value < -1


def test_a_study_takes_results_in_any_order_and_failures_and_then_more_trials():
    study = vega.Study({"n": vega.Int(1, 6)}, direction="max")
    first, second, third = (study.ask() for _ in range(3))
    with pytest.raises(vega.InputError, match="still open"):
        study.optimize(abs)
    with pytest.raises(vega.InputError, match="no result for 'value'"):
        study.tell(first, other=1)
    study.tell(third, 0.5)
    study.tell(first, ValueError("no luck"))
    study.tell(second.id, math.nan)
    with pytest.raises(vega.InputError, match="trial 3 is not open"):
        study.tell(third, 1)
    assert [trial.status for trial in study.result.trials] == ["failed", "failed", "finished"]
    assert len(study.optimize(lambda hps: hps["n"], trials=2).trials) == 5
    study.tell(last := study.ask(), 100)
    assert (study.ask(), study.result.best_hps) == (None, last.hps)
    assert sorted(trial.hps["n"] for trial in study.result.trials) == [1, 2, 3, 4, 5, 6]


def test_a_finished_search_in_a_task_folder_goes_on_as_if_it_had_been_longer():
    options = {"epochs": 9, "task_id": "t", "quiet": True}
    assert len(vega.optimize(descent, SPACE, trials=4, **options).trials) == 4
    longer = vega.optimize(descent, SPACE, trials=8, resume=True, **options)
    assert outline(longer) == outline(vega.optimize(descent, SPACE, trials=8, epochs=9))
    assert Path("tasks/t/report.html").exists()


def test_a_summary_keeps_users_text_as_text():
    html = vega.optimize(lambda hps: 1, {"<b>": vega.Choice(["<script>"])})._repr_html_()
    assert "<th>&lt;b&gt;</th>" in html
    assert "<td>&lt;script&gt;</td>" in html
