"""`ts-wire record` on the real gateway and on libzmq, and files that the real strace wrote."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import ts_wire as w
from tests.capture.builders import analyse, frames_in, rules
from tests.cli.running import run
from tests.peers.gateway import launch
from tests.peers.outages.servers import ask as ask_over_http
from tests.peers.outages.watching import Watch, until
from tests.peers.recorder import Recorder, process, stopped, traced_threads
from tests.transport.support import PATIENCE, Command, eventually
from ts_wire.capture.tracing.tracer import MOST_BACKLOG

FLUSHED = w.FlushCacheReqOutput(success=True).encode()
# A frontend and an engine in one process. For each line "COUNT SIZE" it asks COUNT times.
TALKER = """
import sys, zmq, ts_wire as w
context, sockets = zmq.Context(), []
for name, kinds in ("in", (zmq.PUSH, zmq.PULL)), ("out", (zmq.PULL, zmq.PUSH)):
    sockets += map(context.socket, kinds)
    sockets[-2].bind(sys.argv[1].replace("NAME", name))
    sockets[-1].connect(sockets[-2].last_endpoint)
asking, asked, answered, answering = sockets
for line in sys.stdin:
    count, size = map(int, line.split())
    for _ in range(count):
        asking.send_multipart([w.FlushCacheReqInput().encode(), *[bytes(size)][:size]])
        asked.recv_multipart()
        answering.send(w.FlushCacheReqOutput(success=True).encode())
        answered.recv()
    print(flush=True)
"""


@contextlib.contextmanager
def talking(address=None, prefix=()):
    program = sys.executable, "-c", TALKER
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory() as directory,
        process(*prefix, *program, address or f"ipc://{directory}/NAME", **pipes) as own,
        ThreadPoolExecutor(1) as pool,
    ):

        def ask(count=1, size=0):
            print(count, size, file=own.stdin, flush=True)
            assert pool.submit(own.stdout.readline).result(PATIENCE)

        try:
            ask()
            yield own.pid, ask
        finally:
            own.kill()


def test_the_real_gateway_is_one_frontend_and_its_workers_are_told_apart(shared, tmp_path):
    with contextlib.ExitStack() as stack:
        gateway = stack.enter_context(launch(shared / "gateway-model", 1, workers=2))
        urls = gateway.worker_urls
        workers = [stack.enter_context(Command("engine", "--worker-url", url)) for url in urls]
        gateway.wait_ready()
        eventually(lambda: gateway.ask("/workers")[1].count('"is_healthy":true') == 2)
        with Recorder(gateway.pid, tmp_path / "healthy") as recorder:
            gateway.complete("hello world", 3)
            assert gateway.ask("/flush_cache", {})[0] == 200
            recorder.see("ControlReplySlim", times=2)
            entries, faults = recorder.finish()
        assert (faults, {each.frontend for each in entries}) == ([], {1})
        addresses = {f"{url}-{name}.sock" for url in urls for name in ("in", "out")}
        assert {each.message.address for each in entries} == addresses
        replies = [each for each in entries if each.tag == "ControlReplySlim"]
        assert sorted(each.engine for each in replies) == [0, 1]
        assert all(each.reply_to for each in replies)

        with Watch(gateway.pid, 1) as watch:
            assert gateway.ask("/flush_cache", {})[0] == 200
            until(lambda: [*watch.states().values()] == ["idle", "idle"], "two idle engines")
            with stopped(workers[1].pid):
                ask_over_http(gateway.port, "/flush_cache", {}, timeout=0.5)
                until(lambda: sorted(watch.states().values()) == ["idle", "stalled"], "the stall")
                assert watch.health()[0] == 503
            until(lambda: watch.health()[0] == 200, "the recovery")
            workers[0].kill()
            until(lambda: sorted(watch.states().values()) == ["gone", "idle"], "the death")
            watch.finish()
        (hang_up,) = {each["text"] for each in watch.events if each.get("rule") == "disconnected"}
        assert hang_up.startswith("an engine at ")
        assert traced_threads(gateway.pid) == []


@pytest.mark.parametrize("address", [None, "tcp://127.0.0.1:*"])
def test_large_messages_arrive_whole(address, tmp_path):
    with talking(address) as (pid, ask), Recorder(pid, tmp_path / "run") as recorder:
        ask(1, 30_000_000)
        recorder.see("FlushCacheReqOutput")
        (request, reply), faults = recorder.finish()
    assert (request.message.frames[1], reply.reply_to, faults) == (bytes(30_000_000), 1, [])
    assert (tmp_path / "run").stat().st_mode & 0o777 == 0o600


def test_a_process_in_another_network_namespace(tmp_path):
    alone = ["unshare", "--net"]
    with talking(prefix=alone) as (pid, ask), Recorder(pid, tmp_path / "run") as recorder:
        ask()
        recorder.see("FlushCacheReqOutput")
        entries, _ = recorder.finish()
    assert [each.tag for each in entries] == ["FlushCacheReqInput", "FlushCacheReqOutput"]
    assert [each.message.address.rpartition("/")[2] for each in entries] == ["in", "out"]


def test_the_process_goes_on_if_the_recorder_is_stopped_or_killed(tmp_path):
    with talking() as (pid, ask), Recorder(pid, tmp_path / "run") as recorder:
        ask()
        recorder.see("FlushCacheReqOutput")
        with stopped(recorder.pid):
            # Far more than the pipes hold.
            ask(200, 10_000)
            recorder.kill()
        eventually(lambda: not traced_threads(pid))
        ask()
    assert frames_in(tmp_path / "run")[1] == [FLUSHED]


def test_a_recorder_that_falls_behind_drops_traffic_and_says_so(tmp_path):
    with talking() as (pid, ask), Recorder(pid, tmp_path / "run", "--quiet") as recorder:
        with stopped(recorder.pid):
            ask(14, MOST_BACKLOG // 12)
        entries, faults = recorder.finish()
    assert (entries[-1].message.frames, faults) == ([FLUSHED], [])
    assert any("fell behind" in line for line in recorder.lines)


def test_the_size_limit(tmp_path):
    flags = "--max-size", "16K", "--quiet"
    with talking() as (pid, ask), Recorder(pid, tmp_path / "run", *flags) as recorder:
        ask(300)
        ask(1, 7)
        entries, faults = recorder.finish()
    assert (tmp_path / "run").stat().st_size <= 16 << 10
    assert (entries[-2].message.frames[1], faults) == (bytes(7), [])


def test_it_ends_after_the_seconds_or_with_the_process(tmp_path):
    with talking() as (pid, ask):
        with Recorder(pid, tmp_path / "timed", "--seconds", 0.5) as recorder:
            assert recorder.wait(PATIENCE) == 0
        assert traced_threads(pid) == []
        with Recorder(pid, tmp_path / "ended") as recorder:
            ask()
            os.kill(pid, signal.SIGKILL)
            recorder.wait(PATIENCE)
    assert len(frames_in(tmp_path / "ended")) >= 2


def test_errors_say_what_to_do_and_leave_no_file(tmp_path):
    def error(pid):
        status, _, text = run("record", "--pid", pid, tmp_path / "run")
        assert (status, (tmp_path / "run").exists()) == (2, False)
        return text

    with talking() as (pid, _):
        with Recorder(pid, tmp_path / "first"):
            assert "already traced" in error(pid)
        eventually(lambda: not traced_threads(pid))
        # As in a container: the same user, without the capability.
        confined = ["setpriv", "--bounding-set=-sys_ptrace", sys.executable, "-m", "ts_wire"]
        words = [*confined, "record", "--pid", str(pid), tmp_path / "run"]
        refused = subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE)
        assert (refused.returncode, "--cap-add SYS_PTRACE" in refused.stderr) == (2, True)
    assert "there is no process" in error(pid)


@pytest.mark.parametrize(
    "options",
    [
        "-ttt -yy -xx -s 1000000 -e trace=sendto,recvfrom -e status=successful",
        "-yy -s 1000",
        "-tt -T -yy -x -v -s 1000 -e trace=%net",
        "-r -i -n -Y -yy -s 1000",
        "-yy",
    ],
)
def test_files_that_strace_wrote(options, tmp_path):
    path = tmp_path / "trace"
    with (
        talking() as (pid, ask),
        process("strace", "-f", "-qq", *options.split(), "-o", path, "-p", pid) as strace,
    ):
        threads = len(list(Path(f"/proc/{pid}/task").iterdir()))
        eventually(lambda: len(traced_threads(pid)) == threads)
        ask(3, 300)
        ask()
        strace.terminate()
        strace.wait(PATIENCE)
    entries, findings = analyse(path)
    if "-s" in options:
        assert ([each.reply_to for each in entries[1::2]], rules(findings)) == ([1, 3, 5, 7], [])
    else:
        assert ("cut-short" in rules(findings, faults=False), rules(findings)) == (True, [])
