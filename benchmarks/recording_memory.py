"""Whether `ts-wire record --serve` can run for days: its memory over a million messages.

    python -m benchmarks.recording_memory

This process sends requests, each with a new id, to an engine in another. A third of them are
aborted and never answered, and after each lot the engine connects anew. The status is 1 if the
recorder grows by more than 5% after the first fifth.
"""

import argparse
import contextlib
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import zmq

import ts_wire
from benchmarks.scripted_engine import connect
from ts_wire.protocol.rows import full_batch
from ts_wire.transport import Addresses

_REQUESTS_IN_A_LOT, _READINGS = 900, 10
_ANSWERED = _REQUESTS_IN_A_LOT * 2 // 3
_MESSAGES_IN_A_LOT = 2 * _REQUESTS_IN_A_LOT + _ANSWERED


def _engine(addresses: Addresses) -> None:
    input, _ = connect(addresses, is_gateway=False)
    while True:
        payloads = [input.recv() for _ in range(2 * _REQUESTS_IN_A_LOT - _ANSWERED)]
        with input.context.socket(zmq.PUSH) as output:
            output.connect(addresses.output)
            for payload in payloads[:_ANSWERED]:
                rid = str(ts_wire.TokenizedGenerateReqInput.decode(payload).rid)
                for tokens, reason in (1, ""), (2, "length"):
                    row = ts_wire.OutputRow(rid, [7], reason, 3, tokens, 0, [], [])
                    output.send(full_batch([row]).encode())


def _lot(input: "zmq.Socket[bytes]", output: "zmq.Socket[bytes]", number: int) -> None:
    rids = [f"request-{number}-{each}" for each in range(_REQUESTS_IN_A_LOT)]
    params = ts_wire.SamplingParams(max_new_tokens=2)
    for rid in rids:
        job = ts_wire.TokenizedGenerateReqInput(
            rid=rid, input_ids=[4, 5, 6], sampling_params=params, stream=True
        )
        input.send(job.encode())
    for rid in rids[_ANSWERED:]:
        input.send(ts_wire.AbortReq(rid=rid).encode())
    for _ in range(2 * _ANSWERED):
        output.recv()


def _messages_seen(url: str) -> float:
    with urllib.request.urlopen(f"{url}/metrics") as response:
        return float(response.read().split(b"\nts_wire_messages_total ")[1].split()[0])


def main() -> int:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("--messages", type=int, default=1_000_000)
    lots = -(-parser.parse_args().messages // (_MESSAGES_IN_A_LOT * _READINGS))
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        addresses, context = Addresses(f"ipc://{folder}/in", f"ipc://{folder}/out"), zmq.Context()
        input, output = context.socket(zmq.PUSH), context.socket(zmq.PULL)
        # When an ipc:// peer hangs up, libzmq drops what a full queue has left unread.
        output.set(zmq.RCVHWM, 0)
        input.bind(addresses.input)
        output.bind(addresses.output)
        spawning = multiprocessing.get_context("spawn")
        spawning.Process(target=_engine, args=[addresses], daemon=True).start()
        words = ["-m", "ts_wire", "record", "--pid", str(os.getpid()), "--serve", "127.0.0.1:0"]
        words += ["--quiet", "--max-size", "16M", f"{folder}/recording"]
        pipes = subprocess.DEVNULL, subprocess.PIPE
        recorder = subprocess.Popen([sys.executable, *words], stdout=pipes[0], stderr=pipes[1])
        stack.enter_context(recorder)
        stack.callback(recorder.terminate)
        assert recorder.stderr is not None
        url = re.findall(r"http://[\d.:]+", recorder.stderr.readline().decode())[0]
        print("| Messages | The recorder's memory, MiB |\n|---|---|")
        sizes = []
        for reading in range(_READINGS):
            for number in range(reading * lots, (reading + 1) * lots):
                _lot(input, output, number)
            sent = (reading + 1) * lots * _MESSAGES_IN_A_LOT
            while _messages_seen(url) < sent:
                time.sleep(0.2)
            status = Path(f"/proc/{recorder.pid}/status").read_text()
            sizes.append(int(status.split("VmRSS:")[1].split()[0]) / 1024)
            print(f"| {sent:,} | {sizes[-1]:.1f} |", flush=True)
    return int(sizes[-1] > 1.05 * sizes[1])


if __name__ == "__main__":
    sys.exit(main())
