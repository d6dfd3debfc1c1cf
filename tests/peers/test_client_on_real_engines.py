"""Our client against the released scheduler, and against other engines' registrations."""

import contextlib
import os
import signal
import socket

import pytest

import ts_wire as w
from tests.peers import engines
from tests.transport.support import PATIENCE, Ranks, eventually, job, tokens
from ts_wire import transport as t
from ts_wire.capture import Capture

PAUSE, RESUME = w.PauseSchedulerReqInput(mode="wait"), w.ResumeSchedulerReqInput()


def raw(*, stream, prompt=(4, 5), **sampling):
    params = w.SamplingParams(**sampling)
    return w.TokenizedGenerateReqInput(
        input_ids=list(prompt), sampling_params=params, stream=stream
    )


def check_streams_are_exact(client):
    cases = [
        (raw(stream=stream, max_new_tokens=count, **more), max(count, 1))
        for stream in (True, False)
        for count in (0, 1, 2, 50, 51, 120)
        for more in ({}, {"stream_interval": 7}, {"logprobs": 0})
    ]
    cases.append((raw(stream=True, max_new_tokens=9, stop_token_ids=[100]), 1))
    cases.append((raw(stream=True, prompt=[4] * (engines.MAX_MODEL_LEN - 2)), 1))
    streams = [client.submit(request, timeout=engines.STARTUP_SECONDS) for request, _ in cases]
    steps = [row for step in client.steps(streams[2::5]) for row in step]
    for number, (stream, (request, count)) in enumerate(zip(streams, cases, strict=True)):
        rows = [row for row in steps if row.rid == stream.rid]
        rows = rows or ([stream.wait()] if number % 2 else list(stream))
        assert len(tokens(rows)) == rows[-1].completion_tokens == count
        if request.sampling_params.logprobs == 0:
            assert sum(len(row.output_token_logprobs_val) for row in rows) == count
    with pytest.raises(t.InvalidJobError, match="no room"):
        client.submit(job([4] * (engines.MAX_MODEL_LEN - 1)))


def check_an_id_works_after_its_abort(client):
    with client.submit(job(rid="running")) as stream:
        next(stream)
    # The engine remembers an abort that came too late, and would drop the next job of that id.
    assert len(tokens(client.submit(job(rid="finished", max_new_tokens=1)))) == 1
    client.abort("finished")
    for rid in "running", "finished":
        assert len(tokens(client.submit(job(rid=rid, max_new_tokens=5), timeout=PATIENCE))) == 5


@contextlib.contextmanager
def frozen(engine):
    pids = engine.pids()
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


def cut_the_outputs(client):
    for descriptor in list(client._carrier._link._outputs.descriptors):
        with socket.socket(fileno=os.dup(descriptor)) as connection:
            connection.shutdown(socket.SHUT_RDWR)


def load(version):
    tensors = {"names": ["a"], "dtype_names": ["float16"], "shapes": [[1]]}
    return w.UpdateWeightsFromDistributedReqInput(
        **tensors, weight_version=version, flush_cache=False
    )


def check_versions_are_true(client):
    """The stand-in device gives a token that is one higher after each load."""
    [first] = client.submit(job(max_new_tokens=1)).wait().output_ids
    requests = [raw(stream=True), raw(stream=False), raw(stream=True, stream_interval=3)]
    streams = [client.submit(each, engines=[rank]) for each in requests for rank in (0, 1)]
    clocks = [client.submit(job(devices=[rank])) for rank in (0, 1)]
    for number in 1, 2, 3:
        if number == 2:
            assert client.submit(load("2")).wait()
        else:
            client.swap_weights(load(str(number)), pause="keep")
        for clock in clocks:
            # Several steps, since the engine may begin the other requests later than this one.
            seen = []
            while len(seen) < 12:
                row = next(clock)
                seen += row.output_ids if row.weight_version == str(number) else []
            assert set(seen) == {first + number}
    assert client.submit(w.PauseSchedulerReqInput(mode="abort")).wait()
    assert client.submit(RESUME).wait()
    for stream in streams:
        whole = stream.wait()
        assert whole.aborted_by_pause and whole.weight_spans[-1].stop == whole.completion_tokens
        for version, start, stop in whole.weight_spans:
            assert version is None or set(whole.output_ids[start:stop]) == {first + int(version)}
    for stream in streams[:2]:
        assert {span.version for span in stream.wait().weight_spans} == {None, "1", "2", "3"}


def check_no_old_reply_is_taken_for_a_new_one(client, engine):
    [before] = tokens(client.submit(job(max_new_tokens=1)))
    with frozen(engine):
        old = client.submit(load("OLD"))
        cut_the_outputs(client)
        with pytest.raises(t.EngineDeadError):
            old.wait()
    client.wait_ready(PATIENCE)
    assert client.submit(load("NEW"), timeout=PATIENCE).wait()
    # The stand-in device gives a higher token after each load.
    assert tokens(client.submit(job(max_new_tokens=1))) == [before + 2]


def check_a_swap_is_verified(client):
    """The scheduler reports no version, so the client answers from what it has loaded."""
    load = w.UpdateWeightsFromMooncakeReqInput(version=9, flush_cache=True, weight_version=None)
    assert not client.swap_weights(load).unverified
    assert [each.message for each in client.call("get_weight_version").wait().replies] == ["9"] * 2


def test_the_internal_link_with_two_ranks():
    with engines.tokenspeed("schedulers", ranks=2) as engine:
        options = {"engines": 2, "max_model_len": engines.MAX_MODEL_LEN}
        with t.Client.internal(**engine.addresses(), **options) as client:
            engine.expect("READY")
            check_streams_are_exact(client)
            check_an_id_works_after_its_abort(client)
            for sampling in {"logit_bias": {"the": 1.0}}, {"top_k": 128}, {"logprobs": 5}:
                with pytest.raises(t.InvalidJobError):
                    client.submit(job(**sampling))
            check_versions_are_true(client)
            assert client.problems == []
            check_no_old_reply_is_taken_for_a_new_one(client, engine)
            check_a_swap_is_verified(client)


def test_the_gateway_link():
    port = engines.free_port()
    with (
        t.Client.gateway(handshake=f"tcp://127.0.0.1:{port}") as client,
        engines.tokenspeed("headless", "--data-parallel-rpc-port", port),
    ):
        client.wait_ready(engines.STARTUP_SECONDS)
        check_streams_are_exact(client)
        check_an_id_works_after_its_abort(client)
        [refused] = client.submit(job(top_k=128))
        assert (refused.finished_reason, refused.aborted_by_pause) == ("abort", None)
        assert client.problems == []


def test_vllms_own_registration_is_refused(shared):
    captured = (each for each in Capture(shared / "captures/vllm.pcap") if each.socket == "input")
    registration = w.EngineCoreReadyResponse.decode(next(captured).frames[-1])
    with (
        t.Client.gateway() as client,
        contextlib.closing(Ranks(client.addresses, 1, registration)),
        pytest.raises(t.UnsupportedError, match="is vLLM"),
    ):
        client.wait_ready(PATIENCE)


@pytest.mark.filterwarnings("ignore::ts_wire.transport.LayoutWarning")
def test_the_crates_registration_takes_control(shared):
    text = (shared / "public/tokenspeed-wire/handshake_ready_response.hex").read_text()
    registration = w.EngineCoreReadyResponse.decode(bytes.fromhex(text))
    with t.Client.gateway() as client:
        with contextlib.closing(Ranks(client.addresses, 1, registration)) as ranks:
            ranks.sync(client)
        eventually(lambda: not client.registrations)
