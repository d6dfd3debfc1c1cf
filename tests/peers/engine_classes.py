"""Runs in the engines' environment: `module:Name` and the strategies on their own classes.

Each engine's own decoder must read whatever is made.
"""

import importlib
import json
import os
import sys

sys.path += os.environ["TS_WIRE_PACKAGES"].split(os.pathsep)

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.cli.running import run
from tests.peers.engines import SCRIPTS
from tests.support import CAPTURES
from ts_wire.schema.references import import_reference
from ts_wire.testing.strategies import encodings, messages

TOKENSPEED, VLLM = "tokenspeed.runtime.engine.io_struct", "vllm.v1.engine"


def passed(*words):
    result = run(*words)
    assert result.status == 0, (words, result.out[-2000:], result.err[-2000:])
    return result


def check(reference, shipped, capture, codec_module, fuzzed):
    passed("schema", "export", reference)
    report = json.loads(passed("schema", "check", reference, "--against", shipped, "--json").out)
    rules = {each["rule"] for each in report["findings"]}
    assert rules <= {"message-on-one-side", "type-unresolved"}, report
    usual, shown = (
        run("inspect", "--json", "--schema", each, CAPTURES / capture)
        for each in (shipped, reference)
    )
    assert (shown.status, shown.err) == (usual.status, usual.err)
    pairs = [
        pair for pair in zip(shown.objects, usual.objects, strict=True) if pair[0]["_tag"] in fuzzed
    ]
    assert len(pairs) > 10
    assert all(ours == theirs for ours, theirs in pairs)

    decoder_of = importlib.import_module(codec_module).MsgpackDecoder
    classes = {cls.__name__: cls for cls in import_reference(reference)}
    for encoding in "canonical", "varied":
        words = "--schema", reference, "--encoding", encoding, "--count", max(len(classes), 10)
        for line in passed("sample", *words).objects:
            decoded = decoder_of(classes[line["type"]]).decode([bytes.fromhex(line["frames"][0])])
            assert type(decoded).__name__ == line["type"]

    for name in fuzzed:
        fuzz(classes[name], decoder_of(classes[name]))
        print(f"{name}: fuzzed")


def fuzz(cls, decoder):
    @settings(
        max_examples=10,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
    )
    @given(messages(cls), st.data())
    def is_read(message, data):
        assert type(decoder.decode(data.draw(encodings(message)))) is cls

    is_read()


check(
    f"{VLLM}:EngineCoreRequest,EngineCoreOutputs",
    "vllm-0.35.0",
    "vllm.pcap",
    "vllm.v1.serial_utils",
    ["EngineCoreRequest", "EngineCoreOutputs"],
)
# This stands in for the GPU packages that TokenSpeed imports, so it comes after vLLM.
sys.path.append(str(SCRIPTS))
importlib.import_module("run_tokenspeed")
check(
    f"{TOKENSPEED}:BaseReq,BaseBatchReq",
    "release-0.1.1",
    "stock_engine.pcap",
    TOKENSPEED,
    ["TokenizedGenerateReqInput", "BatchTokenIDOut"],
)
