"""Backups to a folder, which take the same course as those to a bucket."""

import itertools
import os
import shutil
import signal
from pathlib import Path

import pytest
from helpers import BOWL, TASK, X, lengthy_except, lines, results, run, search, start, status, train, wait_until, write

import vega
from vega.pipeline import backup
from vega.storage.backup import BackupUploader, read_manifest, restore, take_snapshot
from vega.storage.files import write_text
from vega.storage.layout import TaskFolder
from vega.storage.remote import stores
from vega.storage.remote.stores import FolderStore
from vega.storage.remote.transfers import RemoteFiles, TransferFailed

SETTINGS = {"task": {"backup_base_path": "saved", "backup_interval": "0.001"}}
STATEFUL = """
@trainer
def fit(trial):
    state = trial.dir / "total"
    for epoch in trial.epochs:
        total = (float(state.read_text()) if state.exists() else 0) + trial.hps.get("x", 1)
        state.write_text(str(total))
        log("epochs", epoch)
        time.sleep(600 if epoch == 2 and Path("pause").exists() else 0.02)
        trial.report(epoch, loss=(total - 3) ** 2)
"""


@pytest.fixture(autouse=True)
def _one_attempt(monkeypatch):
    monkeypatch.setenv("VEGA_STORAGE_ATTEMPTS", "1")


def tree(root):
    def content(path):
        return f"-> {path.readlink()}" if path.is_symlink() else path.read_text() if path.is_file() else "folder"

    paths = (path.relative_to(root) for path in root.rglob("*"))
    return {str(path): content(root / path) for path in paths if path.parts[0] not in (".backup", ".lock")}


def test_an_upload_that_is_cut_off_anywhere_leaves_one_whole_state(monkeypatch):
    monkeypatch.setattr(stores, "_THREADS", 1)
    allowed = [0]

    def counted(real):
        def call(*arguments):
            real(*arguments)  # so that what has arrived may seem to have failed
            allowed[0] -= 1
            if allowed[0] == 0:
                raise OSError("the line went down")

        return call

    for name in ("put", "remove"):
        monkeypatch.setattr(FolderStore, name, counted(getattr(FolderStore, name)))

    def send(version):
        shutil.rmtree(folder.workers, ignore_errors=True)
        (folder.workers / f"empty {version}").mkdir(parents=True)
        (folder.workers / "latest").symlink_to(f"only-{version}")
        for name in ("records.sqlite", "workers/checkpoint", f"workers/only-{version}", "output/model"):
            write_text(folder.root / name, "x" * version)
        states.append(tree(folder.root))
        assert uploader.upload(
            take_snapshot(folder, lambda path: path.write_text("x" * version), uploader.stored), False
        )

    def restored():
        restore(remote, read_manifest(remote), target := TaskFolder(Path(f"{cut}/{len(states)}")), lambda _: None)
        return tree(target.root)

    for cut in itertools.count(1):
        folder, remote, states, allowed[0] = TaskFolder(Path(f"{cut}/task")), RemoteFiles(f"{cut}/saved"), [], 0
        folder.output.mkdir(parents=True)
        uploader = BackupUploader(remote, folder, None)
        send(1)
        allowed[0] = cut
        try:
            send(2)
        except TransferFailed:
            assert restored() in states
        else:
            break
        send(3)
        assert restored() == states[-1]
        assert Path(f"{cut}/saved/output/model").read_text() == "xxx"
    assert cut > 8


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", lengthy_except("PBTHpo", ["AshaHpo", "PBTHpo"]))
def test_every_backup_of_a_search_resumes_to_the_same_results(algorithm, monkeypatch):
    hpo = search(4, [X], algorithm, epochs=4)
    if algorithm == "PBTHpo":
        hpo["search_algorithm"]["policy"] = {"each_epochs": 2, "total_rungs": 3}
    write(STATEFUL, SETTINGS, hpo=hpo, train=train(epochs=2))
    send, copies = BackupUploader.upload, []

    def send_and_copy(self, snapshot, is_last):
        sent = send(self, snapshot, is_last)
        copies.append(shutil.copytree("saved", f"copy-{len(copies)}"))
        return sent

    with monkeypatch.context() as patch:
        patch.setattr(BackupUploader, "upload", send_and_copy)
        patch.setattr(backup, "_REST_PER_STALL", 0)
        run()
    unbroken = results()
    assert len(copies) > 5
    for copy in copies[:: len(copies) // 5]:
        shutil.rmtree("tasks")
        run(resume=True, overrides={"general.task.backup_base_path": copy})
        assert results() == unbroken


def test_sigterm_uploads_the_latest_epoch_whatever_the_interval():
    write(STATEFUL, {"task": {"backup_base_path": Path("saved here").absolute().as_uri()}}, train=train(epochs=4))
    Path("pause").touch()
    with start() as process:
        wait_until(lambda: len(lines("epochs")) == 3)
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 143
    Path("pause").unlink()
    shutil.rmtree("tasks")
    assert run(resume=True).best.performance == {"loss": (4 - 3) ** 2}
    assert lines("epochs") == ["0", "1", "2", "2", "3"]
    assert status("saved here/t")["status"] == "finished"


@pytest.mark.usefixtures("inline")
def test_a_failed_upload_fails_the_run_at_its_end_and_is_made_up_for():
    write(BOWL, SETTINGS)
    Path("saved").write_text("a file is in the way")
    with pytest.raises(vega.RunFailed, match=r"cannot \w+ saved/t/.*Nothing is lost"):
        run()
    assert (status()["status"], status()["steps"][0]["status"]) == ("failed", "finished")
    Path("saved").unlink()
    run(resume=True)
    assert results("saved/t") == results()


@pytest.mark.usefixtures("inline")
def test_a_backup_is_never_overwritten_by_an_older_folder_or_by_another_task():
    write(BOWL, SETTINGS)
    run()
    run(resume=True, output="second machine", overrides={"hpo.search_algorithm.trials": 4})
    further = results("saved/t")
    run(resume=True, overrides={"hpo.search_algorithm.trials": 4})
    assert (results(), len(status("tasks/t.superseded-1")["steps"][0]["trials"])) == (further, 3)

    run(output="another", overrides={"general.task.backup_base_path": None})
    with pytest.raises(vega.InputError, match="holds another task of this id"):
        run(resume=True, output="another")
    with pytest.raises(vega.InputError, match="inside the task folder itself"):
        run(resume=True, overrides={"general.task.backup_base_path": os.fspath(TASK.parent)})
    assert results("saved/t") == further
