"""Our client against the released engine's own handshake, senders and receivers."""

import contextlib

import pytest
import torch
import zmq

import ts_wire as w
from tests.transport.support import PATIENCE, Bare, job, tokens
from ts_wire import transport as t


@pytest.fixture
def bare():
    with contextlib.closing(Bare()) as bare:
        bare.context.rcvtimeo = PATIENCE * 1000
        yield bare


def batch(engine, rid, ids, finish=None, sent=0):
    columns = {name: [] for name in engine.BatchTokenIDOut.__struct_fields__}
    counts = {"prompt_tokens": [2], "completion_tokens": [sent + len(ids)], "cached_tokens": [0]}
    logprobs = {"output_token_logprobs_val": [[]], "output_token_logprobs_idx": [[]]}
    given = {
        "rids": [rid],
        "output_ids": [ids],
        "finished_reasons": [finish],
        "generated_time": 0.0,
    }
    return engine.BatchTokenIDOut(**columns | counts | logprobs | given)


def test_the_gateway_link(engine, bare):
    with t.Client.gateway(engines=2) as client:
        ready = engine.WireEngineCoreReadyResponse(max_model_len=8)
        options = {"enable_output_logprobs": False, "supports_prompt_logprobs": False}
        handshake = client.addresses.handshake
        _, (receiver, sender) = both = [
            engine.connect_msgpack_engine(bare.context, handshake, index, ready, 100, **options)
            for index in (0, 1)
        ]
        client.wait_ready(PATIENCE)
        assert [each.max_model_len for each in client.registrations.values()] == [8, 8]
        with pytest.raises(t.UnsupportedError, match="did not declare"):
            client.submit(w.FlushCacheReqInput())
        with pytest.raises(t.InvalidJobError, match="max_model_len is 8"):
            client.submit(job(range(9)))

        stream = client.submit(job(devices=[1], temperature=0))
        request = receiver.recv_pyobj()
        assert (request.rid, request.input_ids, request.validation_error) == (
            stream.rid,
            [4, 5],
            None,
        )
        sender.send_pyobj(batch(engine, request.rid, [7]))
        sender.send_pyobj(batch(engine, request.rid, [8, 9], {"type": "length", "length": 3}, 1))
        assert tokens(stream) == [7, 8, 9]

        with client.submit(job(devices=[1], rid="left")):
            receiver.recv_pyobj()
        assert receiver.recv_pyobj() == engine.AbortReq(rid="left")

        orphan = client.submit(job(devices=[1]))
        sender.send_engine_dead()
        with pytest.raises(t.EngineDeadError):
            list(orphan)
        assert client.problems == []
        for sockets in both:
            for socket in sockets:
                socket.close()


def test_the_internal_link(engine, bare):
    with t.Client.internal(engines=2) as client:
        receiver = engine.IpcReceiver(bare.socket(zmq.PULL, client.addresses.input))
        senders = [engine.IpcSender(bare.socket(zmq.PUSH, client.addresses.output)) for _ in "01"]

        handle = client.submit(w.PauseSchedulerReqInput(mode="wait"))
        assert receiver.recv_pyobj() == engine.PauseSchedulerReqInput(mode="wait")
        senders[0].send_pyobj(engine.PauseSchedulerReqOutput(success=True))
        senders[1].send_pyobj(engine.PauseSchedulerReqOutput(success=False, message="draining"))
        result = handle.wait()
        assert (result.success, result.message, len(result.replies)) == (False, "draining", 2)

        pixels = torch.arange(4096, dtype=torch.bfloat16).reshape(64, 64)
        item = w.MultimodalDataItem(modality=w.Modality.IMAGE, feature=pixels)
        images = w.MultimodalInputs(mm_items=[item])
        builder = t.InferenceJobBuilder([4, 5]).with_state(
            w.SamplingParams(), multimodal_inputs=images
        )
        stream = client.submit(builder.build())
        request = receiver.recv_pyobj()
        assert torch.equal(request.multimodal_inputs.mm_items[0].feature, pixels)
        senders[1].send_pyobj(batch(engine, request.rid, [7], {"type": "stop", "matched": 7}))
        [row] = stream
        assert (row.output_ids, row.finished_reason, row.prompt_tokens) == ([7], "stop", 2)

        client.submit(job(rid="left")).cancel()
        assert [receiver.recv_pyobj() for _ in "01"][1] == engine.AbortReq(rid="left")
        assert client.problems == []


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"temperature": 0.0, "seed": 5},
        {"temperature": 9e-7, "top_k": 40},
        {"top_k": 1},
        {"temperature": 0.7, "top_k": 40, "seed": 0, "stop": "end"},
        {"stop": ["a", "längste"], "stop_token_ids": []},
    ],
)
def test_normalising_agrees_with_the_engines(engine, given):
    theirs = engine.SamplingParams(**given)
    theirs.resolve_seed("rid-é")
    theirs.normalize(None)
    ours = job(rid="rid-é", **given).request.sampling_params
    assert ours.encode() == bytes(engine.MsgpackEncoder().encode(theirs)[0])
