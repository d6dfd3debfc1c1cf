import dataclasses
import os
import subprocess
import sys

import numpy as np
import pytest

import ts_wire as w
from tests.support import ROOT


@pytest.fixture
def publish():
    handles = []

    def published(array):
        handles.append(w.ShmTensorHandle.publish(array))
        return handles[-1]

    yield published
    for handle in handles:
        handle.unlink()


@pytest.mark.parametrize(
    ("array", "dtype"),
    [
        (np.arange(6, dtype=">i4").reshape(2, 3).T, "int32"),
        (w.TensorHandle(">i2", [1], b"\1\2"), "int16"),
        (np.zeros((0, 2), np.float32), "float32"),
    ],
)
def test_an_attached_tensor_outlives_its_segment(publish, array, dtype):
    handle = w.ShmTensorHandle.decode(publish(array).encode())
    tensor = handle.attach()
    handle.unlink()
    assert handle.dtype == dtype
    assert np.array_equal(tensor, array)
    with pytest.raises(w.TensorError, match=f"'{handle.shm_name}' does not exist"):
        handle.attach()


def test_a_readers_writes_are_its_own(publish):
    handle = publish(np.zeros(3))
    np.asarray(handle.attach())[0] = 1
    assert np.asarray(handle.attach()).tolist() == [0, 0, 0]


def test_a_short_segment_is_named(publish):
    longer = dataclasses.replace(publish(np.zeros(3)), shape=(1 << 20,))
    with pytest.raises(w.TensorError, match=r"too short: .* the tensor takes 8,388,608"):
        longer.attach()


@pytest.mark.parametrize("name", ["", "..", "../a", "a\0b", "\ud800"])
def test_a_name_cannot_be_a_path(name):
    handle = w.ShmTensorHandle(shm_name=name, shape=(), dtype="int8")
    for operation in handle.attach, handle.unlink:
        with pytest.raises(w.TensorError, match="is not the name of a shared-memory segment"):
            operation()


def test_a_segment_outlives_its_producer_and_readers_without_a_warning():
    def run(program):
        command = [sys.executable, "-W", "error", "-c", "from ts_wire import *\n" + program]
        result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=True)
        assert result.stderr == ""
        return result.stdout.strip()

    digits = run("print(ShmTensorHandle.publish(TensorHandle('int8', [1], b'a')).encode().hex())")
    handle = w.ShmTensorHandle.decode(bytes.fromhex(digits))
    try:
        assert run(f"print({handle!r}.attach().data[0])") == "97"
        assert handle.attach().data == b"a"
    finally:
        handle.unlink()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_attached_tensors_keep_no_descriptor_and_are_unmapped_when_dropped(publish):
    def mappings():
        with open("/proc/self/maps") as lines:
            return sum(handle.shm_name in line for line in lines)

    handle = publish(np.arange(5000))
    before = len(os.listdir("/proc/self/fd"))
    attached = [handle.attach() for _ in range(50)]
    assert len(os.listdir("/proc/self/fd")) <= before
    assert (mappings(), attached[-1].to_numpy()[-1]) == (50, 4999)
    del attached
    assert mappings() == 0
