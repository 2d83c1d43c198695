"""Searches on a real Ray cluster, which is kept off the network."""

import json
import subprocess
from pathlib import Path

import pytest
from helpers import BIN, TASK, X, digits, digits_search, needs, results, run, search, status, trials, wait_until, write
from hosts import RAY, assert_only_loopback, offline, run_offline, two_hosts

import vega

pytestmark = pytest.mark.slow
CODE = """
import socket
from helper import score

@trainer
def fit(trial):
    state = trial.dir / "epochs"
    assert trial.epochs.start == (int(state.read_text()) if state.exists() else 0)
    for epoch in trial.epochs:
        time.sleep(trial.config.trainer.pause)
        state.write_text(str(epoch + 1))
        print("epoch", epoch)
        trial.report(epoch, loss=score(trial.hps["x"], epoch), host=socket.gethostname())
"""


@pytest.fixture(autouse=True)
def _helper(monkeypatch):
    needs(RAY, "Ray")
    monkeypatch.setenv("RAY_AUTH_TOKEN", "only-for-this-test")
    Path("helper.py").write_text("def score(x, epoch):\n    return x**2 + 1 / (epoch + 1)")


def code(pause):
    return CODE.replace("trial.config.trainer.pause", str(pause))


def launch(*flags):
    return run_offline(BIN / "vega-run", "pipeline.yml", *flags)


def test_a_local_cluster_gives_the_results_of_local_workers():
    halving = search(9, epochs=9)
    halving["search_algorithm"] |= {"type": "PBTHpo", "trials": 4, "policy": {"each_epochs": 1, "total_rungs": 3}}
    nets = digits_search([{"key": "network.widths", "type": "INT", "range": [2, 9]}], max_train_steps=3)
    slow = search(2, [X | {"type": "CATEGORY", "range": [0, 600]}], type="stall", timeout=3)
    stall = "@trainer\ndef stall(trial):\n    time.sleep(trial.hps['x'])\n    return 1\n"
    taught = digits(distill={"teacher": "{local_base_path}/output/nets"})
    anywhere = code(0).replace("socket.gethostname()", "'any'")  # the namespace has a name of its own
    write(anywhere + stall, {"parallel_fully_train": True}, slow=slow, pbt=halving, nets=nets, train=taught)
    run("local")
    # Ray reads some of its settings on import, which a script may do before we are called.
    script = "import ray, vega_nas_launcher; vega_nas_launcher.run()"
    done = run_offline(BIN / "python", "-c", script, "pipeline.yml", "-t", "t", "--set=general.cluster=local")
    assert done.returncode == 0, done.stdout + done.stderr
    assert_only_loopback(done.listened)
    assert done.stdout.count("of the Ray cluster") == 4
    assert results() == results("tasks/local")
    assert "epoch 2" in (TASK / "logs/pbt_worker_1.log").read_text()
    assert vega.load_model(TASK).fc.weight.equal(vega.load_model("tasks/local").fc.weight)


@pytest.mark.lengthy
def test_a_search_on_it_is_forecast():
    write(code(0.05), {"cluster": "local"}, hpo=search(200, epochs=20))
    command = offline(BIN / "vega", "estimate", "pipeline.yml", "--json", "--probe-seconds=2", "--workers=1")
    (step,) = json.loads(subprocess.check_output(command))["steps"]
    assert step["seconds"] > 200 * 20 * 0.045


def test_impossible_requests_are_refused(monkeypatch):
    write(code(0), {"cluster": {"address": "127.0.0.1:7"}})
    assert "cannot reach the Ray cluster at 127.0.0.1:7" in launch().stderr
    done = launch("--set=general.cluster=local", "--set=general.worker.gpus=1")
    assert (done.returncode, "asks for 1 CPU(s) and 1 GPU(s)" in done.stderr) == (2, True)
    assert_only_loopback(done.listened)
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    assert "could run code here. Unset it" in launch().stderr


CROWDED = """
import threading, time
from pathlib import Path
import ray, vega
from vega.execution.ray import executor

executor._WAIT_NOTED_SECONDS = 0.5
ray.init("local", num_cpus=1, include_dashboard=False)
other = ray.remote(num_cpus=1)(type("Other", (), {"ready": lambda self: True})).remote()
ray.get(other.ready.remote())

def make_room():
    log = Path("tasks/t/logs/pipeline.log")
    while not log.exists() or "waiting for a node of the cluster to have 1 CPU(s) free" not in log.read_text():
        time.sleep(0.1)
    ray.kill(other)

threading.Thread(target=make_room, daemon=True).start()
vega.run("pipeline.yml", task_id="t")
assert ray.is_initialized()
"""


@pytest.mark.lengthy
def test_a_wait_for_a_busy_cluster_states_its_reason():
    write(code(0), {"cluster": "local"})
    Path("script.py").write_text(CROWDED)
    subprocess.run(offline(BIN / "python", "script.py"), check=True, timeout=120)
    assert [trial["status"] for trial in trials()] == ["finished"] * 3


@pytest.mark.lengthy
def test_a_node_joins_and_is_killed_in_the_middle_of_a_trial():
    write(code(0.5), {"cluster": "10.77.0.1:6379"}, hpo=search(10, epochs=6))
    with two_hosts() as (first, second):
        # The link goes with the second host, and must not take the head's own address along.
        first.shell("mkdir /run/ray; ip address add 10.77.0.1/32 dev lo")
        node = [
            BIN / "ray",
            "start",
            "--block",
            "--num-cpus=1",
            "--object-store-memory=100000000",
            "--disable-usage-stats",
        ]
        quick = [
            "env",
            "RAY_health_check_period_ms=500",
            "RAY_health_check_timeout_ms=2000",
            "RAY_health_check_failure_threshold=3",
        ]
        first.start(
            *quick, *node, "--head", "--include-dashboard=false", "--node-ip-address=10.77.0.1", "--temp-dir=/run/ray"
        )
        wait_until(lambda: "raylet" in first.shell("ss -ltnp"), 60)
        command = first.command(BIN / "vega-run", "pipeline.yml", "-t", "t", cwd=Path.cwd())
        driver = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        wait_until(lambda: driver.poll() is not None or (TASK / "records.sqlite").exists(), 60)
        second.start(*node, "--address=10.77.0.1:6379", "--node-ip-address=10.77.0.2")

        def hosts_of(trial):
            with vega.ReportServer(TASK) as reports:
                return [epoch["host"] for epoch in reports.epochs("hpo", trial)]

        def running_there():
            assert driver.poll() is None, driver.stdout.read()
            found = (trial["id"] for step in status()["steps"] for trial in step["trials"] if trial["epochs"] == 2)
            return next((trial for trial in found if hosts_of(trial) == ["host2"] * 2), None)

        lost = wait_until(running_there, 90)
        second.kill()
        shown = driver.communicate(timeout=150)[0]
    assert driver.returncode == 0, shown
    assert f"trial {lost}: its node failed" in shown
    assert [(trial["id"], trial["status"], trial["epochs"]) for trial in trials()] == [
        (n, "finished", 6) for n in range(1, 11)
    ]
    assert (hosts_of(lost)[:2], hosts_of(lost)[-1]) == (["host2"] * 2, "host1")
