"""Our KV events against the released engine's publisher, over a real socket."""

import dataclasses
import json
import subprocess

import ts_wire as w
from tests.capture.builders import analyse, rules
from tests.peers import engines
from ts_wire.capture import CapturedMessage

PUBLISH = """
import json, sys, msgspec, zmq
from tokenspeed.runtime.pd import kv_events as kv

stored = kv.BlockStored([1 << 63, -5], None, [1, 2], 1)
events = [stored, kv.BlockRemoved([7]), kv.AllBlocksCleared()]
for name in "KVEventBatch", "BlockStored", "BlockRemoved", "AllBlocksCleared":
    print(json.dumps(getattr(kv, name).__struct_fields__))
publisher = kv.ZmqEventPublisher(attn_dp_rank=0, endpoint=sys.argv[1], topic="kv")
subscriber = zmq.Context.instance().socket(zmq.SUB)
subscriber.subscribe(b"")
subscriber.connect(sys.argv[1])
while not subscriber.poll(50):
    publisher.publish(kv.KVEventBatch(1.5, events))
for _ in range(3):
    publisher.publish(kv.KVEventBatch(1.5, events))
    print(json.dumps([frame.hex() for frame in subscriber.recv_multipart()]))
subscriber.close()
publisher.shutdown()
"""


def test_the_engines_events_decode_and_encode_to_the_same_bytes(tmp_path):
    command = [engines.PYTHON, "-c", PUBLISH, f"ipc://{tmp_path}/events"]
    done = subprocess.run(command, env=engines.ENVIRONMENT, capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr
    lines = [json.loads(line) for line in done.stdout.splitlines() if line.startswith(b"[")]
    ours = w.KVEventBatch, w.BlockStored, w.BlockRemoved, w.AllBlocksCleared
    assert lines[:4] == [[each.name for each in dataclasses.fields(cls)[1:]] for cls in ours]
    stored = w.BlockStored(
        block_hashes=[1 << 63, -5], parent_block_hash=None, token_ids=[1, 2], block_size=1
    )
    events = [stored, w.BlockRemoved(block_hashes=[7]), w.AllBlocksCleared()]
    expected = w.KVEventBatch(ts=1.5, events=events, attn_dp_rank=0)
    messages = [CapturedMessage(list(map(bytes.fromhex, frames))) for frames in lines[4:]]
    entries, findings = analyse(messages)
    assert ([entry.value for entry in entries], findings) == ([expected] * 3, [])
    assert messages[0].frames[2] == expected.encode()
    assert rules(analyse(messages[::2])[1]) == ["kv-gap"]
