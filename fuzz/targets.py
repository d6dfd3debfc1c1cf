"""Every target. Each takes any bytes, and raises only if it has found a bug."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from fuzz import against_msgspec, batch_target, kernel_targets, link_targets, schema_targets
from fuzz import capture_targets as capture
from fuzz import codec_targets as codec


class Target(NamedTuple):
    run: Callable[[bytes], None]
    seeds: Callable[[], Iterable[bytes]]
    longest_input: int = 4096


TARGETS = {
    "decoder": Target(codec.decoder, codec.codec_seeds, longest_input=1200),
    "backends": Target(codec.backends, codec.codec_seeds),
    "drop_in": Target(against_msgspec.drop_in, against_msgspec.drop_in_seeds, longest_input=1200),
    "drop_in_backends": Target(against_msgspec.drop_in_backends, against_msgspec.drop_in_seeds),
    "kernels": Target(kernel_targets.kernels, kernel_targets.kernel_seeds, longest_input=1500),
    "framing": Target(link_targets.framing, link_targets.framing_seeds),
    "batches": Target(batch_target.batches, batch_target.batch_seeds, longest_input=1500),
    "text": Target(capture.text, capture.text_seeds),
    "recording": Target(capture.recording, capture.recording_seeds),
    "streams": Target(capture.streams, capture.streams_seeds),
    "pcap": Target(capture.pcap, capture.pcap_seeds),
    "dialects": Target(capture.dialects, capture.dialects_seeds),
    "schema": Target(schema_targets.schema, schema_targets.schema_seeds),
}
