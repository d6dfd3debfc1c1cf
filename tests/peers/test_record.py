"""`ts-wire record` and the real strace, on stock TokenSpeed, the real gateway and libzmq."""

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
from tests.peers import engines as real
from tests.peers.gateway import Gateway, launch
from tests.peers.recorder import Recorder, ask_in_vain, process, stopped, traced_threads
from tests.transport.support import PATIENCE, Command, eventually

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


def test_stock_tokenspeed(tmp_path):
    control = Gateway(None, None, real.free_port())
    with real.tokenspeed("serve", "--rl-control-port", control.port) as engine:
        engine.expect("READY")
        frontend, *children = engine.pids()
        with Recorder(frontend, tmp_path / "healthy") as recorder:
            assert all(name.startswith("ZMQbg/IO/") for name in traced_threads(frontend))
            engine.generate(5, "hello")
            engine.expect("RESULT")
            assert eventually(lambda: answer(control, "/flush_cache")) == 200
            recorder.see("FlushCacheReqOutput")
            entries, faults = recorder.finish()
        assert faults == []
        answered = [entries[each.reply_to - 1].tag for each in entries if each.reply_to]
        assert answered == ["TokenizedGenerateReqInput", "FlushCacheReqInput"]
        with Recorder(frontend, tmp_path / "hung") as recorder, stopped(*children):
            (fault,) = ask_in_vain(control, "/flush_cache", recorder, "FlushCacheReqInput")
        assert "FlushCacheReqInput: 0 of 1 replies" in fault
        engine.generate(2, "still here")
        engine.expect("RESULT")


def answer(server, path):
    with contextlib.suppress(ConnectionError):
        return server.ask(path, {})[0]


def test_the_real_gateway(shared, tmp_path):
    with (
        launch(shared / "gateway-model", 2) as gateway,
        Command("engine", "--worker-url", gateway.worker_url, "--ranks", 2) as engines,
    ):
        gateway.wait_ready()
        with Recorder(gateway.pid, tmp_path / "healthy") as recorder:
            gateway.complete("hello world", 3)
            assert answer(gateway, "/flush_cache") == 200
            recorder.see("ControlReplySlim", times=2)
            entries, faults = recorder.finish()
        assert faults == []
        assert {each.message.address for each in entries} == {
            f"{gateway.worker_url}-{name}.sock" for name in ("in", "out")
        }
        answered = [entries[each.reply_to - 1].tag for each in entries if each.reply_to]
        assert answered == ["TokenizedGenerateReqInput", "ControlCall", "ControlCall"]
        with Recorder(gateway.pid, tmp_path / "hung") as recorder, stopped(engines.pid):
            faults = ask_in_vain(gateway, "/flush_cache", recorder, "flush_cache")
        assert faults
        assert all("flush_cache" in each and "[missing-replies]" in each for each in faults)
        gateway.complete("hello world", 3)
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
            ask(200, 1_000_000)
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
