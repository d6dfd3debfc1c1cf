"""What a caller's arguments become: the form on the wire, the engines and the timeout."""

import pytest

import ts_wire as w
from tests.client.session.desk import FLUSH, Desk, refusal
from tests.transport.support import job
from ts_wire.client.session import submissions
from ts_wire.messages.control_families import LONG_TIMEOUT, SHORT_TIMEOUT
from ts_wire.transport import InferenceJob, InferenceJobBuilder

LOAD = {"model_path": "/m", "weight_version": "2"}


@pytest.mark.parametrize(
    ("method", "args", "sent_as", "default"),
    [
        ("flush_cache", [], "flush_cache", SHORT_TIMEOUT),
        ("FlushCacheReqInput", [], "flush_cache", SHORT_TIMEOUT),
        ("update_weights_from_disk", [LOAD], "update_weights_from_disk", LONG_TIMEOUT),
        ("UpdateWeightFromDiskReqInput", [LOAD], "update_weights_from_disk", LONG_TIMEOUT),
        ("update_weights_from_disk", [{"model_path": 1}], "update_weights_from_disk", LONG_TIMEOUT),
        ("newer", [1], "newer", SHORT_TIMEOUT),
        ("is_paused", [], w.IsSchedulerPausedReqInput(), SHORT_TIMEOUT),
        ("get_weight_version", [], w.GetInternalStateReq(), SHORT_TIMEOUT),
    ],
)
def test_a_call_by_name_goes_in_the_form_that_engines_serve(method, args, sent_as, default):
    for timeout, engines, first in (None, None, 0), (7, [1], 1):
        desk = Desk(True)
        call = desk.call(method, *args, timeout=timeout, engines=engines)
        engine, request = desk.sent()[0]
        assert (engine, call.timeout, call.wanted) == (first, timeout or default, engines)
        assert getattr(request, "method", request) == sent_as
        if args and isinstance(args[0], dict):
            assert args[0].items() <= request.args[0].items()
        elif isinstance(sent_as, str):
            assert request.args == args


@pytest.mark.parametrize("operation", [FLUSH, w.DestroyWeightsUpdateGroupReqInput(group_name="g")])
def test_a_typed_call_keeps_its_name_its_timeout_and_its_engines(operation):
    for timeout in None, 7:
        desk = Desk(True, 3)
        call = desk.ask(operation, timeout, engines=[2, 0, 2])
        assert (call.name, call.timeout) == (
            operation.tag(),
            timeout or operation.default_timeout(),
        )
        assert [engine for engine, _ in desk.sent()] == [0, 2]


def test_engines_are_a_list_of_indexes():
    desk = Desk(True)
    text = "MisuseError: engines takes a list of at least one index, or None for all"
    assert refusal(desk.ask, engines=[]) == refusal(desk.ask, engines=1) == text
    for wrong in -1, 65536:
        text = refusal(desk.ask, engines=[wrong])
        assert text.startswith("MisuseError: an engine's index ") and "0 to 65" in text


def test_a_load_that_would_hang_its_trainer_is_refused():
    load = w.UpdateWeightsFromDistributedReqInput(
        names=["a"], dtype_names=["int8"], shapes=[[-1]], weight_version=None
    )
    text = "UpdateWeightsFromDistributedReqInput: shapes[0] has a negative dimension"
    assert refusal(Desk(True).ask, load) == f"InvalidJobError: {text}"


@pytest.mark.parametrize("is_gateway", [True, False])
def test_engines_override_a_jobs_devices_and_those_its_own_rank(is_gateway):
    desk = Desk(is_gateway, 3)
    for rid, devices, engines in ("a", None, None), ("b", [1], None), ("c", [1], [0]):
        request = job(rid=rid).request
        request.data_parallel_rank = 2
        stream = submissions.stream(desk.session, InferenceJob(request, devices), None, engines)
        assert desk.submit(stream).timeout == LONG_TIMEOUT
    places = [e if is_gateway else request.data_parallel_rank for e, request in desk.sent()]
    assert places == [2, 1, 0]


def test_a_job_whose_unpadded_ids_would_kill_the_engine_is_refused():
    built = job(logprobs=0)
    built.request.input_ids_unpadded = [1]
    text = refusal(submissions.stream, Desk(True).session, built, None)
    assert text.startswith("InvalidJobError: with log probabilities, input_ids_unpadded")


def test_a_builder_passes_on_what_it_is_given():
    builder, media = InferenceJobBuilder([1]), w.MultimodalInputs(mm_items=[])
    plain = builder.with_state(w.SamplingParams()).build().request
    assert (plain.return_logprob, plain.stream, len(plain.rid)) == (False, True, 32)
    ready = builder.with_state(w.SamplingParams(), return_logprob=True, multimodal_inputs=media)
    request = ready.with_devices([2, 1, 2]).build().request
    assert (request.return_logprob, request.multimodal_inputs) == (True, media)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"prompt": b"ab"}, "input_ids takes integers, not bytes"),
        ({"prompt": [0, "a"]}, "input_ids[1] must be an integer from 0 to 2,147,483,647, not 'a'"),
        ({"devices": -1}, "devices[0] must be an integer from 0 to 2,147,483,647, not -1"),
        ({"devices": []}, "devices is empty: name at least one engine"),
        ({"rid": ""}, "rid must be one string, and not empty: got ''"),
    ],
)
def test_a_builder_says_what_is_wrong(options, text):
    assert refusal(job, **options) == f"InvalidJobError: {text}"
    assert job(prompt=[0, (1 << 31) - 1]).request.input_ids == [0, (1 << 31) - 1]
