"""What is particular to a swap over HTTP. tests/client/test_swap.py has the rest."""

import asyncio
import threading

import pytest

from tests.client.http.mocks import Frontend, Gateway
from tests.transport.support import PATIENCE, eventually, load
from ts_wire.transport import AsyncClient, Client, EngineStatus, MisuseError, SwapError

LOAD = "update_weights_from_disk"


def failure(client, *arguments, **options):
    with pytest.raises(SwapError) as caught:
        client.swap_weights(load("2"), *arguments, **options)
    return caught.value


def test_the_load_is_pending_even_if_the_broadcast_blocks_the_loop(servers):
    engines = servers.frontends(2)
    group = threading.Barrier(3, timeout=PATIENCE)
    for engine in engines:
        engine.script[LOAD] = lambda body: (group.wait(), None)[1]

    async def broadcast(load):
        group.wait()

    async def swap():
        async with AsyncClient.http(*[each.url for each in engines]) as client:
            return await client.swap_weights(load("2"), broadcast)

    assert asyncio.run(swap()).engines == [each.url for each in engines]
    for engine in engines:
        assert engine.routes == ["pause_generation", LOAD, "continue_generation"]
        assert (engine.posts[0][1], engine.version) == ({"mode": "wait"}, "2")


def test_a_pause_that_would_deadlock_the_frontend_is_refused(servers):
    [engine] = servers.frontends(1)
    with Client.http(engine.url) as client, pytest.raises(MisuseError, match="for ever"):
        client.swap_weights(load("2"), pause="keep")
    assert not engine.tokens


@pytest.mark.parametrize(
    ("route", "answer", "step", "weights", "is_paused"),
    [
        (LOAD, (400, {"success": False}), "load", "refused", True),
        (LOAD, (501, {"success": False}), "load", "old", True),
        (LOAD, b"", "load", "unknown", False),
        (LOAD, (200, {"success": True}), "verify", "unknown", True),
        ("get_weight_version", (500, b""), "verify", "unknown", True),
        ("continue_generation", (500, {"success": False}), "resume", "new", True),
    ],
)
def test_a_failure_leaves_the_fleet_paused(servers, route, answer, step, weights, is_paused):
    good, bad = servers.frontends(2)
    bad.script[route] = answer
    with Client.http(good.url, bad.url) as client:
        error = failure(client)
        assert error.step == step and good.is_paused and bad.is_paused
        first, second = error.fleet
        assert first == EngineStatus(good.url, "new", True)
        assert (second.engine, second.weights, second.is_paused) == (bad.url, weights, is_paused)
        assert f"{good.url}: new weights, paused" in str(error)
        bad.script.clear()
        assert client.swap_weights(load("2"))
    assert (bad.version, bad.is_paused, good.is_paused) == ("2", False, False)


def test_nothing_is_loaded_unless_all_have_paused(servers):
    [engine], dead = servers.frontends(1), servers.closed_port()
    with Client.http(engine.url, dead) as client:
        error = failure(client)
    assert [(each.weights, each.is_paused) for each in error.fleet] == [
        ("old", True),
        ("old", False),
    ]
    assert engine.routes == ["pause_generation"]


def test_a_worker_that_joins_a_gateway_meanwhile_stops_the_resume(servers):
    gateway = servers.serve(Gateway(a=Frontend()))
    with Client.http(gateway.url) as client:
        error = failure(client, lambda load: gateway.workers.update(b=Frontend()))
    assert [(each.engine, each.weights) for each in error.fleet] == [
        ("http://a.invalid", "new"),
        ("http://b.invalid", "unknown"),
    ]
    assert gateway.workers["a"].is_paused and not gateway.workers["b"].posts


def test_a_worker_that_a_gateway_drops_meanwhile_stops_the_resume(servers):
    gateway = servers.serve(Gateway(a=Frontend(), b=Frontend()))
    gateway.workers["b"].script[LOAD] = lambda body: (gateway.workers.pop("b"), None)[1]
    with Client.http(gateway.url) as client:
        error = failure(client)
    assert error.fleet[1] == EngineStatus("http://b.invalid", "unknown", False, "it is gone")
    assert gateway.workers["a"].routes == ["pause_generation", LOAD]


def restart(engine):
    engine.version, engine.is_paused = "boot", False


@pytest.mark.parametrize("versions", [["2", "2"], [None, "2"], [None, None]])
@pytest.mark.parametrize("after", [1, 2])
def test_a_worker_that_restarts_after_a_load_is_found_and_paused(servers, versions, after):
    good, bad = servers.frontends(2)

    def loads():
        for count, version in enumerate(versions, 1):
            yield load(version)
            if count == after:
                restart(bad)

    with Client.http(good.url, bad.url) as client:
        assert not client.swap_weights(load("1")).unverified
        with pytest.raises(SwapError) as caught:
            client.swap_weights(loads())
    assert caught.value.fleet == [
        EngineStatus(good.url, "partial" if after == 1 else "new", True),
        EngineStatus(bad.url, "unknown", True, "its version is boot"),
    ]
    assert good.is_paused and bad.is_paused


def test_a_worker_that_restarts_before_its_resume(servers):
    good, bad = servers.frontends(2)
    bad.script["continue_generation"] = lambda body: restart(bad)
    with Client.http(good.url, bad.url) as client:
        error = failure(client)
    assert (error.step, [each.weights for each in error.fleet]) == ("resume", ["new", "unknown"])
    assert good.is_paused and bad.is_paused


def test_the_result_says_what_could_not_be_verified(servers):
    [engine] = servers.frontends(1)
    with Client.http(engine.url) as client:
        result = client.swap_weights([load(None), load("2")])
        assert result and "names no weight_version" in result.unverified in result.message
        engine.script["get_weight_version"] = 404, {}
        unverified = client.swap_weights(load("3")).unverified
        assert unverified == f"{engine.url}: it reports no weight version"


def test_no_swap_is_verified_while_an_old_load_may_land(servers):
    [engine], may_land = servers.frontends(1), threading.Event()
    engine.script[LOAD] = lambda body: (may_land.wait(PATIENCE), None)[1]
    with Client.http(engine.url) as client:
        late = client.submit(load("1"))
        eventually(lambda: engine.posts)
        late.cancel()
        engine.script.clear()
        assert "may land at any time" in client.swap_weights(load("2")).unverified
        may_land.set()
        eventually(lambda: not client.swap_weights(load("3")).unverified)

        engine.script[LOAD] = 504, {}
        failure(client)
        engine.script.clear()
        assert client.swap_weights(load("4")).unverified
        assert client.reset() == 1 and not client.swap_weights(load("5")).unverified


def test_a_worker_that_registers_anew_with_its_gateway(servers):
    gateway = servers.serve(Gateway(a=Frontend()))
    gateway.facts["b"] = {"url": "http://a.invalid"}
    gateway.workers["a"].script["get_weight_version"] = 404, {}

    def loads():
        yield load("2")
        gateway.workers["b"] = gateway.workers.pop("a")

    with Client.http(gateway.url) as client, pytest.raises(SwapError, match="came or went"):
        client.swap_weights(loads())


def test_a_url_that_a_gateway_lists_twice(servers):
    gateway = servers.serve(Gateway(a=Frontend(), b=Frontend()))
    gateway.facts["b"]["url"] = "http://a.invalid"
    with Client.http(gateway.url) as client:
        assert "lists http://a.invalid twice" in str(failure(client))
        resumed = client.call("continue_generation").wait()
    assert resumed.engines == ["http://a.invalid (id a)", "http://a.invalid (id b)"]
    assert all(LOAD not in each.routes for each in gateway.workers.values())


def test_the_resume_of_an_abort_does_not_land_in_a_swap(servers):
    worker, may_answer = Frontend(), threading.Event()
    gateway = servers.serve(Gateway(a=worker))
    gateway.facts["a"]["connection_mode"] = "zmq"
    worker.script["pause_generation"] = lambda body: (may_answer.wait(PATIENCE), None)[1]

    def loads():
        threading.Timer(0.1, may_answer.set).start()
        yield load("2")

    with Client.http(gateway.url) as client:
        aborting = client.abort_all()
        eventually(lambda: worker.posts)
        worker.script.clear()
        assert client.swap_weights(loads()) and aborting.wait()
    pause, resume = "pause_generation", "continue_generation"
    assert worker.routes == [pause, resume, pause, LOAD, resume]
