"""Real ChromaDB processes, one forked for each connection and driven by JSON lines.

Forking after the import and before any client exists gives a fresh Chroma in milliseconds.
Drawer n at a given version always has the same text and vector, so any process can tell right from wrong.
"""

import contextlib
import importlib
import json
import logging
import os
import signal
import socket
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor

import chromadb
import numpy as np

# What a first client would import, which is most of the time that one takes to start.
LAZY = """api.rust api.segment db.impl.sqlite execution.executor.local segment.impl.manager.local
    segment.impl.metadata.sqlite telemetry.product.posthog"""
for module in LAZY.split():
    with contextlib.suppress(ImportError):
        importlib.import_module(f"chromadb.{module}")

# 0.6 only logs an error that comes while it applies a row, and acknowledges the call.
SWALLOWED = []
logging.getLogger("chromadb.db.mixins.embeddings_queue").addFilter(lambda _: SWALLOWED.append(sys.exception()) or True)


class Client:
    def open(self, palace, name="mempalace_drawers", sync=100, space="cosine", dim=24, m=16, texts=True, clusters=0):
        self.db = chromadb.PersistentClient(palace, chromadb.Settings(anonymized_telemetry=False))
        settings = {"hnsw:space": space, "hnsw:sync_threshold": sync, "hnsw:batch_size": min(sync, 100), "hnsw:M": m}
        self.col = self.db.get_or_create_collection(name, metadata=settings, embedding_function=None)
        self.space, self.texts = space, texts
        # Text embeddings have few intrinsic dimensions; pure noise would ruin any index's recall.
        self.basis = np.random.default_rng(0).normal(size=(16, dim)) / 20
        self.centres = np.random.default_rng(1).normal(size=(clusters, dim))

    def vector(self, n, version):
        if len(self.centres):
            centre = self.centres[n % len(self.centres)]
            return np.random.default_rng([n, version]).normal(centre).astype(np.float32)
        return (np.random.default_rng([n, version]).normal(size=16) @ self.basis).astype(np.float32)

    def vectors(self, drawers):
        return [self.vector(n, version).tolist() for n, version in drawers]

    def write(self, how, ns, version):
        getattr(self.col, how)(
            ids=[f"drawer_{n}" for n in ns],
            embeddings=[self.vector(n, version) for n in ns],
            documents=[f"memory {n} version {version}" for n in ns] if self.texts else None,
            metadatas=[{"wing": f"wing_{n % 5}", "version": version} for n in ns],
        )

    def write_in_a_new_thread(self, **call):
        """0.6 has a connection for each thread, so this opens the database afresh and keeps the open index."""
        ThreadPoolExecutor(1).submit(self.write, **call).result()

    def sync_directory(self, path):
        os.fsync(descriptor := os.open(path, os.O_RDONLY))
        os.close(descriptor)

    def swallowed_sqlite_errors(self):
        """Those since it was last asked. A busy database rolls nothing back."""
        errors = [str(error) for error in SWALLOWED if isinstance(error, sqlite3.Error) and "locked" not in str(error)]
        SWALLOWED.clear()
        return errors

    def delete(self, ns):
        self.col.delete(ids=[f"drawer_{n}" for n in ns])

    def retag(self, ns, room="moved"):
        self.col.update(ids=[f"drawer_{n}" for n in ns], metadatas=[{"room": room} for _ in ns])

    def revector(self, ns, version):
        self.col.update(ids=[f"drawer_{n}" for n in ns], embeddings=[self.vector(n, version) for n in ns])

    def put_odd(self, name, text, n):
        self.col.upsert(ids=[name], embeddings=[self.vector(n, 0)], documents=[text])

    def has_odd(self, name, n):
        return bool(np.allclose(self.col.get(ids=[name], include=["embeddings"])["embeddings"][0], self.vector(n, 0)))

    def containing(self, text):
        return len(self.col.get(where_document={"$contains": text}, include=[])["ids"])

    def directions(self):
        """The drawers whose vector points the right way, whatever its length."""
        got = self.col.get(include=["embeddings", "metadatas"])
        found = zip(got["ids"], got["embeddings"], got["metadatas"], strict=True)
        pairs = ((int(name.split("_")[1]), vector, metadata["version"]) for name, vector, metadata in found)
        return [n for n, vector, v in pairs if np.corrcoef(vector, self.vector(n, v))[0, 1] > 0.9999]

    def send(self, how, **arguments):
        getattr(self.col, how)(**arguments)

    def dump(self, palace):
        db, found = chromadb.PersistentClient(palace, chromadb.Settings(anonymized_telemetry=False)), {}
        for listed in db.list_collections():
            collection = db.get_collection(listed if isinstance(listed, str) else listed.name)
            got = collection.get(include=["documents", "uris", "metadatas", "embeddings"])
            # repr tells 1 from 1.0 and from True.
            typed = [{key: repr(value) for key, value in (metadata or {}).items()} for metadata in got["metadatas"]]
            vectors = [[round(float(x), 3) for x in vector] for vector in got["embeddings"]]
            drawers = zip(got["documents"], got["uris"], typed, vectors, strict=True)
            found[collection.name] = [collection.metadata, dict(zip(got["ids"], drawers, strict=True))]
        return found

    def modify(self, **changes):
        self.col.modify(**changes)

    def drop(self):
        self.db.delete_collection(self.col.name)

    def search(self, n, version=0, k=5, wing=None):
        found = self.col.query([self.vector(n, version)], n_results=k, where=wing and {"wing": wing}, include=[])
        return [int(name.split("_")[1]) for name in found["ids"][0]]

    def preflight(self, palace):
        """The quarantine passes that the installed MemPalace runs on every cold start."""
        from mempalace.backends import chroma

        return chroma.quarantine_invalid_hnsw_metadata(palace) + chroma.quarantine_stale_hnsw(palace)

    def contents(self):
        """[n, version by SQLite, whether its text and its vector are that version's] for every drawer."""
        rows = []
        listed = self.col.get(include=["metadatas", "documents"])
        stored = {}
        for start in range(0, len(listed["ids"]), 500):
            self._fetch(listed["ids"][start : start + 500], stored)
        for name, metadata, text in zip(listed["ids"], listed["metadatas"], listed["documents"], strict=True):
            n, version = int(name.split("_")[1]), metadata["version"]
            right = name in stored and np.allclose(stored[name], self.vector(n, version), atol=1e-5)
            rows.append([n, version, bool(right) and text in (None, f"memory {n} version {version}")])
        return rows

    def records(self, ns=None):
        got = self.col.get(ids=ns and [f"drawer_{n}" for n in ns], include=["documents", "metadatas"])
        return list(zip(got["ids"], got["documents"], got["metadatas"], strict=True))

    def _fetch(self, ids, into):
        try:
            got = self.col.get(ids=ids, include=["embeddings"])
            into.update(dict(zip(got["ids"], got["embeddings"], strict=True)))
        except Exception:
            # Asked for a lost vector, 0.6 raises any kind of error, or returns fewer vectors than ids.
            for one in ids if len(ids) > 1 else []:
                self._fetch([one], into)

    def recall(self, drawers, queries=200, k=10):
        """Recall@k against brute force, and the drawers returned that should not exist."""
        ns = np.array([n for n, _ in drawers])
        data = np.array(self.vectors(drawers))
        probes = np.array([self.vector(10**9 + q, 0) for q in range(queries)])
        if self.space == "cosine":
            data /= np.linalg.norm(data, axis=1, keepdims=True)
        scores = probes @ data.T - ((data**2).sum(axis=1) / 2 if self.space == "l2" else 0)
        best = ns[np.argsort(-scores, axis=1)[:, :k]]
        answers = self.col.query(probes, n_results=k, include=[])["ids"]
        found = [{int(name.split("_")[1]) for name in names} for names in answers]
        hits = sum(len(answer & set(truth)) for answer, truth in zip(found, best, strict=True))
        return hits / best.size, sorted(set().union(*found) - set(ns.tolist()))


def converse(connection):
    import resource  # Windows has none, and uses `Client` alone.

    # A damaged link file can grow until the disk is full.
    resource.setrlimit(resource.RLIMIT_FSIZE, (4 << 30, 4 << 30))
    client, stream = Client(), connection.makefile("rw")
    print(json.dumps({"ok": os.getpid()}), file=stream, flush=True)
    for line in stream:
        call = json.loads(line)
        try:
            reply = {"ok": getattr(client, call.pop("op"))(**call)}
        except BaseException as error:
            reply = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(reply), file=stream, flush=True)


def main():
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    control = socket.socket(fileno=int(sys.argv[1]))
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    control.close()
                    converse(connection)
                finally:
                    os._exit(0)


if __name__ == "__main__":
    main()
