"""What the observer is fed."""

from typing import Any, TypeAlias

Entry: TypeAlias = Any
ConnectionChange: TypeAlias = Any
