"""What `load_checkpoint` returns: a dict of tensors that knows where it came from."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any, Self

from fetchd.model import resolving
from fetchd.model.entry import Entry
from fetchd.model.graph import Graph


class Checkpoint(dict[str, Any]):
    """Tensors by name, in the checkpoint's order.

    It pickles as a plain `OrderedDict`, so what `torch.save` writes loads without fetchd.
    """

    _entry: Entry

    @classmethod
    def of(cls, entry: Entry, tensors: Mapping[str, Any]) -> Self:
        # The constructor stays dict's, which libraries call when they map over a container.
        checkpoint = cls(tensors)
        checkpoint._entry = entry
        return checkpoint

    @property
    def path(self) -> Path:
        """The cached file."""
        return self._entry.path

    @property
    def metadata(self) -> dict[str, Any]:
        return self._entry.metadata

    @property
    def files(self) -> dict[str, Path]:
        """The cached side files, such as config.json, by name."""
        return self._entry.files

    @property
    def stale(self) -> bool:
        """True if the origin gave no answer, and this is the last good copy."""
        return self._entry.stale

    @property
    def graph(self) -> Graph | None:
        return self._entry.graph

    def resolve(self, name: str, contexts: Iterable[str] = ()) -> Any:
        """The tensor that a graph calls `name`, such as "conv1/kernel:0"."""
        return resolving.resolve(self, name, contexts)

    def param(
        self,
        node: str,
        *,
        attr: str | None = None,
        input: int | None = None,  # noqa: A002
        default: Any = None,
    ) -> Any:
        """A node's attribute `attr`, or else the value of its constant `input`, or `default`."""
        return resolving.param(self.graph, self, node, attr=attr, input=input, default=default)

    def copy(self) -> Self:
        twin = type(self)(self)
        vars(twin).update(vars(self))
        return twin

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = self.copy()
        twin.update(deepcopy(dict(self), memo))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())
