"""Embeds texts as MemPalace does. Reads lines of {"id", "text"} and writes lines of {"id", "vector"}."""

import itertools
import json
import os
import sys

BATCH = 32


def main() -> None:
    # Libraries print their download progress to standard output, which is for the answers alone.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    from mempalace.embedding import get_embedding_function

    embed = get_embedding_function()
    requests = (json.loads(line) for line in sys.stdin.buffer if line.strip())
    while batch := list(itertools.islice(requests, BATCH)):
        for request, vector in zip(batch, embed([request["text"] for request in batch])):  # noqa: B905 (MemPalace runs on Python 3.9)
            print(json.dumps({"id": request["id"], "vector": [float(x) for x in vector]}), file=answers)
        answers.flush()


if __name__ == "__main__":
    main()
