"""Cuts a model's named tensors into loads of a bounded size."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TypeAlias

import torch

from ts_wire.messages.control import UpdateWeightsFromDistributedReqInput
from ts_wire.protocol.errors import MisuseError
from ts_wire.text import quoted

NamedTensor: TypeAlias = tuple[str, torch.Tensor]


class Buckets:
    """An iterator of loads. Besides one bucket it holds one tensor: the first that did not fit.

    Each load is a copy of `template`. All but the last have `+partial` after their version, since
    that is what an engine holds if the swap stops there.

    Attributes:
        tensors: Those of the latest load.
    """

    def __init__(
        self, weights: object, most_bytes: int, template: UpdateWeightsFromDistributedReqInput
    ) -> None:
        if not isinstance(weights, Iterable):
            kind = type(weights).__name__
            raise MisuseError(f"expected a state_dict(), or pairs of a name and a tensor: {kind}")
        self._source: Iterator[NamedTensor] = map(
            _checked, weights.items() if isinstance(weights, Mapping) else weights
        )
        if isinstance(weights, dict | list):
            # These are all there already, so a bad one can be refused before the fleet is paused.
            self._source = iter(list(self._source))
        self._most_bytes, self._template = most_bytes, template
        self.tensors: list[torch.Tensor] = []
        self._next = next(self._source, None)
        if self._next is None:
            raise MisuseError("there are no weights to send: is this a generator that has run out?")

    def __iter__(self) -> "Buckets":
        return self

    def __length_hint__(self) -> int:
        """Tell a swap that fails whether the load that it stopped at was the last."""
        return int(self._next is not None)

    def __next__(self) -> UpdateWeightsFromDistributedReqInput:
        self.tensors, names, size = [], list[str](), 0
        while self._next is not None:
            size += self._next[1].nbytes
            if names and size > self._most_bytes:
                break
            names.append(self._next[0])
            self.tensors.append(self._next[1])
            self._next = next(self._source, None)
        if not names:
            raise StopIteration
        return replace(
            self._template,
            names=names,
            dtype_names=[str(each.dtype).removeprefix("torch.") for each in self.tensors],
            shapes=[list(each.shape) for each in self.tensors],
            weight_version=f"{self._template.weight_version}{'+partial' if self._next else ''}",
        )


def _checked(pair: object) -> NamedTensor:
    match pair:
        case str(name), torch.Tensor() as tensor:
            if hasattr(tensor, "full_tensor"):
                raise MisuseError(f"{quoted(name)} is sharded: give its full_tensor()")
            if tensor.is_meta or tensor.layout != torch.strided:
                raise MisuseError(f"{quoted(name)} is a meta or sparse tensor: give a dense one")
            return name, tensor
        case str(name), other:
            raise MisuseError(f"{quoted(name)} is {type(other).__name__}, not a torch tensor")
    raise MisuseError(f"expected a name and a tensor, not {type(pair).__name__}")
