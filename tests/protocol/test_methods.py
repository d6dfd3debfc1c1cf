import pytest

import ts_wire as w
from tests.support import CAPTURES, from_hex, json_lines
from ts_wire.protocol.methods import METHODS, body_of, method_of, request_of, stray_keys


def request(method, *args):
    return request_of(w.ControlCall(call_id=1, method=method, args=list(args)))


@pytest.mark.parametrize(
    "typed",
    [
        w.PauseSchedulerReqInput(),
        w.UpdateWeightsFromDistributedReqInput(
            names=("w",), dtype_names=["bfloat16"], shapes=[(8,)], weight_version=None
        ),
        w.UpdateWeightsFromMooncakeReqInput(version=3, flush_cache=False, weight_version=None),
        w.ProfileReq(type=w.ProfileReqType.START_PROFILE, num_steps=2),
        w.ProfileReq(type=w.ProfileReqType.STOP_PROFILE),
        w.ReleaseMemoryOccupationReqInput(tags=[]),
    ],
)
def test_a_requests_body_means_that_request(typed):
    assert request(method_of(typed).name, body_of(typed)).encode() == typed.encode()


def test_a_body_has_the_routes_defaults():
    assert request("pause_generation").mode == "wait"
    assert request("PauseSchedulerReqInput").mode == "abort"
    assert request("update_weights_from_disk", {"model_path": "/m"}).flush_cache
    flushed = request("update_weights_from_mooncake", {"version": 3})
    assert (flushed.flush_cache, flushed.weight_version) == (True, "3")
    unflushed = request("update_weights_from_mooncake", {"version": 3, "flush_cache": False})
    assert unflushed.weight_version is None


def test_keys_that_name_no_field():
    assert request("pause_generation", {"mod": "abort"}).mode == "wait"
    (warning,) = stray_keys("pause_generation", {"mod": "abort"})
    assert "'mod'" in warning and "mode" in warning
    with pytest.raises(w.EncodeError, match="num_steps"):
        request("start_profile", {"num_step": 2})
    with pytest.raises(w.EncodeError, match="dtypes: a required field is missing"):
        request("update_weights_from_distributed", {"names": [], "dtype_names": [], "shapes": []})


def test_the_calls_that_the_gateway_passed_on():
    lines = json_lines(CAPTURES / "rl_calls.jsonl")
    calls = [
        w.decode_request(from_hex(line["frames"])) for line in lines if line["frames"][0] == "02"
    ]
    refused = []
    for call in calls:
        try:
            assert type(request_of(call)) is METHODS[call.method]
        except w.WireError:
            refused.append(call.method)
    # JSON has no bytes, so tensors cannot come this way.
    assert refused == [
        "update_weights_from_tensor",
        "abort_request",
        "get_weight_version",
        "update_weight_version",
        "no_such_thing",
    ]


def test_a_trainers_spelling():
    body = {"names": ["w"], "dtypes": ["bfloat16"], "shapes": [[8]], "group_name": None, "new": 1}
    assert request(
        "update_weights_from_distributed", body
    ) == w.UpdateWeightsFromDistributedReqInput(
        names=["w"], dtype_names=["bfloat16"], shapes=[[8]], weight_version=None, flush_cache=False
    )
    assert request("flush_cache", 2.5) == w.FlushCacheReqInput()
    assert request("stop_profile").type is w.ProfileReqType.STOP_PROFILE


@pytest.mark.parametrize(
    ("args", "reason"),
    [
        ([], r"\.model_path: a required field is missing"),
        ([{"model_path": "/m", "weight_version": 7}], r"\.weight_version: expected str"),
        (["/m"], "one map"),
        ([{}, {}], "one map"),
    ],
)
def test_arguments_that_do_not_fit(args, reason):
    with pytest.raises(w.EncodeError, match=reason):
        request("update_weights_from_disk", *args)
