import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
from helpers import BIN, alive, command, lines, wait_until

import vega
from vega.ascend.launch_plan import share_cores
from vega.ascend.launch_script import read_hyperparameters
from vega.config.rank_table import read_rank_table
from vega.errors import InputError
from vega.execution.ranks.identity import this_copy

AWKWARD = """it's a "b" $(touch pwned) `x`; *"""
REPORT = """import json, os, sys
print("rank", os.environ["RANK_ID"])
seen = {"environment": dict(os.environ), "arguments": sys.argv[1:], "cores": sorted(os.sched_getaffinity(0))}
json.dump(seen, open("seen.json", "w"))
"""
# Each rank starts a child; once all have, rank 1 does what its argument says.
SUPERVISED = """#!/bin/sh
sleep 600 &
echo $$ $! >>../pids
until [ "$(wc -l <../pids)" -eq 2 ]; do sleep 0.02; done
[ $RANK_ID = 1 ] && [ "$1" = fail ] && echo "out of device memory" && exit 7
wait
"""


def address(server, device):
    return f"192.168.{server}.{device + 1}"


def table(servers=2, devices=8):
    def listed(s):
        return [
            {"device_id": str(d), "device_ip": address(s, d), "rank_id": str(s * devices + d)} for d in range(devices)
        ]

    server_list = [{"server_id": f"10.0.0.{s}", "device": listed(s)} for s in range(servers)]
    return {"version": "1.0", "server_count": str(servers), "server_list": server_list, "status": "completed"}


def older_table(pods):
    instances = []
    for number, server in enumerate(table()["server_list"]):
        devices = [{key: device[key] for key in ("device_id", "device_ip")} for device in server["device"]]
        own = {"server_id": server["server_id"]}
        if pods:
            instances.append(own | {"pod_name": f"job-7-worker-{number + 9}", "devices": devices})
        else:
            instances += [own | {"rank_id": str(8 * number + d), "devices": [devices[d]]} for d in range(8)]
    group = {"device_count": "16", "instance_count": str(len(instances)), "instance_list": instances[::-1]}
    return {"status": "completed", "group_count": "1", "group_list": [group]}


def save(content, name="table.json"):
    Path(name).write_text(json.dumps(content, indent=1))
    return Path(name)


def hccn(server, name="hccn.conf"):
    Path(name).write_text("".join(f"address_{d}={address(server, d)}\nnetmask_{d}=255.255.255.0\n" for d in range(8)))
    return Path(name)


def launcher(through_script, *arguments, **options):
    """Return the command that starts the ranks."""
    if not through_script:
        return [BIN / "vega", "ascend-launch", *arguments]
    written = command("vega", "ascend-launch", "--cmd-file", "start.sh", *arguments, **options)
    assert written.returncode == 0, written.stderr
    assert not list(Path().glob("LOG*/env.log"))
    return [Path("start.sh").absolute()]


@pytest.mark.parametrize("through_script", [False, True])
def test_the_second_of_two_servers_starts_its_eight_ranks(through_script, monkeypatch):
    (home := Path(AWKWARD).absolute()).mkdir()
    monkeypatch.chdir(home)
    Path("train it.py").write_text(REPORT)
    Path("h.ini").write_text(f"[config]\nLr = 5%\nnote = {AWKWARD}\ndevice_id_list = 1\n[other]\ndevice_id = 3\n")
    Path("LOG0").mkdir()
    for name in ("training_log.txt", "training_log.txt.1", "last.ckpt"):
        Path("LOG0", name).write_text(f"earlier {name}")
    monkeypatch.setenv("RANK_TABLE_FILE", str(save(table())))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "first-hush\nsecond-hush")
    monkeypatch.setenv("JOB", "sk=first-hush\nsecond-hush proxy=http://me:third-hush@proxy/a?Signature=fourth-hush")
    flags = ["--hccn-conf", hccn(1), "--hyperparameters", "h.ini", "--mindrecord_dir", "data"]
    flags += ["--load-checkpoint-path", "LOG0/last.ckpt", *(["--hccl-timeout", "600"] if through_script else [])]
    start = launcher(through_script, "train it.py", *flags, "--", "--more", "")
    done = subprocess.run(start, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr

    shares = share_cores(sorted(os.sched_getaffinity(0)), 8)
    for device in range(8):
        folder = home / f"LOG{device}"
        seen = json.loads((folder / "seen.json").read_text())
        expected = {
            "RANK_TABLE_FILE": str(home / "table.json"),
            "RANK_SIZE": "16",
            "RANK_ID": str(8 + device),
            "DEVICE_ID": str(device),
            "HCCL_CONNECT_TIMEOUT": "600" if through_script else "120",
            "DEPLOY_MODE": "0",
            "GE_USE_STATIC_MEMORY": "1",
            "GLOG_log_dir": str(folder / "ms_log"),
            "GLOG_logtostderr": "0",
        }
        assert (expected | {"AWS_SECRET_ACCESS_KEY": "first-hush\nsecond-hush"}).items() <= seen["environment"].items()
        assert seen["arguments"] == [
            *("--Lr=5%", f"--note={AWKWARD}", "--device_id_list=1", f"--mindrecord_dir={home}/data"),
            *(
                f"--load_checkpoint_path={home}/LOG0/last.ckpt",
                "--more",
                "",
                f"--device_id={device}",
                "--device_num=16",
            ),
        ]
        assert tuple(seen["cores"]) == shares[device]
        assert lines(folder / "training_log.txt") == [f"rank {8 + device}"]
        assert (folder / "ms_log").is_dir()
        masked = {"AWS_SECRET_ACCESS_KEY": "***", "JOB": "sk=*** proxy=http://***@proxy/a?***"}
        assert {f"{name}={value}" for name, value in (expected | masked).items()} <= set(lines(folder / "env.log"))
    assert not [path for path in [*home.glob("LOG*/env.log"), *home.glob("*.sh")] if "hush" in path.read_text()]
    assert [lines(f"LOG0/{name}") for name in ("training_log.txt.1", "training_log.txt.2", "last.ckpt")] == [
        ["earlier training_log.txt.1"],
        ["earlier training_log.txt"],
        ["earlier last.ckpt"],
    ]
    assert not list(home.parent.rglob("pwned"))


@pytest.mark.parametrize("through_script", [False, True])
@pytest.mark.parametrize(("ending", "status"), [("fail", 7), ("terminate", 143)])
def test_a_failure_or_a_signal_ends_every_rank_and_its_children(through_script, ending, status):
    Path("train.sh").write_text(SUPERVISED)
    start = launcher(through_script, "train.sh", "--rank-table", save(table(1, 2)), "--hccn-conf", hccn(0), ending)
    with subprocess.Popen(start, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: len(lines("pids")) == 2)
        if ending == "terminate":
            process.send_signal(signal.SIGTERM)
        said = process.communicate(timeout=30)[1]
    assert process.returncode == status
    assert ending != "fail" or "LOG1/training_log.txt" in said
    wait_until(lambda: not alive(Path("pids").read_text().split()), 5)


@pytest.mark.parametrize("pods", [False, True])
def test_the_older_form_gives_the_same_ranks(pods):
    assert read_rank_table(save(older_table(pods), "old.json")).servers == read_rank_table(save(table())).servers


@pytest.mark.parametrize("name", ["worker", "job-7-worker-9"])
def test_pods_whose_order_is_in_doubt_are_refused(name):
    content = older_table(pods=True)
    content["group_list"][0]["instance_list"][0]["pod_name"] = name
    with pytest.raises(InputError, match="pod_name: cannot rank this pod"):
        read_rank_table(save(content))


def test_quotes_and_comments_are_not_part_of_a_value():
    Path("h.ini").write_text("[config]\na = 0.1  # tuned\nb = 'x ; y' ; why\nc = run no #3\nd = \"\"\ne = #fff")
    assert read_hyperparameters(Path("h.ini")) == {"a": "0.1", "b": "x ; y", "c": "run no #3", "d": "", "e": "#fff"}


def test_cores_are_shared_out_whole():
    assert share_cores([2, 3, 4, 8, 9, 10, 11], 3) == [(2, 3), (4, 8), (9, 10, 11)]
    assert share_cores([4, 6], 4) == [(4,), (4,), (6,), (6,)]


def first_device(content):
    return content["server_list"][1]["device"][0]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda t: first_device(t).update(rank_id="3"), r"json:\d+: server_list\[1\].device\[0\]: duplicate rank 3"),
        (lambda t: first_device(t).update(rank_id="16"), "incomplete: it has rank 16, but no rank 8"),
        (lambda t: first_device(t).update(rank_id="-1"), "expected a whole number"),
        (lambda t: first_device(t).update(device_id="1"), "server 10.0.0.1 lists device 1 twice"),
        (lambda t: first_device(t).pop("device_id"), "device_id: the rank table is incomplete"),
        (lambda t: first_device(t).update(device_ip=address(0, 0)), "cannot tell which server"),
        (lambda t: t.update(status="initializing"), "incomplete: its status is 'initializing'"),
        (lambda t: t["server_list"].pop(), "server_count: the rank table is incomplete: this says 2, but it lists 1"),
        (lambda t: t.pop("server_list"), "server_list: the rank table is incomplete"),
    ],
)
def test_a_bad_table_is_named_with_its_fault(damage, message):
    damage(content := table())
    with pytest.raises(InputError, match=message):
        read_rank_table(save(content)).this_server(hccn(0))


def test_a_server_that_is_not_in_the_table_starts_nothing():
    Path("train.py").touch()
    done = command("vega", "ascend-launch", "train.py", "--rank-table", save(table()), "--hccn-conf", hccn(5))
    assert done.returncode == 2
    assert "this server is not in the rank table" in done.stderr
    assert "hccn.conf (192.168.5.1, " in done.stderr
    assert not Path("LOG0").exists()


def test_one_server_without_addresses_needs_no_hccn_conf():
    content = table(1, 1)
    content["server_list"][0]["device"][0]["device_ip"] = ""
    assert read_rank_table(save(content)).this_server(Path("missing")).id == "10.0.0.0"


def test_files_saved_on_windows_read_the_same():
    Path("h.ini").write_bytes("\ufeff; note\r\n[Config]\r\n\r\nlr = 0.1 \r\n  Epochs: 3\r\n".encode())
    assert read_hyperparameters(Path("h.ini")) == {"lr": "0.1", "Epochs": "3"}
    Path("hccn.conf").write_bytes(f"#address_0={address(0, 0)}\r\n ADDRESS_0 = {address(1, 0)}\r\n".encode("utf-16"))
    Path("table.json").write_bytes(json.dumps(table(), indent="\t").replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_rank_table(Path("table.json")).this_server(Path("hccn.conf")).id == "10.0.0.1"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *(
            (f"[config]\n{key}s = 1\n{key} = 1", f"h.ini:3: {key}: the launcher sets this itself")
            for key in ("device_id", "device_num", "mindrecord_dir")
        ),
        ("[config]\na = 1\na = 2", "h.ini:3: a is given twice"),
        ("[config]\nverbose", "h.ini:2: expected a line such as"),
        ("a = 1", r"h.ini:1: expected \[config\]"),
        ("[settings]\na = 1", r"expected one \[config\] section, found 0"),
    ],
)
def test_bad_hyperparameters_are_refused_by_line(text, message):
    Path("h.ini").write_text(text)
    with pytest.raises(InputError, match=message):
        read_hyperparameters(Path("h.ini"))


def test_the_written_script_replaces_an_earlier_one_but_no_other_file():
    Path("train.py").write_text("print('my work')")
    flags = ["vega", "ascend-launch", "train.py", "--rank-table", save(table(1)), "--cmd-file"]
    assert [command(*flags, name).returncode for name in ("new/start.sh", "new/start.sh", "train.py")] == [0, 0, 2]
    assert Path("train.py").read_text() == "print('my work')"


def test_copies_meet_at_the_first_servers_host_ip_and_take_modelarts_device(monkeypatch):
    content = table()
    for number, server in enumerate(content["server_list"]):
        server |= {"server_id": f"node_{number}", "host_ip": f"10.9.0.{number + 1}"}
    variables = {"RANK_ID": "11", "RANK_SIZE": "16", "ASCEND_DEVICE_ID": "3", "RANK_TABLE_FILE": str(save(content))}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert (this_copy().host, this_copy().local_rank) == ("10.9.0.1", 3)
    monkeypatch.setenv("DEVICE_CATEGORY", "NPU")
    assert vega.get_devices() == "npu:3"
    monkeypatch.setenv("DEVICE_ID", "5")
    assert this_copy().local_rank == 5
