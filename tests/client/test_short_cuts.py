"""The native short cuts give what the Python that they stand in for gives."""

import random
from dataclasses import replace

import msgpack
import pytest
import zmq

import ts_wire as w
from fuzz.batch_target import RIDS, batch_seeds, batches, step_of
from fuzz.codec_targets import SEPARATOR
from tests.client.support import Offline, row_for
from tests.transport.support import PATIENCE
from ts_wire.client.native import short_cuts, socket_calls
from ts_wire.sockets import context

pytestmark = pytest.mark.skipif(short_cuts() is None, reason="the native core is not in use")
LINKS = pytest.mark.parametrize("is_gateway", [False, True], ids=["internal", "gateway"])


def is_scanned(payload, is_gateway):
    return Offline(is_gateway).session._dispatcher.scan([payload]) is not None


def test_an_unusual_row_does_not_cost_its_batch_the_short_cut():
    for number, seed in enumerate(batch_seeds()):
        batches(seed)
        assert is_scanned(seed.split(SEPARATOR)[2], is_gateway=number % 2 == 0)


@LINKS
def test_a_batch_with_any_one_value_changed_is_read_as_the_codec_reads_it(is_gateway):
    chance, first = random.Random(0), step_of(1, is_gateway)
    values = [None, True, 7, -7, 0.5, "", "é", b"b", [], {}, {"type": "stop"}, [3], [0.5], [[3]]]
    fields = msgpack.unpackb(step_of(2, is_gateway, "late", {"spec_verify_ct": 1}))
    for position, column in enumerate(fields):
        for value in values:
            cells = list(column or [value] * len(RIDS)) if type(column) is list else [value]
            cells[chance.randrange(len(cells))] = value
            for changed in value, cells, cells[1:]:
                payload = msgpack.packb([*fields[:position], changed, *fields[position + 1 :]])
                batches(first + SEPARATOR + payload)


@LINKS
def test_so_is_one_that_is_cut_short_or_goes_on(is_gateway):
    payload = step_of(1, is_gateway)
    fields = msgpack.unpackb(payload)
    for size in range(len(payload)):
        assert not is_scanned(payload[:size], is_gateway)
    for count in range(len(fields)):
        batches(msgpack.packb(fields[:count]))
    newer = msgpack.packb([*fields, [{"a": 1}] * len(RIDS), "more"])
    for longer in newer, newer[:-1], newer + b"\0", payload + b"\0":
        batches(longer)
        assert is_scanned(longer, is_gateway) == (longer is newer)


@LINKS
@pytest.mark.parametrize(
    "limit", [{"max_depth": 2}, {"max_values": 30}, {"max_bytes": 90}, {"max_memory": 2000}]
)
def test_a_clients_limits_hold(is_gateway, limit):
    payload, limits = step_of(1, is_gateway), w.Limits(**limit)
    with pytest.raises(w.DecodeError):
        w.Message.decode(payload, limits=limits)
    batches(payload, limits)


class Reader:
    """Takes one row at each step."""

    def __init__(self, is_gateway):
        self.offline = Offline(is_gateway)
        self.stream = self.offline.submit()
        self.stream.wants_rows = True

    def take(self):
        number = self.stream.received
        sent = row_for(self.stream, [1000 + number], output_token_logprobs_val=[-number / 8])
        self.offline.step([sent])
        row = self.stream.rows.popleft()
        assert (type(row), row, row.weight_spans) == (w.OutputRow, sent, None)
        return row


@LINKS
def test_a_row_is_used_again_only_when_nothing_refers_to_it(is_gateway):
    reader = Reader(is_gateway)
    assert len({id(reader.take()) for _ in range(20)}) <= 2
    row, ids, iterator = reader.take(), reader.take().output_ids, iter(reader.take().output_ids)
    before = replace(row, output_ids=list(row.output_ids))
    for _ in range(20):
        reader.take()
    assert (row, ids, list(iterator)) == (before, [1021], [1022])


@LINKS
def test_what_a_reader_did_to_a_row_does_not_show_in_a_later_one(is_gateway):
    class Other(w.OutputRow):
        __slots__ = ()

    reader, own = Reader(is_gateway), [5]
    changes = [
        lambda row: row.output_ids.append(1),
        lambda row: row.output_token_logprobs_val.clear(),
        lambda row: row.output_ids.__setitem__(0, "text"),
        lambda row: setattr(row, "output_ids", own),
        lambda row: setattr(row, "output_ids", (1,)),
        lambda row: setattr(row, "weight_spans", []),
        lambda row: setattr(row, "cached_tokens", False),
        lambda row: setattr(row, "rid", "another"),
        lambda row: delattr(row, "output_ids"),
        lambda row: delattr(row, "spec_verify_ct"),
        lambda row: setattr(row, "__class__", Other),
    ]
    for change in changes:
        for _ in range(3):
            change(reader.take())
        assert type(reader.take().cached_tokens) is int
    assert own == [5]


def test_many_streams_each_get_their_own_rows_in_any_order():
    offline, chance = Offline(is_gateway=True), random.Random(0)
    streams = [offline.submit() for _ in range(100)]
    for _ in range(3):
        order = chance.sample(range(100), 100)
        offline.step([row_for(streams[number], [number]) for number in order])
    assert [each.gathered.output_ids for each in streams] == [[n] * 3 for n in range(100)]


@pytest.fixture(params=["native", "python"])
def calls(request):
    assert socket_calls() is short_cuts()
    return short_cuts() if request.param == "native" else context


@pytest.fixture
def sockets():
    sockets = context.Sockets()
    yield sockets
    sockets.close()


def test_frames_of_any_size_pass_whole_and_name_their_connection(calls, sockets):
    sender, receiver = sockets.open(zmq.PUSH), sockets.open(zmq.PULL)
    sockets.connect(sender, sockets.bind(receiver, "tcp://127.0.0.1:*"))
    sources = set()
    for frames in [b""], [b"a", b"", b"c" * 1000], [b"a", b"b" * (1 << 17)]:
        assert calls.receive_with_source(receiver) is None
        assert calls.send(sender, frames)
        assert receiver.poll(PATIENCE * 1000)
        assert calls.events(receiver) == zmq.POLLIN
        source, received = calls.receive_with_source(receiver)
        assert received == frames
        sources.add(source)
    assert len(sources) == 1
    assert min(sources) > 2


def test_a_send_says_no_without_room_and_drops_what_is_for_nobody(calls, sockets):
    assert not calls.send(sockets.open(zmq.PUSH), [b"a", b"b"])
    assert calls.send(sockets.open(zmq.ROUTER), [b"nobody", b"b"])


def test_a_closed_socket_is_an_error(calls, sockets):
    socket = sockets.open(zmq.PAIR)
    sockets.discard(socket)
    for call in calls.events, calls.receive_with_source, lambda each: calls.send(each, [b"a"]):
        with pytest.raises(zmq.ZMQError):
            call(socket)
