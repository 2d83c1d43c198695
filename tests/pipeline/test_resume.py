import json
import os
import shutil
import signal
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
import torch
from helpers import (
    BIN,
    BOWL,
    TASK,
    digits,
    digits_search,
    lines,
    needs,
    results,
    run,
    search,
    start,
    status,
    train,
    vega_run,
    wait_until,
    write,
    write_idx,
)

import vega
from vega.config.diagnostics import Diagnostics
from vega.config.quota import Quota
from vega.pipeline.check import check_steps
from vega.pipeline.load import load_pipeline
from vega.pipeline.options import Options
from vega.pipeline.resume_signature import report_changes, signature_of_step
from vega.storage.files import is_local

COUNTED = """
@trainer
def fit(trial, scale: float = 1):
    log("ran", trial.config.pipe_step.type[0], trial.id)
    if Path(f"fail-{trial.id}").exists():
        raise ValueError("for now")
    return {"loss": scale * (trial.hps["x"] - 1) ** 2}
"""
STATEFUL = """
@trainer
def fit(trial):
    state = trial.dir / "state"
    total = random.random()
    if state.exists():
        total = float(state.read_text())
    for epoch in trial.epochs:
        log("ran", trial.id, epoch)
        total += trial.hps["x"] * random.random()
        state.write_text("torn")
        moment("writing", trial, epoch)
        state.write_text(repr(total))
        moment("saved", trial, epoch)
        trial.report(epoch, loss=total)
        moment("reported", trial, epoch)
    return {"last": epoch, "total": total}

def moment(name, trial, epoch):
    victim, _, when = os.environ.get("CRASH", "").partition(" ")
    if when == f"{name} {epoch}" and trial.id == 3 and once("crashed"):
        kill_driver() if victim == "driver" else os.kill(os.getpid(), signal.SIGKILL)
"""


def files(folder=TASK):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def ran_since(count):
    return lines("ran")[count:]


@pytest.mark.parametrize(
    ("crash", "repeated"),
    [("driver writing 0", "3 0"), ("driver saved 1", "3 1"), ("driver reported 1", None), ("driver reported 2", "3 2"),
     ("worker writing 2", "3 2")],
)  # fmt: skip
def test_a_function_trainer_resumes_exactly_from_a_kill_at_any_point(crash, repeated, monkeypatch):
    write(STATEFUL, general={"seed": 7}, hpo=search(5, epochs=3))
    run("unbroken")
    unbroken = lines("ran")
    monkeypatch.setenv("CRASH", crash)
    assert start().wait() == (-9 if "driver" in crash else 0)
    run(resume=True)
    assert results() == results("tasks/unbroken")
    assert ran_since(len(unbroken)) == sorted(unbroken + ([repeated] if repeated else []))
    assert list(TASK.rglob(".state")) == []


@pytest.mark.parametrize(("loop", "epochs"), [("(n + 1 for n in trial.epochs)", 5), ("range(len(done), 5)", None)])
def test_a_function_that_counts_epochs_its_own_way_resumes_too(loop, epochs):
    code = f"""
    @trainer
    def fit(trial):
        state = trial.dir / "state"
        done = state.read_text().split() if state.exists() else []
        for number, epoch in enumerate({loop}):
            log("ran", epoch), log(state, epoch)
            trial.report(epoch=epoch, loss=1)
            if number == 2 and once("crashed"):
                kill_driver()
    """
    write(code, hpo=search(1, epochs=epochs))
    assert start().wait() == -9
    run(resume=True)
    assert lines("ran") == lines(TASK / "workers/hpo/1/state") == sorted(set(lines("ran")))
    assert len(lines("ran")) == 5


@pytest.mark.slow
def test_search_then_train_on_the_digits_resumes_bit_for_bit(monkeypatch):
    code = """
    @ClassFactory.register(ClassType.CALLBACK)
    class Crash(vega.Callback):
        def before_train_step(self, index, logs=None):
            if index == 1 and self.epoch == 1 and os.environ.get("CRASH") and once(self.trainer.step_name):
                kill_driver(signal.SIGKILL if self.trainer.step_name == "nas" else signal.SIGTERM)
        def before_epoch(self, epoch, logs=None):
            self.epoch = epoch
            log("ran", epoch)
    """
    settings = {"epochs": 3, "max_train_steps": 4, "lr_scheduler": "OneCycleLR", "callbacks": "Crash", "mixup": True}
    space = [{"key": "network.dropout", "type": "FLOAT", "range": [0.1, 0.5]}]
    write(code, nas=digits_search(space, **settings), full=digits(**settings))
    unbroken = run("unbroken")
    monkeypatch.setenv("CRASH", "1")
    assert [start().wait(), start("--resume").wait()] == [-9, 143]
    resumed = run(resume=True)
    assert results() == results("tasks/unbroken")
    assert "".join(ran_since(9)) == "0112" + "012" + "0112"
    torch.testing.assert_close(torch.load(resumed.best.weights), torch.load(unbroken.best.weights), rtol=0, atol=0)


@pytest.mark.usefixtures("inline")
def test_more_trials_extend_a_task_and_a_later_step_reruns_only_for_a_new_input():
    def ordered(count):
        step = search(count, [{"key": "x", "type": "ORDINAL", "range": [3, 2, 4, 1]}], "GridSearch")
        write(COUNTED, hpo=step, full=train())
        before = len(lines("ran"))
        return run(resume=True).best.id, ran_since(before)

    assert ordered(2) == (2, ["S 1", "S 2", "T 2"])
    assert ordered(2) == (2, [])
    assert ordered(3) == (2, ["S 3"])
    assert ordered(4) == (4, ["S 4", "T 4"])
    assert sorted(path.name for path in (TASK / "output/hpo").glob("hps*")) == ["hps_4.json"]
    assert (TASK / "earlier/1/output/full/performance_2.json").exists()
    with pytest.raises(vega.ConfigError, match="trials: is 1, but 4 trials have run already"):
        ordered(1)


@pytest.mark.usefixtures("inline")
def test_a_random_search_stopped_halfway_and_extended_equals_a_whole_one():
    write(BOWL, hpo=search(5))
    run(seed=7)
    write(BOWL, hpo=search(10), added=train())
    run(resume=True), run("whole", seed=7)
    assert results() == results("tasks/whole")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"overrides": {"hpo.trainer.scale": 2}}, "hpo.trainer.scale: was not set when step 'hpo' ran, and is now 2"),
        ({"overrides": {"hpo.search_space.hyperparameters.0.range": [0, 1]}}, "search_space.hyperparameters: was"),
        ({"overrides": {"full.trainer.epochs": 2}}, "--from-step full"),
        ({"overrides": {"pipeline": ["hpo"]}}, "step 'full' has run, but is no longer listed"),
        ({"task_id": "typo", "from_step": "full"}, "no such task"),
        ({"seed": 4}, "the task ran with seed 0, not 4"),
        ({"from_step": "ful"}, "did you mean 'full'"),
        ({"resume": False}, "exists already; add --resume"),
    ],
)
@pytest.mark.usefixtures("inline")
def test_any_other_change_is_refused_and_changes_nothing(change, message):
    write(COUNTED, hpo=search(), full=train())
    run()
    before = files()
    with pytest.raises(vega.InputError, match=message):
        run(**{"resume": True} | change)
    assert files() == before


def test_changes_that_alter_no_result_are_free():
    write(COUNTED, hpo=search(scale=2))
    run()
    write(f"# a comment\n{COUNTED}\ndef unrelated(): pass", hpo=search(scale="2", type="FIT", timeout=50))
    run(resume=True, workers=2)
    assert len(lines("ran")) == 3


@pytest.mark.usefixtures("inline")
def test_from_step_reruns_with_a_changed_file_and_keeps_the_earlier_results():
    write(COUNTED, hpo=search(), full=train())
    first = run()
    second = run(from_step="full", overrides={"full.trainer.scale": 10})
    assert ran_since(4) == [f"T {first.best.id}"]
    assert second.best_value == pytest.approx(10 * first.best_value)
    kept = TASK / f"earlier/1/output/full/performance_{first.best.id}.json"
    assert json.loads(kept.read_text()) == first.best.performance


@pytest.mark.usefixtures("inline")
def test_a_crash_while_files_are_set_aside_is_made_good(monkeypatch):
    write(COUNTED, hpo=search(), full=train())
    run()
    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", lambda *paths: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            run(from_step="hpo")
    assert [step["status"] for step in status()["steps"]] == ["pending"] * 2
    run(resume=True)
    assert len(lines("ran")) == 8
    assert len(list(TASK.glob("earlier/1/workers/*/*"))) == 4


def test_retry_failed():
    Path("fail-2").touch()
    write(COUNTED, hpo=search())
    run()
    Path("fail-2").unlink()
    run(resume=True)
    assert ran_since(3) == []
    run(retry_failed=True), run("unbroken")
    assert (ran_since(3)[:2], results()) == (["S 2", "S 1"], results("tasks/unbroken"))


@pytest.mark.usefixtures("inline")
def test_a_step_without_results_may_be_fixed_freely():
    write(COUNTED, hpo=search(), full=train(scale=float("inf")))
    with pytest.raises(vega.RunFailed):
        run()
    write(COUNTED, hpo=search(), full=train())
    assert run(resume=True).best.performance
    assert len(lines("ran")) == 5


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [("plugin.py", "POWER = 2", "POWER = 3"), ("tools.py", "abs(x)", "-x"), ("late.py", "1", "2")],
)
@pytest.mark.slow
def test_changed_code_is_noticed(file, old, new):
    Path("tools.py").write_text("def size(x):\n from late import ONE\n return abs(x) * ONE")
    Path("late.py").write_text("ONE = 1")
    write("from tools import size\nPOWER = 2\n@trainer\ndef fit(trial): return size(trial.hps['x']) ** POWER")
    assert vega_run().returncode == 0
    Path(file).write_text(Path(file).read_text().replace(old, new))
    refused = vega_run("--resume")
    assert (refused.returncode, "the code of the trainer fit has changed" in refused.stderr) == (2, True)
    assert [vega_run("--resume", "--accept-code-changes").returncode, vega_run("--resume").returncode] == [0, 0]


@pytest.mark.usefixtures("inline")
def test_changed_data_is_noticed_but_moved_data_is_not_a_change():
    write_idx("here")
    write("", full=digits(dataset={"type": "Mnist", "common": {"data_path": "here"}}, with_train=False))
    run()
    Path("here").rename("there")
    moved = {"full.dataset.common.data_path": "there"}
    run(resume=True, overrides=moved)
    write_idx("there", seed=1)
    with pytest.raises(vega.ConfigError, match="its train data has changed"):
        run(resume=True, overrides=moved)


@pytest.mark.slow
def test_a_second_driver_is_refused_and_a_copy_of_the_task_resumes_elsewhere():
    code = """
    @trainer
    def fit(trial):
        log("ran", trial.id)
        while trial.id == 2 and not Path("go").exists():
            time.sleep(0.02)
        return trial.id
    """
    write(code, hpo=search(3), full=train("{local_base_path}/output/hpo"))
    driver = start()
    wait_until(lambda: lines("ran") == ["1", "2"])
    second = vega_run("--resume")
    assert (second.returncode, "running in another process" in second.stderr) == (2, True)
    driver.kill(), driver.wait()
    shutil.move(TASK, "else where é#?%")
    Path("go").touch()
    assert run("t2", resume=True, output="fresh").best.id == 1
    shutil.copytree("else where é#?%", "é ?#%20/moved")
    run("moved", output="é ?#%20", resume=True)
    assert results("é ?#%20/moved") == results("fresh/t2")


def test_a_folder_that_is_not_a_task_is_left_alone():
    write()
    (TASK / "output").mkdir(parents=True)
    (TASK / "output/thesis.txt").touch()
    with pytest.raises(vega.InputError, match=r"no records\.sqlite"):
        run(resume=True)
    assert len(files()) == 1


@pytest.mark.usefixtures("inline")
def test_a_newer_format_is_refused():
    write()
    run()
    with closing(sqlite3.connect(TASK / "records.sqlite")) as connection:
        connection.execute("PRAGMA user_version = 99")
    for attempt in (status, lambda: run(resume=True)):
        with pytest.raises(vega.InputError, match="format 99 by a newer vega-nas"):
            attempt()


def in_mount_namespace(script):
    needs(shutil.which("unshare") and not subprocess.call(["unshare", "-rm", "true"]), "mount namespaces")
    environment = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"}
    return subprocess.run(
        ["unshare", "-rm", "sh", "-ec", script], capture_output=True, text=True, env=environment, timeout=200
    )


FILLS = """
def moment(name, trial, epoch):
    if os.environ.get("FILL") == f"{name} {epoch}" and trial.id == 3 and once("filled"):
        subprocess.run("cat /dev/zero > disk/ballast", shell=True, stderr=subprocess.DEVNULL)
"""


@pytest.mark.parametrize("when", ["writing 1", "saved 1", "reported 2"])
@pytest.mark.slow
def test_a_full_disk_stops_the_run_and_loses_nothing(when):
    write(STATEFUL + FILLS, hpo=search(5, epochs=3), full=train(epochs=2))
    run("unbroken")
    done = in_mount_namespace(f"""
        mkdir disk; mount -t tmpfs -o size=4m small disk
        FILL='{when}' vega-run pipeline.yml -t t --output disk || echo "exit $?"
        rm disk/ballast
        vega-run pipeline.yml -t t --output disk --resume
        cp -r disk/t tasks/t""")
    assert ("exit 1" in done.stdout, "is full; nothing is lost" in done.stderr, done.returncode) == (True, True, 0), (
        done.stderr
    )
    assert results() == results("tasks/unbroken")


@pytest.mark.slow
def test_a_task_on_a_network_file_system():
    """sshfs talks to a real SFTP server over a pipe, so no port is opened."""
    server = Path("/usr/lib/openssh/sftp-server")
    needs(shutil.which("sshfs") and server.exists() and Path("/dev/fuse").exists(), "sshfs and an SFTP server")
    write(STATEFUL, hpo=search(5, epochs=3), full=train(epochs=2))
    run("unbroken")
    Path("serve").write_text(f"#!/bin/sh\nexec {server}\n")
    Path("serve").chmod(0o755)
    done = in_mount_namespace("""
        mkdir disk remote; sshfs -o ssh_command="$PWD/serve" here:"$PWD/remote" disk; trap 'umount -l disk' EXIT
        CRASH='driver saved 1' vega-run pipeline.yml -t t --output disk || ls -A remote/t > after-crash
        vega status disk/t
        vega-run pipeline.yml -t t --output disk --resume""")
    assert done.returncode == 0, done.stderr
    assert "records.sqlite" in lines("after-crash")
    assert "records.sqlite-wal" not in lines("after-crash")
    assert results("remote/t") == results("tasks/unbroken")


@pytest.mark.usefixtures("inline")
def test_shared_storage_gets_no_write_ahead_log(monkeypatch):
    assert not is_local(Path("/proc"))
    monkeypatch.setattr("vega.report.store.is_local", lambda path: False)
    write("@trainer\ndef fit(trial): return len([*Path().rglob('*-wal')]) + len(vega.ReportServer().all_records)")
    assert [trial.performance["loss"] for trial in run().trials] == [1, 2, 3]


@pytest.mark.usefixtures("inline")
def test_a_setting_is_free_to_change_only_in_its_own_place():
    code = "@trainer\ndef fit(trial, params: dict): return 1"
    write(code, hpo=search(1, params={"timeout": 1}, timeout=50))
    run()
    assert run(resume=True, overrides={"hpo.trainer.timeout": 60}).best_value == 1
    with pytest.raises(vega.ConfigError, match=r"params\.timeout: was 1"):
        run(resume=True, overrides={"hpo.trainer.params.timeout": 2})


def test_a_step_does_not_go_on_with_another_back_end():
    diagnostics = Diagnostics()
    (step,) = check_steps(load_pipeline(write("", train=digits()), Options(), diagnostics), diagnostics, False)
    now = signature_of_step(step, Quota())
    report_changes(step, now | {"engines": ["mindspore"]}, now, diagnostics, False)
    assert now["engines"] == ["torch"]
    assert "general.backend has changed" in str(diagnostics.problems[0])
