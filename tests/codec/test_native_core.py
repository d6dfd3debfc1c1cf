"""What the native core's caches, buffers and reference counts could get wrong."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

import ts_wire as w
from fuzz import leaks
from tests.codec.test_sending import Meddler, request, update

pytestmark = pytest.mark.usefixtures("backend")


def test_token_ids_on_both_sides_of_the_table_are_ordinary_ints():
    ids = [*range(300), *range(2**18 - 300, 2**18 + 300), -1, 2**32, *range(70_000, 70_300)]
    for _ in range(2):
        decoded = w.Message.decode(
            request(input_ids=ids, input_multi_ids=[[i] for i in ids]).encode()
        )
        assert decoded.input_ids == ids == [row[0] for row in decoded.input_multi_ids]
        assert {type(each) for each in decoded.input_ids} == {int}
        assert list(map(hash, decoded.input_ids)) == list(map(hash, ids))
        decoded.input_ids[-1] += 1
        decoded.input_multi_ids[0].extend(ids)


def test_strings_that_differ_in_one_byte_stay_apart():
    texts = [
        "a" * at + odd + "a" * (size - at - 1)
        for size in range(1, 80)
        for at in range(size)
        for odd in "bé"
    ]
    for start in range(0, len(texts), 8):
        names = [each for text in texts[start : start + 8] for each in (text, "a" * len(text))]
        message = update(names=names, rid=names[0], group_name=names[2 % len(names)])
        assert w.Message.decode(message.encode()) == message
    state = w.SetInternalStateReq(server_args=dict.fromkeys(texts))
    assert w.Message.decode(state.encode()) == state


def test_decoded_messages_can_be_collected_in_a_cycle():
    collected = []

    class Witness:
        def __del__(self):
            collected.append(True)

    message = w.Message.decode(update().encode())
    message.shapes[0].append((message, Witness()))
    del message
    gc.collect()
    assert collected == [True]


def test_the_collector_is_left_as_it_was_and_no_python_code_sees_it_held():
    seen = []

    @dataclass(slots=True)
    class Rows(w.Wire):
        rows: list[list[int]]

        def __post_init__(self):
            seen.append(gc.isenabled())

    data = Rows([[1]] * 20).encode()
    Rows.decode(data)
    with pytest.raises(w.DecodeError):
        w.Message.decode(update(shapes=[[1]] * 20).encode()[:-1])
    assert (seen, gc.isenabled()) == ([True, True], True)
    gc.disable()
    try:
        w.Message.decode(update(shapes=[[1]] * 20).encode())
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_eight_threads_get_their_own_results():
    everyone = threading.Barrier(8)

    def work(number):
        # All eight are in the middle of encoding at once, each time round.
        names = [f"{number}.{index}" for index in range(50)]
        paused = update(names=[*names, Meddler(lambda: everyone.wait(60)), *names])
        expected = update(names=[*names, "path", *names])
        return all(w.Message.decode(paused.encode()) == expected for _ in range(30))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            assert all(pool.map(work, range(8)))
    finally:
        sys.setswitchinterval(interval)


def test_nothing_leaks(backend):
    assert leaks.growth(count=3000 if backend == "native" else 500) == {}


def test_a_leak_would_be_seen(monkeypatch):
    kept = []
    monkeypatch.setattr(w.PickleWrapper, "encode", lambda message: kept.append(message.data))
    assert any(name.startswith("references to b") for name in leaks.growth(count=300))
