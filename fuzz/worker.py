"""Runs one target under atheris: python -m fuzz.worker TARGET [libFuzzer's arguments]"""

import contextlib
import sys

import atheris


def _skip_error_texts() -> None:
    """Wording an error takes longer than finding it, and the other targets check the wording."""
    from ts_wire import DecodeError
    from ts_wire.codec import faults

    fault = faults.Fault("")
    for name in "unexpected", "cut_off", "no_tag", "unknown_tag", "invalid_utf8":
        setattr(faults, name, lambda *_: fault)
    faults.placed_in_input = lambda *_: DecodeError()


def main() -> None:
    name = sys.argv.pop(1)
    # Three targets are steered by the native core's coverage alone, which makes them far quicker.
    tracing = atheris.instrument_imports(include=["ts_wire"], enable_loader_override=False)
    with contextlib.nullcontext() if name in ("decoder", "drop_in", "kernels") else tracing:
        import ts_wire.capture.formats.pcap.reader
        from fuzz.targets import TARGETS
    assert ts_wire.BACKEND == "native"
    if name == "decoder":
        _skip_error_texts()
    atheris.Setup(sys.argv, TARGETS[name].run)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
