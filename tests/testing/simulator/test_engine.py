"""The rules for pausing, memory and weights, seen through a client."""

import pytest

import ts_wire as w
from tests.transport.support import PATIENCE, job, load, simulate, tokens
from ts_wire import transport as t

RESUME = w.ResumeSchedulerReqInput()


def pause(mode):
    return w.PauseSchedulerReqInput(mode=mode)


def release(*tags):
    return w.ReleaseMemoryOccupationReqInput(tags=list(tags) or None)


def wake(*tags):
    return w.ResumeMemoryOccupationReqInput(tags=list(tags) or None)


@pytest.fixture
def client(link):
    with getattr(t.Client, link)() as client:
        yield client


@pytest.fixture
def engine(client):
    with simulate(client.addresses, max_model_len=1 << 20) as engine:
        client.wait_ready(PATIENCE)
        yield engine


@pytest.fixture
def ask(client, engine):
    return lambda request: client.submit(request, timeout=PATIENCE).wait()


def test_tokens_follow_from_the_prompt_and_the_weights(client, ask):
    def complete(prompt, **sampling):
        return tokens(client.submit(job(prompt, max_new_tokens=20, **sampling)))

    first = complete([1, 2])
    assert complete([1, 2]) == first != complete([2, 1])
    assert len(set(first)) > 4 and max(first) < 16
    assert complete([1, 2], stop_token_ids=[first[3]]) == first[: first.index(first[3]) + 1]
    assert ask(load("2"))
    assert complete([1, 2]) != first
    assert tokens(client.submit(job(max_new_tokens=0))) == []


def test_keep_freezes_and_holds(client, engine, ask):
    with client.submit(job(rid="old")):
        assert ask(pause("keep"))
        held = client.submit(job(rid="new", max_new_tokens=2))
        assert ask(w.IsSchedulerPausedReqInput()).replies[0].is_paused
        assert (engine.state()["running"], engine.state()["held"]) == (["old"], ["new"])
        assert ask(RESUME)
        assert len(tokens(held)) == 2


@pytest.mark.parametrize(("revision", "lingers"), [("release-0.1.1", True), ("revision-1", False)])
def test_a_frozen_request_that_is_aborted_may_pin_the_cache(revision, lingers):
    with t.Client.internal() as client, simulate(client.addresses, revision=revision):
        with client.submit(job([5] * 20)) as stream:
            rows = iter(stream)  # Dropping the iterator would abort the request.
            next(rows)
            assert client.submit(pause("keep")).wait()
        assert client.submit(w.FlushCacheReqInput()).wait().success != lingers
        assert client.submit(RESUME).wait()
        assert client.submit(w.FlushCacheReqInput()).wait()


@pytest.mark.parametrize(("mode", "reason"), [("abort", "abort"), ("wait", "length")])
def test_a_pause_answers_once_drained(client, engine, ask, mode, reason):
    stream = client.submit(job(max_new_tokens=30 if mode == "wait" else None))
    assert ask(pause(mode))
    assert not stream.cancel()
    assert list(stream)[-1].finished_reason == reason


@pytest.mark.parametrize(
    ("draining", "rival"), [(pause("wait"), release()), (release(), pause("keep"))]
)
def test_a_drain_refuses_rivals_and_fails_on_resume(client, ask, draining, rival):
    with client.submit(job()):
        handle = client.submit(draining)
        assert "still draining" in ask(rival).message
        assert ask(RESUME)
        assert handle.wait().message == "resumed before it had drained"
        assert not ask(w.IsSleepingReqInput()).replies[0].is_sleeping


@pytest.mark.parametrize("tags", [None, []])
def test_resuming_no_regions_while_a_release_drains_stays_paused(client, engine, ask, tags):
    with client.submit(job()):
        handle = client.submit(release())
        assert ask(w.ResumeMemoryOccupationReqInput(tags=tags))
        assert ask(w.IsSchedulerPausedReqInput()).replies[0].is_paused
        assert not handle.done()
    assert handle.wait()
    assert engine.state()["released"] == ["kv_cache", "weights"]


def test_memory_rules(engine, ask):
    steps = [
        (release("gpu"), False),
        (wake("weights"), False),
        (release(), True),
        (release("weights"), False),
        (pause("keep"), False),
        (RESUME, False),
        (load("1"), False),
        (wake("weights"), True),
        (load("2"), True),
        (RESUME, False),
        (wake(), True),
    ]
    for request, succeeds in steps:
        assert ask(request).success == succeeds, request
    assert (engine.state()["is_paused"], engine.state()["weight_version"]) == (False, "2")


def test_faults(client, engine, ask):
    engine.refuse(w.UpdateWeightFromDiskReqInput, "no", times=2)
    assert [ask(load("1")).message for _ in range(3)] == ["no", "no", "loaded version 1"]
    engine.delay("FlushCacheReqInput", 0.01)
    assert ask(w.FlushCacheReqInput())
    engine.drop("stop_profile")
    assert ask(w.ProfileReq(type=w.ProfileReqType.START_PROFILE))
    dropped = client.submit(w.ProfileReq(type=w.ProfileReqType.STOP_PROFILE))
    assert not ask(w.GetInternalStateReq()).replies[0].internal_state["is_profiling"]
    assert not dropped.done()
    with pytest.raises(t.UnsupportedError, match="nearest known one is 'flush_cache'"):
        engine.drop("flush")
    with pytest.raises(t.MisuseError, match="no rank 3"):
        engine.die(rank=3)
    engine.die("flush_cache")
    with pytest.raises(t.EngineDeadError):
        ask(w.FlushCacheReqInput())
    assert engine.wait_until(lambda: not engine.is_alive)


def test_the_next_frontend_finds_the_engine_but_no_old_answer(link, short_directory):
    names = ["input", "output"] if link == "internal" else ["handshake"]
    addresses = {name: f"ipc://{short_directory}/{name}" for name in names}
    with getattr(t.Client, link)(**addresses) as first, simulate(first.addresses) as engine:
        engine.delay("update_weights_from_disk", float("inf"))
        stream = first.submit(job())
        first.submit(load("old"))
        assert first.submit(w.FlushCacheReqInput()).wait() and next(stream)
        first.close()
        with getattr(t.Client, link)(**addresses) as second:
            state = second.submit(w.GetInternalStateReq()).wait().replies[0].internal_state
            assert (state["weight_version"], state["running"]) == ("old", [])
            engine.send_delayed()
            assert second.submit(load("new")).wait().message == "loaded version new"
            assert second.problems == []


def test_a_full_page_pins_the_cache(client, engine, ask):
    with client.submit(job(range(16))):
        assert ask(pause("keep"))
        assert not ask(w.FlushCacheReqInput())
        assert "cannot be flushed" in ask(load("2")).message
        assert ask(pause("abort"))
    assert ask(w.FlushCacheReqInput()) and ask(load("2"))


@pytest.mark.parametrize("link", ["gateway"])
def test_a_flush_by_name_waits_for_the_cache(client, engine, ask):
    with client.submit(job(range(16))):
        flush = client.call("flush_cache", PATIENCE * 10.0)
        assert not ask(w.FlushCacheReqInput()) and not flush.done()
    assert flush.wait()


@pytest.mark.parametrize("link", ["gateway"])
def test_the_release_takes_no_control_on_the_gateway_link(client):
    with simulate(client.addresses, revision="release-0.1.1"):
        client.wait_ready(PATIENCE)
        assert len(tokens(client.submit(job(max_new_tokens=0)))) == 1
        with pytest.raises(t.UnsupportedError):
            client.submit(w.FlushCacheReqInput()).wait()
    with pytest.raises(t.MisuseError, match="revision-1"):
        simulate(client.addresses, revision="2")
