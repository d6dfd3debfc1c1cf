"""Prompts as arrays, and the kernels that read and write token ids."""

import array
import os
import random
import subprocess
import sys

import msgpack
import numpy as np
import pytest

import ts_wire as w
from fuzz.kernel_targets import AWKWARD_IDS, check_reading, check_writing
from tests.codec.test_sending import request
from ts_wire.codec import backends

pytestmark = pytest.mark.usefixtures("backend")
IDS = [5, 200, 40_000, 150_000, 2**31 - 1, -1, -(2**31)]


def payload_of(items):
    return b"\x91" + msgpack.Packer().pack_array_header(len(items)) + b"".join(items)


@pytest.fixture
def native_only(backend):
    if backend != "native":
        pytest.skip("only the native core has kernels")


@pytest.mark.parametrize("ids", [[], IDS[:5], IDS, IDS[:5] * 100], ids=len)
def test_every_way_of_decoding_gives_an_array_that_encodes_to_the_same_bytes(ids):
    sent = request(input_ids=ids, input_ids_unpadded=ids, token_ids_logprob=ids)
    data = sent.encode()
    for received in (
        w.Message.decode(data, token_arrays=True),
        w.Message.decode(memoryview(data).cast("b"), token_arrays=True, limits=w.Limits()),
        w.Message.decode(data=data, token_arrays=True),
        w.Message.decode_frames([data], token_arrays=True),
        w.Message.decode_frames((data,), token_arrays=True),
        w.Decoder(data, token_arrays=True).read(w.Message),
        w.decode_request(w.encode_request(sent), token_arrays=True),
    ):
        assert received.input_ids == received.input_ids_unpadded == array.array("i", ids)
        assert received.input_ids.typecode == "i"
        assert received.token_ids_logprob == ids
        assert received.encode() == data
    assert w.Message.decode(data).input_ids == ids


def test_numpy_shares_the_array():
    ids = w.Message.decode(request(input_ids=IDS).encode(), token_arrays=True).input_ids
    wrapped = np.asarray(ids)
    wrapped[0] = 9
    assert (wrapped.dtype, ids[0]) == (np.int32, 9)


@pytest.mark.parametrize("large", [2**31, 2**32 + 5, 2**64 - 1, -(2**31) - 1])
@pytest.mark.parametrize("position", [0, 150, 300])
def test_an_id_that_does_not_fit_leaves_the_prompt_a_list(large, position):
    ids = list(range(70_000, 70_300))
    ids.insert(position, large)
    assert w.Message.decode(request(input_ids=ids).encode(), token_arrays=True).input_ids == ids


def test_no_prompt_stays_none():
    assert w.Message.decode(request(input_ids=None).encode(), token_arrays=True).input_ids is None


@pytest.mark.usefixtures("native_only")
def test_kernels_read_ids_of_every_width_at_every_offset():
    rng = random.Random(0)
    for count in range(0, 330, 3):
        for choices in AWKWARD_IDS, range(150_000), [rng.choice(AWKWARD_IDS)]:
            ids = [1] * (count % 5) + rng.choices(choices, k=count)
            check_reading(msgpack.packb([ids]))


@pytest.mark.usefixtures("native_only")
@pytest.mark.parametrize(
    "odd", ["ff", "c0", "ce80000000", "cf0000000000000001", "ce00000001", "90"]
)
def test_kernels_stop_at_any_other_value_wherever_it_is(odd):
    items = [msgpack.packb(each) for each in random.Random(0).choices(AWKWARD_IDS, k=120)]
    for position in range(70):
        check_reading(payload_of([*items[:position], bytes.fromhex(odd), *items[position:]]))


def test_errors_are_those_of_lists_wherever_the_input_ends():
    payload = msgpack.packb([AWKWARD_IDS * 2])
    for size in range(len(payload)):
        check_reading(payload[:size])


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"])
def test_kernels_write_arrays_of_every_integer_type(dtype):
    rng = random.Random(0)
    for count in 1, 7, 8, 17, 64, 300, 600:
        ids = np.array(rng.choices(AWKWARD_IDS, k=count)).astype(dtype)
        check_writing(ids)
        ids[rng.randrange(count)] = rng.choice([np.iinfo(dtype).min, np.iinfo(dtype).max])
        check_writing(array.array(ids.dtype.char, ids.tobytes()))
        check_writing(np.frombuffer(b"\0" + ids.tobytes(), dtype, offset=1))


@pytest.mark.usefixtures("native_only")
def test_a_variable_forces_the_kernels():
    def run(name):
        program = "from ts_wire.codec.backends import active; print(active.kernels_in_use())"
        environment = os.environ | {"TS_WIRE_KERNELS": name, "TS_WIRE_BACKEND": "native"}
        command = [sys.executable, "-c", program]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    assert run("scalar").stdout == "scalar\n"
    assert "TS_WIRE_KERNELS is 'sse9', but this CPU runs only these: scalar" in run("sse9").stderr


@pytest.mark.parametrize("bound", [1, 150_000, 2**30, 2**31 - 1])
@pytest.mark.parametrize("kind", [list, tuple, lambda ids: array.array("i", ids)])
def test_ids_are_checked_against_a_vocabulary(kind, bound):
    are_below = backends.active.are_below
    assert are_below(kind([]), bound)
    assert are_below(kind([0, bound - 1] * 20), bound)
    assert not are_below(kind([0] * 20 + [bound]), bound)
    assert not are_below(kind([0, -1, 0]), bound)


@pytest.mark.parametrize("ids", [[True], [1.0], [np.int32(1)], [2**70], range(3), b"a", None])
def test_only_plain_ints_in_plain_sequences_pass_that_check(ids):
    assert not backends.active.are_below(ids, 1000)
