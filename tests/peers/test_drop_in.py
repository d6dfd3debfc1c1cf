"""ts_wire.msgpack in msgspec's place: under its own tests, and inside the released engine."""

import contextlib
import dataclasses
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import msgspec
import pytest
import torch

import ts_wire as w
from tests.peers import engines
from tests.support import ROOT, VECTORS, from_hex
from ts_wire import msgpack
from ts_wire.transport import Client

# The cases of msgspec's suite that fail, as a pattern of their names, how many, and why.
NOT_FOR_US = [
    (
        r"cache_overwritten|_cached\b|_lookup_(reused|gc)|cache_refcounts|cache_evicted"
        r"|test_(compact|hashtable|nested_literals)\b|uncached_and_cached",
        43,
        "they look at the plans that msgspec caches on classes, or in its C module",
    ),
    (r"dict_string_cache\[\w+-33", 2, "msgspec shares keys of up to 32 bytes, and we of 64"),
    (r"test_decoder_repr", 1, "a Decoder's repr names its own module"),
    (r"test_broken_typeddict", 2, "they forge a TypedDict's private attributes"),
    (r"highly_recursive", 4, "depth is bounded by Limits, not by Python's recursion limit"),
    (r"offset_is_appx_equal_to_utc\S+offset[1-4]", 4, "msgspec 0.23 fails them itself"),
]


def test_msgspecs_own_tests_pass_but_for_those_about_its_internals(shared, tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=no", "-p", "no:cacheprovider"]
    command += ["-p", "msgspec_suite", "--codec", "ts_wire.msgpack", "-c", os.devnull]
    command += ["-k", "not json", shared / "public/msgspec_tests"]
    environment = os.environ | {"PYTHONPATH": f"{shared}:{ROOT}", "COLUMNS": "300"}
    output = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    failed = re.findall(r"^(?:FAILED|ERROR) (\S+)", output.stdout, re.M)
    for pattern, count, reason in NOT_FOR_US:
        excused = [name for name in failed if re.search(pattern, name)]
        assert len(excused) == count, (reason, excused)
        failed = [name for name in failed if name not in excused]
    assert failed == []
    assert int(re.search(r"(\d+) passed", output.stdout)[1]) >= 1350


@contextlib.contextmanager
def swapped(check, notes):
    """The engines that start in here use ts_wire.msgpack. Two processes must have done so."""
    path = f"{Path(__file__).parent / 'swapped'}:{ROOT}"
    changes = {"PYTHONPATH": path, "SWAPPED_CHECK": str(int(check)), "SWAPPED_NOTES": str(notes)}
    with mock.patch.dict(engines.ENVIRONMENT, changes):
        yield
    assert len(list(notes.glob("Encoder *"))) >= 2
    assert len(list(notes.glob("Decoder *"))) >= 2


@pytest.mark.parametrize("check", [False, True])
def test_the_stock_engine_generates_pauses_and_resumes(check, tmp_path):
    port = engines.free_port()
    with (
        swapped(check, tmp_path),
        engines.tokenspeed("serve", "--rl-control-port", port) as engine,
        Client.http(f"http://127.0.0.1:{port}") as client,
    ):
        engine.expect("READY")
        client.wait_ready()
        engine.generate(20, "hello")
        assert json.loads(engine.expect("RESULT"))["completion_tokens"] == 20
        assert client.call("pause_generation", {"mode": "keep"}).wait()
        engine.generate(7, "hello again")
        assert client.call("continue_generation").wait()
        assert json.loads(engine.expect("RESULT"))["completion_tokens"] == 7


def coders(engine, module, **options):
    """The engine's own encoder and decoder classes, on `module`."""
    codec = mock.Mock(
        Decoder=module.Decoder, Encoder=lambda **its: module.Encoder(**its, **options)
    )
    with mock.patch.object(msgspec, "msgpack", codec):
        return engine.MsgpackEncoder(), engine.MsgpackDecoder(engine.ipc_message_union())


def as_bytes(frames):
    return [bytes(frame) for frame in frames]


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("check", [False, True])
def test_the_engines_classes_give_the_same_frames_for_every_vector(engine, check):
    their_encoder, their_decoder = coders(engine, msgspec.msgpack)
    our_encoder, our_decoder = coders(engine, msgpack, check=check)
    with_tensors = 0
    for vector in VECTORS:
        frames = from_hex(vector["frames"])
        try:
            theirs = their_decoder.decode(frames)
        except msgspec.ValidationError:  # a struct that only travels inside others
            with pytest.raises(msgspec.ValidationError):
                our_decoder.decode(frames)
            continue
        ours = our_decoder.decode(frames)
        assert repr(ours) == repr(theirs)
        assert as_bytes(our_encoder.encode(ours)) == as_bytes(their_encoder.encode(theirs))
        with_tensors += len(frames) > 1 and "tensor(" in repr(ours)
    assert with_tensors


def test_check_refuses_the_request_that_would_kill_the_scheduler(engine):
    job = w.TokenizedGenerateReqInput(input_ids=[1], sampling_params=w.SamplingParams())
    unchecked, decoder = coders(engine, msgspec.msgpack)
    request = decoder.decode(job.encode())
    request.sampling_params.ignore_eos = 1
    with pytest.raises(msgspec.ValidationError):
        decoder.decode(unchecked.encode(request))
    with pytest.raises(w.EncodeError, match=r"sampling_params\.ignore_eos: expected bool, got int"):
        coders(engine, msgpack, check=True)[0].encode(request)


@pytest.mark.usefixtures("backend")
def test_a_wire_field_may_be_a_torch_tensor():
    @dataclasses.dataclass
    class Weights(w.Wire):
        values: torch.Tensor

    frames = [bytearray(frame) for frame in Weights(torch.ones(100).bfloat16()).encode_frames()]
    assert Weights.decode_frames(frames).values.tolist() == [1] * 100
    frames = [bytearray(frame) for frame in Weights(torch.ones(100)).encode_frames()]
    Weights.decode_frames(frames).values.zero_()
    assert not any(frames[1])
