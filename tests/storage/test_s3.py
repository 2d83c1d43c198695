"""Against a real S3 server, in a network of loopback alone."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from doc_blocks import each_block, run_block
from helpers import TASK, digits, lines, results, run, start, status, train, vega_run, wait_until, write, write_idx
from s3_server import BUCKET, KEY, SECRET, s3_server

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("s3")]  # so that they share one server

S3 = f"s3://{BUCKET}"
FETCH = """
import sys
from vega.errors import InputError
from vega.storage.remote.downloads import local_path
try:
    print(local_path(sys.argv[1], waiting=lambda: open("waiting", "a").write("waiting\\n")))
except InputError as error:
    sys.exit(str(error))
"""
MNIST = {"type": "Mnist", "batch_size": 16}
TINY_REGNET = {"type": "RegNet", "depth": 2, "w0": 8, "wa": 8, "wm": 2, "stem_width": 8}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s3")
    with s3_server(folder) as running:
        write_idx(folder / "idx", train=160)
        running.put_folder(folder / "idx", "mnist")
        yield running


@pytest.fixture
def s3(server):
    server.relay.requests.clear()
    return server


def fetch(url):
    return subprocess.Popen(
        [sys.executable, "-c", FETCH, url], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def fetched(process):
    printed, said = process.communicate(timeout=120)
    assert (process.returncode, said) == (0, "")
    return Path(printed.strip())


def downloads(s3, prefix):
    start = f"GET /{BUCKET}/{prefix}/"
    return Counter(request.removeprefix(start) for request in s3.relay.requests if request.startswith(start))


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.lengthy
def test_eight_copies_started_by_a_platform_download_once_and_upload_once(s3):
    write("", train=digits(dataset=MNIST, epochs=1))
    flags = ["--data_url", f"{S3}/mnist/", "--train_url", f"{S3}/eight/", "--device_target", "CPU"]
    flags += ["--data_dir", "cache/data", "--ckpt_save_dir", "cache/output"]
    own = ({"RANK_ID": str(rank), "DEVICE_ID": str(rank), "RANK_SIZE": "8"} for rank in range(8))
    copies = [start(*flags, env=os.environ | variables | {"GLOO_SOCKET_IFNAME": "lo"}) for variables in own]
    printed = ["".join(copy.communicate(timeout=400)) for copy in copies]
    assert [copy.returncode for copy in copies] == [0] * 8, printed
    assert "8 ranks" in printed[0]
    assert list(downloads(s3, "mnist").values()) == [1] * 4
    assert len(list(Path("cache/data").rglob("*-ubyte"))) == 4
    assert s3.relay.requests.count(f"PUT /{BUCKET}/eight/t/output/train/model_1.pth") == 1
    assert s3.get("eight/t/output/train/model_1.pth") == Path("cache/output/t/output/train/model_1.pth").read_bytes()


@pytest.mark.lengthy
def test_a_sweep_of_three_regnets_uploads_each_model_as_it_finishes(s3):
    gate = """
    @ClassFactory.register(ClassType.CALLBACK)
    class Gate(vega.Callback):
        def before_train(self, logs=None):
            while not Path(f"go-{self.trainer.worker_id}").exists():
                time.sleep(0.05)
    """
    sweep = digits("SweepPipeStep", TINY_REGNET, MNIST | {"data_path": f"obs://{BUCKET}/mnist"}, callbacks="Gate")
    sweep["pipe_step"]["matrix"] = {"network.w0": [8, 16, 24]}
    write(gate, {"task": {"backup_base_path": f"obs://{BUCKET}/sweep", "backup_interval": "1h"}}, sweep=sweep)

    def models():
        return [key for key in s3.keys("sweep/t/output/sweep/") if "/model_" in key]

    with start() as process:
        try:
            for number in (1, 2, 3):
                assert len(models()) == number - 1
                Path(f"go-{number}").touch()
                wait_until(lambda number=number: len(models()) == number or process.poll(), 120)
            printed = "".join(process.communicate(timeout=60))
        finally:
            process.kill()
    assert process.returncode == 0, printed
    assert f"downloading obs://{BUCKET}/mnist: " in printed

    # In the end the backup is the task folder, name for name, and no credential is in either.
    stored = {key: s3.get(f"sweep/t/{key}") for key in s3.keys("sweep/t/")}
    here = {name: content for name, content in contents(TASK).items() if name[0] != "."}
    assert stored.keys() == {*here, "backup.json"}
    assert all(stored[name] == content for name, content in here.items() if name.startswith(("output", "workers")))
    everything = b"".join([*stored.values(), *contents(TASK).values(), printed.encode()])
    assert SECRET.encode() not in everything
    assert KEY.encode() not in everything


def test_a_killed_task_resumes_mid_trial_from_its_backup_alone(s3, monkeypatch):
    pause = """
    @ClassFactory.register(ClassType.CALLBACK)
    class Pause(vega.Callback):
        def before_epoch(self, epoch, logs=None):
            log("epochs", epoch)
            time.sleep(600 if epoch == 3 and Path("pause").exists() else 0)
    """
    step = digits(dataset=MNIST | {"data_path": f"{S3}/mnist"}, epochs=5, callbacks="Pause")
    write(pause, {"task": {"backup_base_path": f"{S3}/killed", "backup_interval": 0.2}}, train=step)
    Path("pause").touch()

    def uploads():
        return s3.relay.requests.count(f"PUT /{BUCKET}/killed/t/backup.json")

    with start("--resume") as process:
        try:
            wait_until(lambda: "3" in lines("epochs") or process.poll(), 120)
            before = uploads()
            wait_until(lambda: uploads() > before + 2)
        finally:
            process.kill()
    for name in ("pause", "epochs"):
        Path(name).unlink()
    shutil.rmtree("tasks")
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("empty").absolute()))

    refused = vega_run()
    assert (refused.returncode, "holds this task already; add --resume" in refused.stderr) == (2, True)
    resumed = vega_run("--resume")
    assert resumed.returncode == 0, resumed.stderr
    assert lines("epochs") == ["3", "4"]
    assert f"{S3}/mnist" in (TASK / "output/pipeline.yml").read_text()

    write_idx("idx", train=160)
    run("unbroken", overrides={"train.dataset.data_path": "idx", "general.task.backup_base_path": None})
    assert results() == results("tasks/unbroken")
    ours, unbroken = (torch.load(f"tasks/{task}/output/train/model_1.pth") for task in ("t", "unbroken"))
    assert all(torch.equal(ours[name], unbroken[name]) for name in unbroken)


def test_over_a_thousand_objects_arrive_once_and_only_changes_come_again(s3):
    Path("many/a b+c").mkdir(parents=True)
    for number in range(1100):
        Path("many", "a b+c" * (number % 2), f"{number}é.txt").write_text(str(number) * (number % 3))
    s3.put_folder("many", "many")
    s3.put("many/a b+c/", b"")
    s3.put("many-more/stray.txt", b"shares the prefix")
    (folder,) = {fetched(process) for process in [fetch(f"{S3}/many") for _ in range(3)]}
    assert contents(folder) == contents("many")
    assert list(downloads(s3, "many").values()) == [1] * 1100

    s3.relay.requests.clear()
    s3.put("many/2é.txt", b"xx")  # of the same size
    changed = fetched(fetch(f"{S3}/many"))
    assert contents(changed) == contents("many") | {"2é.txt": b"xx"}
    assert len(downloads(s3, "many")) == 1
    assert not folder.exists()


def test_a_killed_download_is_not_taken_for_complete_and_a_broken_one_is_tried_again(s3):
    s3.put("cut/small", b"small")
    s3.put("cut/large", large := os.urandom(2**20))
    with s3.relay.holding(f"GET /{BUCKET}/cut/large") as reached:
        with fetch(f"{S3}/cut") as killed:
            assert reached.wait(60)
            wait_until(lambda: list(Path(os.environ["XDG_CACHE_HOME"]).rglob("small")))
            killed.kill()
        reached.clear()
        second = fetch(f"{S3}/cut")
        assert reached.wait(60)
    assert contents(fetched(second)) == {"small": b"small", "large": large}
    assert downloads(s3, "cut") == {"small": 1, "large": 3}


def test_a_wrong_secret_is_named_as_such_and_not_shown(s3, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-wrong-s3-secret")
    write(train=train() | {"dataset": {}})
    for flag in ("--data_url", "--train_url"):
        done = vega_run(flag, f"{S3}/mnist")
        assert done.returncode == 2
        assert done.stderr.startswith(f"error: {flag}: cannot "), done.stderr
        assert "access was refused" in done.stderr
        assert "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY" in done.stderr
        assert "a-wrong" not in done.stderr + done.stdout
        assert len(done.stderr.splitlines()) == 1
    assert not TASK.exists()


def test_the_server_going_away_in_mid_transfer_loses_nothing(s3, monkeypatch):
    monkeypatch.setenv("VEGA_STORAGE_ATTEMPTS", "2")
    code = """
    @trainer
    def fit(trial):
        log("trained")
        (trial.dir / "model_1.pth").write_bytes(os.urandom(2**20))
        return {"loss": 0.5}
    """
    write(code, {"task": {"backup_base_path": f"{S3}/outage"}}, train=train())
    s3.put("away/large", large := os.urandom(2**20))
    with (
        s3.relay.holding(f"GET /{BUCKET}/away/large") as downloading,
        s3.relay.holding(f"PUT /{BUCKET}/outage/.*pth") as uploading,
    ):
        uploader, downloaders = start(), [fetch(f"{S3}/away") for _ in range(3)]
        assert downloading.wait(60)
        assert uploading.wait(60)
        wait_until(lambda: len(lines("waiting")) == 2)
        s3.kill()
    try:
        said = uploader.communicate(timeout=60)[1]
        (reason,) = {process.communicate(timeout=60)[1] for process in downloaders}
    finally:
        s3.start()
    assert [process.returncode for process in downloaders] == [1] * 3
    assert f"cannot download {S3}/away/large" in reason  # also for those that waited, and so did not try
    assert (uploader.returncode, status()["status"], "Nothing is lost" in said) == (1, "failed", True), said
    assert said.endswith("-t t --resume\n")

    monkeypatch.delenv("VEGA_STORAGE_ATTEMPTS")
    resumed = vega_run("--resume")
    assert (resumed.returncode, status()["status"], len(lines("trained"))) == (0, "finished", 1), resumed.stderr
    assert s3.get("outage/t/output/train/model_1.pth") == (TASK / "output/train/model_1.pth").read_bytes()
    assert "output/train/model_1.pth" in json.loads(s3.get("outage/t/backup.json"))["files"]
    assert contents(fetched(fetch(f"{S3}/away"))) == {"large": large}


@pytest.mark.parametrize(("actions", "name"), [(["GetObject", "ListBucket"], "data"), (["GetObject"], "data/a")])
def test_a_public_bucket_is_read_without_credentials(s3, monkeypatch, actions, name):
    bucket = f"public-{len(actions)}"
    s3.client.create_bucket(Bucket=bucket)
    s3.client.put_object(Bucket=bucket, Key="data/a", Body=b"for everyone")
    rule = {"Effect": "Allow", "Principal": "*", "Action": [f"s3:{action}" for action in actions]}
    rule["Resource"] = [f"arn:aws:s3:::{bucket}", f"arn:aws:s3:::{bucket}/*"]
    s3.client.put_bucket_policy(Bucket=bucket, Policy=json.dumps({"Version": "2012-10-17", "Statement": [rule]}))
    for variable in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(variable)
    monkeypatch.setenv("HOME", str(Path.cwd()))  # which has no credentials file

    path = fetched(fetch(f"s3://{bucket}/{name}"))
    assert (path / "a" if path.is_dir() else path).read_bytes() == b"for everyone"
    assert "no credentials were found; set AWS_ACCESS_KEY_ID" in fetch(f"{S3}/mnist").communicate(timeout=120)[1]


@each_block("s3")
@pytest.mark.usefixtures("inline")
def test_a_block_of_the_docs_runs(s3, block):
    def upload(path, url):
        key = url.removeprefix(f"{S3}/")
        if path.is_dir():
            s3.put_folder(path, key)
        else:
            s3.put(key, path.read_bytes())

    run_block(block, upload)
    assert s3.keys("tasks/t/")
