"""Where the daemon cannot tell who is calling, it says so and still loses nothing."""

import os
import subprocess
from pathlib import Path

import pytest

from rig import failing

OWN_PID_NAMESPACE = ["unshare", "--pid", "--fork", "--kill-child"]


@pytest.mark.parametrize("file", ["stat", "status"])
def test_a_caller_that_cannot_be_looked_up_is_not_taken_for_dead(rig, file):
    writer = rig.seed().mount().client().put(250, 260)
    paths = [Path("/proc", task, file) for task in os.listdir(f"/proc/{writer.pid}/task")]
    tracer = rig.spawn(*failing("openat", "EMFILE", paths), "-p", str(rig.daemon.pid), stderr=subprocess.PIPE)
    assert b"attached" in tracer.stderr.readline()
    writer.put(260, 620).close()
    tracer.terminate()
    tracer.wait()
    rig.crash()
    rig.verdict()


@pytest.mark.parametrize("seeded", [False, True])
def test_two_writers_outside_the_daemons_pid_namespace_lose_nothing(rig, seeded):
    (rig.seed() if seeded else rig).mount(under=OWN_PID_NAMESPACE)
    first = rig.client().put(250, 260)
    second = rig.client("old")
    for start in range(260, 900, 160):
        first.put(start, start + 80).put(250, 260, version=start)
        second.put(start + 80, start + 160).delete(start, start + 5)
    assert "cannot be identified" in rig.problems()
    rig.verdict()


def test_chroma_0_6_outside_the_daemons_pid_namespace_loses_nothing(rig):
    writer = rig.mount(under=OWN_PID_NAMESPACE).client("legacy").put(0, 700, batch=350)
    rig.client("legacy").put(700, 1050, batch=350).close()
    rig.audit(stack="legacy")
    rig.run("quarantine", rig.segment())
    writer.put(1050, 1400, batch=350).close()
    rig.audit(stack="legacy")
    rig.unmount()
    rig.audit(stack="legacy")


def test_two_writers_that_hidepid_hides_lose_nothing(rig):
    """Without the right to trace, the daemon sees none of the test's processes."""
    hidden = 'mount --make-private /proc; mount -t proc -o hidepid=2,gid=4242 proc /proc; exec "$@"'
    blind = ["setpriv", "--bounding-set=-sys_ptrace", "--clear-groups"]
    subprocess.run(["mount", "--bind", "--make-shared", rig.home, rig.home], check=True)
    rig.seed().mount(under=["unshare", "-m", "--propagation", "unchanged", "sh", "-ec", hidden, "sh", *blind])
    first, second = rig.client(), rig.client()
    for start in range(250, 900, 160):
        first.put(start, start + 80)
        second.put(start + 80, start + 160)
    assert "cannot be identified" in rig.problems()
    rig.verdict()
