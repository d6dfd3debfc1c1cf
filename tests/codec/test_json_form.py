import json

import pytest
from hypothesis import given, settings

import ts_wire as w
from ts_wire.codec.json_form import from_json, to_json
from ts_wire.testing.strategies import messages

STATE = {"_tag": "SetInternalStateReq"}


@settings(max_examples=15)
@given(messages(w.SetInternalStateReq) | messages(w.EncodeRequest) | messages(w.ReadyMessage))
def test_json_text_gives_the_same_bytes_back(message):
    text = json.dumps(to_json(message), allow_nan=False)
    assert from_json(message.__wire__.node, json.loads(text)).encode() == message.encode()


@pytest.mark.parametrize(
    ("data", "text"),
    [
        ({}, "Message: expected Message, which needs a '_tag' string"),
        ({"_tag": "AbortRq"}, "the nearest known one is 'AbortReq'"),
        ({"_tag": "AbortReq", "rids": []}, "unknown field 'rids'; the nearest known one is 'rid'"),
        (STATE, "SetInternalStateReq.server_args: a required field is missing"),
        (STATE | {"server_args": {"a": {"$bytes": "xy"}}}, r"\['a'\]: 'xy' is not hex"),
        (STATE | {"server_args": {"a": {"$float": 1}}}, r"\$float takes 'nan'"),
        (STATE | {"server_args": {"a": {"$set": []}}}, "is none of"),
        (STATE | {"server_args": {"a": {"$map": [[{}, 1]]}}}, "expected a map key"),
        (STATE | {"server_args": {"a": {"$tensor": ["int8", [2], "00"]}}}, "takes 2 bytes"),
        ({"_tag": "AbortReq", "_frames": {"one": ""}}, "_frames takes"),
        ({"_tag": "AbortReq", "_unknown": 1}, "_unknown takes"),
    ],
)
def test_broken_notation_is_named(data, text):
    with pytest.raises(w.EncodeError, match=text):
        from_json(w.Message.__wire__.node, data)
