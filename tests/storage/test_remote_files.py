"""URLs of data, weights and models. fsspec's `local://` is a file system like any other, so it is downloaded."""

import fcntl
import functools
import http.server
import os
import shutil
import sys
import threading
import types
from pathlib import Path

import pytest
from helpers import TASK, digits, problems, results, run, step_problems, train, trials, write, write_idx

from vega.config.diagnostics import Diagnostics
from vega.errors import InputError
from vega.pipeline.load import load_pipeline
from vega.pipeline.options import Options
from vega.storage.remote import transfers
from vega.storage.remote.downloads import RUN_VARIABLE, fetching_for_a_run, local_path
from vega.storage.remote.stores import FileInfo, FsspecStore, obs_options, open_store
from vega.storage.remote.transfers import FileRequest, RemoteFiles

OWN_DATA = """
import torch

@ClassFactory.register(ClassType.DATASET)
class Listed(torch.utils.data.TensorDataset):
    def __init__(self, root: Path, label_files: list[str], url: str):
        log("seen", url)
        labels = torch.tensor([int(word) for file in label_files for word in Path(file).read_text().split()])
        super().__init__(torch.load(root / "inputs.pt"), labels)
"""


def url(path):
    return f"local://{Path(path).absolute()}"


def cached(pattern):
    return list(Path(os.environ["XDG_CACHE_HOME"]).rglob(pattern))


def folder_of(**files):
    Path("store").mkdir(exist_ok=True)
    for name, text in files.items():
        Path("store", name).write_text(text)
    return url("store")


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(transfers, "_FIRST_PAUSE_SECONDS", 0)


@pytest.mark.slow
def test_data_weights_and_models_may_be_urls_and_are_stored_as_such():
    import torch

    Path("own data").mkdir()
    torch.save(torch.rand(60, 1, 8, 8), "own data/inputs.pt")
    Path("labels.txt").write_text("0 1 2 " * 20)
    data = {"type": "Listed", "root": url("own data"), "label_files": [Path("labels.txt").absolute().as_uri()]}
    data["url"] = "s3://read/by-the-data-set"
    write(OWN_DATA, train=digits(dataset=data))
    loss = run("first").best.performance["loss"]

    by_file, by_folder = digits("BenchmarkPipeStep", dataset=data), digits("BenchmarkPipeStep", dataset=data)
    by_folder["pipe_step"]["models_folder"] = url("tasks/first/output/train")
    by_file["model"]["pretrained_model_file"] = url("tasks/first/output/train/model_1.pth")
    write(OWN_DATA, by_file=by_file, by_folder=by_folder)
    run()
    assert [trials(step)[0]["performance"]["loss"] for step in (0, 1)] == pytest.approx([loss, loss])
    assert set(Path("seen").read_text().split()) == {"s3://read/by-the-data-set"}
    assert len(cached("model_1.pth")) == 2
    assert os.environ["XDG_CACHE_HOME"].encode() not in (TASK / "records.sqlite").read_bytes()
    assert RUN_VARIABLE not in os.environ

    before = results()
    run(resume=True, overrides={"general.task.download_path": "elsewhere"})
    assert results() == before
    assert len(list(Path("elsewhere").rglob("inputs.pt"))) == 1


@pytest.mark.slow
def test_a_sweeps_cell_may_name_its_weights_by_url():
    write("", train=digits())
    parent = run("first").best
    step = digits("SweepPipeStep", with_train=False)
    step["pipe_step"]["matrix"] = {"model.pretrained_model_file": [url(parent.weights)]}
    write("", sweep=step)
    assert run().trials[0].performance["loss"] == pytest.approx(parent.performance["loss"])


def test_a_check_downloads_nothing_and_a_mistake_does_not_wait_for_a_download():
    write_idx("idx")
    step = digits(dataset={"type": "Mnist", "data_path": url("idx")})
    step["pipe_step"]["models_folder"] = step["model"]["pretrained_model_file"] = "s3://bucket/nothing"
    write("", train=step)
    assert problems() == problems(severity="warning") == []
    with pytest.raises(InputError, match="did you mean 'epochs'"):
        run(overrides={"train.trainer.epoch": 1})
    assert cached("downloads") == []


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("s4://bucket/data", "no file system is known for s4://; did you mean 's3'"),
        ("s3:///data", "names no bucket"),
        ("s3://key:hu/sh@bucket/data", "may hold no password"),
        ("https://host/data.csv?X-Amz-Signature=hush", "may hold no password or signature"),
    ],
)
def test_a_bad_url_is_refused_at_its_key(location, message):
    said = step_problems(train() | {"dataset": {"data_path": location}})
    assert "s1.dataset.data_path: " in said
    assert message in said
    assert "hu" not in said


def test_credentials_are_kept_out_of_the_snapshot():
    write(general={"worker": {"env": ["AWS_SECRET_ACCESS_KEY"]}})
    assert "general.worker.env[0]: would put a credential into the snapshot" in problems()[0]


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("Mnist", {"type": "Mnist", "data_path": "obs://b/d/"}),
        ({"common": {"data_path": "/cache/cifar-1.0"}}, {"common": {"data_path": "obs://b/d/"}}),
        ({"data_path": "./data/sales.csv"}, {"data_path": "obs://b/d/sales.csv"}),
        (
            {"train": {"data_path": "/x/fit"}, "test": {"data_path": "/x/score"}},
            {"train": {"data_path": "obs://b/d/fit"}, "test": {"data_path": "obs://b/d/score"}},
        ),
    ],
)
def test_the_platforms_flags_become_settings(written, expected):
    same = written if isinstance(written, str) else {"ref": "a.dataset"}
    config = {"pipeline": ["a", "b"], "a": {"dataset": written}, "b": {"dataset": same}}
    options = Options(data_url="obs://b/d/", data_dir="/cache/data", train_url="obs://b/o", device_target="ascend")
    pipeline = load_pipeline(config, options, Diagnostics())
    assert [step.section["dataset"].plain() for step in pipeline.steps] == [expected, expected]
    task = pipeline.general.task
    assert (task.download_path, task.backup_base_path) == ("/cache/data", "obs://b/o")
    assert pipeline.general.device_category == "NPU"


def test_a_run_keeps_to_one_version_on_every_node(monkeypatch):
    location = folder_of(a="first")
    with fetching_for_a_run(None):
        here = local_path(location)
        monkeypatch.setenv("XDG_CACHE_HOME", str(Path("second node").absolute()))
        there = local_path(location)
        folder_of(a="changed")
        assert (local_path(location), Path(there, "a").read_text(), there != here) == (there, "first", True)
        monkeypatch.setenv("XDG_CACHE_HOME", str(Path("third node").absolute()))
        with pytest.raises(InputError, match="has changed since this run began"):
            local_path(location)


def test_a_wait_for_another_download_is_told():
    first = local_path(folder_of(a="first"))
    with cached("lock")[0].open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert (local_path(url("store"), waiting=held.close), held.closed) == (first, True)


def test_a_version_that_is_in_use_stays_and_a_damaged_one_is_mended():
    first = local_path(folder_of(a="first", b="same"))
    second = local_path(folder_of(a="second"))
    assert (Path(first, "a").read_text(), Path(second, "a").read_text()) == ("first", "second")
    Path(second, "a").write_text("sec")
    Path(second, "b").unlink()
    assert local_path(url("store")) == second
    assert [Path(second, name).read_text() for name in "ab"] == ["second", "same"]


@pytest.mark.parametrize(
    ("listing", "message"),
    [
        ({"a": FileInfo(9)}, r"cannot download .*store/a: 5 of its 9 bytes arrived \(tried 5 times\)"),
        ({"../a": FileInfo(5)}, "the object '../a' cannot be a file"),
        ({}, "there is no file at or below"),
    ],
)
def test_what_differs_from_its_listing_is_not_kept(listing, message, monkeypatch):
    monkeypatch.setattr(FsspecStore, "listing", lambda self: listing)
    with pytest.raises(InputError, match=message):
        local_path(folder_of(a="short"))
    assert cached("a") == []


def test_a_file_comes_from_a_web_server():
    folder_of(**{"weights.pth": "tensors"})
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory="store")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            path = Path(local_path(f"http://127.0.0.1:{server.server_port}/weights.pth"))
        finally:
            server.shutdown()
    assert (path.name, path.read_text()) == ("weights.pth", "tensors")


def test_obs_is_addressed_as_it_demands_and_never_falls_back_to_aws(monkeypatch):
    options = obs_options("obs.cn-north-4.myhuaweicloud.com")
    assert options["endpoint_url"] == "https://obs.cn-north-4.myhuaweicloud.com"
    assert options["config_kwargs"] == {"s3": {"addressing_style": "virtual"}}
    assert options["client_kwargs"] == {"region_name": "cn-north-4"}
    for name in ("OBS_ENDPOINT", "S3_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setitem(sys.modules, "moxing", types.ModuleType("moxing"))  # as the stranger of that name on PyPI
    with pytest.raises(InputError, match="set OBS_ENDPOINT"):
        open_store("obs://bucket/data")


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(InputError, match=r"pip install 'vega-nas\[s3\]'"):
        open_store("s3://bucket/data")


def test_moxing_is_used_where_the_platform_has_it(monkeypatch):
    """The real one exists only in ModelArts' images. This has the calls of its manual, over a folder."""

    def path(location):
        return Path(location.removeprefix("obs://"))

    def stat(location):
        status = path(location).stat()
        return types.SimpleNamespace(
            length=status.st_size, mtime_nsec=status.st_mtime_ns, is_directory=path(location).is_dir()
        )

    def copy(source, target):
        path(target).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path(source), path(target))

    file = types.SimpleNamespace(
        exists=lambda at: path(at).exists(),
        is_directory=lambda at: path(at).is_dir(),
        list_directory=lambda at, recursive: [str(found.relative_to(path(at))) for found in path(at).rglob("*")],
        get_size=lambda at: stat(at).length,
        remove=lambda at, recursive: path(at).unlink(),
        stat=stat,
        copy=copy,
    )
    monkeypatch.setitem(sys.modules, "moxing", types.SimpleNamespace(file=file))
    Path("own").write_text("content")
    remote = RemoteFiles("obs://bucket/data/")
    remote.put(Path("own"), "sub/a")
    assert Path(local_path("obs://bucket/data"), "sub/a").read_text() == "content"
    assert Path(local_path("obs://bucket/data/sub/a")).read_text() == "content"
    remote.remove("sub/a")
    with pytest.raises(transfers.NotFound):
        remote.get(FileRequest("sub/a", None, Path("gone")))
