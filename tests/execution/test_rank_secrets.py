"""Nothing from a peer is decoded until that peer has proved the run's secret, and nothing listens where it need not."""

import http.client
import json
import os
import pickle
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from helpers import needs, wait_until
from hosts import HOROVOD

import vega
from vega.execution.ranks.copies import leading_the_copies
from vega.execution.ranks.group import free_port
from vega.execution.ranks.handshake import CopyServer, admit, find_secret, offer_secret, reach_the_driver
from vega.execution.ranks.identity import confine_engines, this_copy
from vega.execution.ranks.signing import SignedCollectives, Signer, WrongSecret
from vega.horovod.install import PATCH_MARK
from vega.horovod.rank import _require_listening_at
from vega.horovod.start import client_settings, serving

SECRET = b"the secret of this test's run"


class Telltale:
    """Leaves a file behind when it is unpickled."""

    def __reduce__(self):
        return Path.touch, (Path("decoded").absolute(),)


class GlooRank(SignedCollectives):
    """A rank on real Gloo that needs only a thread, which torch's one default group would not allow."""

    def __init__(self, store, rank, secret):
        super().__init__(rank, 2, secret)
        self.group = torch.distributed.ProcessGroupGloo(store, rank, 2, timedelta(seconds=20))

    def _gather_bytes(self, own):
        each = [torch.empty_like(own) for _ in range(2)]
        self.group.allgather([each], [own]).wait()
        return each

    def _broadcast_bytes(self, tensor):
        self.group.broadcast([tensor]).wait()


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    os.putenv("GLOO_SOCKET_IFNAME", "lo")
    yield
    os.unsetenv("GLOO_SOCKET_IFNAME")


def on_two_ranks(secrets, act):
    """Return what each rank returned or raised."""
    store = torch.distributed.HashStore()

    def run(rank):
        ranks = GlooRank(store, rank, secrets[rank])
        try:
            return act(ranks)
        except (WrongSecret, RuntimeError) as error:
            return type(error)

    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(run, (0, 1)))


def test_ranks_with_one_secret_exchange_values_of_any_length():
    def act(ranks):
        return ranks.gather("x" * 1000 * ranks.rank), ranks.agree({"from": ranks.rank}), ranks.gather(None)

    assert on_two_ranks([SECRET] * 2, act) == [(["", "x" * 1000], {"from": 0}, [None, None])] * 2
    on_two_ranks([SECRET] * 2, lambda ranks: ranks.agree(Telltale()))
    assert Path("decoded").exists()


@pytest.mark.parametrize("call", ["gather", "agree"])
@pytest.mark.parametrize("other", [b"another secret", b""])
def test_a_value_from_a_rank_with_a_wrong_secret_or_none_is_not_unpickled(call, other):
    assert on_two_ranks([other, SECRET], lambda ranks: getattr(ranks, call)(Telltale()))[1] is WrongSecret
    assert not Path("decoded").exists()


def test_a_message_that_was_changed_repeated_or_sent_in_anothers_name_is_refused():
    header = Signer(SECRET, "rank 1").header_for(b"message")
    reader = Signer(SECRET, "rank 1")
    assert (reader.length_in(header), reader.checked(header, b"message")) == (7, b"message")
    with pytest.raises(WrongSecret):
        reader.checked(header, b"massage")
    with pytest.raises(WrongSecret):
        reader.length_in(header)
    with pytest.raises(WrongSecret, match="from rank 2"):
        Signer(SECRET, "rank 2").length_in(header)
    with pytest.raises(WrongSecret):
        Signer(SECRET, "rank 1").length_in(b"\xff" + header[1:])


def be_copy(rank, port, **more):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), **more)
    return this_copy()


def test_copy_zero_admits_only_a_copy_with_the_secret_and_then_stops_listening():
    port = free_port("127.0.0.1")
    with closing(CopyServer(be_copy(0, port))) as server, socket.create_connection(("127.0.0.1", port)):
        with socket.create_connection(("127.0.0.1", port), 20) as unsigned:
            unsigned.sendall(pickle.dumps(Telltale()).ljust(200))
            wait_until(lambda: server._refused)
        with pytest.raises(vega.InputError, match="did not accept this copy's secret"):
            reach_the_driver(be_copy(1, port, VEGA_RUN_SECRET="that of some other run"))
        assert (server.links, Path("decoded").exists()) == ({}, False)

        link = reach_the_driver(be_copy(1, port, VEGA_RUN_SECRET=""))  # though the first caller still says nothing
        server.require(2)
        with link.connection:
            server.links[1].send("start", b"two words")
            assert link.receive() == ("start", b"two words")
        wait_until(lambda: server._listener.fileno() < 0)
        assert not list(Path("/tmp").glob(f".vega-nas-run-{server._run.hex()}"))


def test_a_copy_takes_no_snapshot_that_its_driver_has_not_signed():
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as threads:

        def drive():
            with listener.accept()[0] as connection:
                admit(connection, bytes(16), SECRET)
                message = b"start 1 " + vega.execution.snapshot.packed(Telltale())
                connection.sendall(Signer(b"another secret", "the driver").header_for(message) + message)

        be_copy(1, listener.getsockname()[1], VEGA_RUN_SECRET=SECRET.decode())
        driver = threads.submit(drive)
        with pytest.raises(WrongSecret, match="from the driver"), leading_the_copies():
            pass
        driver.result()
    assert not Path("decoded").exists()


def test_a_secret_is_trusted_only_in_a_private_folder_and_only_if_it_is_long_enough():
    os.environ["HOME"] = str(Path.cwd())
    with offer_secret(b"run", "10.77.0.1") as secret:
        assert find_secret(b"run", "10.77.0.1") == secret
        (folder,) = Path().glob(".vega-nas-run-*")
        folder.chmod(0o777)
        with pytest.raises(vega.InputError, match="not this user's private folder"):
            find_secret(b"run", "10.77.0.1")
    assert not folder.exists()
    os.environ["VEGA_RUN_SECRET"] = "1234"
    with pytest.raises(vega.InputError, match="at least 16 characters"):
        find_secret(b"run", "10.77.0.1")


@pytest.mark.parametrize(
    ("variables", "driver"),
    [
        ("RANK=1 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_ADDR=gpu1", "127.0.0.1"),
        ("RANK=1 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2 MASTER_ADDR=gpu1", "gpu1"),
        ("RANK=1 WORLD_SIZE=2 MASTER_ADDR=gpu1", "gpu1"),
        ("RANK=1 WORLD_SIZE=2 MASTER_ADDR=gpu1 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=1", "127.0.0.1"),
        ("RANK=1 WORLD_SIZE=2 MASTER_ADDR=gpu1 SLURM_STEP_NUM_TASKS=1 SLURM_STEP_NUM_NODES=1", "gpu1"),
        ("RANK_ID=1 RANK_SIZE=2 VC_WORKER_HOSTS=gpu1", "127.0.0.1"),
        ("RANK_ID=1 RANK_SIZE=2 VC_WORKER_HOSTS=gpu1,gpu2", "gpu1"),
        ("RANK_ID=1 RANK_SIZE=2 MASTER_ADDR=gpu1 RANK_TABLE_FILE=table.json", "127.0.0.1"),
        ("RANK_ID=1 RANK_SIZE=4 MASTER_ADDR=gpu1 RANK_TABLE_FILE=table.json", "gpu1"),
    ],
)
def test_copies_that_are_known_to_share_a_machine_meet_at_loopback(variables, driver):
    devices = [{"device_id": str(rank), "rank_id": str(rank)} for rank in (0, 1)]
    Path("table.json").write_text(json.dumps({"server_list": [{"server_id": "gpu1", "device": devices}]}))
    os.environ.update(variable.split("=") for variable in variables.split())
    assert this_copy().driver == driver


def test_copies_on_several_hosts_refuse_to_listen_on_every_interface():
    os.environ.update(RANK="0", WORLD_SIZE="2", LOCAL_WORLD_SIZE="1", MASTER_ADDR="0.0.0.0")
    with pytest.raises(vega.InputError, match=r"no other can reach; MASTER_ADDR"), leading_the_copies():
        pass


def test_on_one_machine_a_clusters_settings_do_not_open_nccl_or_hccl():
    os.environ.update(NCCL_SOCKET_IFNAME="eth0", NCCL_COMM_ID="10.77.0.1:1234", HCCL_IF_IP="10.77.0.1")
    confine_engines("127.0.0.1")
    assert os.environ["NCCL_SOCKET_IFNAME"] == os.environ["HCCL_SOCKET_IFNAME"] == "=lo"
    assert not {"NCCL_COMM_ID", "HCCL_IF_IP"} & os.environ.keys()


@pytest.mark.slow
def test_a_build_of_horovod_that_goes_by_the_hosts_name_is_refused_where_that_is_another_address(monkeypatch):
    needs(HOROVOD, "Horovod")
    monkeypatch.delattr(f"horovod.{PATCH_MARK}", raising=False)
    monkeypatch.setattr(socket, "gethostname", lambda: "127.0.1.1")
    _require_listening_at("127.0.0.1")
    monkeypatch.setattr(socket, "gethostname", lambda: "10.77.0.1")
    _require_listening_at("10.77.0.1")
    with pytest.raises(vega.RunFailed, match=r"would listen at 10\.77\.0\.1 instead of 127.*vega install-horovod"):
        _require_listening_at("127.0.0.1")


@pytest.mark.slow
def test_horovods_rendezvous_serves_only_those_who_know_the_secret():
    needs(HOROVOD, "Horovod")
    with serving("127.0.0.1", SECRET, []) as port:

        def ask(method, secret, body=None):
            address = client_settings("127.0.0.1", port, secret or b"")["HOROVOD_GLOO_RENDEZVOUS_ADDR"]
            start = f"/{address.partition('/')[2]}:{port}" if secret else ""
            with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
                connection.request(method, f"{start}/global/0", body)
                answer = connection.getresponse()
                return answer.status, answer.read()

        assert ask("PUT", SECRET, b"an address")[0] == 200
        for secret in (b"another secret", None):
            assert {ask(method, secret)[0] for method in ("PUT", "GET", "HEAD", "DELETE")} == {403}
        assert ask("GET", SECRET) == (200, b"an address")
