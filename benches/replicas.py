"""palacefs, Litestream and restic each copy one palace to the same S3 server, keep it up to date, and restore it."""

import contextlib
import json
import sqlite3
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path

import s3
from bench import BINARY, TOOLS, Bench, megabytes, row, size_of

WRITES, EACH = 100, 10
# Ten drawers take about this long to embed.
PAUSE = 1.0


def settle(relay: s3.Relay) -> None:
    """Waits until nothing has been written for longer than any of them gathers changes."""
    while True:
        before = relay.uploaded
        time.sleep(12)
        if relay.uploaded - before < 50_000:
            return


def sender_peak(daemon: int, work: Callable[[], object]) -> int:
    """The most that a process which the daemon started to send has had resident during `work`."""
    peak, thread = 0, threading.Thread(target=work)
    thread.start()
    while thread.is_alive():
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError, IndexError):
                if b"\0send\0" in (process / "cmdline").read_bytes():
                    status = (process / "status").read_text()
                    if f"PPid:\t{daemon}\n" in status:
                        peak = max(peak, int(status.split("VmHWM:")[1].split()[0]) << 10)
        time.sleep(0.05)
    assert peak, "the sender was too quick to be seen"
    return peak


def run(bench: Bench, count: int) -> None:
    root, home = bench.home / "root", bench.home
    palace, database = root / "palace", root / "palace/chroma.sqlite3"
    bench.generate(palace, count, searchable_text=True)
    bench.measure(BINARY, "heal", "--quick", palace)
    with contextlib.closing(sqlite3.connect(database)) as db:
        # Litestream needs it.
        db.execute("PRAGMA journal_mode = WAL")
    (home / "s3").mkdir()
    server = s3.Seaweed(home / "s3")
    bench.cleanup.callback(server.kill)
    server.start()
    relays = {name: s3.Relay(server) for name in ("palacefs", "litestream", "restic")}
    bench.env |= relays["palacefs"].env | {"PALACEFS_PASSPHRASE": "a benchmark", "RESTIC_PASSWORD": "a benchmark"}
    url = f"s3://{s3.BUCKET}/palacefs"
    restic = [str(TOOLS / "restic/bin/restic"), "-q", "-r", f"s3:{relays['restic'].url}/{s3.BUCKET}/restic"]
    litestream, config = TOOLS / "litestream/bin/litestream", home / "litestream.yml"
    replica = {"url": f"s3://{s3.BUCKET}/litestream", "endpoint": relays["litestream"].url, "force-path-style": True}
    watched = {"path": str(database), "meta-path": str(home / "meta"), "replica": replica}
    # So that its compactions, which send the first copy again, are not counted against it.
    config.write_text(json.dumps({"dbs": [watched], "levels": [{"interval": "24h"}]}))

    bench.measure(BINARY, "replica", "add", url, palace)
    whole, first = size_of(palace), {"palacefs": relays["palacefs"].uploaded}
    # The same again by the guard, for its memory.
    next(bench.ledgers.glob("*/replica-*.sent")).unlink()
    bench.mount(root, "--snapshot-every=0s")
    peak = sender_peak(bench.ask("status", root)["pid"], lambda: bench.await_sent(palace))
    branch = bench.ask("replica", "list", palace)["replicas"][0]["branch"]
    bench.measure(*restic, "init")
    bench.measure(*restic, "backup", palace)
    with subprocess.Popen(
        [litestream, "replicate", "-config", config], env=bench.env, stdout=subprocess.DEVNULL
    ) as streaming:
        bench.cleanup.callback(streaming.kill)
        while relays["litestream"].uploaded < 1e6:
            assert streaming.poll() is None
            time.sleep(1)
        settle(relays["litestream"])
        first |= {name: relays[name].uploaded for name in ("litestream", "restic")}
        before = {name: (relay.uploaded, len(relay.requests)) for name, relay in relays.items()}
        with contextlib.closing(bench.chroma()) as chroma:
            chroma.do("open", palace=str(palace))
            for n in range(WRITES):
                time.sleep(max(0, PAUSE - chroma.do("add", start=10**7 + n * EACH, calls=1, size=EACH)[0]))
        bench.await_sent(palace)
        settle(relays["litestream"])
        streaming.terminate()
    bench.measure(BINARY, "unmount", root)
    bench.measure(*restic, "backup", palace)
    more = {
        name: (relay.uploaded - before[name][0], len(relay.requests) - before[name][1])
        for name, relay in relays.items()
    }

    seconds = {
        "palacefs": bench.measure(BINARY, "restore", "--from", url, "--branch", branch, "--to", home / "restored")[0],
        "litestream": bench.measure(litestream, "restore", "-config", config, "-o", home / "streamed.db", database)[0],
        "restic": bench.measure(*restic, "restore", "latest", "--target", home / "unpacked")[0],
    }
    for path in (home / "restored/chroma.sqlite3", home / "streamed.db", next(home.glob("unpacked/**/chroma.sqlite3"))):
        with contextlib.closing(sqlite3.connect(path)) as db:
            assert db.execute("SELECT count(*) FROM embeddings").fetchone() == (count + WRITES * EACH,)

    row(
        f"{count:,} drawers, {megabytes(whole)}",
        "first copy",
        f"{WRITES * EACH:,} more",
        "requests for those",
        "restore",
    )
    row(*["---"] * 5)
    for name in relays:
        row(name, megabytes(first[name]), f"{more[name][0] / 1e6:.1f} MB", more[name][1], f"{seconds[name]:.0f} s")
    print(f"\nfirst copy: {first['palacefs'] / first['restic']:.2f} x restic's")
    print(f"increments: {more['palacefs'][0] / more['litestream'][0]:.3f} x Litestream's")
    print(f"the guard's sender, for a first copy: {megabytes(peak)} of memory")
