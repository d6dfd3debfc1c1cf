"""Yusuke Kawasaki's public msgpack-test-suite, read in place."""

import json

import pytest

from ts_wire import ControlCall, Ext

pytestmark = pytest.mark.usefixtures("backend")
CALL_WITH_ONE_ARGUMENT = bytes.fromhex("9301a16d91")


def from_dashes(text):
    return bytes.fromhex(text.replace("-", ""))


def expected_value(case):
    if "bignum" in case:
        return int(case["bignum"])
    if "binary" in case:
        return from_dashes(case["binary"])
    if "ext" in case:
        return Ext(case["ext"][0], from_dashes(case["ext"][1]))
    if "timestamp" in case:
        data = from_dashes(case["msgpack"][0])
        return Ext(-1, data[data.index(0xFF) + 1 :])
    return next(value for key, value in case.items() if key != "msgpack")


def test_every_encoding_survives_in_an_any_field(shared):
    path = shared / "public/msgpack-test-suite/msgpack-test-suite.json"
    cases = [case for group in json.loads(path.read_bytes()).values() for case in group]
    assert sum(len(case["msgpack"]) for case in cases) == 233
    for case in cases:
        payloads = [CALL_WITH_ONE_ARGUMENT + from_dashes(each) for each in case["msgpack"]]
        for payload in payloads:
            call = ControlCall.decode(payload)
            assert call.args == [expected_value(case)]
            assert ControlCall.decode(call.encode()) == call
            assert call.encode() in payloads or isinstance(call.args[0], float)
