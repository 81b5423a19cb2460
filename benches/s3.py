"""A real S3 server on the loopback address, behind a relay that counts requests. The tests use it too."""

import contextlib
import json
import os
import random
import re
import socket
import subprocess
import threading
import time
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path

BUCKET = "memories"
KEYS = {"owner": "the-owners-secret-key", "reader": "the-readers-secret-key"}
REQUEST = re.compile(rb"(GET|PUT|POST|DELETE|HEAD) (/\S*) HTTP/1\.1\r\n")
LOOPBACK = "127.0.0.1"
# Each keeps other test processes from choosing a port that this one has chosen.
CLAIMS: list[socket.socket] = []


def free_ports() -> Iterator[int]:
    """Below those that the kernel hands out, so that none is taken while the server is down."""
    for port in random.SystemRandom().sample(range(12_000, 32_000), 1000):
        claim = socket.socket(socket.AF_UNIX)
        CLAIMS.append(claim)
        with socket.socket() as probe:
            try:
                claim.bind(f"\0palacefs-test-port-{port}")
                probe.bind((LOOPBACK, port))
            except OSError:
                continue
        yield port


class Seaweed:
    def __init__(self, directory: Path) -> None:
        self.dir, ports = directory, free_ports()
        kinds = [f"{server}.port{kind}" for server in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        self.ports = dict(zip(kinds, ports, strict=False))
        actions = {"owner": ["Read", "Write", "List", "Tagging"], "reader": ["Read", "List"]}
        identities = [
            {"name": name, "credentials": [{"accessKey": name, "secretKey": key}], "actions": actions[name]}
            for name, key in KEYS.items()
        ]
        (directory / "s3.json").write_text(json.dumps({"identities": identities}))
        self.process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        flags = {"ip": LOOPBACK, "ip.bind": LOOPBACK, "dir": self.dir, "s3.config": self.dir / "s3.json"} | self.ports
        flags |= {"s3.port.iceberg": 0, "master.peers": "none", "master.volumeSizeLimitMB": 1000, "volume.max": 100}
        flags |= {"filer.localSocket": self.dir / "filer.sock", "s3.localSocket": self.dir / "s3.sock"}
        weed = Path(os.environ["PALACEFS_TEST_TOOLS"]) / "seaweedfs/bin/weed"
        with (self.dir / "log").open("a") as log:
            command = [str(weed), "server", "-s3", *(f"-{flag}={value}" for flag, value in flags.items())]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, cwd=self.dir, env={"HOME": str(self.dir)})
        deadline = time.monotonic() + 120
        while True:
            try:
                socket.create_connection((LOOPBACK, self.ports["s3.port"])).close()
                self.write("ready", bytes(10_000))
                return
            except OSError:
                if self.process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError((self.dir / "log").read_text()[-3000:]) from None
                time.sleep(0.2)

    def kill(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process = None

    def _filer(self, method: str, name: str, query: str = "", data: bytes | None = None) -> bytes:
        """Reaches the bucket from behind the S3 gateway, as its operator would."""
        url = f"http://{LOOPBACK}:{self.ports['filer.port']}/buckets/{BUCKET}/{urllib.parse.quote(name)}{query}"
        headers = {"Accept": "application/json", "Content-Type": "application/octet-stream"}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(urllib.request.Request(url, data, headers, method=method), timeout=60) as answer:
            return bytes(answer.read())

    def read(self, name: str) -> bytes:
        return self._filer("GET", name)

    def write(self, name: str, data: bytes) -> None:
        self._filer("PUT", name, data=data)

    def delete(self, name: str) -> None:
        self._filer("DELETE", name)

    def sizes(self, prefix: str) -> dict[str, int]:
        """Of the objects below a prefix, by their names there."""
        found: dict[str, int] = {}
        for entry in json.loads(self._filer("GET", f"{prefix}/", "?limit=100000"))["Entries"] or []:
            name = Path(entry["FullPath"]).name
            if entry["Mode"] >> 31:
                found |= {f"{name}/{below}": size for below, size in self.sizes(f"{prefix}/{name}").items()}
            else:
                found[name] = entry["FileSize"]
        return found


class Relay:
    """`before` is called with each request's method and path, once the server has got the start of it."""

    def __init__(self, server: Seaweed) -> None:
        self.port, self.listener = server.ports["s3.port"], socket.create_server((LOOPBACK, 0))
        self.requests: list[tuple[str, str]] = []
        self.uploaded = 0
        self.before: Callable[[str, str], object] = lambda method, path: None
        self.url = f"http://{LOOPBACK}:{self.listener.getsockname()[1]}"
        self.env = {"AWS_ENDPOINT_URL": self.url, "AWS_ALLOW_HTTP": "true", "AWS_REGION": "us-east-1"}
        self.env |= {"AWS_ACCESS_KEY_ID": "owner", "AWS_SECRET_ACCESS_KEY": KEYS["owner"]}
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=[self.listener.accept()[0]], daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with client, contextlib.suppress(OSError), socket.create_connection((LOOPBACK, self.port)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._answer, args=[server, client], daemon=True).start()
            while data := client.recv(1 << 16):
                self.uploaded += len(data)
                if request := REQUEST.match(data):
                    self.requests.append((request[1].decode(), request[2].decode()))
                    server.sendall(data[:-1])
                    data = data[-1:]
                    self.before(*self.requests[-1])
                server.sendall(data)
            server.shutdown(socket.SHUT_RDWR)

    def _answer(self, server: socket.socket, client: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while data := server.recv(1 << 16):
                client.sendall(data)
        with contextlib.suppress(OSError):
            client.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()
