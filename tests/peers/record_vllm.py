"""`ts-wire record` on stock vLLM. It takes a minute or two, so it has a command of its own:

python -m tests.peers.record_vllm
"""

import contextlib
import tempfile
import time
from pathlib import Path

from tests.peers import engines as real
from tests.peers.gateway import Gateway
from tests.peers.recorder import Recorder, ask_in_vain, stopped, traced_threads


def wait_until_serving(engine, server):
    while engine.process.poll() is None:
        with contextlib.suppress(ConnectionError):
            return server.ask("/health")
        time.sleep(0.2)
    raise AssertionError("vLLM ended:\n" + "".join(engine.log[-40:]))


def check(directory):
    with real.vllm() as engine:
        server = Gateway("smol", None, engine.port)
        wait_until_serving(engine, server)
        frontend, *children = engine.pids()
        body = {"model": "smol", "prompt": "Count:", "max_tokens": 200, "ignore_eos": True}
        # This request is running when the recorder attaches, and still is when it detaches.
        with server.open("/v1/completions", body | {"stream": True}) as running:
            running.readline()
            with Recorder(frontend, directory / "healthy.tswire") as recorder:
                server.complete("The capital of France is", 4)
                assert server.ask("/is_paused")[0] == 200
                recorder.see("returned")
                entries, faults = recorder.finish()
        print("".join(recorder.lines))
        assert faults == []
        assert all(each.message.address.startswith("ipc://") for each in entries)
        answered = [entries[each.reply_to - 1].tag for each in entries if each.reply_to]
        assert answered == ["EngineCoreRequest", "UtilityCall"]
        with Recorder(frontend, directory / "hung.tswire") as recorder, stopped(*children):
            (fault,) = ask_in_vain(server, "/reset_prefix_cache", recorder, "reset_prefix_cache")
        print("".join(recorder.lines))
        assert "reset_prefix_cache: 0 of 1 replies" in fault
        server.complete("Still there?", 2)
        assert traced_threads(frontend) == []


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        check(Path(name))
    print("vLLM: a healthy run is clean, and the unanswered call is named")
