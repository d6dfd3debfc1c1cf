"""What `ts-wire record` learns from the system: children, peers, and the source that is running."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile

import msgpack
import pytest

from tests.capture.builders import FLUSH, FLUSHED, analyse
from tests.cli.running import run
from tests.peers.recorder import Recorder, process, status_of, stopped, traced_threads
from tests.transport.support import eventually
from ts_wire.capture.tracing import installed

SIDES = "frontend", "engine"
# One side of a link: SIDE ADDRESS FRAMES... It prints its PID, and after each exchange a line.
# A frontend sends its frames at each SIGUSR1, and an engine answers with its own.
SIDE = """
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
import zmq
side, address, *frames = sys.argv[1:]
context, frames = zmq.Context(), list(map(bytes.fromhex, frames))
sending, receiving = context.socket(zmq.PUSH), context.socket(zmq.PULL)
if side == "frontend":
    sending.bind(address + "-in"), receiving.bind(address + "-out")
else:
    receiving.connect(address + "-in"), sending.connect(address + "-out")
os.write(1, f"{side} {os.getpid()}\\n".encode())
while side == "frontend" and signal.sigwait([signal.SIGUSR1]):
    sending.send_multipart(frames), receiving.recv(), print(flush=True)
while receiving.recv_multipart():
    sending.send_multipart(frames)
"""


@pytest.fixture
def folder():
    """Short enough for a socket's path."""
    with tempfile.TemporaryDirectory() as name:
        yield name


def side(name, folder, *frames):
    frames = frames or [FLUSH if name == "frontend" else FLUSHED]
    return [sys.executable, "-c", SIDE, name, f"ipc://{folder}", *(each.hex() for each in frames)]


@contextlib.contextmanager
def running(words, **options):
    with process(*words, stdout=subprocess.PIPE, text=True, **options) as own:
        own.stdout.readline()
        yield own


def exchange(frontend, pid=None):
    os.kill(pid or frontend.pid, signal.SIGUSR1)
    assert frontend.stdout.readline() == "\n"


def test_the_frontends_among_children_and_further_pids(folder, tmp_path):
    def pair(name):
        return " & ".join(shlex.join(side(each, f"{folder}/{name}")) for each in SIDES)

    def started():
        pids = dict(parent.stdout.readline().split() for _ in SIDES)
        return [int(pids[each]) for each in SIDES]

    script = f"{pair('first')} & read line; {pair('later')} & wait"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        parent = stack.enter_context(process("sh", "-c", script, start_new_session=True, **pipes))
        stack.callback(os.killpg, parent.pid, signal.SIGKILL)
        other = stack.enter_context(running(side("frontend", f"{folder}/other")))
        stack.enter_context(running(side("engine", f"{folder}/other")))
        first, first_engine = started()
        recorder = stack.enter_context(Recorder(parent.pid, tmp_path / "run", "--pid", other.pid))
        print(file=parent.stdin, flush=True)
        later, later_engine = started()
        eventually(lambda: traced_threads(later))
        exchange(parent, first)
        exchange(parent, later)
        exchange(other)
        recorder.see("FlushCacheReqOutput", times=3)
        eventually(lambda: not traced_threads(first_engine) + traced_threads(later_engine))
        assert (traced_threads(parent.pid), traced_threads(first)) == ([], ["ZMQbg/IO/0"])
        entries, faults = recorder.finish()
    assert ([each.reply_to for each in entries], faults) == ([None, 1, None, 3, None, 5], [])
    assert [each.frontend for each in entries] == [1, 1, 2, 2, 3, 3]
    assert f"process {first_engine} " in entries[1].message.peer


def test_silence_is_explained_as_far_as_the_system_shows(folder, tmp_path):
    def said(pid):
        result = run("record", "--pid", pid, "--seconds", 0, tmp_path / "run")
        (tmp_path / "run").unlink()
        assert "no faults found" not in result.out
        return result.out

    with process("sleep", 600) as unrelated:
        assert "so it is not the frontend" in said(unrelated.pid)
    with running(side("frontend", f"{folder}/link")) as frontend:
        assert f"No engine is connected to ipc://{folder}/link-in" in said(frontend.pid)
        with running(side("engine", f"{folder}/link")) as engine:
            exchange(frontend)
            assert "An idle engine and a hung one look alike" in said(frontend.pid)
            with stopped(engine.pid):
                assert f"'kill -CONT {engine.pid}'" in said(frontend.pid)


def test_signals_reach_a_traced_process(folder, tmp_path):
    def states():
        return {status_of(each, "State") for each in os.listdir(f"/proc/{frontend.pid}/task")}

    with (
        running(side("frontend", f"{folder}/link")) as frontend,
        running(side("engine", f"{folder}/link")),
        Recorder(frontend.pid, tmp_path / "run") as recorder,
    ):
        with stopped(frontend.pid):
            eventually(lambda: states() <= {"T", "t"})
        exchange(frontend)
        with stopped(frontend.pid):
            entries, _ = recorder.finish()
            eventually(lambda: states() == {"T"})
        exchange(frontend)
    assert [each.reply_to for each in entries] == [None, 1]


VLLM = """
open(__file__ + ".imported", "w")
import msgspec

class EngineCoreOutputs(msgspec.Struct, array_like=True):
    engine_index: int = 0
    outputs: list[int] = []
    scheduler_stats: None = None
    timestamp: float = 0.0
    named_in_this_version: str = ""
"""


def install_vllm(site):
    (site / "vllm/v1/engine").mkdir(parents=True)
    (site / "vllm/v1/engine/__init__.py").write_text(VLLM)
    for package in "vllm", "vllm/v1":
        (site / package / "__init__.py").write_text("")
    return site / "vllm"


def test_the_running_vllm_gives_the_schema_and_the_recording_keeps_it(folder, tmp_path):
    package = install_vllm(tmp_path / "site")
    call, outputs = [0, 7, "is_sleeping", []], [0, [], None, 1.5, "seen"]
    words = side("frontend", f"{folder}/link", b"\3", msgpack.packb(call))
    with (
        running(words, env=os.environ | {"PYTHONPATH": str(package.parent)}) as frontend,
        running(side("engine", f"{folder}/link", msgpack.packb(outputs))),
        Recorder(frontend.pid, tmp_path / "run") as recorder,
    ):
        exchange(frontend)
        recorder.see("EngineCoreOutputs")
        recorder.finish()
    assert list(package.rglob("*.imported")) == []
    package.rename(tmp_path / "gone")
    assert analyse(tmp_path / "run")[0][1].value.named_in_this_version == "seen"


@pytest.mark.parametrize("way", ["environment", "editable", "working folder"])
def test_where_vllm_may_be_installed(way, tmp_path):
    site, checkout = tmp_path / "venv/lib/python3.12/site-packages", tmp_path / "my checkout"
    package = install_vllm(site if way == "environment" else checkout)
    if way == "editable":
        (site / "vllm-1.dist-info").mkdir(parents=True)
        (site / "vllm-1.dist-info/direct_url.json").write_text(f'{{"url": "{checkout.as_uri()}"}}')
    words = [tmp_path / "venv/bin/python", "-c", "echo; read line"]
    folder = checkout if way == "working folder" else tmp_path
    with running(words, executable=shutil.which("sh"), cwd=folder, stdin=subprocess.PIPE) as own:
        assert installed.package_of(own.pid).samefile(package)
