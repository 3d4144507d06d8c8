"""Values that have one part for each replica."""

from collections.abc import Iterable
from typing import Any, NoReturn, final

from shoal.runtime.mirror.bindings import ClientOnly

Counts = tuple[int, ...]
"""The number of examples on each replica. One that has none is *idle*."""

_NOT_ONE_VALUE = (
    "This value has a part for each replica. To give each replica its part, pass it in the args of strategy.run. "
    "To get one value, call strategy.reduce, strategy.gather or strategy.local_results."
)


class DistributedValue(ClientOnly):
    """The base of `PerReplica` and `Mirrored`. `values` has the parts of this client's replicas, in their order."""

    __slots__ = ("counts", "is_batch", "spare", "values")
    _not_in_a_step = _NOT_ONE_VALUE

    def __init__(
        self, values: Iterable[Any], counts: Counts | None = None, *, is_batch: bool = False, spare: Any = None
    ) -> None:
        self.values = tuple(values)
        self.counts = counts
        """Those of the batch that this is part of, or was computed from, for the replicas of every client."""
        self.spare = spare
        """A part with an example, for the replicas to repeat if this client's are all idle."""
        self.is_batch = is_batch

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self.values)!r})"

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}. {_NOT_ONE_VALUE}")

    @classmethod
    def __torch_function__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(_NOT_ONE_VALUE)

    def _refuse(self, *args: object) -> NoReturn:
        raise TypeError(_NOT_ONE_VALUE)

    __bool__ = __float__ = __int__ = __len__ = __iter__ = __getitem__ = __lt__ = __gt__ = __le__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __matmul__ = _refuse


@final
class PerReplica(DistributedValue):
    """A value that may differ between replicas: a piece of a batch, or what a step returned."""

    __slots__ = ()


@final
class Mirrored(DistributedValue):
    """A value whose parts are equal."""

    __slots__ = ()
