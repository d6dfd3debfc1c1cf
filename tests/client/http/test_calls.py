import asyncio
import subprocess
import sys
import threading

import pytest

import ts_wire as w
from tests.client.http.mocks import Frontend, Gateway, raw
from tests.transport.support import PATIENCE, eventually, job
from ts_wire import transport as t
from ts_wire.transport import AsyncClient, Client

FLUSH = w.FlushCacheReqInput()
NO = {"success": False, "message": "no"}


def failure(handle):
    with pytest.raises(t.CallError) as caught:
        handle.wait()
    return caught.value


def test_a_result_says_who_answered_what(servers):
    first, second = servers.frontends(2)
    second.script["pause_generation"] = 500, NO
    with Client.http(first.url + "/", second.url, first.url) as client:
        result = client.submit(w.PauseSchedulerReqInput()).wait()
    assert (result.success, result.message) == (False, "no | done")
    assert dict(zip(result.engines, result.replies, strict=True)) == {
        first.url: w.PauseSchedulerReqOutput(success=True, message="done"),
        second.url: w.PauseSchedulerReqOutput(success=False, message="no"),
    }
    assert first.posts == [("pause_generation", {"mode": "abort"})]


def test_bodies_have_the_routes_names_and_defaults(servers):
    [engine] = servers.frontends(1)
    tensors = {"names": ["a"], "dtype_names": ["float32"], "shapes": [(2,)]}
    with Client.http(engine.url) as client:
        client.submit(w.UpdateWeightsFromDistributedReqInput(**tensors, weight_version="1")).wait()
        client.call("update_weights_from_distributed", tensors).wait()
        with pytest.warns(t.FieldWarning, match="'mode'"):
            client.call("pause_generation", {"mod": "abort"}).wait()
        client.call("newer_method", {"depth": 3}).wait()
    body = {"names": ["a"], "dtypes": ["float32"], "shapes": [[2]]}
    body["group_name"] = "weight_update_group"
    assert [body for _, body in engine.posts] == [
        body | {"flush_cache": True, "weight_version": "1"},
        body | {"flush_cache": False},
        {"mode": "wait", "mod": "abort"},
        {"depth": 3},
    ]


@pytest.mark.parametrize("route", ["direct", "gateway"])
def test_all_workers_are_asked_at_once(servers, route):
    workers = [Frontend() for _ in range(40)]
    everyone = threading.Barrier(len(workers), timeout=PATIENCE)
    for worker in workers:
        worker.script["flush_cache"] = lambda body: (everyone.wait(), None)[1]
    fronts = workers
    if route == "gateway":
        fronts = [Gateway(**{f"w{at}": each for at, each in enumerate(workers)})]

    async def flush(urls):
        async with AsyncClient.http(*urls) as client:
            return await client.submit(FLUSH)

    result = asyncio.run(flush([servers.serve(each).url for each in fronts]))
    assert result.success and len(set(result.engines)) == len(workers)


@pytest.mark.parametrize(
    "answer",
    [
        (200, NO),
        (400, NO),
        (207, {"success": True}),
        (206, {"status": "partial_success"}),
        (200, {"status": "success", "workers_flushed": 0}),
        (200, {"status": "success", "workers_flushed": 1, "total_zmq_workers_skipped": 1}),
    ],
)
def test_refusals(servers, answer):
    [engine] = servers.frontends(1)
    engine.script["flush_cache"] = answer
    with Client.http(engine.url) as client:
        result = client.submit(FLUSH).wait()
    assert result.message and result.replies == [w.FlushCacheReqOutput(success=False)]
    assert not result


@pytest.mark.parametrize(
    ("answer", "kind", "words", "was_sent"),
    [
        ((401, NO), t.CallError, "status 401, 'no': give a token", False),
        ((404, {"detail": "Not Found"}), t.UnsupportedError, "status 404", False),
        ((501, NO), t.UnsupportedError, "status 501", False),
        ((200, b"<html>"), t.BrokenReplyError, "not JSON", True),
        ((200, b"[" * 100_000), t.BrokenReplyError, "not JSON", True),
        ((200, {"success": "yes"}), t.BrokenReplyError, "does not hold the answer", True),
        ((500, {"success": True}), t.BrokenReplyError, "status 500", True),
        ((503, {"error": {"message": "\x1b[2J"}}), t.BrokenReplyError, r"'\x1b[2J'", True),
        ((504, b""), t.CallTimeoutError, "status 504", True),
        (lambda _: (200, bytes(17 << 20)), t.BrokenReplyError, "larger than 16 MiB", True),
        (b"", t.EngineDeadError, "the connection broke", True),
        (raw(200, {"success": True})[:-1], t.EngineDeadError, "the connection broke", True),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_names_the_worker_and_keeps_the_other_replies(
    servers, answer, kind, words, was_sent
):
    bad, good = servers.frontends(2)
    bad.script["flush_cache"] = answer
    with Client.http(bad.url, good.url) as client:
        error = failure(client.submit(FLUSH))
    assert type(error) is kind and f"{bad.url}: " in str(error) and words in str(error)
    assert (error.engines, error.replies) == ([good.url], [w.FlushCacheReqOutput(success=True)])
    assert error.failures[bad.url].was_sent == was_sent
    assert bad.routes == ["flush_cache"]


def test_a_refused_connection(servers):
    dead = servers.closed_port()
    with Client.http(dead) as client:
        error = failure(client.submit(FLUSH))
        with pytest.raises(t.CallTimeoutError, match=dead):
            client.wait_ready(0.2)
    assert isinstance(error, t.EngineDeadError) and not error.was_sent
    assert f"{dead}: cannot connect: Connection refused" in str(error)


@pytest.mark.parametrize("route", ["flush_cache", "v1/rl/workers"])
def test_a_timeout(servers, route):
    slow, good = servers.frontends(2)
    with Client.http(slow.url, good.url) as client:
        client.wait_ready() if route == "flush_cache" else None
        slow.script[route] = servers.hang
        error = failure(client.submit(FLUSH, timeout=1.5))
    assert isinstance(error, t.CallTimeoutError) and slow.url in str(error)
    assert error.engines == [good.url]
    assert error.failures[slow.url].was_sent == (route == "flush_cache")


def test_cancelling_closing_and_the_bound(servers):
    [engine] = servers.frontends(1)
    engine.script["flush_cache"] = servers.hang
    with Client.http(engine.url, max_pending=2) as client:
        first, second = client.submit(FLUSH), client.submit(FLUSH)
        with pytest.raises(t.QueueFullError):
            client.submit(FLUSH)
        eventually(lambda: len(engine.posts) == 2)
        assert first.cancel()
        assert isinstance(failure(first), t.CallCancelledError)
        assert client.call("continue_generation").wait()
    assert isinstance(error := failure(second), t.ClosedError) and error.was_sent
    with pytest.raises(t.ClosedError):
        client.submit(FLUSH)
    assert "ts-wire-http" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize(
    ("send", "kind"),
    [
        (lambda c: c.submit(job()), t.UnsupportedError),
        (lambda c: c.submit(w.IsSchedulerPausedReqInput()), t.UnsupportedError),
        (lambda c: c.call("get_internal_state"), t.UnsupportedError),
        (lambda c: c.call("../workers"), t.UnsupportedError),
        (lambda c: c.call("newer_method", {"data": b"1"}), w.EncodeError),
        (lambda c: c.call("pause_generation", {"mode": "nap"}), w.EncodeError),
        (lambda c: c.call("abort_request"), w.EncodeError),
        (lambda c: c.submit(w.UpdateWeightFromDiskReqInput(model_path=7)), w.EncodeError),
        (lambda c: c.submit(FLUSH, engines=[0]), t.MisuseError),
        (lambda c: c.submit(FLUSH, timeout=-1), t.MisuseError),
        (
            lambda c: c.call(
                "update_weights_from_distributed",
                {"names": ["a"], "dtypes": ["torch.bfloat16"], "shapes": [[1]]},
            ),
            t.InvalidJobError,
        ),
    ],
)
def test_what_http_cannot_carry_is_refused_before_anything_is_sent(servers, send, kind):
    [engine] = servers.frontends(1)
    with Client.http(engine.url) as client, pytest.raises(kind):
        send(client)
    assert engine.tokens == []


@pytest.mark.parametrize(
    "urls", [[], ["a:8001"], ["tcp://a:1"], ["http://a:99999"], [["http://a"]]]
)
def test_bad_urls(urls):
    with pytest.raises(t.AddressError):
        Client.http(*urls)


@pytest.mark.parametrize("selector", [None, "role=policy"])
def test_a_gateway_stands_for_its_workers(servers, selector):
    gateway = servers.serve(Gateway(a=Frontend(), b=Frontend(), c=Frontend()))
    gateway.facts = {"a": {"role": "policy"}, "b": {"role": "policy"}, "c": {"role": "judge"}}
    gateway.workers["b"].script["flush_cache"] = 400, NO
    names = [f"http://{name}.invalid" for name in ("ab" if selector else "abc")]
    with Client.http(gateway.url, selector=selector) as client:
        result = client.submit(FLUSH).wait()
        assert (result.engines, result.message) == (names, "no | done")
        assert bool(gateway.workers["c"].posts) == (selector is None)
        gateway.workers["a"] = None
        error = failure(client.submit(FLUSH))
        assert isinstance(error, t.EngineDeadError) and error.engines == names[1:]
        assert f"{names[0]}: status 502, 'not connected'" in str(error)


def test_a_call_that_reaches_no_worker_fails(servers):
    empty, other = servers.serve(Gateway()), servers.serve(Gateway(a=Frontend()))
    other.facts["a"]["role"] = "judge"
    for url, selector in (empty.url, None), (other.url, "role=policy"):
        with Client.http(url, selector=selector) as client:
            result = client.submit(FLUSH).wait()
        assert not result and "has no worker" in result.message
    [engine] = servers.frontends(1)
    with Client.http(engine.url, selector="role=policy") as client:
        assert "needs a gateway" in str(failure(client.submit(FLUSH)))
    assert not engine.posts


def test_workers_by_name(servers):
    [engine], gateway = servers.frontends(1), servers.serve(Gateway(a=Frontend(), b=Frontend()))
    name = f"http://b.invalid via {gateway.url}"
    with Client.http(engine.url, gateway.url) as client:
        assert client.submit(FLUSH, engines=[name]).wait().engines == [name]
        error = failure(client.submit(FLUSH, engines=[engine.url, "http://nobody.invalid"]))
    assert "http://nobody.invalid: no worker has this name" in str(error) and not error.was_sent
    assert [len(each.posts) for each in (engine, *gateway.workers.values())] == [0, 0, 1]


def test_waiting_for_a_gateways_workers(servers):
    gateway = servers.serve(Gateway(a=Frontend()))
    gateway.facts["a"]["health"] = "pending"
    with Client.http(gateway.url) as client:
        with pytest.raises(t.CallTimeoutError, match="waiting for workers"):
            client.wait_ready(0.3)
        gateway.facts["a"]["health"] = "ready"
        client.wait_ready(PATIENCE)


def test_versions_that_differ_say_so(servers):
    first, second = servers.frontends(2)
    with Client.http(first.url, second.url) as client:
        assert client.call("get_weight_version").wait().message == "boot"
        second.version = "7"
        result = client.call("get_weight_version").wait()
    assert "'boot', '7'" in result.disagreement
    assert [reply.message for reply in result.replies] == ["boot", "7"]


def test_aborting_all_does_not_end_this_clients_pause(servers):
    [engine] = servers.frontends(1)
    with Client.http(engine.url) as client:
        assert client.abort("a", "b").wait() and client.abort_all().wait()
        assert [body for _, body in engine.posts] == [
            {"rid": "a"},
            {"rid": "b"},
            {"abort_all": True},
        ]
        client.call("pause_generation", {"mode": "keep"}).wait()
        assert client.abort_all().wait() and engine.is_paused
        assert engine.posts[-1] == ("pause_generation", {"mode": "abort"})
        client.call("continue_generation").wait()
        assert client.abort_all().wait() and not engine.is_paused


def test_a_frontend_that_an_abort_has_shut_in_its_sleep_is_reopened(servers):
    [engine] = servers.frontends(1)
    engine.script["abort_request"] = 500, {"success": False, "message": "Failed to resume."}
    with Client.http(engine.url) as client:
        result = client.abort_all().wait()
        assert not result and "continue_generation" in result.message
        assert client.call("resume_memory_occupation").wait()
        assert client.call("resume_memory_occupation").wait()
    wake = "resume_memory_occupation"
    assert engine.routes == ["abort_request", wake, "continue_generation", wake]


@pytest.mark.parametrize("selector", [None, "role=policy"])
def test_a_worker_that_the_gateway_cannot_control(servers, selector):
    class Refusing(Gateway):
        def answer(self, target, body):
            said = {"error": "unsupported_connection_mode", "message": "it speaks gRPC"}
            if body is None:
                return super().answer(target, body)
            return (207, {"results": {}, "failed": [said]}) if selector else (502, said)

    with Client.http(servers.serve(Refusing(a=None)).url, selector=selector) as client:
        error = failure(client.submit(FLUSH))
    assert isinstance(error, t.UnsupportedError) and not error.was_sent


def test_separate_workers_cannot_share_a_rank_offset(servers):
    gateway = servers.serve(Gateway(a=Frontend(), b=Frontend()))
    gateway.facts = {"a": {"role": "policy"}, "b": {"role": "judge"}}
    group = w.InitWeightsUpdateGroupReqInput(
        master_address="trainer", master_port=1, rank_offset=1, world_size=3
    )
    with Client.http(gateway.url) as client:
        assert isinstance(failure(client.submit(group)), t.InvalidJobError)
        assert client.submit(group, engines=["http://b.invalid"]).wait()
    with Client.http(gateway.url, selector="role=policy") as client:
        assert client.submit(group).wait()
    assert [len(each.posts) for each in gateway.workers.values()] == [1, 1]


@pytest.mark.parametrize(("hard_limit", "paused"), [(1024, 40), (40, 0)])
def test_a_call_reaches_all_workers_or_none_when_descriptors_are_few(servers, hard_limit, paused):
    gateway = servers.serve(Gateway(**{f"w{number}": Frontend() for number in range(40)}))
    code = f"""
import resource
from ts_wire.transport import Client
resource.setrlimit(resource.RLIMIT_NOFILE, (40, {hard_limit}))
Client.http("{gateway.url}").call("pause_generation").wait()
"""
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert sum(each.is_paused for each in gateway.workers.values()) == paused
    assert ("ulimit -n" in ran.stderr) == (not paused)


def test_a_flush_waits_until_a_frontend_that_always_says_yes_is_idle(servers):
    [engine] = servers.frontends(1)
    busy, idle, stale = [{"num_reqs": 2}], [{"num_reqs": 0}], []
    # A request slips in during the first flush, so there is a second.
    loads = iter([busy, stale, idle, busy, idle, idle])
    engine.script["v1/loads"] = lambda _: (200, {"loads": next(loads, busy)})
    with Client.http(engine.url) as client:
        assert client.flush_when_idle(PATIENCE)
        assert engine.routes == ["flush_cache"] * 2
        with pytest.raises(t.CallTimeoutError, match=f"{engine.url} has 2 requests"):
            client.flush_when_idle(1)
