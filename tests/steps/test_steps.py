import csv
import json
from pathlib import Path

import pytest
import torch
from helpers import (
    BOWL,
    TASK,
    X,
    command,
    digits,
    digits_search,
    lines,
    problems,
    run,
    search,
    status,
    train,
    trials,
    vega_run,
    write,
)

import vega
from vega.report.models import best_first

ECHO = """
@trainer
def fit(trial):
    return {"loss": trial.hps["x"] ** 2, "size": -trial.hps["x"], "epochs": trial.total_epochs}
"""


def grid(*values, key="x", **options):
    return search(None, [{"key": key, "type": "ORDINAL", "range": list(values)}], "GridSearch", **options)


@pytest.mark.slow
def test_search_then_train_on_the_digits_in_vegas_layout():
    space = [
        {"key": "network.widths", "type": "ORDINAL", "range": [4, 6]},
        {"key": "trainer.optimizer.params.lr", "type": "ORDINAL", "range": [0.01]},
        {"key": "trainer.epochs", "type": "ORDINAL", "range": [2]},
    ]
    first = digits_search(space, dataset={"type": "Digits", "common": {"train_portion": 0.1}})
    last = {"pipe_step": "FullyTrainPipeStep", "dataset": {"ref": "nas.dataset", "common": {"train_portion": 1.0}}}
    write("", nas=first, full=last | {"trainer": {"epochs": 3, "optimizer": {"params": {"lr": 9}}}})
    result = run()
    (winner,), (final,) = result.steps["nas"].models, result.models

    assert [step["samples"] for step in status()["steps"]] == [
        {"train": 143, "val": 1294},
        {"train": 1293, "val": 144, "test": 360},
    ]
    assert (final.id, final.desc, trials(1)[0]["epochs"]) == (winner.id, winner.desc, 3)
    assert "test_accuracy" not in winner.performance
    assert final.performance["test_accuracy"] > 0.9  # which the step's own rate of 9 would never reach
    output, number = TASK / "output/nas", winner.id
    names = [
        f"desc_{number}.json",
        f"hps_{number}.json",
        f"model_{number}.pth",
        "output.csv",
        f"performance_{number}.json",
    ]
    assert sorted(path.name for path in output.iterdir()) == names
    assert json.loads((output / names[1]).read_text()) == {
        "trainer": {"optimizer": {"params": {"lr": 0.01}}, "epochs": 2}
    }
    assert list(TASK.glob("workers/nas/*/*.pth")) == []
    assert len(list(TASK.glob("workers/nas/*/*.json"))) == 6
    reports = json.loads((TASK / "output/reports.json").read_text())
    assert [(s["step_name"], s["status"], s["num_epochs"]) for s in reports["_steps_"]] == [
        ("nas", "finished", 4),
        ("full", "finished", 3),
    ]
    assert Path(reports["nas"][number - 1]["weights_file"]) == winner.weights

    inputs = torch.linspace(-1, 1, 64).view(1, 1, 8, 8)
    code = "import vega, torch; print(vega.load_model('tasks/t')(torch.linspace(-1, 1, 64).view(1, 1, 8, 8)).tolist())"
    assert json.loads(command("python", "-c", code).stdout) == vega.load_model(final.weights)(inputs).tolist()

    # The same folder serves another task.
    write("", again=digits() | {"pipe_step": {"type": "BenchmarkPipeStep", "models_folder": "tasks/t/output/full"}})
    assert run("other").best.performance["test_accuracy"] == final.performance["test_accuracy"]


@pytest.mark.slow
def test_a_model_that_raises_in_the_train_step_fails_the_run_and_shows_no_search_score():
    code = """
    import torch
    @ClassFactory.register(ClassType.LOSS)
    def broken(output, target):
        if output.requires_grad:
            output.register_hook(lambda gradient: 1 / 0)
        return output.sum()
    """
    space = [{"key": "network.widths", "type": "ORDINAL", "range": [4]}]
    write(code, nas=digits_search(space, max_train_steps=1), full=digits(loss="broken"))
    done = vega_run()
    assert done.returncode == 1
    assert "step 'full' failed: 0 of 1 succeeded. Trial 1 failed: ZeroDivisionError" in done.stderr
    assert (status()["status"], status()["steps"][1]["best"], trials(1)[0]["performance"]) == ("failed", [], {})


@pytest.mark.usefixtures("inline")
def test_each_step_gets_the_models_of_the_one_it_names():
    folder = "{local_base_path}/output/nas1"
    write(ECHO, nas1=grid(3, 1), nas2=grid(2, 5), usual=train(epochs=4), named=train(folder))
    result = run()
    assert [(m.id, m.hps, m.performance["epochs"]) for m in result.steps["usual"].models] == [(1, {"x": 2}, 4)]
    assert [(m.id, m.hps) for m in result.steps["named"].models] == [(2, {"x": 1})]


@pytest.mark.usefixtures("inline")
def test_several_objectives_give_a_front_and_all_of_it_is_trained():
    write(ECHO, hpo=grid(-1, 2, 0, 1, -3, objectives=["loss", "size"]), full=train())
    result = run(overrides={"hpo.search_algorithm.objective_keys": {"loss": "min", "size": "min"}})
    assert [model.hps["x"] for model in result.steps["hpo"].models] == [0, 1, 2]
    assert [model.id for model in result.models] == [3, 4, 2]

    with vega.ReportServer(TASK) as reports:
        assert [record.worker_id for record in reports.get_pareto_front_records("hpo")] == [3, 4, 2]
        assert [record.worker_id for record in reports.get_pareto_front_records("hpo", selected_key=[1, 5])] == [1]
        record = reports.get_record("hpo", 2)
        assert (record.rewards, record.original_rewards, record.objectives) == (
            [-4, 2],
            [4, -2],
            {"loss": "MIN", "size": "MIN"},
        )
        assert (len(reports.all_records), reports.get_last_record().step_name) == (8, "full")
        assert reports.print_best("hpo")[0] == {"worker_id": 3, "performance": {"loss": 0, "size": 0, "epochs": 1}}
    assert [r.hps for r in vega.ReportServer.load_records_from_model_folder(TASK / "output/hpo")] == [
        {"x": 2},
        {"x": 0},
        {"x": 1},
    ]


@pytest.mark.usefixtures("inline")
def test_a_second_search_goes_on_from_the_first_ones_network():
    first = grid(8, key="network.width") | {"model": {"model_desc": {"type": "Any"}}}
    first["search_space"]["hyperparameters"].append({"key": "rate", "type": "ORDINAL", "range": [3]})
    write("@trainer\ndef fit(trial): return 1", nas=first, hpo=grid(2, key="network.depth"))
    best = run().best
    assert (best.desc, best.hps) == ({"type": "Any", "width": 8, "depth": 2}, {"rate": 3, "network.depth": 2})


@pytest.mark.usefixtures("inline")
def test_files_named_by_a_step_are_read_when_it_starts():
    code = "@trainer\ndef fit(trial, rate: float = 0): return {'loss': rate}"
    first = grid(3, 2, key="trainer.rate") | {"model": {"model_desc_file": "./net.json"}}
    folder = "{local_base_path}/output/nas"
    second = search(1, hps_file=folder) | {"model": {"models_folder": folder}}
    Path("net.json").write_bytes('{"type": "Any"}'.encode("utf-16"))
    write(code, nas=first, hpo=second)
    result = run()
    assert (result.best.desc, result.best_value) == ({"type": "Any"}, 2)


STEPS = """
@ClassFactory.register(ClassType.PIPE_STEP)
class Mine(vega.PipeStep):
    def __init__(self, keep: int = -1):
        super().__init__()
        self.keep = keep

    def do(self):
        log("seen", self.name, [m.id for m in self.inputs], len(vega.ReportServer().get_step_records("hpo")))
        if self.keep == 9:
            Path(self.task.step_path, "hps_7.json").write_text('{"x": 6}')
        elif self.keep == 8:
            Path(self.task.step_path, f"model_{self.inputs[0].id}.pth").write_text("pruned")
        elif self.keep >= 0:
            return self.inputs[: self.keep]
"""


@pytest.mark.parametrize(("keep", "handed"), [(-1, [(2, {"x": 1})]), (9, [(7, {"x": 6})])])
@pytest.mark.usefixtures("inline")
def test_a_users_step_passes_on_its_input_or_what_it_wrote(keep, handed):
    write(ECHO + STEPS, hpo=grid(3, 1), mine={"pipe_step": {"type": "Mine", "keep": keep}}, full=train())
    assert [(model.id, model.hps) for model in run().models] == handed
    assert lines("seen") == ["mine [2] 2"]


@pytest.mark.usefixtures("inline")
def test_weights_that_a_users_step_writes_are_handed_on():
    write(ECHO + STEPS, hpo=grid(3, 1), mine={"pipe_step": {"type": "Mine", "keep": 8}})
    assert run().best.weights.read_text() == "pruned"


@pytest.mark.usefixtures("inline")
def test_a_folders_models_come_best_first_and_a_trials_folder_is_not_a_steps():
    for number, accuracy in ((1, 0.2), (2, 0.9)):
        Path(f"desc_{number}.json").write_text(json.dumps({"type": f"Net{number}"}))
        Path(f"performance_{number}.json").write_text(json.dumps({"accuracy": accuracy}))
    write(ECHO, hpo=grid(1) | {"pipe_step": {"type": "SearchPipeStep", "models_folder": "."}})
    assert run().best.desc == {"type": "Net2"}
    write(ECHO, hpo=grid(1), full=train("{local_base_path}/workers/hpo/1"))
    assert "models come from {local_base_path}/output/hpo" in problems()[0]


@pytest.mark.usefixtures("inline")
def test_an_empty_hand_over_fails_naming_both_steps():
    write(ECHO + STEPS, hpo=grid(1), mine={"pipe_step": {"type": "Mine", "keep": 0}}, full=train())
    with pytest.raises(vega.RunFailed, match="step 'mine' handed no models to step 'full'"):
        run()
    Path("empty").mkdir()
    write(ECHO, full=train("empty"))
    assert "empty holds no desc_N.json" in problems()[0]


@pytest.mark.usefixtures("inline")
def test_a_function_that_reports_epochs_is_judged_by_its_best():
    write(
        "@trainer\ndef fit(trial):\n for e in trial.epochs: trial.report(e, loss=abs(e - 1), at=e)",
        hpo=search(1, epochs=3),
    )
    assert run().best.performance == {"loss": 0, "at": 1}
    assert [row["loss"] for row in vega.ReportServer(TASK).epochs("hpo", 1)] == [1, 0, 1]


@pytest.mark.usefixtures("inline")
def test_a_registered_search_space():
    code = """
@ClassFactory.register(ClassType.SEARCHSPACE)
class Around:
    @classmethod
    def get_space(cls, desc):
        return {"hyperparameters": [{"key": "x", "type": "INT", "range": [desc.centre - 1, desc.centre + 1]}]}
"""
    write(BOWL + code, hpo=grid() | {"search_space": {"type": "Around", "centre": 5}})
    assert [trial.hps["x"] for trial in run().trials] == [4, 5, 6]


@pytest.mark.usefixtures("inline")
def test_cells_cannot_become_formulas():
    write("@trainer\ndef fit(trial): return {'loss': -1, '=cmd()': '@x'}", hpo=grid("=1+1\n@A1", key="network.name"))
    run()
    with (TASK / "output/hpo/output.csv").open(newline="") as file:
        _, row = csv.reader(file)
    assert [cell[0] for cell in row] == ["1", "{", "{"]
    assert json.loads(row[2]) == {"name": "=1+1\n@A1"}


def test_optimize_keeps_no_files_and_leaves_the_callers_randomness_alone():
    import random

    random.seed(3)
    result = vega.optimize(
        lambda hps: -((hps["x"] - 1) ** 2) + random.random() * 1e-9, [X], trials=200, direction="max"
    )
    assert random.random() == random.Random(3).random()
    assert result.best_hps["x"] == pytest.approx(1, abs=0.1)
    assert result.best_value == max(trial.performance["value"] for trial in result.trials)
    assert (result.task_dir, list(Path().iterdir())) == (None, [])


@pytest.mark.usefixtures("inline")
def test_a_folders_models_keep_the_order_in_which_they_were_published():
    step = grid(1, 2, 3, objectives={"size": "min"})
    step["search_algorithm"]["hand_on"] = 3
    write(ECHO, hpo=step)
    run()
    assert [model.hps["x"] for model in best_first(TASK / "output/hpo")] == [3, 2, 1]
