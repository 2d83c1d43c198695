"""A user's own training script as a trainer."""

import csv
import json
import textwrap
from pathlib import Path

import pytest
from helpers import TASK, X, alive, lines, problems, run, search, trials, write

import vega
from vega.testing import TrainerContract

HEADER = "import json, os, subprocess, sys, time\nfrom pathlib import Path\nimport vega\nagent = vega.TrialAgent()\n"
COUNTING = """
total = float(Path("state").read_text()) if agent.start_epoch else agent.seed
for epoch in range(agent.epochs):
    total += agent.hps.get("x", 1)
    Path("state").write_text(str(total))
    agent.update(performance={"loss": total - agent.seed, "epoch": agent.start_epoch + epoch})
"""


def script(code, **trainer):
    Path("my train.py").write_text(HEADER + f"HOME = Path({str(Path.cwd())!r})\n" + textwrap.dedent(code))
    return {"type": "ScriptRunner", "script": "my train.py", **trainer}


class TestScriptRunner(TrainerContract):
    objective = "loss"

    @pytest.fixture(autouse=True)
    def _written(self, _isolated):
        self.step = {"trainer": script(COUNTING)}


def test_arguments_stay_text_and_sampled_ones_are_forwarded():
    params = {"name": "a b; $(touch ran) 'q'", "sizes": [1, 2], "flag": True, "unset": None}
    code = """
        import numpy
        (HOME / "seen").write_text(json.dumps([sys.argv[1:], os.getcwd(), agent.worker_id, agent.hps]))
        agent.request("update_record", performance={"loss": numpy.float32(0.5)})
        assert agent.get_record()["performance"] == {"loss": 0.5}
    """
    rate = {"key": "trainer.params.rate", "type": "CATEGORY", "range": [0.25]}
    write("", hpo=search(1, [rate], **script(code, params=params, epochs=3)))
    assert run().best_value == 0.5
    arguments, folder, number, hps = json.loads(Path("seen").read_text())
    assert arguments == [f"--name={params['name']}", "--sizes=[1, 2]", "--flag=True", "--rate=0.25"]
    assert (folder, number) == (str(TASK.absolute() / "workers/hpo/1"), 1)
    assert hps == {"trainer": {"params": {"rate": 0.25}, "epochs": 3}}
    assert not list(Path().rglob("ran")) + list(TASK.rglob(".trial"))


@pytest.mark.parametrize("each_epoch", [True, False])
def test_halving_gives_each_rung_its_length_however_often_the_script_reports(each_epoch):
    code = f"""
        print(agent.worker_id, agent.start_epoch, agent.hps.trainer.epochs, file=(HOME / "rungs").open("a"), flush=True)
        for _ in range(agent.epochs if {each_epoch} else 1):
            agent.update(performance={{"loss": agent.worker_id}})
    """
    step = search(3, **script(code, epochs=3))
    step["search_algorithm"]["scheduler"] = "SuccessiveHalving"
    write("", hpo=step)
    run()
    assert lines("rungs") == ["1 0 1", "2 0 1", "3 0 1", "1 1 2"]
    assert [(t["status"], t["epochs"]) for t in trials()] == [("finished", 3), ("stopped", 1), ("stopped", 1)]


@pytest.mark.slow
def test_failures_time_outs_and_early_stops_are_as_any_trials_and_leave_no_process():
    code = """
        child = subprocess.Popen(["sleep", "100"], stderr=subprocess.DEVNULL)
        print(os.getpid(), child.pid, file=(HOME / "pids").open("a"), flush=True)
        if agent.worker_id == 2:
            raise ValueError("no such layer")
        if agent.worker_id == 3:
            time.sleep(100)
        for _ in range(agent.epochs):
            agent.update(performance={"loss": agent.worker_id})
    """
    step = search(4, **script(code, epochs=3, timeout=3))
    step["search_algorithm"]["scheduler"] = "EarlyStopping"
    write("", hpo=step)
    run()
    assert [trial["status"] for trial in trials()] == ["finished", "failed", "failed", "stopped"]
    assert trials()[1]["error"].startswith("my train.py ended with status 1: ValueError: no such layer")
    assert not alive(Path("pids").read_text().split())


@pytest.mark.slow
def test_a_changed_script_is_noticed_and_may_be_accepted():
    write("", hpo=search(2, **script("sys.exit(3) if agent.worker_id == 2 else agent.update({'loss': 1})")))
    assert "status 3" in run().trials[1].error
    script(COUNTING)
    with pytest.raises(vega.ConfigError, match="the code of the script has changed"):
        run(retry_failed=True)
    assert run(retry_failed=True, accept_code_changes=True).trials[1].status == "finished"


def test_a_sweep_runs_a_script_that_knows_nothing_of_us_with_staged_data_and_a_backup():
    Path("data").mkdir()
    Path("data/rows").write_text("7")
    Path("train.py").write_text(
        "import sys, pathlib\nmodel, data = sorted((a.split('=')[1] for a in sys.argv[1:]), key=len)\n"
        "pathlib.Path('model.ckpt').write_text(model + pathlib.Path(data).read_text())"
    )
    step = {
        "pipe_step": {"type": "SweepPipeStep", "matrix": {"trainer.params.model": ["a", "b"]}},
        "dataset": {"data_path": Path("data").absolute().as_uri()},
        "trainer": {"type": "ScriptRunner", "script": "./train.py", "params": {"data": "{data_path}/rows"}},
    }
    write("", {"task": {"backup_base_path": "backup"}}, sweep=step)
    run()
    assert [row["status"] for row in csv.DictReader(lines(TASK / "output/sweep/sweep.csv"))] == ["finished"] * 2
    for root in (TASK, Path("backup/t")):
        assert [path.read_text() for path in sorted(root.glob("workers/sweep/*/model.ckpt"))] == ["a7", "b7"]


def test_mistakes_are_found_before_step_one():
    write("", hpo=search(1, [X], type="ScriptRunner", script="gone.py", params={"data": "{data_path}"}))
    assert not problems()
    found = "\n".join(problems(reads_data=True))
    assert "there is no file" in found
    assert "stands for dataset.data_path" in found
    with pytest.raises(vega.InputError, match="ScriptRunner has started"):
        vega.TrialAgent()


def test_a_script_may_report_twice_an_epoch_and_its_children_end_with_it():
    code = """
        import psutil
        earlier = filter(psutil.pid_exists, map(int, (HOME / "pids").read_text().split()))
        assert all(psutil.Process(pid).status() == "zombie" for pid in earlier)
        (HOME / "pids").write_text(str(subprocess.Popen(["sleep", "100"]).pid))
        for epoch in range(agent.epochs):
            agent.update(performance={"train_loss": epoch})
            agent.update(performance={"loss": 10 + epoch}, desc={"type": "Mine"})
    """
    Path("pids").touch()
    write("", hpo=search(2, **script(code, epochs=2)))
    assert [(trial.status, trial.desc) for trial in run().trials] == [("finished", {"type": "Mine"})] * 2
    with vega.ReportServer(TASK) as reports:
        assert reports.epochs("hpo", 1) == [{"epoch": n, "train_loss": n, "loss": 10 + n} for n in range(2)]
