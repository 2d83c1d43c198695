"""Files appear whole or not at all, whoever else is writing them."""

import http.server
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from helpers import TASK, run, write

from vega.storage import plain_data
from vega.storage.cache import made_once, prepared_folder, prepared_path
from vega.storage.files import atomic_write
from vega.storage.remote.downloads import local_path

KILLED_WRITER = """
import os, pathlib, sys
from vega.storage.files import atomic_write
with atomic_write(pathlib.Path(sys.argv[1])) as file:
    os._exit(0)
"""


def leftovers(folder):
    return list(Path(folder).rglob("*.partial"))


def test_two_writers_of_one_file_do_not_mix_their_content():
    path = Path("shared")
    with atomic_write(path) as first:
        first.write(b"the first writer's")
        first.flush()
        with atomic_write(path) as second:
            second.write(b"second")
        assert path.read_bytes() == b"second"
        first.write(b" content")
    assert path.read_bytes() == b"the first writer's content"
    assert leftovers(".") == []


def test_a_failed_write_keeps_the_old_content_even_of_a_file_with_the_longest_name():
    path = Path("é" * 127)
    path.write_bytes(b"old")
    with pytest.raises(ZeroDivisionError), atomic_write(path) as file:
        file.write(bytes([1 // 0]))
    assert (list(Path().iterdir()), path.read_bytes()) == ([path], b"old")


@pytest.mark.usefixtures("inline")
def test_what_killed_writers_leave_does_not_pile_up():
    write()
    run()
    for path in (TASK / "workers/hpo/1/checkpoint.pth", prepared_path("key")):
        subprocess.run([sys.executable, "-c", KILLED_WRITER, path], check=True)
    assert len(leftovers(TASK)) == len(leftovers(prepared_folder())) == 1
    run(resume=True)
    assert made_once("key", lambda path: path.write_text("made")).read_text() == "made"
    assert leftovers(TASK) == leftovers(prepared_folder()) == []


def test_a_download_goes_through_the_proxy_that_the_environment_names(monkeypatch):
    class Proxy(http.server.SimpleHTTPRequestHandler):
        def translate_path(self, path):
            asked.append(path)
            return "weights"

    asked = []
    Path("weights").write_text("tensors")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", address)
        try:
            assert Path(local_path(f"{address}/w.pth")).read_text() == "tensors"
        finally:
            server.shutdown()
    assert set(asked) == {f"{address}/w.pth"}  # only a proxy is asked for a whole URL


def test_json_has_null_for_numbers_that_are_not_finite_and_keeps_all_else():
    value = {1: (float("nan"), 0.1, "NaN"), "low": {"loss": -float("inf")}, "count": 10**20}
    assert (
        plain_data.to_json(value) == '{"1": [null, 0.1, "NaN"], "low": {"loss": null}, "count": 100000000000000000000}'
    )
