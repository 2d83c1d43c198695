import json
import os
import pty
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from helpers import BIN, BOWL, ROOT, command, search, train, vega_run, write


@pytest.mark.parametrize("words", [["vega-run"], ["vega", "run"], ["vega"]])
def test_three_spellings_run_and_a_pipe_gets_plain_lines(words):
    write()
    done = command(*words, "pipeline.yml", "--task_id", "1.10", "--output", "out")
    assert done.returncode == 0
    assert done.stdout.isascii()
    assert "\x1b" not in done.stdout
    assert "[hpo] trial 3 finished" in done.stdout
    assert "out/1.10/output/hpo/hps_" in done.stdout


def test_status_json_keeps_the_contract():
    write(BOWL, hpo=search(2), full=train())
    vega_run()
    status = json.loads(command("vega", "status", "tasks/t", "--json").stdout)
    step = status["steps"][0]
    assert (status["status"], step["name"], step["status"]) == ("finished", "hpo", "finished")
    assert step["seconds"] > 0
    assert step["best"] == [min(step["trials"], key=lambda trial: trial["performance"]["loss"])["id"]]
    assert [(t["id"], t["status"], list(t["hps"]), t["desc"], t["epochs"], t["error"]) for t in step["trials"]] == [
        (number, "finished", ["x"], {}, 0, None) for number in (1, 2)
    ]
    assert "hpo: finished after" in command("vega", "status", "tasks/t").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["status", "."], "not a task folder"),
        (["check", "missing.yml"], "missing.yml: cannot read the file"),
        (["run", "pipeline.yml", "--resume"], "say which task"),
        (["run", "pipeline.yml", "--workers", "0"], "--workers: expected greater than or equal to 1"),
        (["run", "pipeline.yml", "--budget", "soon"], "is not a length of time"),
        (["list", "netwrk"], "did you mean 'network'"),
    ],
)
def test_bad_input_exits_2_without_a_traceback(arguments, message):
    write()
    done = command("vega", *arguments)
    assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (2, True, False), done.stderr


def test_check_json_is_only_json():
    write("print('noise')" + BOWL, hpo=search(epoch=1))
    done = command("vega", "check", "pipeline.yml", "--json")
    (problem,) = json.loads(done.stdout)["problems"]
    assert (done.returncode, problem["key"], problem["file"]) == (2, "hpo.trainer.epoch", "pipeline.yml")
    assert "epoch" in Path("pipeline.yml").read_text().splitlines()[problem["line"] - 1]


def test_list():
    listed = json.loads(command("vega", "list", "--json", "--plugin", ROOT / "examples/plugins/focal_loss.py").stdout)
    focal = next(entry for entry in listed["loss"] if entry["name"] == "FocalLoss")
    assert focal["options"] == [{"name": "gamma", "required": False, "default": 2.0}]
    assert listed["preprocessor"]
    assert not any(entry["options"] for entry in listed["preprocessor"])
    assert "base_channel=64" in command("vega", "list", "networks").stdout


def test_help_status_and_tuning_a_function_never_import_torch():
    write()
    Path("blocked/torch").mkdir(parents=True)
    Path("blocked/torch/__init__.py").write_text("raise SystemExit('torch was imported')")
    for arguments in (["--help"], ["pipeline.yml", "-t", "t"], ["status", "tasks/t"], ["check", "pipeline.yml"]):
        assert command("vega", *arguments, env=os.environ | {"PYTHONPATH": "blocked"}).returncode == 0
    imported_by_typer = command("python", "-c", "import sys, typer; print(*sys.modules)").stdout.split()
    for name in {"numpy", "rich"}.difference(imported_by_typer):  # an old typer imports rich itself
        Path(f"blocked/{name}.py").write_text(f"raise SystemExit('{name} was imported')")
    assert command("vega", "status", "tasks/t", env=os.environ | {"PYTHONPATH": "blocked"}).returncode == 0


def test_a_terminal_gets_live_progress_and_a_table_in_which_users_text_stays_text():
    code = "@trainer\ndef fit(trial):\n for e in trial.epochs: time.sleep(0.4); trial.report(e, loss=1)"
    write(code, hpo=search(1, [{"key": "x", "type": "CATEGORY", "range": ["[/red]\x1b]0;title"]}], epochs=3))
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    driver = subprocess.Popen([BIN / "vega-run", "pipeline.yml"], stdout=theirs, stderr=theirs, env=environment)
    os.close(theirs)
    shown = b""
    with suppress(OSError):
        while chunk := os.read(ours, 4096):
            shown += chunk
    os.close(ours)
    assert driver.wait() == 0
    assert all(part in shown.decode() for part in ("/3 epochs", "╭", "Best of hpo", "x=[/red]\\x1b]0;title"))


def test_a_closed_pipe_does_not_stop_a_run():
    write(hpo=search(50))
    subprocess.run(f"'{BIN}/vega-run' pipeline.yml -t t | true", shell=True, check=True)
    assert json.loads(command("vega", "status", "tasks/t", "--json").stdout)["status"] == "finished"
