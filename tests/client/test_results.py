"""Whole results, weight versions, and rows for a reader that comes late."""

import asyncio
import copy
import sys
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ts_wire as w
from tests.client.support import Offline, row_for
from tests.transport.support import PATIENCE, batch, job, load, loaded, tokens
from ts_wire import transport as t
from ts_wire.client.session import backlog, delivery

BACKENDS = pytest.mark.usefixtures("backend")
# Where the links share all the code that matters.
ONE_LINK = pytest.mark.parametrize("link", ["gateway"])
LINKS = pytest.mark.parametrize("is_gateway", [False, True], ids=["internal", "gateway"])


@BACKENDS
def test_the_whole_result_is_what_the_rows_add_up_to(client, engines):
    same = job(rid="r", max_new_tokens=9, logprobs=0)
    rows = list(client.submit(same))
    whole = client.submit(same).wait()
    assert whole.output_ids == whole.output_token_logprobs_idx == tokens(rows)
    assert whole.output_token_logprobs_val == [x for r in rows for x in r.output_token_logprobs_val]
    assert (whole.finished_reason, whole.completion_tokens) == ("length", 9)
    assert whole.finish_reason_detail == rows[-1].finish_reason_detail
    assert (whole.weight_version, whole.weight_spans) == (None, [(None, 0, 9)])

    async def main():
        stream = client.submit(same)
        return [*await asyncio.gather(stream), await stream]

    assert asyncio.run(main()) == [whole, whole]


@ONE_LINK
def test_waiting_gives_what_has_not_been_read(client, engines):
    stream = client.submit(job(rid="r", max_new_tokens=3))
    first, rest = next(stream), stream.wait()
    stream = client.submit(job(rid="r", max_new_tokens=3))
    assert first.output_ids + rest.output_ids == tokens(stream)
    with pytest.raises(t.MisuseError, match="has been read already"):
        stream.wait()


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ("gap", t.LostTokensError),
        ("repeat", t.LostTokensError),
        ("cancel", t.CallCancelledError),
        ("close", t.ClosedError),
    ],
)
@ONE_LINK
def test_an_error_keeps_the_tokens_that_came(client, ranks, fault, error):
    stream, unanswered = (client.submit(job(rid=rid, devices=[0])) for rid in ("r", "other"))
    ranks.take(), ranks.take()
    ranks.say(*(batch(ranks, "r", [n], count=n) for n in (1, 2, 3)))
    ranks.sync(client)
    if fault in ("gap", "repeat"):
        ranks.say(batch(ranks, "r", [9], count=5 if fault == "gap" else 3))
    else:
        stream.cancel() if fault == "cancel" else client.close()
    with pytest.raises(error) as caught:
        stream.wait()
    assert (caught.value.output.output_ids, caught.value.output.finished_reason) == ([1, 2, 3], "")
    unanswered.cancel()
    with pytest.raises(t.CallError) as caught:
        unanswered.wait()
    assert caught.value.output is None


@ONE_LINK
def test_a_whole_result_has_one_reader_and_is_aborted_with_it(client, ranks):
    async def main(stream):
        task = asyncio.ensure_future(stream)
        await asyncio.sleep(0)
        for second_reader in stream.wait, stream.__iter__, lambda: client.steps([stream]):
            with pytest.raises(t.MisuseError, match="another thread or task"):
                second_reader()
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main(client.submit(job(rid="r", devices=[0]))))
    ranks.take()
    assert ranks.take() in (w.Abort(["r"]), w.AbortReq(rid="r"))


@BACKENDS
@LINKS
def test_gathering_wakes_nobody_but_moves_the_deadline(is_gateway):
    offline = Offline(is_gateway)
    stream = offline.submit(timeout=10)
    for now in range(1, 100, 9):
        offline.step([row_for(stream, [now])], now)
        assert offline.session.changed == []
    offline.session.advance(100.9)
    assert not stream.is_done
    offline.session.advance(101)
    assert isinstance(stream.error, t.CallTimeoutError)


@BACKENDS
@LINKS
def test_a_whole_result_is_bounded(is_gateway, monkeypatch):
    monkeypatch.setattr(delivery, "MOST_UNREAD_BYTES", 128 * 1000)
    offline = Offline(is_gateway)
    stream = offline.submit()
    while not stream.is_done and stream.received < 2000:
        offline.step([row_for(stream, [1] * 7)])
    assert isinstance(stream.error, t.QueueFullError)
    assert 1000 < len(backlog.whole_output(stream).output_ids) < 1300


# Each is a way in which one row can differ from a plain one.
QUIRKS = [
    {"ids": []},
    {"ids": [5, 6, 7]},
    {"ids": [5] * 70},
    {"output_token_logprobs_val": [-1.0], "output_token_logprobs_idx": [1]},
    {"output_token_logprobs_val": [-1.0]},
    {"output_token_logprobs_idx": [1, 2]},
    {"completion_tokens": 0},
    {"cached_tokens": 1},
    {"prompt_tokens": 300},
    {"spec_verify_ct": 300},
    {"spec_verify_ct": 4, "accept_draft_tokens": 2.5},
    {"accept_draft_tokens": 1.5},
    {"finish_reason_detail": {"type": "stop"}},
    {"input_token_logprobs_val": [], "output_top_logprobs_val": []},
    {"input_token_logprobs_val": [None, -2.0], "input_token_logprobs_idx": [4, 5]},
    {"output_top_logprobs_val": [[-1.0]], "output_top_logprobs_idx": [[3]]},
]
RUNS = st.lists(
    st.tuples(st.sampled_from([{}] * 4 + QUIRKS), st.sampled_from([1, 1, 2, 3, 62])),
    min_size=1,
    max_size=4,
)


@BACKENDS
@settings(max_examples=20)
@given(RUNS, st.booleans(), st.booleans())
def test_late_readers_get_what_a_prompt_one_gets(runs, is_gateway, has_logprobs):
    offline = Offline(is_gateway)
    streams = prompt, late, whole = [offline.submit() for _ in range(3)]
    prompt.wants_rows, whole.cuts, expected = True, None, []
    quirks = [quirk for quirk, times in runs for _ in range(times)]
    for number, quirk in enumerate(quirks, 1):
        fields = {"ids": [number], "finished_reason": "stop" * (number == len(quirks)), **quirk}
        if has_logprobs:
            fields.setdefault("output_token_logprobs_val", [-1 / number] * len(fields["ids"]))
            fields.setdefault("output_token_logprobs_idx", fields["ids"])
        offline.step([row_for(stream, **fields) for stream in streams])
        expected.append(prompt.rows.popleft())

    def joined(rows, rid):
        first, *others = copy.deepcopy(rows)
        for row in others:
            backlog.merge_into(first, row)
        first.rid = rid
        return first

    assert backlog.whole_output(whole) == joined(expected, whole.rid)
    assert backlog.whole_output(late).output_ids == tokens(expected)
    backlog.release_at_end(late)
    parts = [[row] for row in expected[:63]] + [expected[63:]]
    assert list(late.rows) == [joined(part, late.rid) for part in parts if part]


@BACKENDS
def test_an_id_that_comes_twice_in_a_batch_keeps_its_order():
    offline = Offline(is_gateway=True)
    stream = offline.submit()
    rows = [w.OutputRow(stream.rid, [n], "stop" * (n == 3), 2, n, 0, [], []) for n in (1, 2, 3, 4)]
    with pytest.raises(t.UnexpectedMessageError, match="1 unknown request"):
        offline.step(rows)
    assert backlog.whole_output(stream).output_ids == [1, 2, 3]


@pytest.mark.parametrize("wants_rows", [False, True])
def test_delivery_leaks_nothing(wants_rows):
    offline = Offline(is_gateway=False)

    def blocks_after_a_job():
        streams = [offline.submit() for _ in range(10)]
        for number in range(1, 11):
            for stream in streams:
                stream.wants_rows = wants_rows
            fields = {"spec_verify_ct": 1000 + number, "finished_reason": "stop" * (number == 10)}
            offline.step([row_for(stream, [1 << 20], **fields) for stream in streams])
        offline.session.changed.clear()
        return sys.getallocatedblocks()

    counts = [blocks_after_a_job() for _ in range(5)]
    # A leak of one object for each row would add 100 each time.
    assert min(later - earlier for earlier, later in pairwise(counts)) < 20


class Versions:
    """Drives one job through pauses and loads."""

    def __init__(self, client, ranks, request=None):
        self.client, self.ranks, self.count = client, ranks, 0
        self.stream = client.submit(request or job(rid="r", devices=[0]))
        ranks.take()

    def tokens(self, count=1, finished=""):
        for _ in range(count):
            self.count += 1
            self.ranks.say(batch(self.ranks, "r", [self.count], finished, self.count))
        self.ranks.sync(self.client)

    def call(self, request, success=True, meanwhile=0):
        handle = self.client.submit(request, timeout=PATIENCE)
        self.ranks.take_broadcast()
        self.tokens(meanwhile)
        if success is None:
            handle.cancel()
            self.client.reset()
        else:
            self.ranks.say(*[request.reply_type()(success=success, message="")] * 2)
            handle.wait()

    def swap(self, version, success=True, meanwhile=0):
        self.call(w.PauseSchedulerReqInput(mode="keep"))
        self.call(load(version), success, meanwhile)
        self.call(w.ResumeSchedulerReqInput())

    def spans(self):
        self.tokens(finished="stop")
        whole = self.stream.wait()
        assert whole.output_ids == [*range(1, self.count + 1)]
        assert whole.weight_version is None
        return whole.weight_spans


@BACKENDS
def test_each_token_has_the_version_that_made_it(client, ranks):
    run = Versions(client, ranks)
    run.tokens(2)
    run.swap("a")
    run.tokens(3)
    # A step that was on the GPU at the pause arrives after the load has been sent.
    run.swap("b", meanwhile=1)
    assert run.spans() == [(None, 0, 2), ("a", 2, 6), ("b", 6, 7)]
    later = client.submit(job(rid="later", devices=[0]))
    ranks.take()
    ranks.say(batch(ranks, "later", [1], "stop", 1))
    assert (later.wait().weight_version, later.wait().weight_spans) == ("b", [("b", 0, 1)])


@pytest.mark.parametrize(("version", "success"), [(None, True), ("b", False), ("b", None)])
@ONE_LINK
def test_an_unlabelled_refused_or_unanswered_load_leaves_no_version(
    client, ranks, version, success
):
    run = Versions(client, ranks)
    run.swap("a")
    run.tokens()
    run.swap(version, success)
    assert run.spans() == [("a", 0, 1), (None, 1, 2)]


@pytest.mark.parametrize("pause", ["none", "refused", "unanswered", "resumed"])
@ONE_LINK
def test_without_a_pause_the_rows_around_a_load_have_no_version(client, ranks, pause):
    run = Versions(client, ranks)
    run.swap("a")
    run.tokens()
    if pause != "none":
        success = {"refused": False, "unanswered": None, "resumed": True}[pause]
        run.call(w.PauseSchedulerReqInput(mode="keep"), success)
    if pause == "resumed":
        run.call(w.ResumeSchedulerReqInput(), None)
    run.call(load("b"), meanwhile=1)
    run.tokens()
    assert run.spans() == [("a", 0, 1), (None, 1, 3), ("b", 3, 4)]


def test_a_resume_during_a_load_ends_the_old_version(client, ranks):
    run = Versions(client, ranks)
    run.swap("a")
    run.tokens()
    run.call(w.PauseSchedulerReqInput(mode="keep"))
    loading = client.submit(load("b"))
    ranks.take_broadcast()
    run.call(w.ResumeSchedulerReqInput())
    ranks.say(loaded(""))
    assert run.spans() == [("a", 0, 1), (None, 1, 2)]
    assert not loading.done()


@pytest.mark.parametrize(("stream", "interval"), [(False, None), (True, 2)])
@ONE_LINK
def test_a_row_that_may_hold_tokens_of_two_versions_has_none(client, ranks, stream, interval):
    request = job(rid="r", stream_interval=interval).request
    request.stream = stream
    run = Versions(client, ranks, t.InferenceJob(request, (0,)))
    run.swap("a")
    run.tokens()
    run.swap("b")
    run.tokens()
    assert run.spans() == [("a", 0, 1), (None, 1, 2), ("b", 2, 3)]


@pytest.mark.parametrize("comes_late", [False, True])
@ONE_LINK
def test_versions_are_never_merged_for_a_slow_reader(client, ranks, comes_late):
    run = Versions(client, ranks)
    rows = run.stream if comes_late else iter(run.stream)
    for version in "abc":
        run.swap(version)
        run.tokens(70)
    run.tokens(finished="stop")
    got = [(row.weight_version, len(row.output_ids)) for row in rows]
    assert got == [("a", 1)] * 63 + [("a", 7), ("b", 70), ("c", 71)]


def test_a_swap_labels_the_simulated_engines_tokens(client, engines):
    client.swap_weights(load("7"))
    assert {row.weight_version for row in client.submit(job(max_new_tokens=3))} == {"7"}


def test_an_abort_by_a_pause_is_told_from_a_failure(client, engines):
    stream = client.submit(job())
    assert next(stream).aborted_by_pause is False
    client.submit(w.PauseSchedulerReqInput(mode="abort")).wait()
    assert stream.wait().aborted_by_pause is True
    for detail, verdict in [({"type": "abort", "message": "NaN"}, False), (None, None)]:
        assert w.OutputRow("r", [], "abort", 1, 0, 0, [], [], detail).aborted_by_pause is verdict


@ONE_LINK
def test_each_submission_of_a_job_is_a_new_sample(client, ranks):
    def sent(built):
        streams = [client.submit(built) for _ in range(3)]
        requests = [ranks.take() for _ in streams]
        assert [each.rid for each in streams] == [each.rid for each in requests]
        assert requests[0].rid == built.request.rid
        client.abort_all()
        assert all(isinstance(ranks.take(), (w.Abort, w.AbortReq)) for _ in streams)
        return [each.sampling_params.seed for each in requests]

    assert len(set(sent(job(devices=[0])))) == 3
    assert sent(job(devices=[0], seed=5)) == [5] * 3
    assert sent(job(devices=[0], temperature=0)) == [0] * 3
    reseeded = job(devices=[0])
    reseeded.request.sampling_params.seed = 6
    assert sent(reseeded) == [6] * 3
