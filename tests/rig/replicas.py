"""A store for a replica, in a directory or in a bucket, and the machines that use it."""

import json
import os
import shutil
import subprocess
import threading

import s3

from . import Rig, until

PASSPHRASE = "correct horse battery stäple"
ON_S3 = "PALACEFS_TEST_S3" in os.environ


class Store:
    """Only commands get its variables. A guard has none of them, as under a service."""

    def __init__(self, rig, url, variables):
        self.rig, self.url, self.machines = rig, url, []
        self.env = variables | {"PALACEFS_PASSPHRASE": PASSPHRASE}

    def add(self, rig=None, **how):
        rig = rig or self.rig
        return rig.run("replica", "add", self.url, rig.palace, **{"env": self.env} | how)

    def lag(self, rig=None):
        rig = rig or self.rig
        (lag,) = rig.json("replica", "list", rig.palace, exit=None)["replicas"]
        return lag

    def sync(self, rig=None, **how):
        rig = rig or self.rig
        return rig.run("replica", "sync", rig.palace, **how)

    def await_sent(self):
        """The guard has sent all that the palace holds. `history` has it record that, and sends nothing itself."""
        self.rig.run("history", self.rig.palace)
        until(lambda: self.lag()["up_to_date"], "the replica to catch up")

    def machine(self):
        """Another home, with nothing in it."""
        home = self.rig.home / f"machine {len(self.machines)}"
        home.mkdir()
        self.machines.append(machine := Rig(home))
        machine.root.rmdir()
        machine.options, machine.stack = self.rig.options, self.rig.stack
        return machine

    def restore(self, *flags, machine=None, **how):
        """Returns the machine, with the command's outcome as `done`."""
        machine = machine or self.machine()
        machine.done = machine.run("restore", "--from", self.url, *flags, machine.palace, **{"env": self.env} | how)
        return machine

    def contents(self):
        return {name: self.read(name) for name in self.names()}

    def note(self, **changes):
        (path,) = self.rig.ledger_dir().glob("replica-*.sent")
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    def close(self):
        for machine in self.machines:
            machine.stop()


class Directory(Store):
    """On a disk that can be unplugged, which leaves its mount point."""

    def __init__(self, rig):
        self.disk, self.point = rig.home / "usb disk", rig.home / "media"
        self.disk.mkdir()
        self.point.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200m", "tmpfs", self.disk], check=True)
        self.dir, self.watcher = self.disk / "copies", None
        super().__init__(rig, (self.point / "copies").as_uri(), {})
        self.come_back()

    def names(self):
        found = (path for path in self.dir.rglob("*") if path.is_file())
        return sorted(str(path.relative_to(self.dir)) for path in found)

    def read(self, name):
        return (self.dir / name).read_bytes()

    def write(self, name, data):
        (self.dir / name).parent.mkdir(parents=True, exist_ok=True)
        (self.dir / name).write_bytes(data)

    def delete(self, name):
        (self.dir / name).unlink()

    def go_away(self):
        subprocess.run(["umount", "-l", self.point], check=True)

    def clear_mount_point(self):
        """Only the object that was under way can have landed there."""
        landed = [path for path in self.point.rglob("*") if path.is_file()]
        assert len(landed) <= 1, landed
        shutil.rmtree(self.point / "copies", ignore_errors=True)

    def come_back(self):
        if self.watcher:
            self.watcher.join()
            self.clear_mount_point()
        assert not list(self.point.iterdir()), "the mount point was written to"
        subprocess.run(["mount", "--bind", self.disk, self.point], check=True)

    def go_away_while_written(self):
        (branch,) = self.dir.glob("branches/*")
        before = set(os.listdir(branch))

        def watch():
            until(lambda: set(os.listdir(branch)) - before, "a write")
            self.go_away()

        self.watcher = threading.Thread(target=watch)
        self.watcher.start()

    def activity(self):
        """Changes with each request: every attempt starts by reading the label."""
        label = self.dir / "replica.json"
        if label.stat().st_atime > 1:
            os.utime(label, (1, 2))
            self.reads = getattr(self, "reads", 0) + 1
        return self.reads


class Bucket(Store):
    def __init__(self, rig, server):
        self.server, self.relay, self.prefix = server, s3.Relay(server), f"my copies/{rig.home.name}"
        super().__init__(rig, f"s3://{s3.BUCKET}/{self.prefix}", self.relay.env)

    def names(self):
        try:
            return sorted(self.server.sizes(self.prefix))
        except OSError as error:
            assert error.code == 404
            return []

    def read(self, name):
        return self.server.read(f"{self.prefix}/{name}")

    def write(self, name, data):
        self.server.write(f"{self.prefix}/{name}", data)

    def delete(self, name):
        self.server.delete(f"{self.prefix}/{name}")

    def go_away(self):
        self.server.kill()

    def come_back(self):
        self.relay.before = lambda method, path: None
        self.server.start()

    def go_away_while_written(self):
        def kill(method, path):
            if [method for method, _ in self.relay.requests[start:]].count("PUT") == 2:
                self.go_away()

        start, self.relay.before = len(self.relay.requests), kill

    def activity(self):
        return len(self.relay.requests)

    def close(self):
        super().close()
        self.relay.close()
        if not self.server.process:
            self.server.start()


def held(machine):
    """{drawer: version} by a real Chroma, which must find each vector right."""
    client = machine.client()
    rows = client.call("contents")
    client.close()
    assert all(right for _, _, right in rows)
    return {n: version for n, version, _ in rows}
