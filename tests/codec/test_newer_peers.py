"""Fields and frames that we do not know are kept."""

import copy
import dataclasses
import json
import pickle

import pytest
from msgpack import packb, unpackb

import ts_wire as w
from ts_wire.codec.json_form import from_json, to_json

pytestmark = pytest.mark.usefixtures("backend")
HIDDEN = b"h" * 300
TENSOR = w.TensorHandle("uint8", [300], b"t" * 300)


def through_json(message):
    return from_json(message.__wire__.node, json.loads(json.dumps(to_json(message))))


COPIES = pytest.mark.parametrize(
    "duplicate",
    [dataclasses.replace, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_json],
)


def item(**fields):
    return w.MultimodalDataItem(modality=w.Modality.IMAGE, **fields)


@COPIES
def test_trailing_fields_are_visible_and_written_again(duplicate):
    data = packb([*unpackb(w.FlushCacheReqOutput(success=True).encode()), "new", {1: [b"x"]}])
    reply = w.ControlOutput.decode(data)
    assert reply.unknown_fields.trailing == ["new", {1: [b"x"]}]
    assert "trailing=['new'" in repr(reply)
    assert reply == w.FlushCacheReqOutput(success=True)
    assert duplicate(reply).encode() == data


@COPIES
def test_unknown_keys_of_a_nested_map_are_written_again(duplicate):
    message = w.HandshakeInitMessage.decode(packb({"addresses": {"new": 1, 5: 6, "inputs": ["a"]}}))
    assert message.addresses.unknown_fields.named == {"new": 1, 5: 6}
    written = unpackb(duplicate(message).encode(), strict_map_key=False)["addresses"]
    assert (written["inputs"], written["new"], written[5]) == (["a"], 1, 6)


@COPIES
@pytest.mark.parametrize("reference", [["uint8", [300], 1], 1, {"frame": 1}])
def test_a_hidden_frame_stays_at_its_index(duplicate, reference):
    frames = [item(encode_handshake={"k": reference}).encode(), HIDDEN]
    received = duplicate(w.MultimodalDataItem.decode_frames(frames))
    assert received.encode_handshake == {"k": reference}
    assert received.encode_frames() == frames
    with pytest.raises(w.EncodeError, match="use encode_frames"):
        received.encode()

    received.feature = TENSOR  # written before the hidden index, and would have taken it
    payload, first, second = received.encode_frames()
    assert (first, second) == (HIDDEN, TENSOR.data)
    assert unpackb(payload)[4] == ["uint8", [300], 2]


def test_a_tensor_in_an_unknown_field_keeps_its_frame_when_an_earlier_one_goes():
    fields = [*unpackb(item(feature=TENSOR).encode_frames()[0]), ["uint8", [300], 2]]
    received = w.MultimodalDataItem.decode_frames([packb(fields), TENSOR.data, HIDDEN])
    assert dataclasses.replace(received, feature=None).encode_frames()[1:] == [b"", HIDDEN]


def test_a_tensor_in_any_takes_its_frame_into_another_message():
    sent = w.GetInternalStateReqOutput(internal_state={"bias": TENSOR})
    state = w.Message.decode_frames(sent.encode_frames()).internal_state
    assert state == {"bias": ["uint8", [300], 1]}
    assert state["bias"][2].data == TENSOR.data
    assert w.SetInternalStateReq(server_args=state).encode_frames()[1:] == [TENSOR.data]

    state["other"] = ["uint8", [300], w.FrameRef(1, HIDDEN)]
    with pytest.raises(w.EncodeError, match="two different frames both need index 1"):
        w.SetInternalStateReq(server_args=state).encode_frames()


def test_a_list_that_only_looks_like_a_tensor_is_plain_data():
    sent = item(feature=TENSOR, encode_handshake={"a": ["x", [], 1], "b": ["uint8", [7], 1]})
    assert w.MultimodalDataItem.decode_frames(sent.encode_frames()).encode() == sent.encode()


@pytest.mark.parametrize(
    ("message", "text"),
    [
        (w.AbortReq(unknown_fields=[1]), "must be None or a well-formed UnknownFields"),
        (w.AbortReq(unknown_fields=w.UnknownFields(named={"a": 1})), "an array cannot carry"),
        (w.ReadyMessage(unknown_fields=w.UnknownFields(trailing=[1])), "a map cannot carry"),
        (
            w.ReadyMessage(unknown_fields=w.UnknownFields(named={"local": 1})),
            "repeats the declared",
        ),
        (w.AbortReq(unknown_fields=w.UnknownFields(trailing=[2**64])), r"AbortReq\[\d+\]: int"),
        (w.AbortReq(unknown_fields=w.UnknownFields(frames=[w.FrameRef(0, b"")])), "index is 1 to"),
    ],
)
def test_unknown_fields_made_by_hand_are_checked(message, text):
    with pytest.raises(w.EncodeError, match=text):
        message.encode_frames()
