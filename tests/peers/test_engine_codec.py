"""Our codec against the released engine's, with real torch."""

import collections
import warnings

import numpy as np
import pytest
import torch

import ts_wire as w
from fuzz import against_engine
from tests.support import ROOT
from ts_wire.codec.annotations import struct_of
from ts_wire.testing.generation.choices import SeededChoices
from ts_wire.testing.generation.damage import damage
from ts_wire.testing.generation.encodings import vary
from ts_wire.testing.generation.sensible import SensibleValues
from ts_wire.testing.generation.values import Values

pytestmark = pytest.mark.usefixtures("backend")
GRID = torch.arange(400.0).reshape(20, 20)
TENSORS = {
    "plain": GRID,
    "transposed": GRID.T,
    "one strided element": GRID[3:4, 5],
    "expanded": torch.tensor([7]).expand(100),
    "0-dimensional": torch.tensor(2.5),
    "empty": torch.zeros(3, 0, dtype=torch.bfloat16),
    "needing gradients": GRID.clone().requires_grad_() * 2,
    "parameter": torch.nn.Parameter(GRID),
    "bool": GRID > 7,
    **{name: GRID.to(getattr(torch, name)).T for name in ("bfloat16", "float8_e4m3fn", "uint16")},
}


def bits(tensor):
    flat = tensor.detach().clone(memory_format=torch.contiguous_format).reshape(-1)
    return tensor.dtype, tensor.shape, flat.view(torch.uint8).tolist() if flat.numel() else []


def item(**fields):
    return w.MultimodalDataItem(modality=w.Modality.IMAGE, **fields)


def engine_decodes(engine, message):
    frames = [bytes(frame) for frame in message.encode_frames()]
    return engine.MsgpackDecoder(getattr(engine, message.tag())).decode(frames)


def test_sensible_messages_of_every_shared_type_mean_the_same(engine):
    choices, classes = SeededChoices(1), against_engine.shared_classes(engine)
    assert {w.TokenizedGenerateReqInput, w.FlushCacheReqOutput, w.ReadyMessage} <= set(classes)
    for cls in classes * 10:
        message = SensibleValues().instance(choices, struct_of(cls.__wire__), {})
        assert (
            against_engine.compare(engine, cls, list(map(bytes, message.encode_frames()))) == "same"
        )


def test_extreme_and_damaged_messages_differ_only_as_documented(engine):
    choices, verdicts = SeededChoices(2), collections.Counter()
    for cls in against_engine.shared_classes(engine) * 25:
        frames = vary(choices, Values().instance(choices, struct_of(cls.__wire__), {}))
        for each in frames, damage(choices, frames):
            verdicts[against_engine.compare(engine, cls, each)] += 1
    assert verdicts["same"] > 1000 < verdicts["both refuse"]
    page = (ROOT / "docs/fuzzing.md").read_text()
    for name in against_engine.ONLY_THE_ENGINE_REFUSES | against_engine.ONLY_WE_REFUSE:
        assert f"| {name} |" in page


@pytest.mark.parametrize("tensor", TENSORS.values(), ids=TENSORS)
def test_torch_tensors_cross_in_both_directions(engine, tensor):
    assert bits(engine_decodes(engine, item(feature=tensor)).feature) == bits(tensor)
    dense = tensor.clone(memory_format=torch.contiguous_format)  # the engine fails on a lone stride
    frames = engine.MsgpackEncoder().encode(
        engine.MultimodalDataItem(modality=engine.Modality.IMAGE, feature=dense)
    )
    assert item(feature=tensor).encode_frames() == frames
    handle = w.MultimodalDataItem.decode_frames(frames).feature
    assert bits(handle.to_torch()) == bits(handle.to_torch("cpu")) == bits(tensor)
    assert bits(torch.from_dlpack(handle)) == bits(tensor)


@pytest.mark.parametrize("dtype", ["<f4", ">f4", ">i2", "|u1"])
def test_the_engine_loads_numpy_arrays_of_either_byte_order(engine, dtype):
    array = np.arange(200).astype(dtype).reshape(2, 100).T
    assert engine_decodes(engine, item(feature=array)).feature.tolist() == array.tolist()


def test_torch_shares_writable_bytes_and_copies_the_rest():
    large = torch.zeros(64 << 20)
    handle = w.MultimodalDataItem.decode_frames(item(feature=large).encode_frames()).feature
    assert handle.to_torch().data_ptr() == torch.from_dlpack(handle).data_ptr() == large.data_ptr()
    assert handle.to_torch("meta").device.type == "meta"
    frozen = bytes(4)
    for dtype, shape in ("float32", [1]), ("bfloat16", [2]):
        handle = w.TensorHandle(dtype, shape, frozen)
        handle.to_torch().fill_(1)
        torch.from_dlpack(handle).fill_(1)
    assert frozen == b"\0\0\0\0"
    unaligned = w.TensorHandle("<i4", [1], memoryview(bytearray(b"_\1\0\0\0"))[1:]).to_torch()
    assert (unaligned.data_ptr() % 4, unaligned.item()) == (0, 1)
    assert w.TensorHandle(">i2", [1], b"\1\2").to_torch().item() == 258


def test_a_torch_view_keeps_its_buffer_from_being_resized():
    buffer = bytearray(64)
    tensor = w.TensorHandle("uint8", [64], buffer).to_torch()
    with pytest.raises(BufferError):
        buffer.clear()
    assert tensor.sum() == 0


def test_lazy_torch_views_are_resolved_and_tensors_without_bytes_refused():
    conjugate = torch.tensor([1 + 2j]).conj()
    assert w.TensorHandle.from_array(conjugate).to_torch().item() == 1 - 2j
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        sparse = GRID.to_sparse()
    for tensor in GRID.to("meta"), sparse:
        with pytest.raises(w.EncodeError, match="feature: the tensor has no dense bytes"):
            item(feature=tensor).encode()


def test_torch_values_are_written_as_plain_ones():
    def update(dtype, shape):
        return w.UpdateWeightsFromDistributedReqInput(
            names=["a"], dtype_names=[dtype], shapes=[shape], weight_version=None
        ).encode()

    plain = update("bfloat16", [20, 20])
    assert update(torch.bfloat16, GRID.shape) == plain
    assert update("bfloat16", torch.full((2, 2), 20)[:, 0]) == plain


def test_shared_memory_crosses_in_both_directions(engine):
    tensor = TENSORS["bfloat16"]
    ours = w.ShmTensorHandle.publish(tensor)
    theirs, destination = engine_decodes(engine, ours), torch.empty_like(tensor)
    theirs.attach()
    theirs.copy_into(destination)  # and unlinks
    assert bits(destination) == bits(tensor)
    with pytest.raises(w.TensorError, match="does not exist"):
        ours.attach()

    theirs = engine.ShmTensorHandle.publish(tensor)
    try:
        ours = w.ShmTensorHandle.decode_frames(engine.MsgpackEncoder().encode(theirs))
        assert bits(ours.attach().to_torch()) == bits(tensor)
    finally:
        theirs.release()
