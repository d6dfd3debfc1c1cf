"""The golden files of the engine's Rust crate, by the LightSeek Foundation, read in place."""

import msgpack
import pytest

import ts_wire as w
from tests.support import ROOT
from ts_wire.messages.catalog import STRUCTS

FILES = sorted((ROOT.parent / "shared/public/tokenspeed-wire").glob("*.hex"))
HANDSHAKE = {
    "handshake_hello": w.ReadyMessage,
    "handshake_init": w.HandshakeInitMessage,
    "handshake_ready_response": w.EngineCoreReadyResponse,
}


def codec_for(name, frames):
    if name in HANDSHAKE:
        return HANDSHAKE[name].decode_frames, w.Wire.encode_frames
    if len(frames[0]) == 1:
        return w.decode_request, w.encode_request
    return w.decode_output, w.encode_output


def holds(new, old):
    """Whether all of `old` is in `new`, which may also spell out the defaults that it left off."""
    if isinstance(old, dict):
        return all(holds(new[key], value) for key, value in old.items())
    return new == old


def test_there_are_files():
    assert FILES


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_it_decodes_and_encodes_again_or_is_an_unknown_tag(path):
    frames = [bytes.fromhex(line) for line in path.read_text().split()]
    decode, encode = codec_for(path.stem, frames)
    at = 1 if len(frames[0]) == 1 else 0
    plain = msgpack.unpackb(frames[at], strict_map_key=False)
    try:
        message = decode(frames)
    except w.UnknownTagError:
        assert plain[0] not in STRUCTS
        return
    again = list(map(bytes, encode(message)))
    if again != frames:
        ours = msgpack.unpackb(again[at], strict_map_key=False)
        assert len(ours) > len(plain), "only a short message may come out differently"
        assert holds(ours if isinstance(plain, dict) else ours[: len(plain)], plain)
        assert again[at + 1 :] == frames[at + 1 :]
