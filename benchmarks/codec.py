"""Measures the codec beside msgspec and plain msgpack: python -m benchmarks.codec [SECTION...]

Every figure is a share of msgspec's time, so lower is better. Results are dropped as they come,
so freeing them is part of the time, and the garbage collector stays on.
"""

import argparse
import importlib
import math
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

import ts_wire
from benchmarks import baselines
from benchmarks.baselines import DECODER, ENCODER
from benchmarks.pools import Pool, apply, decode_msgspec, decode_ours, encode_msgspec, encode_ours
from benchmarks.steps import steps
from benchmarks.timing import Rival, duration, print_table, race
from benchmarks.workloads import WORKLOADS, ZIPF
from ts_wire import Message
from ts_wire.wire import use_backend

_EVICTION_BYTES = 128 << 20


def table(options: argparse.Namespace) -> None:
    rows, ratios = [], []
    for workload in [*WORKLOADS, ZIPF]:
        pool = Pool(workload, options.seed)
        for operation in ("encode", "decode"):
            rivals = pool.rivals(operation)
            fast = race(rivals, options.rounds)
            # A race of its own: the reference is slow enough to empty the others' CPU caches.
            use_backend("python")
            slow = race({"msgspec": rivals["msgspec"], "python": rivals["native"]}, 3)
            use_backend("native")
            ratio = fast["native"].ratio
            if workload is not ZIPF:
                ratios.append(ratio)
            rows.append(
                [
                    f"{workload.name}, {operation}",
                    duration(fast["msgspec"].seconds / len(pool.messages)),
                    f"{ratio:.2f}",
                    f"{slow['python'].ratio:.0f}",
                    f"{fast['msgpack'].ratio:.2f}",
                ]
            )
    mean = statistics.geometric_mean(ratios)
    rows.append(["Geometric mean, without Zipf", "", f"{mean:.2f}", "", ""])
    header = ["Workload", "msgspec", "Native", "Reference", "Plain msgpack"]
    print_table("Warm caches", header, rows)


def _visit_each(tapes: list[Any]) -> None:
    for tape in tapes:
        tape.visit()


def _make_each(tapes: list[Any]) -> None:
    for tape in tapes:
        tape.make()


def _compiled_floor() -> Any:
    """Cython runs in another process, since its garbage would scatter the rivals' objects."""
    include = Path(ts_wire.__file__).parent / "codec/native"
    with tempfile.TemporaryDirectory() as folder:
        source = shutil.copy(Path(__file__).with_name("codec_floor.pyx"), folder)
        command = [sys.executable, "-m", "Cython.Build.Cythonize", "-qi", source]
        subprocess.check_output(command, env=os.environ | {"CPPFLAGS": f"-I{include}"})
        sys.path.append(folder)
        return importlib.import_module("codec_floor")


def floor(options: argparse.Namespace) -> None:
    """`codec_floor.pyx` says what is timed."""
    trial, rows, means = _compiled_floor(), [], []
    for workload in WORKLOADS:
        pool = Pool(workload, options.seed)
        tapes = trial.tapes_of(pool.messages, pool.payloads)
        for operation, run in ("encode", _visit_each), ("decode", _make_each):
            rivals = pool.rivals(operation) | {"floor": Rival(partial(run, tapes))}
            timings = race(rivals, options.rounds)
            means.append((timings["native"].ratio, timings["floor"].ratio))
            rows.append([f"{workload.name}, {operation}", *(f"{each:.2f}" for each in means[-1])])
    columns = zip(*means, strict=True)
    rows.append(["Geometric mean", *(f"{statistics.geometric_mean(each):.2f}" for each in columns)])
    print_table("Beside the work that no codec can avoid", ["Workload", "Native", "Floor"], rows)


def cold(options: argparse.Namespace) -> None:
    ballast = bytearray(_EVICTION_BYTES)
    rows = []
    for workload in [*WORKLOADS, ZIPF]:
        pool, row = Pool(workload, options.seed), [workload.name]
        for run_theirs, theirs, run_ours, ours in (
            (encode_msgspec, pool.structs, encode_ours, pool.messages),
            (decode_msgspec, pool.payloads, decode_ours, pool.payloads),
        ):
            rivals = {"msgspec": _cold(run_theirs, theirs, ballast)}
            rivals["native"] = _cold(run_ours, ours, ballast)
            row.append(f"{race(rivals, options.rounds)['native'].ratio:.2f}")
        rows.append(row)
    title = f"Cold caches: one message after writing {_EVICTION_BYTES >> 20} MB"
    print_table(title, ["Workload", "Encode", "Decode"], rows)


def _cold(run: Callable[[list[Any]], None], items: list[Any], ballast: bytearray) -> Rival:
    waiting, chosen = list(items), items[:1]

    def prepare() -> None:
        waiting.append(waiting.pop(0))
        chosen[0] = waiting[0]
        ballast[::64] = bytes(len(ballast) // 64)

    return Rival(partial(run, chosen), prepare)


def _msgspec_request(struct: Any) -> list[bytes]:
    return [b"\x00", ENCODER.encode(struct)]


def _msgspec_frames(struct: Any) -> list[bytes]:
    return [ENCODER.encode(struct)]


def _msgspec_from_request(frames: list[bytes]) -> Any:
    return DECODER.decode(frames[1]) if frames[0] in (b"\x00", b"\x02") else None


def _msgspec_from_frames(frames: list[bytes]) -> Any:
    return None if frames[0] == b"ENGINE_CORE_DEAD" else DECODER.decode(frames[0])


def frames(options: argparse.Namespace) -> None:
    rows = []
    for workload in WORKLOADS:
        pool = Pool(workload, options.seed)
        alone = [[payload] for payload in pool.payloads]
        cases: list[tuple[Any, list[Any], Any, list[Any]]] = [
            (Message.encode_frames, pool.messages, _msgspec_frames, pool.structs),
            (Message.decode_frames, alone, _msgspec_from_frames, alone),
        ]
        if isinstance(pool.messages[0], (ts_wire.ControlOutput, ts_wire.BatchTokenIDOutSlim)):
            cases.append((ts_wire.encode_output, pool.messages, _msgspec_frames, pool.structs))
            cases.append((ts_wire.decode_output, alone, _msgspec_from_frames, alone))
        else:
            typed = [ts_wire.encode_request(message) for message in pool.messages]
            cases.append((ts_wire.encode_request, pool.messages, _msgspec_request, pool.structs))
            cases.append((ts_wire.decode_request, typed, _msgspec_from_request, typed))
        row = [workload.name]
        for ours, our_items, theirs, their_items in cases:
            rivals = {"msgspec": Rival(partial(apply, theirs, their_items))}
            rivals["native"] = Rival(partial(apply, ours, our_items))
            row.append(f"{race(rivals, options.rounds)['native'].ratio:.2f}")
        rows.append(row)
    header = ["Workload", "encode_frames", "decode_frames", "Socket encode", "Socket decode"]
    print_table("Frames, beside msgspec in a one-line function that does the same", header, rows)


def build(options: argparse.Namespace) -> None:
    outcomes = [index % 7 != 0 for index in range(2000)]

    def ours(cls: Any = ts_wire.FlushCacheReqOutput) -> None:
        for success in outcomes:
            cls(success=success).encode()

    def theirs(cls: Any = baselines.struct_type(ts_wire.FlushCacheReqOutput)) -> None:  # noqa: B008
        for success in outcomes:
            ENCODER.encode(cls(success=success))

    timings = race({"msgspec": Rival(theirs), "native": Rival(ours)}, options.rounds)
    each = duration(timings["msgspec"].seconds / len(outcomes))
    row = ["Small control reply", each, f"{timings['native'].ratio:.2f}"]
    print_table("Building and encoding together", ["Workload", "msgspec", "Native"], [row])
    rows = []
    for workload in WORKLOADS:
        pool = Pool(workload, options.seed)
        rivals = {"msgspec": Rival(partial(encode_msgspec, pool.built_structs))}
        rivals["native"] = Rival(partial(encode_ours, pool.built))
        rows.append([workload.name, f"{race(rivals, options.rounds)['native'].ratio:.2f}"])
    print_table("Encoding messages that a program built", ["Workload", "Native"], rows)


def scaling(options: argparse.Namespace) -> None:
    rows = []
    for workload in WORKLOADS[1:]:
        small, large = Pool(workload, options.seed), Pool(workload, options.seed, scale=10)
        row = [workload.name]
        for operation in ("encode", "decode"):
            rivals = {"small": small.rivals(operation)["native"]}
            rivals["large"] = large.rivals(operation)["native"]
            row.append(f"{race(rivals, options.rounds)['large'].ratio:.2f}")
        row.append(f"{_peak_memory(large.payloads[0]) / _peak_memory(small.payloads[0]) / 10:.2f}")
        rows.append(row)
    header = ["Workload", "Encode", "Decode", "Memory"]
    print_table("Cost of an item at ten times the size, as a share of its own before", header, rows)


def _peak_memory(payload: bytes) -> int:
    tracemalloc.start()
    Message.decode(payload).encode()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def imports(options: argparse.Namespace) -> None:
    program = "import time; t = time.perf_counter(); import {}; print(time.perf_counter() - t)"
    best = dict.fromkeys(("ts_wire", "msgspec", "msgpack"), math.inf)
    for _ in range(min(options.rounds, 9)):
        for name in best:
            output = subprocess.check_output([sys.executable, "-c", program.format(name)])
            best[name] = min(best[name], float(output))
    rows = [[name, duration(seconds)] for name, seconds in best.items()]
    print_table("Import time, the best of several fresh processes", ["Module", "Time"], rows)


SECTIONS = {
    each.__name__: each for each in (steps, table, floor, cold, frames, build, scaling, imports)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--rounds", type=int, default=61)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if not set(options.sections) <= set(SECTIONS):
        parser.error(f"the sections are {', '.join(SECTIONS)}")
    print(f"Python {platform.python_version()}, msgspec {msgspec.__version__}")
    for name in options.sections or SECTIONS:
        SECTIONS[name](options)


if __name__ == "__main__":
    main()
