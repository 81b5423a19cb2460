"""Measures palacefs against real chromadb. Prints Markdown tables, with each ratio's median and range."""

import argparse
import signal

import history
import overhead
import rebuild
import replicas
import scale
import watching
from bench import scratch

PARTS = ["overhead", "backlog", "watching", "scale", "history", "memory", "replicas", "replay", "recall"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="benches/run", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--drawers", nargs="+", type=int, default=[10_000, 100_000], help="for all but backlog")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    # So that the mounts are removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for part in arguments.only:
        for count in [20_000] if part == "backlog" else arguments.drawers:
            with scratch() as bench:
                match part:
                    case "overhead":
                        overhead.run(bench, count, arguments.rounds)
                    case "backlog":
                        overhead.backlog(bench, count, arguments.rounds)
                    case "watching":
                        watching.run(bench, count, arguments.rounds)
                    case "scale":
                        scale.run(bench, count)
                    case "history":
                        history.run(bench, count, arguments.rounds)
                    case "memory":
                        history.memory(bench, count)
                    case "replicas":
                        replicas.run(bench, count)
                    case "recall":
                        rebuild.recall(bench, count)
                    case _:
                        rebuild.replay(bench, count, arguments.rounds)
            print()


if __name__ == "__main__":
    main()
