"""Made-up drawers: ids shaped like MemPalace's, texts of about 800 characters, and 384-dimensional vectors."""

import hashlib
import random

import numpy as np
from numpy.typing import NDArray

DIMENSION = 384
COLLECTION = "mempalace_drawers"
# Text embeddings have few intrinsic dimensions; pure noise would make every index slow and inexact.
BASIS = np.random.default_rng(0).normal(size=(16, DIMENSION)).astype(np.float32)
WORDS = ["".join(random.Random(n).choices("etaoinshrdlucmfw", k=3 + n % 6)) for n in range(2000)]


def name(n: int) -> str:
    return f"drawer_wing_{n % 5}_general_{hashlib.sha256(str(n).encode()).hexdigest()[:24]}"


def text(n: int) -> str:
    return " ".join(random.Random(n).choices(WORDS, k=123))


def vectors(start: int, count: int) -> NDArray[np.float32]:
    made = np.random.default_rng([1, start]).normal(size=(count, 16)).astype(np.float32) @ BASIS
    return np.asarray(made / np.linalg.norm(made, axis=1, keepdims=True), dtype=np.float32)
