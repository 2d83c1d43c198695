import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from helpers import lines, run, search, write

from vega.execution.forking import TRAINER_MODULE

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the server")

WITNESS = """
import psutil
@trainer
def fit(trial):
    server = psutil.Process().parent().parent()
    log("seen", server.pid, os.getpid(), os.environ.get("LEFT_BEHIND"))
    os.environ["LEFT_BEHIND"] = "yes"
    if Path("strike").exists() and once("struck"):
        server.kill()
        time.sleep(60)
    return 1
"""


def test_every_step_gets_clean_workers_from_one_server_which_ends_with_the_run():
    write(WITNESS, first=search(1), second=search(1))
    run()
    servers, workers, left = map(set, zip(*map(str.split, lines("seen")), strict=True))
    assert (len(servers), len(workers), left) == (1, 2, {"None"})
    assert not psutil.pid_exists(int(servers.pop()))


def test_a_run_survives_the_death_of_its_server():
    Path("strike").touch()
    write(WITNESS, hpo=search(2))
    assert [trial.status for trial in run().trials] == ["finished"] * 2
    first, *later = (line.split()[0] for line in lines("seen"))
    assert len(later) == 2
    assert first not in later


def test_what_the_server_imports_leaves_it_safe_to_fork():
    code = f"""
import os, sys, torch
def refuse(*_): raise SystemExit("a GPU was touched")
torch.cuda.is_available = torch.cuda.device_count = torch.cuda._lazy_init = refuse
os.environ["OMP_NUM_THREADS"] = "2"; torch.set_num_threads(2)
before = len(os.listdir("/proc/self/task"))
import vega.execution.worker, {TRAINER_MODULE}
print(len(os.listdir("/proc/self/task")) - before, *{{"polars", "onnxruntime", "mindspore"}} & set(sys.modules))
"""
    assert subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True).stdout.split() == ["0"]
