"""Measures ts_wire.msgpack beside msgspec.msgpack on the same Structs: python -m benchmarks.drop_in

Every figure is a share of msgspec's time. Each rival encodes what it has decoded, as a relay does.
With `--built`, each encodes messages as a program built them.
"""

import argparse
import statistics
from functools import partial
from typing import Any

import msgspec

from benchmarks import engine_structs
from benchmarks.engine_structs import dec_hook, enc_hook, ext_hook
from benchmarks.pools import decode_msgspec, encode_msgspec
from benchmarks.timing import Rival, duration, print_table, race
from benchmarks.workloads import Workload
from ts_wire import msgpack


def measure(workload: Workload, kind: Any, options: argparse.Namespace) -> dict[str, list[float]]:
    """Return msgspec's seconds and our two ratios, for each operation."""
    built = workload.pool(options.seed)
    encoders: dict[str, Any] = {
        "msgspec": msgspec.msgpack.Encoder(enc_hook=enc_hook),
        "ours": msgpack.Encoder(enc_hook=enc_hook),
        "checked": msgpack.Encoder(enc_hook=enc_hook, check=True),
    }
    decoders: dict[str, Any] = {
        "msgspec": msgspec.msgpack.Decoder(kind, dec_hook=dec_hook, ext_hook=ext_hook),
        "ours": msgpack.Decoder(kind, dec_hook=dec_hook, ext_hook=ext_hook),
    }
    payloads = [encoders["msgspec"].encode(message) for message in built]
    expected = [encoders["msgspec"].encode(decoders["msgspec"].decode(each)) for each in payloads]
    rivals = {}
    for name, encoder in encoders.items():
        # Each has messages of its own, or one rival would load them into the cache for another.
        messages = list(map(decoders.get(name, decoders["ours"]).decode, payloads))
        assert list(map(encoder.encode, messages)) == expected
        rivals[name] = Rival(
            partial(
                encode_msgspec, workload.pool(options.seed) if options.built else messages, encoder
            )
        )
    encoding = race(rivals, options.rounds)
    rivals = {name: Rival(partial(decode_msgspec, payloads, its)) for name, its in decoders.items()}
    decoding = race(rivals, options.rounds)
    return {
        operation: [
            timings["msgspec"].seconds / len(built),
            timings["ours"].ratio,
            timings.get("checked", timings["ours"]).ratio,
        ]
        for operation, timings in (("encode", encoding), ("decode", decoding))
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=61)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--built", action="store_true")
    options = parser.parse_args()
    rows, counted = [], []
    for workload, kind in [*engine_structs.WORKLOADS, engine_structs.THROUGH_HOOKS]:
        for operation, (seconds, *ratios) in measure(workload, kind, options).items():
            cells = [f"{ratio:.2f}" for ratio in ratios]
            rows.append([f"{workload.name}, {operation}", duration(seconds), *cells])
            if (workload, kind) in engine_structs.WORKLOADS:
                counted.append(ratios)
    means = [f"{statistics.geometric_mean(column):.2f}" for column in zip(*counted, strict=True)]
    rows.append(["Geometric mean, without the tensor", "", *means])
    print_table("ts_wire.msgpack", ["Workload", "msgspec", "Ours", "With check"], rows)


if __name__ == "__main__":
    main()
