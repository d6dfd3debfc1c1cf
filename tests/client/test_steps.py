"""Many streams, read a step at a time."""

import asyncio
import threading

import pytest

import ts_wire as w
from tests.transport.support import batch, job, tokens
from ts_wire import transport as t
from ts_wire.client.session import delivery
from ts_wire.protocol.rows import slim_batch

BACKENDS = pytest.mark.usefixtures("backend")


@pytest.fixture
def link():
    """The links differ only in how a batch becomes columns."""
    return "gateway"


def start(client, ranks, rids, **options):
    streams = [client.submit(job(rid=rid, devices=[0]), **options) for rid in rids]
    for _ in streams:
        ranks.take()
    return streams


def say_step(ranks, number, rids, last=""):
    rows = [w.OutputRow(r, [number], "stop" * (r in last), 2, number, 0, [], []) for r in rids]
    ranks.say(slim_batch(rows))


def by_rid(steps):
    rows = {}
    for step in steps:
        for row in step:
            rows.setdefault(row.rid, []).append(row)
    return rows


@pytest.mark.parametrize("is_async", [False, True])
@BACKENDS
def test_each_batch_is_one_step(client, ranks, is_async):
    *grouped, outsider = start(client, ranks, "abcd")
    steps = client.steps(grouped)
    ranks.sync(client)
    for number, rids, last in [(1, "abdc", ""), (2, "abcd", "b"), (3, "acd", "acd")]:
        say_step(ranks, number, rids, last)

    async def read():
        return [step async for step in steps]

    got = asyncio.run(read()) if is_async else list(steps)
    assert [sorted(row.rid for row in step) for step in got] == [[*"abc"], [*"abc"], [*"ac"]]
    assert [tokens(step) for step in got] == [[1] * 3, [2] * 3, [3] * 2]
    assert outsider.wait().output_ids == [1, 2, 3]


def test_streams_can_join_at_any_time(client, engines):
    def submit(rid):
        return client.submit(job(rid=rid, max_new_tokens=5))

    begun, ended = submit("begun"), submit("ended")
    next(begun), ended.wait()
    steps, rows = client.steps([begun, ended]), []
    for step in steps:
        rows += step
        if sum(bool(row.finished_reason) for row in rows) == 2 and step[-1].rid != "follow-up":
            steps.add(submit("follow-up"))
    counts = {rid: len(tokens(own)) for rid, own in by_rid([rows]).items()}
    assert counts == {"begun": 4, "ended": 5, "follow-up": 5}


def test_a_stream_that_fails_ends_with_an_error_row_and_spares_the_rest(client, ranks):
    gap, cancelled, sound = start(client, ranks, "gcs")
    silent = client.submit(job(rid="t", devices=[0]), timeout=0.01)
    steps = client.steps([gap, cancelled, sound, silent])
    with pytest.raises(t.MisuseError, match="read in steps"):
        sound.wait()
    cancelled.cancel()
    say_step(ranks, 1, "gs")
    ranks.say(batch(ranks, "g", [3], count=3))
    say_step(ranks, 2, "s", "s")
    rows = by_rid(steps)
    assert (tokens(rows["g"]), tokens(rows.pop("s"))) == ([1], [1, 2])
    assert {rid: own[-1].finish_reason_detail["err_type"] for rid, own in rows.items()} == {
        "g": "LostTokensError",
        "c": "CallCancelledError",
        "t": "CallTimeoutError",
    }
    assert [row.finished_reason for row in rows["g"]] == ["", "error"]
    with pytest.raises(t.LostTokensError):
        gap.wait()


@BACKENDS
def test_a_slow_consumer_loses_nothing(client, ranks):
    steps = client.steps(start(client, ranks, "ab"))
    ranks.sync(client)
    for number in range(1, 301):
        say_step(ranks, number, "ab")
    ranks.sync(client)
    got = [next(steps) for _ in range(64)]
    assert [len(step) for step in got] == [2] * 63 + [128]
    say_step(ranks, 301, "ab", "ab")
    assert [tokens(own) for own in by_rid([*got, *steps]).values()] == [[*range(1, 302)]] * 2


def test_unread_steps_are_bounded(client, ranks, monkeypatch):
    monkeypatch.setattr(delivery, "MOST_UNREAD_BYTES", 30_000)
    steps = client.steps(start(client, ranks, "a"))
    ranks.sync(client)
    ranks.say(*[batch(ranks, "a", [1] * 100, count=100 * n) for n in range(1, 9)])
    assert ranks.take() == w.Abort(["a"])
    *rows, last = by_rid(steps)["a"]
    assert (len(rows), last.finish_reason_detail["err_type"]) == (4, "QueueFullError")


@pytest.mark.parametrize("way", ["break", "with", "drop", "task"])
def test_leaving_early_aborts_every_stream(client, ranks, way):
    steps = client.steps(start(client, ranks, "ab"))

    async def cancel_reader():
        task = asyncio.create_task(anext(steps))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])

    if way == "break":
        say_step(ranks, 1, "ab")
        for _ in steps:
            break
    elif way == "with":
        with steps:
            pass
        with pytest.raises(t.MisuseError, match="were cancelled"):
            steps.add(client.submit(job(devices=[1])))
    elif way == "drop":
        steps = None
    else:
        asyncio.run(cancel_reader())
    assert [ranks.take(), ranks.take()] == [w.Abort(["a"]), w.Abort(["b"])]


@pytest.mark.parametrize("ending", ["cancel", "close"])
def test_steps_that_are_kept_open_outlast_their_streams(client, ranks, ending):
    steps, got = client.steps(keep_open=True), []
    consumer = threading.Thread(target=got.extend, args=[steps])
    consumer.start()
    for rid in "ab":
        steps.add(*start(client, ranks, rid))
        say_step(ranks, 1, rid, rid)
        ranks.sync(client)
    steps.cancel() if ending == "cancel" else client.close()
    consumer.join()
    assert [[row.rid for row in step] for step in got] == [["a"], ["b"]]


def test_a_closed_clients_streams_can_still_be_read(client, ranks):
    first, second = start(client, ranks, "ab")
    steps = client.steps([first], keep_open=True)
    say_step(ranks, 1, "ab")
    ranks.sync(client)
    client.close()
    steps.add(second)
    for own in (rows := by_rid(steps)).values():
        assert [(row.output_ids, row.finished_reason) for row in own] == [([1], ""), ([], "error")]
    assert len(rows) == 2


def test_steps_take_only_their_clients_free_streams(client):
    stream = client.submit(job())
    with client.steps([stream]), t.Client.internal() as other:
        for misuse, reason in [
            (lambda: client.steps([stream]), "read in steps"),
            (lambda: iter(stream), "read in steps"),
            (lambda: other.steps([stream]), "their own client"),
            (lambda: client.steps([job()]), "their own client"),
            (lambda: client.steps(stream), "a list of streams"),
        ]:
            with pytest.raises(t.MisuseError, match=reason):
                misuse()
