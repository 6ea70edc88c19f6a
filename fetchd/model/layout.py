"""An output file, laid out before any of its weights exist."""

from collections.abc import Iterator, Sequence
from typing import Protocol


class Layout(Protocol):
    """Slots for the tensors, and literal bytes for all the rest of the file."""

    @property
    def size(self) -> int: ...

    @property
    def offsets(self) -> Sequence[int]:
        """Where each tensor's slot starts, in the order that the tensors were given."""

    def literals(self, crcs: Sequence[int]) -> Iterator[tuple[int, bytes]]:
        """Every byte outside the slots as (offset, bytes), ascending, given the tensors' CRCs."""
