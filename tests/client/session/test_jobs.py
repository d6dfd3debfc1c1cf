import copy
import zlib
from dataclasses import replace

import numpy as np
import pytest

import ts_wire as w
from tests.transport.support import job
from ts_wire.client.session.jobs import checked_request, prepared
from ts_wire.transport import InferenceJobBuilder, InvalidJobError

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"top_k": 1 << 30, "seed": zlib.crc32("é".encode()), "stop_strs": []}),
        ({"temperature": 0, "seed": 9}, {"temperature": 1.0, "top_k": 1, "seed": 0}),
        ({"temperature": 1e-6, "seed": 0}, {"temperature": 1e-6, "top_k": 1 << 30, "seed": 0}),
        ({"top_k": 1, "seed": 9}, {"seed": 0}),
        ({"stop": "end"}, {"stop_strs": ["end"], "stop_str_max_len": 3}),
        ({"stop": ("a", "four")}, {"stop_strs": ["a", "four"], "stop_str_max_len": 4}),
    ],
)
def test_a_job_is_normalised(given, expected):
    request = job(rid="é", **given).request
    assert {name: getattr(request.sampling_params, name) for name in expected} == expected
    assert request.sampling_params.is_normalized
    assert prepared(request) == request


@pytest.mark.parametrize(
    "change",
    [
        lambda request: request.input_ids.append(-1),
        lambda request: request.input_ids.__setitem__(0, 1 << 31),
        lambda request: setattr(request.sampling_params, "top_p", 2.0),
        lambda request: setattr(request, "rid", ""),
    ],
)
def test_a_job_that_was_changed_after_building_is_checked_again(change):
    built = job()
    change(built.request)
    for changed in built, copy.deepcopy(built), replace(job(), request=built.request):
        with pytest.raises(InvalidJobError):
            checked_request(changed)


def test_a_job_is_sent_alike_whether_or_not_its_request_was_looked_at():
    unseen, seen = (job([0, 300, (1 << 31) - 1], rid="r", stop="x", logprobs=0) for _ in range(2))
    assert seen.request.input_ids == [0, 300, (1 << 31) - 1]
    assert (
        checked_request(unseen).encode() == checked_request(seen).encode() == seen.request.encode()
    )
    assert unseen == seen and unseen.request is unseen.request


def test_building_needs_a_state():
    with pytest.raises(InvalidJobError, match="with_state"):
        InferenceJobBuilder([1]).with_devices([0]).build()


def test_a_builder_can_be_reused_and_keeps_its_own_copies():
    prompt, sampling = np.array([1, 2]), w.SamplingParams(stop_token_ids=[3])
    base = InferenceJobBuilder(prompt)
    ready = base.with_devices(np.int64(1)).with_state(sampling, w.SessionParams(id="s"))
    prompt[0], sampling.stop_token_ids[0] = 9, 9
    first, second = ready.build(), ready.with_devices(range(2)).build()
    assert (first.request.input_ids, first.request.sampling_params.stop_token_ids) == ([1, 2], [3])
    assert (first.devices, second.devices) == ((1,), (0, 1))
    assert first.request.session_params.id == "s"
    assert first.request.rid != second.request.rid
    assert base.with_state(sampling).build().devices is None
    assert not sampling.is_normalized


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"n": 2}, "n must be 1"),
        ({"n": 0}, "n must be 1"),
        ({"top_p": 0}, "top_p"),
        ({"top_k": 0}, "top_k"),
        ({"temperature": float("nan")}, "temperature"),
        ({"presence_penalty": 3}, "presence_penalty"),
        ({"max_new_tokens": -1}, "max_new_tokens"),
        ({"max_new_tokens": 1, "min_new_tokens": 2}, "min_new_tokens"),
        ({"regex": "a", "ebnf": "b"}, "only one"),
        ({"prompt": []}, "empty"),
        ({"prompt": "text"}, "takes integers"),
        ({"prompt": [1, -1]}, r"input_ids\[1\]"),
        ({"prompt": [1 << 31]}, r"input_ids\[0\]"),
        ({"prompt": [1 << 70]}, r"input_ids\[0\]"),
        ({"prompt": [1.0]}, r"input_ids\[0\]"),
        ({"prompt": [True]}, r"input_ids\[0\]"),
        ({"devices": []}, "at least one engine"),
        ({"devices": ["cuda:0"]}, r"devices\[0\]"),
        ({"rid": ""}, "rid"),
    ],
)
def test_refusals(options, reason):
    with pytest.raises(InvalidJobError, match=reason):
        job(**options)


def test_a_mistyped_parameter_names_its_field():
    with pytest.raises(w.EncodeError, match=r"sampling_params\.temperature"):
        job(temperature="hot")
