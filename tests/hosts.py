"""Keeping engines off the network, in a namespace or on test hosts, and seeing where they listen."""

import ctypes
import importlib.util
import ipaddress
import shutil
import struct
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from helpers import ROOT, needs, wait_until

HOROVOD, RAY = (importlib.util.find_spec(name) for name in ("horovod", "ray"))
QUIET = ["env", "RAY_USAGE_STATS_ENABLED=0", "AWS_EC2_METADATA_DISABLED=true"]
LOOPBACK = {"127.0.0.1", "::1"}
_ESTABLISHED = "01"  # in the kernel's tables of sockets
# An interface that leads nowhere. The machine is named after it, since engines listen where the host's name points.
_LIKE_A_SERVER = """
ip link set lo up
ip link add eth0 type veth peer name unplugged
ip address add 10.77.0.1/24 dev eth0
ip link set eth0 up
ip link set unplugged up
hostname 10.77.0.1
exec "$@"
"""


def needs_namespaces():
    allowed = shutil.which("ip") and subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode == 0
    needs(allowed, "iproute2, and the right to make network namespaces")


def offline(*command):
    needs_namespaces()
    return ["unshare", "--net", "--uts", "sh", "-ec", _LIKE_A_SERVER, "sh", *QUIET, *map(str, command)]


def run_offline(*command, timeout=240, **options):
    """Run a command in a namespace of its own. The result's `listened` holds every address and port that listened."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(offline(*command), **pipes, **options) as process, listeners(process.pid) as listened:
        try:
            printed = process.communicate(timeout=timeout)
        finally:
            process.kill()
    done = subprocess.CompletedProcess(command, process.returncode, *printed)
    done.listened = listened
    return done


@contextmanager
def listeners(pid):
    """Collect the TCP and UDP sockets, of IPv4 and IPv6, that listen in a process's namespace during the block."""
    found, finished = set(), threading.Event()
    ours = Path("/proc/thread-self/ns/net").readlink()

    def watch():
        while not finished.wait(0.05):
            with suppress(OSError):  # the process has ended
                if Path(f"/proc/{pid}/ns/net").readlink() != ours:
                    found.update(_listening_now(pid))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield found
    finally:
        finished.set()
        watcher.join()


def _listening_now(pid):
    for table, listening in {"tcp": "0A", "tcp6": "0A", "udp": "07", "udp6": "07"}.items():
        path = Path(f"/proc/{pid}/net/{table}")
        for row in map(str.split, path.read_text().splitlines()[1:] if path.exists() else []):
            own, peer = map(_endpoint, row[1:3])
            if row[3] == listening:
                yield own
            elif row[3] == _ESTABLISHED and table.startswith("tcp") and own[0] == peer[0] not in LOOPBACK:
                yield min(own, peer)  # Horovod's ranks listen only for a moment, but their connections show where


def _endpoint(written):
    digits, port = written.split(":")
    words = [int(digits[start : start + 8], 16) for start in range(0, len(digits), 8)]
    address = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
    return str(getattr(address, "ipv4_mapped", None) or address), int(port, 16)


def addresses(listened, but_ports=()):
    return {address for address, port in listened if port not in but_ports}


def assert_only_loopback(listened, but_ports=()):
    found = addresses(listened, but_ports)
    assert found, "nothing was seen to listen, so nothing is shown"
    assert found <= LOOPBACK, sorted(listened)


@contextmanager
def offline_here():
    """Give this thread, and the threads and processes that it starts, a network of loopback alone."""
    needs_namespaces()
    libc, new_network = ctypes.CDLL(None), 0x40000000
    with Path("/proc/thread-self/ns/net").open() as outside, pytest.MonkeyPatch.context() as patch:
        assert libc.unshare(new_network) == 0
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            for setting in QUIET[1:]:
                patch.setenv(*setting.split("="))
            yield patch
        finally:
            assert libc.setns(outside.fileno(), new_network) == 0


class Host:
    """Has its own network, mounts and processes. Ending its first process ends them all, as a power cut would."""

    def __init__(self, address):
        self.address = address
        flags = ["--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
        self._outer = subprocess.Popen(
            ["unshare", *flags, "sh", "-c", "echo; while :; do sleep 1; done"], stdout=subprocess.PIPE
        )
        self._outer.stdout.readline()
        self.pid = psutil.Process(self._outer.pid).children()[0].pid
        self.shell("ip link set lo up; mount -t tmpfs none /run; mount -t tmpfs none /dev/shm")

    def command(self, *words, cwd="/"):
        return [
            "nsenter",
            "-t",
            str(self.pid),
            "-n",
            "-m",
            "-u",
            "-p",
            *QUIET[:1],
            "-C",
            str(cwd),
            *QUIET[1:],
            *map(str, words),
        ]

    def shell(self, script, *arguments, text=None):
        done = subprocess.run(
            self.command("sh", "-ec", script, "sh", *arguments), input=text, text=True, capture_output=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def start(self, *words):
        return subprocess.Popen(self.command(*words), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def hide(self, *folders):
        """Give it empty folders of its own, but leave it the installed code."""
        kept = dict(enumerate([ROOT, Path(sys.prefix), Path(sys.base_prefix)]))
        for number, path in kept.items():
            self.shell('mkdir "$2"; mount --rbind "$1" "$2"', path, f"/run/{number}")
        for folder in folders:
            self.shell('test ! -d "$1" || mount -t tmpfs none "$1"', folder)
        for number, path in kept.items():
            self.shell('mkdir -p "$1"; mount --rbind "$2" "$1"', path, f"/run/{number}")

    def let_in(self, other):
        """Run an ssh server that takes the other host's key."""
        needs(Path("/usr/sbin/sshd").exists(), "openssh-server")
        key = other.shell("ssh-keygen -qt ed25519 -N '' -f /run/key; cat /run/key.pub")
        config = "IdentityFile /run/key\nUserKnownHostsFile /run/known_hosts\n"
        other.shell("mount -t tmpfs none /etc/ssh; cat >/etc/ssh/ssh_config", text=config)
        self.shell("mkdir /run/sshd; cat >/run/keys; ssh-keygen -qt ed25519 -N '' -f /run/host", text=key)
        options = ["AuthorizedKeysFile=/run/keys", "StrictModes=no", "UsePAM=yes", "SetEnv=OMP_NUM_THREADS=1"]
        self.start("/usr/sbin/sshd", "-D", "-f", "/dev/null", "-h", "/run/host", *(f"-o{option}" for option in options))
        wait_until(lambda: ":22 " in self.shell("ss -ltn"))

    def kill(self):
        self._outer.kill()
        self._outer.wait()
        self._outer.stdout.close()


@contextmanager
def two_hosts():
    """The first sees the test's folder, and the second shares no writable folder with it."""
    needs_namespaces()
    with ExitStack() as stack:
        hosts = []
        for number in (1, 2):
            hosts.append(Host(f"10.77.0.{number}"))
            stack.callback(hosts[-1].kill)
        link = f"ip link add eth0 netns {hosts[0].pid} type veth peer name eth0 netns {hosts[1].pid}"
        subprocess.run(["unshare", "-n", *link.split()], check=True)
        names = "127.0.0.1 localhost\n10.77.0.1 host1\n10.77.0.2 host2\n"
        for number, host in enumerate(hosts, start=1):
            host.shell(
                'ip address add "$1/24" dev eth0; ip link set eth0 up; hostname "$2"', host.address, f"host{number}"
            )
            host.shell("cat >/run/hosts; mount --bind /run/hosts /etc/hosts", text=names)
        hosts[1].hide(Path.cwd(), "/tmp")
        yield hosts
