"""A real S3 server, SeaweedFS, behind a relay that lists the requests and can hold a transfer half-way."""

import re
import shutil
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from helpers import needs, wait_until
from hosts import offline_here

KEY, SECRET, BUCKET = "tester-key-id", "the-right-s3-secret", "bucket"
PORT, RELAY_PORT = 8333, 8444
_FLAGS = """-ip=127.0.0.1 -ip.bind=127.0.0.1 -s3 -s3.port.iceberg=0 -master.telemetry=false -master.volumeSizeLimitMB=64
    -volume.max=0 -volume.preStopSeconds=0"""
_REQUEST = re.compile(rb"([A-Z]+ /\S*) HTTP/1.1\r\n")


class Relay:
    def __init__(self):
        self.requests, self._holds = [], {}
        self._listener = socket.create_server(("127.0.0.1", RELAY_PORT), backlog=128)
        threading.Thread(target=self._accept, daemon=True).start()

    @contextmanager
    def holding(self, request, after_bytes=100_000):
        """Stall the first such request once so much has passed either way. The event tells when that is."""
        reached, released = threading.Event(), threading.Event()
        self._holds[request] = after_bytes, reached, released
        try:
            yield reached
        finally:
            del self._holds[request]
            released.set()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, server = self._listener.accept()[0], socket.socket()
                server.connect_ex(("127.0.0.1", PORT))
                exchange = {"request": "", "bytes": 0}
                for ends in ((client, server, True), (server, client, False)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pass_on, args=(*ends, exchange), daemon=True).start()

    def _pass_on(self, source, target, is_request, exchange):
        with source, suppress(OSError):
            while data := source.recv(2**16):
                if is_request and (line := _REQUEST.match(data)):
                    exchange.update(request=line[1].decode(), bytes=0)
                    self.requests.append(exchange["request"])
                exchange["bytes"] += len(data)
                for request, (after_bytes, reached, released) in list(self._holds.items()):
                    if re.match(request, exchange["request"]) and exchange["bytes"] > after_bytes:
                        reached.set()
                        released.wait()
                        raise ConnectionAbortedError
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


class Server:
    def __init__(self, folder):
        from botocore import config, session

        self._folder, self.relay = folder, Relay()
        # A server that has just started answers the odd request with an internal error.
        patient = config.Config(retries={"total_max_attempts": 6}, request_checksum_calculation="when_required")
        self.client = session.Session().create_client("s3", endpoint_url=f"http://127.0.0.1:{PORT}", config=patient)

    def start(self):
        with (self._folder / "log").open("ab") as log:
            words = ["weed", "server", f"-dir={self._folder}", f"-s3.port={PORT}", *_FLAGS.split()]
            self._process = subprocess.Popen(words, stdout=log, stderr=log, cwd=self._folder)
        wait_until(self._works, 120)

    def _works(self):
        assert self._process.poll() is None, (self._folder / "log").read_text()[-3000:]
        with suppress(Exception):
            socket.create_connection(("127.0.0.1", PORT)).close()
            if not self.client.list_buckets()["Buckets"]:
                self.client.create_bucket(Bucket=BUCKET)
            self.put("ready", b"yes" * 1000)
            return self.get("ready")

    def kill(self):
        self._process.kill()
        self._process.wait()

    def put(self, key, content):
        self.client.put_object(Bucket=BUCKET, Key=key, Body=content)

    def put_folder(self, folder, prefix):
        files = [path for path in Path(folder).rglob("*") if path.is_file()]
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda path: self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes()), files))

    def get(self, key):
        return self.client.get_object(Bucket=BUCKET, Key=key)["Body"].read()

    def keys(self, prefix):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
        return [entry["Key"].removeprefix(prefix) for page in pages for entry in page.get("Contents", [])]


@contextmanager
def s3_server(folder):
    needs(shutil.which("weed"), "SeaweedFS's `weed` on PATH")
    with offline_here() as patch:
        patch.setenv("AWS_ACCESS_KEY_ID", KEY)
        patch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{RELAY_PORT}")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        for name in ("AWS_SESSION_TOKEN", "AWS_PROFILE", "http_proxy", "HTTP_PROXY"):
            patch.delenv(name, raising=False)
        server = Server(folder)
        try:
            server.start()
            yield server
        finally:
            server.kill()
            server.relay.close()
