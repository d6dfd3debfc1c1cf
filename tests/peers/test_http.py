"""The HTTP link and the weight swap, on the stock engine and through the real gateway."""

import contextlib
import json
import math
import os
import signal

import httpx
import pytest

import ts_wire as w
from tests.peers import engines as real
from tests.peers.gateway import launch
from tests.transport.support import PATIENCE, Command, eventually
from ts_wire import transport as t
from ts_wire.capture import Capture
from ts_wire.testing import SimulatedEngine
from ts_wire.transport import Client, SwapError, gateway_handshake_address

TOKEN = "hunter2"
LOAD = "update_weights_from_distributed"
GROUP = w.InitWeightsUpdateGroupReqInput(
    master_address="127.0.0.1", master_port=1, rank_offset=1, world_size=3
)


def load(version):
    return w.UpdateWeightsFromDistributedReqInput(
        names=["lm_head.weight"], dtype_names=["bfloat16"], shapes=[[8, 4]], weight_version=version
    )


def failure(client, *arguments):
    with pytest.raises(SwapError) as caught:
        client.swap_weights(*arguments)
    return caught.value


def holdings(engines):
    return [(engines.state(r)["weight_version"], engines.state(r)["is_paused"]) for r in (0, 1)]


@contextlib.contextmanager
def behind_a_gateway(shared, **options):
    """Yield the real gateway, with one worker of two simulated ranks."""
    with launch(shared / "gateway-model", 2) as gateway:
        handshake = gateway_handshake_address(gateway.worker_url)
        with SimulatedEngine.gateway(handshake, ranks=2, max_model_len=1 << 20, **options) as ranks:
            gateway.wait_ready()
            gateway.url = f"http://127.0.0.1:{gateway.port}"
            yield gateway, ranks


def test_the_stock_engine(shared, tmp_path):
    port = real.free_port()
    url = f"http://127.0.0.1:{port}"
    flags = "--rl-control-port", port, "--rl-control-api-key", TOKEN
    with (
        real.tokenspeed("serve", *flags, ranks=2) as engine,
        Client.http(url, token=TOKEN) as client,
    ):
        engine.expect("READY")
        client.wait_ready()
        assert client.submit(GROUP).wait()
        check_errors(client, url)
        check_swaps(client, engine, url)
        check_flush_and_abort(client, engine, url, tmp_path / "recording")
        check_refusing_ranks(client, engine)
        check_abort_while_asleep(client, engine)
        check_killed_worker(shared, engine, url)


def start(engine, url, tokens):
    """Start a request that pins a page of the cache, and wait until it runs."""

    def requests():
        headers = {"Authorization": f"Bearer {TOKEN}"}
        loads = httpx.get(f"{url}/v1/loads", headers=headers, trust_env=False).json()["loads"]
        return sum(rank["num_reqs"] for rank in loads) if loads else None

    eventually(lambda: requests() == 0)
    engine.generate(tokens, "hello " * 40)
    eventually(requests)


def ending(engine):
    result = json.loads(engine.expect("RESULT"))
    return result["finish_reason"]["type"], result["weight_version"]


def check_errors(client, url):
    with Client.http(url, token="wrong") as stranger, pytest.raises(t.CallError, match="401"):
        stranger.wait_ready()
    with pytest.raises(t.UnsupportedError, match=f"{url}: status 404"):
        client.call("start_profile").wait()
    with pytest.raises(t.UnsupportedError, match=f"{url}: status 501"):
        client.submit(w.UpdateWeightFromDiskReqInput(model_path="/ckpt")).wait()
    with Command("call", "get_weight_version", "--url", url, "--token", TOKEN) as command:
        assert json.loads(command.communicate(timeout=PATIENCE)[0])["message"] == "default"


def check_swaps(client, engine, url):
    start(engine, url, 150)
    # After this pause a bare load would never reach the schedulers.
    assert client.call("pause_generation", {"mode": "keep"}).wait()
    assert client.swap_weights(load("1"), lambda load: engine.generate(3, "hello"))
    assert [ending(engine), ending(engine)] == [("length", "default"), ("length", "1")]
    start(engine, url, 4000)
    mooncake = w.UpdateWeightsFromMooncakeReqInput(version=2, flush_cache=True, weight_version=None)
    assert not client.swap_weights(mooncake, pause="abort").unverified
    assert ending(engine) == ("abort", "1")
    assert client.call("get_weight_version").wait().message == "2"


def check_flush_and_abort(client, engine, url, recording):
    start(engine, url, 4000)
    with Command("record", "--pid", engine.pids()[0], "--quiet", recording) as recorder:
        recorder.stderr.readline()

        def shows_a_refusal():
            assert client.call("flush_cache").wait().message == "Cache flushed."
            payloads = [message.frames[0] for message in Capture(recording)]
            return w.FlushCacheReqOutput(success=False).encode() in payloads

        eventually(shows_a_refusal)
        recorder.stop()
    with pytest.raises(t.CallTimeoutError, match="has 1 request"):
        client.flush_when_idle(1)
    assert client.abort("unknown").wait() and client.abort_all().wait()
    assert ending(engine)[0] == "abort"
    assert client.flush_when_idle()


def check_refusing_ranks(client, engine):
    assert client.submit(w.ReleaseMemoryOccupationReqInput(tags=["kv_cache"])).wait()
    error = failure(client, load("3"))
    [worker] = error.fleet
    assert (error.step, worker.weights, worker.is_paused) == ("resume", "new", True)
    assert worker.message == "Failed to continue generation."
    assert client.submit(w.ResumeMemoryOccupationReqInput()).wait()
    engine.generate(3, "hello")
    assert client.swap_weights(load("4")) and ending(engine) == ("length", "4")


def check_abort_while_asleep(client, engine):
    assert client.submit(w.ReleaseMemoryOccupationReqInput()).wait()
    assert "continue_generation" in client.abort_all().wait().message
    assert client.submit(w.ResumeMemoryOccupationReqInput()).wait()
    engine.generate(3, "hello")
    assert ending(engine) == ("length", "4")


def check_killed_worker(shared, engine, url):
    def kill(load):
        for pid in engine.pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    with behind_a_gateway(shared) as (gateway, ranks):
        with Client.http(gateway.url, url, token=TOKEN) as client:
            with pytest.raises(t.InvalidJobError, match="separate workers"):
                client.submit(GROUP).wait()
            assert client.submit(GROUP, engines=[f"{gateway.worker_url} via {gateway.url}"]).wait()
            error = failure(client, load("5"), kill)
        assert isinstance(error.failures[url], t.EngineDeadError)
        assert [(each.engine, each.weights, each.is_paused) for each in error.fleet] == [
            (f"{gateway.worker_url} via {gateway.url}", "new", True),
            (url, "unknown", False),
        ]
        assert holdings(ranks) == [("5", True)] * 2


@pytest.mark.parametrize("selector", [None, "engine in (sglang,tokenspeed)"])
def test_the_gateway(shared, selector):
    with (
        behind_a_gateway(shared) as (gateway, ranks),
        Client.http(gateway.url, selector=selector) as client,
    ):
        assert client.submit(GROUP).wait().engines == [gateway.worker_url]
        before = gateway.complete("hello world", 6)["text"]

        def broadcast(load):
            assert ranks.wait_until(lambda: holdings(ranks) == [("1", True)] * 2)
            ranks.send_delayed()

        ranks.delay(LOAD, math.inf)
        assert "reports no weight version" in client.swap_weights(load("1"), broadcast).unverified
        assert gateway.complete("hello world", 6)["text"] != before

        ranks.refuse(LOAD, "out of memory", rank=1)
        [worker] = failure(client, load("2")).fleet
        assert worker == t.EngineStatus(gateway.worker_url, "refused", True, "out of memory")
        assert client.abort_all().wait() and holdings(ranks) == [("2", True), ("1", True)]
        assert client.swap_weights(load("2")) and holdings(ranks) == [("2", False)] * 2

        # It streams, or the gateway would take the abort for a fault and send the request again.
        body = {"model": gateway.model, "prompt": "hello", "max_tokens": 500_000, "stream": True}
        with gateway.open("/v1/completions", body) as response:
            assert response.readline().startswith(b"data:") and client.abort_all().wait()
            assert [ranks.state(rank)["running"] for rank in (0, 1)] == [[], []]
        assert client.flush_when_idle() and holdings(ranks) == [("2", False)] * 2

        ranks.die(LOAD, rank=1)
        error = failure(client, load("3"))
        assert error.fleet[0].weights == "unknown" and ranks.state(0)["is_paused"]
        assert isinstance(error.failures[gateway.worker_url], t.EngineDeadError)
        with pytest.raises(t.EngineDeadError, match=gateway.worker_url):
            client.call("flush_cache").wait()


def test_a_gateway_that_reaches_nobody(shared):
    def flush(selector):
        with Client.http(gateway.url, selector=selector) as client:
            return client.call("flush_cache").wait()

    with behind_a_gateway(shared, revision="release-0.1.1") as (gateway, _):
        assert not (result := flush("engine=vllm")) and "has no worker" in result.message
        with pytest.raises(t.UnsupportedError, match="invalid selector"):
            flush("engine is")
        with pytest.raises(t.CallError, match=f"{gateway.worker_url}: .* generate and abort only"):
            flush(None)
