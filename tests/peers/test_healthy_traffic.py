"""A packet capture of the real scheduler at work, with two ranks and their controller.

Run as a module, this makes the capture. It does so in a network namespace of its own, so that
tcpdump sees nothing else.
"""

import contextlib
import random
import signal
import subprocess
import sys

import pytest

import ts_wire as w
from tests.capture.builders import analyse, pcap_of, rules, segments_of
from tests.peers import engines
from tests.support import ROOT
from ts_wire.capture import Capture, RequestRecord, Timeline
from ts_wire.transport import Client, InferenceJobBuilder

ROUNDS, JOBS = 6, 8


def work(client):
    """Jobs of every kind, each lot overlapping a pause or a sleep."""
    rng = random.Random(0)

    def submit():
        params = w.SamplingParams(max_new_tokens=rng.randint(1, 70), stop_token_ids=[17, 99])
        job = InferenceJobBuilder(rng.choices(range(1000), k=rng.randint(1, 40))).with_state(params)
        request = w.TokenizedGenerateReqInput(
            rid=f"{rng.getrandbits(64):x}",
            input_ids=rng.choices(range(1000), k=rng.randint(1, 40)),
            sampling_params=params,
            stream=rng.random() < 0.7,
            return_logprob=rng.random() < 0.5,
        )
        return client.submit(request if rng.random() < 0.7 else job.build())

    pauses = [w.PauseSchedulerReqInput(mode=mode) for mode in ("keep", "wait", "abort")]
    holds = [(pause, w.ResumeSchedulerReqInput()) for pause in pauses]
    holds += [(w.ReleaseMemoryOccupationReqInput(), w.ResumeMemoryOccupationReqInput())]
    for number in range(ROUNDS):
        hold, free = holds[number % len(holds)]
        streams = [submit() for _ in range(JOBS - 2)]
        next(iter(streams[0]))
        streams[1].cancel()
        assert client.submit(hold).wait().success
        streams += [submit(), submit()]
        queries = w.IsSchedulerPausedReqInput(), w.IsSleepingReqInput()
        for handle in [client.submit(query) for query in queries]:
            handle.wait()
        assert client.submit(free).wait().success
        for stream in streams:
            with contextlib.suppress(w.WireError):
                list(stream)
        assert client.submit(w.FlushCacheReqInput()).wait().success


def record(path):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with engines.tokenspeed("schedulers", ranks=2) as engine:
        addresses = engine.addresses()
        command = [
            "tcpdump",
            "-i",
            "lo",
            "-B",
            "65536",
            "-Z",
            "root",
            "--immediate-mode",
            "-w",
            path,
        ]
        with subprocess.Popen(command, stderr=subprocess.PIPE) as tcpdump:
            try:
                tcpdump.stderr.readline()
                with Client.internal(engines=2, **addresses) as client:
                    engine.expect("READY")
                    work(client)
            finally:
                tcpdump.send_signal(signal.SIGINT)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("healthy") / "fleet.pcap"
    command = ["unshare", "--net", sys.executable, "-m", __name__, path]
    subprocess.run(command, cwd=ROOT, check=True, timeout=engines.STARTUP_SECONDS)
    return path


def test_it_is_one_frontend_without_a_fault(path):
    records = []
    capture, timeline = Capture(path), Timeline(observe=records.append)
    for message in capture:
        timeline.feed(message)
    findings = timeline.findings(capture)
    assert rules(findings) == []
    assert "several-frontends" not in rules(findings, faults=False)
    requests = [each for each in records if isinstance(each, RequestRecord)]
    assert len(requests) == ROUNDS * JOBS
    assert {each.engine for each in requests} >= {0, 1}
    assert any(each.paused for each in requests)


def test_joining_it_late_finds_no_fault(path):
    ports = {
        int(end.rpartition(":")[2]) for each in Capture(path) if (end := each.address) is not None
    }
    segments = [each for each in segments_of(path) if {each.source, each.target} & ports]
    for start in range(0, len(segments), len(segments) // 25):
        assert rules(analyse(pcap_of(segments[start:]))[1]) == [], start


if __name__ == "__main__":
    record(sys.argv[1])
