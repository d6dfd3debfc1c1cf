"""Builds vLLM's messages with msgpack alone, laid out as those of its real capture."""

import msgpack

from tests.support import CAPTURES, DATA
from ts_wire.capture import Capture, CapturedMessage

VLLM = CAPTURES / "vllm.pcap"
SAMPLES = DATA / "dialects"
_REQUEST = next(each for each in Capture(VLLM) if each.frames[0] == b"\0").frames[1]
_PLACES = {"resumable": 15, "abort_immediately": 19}


def job(rid, *flags):
    fields = [rid, *msgpack.unpackb(_REQUEST)[1:]]
    for flag in flags:
        fields[_PLACES[flag]] = True
    return CapturedMessage([b"\0", msgpack.packb(fields)], 0, "input", "frontend", 0)


def call(call_id, method, *args, engine=0):
    frames = [b"\3", msgpack.packb([0, call_id, method, args])]
    return CapturedMessage(frames, 0, "input", "frontend", engine)


def outputs(rows=(), utility=None, engine=0, version=None):
    payload = msgpack.packb([engine, rows, None, 1.0, utility, None, None, None, version])
    return CapturedMessage([payload], 0, "output", "engine")


def answer(call_id, result=None, engine=0):
    return outputs(utility=[call_id, None, [None, result]], engine=engine)
