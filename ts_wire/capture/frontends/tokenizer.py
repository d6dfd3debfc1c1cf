"""Token ids as text, by the `tokenizers` library."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ts_wire.capture.message import CaptureError
from ts_wire.text import quoted

# No model on the Hub has such a name.
_PATH = re.compile(r"[./~].*|.*\.json|.*/.*/.*|.*/")


def detokenizer(name: str | os.PathLike[str]) -> Callable[[Sequence[int]], str]:
    """Load a `tokenizer.json`, the one in a folder, or that of a model on the Hugging Face Hub.

    Raises:
        CaptureError: The library is not installed, or there is no such tokenizer.
    """
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise CaptureError("a tokenizer needs an extra: pip install 'ts_wire[tokenizer]'") from None
    path = Path(name)
    file = path / "tokenizer.json" if os.path.isdir(path) else path
    is_local = os.path.exists(path) or _PATH.fullmatch(os.fspath(name)) is not None
    if is_local and not os.path.exists(file):
        raise CaptureError(f"cannot load the tokenizer {quoted(str(file))}: no such file")
    try:
        if is_local:
            tokenizer = Tokenizer.from_file(os.fspath(file))
        else:
            tokenizer = Tokenizer.from_pretrained(os.fspath(name))
    # The library raises a bare Exception.
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise CaptureError(f"cannot load the tokenizer {quoted(str(name))}: {reason}") from None
    # Version 1 decodes only once compiled, and engines' environments still hold older ones.
    decoder: Any = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer

    def detokenize(ids: Sequence[int]) -> str:
        known = [token for token in ids if 0 <= token < 1 << 32]
        return str(decoder.decode(known, skip_special_tokens=False))

    return detokenize
