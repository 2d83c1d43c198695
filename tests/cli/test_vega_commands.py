"""Vega's flags and further commands."""

import csv
import json
import os
import subprocess
from pathlib import Path

import pytest
from helpers import BIN, TASK, alive, command, digits, lines, run, search, start, wait_until, write, write_images
from hosts import listeners, two_hosts

from vega.cli.vegas_commands import split_flags
from vega.config.diagnostics import Diagnostics
from vega.pipeline.load import load_pipeline
from vega.pipeline.options import Options

FILE = {
    "general": {"parallel_search": True},
    "pipeline": ["first", "second", "tasks", "tune"],
    "first": {"pipe_step": "TrainPipeStep", "dataset": {"type": "Mnist", "val": {"batch_size": 9}}},
    "second": {"pipe_step": "TrainPipeStep", "dataset": {"ref": "first.dataset"}, "trainer": {"epochs": 50}},
    "tasks": {"pipe_step": {"type": "MultiTaskPipeStep", "tasks": ["a"]}, "a": {"dataset": "Mnist"}},
    "tune": {"pipe_step": "SearchPipeStep", "trainer": "fit"},
    "benchmark": {"second": {"trainer": {"epochs": 600}}},
}


def loaded(flags):
    rest, options = split_flags(flags.split())
    pipeline = load_pipeline(FILE, Options(**options), diagnostics := Diagnostics())
    return rest, pipeline.general, {step.name: step.section.plain() for step in pipeline.steps}, diagnostics.problems


def test_flags_beat_the_file_and_set_keys_that_it_lacks():
    rest, general, steps, found = loaded(
        "-es 2 --batch_size=4 -dt Digits -b m -ps false -pt true -mi h -sv a b p.yml -m -f"
    )
    assert (rest, found) == (["p.yml"], [])
    assert (general.backend, general.parallel_search, general.parallel_fully_train) == ("m", False, True)
    assert general.cluster.hosts == ["h", "a", "b"]
    for step in (steps["first"], steps["second"], steps["tasks"]["a"]):
        assert (step["trainer"]["epochs"], step["dataset"]["type"], step["dataset"]["val"]) == (
            2,
            "Digits",
            {"batch_size": 4},
        )
    assert steps["tune"] == {"pipe_step": "SearchPipeStep", "trainer": {"type": "fit", "epochs": 2}}
    assert loaded("-d CPU -dp=x -t a")[0] == ["--device_target", "CPU", "--data_dir=x", "-t", "a"]
    assert [loaded(f"-s {name}")[2]["second"]["trainer"]["epochs"] for name in ("example", "benchmark")] == [50, 600]
    assert "does not support" in str(loaded("-s")[3][0])


@pytest.mark.parametrize(
    ("flags", "said"), [("-es", "-es: needs a value"), ("-es x", "-es"), ("-bs 4", "no step has a")]
)
def test_a_bad_flag_is_named(flags, said):
    write()
    done = command("vega", "pipeline.yml", *flags.split())
    assert (done.returncode, said in done.stderr, Path("tasks").exists()) == (2, True, False)


SLEEPER = """
@trainer
def fit(trial):
    if trial.id == 2 and once(trial.dir.parents[2].name + "-slept"):
        log("pids", os.getpid())
        time.sleep(100)
    trial.report(0, loss=1)
"""


@pytest.mark.parametrize("how", ["name", "force"])
@pytest.mark.slow
def test_a_running_task_is_listed_followed_and_stopped_and_no_other_process_is(how, tmp_path):
    write(SLEEPER, hpo=search())
    name = f"{how}-{os.getpid()}"  # vega-kill sees the tasks of tests that run beside this one
    with start(task_id=name) as driver, subprocess.Popen(["sleep", "100"]) as bystander:
        try:
            wait_until(lambda: lines("pids"))
            listed = {"pid": driver.pid, "task_id": name, "task_dir": str(tmp_path / "tasks" / name)}
            assert listed in json.loads(command("vega-process", "-j").stdout)
            progress = json.loads(command("vega-progress", "-t", name, "-r", "tasks").stdout)
            (step,) = progress["steps"]
            assert (progress["status"], step["models"], step["finished_models"]) == ("running", 3, 1)
            assert (step["finished_epochs"], step["num_epochs"]) == (1, 3)
            assert command("vega-kill", "-p", bystander.pid).returncode == 2
            assert command("vega-kill", *(["-t", name] if how == "name" else ["-f", "-p", driver.pid])).returncode == 0
            assert (driver.wait(), bystander.poll()) == (143 if how == "name" else -9, None)
        finally:
            driver.kill()
            bystander.kill()
    wait_until(lambda: not alive(lines("pids")))
    assert json.loads(command("vega-progress", "-t", name).stdout)["status"] == "stopped"
    assert len(run(name, resume=True).trials) == 3


@pytest.mark.usefixtures("inline")
def test_inference_gives_class_numbers_also_from_vegas_own_files():
    write_images("images")
    data = {"type": "ClassificationDataset", "data_path": "images", "batch_size": 8}
    data["transforms"] = [{"type": "Resize", "size": [16, 20]}]
    write("", train=digits(dataset=data, epochs=4, optimizer={"params": {"lr": 0.01}}))
    run()
    desc, weights = TASK / "output/train/desc_1.json", TASK / "output/train/model_1.pth"

    def classes(desc):
        done = command("vega-inference", "-c", desc, "-m", weights, "-dp", "images/red", "-df", "classification")
        assert done.returncode == 0, done.stderr
        return [number for _, number in csv.reader(lines("result.csv"))], "only scaled" in done.stderr

    assert classes(desc) == (["2"] * 20, False)
    bare = json.loads(desc.read_text())
    del bare["fitted_to"]
    Path("vegas.json").write_text(json.dumps(bare | {"num_classes": 3}))
    assert classes("vegas.json") == (["2"] * 20, True)


@pytest.mark.slow
@pytest.mark.lengthy
def test_a_cluster_is_verified_host_by_host():
    with two_hosts() as (first, second):

        def verify(*flags):
            words = first.command(BIN / "vega-verify-cluster", "-m", "10.77.0.1", *flags, cwd=Path.cwd())
            done = subprocess.run(words, capture_output=True, text=True, timeout=200)
            return done.returncode, done.stdout + done.stderr

        second.let_in(first)
        with listeners(first.pid) as listened:
            assert verify("-s", "host2") == (0, "host2 is ready\n")
        assert listened == {("10.77.0.1", 8786)}
        assert verify("-m", "0.0.0.0", "-s", "host2")[0] == 2
        status, said = verify("-s", "10.77.0.2", "10.77.0.9", "-n", Path.cwd())
        assert (status, "10.77.0.2 does not share" in said, "10.77.0.9 cannot be reached" in said) == (1, True, True)
        assert verify("-s", "a;b")[0] == verify("-m", "10.77.0.8", "-s", "host2")[0] == 2
