"""The weight swap and the waiting flush, on both ZMQ links."""

import asyncio
import contextlib
import math
import threading

import pytest

import ts_wire as w
from tests.transport.support import PATIENCE, eventually, job, load, simulate, tokens
from ts_wire import transport as t
from ts_wire.testing import SimulatedEngine
from ts_wire.transport import AsyncClient, Client, SwapError

LOAD = w.UpdateWeightFromDiskReqInput
links = pytest.mark.parametrize("link", ["internal", "gateway"])


@pytest.fixture(params=["internal", "gateway"])
def fleet(request):
    client = getattr(Client, request.param)(engines=2)
    with client, simulate(client.addresses, ranks=2, max_model_len=1 << 20) as engines:
        yield client, engines


def holdings(engines):
    return [(engines.state(r)["weight_version"], engines.state(r)["is_paused"]) for r in (0, 1)]


def failure(client, *arguments, **options):
    with pytest.raises(SwapError) as caught:
        client.swap_weights(*arguments, **options)
    return caught.value


def weights_in(error):
    return sorted(each.weights for each in error.fleet)


def test_each_broadcast_runs_while_its_load_is_pending(fleet):
    client, engines = fleet
    engines.delay(LOAD, math.inf, times=None)
    before, held = client.submit(job(max_new_tokens=20)), []

    def broadcast(load):
        assert engines.wait_until(lambda: holdings(engines) == [(load.weight_version, True)] * 2)
        held.append(client.submit(job(max_new_tokens=20)))
        engines.send_delayed()

    assert client.swap_weights([load("1"), load("2")], broadcast)
    assert holdings(engines) == [("2", False)] * 2
    old, first, second = map(tokens, [before, *held])
    assert len(old) == 20 and old != first == second


@links
@pytest.mark.parametrize("kind", ["plain", "coroutine"])
def test_on_an_event_loop(link, kind):
    async def main():
        async with getattr(AsyncClient, link)(engines=2) as client:
            with simulate(client.addresses, ranks=2) as engines:
                engines.delay(LOAD, math.inf)

                def plain(load):
                    engines.wait_until(lambda: holdings(engines) == [("2", True)] * 2)
                    engines.send_delayed()

                async def coroutine(load):
                    await asyncio.to_thread(plain, load)

                await client.swap_weights(load("2"), plain if kind == "plain" else coroutine)
                assert await client.flush_when_idle()
                return holdings(engines)

    assert asyncio.run(main()) == [("2", False)] * 2


def test_a_refusing_rank_leaves_the_fleet_paused_until_the_next_swap(fleet):
    client, engines = fleet
    engines.refuse(LOAD, "out of memory", rank=1)
    error = failure(client, load("2"))
    assert (error.step, weights_in(error)) == ("load", ["new", "refused"])
    who = "engine 1" if client.registrations else "1 rank"
    assert f"{who}: refused the new weights, paused ('out of memory')" in str(error)
    assert holdings(engines) == [("2", True), (None, True)]
    assert client.swap_weights(load("2")) and holdings(engines) == [("2", False)] * 2


def test_a_failure_among_several_loads(fleet):
    client, engines = fleet
    engines.refuse(LOAD, rank=1)
    assert weights_in(failure(client, [load("1"), load("2")])) == ["partial", "refused"]
    assert holdings(engines) == [("1", True), (None, True)]


def test_a_refused_pause_loads_nothing(fleet):
    client, engines = fleet
    engines.refuse("pause_generation", rank=1)
    error = failure(client, load("2"), pytest.fail)
    assert (error.step, weights_in(error)) == ("pause", ["old", "old"])
    assert sorted(each.is_paused for each in error.fleet) == [False, True]
    assert holdings(engines) == [(None, True), (None, False)]


def test_a_refused_resume_is_undone(fleet):
    client, engines = fleet
    engines.refuse("continue_generation", rank=1)
    error = failure(client, load("2"))
    assert error.step == "resume" and all(each.is_paused for each in error.fleet)
    assert holdings(engines) == [("2", True)] * 2


def test_a_broadcast_that_raises_does_not_wait_for_the_load(fleet):
    client, engines = fleet
    engines.drop(LOAD, rank=1)

    def broadcast(load):
        engines.wait_until(lambda: holdings(engines) == [("2", True)] * 2)
        raise OSError("the group broke")

    error = failure(client, load("2"), broadcast)
    assert (error.step, weights_in(error)) == ("broadcast", ["new", "unknown"])
    assert isinstance(error.__cause__, OSError) and holdings(engines) == [("2", True)] * 2


def test_another_version_stops_the_resume(fleet):
    client, engines = fleet

    def meddle(_):
        assert client.submit(load("3")).wait()

    error = failure(client, load("2"), meddle)
    assert error.step == "verify" and "its version is 3" in str(error)
    assert holdings(engines) == [("3", True)] * 2


@pytest.mark.parametrize("fleet", ["gateway"], indirect=True)
@pytest.mark.parametrize("operation", [LOAD, "get_internal_state", "continue_generation"])
def test_an_engine_that_dies(fleet, operation):
    client, engines = fleet
    engines.die(operation, rank=1)
    error = failure(client, load("2"))
    assert isinstance(error.__cause__, t.EngineDeadError)
    assert [(each.engine, each.is_paused) for each in error.fleet] == [(0, True), (1, False)]
    assert engines.state(0)["is_paused"]


@pytest.mark.parametrize("fleet", ["gateway"], indirect=True)
def test_an_engine_that_is_replaced_after_its_load(fleet):
    client, engines = fleet
    replacements = []

    def replace(_):
        assert client.submit(w.IsSleepingReqInput()).wait()
        engines.die(rank=1)
        eventually(lambda: 1 not in client.registrations)
        replacements.append(SimulatedEngine.gateway(client.addresses.handshake, first_index=1))
        client.wait_ready(PATIENCE)

    error = failure(client, load(None), replace)
    replacements[0].close()
    assert (error.step, weights_in(error)) == ("verify", ["new", "unknown"])


@pytest.mark.parametrize("fleet", ["gateway"], indirect=True)
def test_an_engine_that_is_dead_or_misses_the_pause(fleet):
    client, engines = fleet
    client.wait_ready(PATIENCE)
    engines.drop("pause_generation", rank=1)
    error = failure(client, load("2"), timeout=0.5)
    assert error.step == "pause" and error.fleet[1] == t.EngineStatus(1, "old", False)
    engines.die(rank=1)
    eventually(lambda: 1 not in client.registrations)
    assert failure(client, load("2")).fleet[1] == t.EngineStatus(1, "unknown", False, "it is gone")
    with SimulatedEngine.gateway(client.addresses.handshake, first_index=1):
        client.wait_ready(PATIENCE)
        assert not client.swap_weights(load("2")).unverified
        assert client.call("get_weight_version").wait().message == "2"


@links
def test_the_only_engine_is_replaced_after_its_load(link):
    with getattr(Client, link)() as client, contextlib.ExitStack() as stack:
        engines = [stack.enter_context(simulate(client.addresses))]

        def loads():
            yield load(None)
            engines[0].die()
            eventually(lambda: client.changes[-1].kind == "left")
            engines.append(stack.enter_context(simulate(client.addresses)))
            client.wait_ready(PATIENCE)

        [status] = failure(client, loads()).fleet
        assert (status.weights, status.is_paused) == ("unknown", True)
        assert engines[1].state(0)["is_paused"]


def test_a_generator_is_asked_for_one_load_at_a_time(fleet):
    client, engines = fleet
    seen = []

    def loads():
        for version in "12":
            seen.append(holdings(engines))
            yield load(version)
        raise OSError("the gather failed")

    client.wait_ready(PATIENCE)
    error = failure(client, loads())
    assert seen == [[(None, False)] * 2, [("1", True)] * 2]
    assert weights_in(error) == ["partial"] * 2 and isinstance(error.__cause__, OSError)
    assert holdings(engines) == [("2", True)] * 2


def test_a_cancelled_swap_keeps_others_out_while_its_broadcast_runs():
    has_begun, may_end = threading.Event(), threading.Event()

    def broadcast(load):
        has_begun.set()
        may_end.wait(PATIENCE)

    async def loads():
        yield load("2")

    async def main():
        async with AsyncClient.gateway() as client:
            with simulate(client.addresses):
                first = asyncio.create_task(client.swap_weights(load("1"), broadcast))
                await asyncio.to_thread(has_begun.wait, PATIENCE)
                first.cancel()
                await asyncio.wait([first])
                with pytest.raises(t.MisuseError, match="still runs"):
                    await client.swap_weights(load("2"), pytest.fail)
                may_end.set()
                await asyncio.get_running_loop().shutdown_default_executor()
                assert await client.swap_weights(loads())

    asyncio.run(main())


def test_each_engine_tells_its_version(fleet):
    client, engines = fleet
    assert [each.message for each in client.call("get_weight_version").wait().replies] == [None] * 2
    engines.refuse(LOAD, rank=1)
    failure(client, load("2"))
    result = client.call("get_weight_version").wait()
    assert {each.message for each in result.replies} == {"2", None} and result.disagreement


def test_what_must_fail_is_refused_before_the_pause(fleet):
    client, engines = fleet
    ragged = w.UpdateWeightsFromDistributedReqInput(
        names=["a"], dtype_names=[], shapes=[], weight_version="2"
    )
    for arguments, options, kind in [
        ([load(2)], {}, w.EncodeError),
        ([[load("1"), ragged]], {}, t.InvalidJobError),
        ([w.FlushCacheReqInput()], {}, t.MisuseError),
        ([[]], {}, t.MisuseError),
        ([load("2"), "broadcast"], {}, t.MisuseError),
        ([load("2"), asyncio.sleep], {}, t.MisuseError),
        ([load("2")], {"pause": "keep"}, t.MisuseError),
        ([load("2")], {"pause": "nap"}, w.EncodeError),
        ([load("2")], {"timeout": -1}, t.MisuseError),
    ]:
        with pytest.raises(kind):
            client.swap_weights(*arguments, **options)
    assert client.submit(w.IsSleepingReqInput()).wait() and len(engines.received) == 2


def test_one_swap_at_a_time(fleet):
    client, _ = fleet
    error = failure(client, load("1"), lambda _: client.swap_weights(load("2")))
    assert isinstance(error.__cause__, t.MisuseError)


def test_a_flush_waits_for_the_engines_to_go_idle(fleet):
    client, engines = fleet
    endless = client.submit(job(range(4, 16), max_new_tokens=500_000))
    while next(endless).completion_tokens < 16:
        pass
    with pytest.raises(t.CallTimeoutError, match="did not go idle") as caught:
        client.flush_when_idle(1)
    assert not all(reply.success for reply in caught.value.replies)
    endless.cancel()
    engines.refuse("flush_cache", rank=0, times=3)
    assert client.flush_when_idle(PATIENCE)
