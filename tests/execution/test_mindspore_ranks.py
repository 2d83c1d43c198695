"""One trial on several ranks of real MindSpore, however they are started."""

import json
import os
import subprocess
import time
from pathlib import Path

import pytest
import torch
from helpers import BIN, TASK, alive, lines, one_trial, trials, write
from hosts import addresses, listeners, two_hosts
from on_mindspore import MARKS, largest_difference, ms  # noqa: F401
from test_distributed import CODE, launch, succeeded, training

import vega

pytestmark = [*MARKS, pytest.mark.usefixtures("ms")]
GENERAL = {"backend": "mindspore", "device_category": "CPU"}
SHORT = {"max_train_steps": 4}
SEEN = """
@ClassFactory.register(ClassType.CALLBACK)
class Seen(vega.Callback):
    def before_train(self, logs):
        names = ["RANK_ID", "RANK_SIZE", "DEVICE_ID", "HCCL_CONNECT_TIMEOUT"]
        log("seen", *map(os.environ.get, names), len(os.sched_getaffinity(0)))
"""


def assert_equals_one_process(**settings):
    vega.ClassFactory.register_cls(vega.Callback, "trainer.callback", "Mischief")
    alone, _ = one_trial(training(**SHORT, **settings))
    ours, theirs = torch.load(TASK / "output/train/model_1.pth"), torch.load("here/workers/step/1/model_1.pth")
    assert largest_difference(ours, theirs) < 1e-5
    assert trials()[0]["performance"] == pytest.approx(alone.performance, abs=1e-4)


def test_two_ranks_under_msrun_equal_one_process_with_the_doubled_batch_though_one_is_killed():
    write(CODE, GENERAL, train=training(2, distributed={"world_size": 2}, **SHORT))
    succeeded(launch(MISCHIEF=json.dumps({"1": "kill", "epoch": 1})))
    assert Path("killed").exists()
    assert sorted(line.split()[0] for line in lines("ranks")) == ["0", "0", "1", "1"]
    assert not alive(line.split()[1] for line in lines("ranks"))
    assert_equals_one_process(backend="mindspore")


@pytest.mark.lengthy
def test_copies_on_two_servers_of_a_rank_table_form_one_run_of_the_hccl_step():
    write(CODE + SEEN, GENERAL, train=training(2, step_type="HcclTrainStep", callbacks="Seen", **SHORT))
    servers = [
        {
            "server_id": f"node_{n}",
            "host_ip": f"10.77.0.{n + 1}",
            "device": [{"device_id": "4", "device_ip": f"192.0.2.{n}", "rank_id": str(n)}],
        }
        for n in (0, 1)
    ]
    script = f"import os, vega; os.chdir({str(Path.cwd())!r}); vega.run('pipeline.yml', task_id='t')"
    flags = ["--rank-table=table.json", "--hccn-conf=hccn.conf", "start.py"]
    with two_hosts() as hosts:
        for number, host in enumerate(hosts):
            files = {"table.json": json.dumps({"server_list": servers}), "hccn.conf": f"address_4=192.0.2.{number}"}
            for name, text in (files | {"start.py": script}).items():
                host.shell('mkdir -p "$1"; cat >"$1/$2"', Path.cwd(), name, text=text)
        words = ["env", "VEGA_RUN_SECRET=only-for-this-test", BIN / "vega", "ascend-launch", *flags]
        commands = [host.command(*words, cwd=Path.cwd()) for host in hosts]
        with listeners(hosts[0].pid) as here, listeners(hosts[1].pid) as there, subprocess.Popen(commands[1]) as second:
            succeeded(subprocess.run(commands[0], capture_output=True, text=True, timeout=240))
            assert second.wait(30) == 0
        seen = [host.shell('cat "$1/seen"', Path.cwd()).split()[:3] for host in hosts]
    assert seen == [["0", "2", "4"], ["1", "2", "4"]]
    assert (addresses(here), addresses(there)) == ({"10.77.0.1"}, {"10.77.0.2"})
    assert "VEGA_RUN_SECRET=***" in lines("LOG4/env.log")
    assert_equals_one_process()


@pytest.mark.lengthy
def test_the_hccl_step_starts_the_visible_devices_of_its_table_and_reports_a_ranks_own_error():
    devices = [{"device_id": str(number), "rank_id": str(number)} for number in range(4)]
    Path("table.json").write_text(json.dumps({"server_list": [{"server_id": "10.0.0.1", "device": devices}]}))
    step = training(2, step_type="HcclTrainStep", callbacks=["Mischief", "Seen"], **SHORT)
    write(CODE + SEEN, GENERAL, train=step)
    done = launch(RANK_TABLE_FILE="table.json", NPU_VISIBLE_DEVICES="1,3", MISCHIEF=json.dumps({"1": "raise"}))
    assert (done.returncode, trials()[0]["error"]) == (1, "rank 1: ValueError: my own fault"), done.stderr
    cores = str(max(1, len(os.sched_getaffinity(0)) // 2))
    assert sorted(map(str.split, lines("seen")))[0] == ["0", "2", "1", "120", cores]
    assert time.time() - Path("seen").stat().st_mtime < 30  # MindSpore's scheduler alone would take a minute
    assert not alive(line.split()[1] for line in lines("ranks"))
    table = json.loads((TASK / "logs/rank_table_file.json").read_text())["server_list"][0]["device"]
    assert table == [{"device_id": "1", "rank_id": "0"}, {"device_id": "3", "rank_id": "1"}]
    assert "DEVICE_ID=3" in lines(TASK / "logs/LOG3/env.log")
