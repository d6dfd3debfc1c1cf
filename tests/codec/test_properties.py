"""Round trips for every type, and the native core against the reference."""

import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ts_wire as w
from fuzz import differential
from ts_wire.messages.catalog import STRUCTS
from ts_wire.testing.strategies import damaged, encodings, messages

ANY_MESSAGE = st.one_of(*map(messages, STRUCTS.values()))
LIMITS = st.just(w.Limits()) | st.builds(
    w.Limits,
    max_depth=st.integers(1, 6),
    max_values=st.integers(1, 200),
    max_bytes=st.integers(1, 2000),
)
WRONG_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
    max_leaves=5,
) | st.sampled_from(["\udc80", 2**64, {1}, range(3), w.SessionParams(), w.Modality.AUDIO, int])


@pytest.mark.parametrize("cls", STRUCTS.values())
@settings(max_examples=8)
@given(data=st.data())
def test_every_type_survives_each_encoding_on_both_back_ends(cls, data):
    message = data.draw(messages(cls))
    for frames in (
        differential.check_encode(message),
        [message.encode()],
        data.draw(encodings(message)),
    ):
        assert differential.check_decode(cls, frames) == message


@settings(max_examples=100)
@given(ANY_MESSAGE, LIMITS, st.data())
def test_the_back_ends_agree_on_damaged_input(message, limits, data):
    differential.check_round_trip(type(message), data.draw(damaged(message)), limits)


@settings(max_examples=100)
@given(ANY_MESSAGE, LIMITS, WRONG_VALUES, st.data())
def test_the_back_ends_agree_on_wrong_values(message, limits, value, data):
    setattr(message, data.draw(st.sampled_from(dataclasses.fields(message))).name, value)
    frames = differential.check_encode(message, limits)
    if not isinstance(frames, differential.Refusal):
        assert type(message).decode_frames(frames, limits=limits).encode_frames() == frames
