import pytest

import ts_wire as w
from tests.support import CAPTURES, from_hex, json_lines
from ts_wire.protocol.methods import METHODS, request_of


def request(method, *args):
    return request_of(w.ControlCall(call_id=1, method=method, args=list(args)))


def test_every_operation_has_a_name():
    assert set(METHODS.values()) == set(w.AnyControlRequest.__args__)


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
        names=["w"], dtype_names=["bfloat16"], shapes=[[8]], weight_version=None
    )
    assert request("flush_cache", 2.5) == w.FlushCacheReqInput()
    assert request("stop_profile").type is w.ProfileReqType.STOP_PROFILE
    assert request("update_weights_from_mooncake", {"version": 3}).flush_cache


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
