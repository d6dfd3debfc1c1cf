"""The exceptions of the codec. Every error that ts_wire raises is a `WireError`."""

from collections.abc import Hashable


class WireError(Exception):
    """Base of every ts_wire error.

    Attributes:
        path: Where in a message it happened: the message's name, then field names, list indexes
            and map keys. Empty if the error is not about a message.
        offset: The byte of the payload at which the faulty value starts, if there is one.
    """

    path: tuple[Hashable, ...] = ()
    offset: int | None = None


class EncodeError(WireError):
    """A value cannot be written as its field's type. Nothing was produced."""


class DecodeError(WireError):
    """The bytes are not a valid message of the type that was asked for."""


class TruncatedError(DecodeError):
    """The input ends before the value does."""


class UnknownTagError(DecodeError):
    """The message's `tag` names no class of the family that was asked to decode it."""

    tag: str = ""


class LimitError(DecodeError):
    """The input is deeper or larger than `Limits` allows."""


class DeclarationError(WireError, TypeError):
    """A class declares something that the codec cannot carry."""


class TensorError(WireError, ValueError):
    """A tensor's dtype, shape and bytes do not fit together, or its memory cannot be reached."""
