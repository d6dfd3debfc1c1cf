import copy
import gc
import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import zmq

import ts_wire as w
from tests.codec.test_sending import request, state, update

pytestmark = pytest.mark.usefixtures("backend")
GRID = np.arange(400, dtype=np.float32).reshape(20, 20)


def item(**fields):
    return w.MultimodalDataItem(modality=w.Modality.IMAGE, **fields)


def arrived(value):
    return w.MultimodalDataItem.decode_frames(item(feature=value).encode_frames()).feature


@pytest.mark.parametrize(
    ("array", "dtype"),
    [
        (GRID, "<f4"),
        (GRID.T, "<f4"),
        (GRID[::-3, 1::2], "<f4"),
        (GRID[:1, 3], "<f4"),
        (np.broadcast_to(np.uint8(7), (3, 100)), "|u1"),
        (np.array(2.5), "<f8"),
        (np.zeros((3, 0), np.int16), "<i2"),
        (GRID.astype(">i2"), "<i2"),
        (GRID.astype(">c8").T, "<c8"),
        (GRID > 7, "|b1"),
        (GRID.astype(ml_dtypes.bfloat16).T, "bfloat16"),
        (GRID.astype(ml_dtypes.float8_e4m3fn), "float8_e4m3fn"),
        (GRID.astype(ml_dtypes.float8_e5m2), "float8_e5m2"),
    ],
)
def test_an_array_arrives_bit_for_bit(array, dtype):
    handle = arrived(array)
    assert (handle.dtype, handle.shape, handle.device) == (dtype, array.shape, "cpu")
    assert (handle.ndim, handle.size, handle.nbytes) == (array.ndim, array.size, array.nbytes)
    assert np.array_equal(np.asarray(handle), array)
    assert w.MultimodalDataItem.decode(item(feature=array).encode()).feature == handle


def test_tensors_get_frames_from_256_bytes_on_in_the_order_written():
    sizes = {"a": 256, "b": 255, "c": 257}
    data = {name: np.zeros(size, np.uint8) for name, size in sizes.items()}
    frames = item(model_specific_data=data).encode_frames()
    assert [len(frame) for frame in frames[1:]] == [256, 257]


def test_a_large_tensor_crosses_a_socket_without_a_copy():
    array = np.zeros(256 << 20, np.uint8)
    with zmq.Context() as context, context.socket(zmq.PAIR) as a, context.socket(zmq.PAIR) as b:
        a.bind("inproc://tensor")
        b.connect("inproc://tensor")
        a.send_multipart(item(feature=array).encode_frames(), copy=False)
        frames = b.recv_multipart(copy=False)
        assert isinstance(frames[1], zmq.Frame)
        received = np.asarray(w.MultimodalDataItem.decode_frames(frames).feature)
        del frames
        gc.collect()
        array[-1] = 9
        assert received.ctypes.data == array.ctypes.data
        assert received[-1] == 9
        del received


def test_many_tensors_share_one_frame():
    frame = bytearray(1 << 20)
    payload = w.Encoder()
    payload.write([1, *[None] * 5, {str(n): ["uint8", [1 << 20], 1] for n in range(500)}])
    tensors = w.MultimodalDataItem.decode_frames([payload.getvalue(), frame]).model_specific_data
    frame[0] = 1
    assert [tensor.data[0] for tensor in tensors.values()] == [1] * 500


def test_a_handle_shares_its_buffer_and_keeps_it_alive():
    handle = w.TensorHandle("<i2", [2], bytearray(4))
    other = handle.share()
    handle.data.release()
    np.asarray(handle)[1] = 5
    del handle
    assert other.to_numpy().tolist() == [0, 5]
    assert np.shares_memory(copy.copy(other), other)
    assert not np.shares_memory(copy.deepcopy(other), other)
    assert not np.shares_memory(np.array(other), other)
    assert np.asarray(other, dtype=np.float32).tolist() == [0.0, 5.0]
    assert pickle.loads(pickle.dumps(other)) == other != w.TensorHandle("<u2", [2], other.data)
    assert repr(other) == "TensorHandle(dtype='<i2', shape=(2,), data=<4 bytes>)"


def test_read_only_bytes_are_never_writable():
    data = bytes(8)
    handle = w.TensorHandle("float32", [2], data)
    array = np.asarray(handle)
    assert handle.data.readonly
    with pytest.raises(ValueError, match="WRITEABLE"):
        array.flags.writeable = True
    assert not np.shares_memory(np.from_dlpack(handle), array)
    frozen = np.zeros(100)
    frozen.flags.writeable = False
    assert arrived(frozen).data.readonly


def test_dlpack_shares_writable_bytes():
    assert np.shares_memory(np.from_dlpack(w.TensorHandle.from_array(GRID)), GRID)
    assert np.from_dlpack(w.TensorHandle(">i2", [1], b"\1\2")).tolist() == [258]


@pytest.mark.parametrize("dtype", ["<f4", "bfloat16"])
@pytest.mark.parametrize(
    ("data", "obstacle"), [(bytes(8), "read-only"), (memoryview(bytearray(9))[1:], "unaligned")]
)
def test_dlpack_refuses_to_copy_when_told_not_to(dtype, data, obstacle):
    handle = w.TensorHandle(dtype, [2 if dtype == "<f4" else 4], data)
    with pytest.raises(BufferError, match=obstacle):
        handle.__dlpack__(copy=False)


def test_dlpack_copies_unaligned_bytes_if_it_may():
    array = np.from_dlpack(w.TensorHandle("<i2", [2], memoryview(bytearray(b"-\1\0\2\0"))[1:]))
    assert (array.tolist(), array.flags.aligned) == ([1, 2], True)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (("float32", [2], b"abc"), "takes 8 bytes, but the data has 3"),
        (("object", [], b""), "unsupported dtype"),
        ((None, [], b""), "unsupported dtype"),
        (("int8", [1.0], b"a"), "a shape is a sequence of integers"),
        (("int8", [True], b"a"), "dimension of True"),
        (("int8", [1], "a"), "expected a bytes-like object"),
        (("int64", [1], np.array([None])), "Python objects"),
    ],
)
def test_a_handle_checks_its_parts(arguments, text):
    with pytest.raises(w.TensorError, match=text):
        w.TensorHandle(*arguments)


@pytest.mark.parametrize("dtype", ["i1", "u1", ">i2", "u2", "i4", ">u4", "i8", "u8"])
def test_an_integer_array_is_a_list_of_ints(dtype):
    bounds = np.iinfo(dtype)
    values = [n for bits in range(65) for n in (2**bits - 1, 2**bits, -(2**bits), -(2**bits) - 1)]
    values = [n for n in values if bounds.min <= n <= bounds.max]
    array = np.array(values, dtype)
    unaligned = np.frombuffer(b"\0" + array.tobytes(), dtype, offset=1)
    for given, plain in (
        (array, values),
        (array[::-2], values[::-2]),
        (unaligned, values),
        (array[:0], []),
    ):
        assert request(input_ids=given).encode() == request(input_ids=plain).encode()


def test_the_native_core_makes_no_int_for_an_arrays_items(backend):
    if backend != "native":
        pytest.skip("the reference makes them")
    message = request(input_ids=np.arange(1 << 20, 2 << 20, dtype=np.int32))
    tracemalloc.start()
    size = len(message.encode())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * size  # a list of ints alone takes eight times the size


def test_numpy_values_are_written_as_plain_ones():
    given = w.SamplingParams(
        top_k=np.int32(4), top_p=np.float32(0.5), min_p=np.int8(1), ignore_eos=np.True_
    )
    assert given.encode() == w.SamplingParams(top_k=4, top_p=0.5, min_p=1, ignore_eos=True).encode()
    arrays = update(names=np.array(["a"]), dtype_names=[GRID.dtype], shapes=np.ones((1, 1), int))
    assert arrays.encode() == update().encode()
    scalars = [np.uint64(2**64 - 1), ml_dtypes.bfloat16(1.5), np.longdouble(2), np.str_("a")]
    assert state(scalars).encode() == state([2**64 - 1, 1.5, 2.0, "a"]).encode()


@pytest.mark.parametrize(
    ("message", "text"),
    [
        (request(input_ids=np.zeros(2)), r"input_ids\[0\]: expected int, got float"),
        (request(input_ids=np.zeros(2, bool)), r"input_ids\[0\]: expected int, got bool"),
        (request(input_ids=np.zeros((1, 2), int)), r"input_ids\[0\]: expected int, got ndarray"),
        (request(input_ids=np.array(1)), "input_ids: expected list.* with 0 dimensions"),
        (request(input_ids=np.ma.array([1], mask=[True])), "input_ids: the wire has no masks"),
        (request(bootstrap_port=np.True_), "bootstrap_port: expected int or nil"),
        (request(bootstrap_port=np.timedelta64(1, "ns")), "bootstrap_port: expected int or nil"),
        (item(feature=np.array([None])), "feature: unsupported dtype"),
        (item(feature=np.array(["a"])), "feature: unsupported dtype '<U1'"),
    ],
)
def test_wrong_arrays_are_refused(message, text):
    with pytest.raises(w.EncodeError, match=text):
        message.encode()
