"""A metric's direction is known or asked for, and a history says what really ran."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from helpers import TASK, X, digits, lines, performance, problems, run, search, step_problems, train, write

import vega
from vega.config.node import nest
from vega.pipeline.optimize import simulate

SPACE = [{"key": "x", "type": "CATEGORY", "range": [2, 1, 3]}]
REPORTS_X = """
@trainer
def fit(trial, name):
    return {name: trial.hps["x"]}
"""


def direction_of(name):
    """Return what a search makes of a bare name: the direction, or else its message."""
    try:
        result = simulate(
            lambda job, epoch: (1, {name: job.hps["x"]}), SPACE, {"type": "GridSearch", "objective_keys": name}
        )
    except vega.InputError as error:
        return str(error)
    return {1: "min", 3: "max"}[result.best_hps["x"]]


def test_usual_names_go_their_usual_way():
    lower = """logloss mape error_rate loss_val perplexity val/loss ValLoss top1_error dice_loss RMSE cross_entropy
        brier_score latency_ms reconstruction_loss weight_bits"""
    higher = "accuracy val_acc accuracy_top5 f1 f1_macro r2score R2 mAP mIoU roc_auc recall@10 score top_5 worst_recall"
    expected = dict.fromkeys(lower.split(), "min") | dict.fromkeys(higher.split(), "max")
    assert {name: direction_of(name) for name in expected} == expected


@pytest.mark.parametrize(
    "name", ["value", "wobble", "neg_log_loss", "error_reduction", "time_to_accuracy", "accuracy_drop", "anomaly_score"]
)
def test_any_other_name_is_asked_about(name):
    assert f"write objective_keys: {{{name}: min}} or {{{name}: max}}" in direction_of(name)


def test_a_metric_that_declares_no_direction_goes_by_its_name_or_is_asked_about():
    for name in ("mape", "wobble"):
        vega.ClassFactory.register(vega.ClassType.METRIC)(type(name, (vega.MetricBase,), {}))
    assert "whether a lower or a higher 'wobble' is better" in step_problems(digits(metric="wobble"))
    assert "set trainer.perfs_cmp_mode" in step_problems(digits(metric=["accuracy", "wobble"], perfs_cmp_key="wobble"))
    assert step_problems(digits(metric="wobble", perfs_cmp_mode="min"), digits(metric="wobble", desc=None)) == ""
    assert step_problems(digits(metric="mape")) == ""


def test_the_best_epoch_of_an_undeclared_error_is_its_lowest():
    values = iter([2.0, 1.0, 3.0])

    @vega.ClassFactory.register(vega.ClassType.METRIC)
    class Mape(vega.MetricBase):
        def __call__(self, output, target):
            self.value = self.value or next(values, 9.0)

        def reset(self):
            self.value = None

        def summary(self):
            return self.value

    assert performance(digits(metric="Mape", epochs=3, max_train_steps=1))["Mape"] == 1.0


def test_a_target_needs_a_direction_too():
    write(general={"quota": {"target": {"type": "wobble", "value": 1}}})
    assert "add `mode: min` or `mode: max`" in problems()[0]
    write(general={"quota": {"target": {"type": "wobble", "value": 1, "mode": "min"}}})
    assert problems() == []


@pytest.mark.usefixtures("inline")
def test_a_sweep_of_a_function_hands_on_its_best_cell_first():
    sweep = {
        "pipe_step": {"type": "SweepPipeStep", "matrix": {"x": [2, 1, 3]}},
        "trainer": {"type": "fit", "name": "mape"},
    }
    write(REPORTS_X, sweep=sweep)
    assert [model.hps["x"] for model in run().models] == [1, 2, 3]


@pytest.mark.usefixtures("inline")
def test_a_stored_task_goes_on_in_the_direction_in_which_it_began():
    write(REPORTS_X, hpo=search(2, SPACE, "GridSearch", "logloss", name="logloss"))
    run()
    with closing(sqlite3.connect(TASK / "records.sqlite")) as records, records:
        record = json.loads(records.execute("SELECT record FROM steps").fetchone()[0])
        records.execute("UPDATE steps SET record = ?", [json.dumps(record | {"objectives": {"logloss": "max"}})])
    write(REPORTS_X, hpo=search(3, SPACE, "GridSearch", "logloss", name="logloss"))
    assert run(resume=True).best_value == 3
    assert "began with 'logloss' being maximized" in (TASK / "logs/pipeline.log").read_text()
    assert run(from_step="hpo").best_value == 1


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        ({"scheduler": "SuccessiveHalving"}, "algorithm.scheduler: acts on epochs"),
        ("AshaHpo", "AshaHpo shares out epochs"),
        ({"screen": True}, "algorithm.screen: works on networks"),
    ],
)
def test_optimize_refuses_what_it_cannot_honour(algorithm, message):
    with pytest.raises(vega.InputError, match=message):
        vega.optimize(lambda hps: hps["x"], [X], algorithm=algorithm, trials=2)


def test_optimize_follows_the_objectives_of_its_algorithm():
    algorithm = {"type": "GridSearch", "objective_keys": "accuracy", "scheduler": "FullLength"}
    assert vega.optimize(lambda hps: hps["x"], SPACE, algorithm=algorithm).best_hps == {"x": 3}
    with pytest.raises(vega.InputError, match="direction or objective_keys"):
        vega.optimize(lambda hps: hps["x"], SPACE, algorithm=algorithm, direction="min")


@pytest.mark.parametrize("failing_round", [1, 2])
@pytest.mark.usefixtures("inline")
def test_a_member_that_is_tried_again_has_the_history_that_it_ran(failing_round):
    code = f"""
    @trainer
    def fit(trial):
        state = trial.dir / "ran.json"
        ran = json.loads(state.read_text()) if state.exists() else []
        for epoch in trial.epochs:
            if epoch == {failing_round} and ran[-1] != trial.hps["x"] and once("failed"):
                log("failed", trial.id)
                raise MemoryError
            state.write_text(json.dumps(ran := [*ran, trial.hps["x"]]))
            trial.report(epoch, loss=trial.hps["x"] ** 2)
        return {{"ran": json.dumps(ran)}}
    """
    step = search(4, epochs=3)
    step["search_algorithm"]["scheduler"] = "Population"
    write(code, hpo=step)
    run()
    members = {trial.id: trial for trial in run(resume=True, retry_failed=True).trials}
    for member in members.values():
        history = [values["x"] for values in member.hps["trainer.all_configs"].values()]
        assert history == json.loads(member.performance["ran"])
    assert "cloned_from" not in members[int(lines("failed")[0])].extras


@pytest.mark.usefixtures("inline")
def test_a_final_training_that_is_tried_again_keeps_the_schedule_that_it_was_given():
    code = """
    @trainer
    def fit(trial):
        return {"loss": 1 / (not once("failed"))}
    """
    schedule = {"0": {"x": 1}, "1": {"x": 2}}
    Path("models").mkdir()
    Path("models/hps_1.json").write_text(json.dumps({"x": 2, "trainer": {"all_configs": schedule}}))
    write(code, final=train("models"))
    with pytest.raises(vega.RunFailed):
        run()
    assert nest(run(resume=True, retry_failed=True).best_hps)["trainer"]["all_configs"] == schedule
