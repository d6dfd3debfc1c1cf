"""Peak memory and CPU time of `ts-wire inspect --stats` on generated pcaps, beside tshark's.

    python -m benchmarks.captures                 20 MB and 1 GB
    python -m benchmarks.captures --megabytes 20  a quick run

The traffic is a gateway's with two engines: short prompts, then one token a step for each running
request, and now and then a control call. Each message is one acknowledged TCP segment, unless the
workload says otherwise.
"""

import argparse
import os
import random
import shutil
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import BinaryIO, NamedTuple

import ts_wire

ENGINES = 2
_INPUT_PORT, _OUTPUT_PORT = 5556, 5557
_GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"NULL".ljust(52, b"\0")
_SYN, _ACK, _PUSH = 0x02, 0x10, 0x08


class Workload(NamedTuple):
    running: int
    burst: int = 1


WORKLOADS = {
    "1 request a batch": Workload(1),
    "calls only": Workload(0),
    "8 requests a batch": Workload(8),
    "1 request a batch, up to 10 messages a segment": Workload(1, 10),
    "256 requests a batch": Workload(256),
}


class _Network:
    """Writes IPv4 packets on Ethernet, from port to port of one host."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._microseconds = file, 1_800_000_000 * 10**6
        self._seqs: dict[tuple[int, int], int] = {}
        file.write(struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 1 << 18, 1))

    def send(self, source: int, target: int, data: bytes = b"", flags: int = _ACK) -> None:
        seq, ack = self._seqs.get((source, target), 0), self._seqs.get((target, source), 0)
        self._seqs[source, target] = (seq + len(data) + (flags & _SYN > 0)) % (1 << 32)
        self._microseconds += 50
        host, size = b"\x7f\0\0\x01", 54 + len(data)
        self._file.write(
            struct.pack("<IIII", *divmod(self._microseconds, 10**6), size, size)
            + struct.pack("!12xHBxH4xBB2x4s4s", 0x800, 0x45, size - 14, 64, 6, host, host)
            + struct.pack("!HHIIBBH4x", source, target, seq, ack, 0x50, flags, 0xFFFF)
            + data
        )

    def connect(self, source: int, target: int, properties: dict[bytes, bytes]) -> None:
        ready = b"\x05READY" + b"".join(
            bytes([len(name)]) + name + struct.pack("!I", len(value)) + value
            for name, value in properties.items()
        )
        self.send(source, target, flags=_SYN)
        self.send(target, source, flags=_SYN | _ACK)
        self.send(source, target, _GREETING + bytes([4, len(ready)]) + ready)
        self.send(target, source, _GREETING + b"\x04\x06\x05READY")


def _framed(frames: Sequence[bytes | memoryview]) -> bytes:
    parts = []
    for left, frame in zip(reversed(range(len(frames))), frames, strict=True):
        more, is_long = left > 0, len(frame) > 255
        parts += [struct.pack("!BQ" if is_long else "!BB", more | is_long << 1, len(frame)), frame]
    return b"".join(parts)


def _conversation(engine: int, running: int) -> Iterator[tuple[bool, bytes]]:
    """Yield each message of one engine, and whether the engine sends it."""
    while not running:
        yield False, _framed(ts_wire.encode_request(ts_wire.FlushCacheReqInput()))
        yield True, _framed(ts_wire.encode_output(ts_wire.FlushCacheReqOutput(success=True)))
    rng = random.Random(engine)
    # By request: its prompt's length, the tokens made so far, and the tokens wanted.
    active: dict[str, tuple[int, int, int]] = {}
    for step in range(sys.maxsize):
        while len(active) < running:
            rid = f"{rng.getrandbits(128):032x}"
            prompt, _, wanted = active[rid] = rng.randint(4, 40), 1, rng.randint(4, 60)
            request = ts_wire.TokenizedGenerateReqInput(
                rid=rid,
                input_ids=rng.choices(range(150_000), k=prompt),
                sampling_params=ts_wire.SamplingParams(max_new_tokens=wanted),
            )
            yield False, _framed(ts_wire.encode_request(request))
        batch = ts_wire.BatchTokenIDOutSlim(
            rids=list(active),
            output_ids=[[rng.randrange(150_000)] for _ in active],
            finished_reasons=["" if made < most else "length" for _, made, most in active.values()],
            prompt_tokens=[prompt for prompt, _, _ in active.values()],
            completion_tokens=[made for _, made, _ in active.values()],
            cached_tokens=[0] * running,
            output_token_logprobs_val=[[]] * running,
            output_token_logprobs_idx=[[]] * running,
            engine_index=engine,
        )
        yield True, _framed(ts_wire.encode_output(batch))
        active = {
            rid: (p, made + 1, most) for rid, (p, made, most) in active.items() if made < most
        }
        if step % 100 == 0:
            call_id = step * ENGINES + engine
            call = ts_wire.ControlCall(call_id=call_id, method="flush_cache", args=[])
            reply = ts_wire.ControlReplySlim(call_id=call_id, success=True, engine_index=engine)
            yield False, _framed(ts_wire.encode_request(call))
            yield True, _framed(ts_wire.encode_output(reply))


def write_pcap(path: Path, size: int, workload: Workload) -> int:
    """Write about `size` bytes, and return the number of messages."""
    count = 0
    with path.open("wb") as file:
        network = _Network(file)
        for engine in range(ENGINES):
            identity = engine.to_bytes(2, "little")
            dealer = {b"Socket-Type": b"DEALER", b"Identity": identity}
            network.connect(40000 + engine, _INPUT_PORT, dealer)
            network.connect(41000 + engine, _OUTPUT_PORT, {b"Socket-Type": b"PUSH"})
        conversations = [_conversation(engine, workload.running) for engine in range(ENGINES)]
        while file.tell() < size:
            for engine, conversation in enumerate(conversations):
                burst = islice(conversation, workload.burst)
                for is_output, group in groupby(burst, key=lambda message: message[0]):
                    ends = (41000 + engine, _OUTPUT_PORT), (_INPUT_PORT, 40000 + engine)
                    source, target = ends[not is_output]
                    network.send(source, target, b"".join(data for _, data in group), _ACK | _PUSH)
                    network.send(target, source)
            count += ENGINES * workload.burst
    return count


def measure(command: Sequence[str]) -> tuple[float, float, str]:
    """Return a command's CPU seconds, its peak resident megabytes and its output."""
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert process.stdout is not None
    with process.stdout:
        output = process.stdout.read()
    _, process.returncode, usage = os.wait4(process.pid, 0)
    unit = 1 if sys.platform == "darwin" else 1024
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * unit / 1e6, output


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[20, 1000])
    parser.add_argument("--tshark-up-to", type=float, default=100, help="tshark's memory grows")
    parser.add_argument("--rounds", type=int, default=3, help="beside tshark; the best counts")
    arguments = parser.parse_args()
    print("| Traffic | MB | Messages | CPU seconds | Peak MB | tshark seconds | Time ratio |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "traffic.pcap"
        ours = [sys.executable, "-m", "ts_wire", "inspect", "--stats", str(path)]
        tshark = ["tshark", "-r", str(path), "-q", "-z", "conv,tcp"]
        for megabytes in arguments.megabytes:
            compares = megabytes <= arguments.tshark_up_to and shutil.which("tshark") is not None
            for name, workload in list(WORKLOADS.items())[0 if compares else -1 :]:
                count = write_pcap(path, int(megabytes * 1e6), workload)
                runs, rivals = [], []
                for _ in range(arguments.rounds if compares else 1):
                    runs.append(measure(ours))
                    rivals += [measure(tshark)] if compares else []
                seconds, peak, output = min(runs)
                if f" {count:,} " not in output or any("<->" not in run[2] for run in rivals):
                    raise SystemExit(f"a tool did not read all {count:,} messages:\n{output}")
                rival = f"{min(rivals)[0]:.1f} | {seconds / min(rivals)[0]:.2f}" if rivals else "|"
                row = (
                    f"| {name} | {megabytes:g} | {count:,} | {seconds:.1f} | {peak:.0f} | {rival} |"
                )
                print(row, flush=True)


if __name__ == "__main__":
    main()
