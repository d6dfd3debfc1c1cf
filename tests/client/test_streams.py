import asyncio
import signal
import threading
from functools import partial

import msgpack
import pytest

import ts_wire as w
from tests.transport.support import PATIENCE, batch, eventually, job, simulate, tokens
from ts_wire import transport as t
from ts_wire.client.session import delivery


def aborts(engines):
    return [request.rids for _, request in engines.received if isinstance(request, w.Abort)]


def test_a_job_streams_to_its_end(client, engines):
    stream = client.submit(job(devices=[1], max_new_tokens=5))
    *running, last = stream
    assert [row.finished_reason for row in running] == [""] * 4
    assert (last.finished_reason, last.prompt_tokens, last.completion_tokens) == ("length", 2, 5)
    assert last.finish_reason_detail == {"type": "length", "length": 5}
    assert [rank for rank, _ in engines.received] == [stream.engine] == [1]
    assert list(stream) == []


def test_jobs_go_to_the_least_busy_of_their_devices(client, engines):
    streams = [client.submit(job(devices=[0, 1])) for _ in range(4)]
    assert [stream.engine for stream in streams] == [0, 1, 0, 1]


@pytest.mark.parametrize("way", ["break", "with", "drop", "cancel", "async break", "task"])
def test_leaving_early_aborts(client, engines, way):
    stream = client.submit(job(rid="r", devices=[0]))

    async def leave():
        async for _ in stream:
            break

    async def cancel_reader():
        async def read():
            while True:
                await anext(stream)

        task = asyncio.create_task(read())
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])

    if way == "break":
        for _ in stream:
            break
    elif way == "with":
        with stream:
            next(stream)
    elif way == "drop":
        stream = None
    elif way == "cancel":
        assert stream.cancel()
    else:
        asyncio.run(leave() if way == "async break" else cancel_reader())
    states = client.submit(w.GetInternalStateReq()).wait().replies
    assert [reply.internal_state["running"] for reply in states] == [[], []]
    assert aborts(engines)[0] == ["r"]
    assert client.problems == []
    assert len(tokens(client.submit(job(rid="r", max_new_tokens=3)))) == 3
    if stream is not None:
        with pytest.raises(t.CallCancelledError):
            list(stream)


@pytest.mark.usefixtures("backend")
def test_one_iterator_may_move_between_event_loops(client, ranks):
    rows = aiter(client.submit(job(rid="r", devices=[0])))
    ranks.take()

    async def read(token):
        asyncio.get_running_loop().call_soon(ranks.say, batch(ranks, "r", [token]))
        return (await anext(rows)).output_ids

    assert [asyncio.run(read(token)) for token in (1, 2)] == [[1], [2]]


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("link", ["gateway"])
@pytest.mark.parametrize("ending", ["cancel", "timeout", "gap", "second reader"])
def test_a_task_that_has_waited_before(client, ranks, ending):
    """From its second wait on, a loop's iterator takes a short cut."""
    rows = aiter(stream := client.submit(job(rid="r", devices=[0])))
    ranks.take()

    async def main():
        loop = asyncio.get_running_loop()
        for number in 1, 2, 3:
            loop.call_soon(ranks.say, batch(ranks, "r", [number], count=number))
            assert (await asyncio.create_task(anext(rows))).output_ids == [number]
        if ending == "timeout":
            return await asyncio.wait_for(anext(rows), 0.001)
        task = asyncio.create_task(anext(rows))
        await asyncio.sleep(0)
        if ending == "second reader":
            with pytest.raises(t.MisuseError, match="another thread or task"):
                await anext(rows)
        ranks.say(batch(ranks, "r", [9], count=9)) if ending == "gap" else task.cancel()
        await task

    expected = {"timeout": asyncio.TimeoutError, "gap": t.LostTokensError}
    with pytest.raises(expected.get(ending, asyncio.CancelledError)):
        asyncio.run(main())
    assert ranks.take() == w.Abort(["r"]) and not stream.cancel()


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("link", ["gateway"])
def test_a_signal_aborts_the_stream_that_a_thread_waits_for(client, ranks):
    rows = iter(stream := client.submit(job(rid="r", devices=[0])))
    ranks.take()

    def once_waiting(action):
        def run():
            eventually(lambda: stream._feed.waiter and stream._feed.waiter.is_taken())
            action()

        thread = threading.Thread(target=run)
        thread.start()
        return thread

    for number in 1, 2, 3:
        sender = once_waiting(partial(ranks.say, batch(ranks, "r", [number], count=number)))
        assert next(rows).output_ids == [number]
        sender.join()
    former = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        sender = once_waiting(partial(signal.pthread_kill, threading.get_ident(), signal.SIGUSR1))
        next(rows)
    sender.join()
    signal.signal(signal.SIGUSR1, former)
    assert ranks.take() == w.Abort(["r"])


def test_two_tasks_cannot_wait_for_one_stream(client):
    async def main(stream):
        first = asyncio.create_task(anext(stream))
        await asyncio.sleep(0)
        with pytest.raises(t.MisuseError, match="another thread or task"):
            await anext(stream)
        first.cancel()
        await asyncio.wait([first])
        assert first.cancelled() and not stream.cancel()

    asyncio.run(main(client.submit(job())))


def test_a_slow_reader_loses_nothing_and_stalls_nobody(client, ranks):
    stream = client.submit(job(rid="r", devices=[0]))
    ranks.take()
    ranks.say(*(batch(ranks, "r", [n], "stop" * (n == 2999)) for n in range(3000)))
    ranks.sync(client)
    rows = list(stream)
    assert tokens(rows) == list(range(3000))
    assert (len(rows), rows[-1].finished_reason) == (64, "stop")


def test_unread_tokens_are_bounded(client, ranks, monkeypatch):
    monkeypatch.setattr(delivery, "MOST_UNREAD_BYTES", 1000)
    stream = client.submit(job(rid="r", devices=[0]))
    ranks.take()
    ranks.say(*[batch(ranks, "r", [1] * 100)] * 3)
    assert ranks.take() in (w.Abort(["r"]), w.AbortReq(rid="r"))
    assert [next(stream).output_ids for _ in range(2)] == [[1] * 100] * 2
    with pytest.raises(t.QueueFullError, match="tokens unread"):
        next(stream)


def test_a_silent_engine_times_the_stream_out(client, ranks):
    with pytest.raises(t.CallTimeoutError, match=r"'r' timed out .* no further output"):
        list(client.submit(job(rid="r", devices=[0]), timeout=0.01))
    ranks.take()
    assert ranks.take() in (w.Abort(["r"]), w.AbortReq(rid="r"))


@pytest.mark.parametrize("damage", ["ragged", "mistyped"])
def test_a_broken_batch_fails_only_its_streams(client, ranks, damage):
    hit, spared = (client.submit(job(rid=rid, devices=[0])) for rid in ("hit", "spared"))
    broken = batch(ranks, "hit", [1])
    broken.rids, broken.output_ids = ["hit", "gone"], []
    items = msgpack.unpackb(broken.encode())
    ranks.say(broken if damage == "ragged" else msgpack.packb([*items[:2], "?", *items[3:]]))
    ranks.say(batch(ranks, "nobody's", [3]), batch(ranks, "spared", [2], "stop"))
    with pytest.raises(t.BrokenReplyError):
        list(hit)
    assert tokens(spared) == [2]
    assert "unknown request" in str(client.problems[-1])


def test_what_an_engine_would_refuse_is_never_sent(link):
    options = {"max_model_len": 8} if link == "internal" else {}
    with (
        getattr(t.Client, link)(engines=2, **options) as client,
        simulate(client.addresses, ranks=2, max_model_len=8) as engines,
    ):
        client.wait_ready(PATIENCE)
        raw = w.TokenizedGenerateReqInput(input_ids=[1], sampling_params=w.SamplingParams(n=2))
        refused = [(job(range(7)), "no room"), (job(devices=[2]), "unknown engine 2"), (raw, "n m")]
        if link == "gateway":
            refused.append((job(stop="END"), "stop strings"))
        for request, reason in refused:
            with pytest.raises(t.InvalidJobError, match=reason):
                client.submit(request)
        assert tokens(client.submit(job(range(6))))
        assert len(engines.received) == 1
