from itertools import pairwise

import msgpack
import pytest

import ts_wire
from tests.capture.builders import request
from tests.support import VECTORS, from_hex
from ts_wire.codec.scanner import Role, scan

NODE = ts_wire.Message.__wire__.node


def assert_covers(spans, data):
    assert (spans[0].start, spans[-1].end) == (0, len(data))
    assert all(first.end == second.start for first, second in pairwise(spans))


@pytest.mark.parametrize("most_items", [None, 1])
def test_spans_cover_every_vector_and_name_its_fields(most_items):
    for vector in VECTORS:
        data, node = from_hex(vector["frames"])[0], getattr(ts_wire, vector["type"]).__wire__.node
        spans = list(scan(node, data, most_items=most_items))
        assert_covers(spans, data)
        assert {span.step for span in spans if span.depth == 1} == set(vector["value"]) - {"_tag"}
        assert not {span.role for span in spans} & {Role.UNREADABLE, Role.TRAILING}


def test_spans_cover_a_message_that_is_cut_or_changed_at_any_byte():
    whole = request("r", input_extra_infos=[{"a": [1, {2: b"x"}]}]).encode()
    for at in range(len(whole)):
        for data in (
            whole[:at],
            *(whole[:at] + bytes([x]) + whole[at + 1 :] for x in b"\xc1\xdd\x82"),
        ):
            assert_covers(list(scan(NODE, data, fault=at, most_items=1)), data)


def test_the_faulty_item_of_a_long_list_gets_a_span():
    fields = msgpack.unpackb(request("r", input_ids=list(range(500))).encode())
    fields[4][300] = "x"
    data = msgpack.packb(fields)
    with pytest.raises(ts_wire.DecodeError) as caught:
        ts_wire.Message.decode(data)
    spans = list(scan(NODE, data, fault=caught.value.offset, most_items=2))
    assert [(span.step, span.value) for span in spans[5:10]] == [
        (0, 0),
        (1, 1),
        (None, 298),
        (300, "x"),
        (None, 199),
    ]


def test_deep_nesting_ends_in_one_unreadable_span():
    spans = list(scan(NODE, b"\x91" * 100_000))
    assert (len(spans), spans[-1].role) == (129, Role.UNREADABLE)
