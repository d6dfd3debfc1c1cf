"""Shows that the harness can fail: python -m fuzz.planted

Each bug goes into a copy of the sources, where its target must find it within two minutes.
"""

import sys
import tempfile
from pathlib import Path
from typing import NamedTuple


class Bug(NamedTuple):
    name: str
    target: str
    path: str
    right: str
    wrong: str


BUGS = [
    Bug(
        "a bounds check off by one",
        "decoder",
        "ts_wire/codec/native/read_scalars.pxi",
        "length > <uint64_t>(left - header)",
        "length > <uint64_t>(left - header + 1)",
    ),
    Bug(
        "a word loaded past the end",
        "decoder",
        "ts_wire/codec/native/read_runs.pxi",
        "likely(end - at >= 8)",
        "likely(end - at >= 7)",
    ),
    Bug(
        "a vector kernel that takes ids of 32 bits",
        "kernels",
        "ts_wire/codec/native/id_kernels_x86.h",
        " | (longest & bits.next_high)",
        "",
    ),
    Bug(
        "a dropped type check",
        "backends",
        "ts_wire/codec/native/flat.pxi",
        "if not takes & TAKES_INT or size > end - at:",
        "if size > end - at:",
    ),
    Bug(
        "a depth limit off by one",
        "backends",
        "ts_wire/codec/native/read_runs.pxi",
        "if r.walk.depth >= r.walk.bounds.max_depth:",
        "if r.walk.depth > r.walk.bounds.max_depth:",
    ),
    Bug(
        "a string in a batch that is not checked",
        "batches",
        "ts_wire/client/native/cells.pxi",
        "kind == TEXT and not is_ascii(at, length)",
        "False",
    ),
    Bug(
        "repeated TCP bytes kept",
        "streams",
        "ts_wire/capture/formats/pcap/tcp.py",
        "data[repeated:]",
        "data",
    ),
]


def main() -> int:
    from fuzz import harness

    missed = 0
    for bug in BUGS:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            harness.copy_sources(folder)
            source = folder / bug.path
            source.write_text(source.read_text().replace(bug.right, bug.wrong))
            harness.build(folder)
            result = harness.run(folder, bug.target, ["-max_total_time=120", "-seed=1"])
        print(f"{'MISSED' if result.passed else 'caught'}: {bug.name} ({result})", flush=True)
        missed += result.passed
    return missed


if __name__ == "__main__":
    sys.exit(main())
