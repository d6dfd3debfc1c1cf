"""The real gateway in front of simulated engines, directly and through `ts-wire tap`."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import ts_wire as w
from tests.peers.gateway import launch
from tests.transport.support import PATIENCE, Command, job, simulate, tokens
from ts_wire.capture import Capture
from ts_wire.rules.requests import seed_of
from ts_wire.testing import SimulatedEngine
from ts_wire.transport import Client, gateway_handshake_address


@pytest.fixture(scope="module")
def words(shared):
    """What the simulated engine says after "hello world", asked without the gateway."""
    vocabulary = json.loads((shared / "gateway-model/tokenizer.json").read_text())["model"]["vocab"]
    word_of = {token: word for word, token in vocabulary.items()}
    with Client.gateway() as client, simulate(client.addresses):
        prompt = [vocabulary["hello"], vocabulary["world"]]
        return [word_of[token] for token in tokens(client.submit(job(prompt, max_new_tokens=6)))]


@pytest.mark.parametrize("route", ["direct", "tapped"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_gateway_drives_simulated_engines(shared, words, tmp_path, ranks, route):
    recording = tmp_path / "recording"
    with contextlib.ExitStack() as stack:
        gateway = stack.enter_context(launch(shared / "gateway-model", ranks))
        handshake = gateway_handshake_address(gateway.worker_url)
        if route == "tapped":
            tap = Command(
                "tap", "--worker-url", gateway.worker_url, "--record", recording, "--quiet"
            )
            [handshake] = stack.enter_context(tap).announced()
        engines = SimulatedEngine.gateway(handshake, ranks=ranks, max_model_len=1 << 20)
        stack.enter_context(engines)
        gateway.wait_ready()

        def everywhere(name):
            first, *others = (engines.state(rank)[name] for rank in range(ranks))
            assert others == [first] * (ranks - 1)
            return first

        check_completions(gateway, words)
        check_abort(gateway, engines, ranks)
        check_flush_and_profile(gateway, engines, ranks, everywhere)
        check_training_loop(gateway, engines, ranks, everywhere, words)
        if route == "tapped":
            tap.stop()
            check_recording(recording, engines, ranks)


def check_completions(gateway, words):
    with ThreadPoolExecutor(4) as pool:
        for choice in pool.map(lambda _: gateway.complete("hello world", 6), range(8)):
            assert (choice["text"].split(), choice["finish_reason"]) == (words, "length")


def check_abort(gateway, engines, ranks):
    def running():
        return [rid for rank in range(ranks) for rid in engines.state(rank)["running"]]

    body = {"model": gateway.model, "prompt": "hello", "max_tokens": 500_000, "stream": True}
    with gateway.open("/v1/completions", body) as response:
        assert response.readline().startswith(b"data:")
        [rid] = running()
    assert engines.wait_until(lambda: not running(), PATIENCE)
    assert w.Abort([rid]) in [request for _, request in engines.received]


def check_flush_and_profile(gateway, engines, ranks, everywhere):
    assert gateway.ask("/flush_cache", {})[0] == 200
    flushed = [rank for rank, request in engines.received if request == w.FlushCacheReqInput()]
    assert sorted(flushed) == list(range(ranks))
    assert gateway.ask("/start_profile", {"activities": ["CPU"], "num_steps": 5})[0] == 200
    assert everywhere("is_profiling")
    assert (engines.received[-1][1].activities, engines.received[-1][1].num_steps) == (["CPU"], 5)
    assert gateway.ask("/stop_profile", {})[0] == 200
    assert not everywhere("is_profiling")


def check_training_loop(gateway, engines, ranks, everywhere, old_words):
    def step(method, **body):
        status, text = gateway.train(method, **body)
        assert status == 200, text

    group = {"master_address": "127.0.0.1", "master_port": 1, "rank_offset": 1, "world_size": 3}
    tensors = {"names": ["lm_head.weight"], "dtypes": ["bfloat16"], "shapes": [[8, 4]]}
    step("init_weights_update_group", group_name="g", **group)
    step("pause_generation", mode="wait")
    assert everywhere("is_paused") and everywhere("groups") == ["g"]
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(gateway.complete, "hello world", 6)
        assert engines.wait_until(lambda: any(engines.state(rank)["held"] for rank in range(ranks)))
        step("update_weights_from_distributed", group_name="g", weight_version="2", **tensors)
        assert everywhere("weight_version") == "2"
        step("continue_generation")
        assert held.result()["text"].split() != old_words
    step("release_memory_occupation", tags=["weights"])
    status, text = gateway.train("update_weights_from_disk", model_path="/ckpt")
    assert status != 200 and "memory is released" in text
    step("resume_memory_occupation", tags=["weights"])
    step("update_weights_from_mooncake", version=3, flush_cache=True, weight_version="3")
    step("destroy_weights_update_group", group_name="g")
    assert [everywhere(name) for name in ("is_paused", "weight_version", "groups")] == [
        False,
        "3",
        [],
    ]
    assert len(gateway.complete("hello world", 2)["text"].split()) == 2


def check_recording(recording, engines, ranks):
    sent = [
        (message.engine, w.decode_request(message.frames))
        for message in Capture(recording)
        if (message.socket, message.sender) == ("input", "frontend")
    ]
    for rank in range(ranks):
        seen = [request for engine, request in sent if engine == rank]
        got = [request for engine, request in engines.received if engine == rank]
        assert len(seen) == len(got) > 10
        for each in (one for one in seen if isinstance(one, w.TokenizedGenerateReqInput)):
            # The gateway sends no seed, and the endpoint fills it in.
            assert each.sampling_params.seed is None
            each.sampling_params.seed = seed_of(each.rid)
        assert all(a == b or isinstance(a, w.ControlCall) for a, b in zip(seen, got, strict=True))
