"""One Chroma process. Each line of input names a piece of work; each line of output has the seconds its calls took."""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import chromadb
import numpy as np
from chromadb.config import Settings

import drawers


def timed(call: Callable[..., object], **arguments: Any) -> float:
    start = time.perf_counter()
    call(**arguments)
    return time.perf_counter() - start


class Worker:
    def open(self, palace: str, threshold: int = 1000, breadth: int = 100) -> list[float]:
        """A cold open and its first query."""
        start = time.perf_counter()
        client = chromadb.PersistentClient(palace, Settings(anonymized_telemetry=False))
        settings = {"hnsw:space": "cosine", "hnsw:sync_threshold": threshold, "hnsw:construction_ef": breadth}
        self.collection = client.get_or_create_collection(
            drawers.COLLECTION, metadata=settings, embedding_function=None
        )
        self.collection.query(drawers.vectors(0, 1), n_results=5)
        return [time.perf_counter() - start]

    def add(self, start: int, calls: int, size: int) -> list[float]:
        def batch(first: int) -> dict[str, Any]:
            ns = range(first, first + size)
            return {
                "ids": [drawers.name(n) for n in ns],
                "embeddings": drawers.vectors(first, size),
                "documents": [drawers.text(n) for n in ns],
                "metadatas": [{"wing": f"wing_{n % 5}"} for n in ns],
            }

        return [timed(self.collection.add, **batch(start + n * size)) for n in range(calls)]

    def delete(self, ids: list[str]) -> list[float]:
        return [timed(self.collection.delete, ids=ids)]

    def query(self, start: int, calls: int, filtered: bool) -> list[float]:
        where = {"wing": "wing_1"} if filtered else None
        probes = drawers.vectors(start, calls)
        return [timed(self.collection.query, query_embeddings=[probe], n_results=5, where=where) for probe in probes]

    def found(self, start: int, count: int, step: int) -> list[float]:
        """1 for each sampled drawer that a search for its own vector finds first."""
        answers = self.collection.query(drawers.vectors(start, count)[::step], n_results=1, include=[])["ids"]
        return [float(ids == [drawers.name(start + n * step)]) for n, ids in enumerate(answers)]

    def recall(self, count: int, rank: int, fill: bool) -> list[float]:
        """Recall@10 against brute force, on clusters with `rank` intrinsic dimensions. `fill` adds them first."""
        random = np.random.default_rng(rank)
        centres = random.normal(size=(100, rank))[random.integers(100, size=count + 1000)]
        spread = centres + random.normal(size=centres.shape)
        points = (spread @ random.normal(size=(rank, drawers.DIMENSION))).astype(np.float32)
        points /= np.linalg.norm(points, axis=1, keepdims=True)
        for start in range(0, count if fill else 0, 5000):
            self.collection.add(
                ids=[str(n) for n in range(start, start + 5000)], embeddings=points[start : start + 5000]
            )
        best = np.argpartition(-points[count:] @ points[:count].T, 10, axis=1)[:, :10]
        answers = self.collection.query(points[count:], n_results=10, include=[])["ids"]
        return [len(set(map(int, ids)) & set(truth)) / 10 for ids, truth in zip(answers, best, strict=True)]

    def embed(self, count: int) -> list[float]:
        from mempalace.embedding import get_embedding_function

        embedder = get_embedding_function()
        embedder([drawers.text(0)])
        return [timed(embedder, input=[drawers.text(n) for n in range(count)])]


if __name__ == "__main__":
    worker = Worker()
    for line in sys.stdin:
        call = json.loads(line)
        print(json.dumps(getattr(worker, call.pop("work"))(**call)), flush=True)
