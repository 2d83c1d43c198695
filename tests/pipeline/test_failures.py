import json
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
from helpers import TASK, alive, lines, run, search, start, status, train, trials, vega_run, wait_until, write

import vega

WAYS = """
import ctypes
@trainer
def fit(trial):
    way = trial.hps["way"]
    print("trying", way)
    if way == "raise": raise ValueError("no good")
    if way == "segfault": ctypes.string_at(0)
    if way == "exit": sys.exit(3)
    if way == "abrupt": os._exit(0)
    if way == "memory": bytearray(2**60)
    if way == "killed": os.kill(os.getpid(), signal.SIGKILL)
    if way == "hang": sum(range(10**15))
    if way == "late nan":
        trial.report(0, score=1e9)
        trial.report(1, score=float("nan"))
    if way == "missing": return {"other": 1}
    if way == "text": return {"score": "good"}
    return {"score": float(way)}
"""
CAUSES = {
    "raise": "ValueError: no good",
    "segfault": "killed by SIGSEGV",
    "exit": "SystemExit: 3",
    "abrupt": "exited with status 0",
    "memory": "MemoryError",
    "killed": "probably out of memory",
    "hang": "ran past its limit of 2 seconds",
    "late nan": "score is nan in epoch 2",
    "missing": "gave no 'score', which is an objective; it gave: other",
    "text": "score is 'good'",
    "nan": "score is nan",
    "inf": "score is inf",
    "-inf": "score is -inf",
}


def ways(*values, direction="max", **trainer):
    return search(
        None, [{"key": "way", "type": "CATEGORY", "range": values}], "GridSearch", {"score": direction}, **trainer
    )


def test_every_way_to_fail_is_a_result_and_the_search_goes_on():
    write(WAYS, hpo=ways(*CAUSES, 0.7, 0.9, timeout=2))
    assert vega_run("--workers", "2").returncode == 0
    for trial, cause in zip(trials(), CAUSES.values(), strict=False):
        assert (trial["status"], cause in trial["error"]) == ("failed", True), trial
    raised, crashed = trials()[:2]
    assert 'plugin.py", line' in raised["traceback"]
    assert "in fit" in crashed["traceback"]
    assert status()["steps"][0]["best"] == [15]
    assert lines(TASK / "logs/hpo_worker_1.log") == ["trying raise"]
    assert json.loads((TASK / "output/reports.json").read_text())["hpo"][0]["status"] == "error"


@pytest.mark.parametrize(("direction", "best"), [("min", 0.7), ("max", 0.9)])
def test_what_is_not_finite_never_wins(direction, best):
    write(WAYS, hpo=ways(0.7, "nan", "inf", 0.9, "-inf", direction=direction))
    assert run().best_value == best


RAISES = "@trainer\ndef fit(trial): raise KeyError(f'trial {trial.id} lacks it')"


def test_a_step_without_success_fails_the_run_and_later_steps_do_not_start():
    write(RAISES, hpo=search(3), full=train())
    done = vega_run()
    assert done.returncode == 1
    assert "step 'hpo' failed: 0 of 3 succeeded. Trial 1 failed: KeyError" in done.stderr
    assert [step["status"] for step in status()["steps"]] == ["failed", "pending"]


def test_alike_failures_at_the_start_stop_the_search_and_are_shown_once():
    write(RAISES, hpo=search(500))
    done = vega_run()
    assert (done.returncode, len(trials()), (done.stdout + done.stderr).count("Traceback")) == (1, 5, 1)


def test_a_grid_whose_first_cells_share_a_bad_value_goes_on():
    step = ways("raise", 1)
    step["search_space"]["hyperparameters"].append({"key": "n", "type": "INT", "range": [1, 8]})
    write(WAYS, hpo=step)
    assert run().best.id == 9


def test_skip_trainer_error_off():
    write(WAYS, general={"skip_trainer_error": False}, hpo=ways(1, "raise", 2))
    with pytest.raises(vega.RunFailed, match="Trial 2 failed: ValueError"):
        run()
    assert len(trials()) == 2


def test_one_untrained_model_fails_the_run_but_the_others_are_kept():
    for number, way in enumerate(["raise", 1], start=1):
        Path(f"hps_{number}.json").write_text(json.dumps({"way": way}))
    write(WAYS, full=train("."))
    with pytest.raises(vega.RunFailed, match="1 of 2 succeeded"):
        run()
    assert (TASK / "output/full/performance_2.json").exists()


def test_every_kind_of_exit_frees_its_slot():
    write("@trainer\ndef fit(trial): return os._exit(1) if trial.id % 9 == 0 else 1", hpo=search(50))
    assert [trial.id for trial in run(workers=2).trials if trial.status != "finished"] == [9, 18, 27, 36, 45]


SLEEPERS = """
@trainer
def fit(trial):
    if Path("wake").exists():
        return 1
    children = [subprocess.Popen(["sleep", "300"], start_new_session=alone) for alone in {False, DETACH}]
    log("pids", os.getppid(), os.getpid(), *(child.pid for child in children))
    sum(range(10**15))  # holds the interpreter's lock, so no thread or handler of the worker can help
"""


@pytest.mark.parametrize(("number", "exit_status"), [(signal.SIGTERM, 143), (signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_no_process_outlives_the_driver(number, exit_status):
    write(f"DETACH = {sys.platform == 'linux'}" + SLEEPERS, hpo=search(3))
    driver = start("--workers", "2")
    wait_until(lambda: len(lines("pids")) == 2)
    assert (status()["status"], [trial["status"] for trial in trials()]) == ("running", ["running"] * 2)
    driver.send_signal(number)
    assert driver.wait() == exit_status
    wait_until(lambda: not alive(Path("pids").read_text().split()))
    assert (status()["status"], [trial["status"] for trial in trials()]) == ("interrupted", ["interrupted"] * 2)
    assert number == signal.SIGKILL or "vega-run pipeline.yml --workers 2 -t t --resume" in driver.stderr.read()
    Path("wake").touch()
    assert [trial.status for trial in run(resume=True).trials] == ["finished"] * 3


@pytest.mark.skipif(sys.platform != "linux", reason="rests on a feature of Linux")
def test_a_trials_children_die_even_if_driver_supervisor_and_worker_are_killed_at_once():
    write("DETACH = False" + SLEEPERS)
    driver = start()
    supervisor, worker, child = map(int, wait_until(lambda: lines("pids"))[0].split())
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in (driver.pid, worker, supervisor):
            os.kill(pid, number)
    driver.wait()
    wait_until(lambda: not alive([child]))


def test_a_timeout_ends_the_trials_children_and_a_run_leaves_none():
    write("DETACH = False" + SLEEPERS, general={"worker": {"timeout": 1}}, hpo=search(1))
    with pytest.raises(vega.RunFailed, match="timeout"):
        run()
    assert alive(Path("pids").read_text().split()) == []
    assert psutil.Process().children() == []


def test_a_worker_that_cannot_start_fails_the_step_without_blaming_a_trial():
    write("@trainer\ndef fit(trial): return 1\nif not once('imported'): raise OSError('no licence')")
    with pytest.raises(vega.RunFailed, match="a worker could not start: OSError: no licence"):
        run()
    assert [trial["status"] for trial in trials()] == ["interrupted"]
