"""A server with a toy model, seen through a client on both links."""

import contextlib
import itertools
import threading

import numpy
import pytest

import ts_wire as w
from tests.transport.support import PATIENCE, job, load, loaded, tokens
from ts_wire import transport as t

POISON, END = 13, 50


def count_up(running):
    for each in running:
        each.state = each.state or each.tokens[0]
        if each.state == POISON:
            raise RuntimeError("out of memory")
        each.add((each.tokens[-1] + 1) % 100, -0.25)


@pytest.fixture
def server():
    return t.EngineServer(
        count_up,
        vocab_size=100,
        max_model_len=1 << 20,
        eos_token_ids=[END],
        max_running=2,
        decode=lambda ids: "".join(f"<{each}>" for each in ids),
    )


@contextlib.contextmanager
def serving(server, link):
    with getattr(t.Client, link)() as client:
        at = client.addresses
        if at.handshake:
            endpoint = t.EngineEndpoint.gateway(at.handshake, server.registration)
        else:
            endpoint = t.EngineEndpoint.internal(input=at.input, output=at.output)
        thread = threading.Thread(target=server.serve, args=[endpoint])
        thread.start()
        try:
            yield client, lambda request: client.submit(request, timeout=PATIENCE).wait()
        finally:
            endpoint.close()
            thread.join()


def ending(stream):
    rows = list(stream)
    return [token for row in rows for token in row.output_ids], rows[-1].finish_reason_detail


def test_what_ends_a_request(server, link):
    with serving(server, link) as (client, _):
        for prompt, sampling, expected, kind in [
            ([1], {"max_new_tokens": 3}, [2, 3, 4], "length"),
            ([47], {}, [48, 49, END], "stop"),
            ([48], {"ignore_eos": True, "max_new_tokens": 3}, [49, END, 51], "length"),
            ([1], {"stop_token_ids": [2, 4], "min_new_tokens": 2}, [2, 3, 4], "stop"),
            ([100], {}, [], "abort"),
        ]:
            got, detail = ending(client.submit(job(prompt, **sampling)))
            assert (got, detail["type"]) == (expected, kind)


def test_unpadded_ids_that_would_kill_a_scheduler_are_never_sent(server, link):
    request = job([1, 2], logprobs=0).request
    request.input_ids_unpadded = [1]
    with serving(server, link) as (client, _), pytest.raises(t.InvalidJobError, match="unpadded"):
        client.submit(request)


def test_a_stop_string_across_tokens(server):
    with serving(server, "internal") as (client, _):
        got, detail = ending(client.submit(job([1], stop=["3><4"])))
        assert (got, detail) == ([2, 3, 4], {"type": "stop", "matched": "3><4"})


def test_a_step_that_raises_fails_only_its_request(server, link):
    with serving(server, link) as (client, ask):
        assert ask(w.PauseSchedulerReqInput(mode="keep"))
        bad, *good = [client.submit(job([each], max_new_tokens=2)) for each in (POISON, 1, 5)]
        assert ask(w.ResumeSchedulerReqInput())
        assert "out of memory" in ending(bad)[1]["message"]
        assert list(map(tokens, good)) == [[2, 3], [6, 7]]


@pytest.mark.parametrize(
    ("token", "logprob", "reason"),
    [(7, None, "log probabilities"), (7, float("nan"), "nan"), (-1, 0.0, "no token id")],
)
def test_a_token_that_breaks_the_rules_is_never_sent(token, logprob, reason):
    server = t.EngineServer(lambda all: all[0].add(token, logprob), vocab_size=9, max_model_len=9)
    with serving(server, "gateway") as (client, _):
        got, detail = ending(client.submit(job(logprobs=0)))
        assert got == [] and reason in detail["message"]


def failing(times, function):
    """Raises on these calls, counted from 1."""
    calls = itertools.count(1)
    return lambda argument: 1 / 0 if next(calls) in times else function(argument)


@pytest.mark.parametrize("part", ["step", "decode"])
@pytest.mark.parametrize("others", [0, 1])
@pytest.mark.parametrize("is_lasting", [False, True])
def test_what_raises_is_tried_once_more(part, others, is_lasting):
    parts = {"step": count_up, "decode": str}
    parts[part] = failing(range(3, 1000 if is_lasting else 4), parts[part])
    server = t.EngineServer(**parts, vocab_size=100, max_model_len=64)
    with serving(server, "internal") as (client, ask):
        assert ask(w.PauseSchedulerReqInput(mode="keep"))
        jobs = [job([1], max_new_tokens=4, stop=["x"], logprobs=0) for _ in range(1 + others)]
        streams = list(map(client.submit, jobs))
        assert ask(w.ResumeSchedulerReqInput())
        for got, detail in map(ending, streams):
            if is_lasting:
                assert got in ([2], [2, 3]) and "ZeroDivisionError" in detail["message"]
            else:
                assert (got, detail["type"]) == ([2, 3, 4, 5], "length")


@pytest.mark.parametrize(
    ("name", "value"),
    [("cached_tokens", each) for each in (None, -1, 1 << 70, 1.5)]
    + [("tokens", None), ("tokens", [1, 2, 3, 4])],
)
def test_a_spoiled_attribute_fails_only_its_request(name, value):
    def step(running):
        for each in running:
            each.add(7)
            each.cached_tokens, each.prompt_tokens = numpy.int64(1), None
            if each.tokens[0] == POISON:
                setattr(each, name, value)

    server = t.EngineServer(step, vocab_size=100, max_model_len=64)
    with serving(server, "gateway") as (client, _):
        assert name in ending(client.submit(job([POISON])))[1]["message"]
        *_, last = client.submit(job([1], max_new_tokens=2))
        assert (last.finished_reason, last.cached_tokens, last.prompt_tokens) == ("length", 1, 1)


def test_a_step_that_returns_its_tokens_does_not_hang():
    server = t.EngineServer(lambda all: [7] * len(all), vocab_size=9, max_model_len=9)
    with serving(server, "internal") as (client, _):
        assert "calls add()" in ending(client.submit(job()))[1]["message"]


def test_handlers_and_their_absence(server, link):
    calls = []

    def from_disk(request):
        calls.append(request.weight_version)
        answers = {"said": "done", "whole": loaded("no such file", False), "wrong": 5, "2": None}
        return answers[request.weight_version]

    server.on(w.UpdateWeightFromDiskReqInput, from_disk)
    server.on(w.FlushCacheReqInput, lambda _: calls.append("flush"))
    with serving(server, link) as (_, ask):
        assert ask(load("said")).message == "done" and calls == ["flush", "said"]
        assert ask(load("2"))
        for version, reason in ("whole", "no such"), ("wrong", "got 5"), ("x", "KeyError"):
            result = ask(load(version))
            assert not result.success and reason in result.message
        assert ask(w.GetInternalStateReq()).replies[0].internal_state["weight_version"] == "2"
        assert "does not support" in ask(w.ReleaseMemoryOccupationReqInput()).message
        assert not ask(w.IsSchedulerPausedReqInput()).replies[0].is_paused
    with pytest.raises(t.MisuseError, match="by itself"):
        server.on(w.PauseSchedulerReqInput, print)


def test_memory_handlers_get_the_regions(server):
    seen = []

    def release(request):
        seen.append(request.tags)
        if len(seen) == 1:
            raise OSError("busy")

    server.on(w.ReleaseMemoryOccupationReqInput, release)
    server.on(w.ResumeMemoryOccupationReqInput, lambda request: seen.append(request.tags))
    with serving(server, "internal") as (client, ask):
        assert not ask(w.ReleaseMemoryOccupationReqInput(tags=["weights"]))
        assert tokens(client.submit(job([1], max_new_tokens=1))) == [2]
        assert ask(w.ReleaseMemoryOccupationReqInput())
        assert ask(w.ResumeMemoryOccupationReqInput(tags=["weights"]))
        assert ask(w.ResumeMemoryOccupationReqInput())
    assert seen == [["weights"], ["kv_cache", "weights"], ["weights"], ["kv_cache"]]
