"""Stages outages on a stock engine with two ranks, and checks what `ts-wire record` says of them.

    python -m tests.peers.outages {tokenspeed,vllm} [--healthy SECONDS] [--only SCENE...]

It prints a table. The status is 1 if an outage was named late or wrongly, or if healthy load gave
a fault. SIGSTOP stands for a hang.
"""

import argparse
import sys
import tempfile
import traceback
from pathlib import Path

from tests.peers.outages import scenes
from tests.peers.outages.servers import TokenSpeed, Vllm

SERVERS = {"tokenspeed": TokenSpeed, "vllm": Vllm}
# How much later than the patience an outage may be named.
MARGIN_SECONDS = 2


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("engine", choices=SERVERS)
    parser.add_argument("--patience", type=float, default=10)
    parser.add_argument("--healthy", type=float, default=600, metavar="SECONDS")
    names = [scene.__name__ for scene in scenes.ALL]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="for the recordings")
    arguments, has_failed = parser.parse_args(), False
    with tempfile.TemporaryDirectory() as folder, SERVERS[arguments.engine]() as server:
        stage = scenes.Stage(server, arguments.patience, arguments.keep or Path(folder))

        def row_of(scene):
            if scene is scenes.healthy_load:
                return f"| | No fault in {scene(stage, arguments.healthy)} | 200", False
            seen = scene(stage)
            is_late = seen.seconds > arguments.patience + MARGIN_SECONDS
            return (
                f"| {seen.seconds:.1f}{', late' * is_late} | {seen.text} | {seen.health}",
                is_late,
            )

        print(
            "| Staged | Named after, s | The finding | `/health` |\n|---|---|---|---|", flush=True
        )
        for scene in (each for each in scenes.ALL if each.__name__ in arguments.only):
            server.wait_until_serving()
            try:
                row, is_wrong = row_of(scene)
            except AssertionError:
                # An engine takes minutes to start, so the other scenes go on.
                traceback.print_exc()
                row, is_wrong = "| | Failed |", True
                server.resume()
            has_failed |= is_wrong
            print(f"| {scene.__doc__} {row} |", flush=True)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
