import json
from dataclasses import dataclass

import pytest
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

import ts_wire as w
from tests.codec.test_declarations import Step, Trainer, Tree
from tests.support import from_hex
from ts_wire.cli.main import main
from ts_wire.codec.json_form import to_json
from ts_wire.messages.catalog import STRUCTS
from ts_wire.testing.strategies import damaged, encodings, messages

SEARCH = settings(max_examples=3000, phases=[Phase.generate])


@dataclass
class Numbers(w.Wire):
    count: int
    ratio: float = 0.5


@given(messages(Trainer, number=st.integers(1, 3), label="fixed"))
def test_a_users_family_with_overrides(message):
    assert message.number in (1, 2, 3) if isinstance(message, Step) else message.label == "fixed"
    assert type(message) in (Step, Tree)
    assert Trainer.decode(message.encode()) == message


def test_wrong_arguments_are_named():
    with pytest.raises(
        InvalidArgument, match="no field 'sucess'; the nearest known one is 'success'"
    ):
        messages(w.ControlOutput, sucess=True)
    with pytest.raises(InvalidArgument, match="expected a msgspec Struct, a dataclass"):
        messages(dict)


@pytest.mark.parametrize("edge", [2**64 - 1, -(2**63), 2**32, 65535, -33])
def test_boundaries_are_reached(edge):
    assert find(messages(Numbers), lambda m: m.count == edge, settings=SEARCH).count == edge


def test_examples_shrink_to_the_simplest():
    found = find(messages(w.HandshakeAddresses), lambda m: len(m.outputs) > 1)
    assert found == w.HandshakeAddresses(outputs=["", ""])


@settings(max_examples=20)
@given(messages(w.BatchTokenIDOutSlim, sensible=True))
def test_sensible_batches_have_rows(batch):
    rows = batch.rows()
    assert len({row.rid for row in rows}) == len(rows) > 0
    for row in rows:
        assert row.finished_reason in ("", "stop", "length", "abort")
        assert len(row.output_ids) == len(row.output_token_logprobs_val) == row.completion_tokens
        assert row.cached_tokens <= row.prompt_tokens
        assert len(row.input_token_logprobs_idx) == len(row.input_token_logprobs_val)


@given(messages(w.UpdateWeightsFromDistributedReqInput, sensible=True, names=list("abcdefg")))
def test_sensible_columns_follow_an_override(update):
    assert update.names == list("abcdefg")
    assert len(update.dtype_names) == len(update.shapes) == 7


@pytest.mark.parametrize(
    "payload", ["9101", "92cd0001", "9201ca3f000000", "dd00000001", "9301cb3fe0000000000000"]
)
def test_other_encodings_are_reached(payload):
    start = bytes.fromhex(payload)
    frames = find(
        encodings(Numbers(1)), lambda frames: frames[0].startswith(start), settings=SEARCH
    )
    assert Numbers.decode_frames(frames) == Numbers(1)


def test_a_small_tensor_can_get_a_frame():
    item = w.MultimodalDataItem(modality=1, feature=w.TensorHandle("int8", [1], b"a"))
    assert find(encodings(item), lambda frames: len(frames) > 1, settings=SEARCH)[1] == b"a"


@pytest.mark.parametrize("text", ["cut off", "trailing", "UTF-8", "expected int", "nested deeper"])
def test_each_kind_of_damage_is_reached(text):
    def is_refused_so(frames):
        try:
            w.ControlCall.decode_frames(frames)
        except w.DecodeError as error:
            return text in str(error)
        return False

    call = w.ControlCall(call_id=1, method="m", args=[1, 2])
    assert find(damaged(call), is_refused_so, settings=SEARCH)


def sample(capsys, *flags):
    assert main(["sample", *flags]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize("flags", [[], ["--sensible"], ["--encoding", "varied"]])
def test_a_sample_covers_every_type_and_says_what_it_holds(capsys, flags):
    lines = sample(capsys, *flags)
    assert [line["type"] for line in lines] == list(STRUCTS)
    for line in lines:
        message = STRUCTS[line["type"]].decode_frames(from_hex(line["frames"]))
        assert to_json(message) == line["value"]
        assert message.encode_frames() == from_hex(line.get("rewritten", line["frames"]))
    assert sample(capsys, *flags) == lines != sample(capsys, *flags, "--seed", "1")


def test_a_damaged_sample_is_refused(capsys):
    lines = sample(capsys, "--encoding", "damaged", "--type", "AbortReq", "--count", "20")
    assert len(lines) == 20
    for line in lines:
        with pytest.raises(w.DecodeError):
            w.AbortReq.decode_frames(from_hex(line["frames"]))


def test_an_unknown_type_is_wrong_usage(capsys):
    assert main(["sample", "--type", "Abrt"]) == 2
    assert "the nearest known one is 'AbortReq'" in capsys.readouterr().err
