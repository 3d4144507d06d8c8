"""Variables: tensors whose updates are combined over the replicas."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self, final

import torch

from shoal import nest, torch_internals
from shoal.errors import MismatchError
from shoal.runtime.memory import digest
from shoal.values import scope
from shoal.values.enums import VariableAggregation as Aggregation
from shoal.values.enums import VariableSynchronization as Synchronization
from shoal.values.per_replica import Counts, DistributedValue, Mirrored
from shoal.values.replica import ReplicaContext

Write = Callable[[torch.Tensor, torch.Tensor], object]


class Variable(torch.nn.Parameter):
    """A tensor that belongs to the strategy in whose scope it is made. One made outside is adopted by `run`.

    It can be used in any torch expression. As an attribute of a module it is one of the module's parameters.

    Args:
        initial: A number, nested list, array or tensor. Each replica's copy starts with this value.
        synchronization: With `on_write`, the default, every update in a step is combined over the replicas, so
            all copies stay equal. With `on_read` each replica updates its own copy, and the copies are combined
            when the variable is read outside the step.
        aggregation: How they are combined: `sum`, `mean` (by shares of the batch), `only_first_replica`, or `none`.
        trainable: Whether it gets gradients. By default it does if it is on-write and of a floating dtype.
    """

    __slots__ = ("_owner", "_parts")  # Slots stay on the client, while attributes reach every replica.
    synchronization: ClassVar[Synchronization] = Synchronization.ON_WRITE
    aggregation: Aggregation
    _label: str

    def __new__(
        cls,
        initial: Any,
        *,
        synchronization: Synchronization | str = "auto",
        aggregation: Aggregation | str = "none",
        trainable: bool | None = None,
        dtype: torch.dtype | None = None,
        name: str = "Variable",
    ) -> "Variable":
        on_read = Synchronization.parse(synchronization, f"The synchronization of {name}") is Synchronization.ON_READ
        aggregation = Aggregation.parse(aggregation, f"The aggregation of {name}")
        if scope.current_replica() is not None:
            raise RuntimeError(f"{name} cannot be created inside strategy.run. Create it in strategy.scope().")
        strategy = scope.current_strategy()
        value = torch.as_tensor(initial, dtype=dtype, device=strategy and strategy.device).detach().clone()
        is_continuous = value.is_floating_point() or value.is_complex()
        if (aggregation is Aggregation.MEAN or trainable) and not is_continuous:
            raise ValueError(
                f"{name} has the dtype {value.dtype}, and it needs a floating one to be "
                f"{'trainable' if trainable else 'averaged'}. Write its initial value as a float."
            )
        if trainable and on_read:
            raise ValueError(f"{name} cannot be both trainable and on_read, since its copies differ. Use on_write.")
        is_central = strategy is not None and strategy._stores_variables_once
        kind = CentralVariable if is_central else SyncOnReadVariable if on_read else MirroredVariable
        trainable = is_continuous and not on_read if trainable is None else trainable
        variable: Variable = torch_internals.as_subclass(kind, value, trainable)
        variable.aggregation, variable._label = aggregation, name
        if strategy is not None:
            variable._owner = weakref.ref(strategy)
        variable._start_copies(1 if strategy is None else strategy.num_replicas_in_sync)
        return variable

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """`__new__` has done everything."""

    @property
    def name(self) -> str:
        """What errors call it."""
        return self._label

    @property
    def strategy(self) -> Any:
        """The strategy that it belongs to, or None."""
        owner = getattr(self, "_owner", None)
        return owner and owner()

    def read_value(self) -> torch.Tensor:
        """The value now, as a tensor that later updates leave alone. In a step it is the replica's copy."""
        self._context()
        return self.clone()

    def assign(self, value: Any) -> Self:
        """Sets the value. In a step, every replica must call this for an on-write variable."""
        return self._update("assign", torch.Tensor.copy_, value)

    def assign_add(self, delta: Any) -> Self:
        """Adds to the value, like `assign`."""
        return self._update("assign_add", torch.Tensor.add_, delta)

    def assign_sub(self, delta: Any) -> Self:
        """Subtracts from the value, like `assign`."""
        return self._update("assign_sub", torch.Tensor.sub_, delta)

    def components(self) -> tuple["Component", ...]:
        """The stored copies."""
        strategy = self.strategy
        count = 1 if strategy is None or strategy._stores_variables_once else strategy.num_replicas_in_sync
        return tuple(Component.of(self, index, self._stored()) for index in range(count))

    def join(self, strategy: Any) -> None:
        """Makes sure that it belongs to `strategy`, which adopts it if it has no open strategy."""
        owner = self.strategy
        if owner is not strategy:
            if owner is not None and not (owner._is_closed or owner._is_default):
                raise ValueError(
                    f"{self.name} belongs to {owner!r}, and is being used with {strategy!r}. "
                    "Use it with its own strategy, or create it in the scope of this one."
                )
            self._owner = weakref.ref(strategy)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Variable":
        copy = memo[id(self)] = _restore(type(self), self._stored().clone(), self.requires_grad, dict(self.__dict__))
        if self.strategy is not None:
            copy.join(self.strategy)
        return copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _restore, (type(self), self._stored(), self.requires_grad, dict(self.__dict__))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({self._stored()!r}, aggregation='{self.aggregation}')"

    def _start_copies(self, replicas: int) -> None:
        """Gives each replica the present value."""

    def _stored(self) -> torch.Tensor:
        with torch_internals.no_torch_function():
            return self.detach()

    def _context(self) -> ReplicaContext | None:
        if (strategy := scope.current_strategy()) is not None:
            self.join(strategy)
        return scope.current_replica()

    def _update(self, call: str, write: Write, value: Any) -> Self:
        if torch.compiler.is_compiling():
            updated: Self = torch_internals.eagerly(Variable._update)(self, call, write, value)
            return updated
        replica = self._context()
        self._write(f"{self.name}.{call}", write, self._checked(call, value), replica)
        return self

    def _write(self, call: str, write: Write, value: torch.Tensor, replica: ReplicaContext | None) -> None:
        write(self._stored(), value if replica is None else self._aggregate(call, value, replica))

    def _checked(self, call: str, value: Any) -> torch.Tensor:
        if isinstance(value, DistributedValue):
            if type(value) is not Mirrored:
                raise ValueError(
                    f"{self.name}.{call} was given a different value for each replica, outside strategy.run. "
                    "Combine them with strategy.reduce first, or make the call inside the step."
                )
            value = value.values[0]
        stored = self._stored()
        given = torch.as_tensor(value, device=stored.device).detach()
        if not torch.can_cast(given.dtype, stored.dtype):
            raise TypeError(f"{self.name} holds {stored.dtype}, and {call} was given {given.dtype}. Convert the value.")
        if given.shape != stored.shape and given.ndim:
            raise ValueError(
                f"{self.name} has the shape {tuple(stored.shape)}, and {call} was given {tuple(given.shape)}. "
                "Give a value of its shape, or a scalar."
            )
        return torch.as_tensor(value, dtype=stored.dtype, device=stored.device).detach().expand_as(stored)

    def _aggregate(self, call: str, value: torch.Tensor, replica: ReplicaContext) -> torch.Tensor:
        value = value.clone(memory_format=torch.contiguous_format)
        if self.aggregation in (Aggregation.SUM, Aggregation.MEAN):
            scale = replica.share if self.aggregation is Aggregation.MEAN else replica.presence
            return replica.weighted_sum(f"{call} of {tuple(value.shape)}", value, scale, 0.0)
        active = [rank for rank, count in enumerate(replica.counts) if count]
        if self.aggregation is Aggregation.NONE:
            digests = replica.group.meet(call, str(digest(value)).encode())
            if len({digests[rank] for rank in active}) > 1:
                raise MismatchError(
                    f"{call} was given different values on different replicas, and the variable has no aggregation. "
                    "Create it with aggregation='sum', 'mean' or 'only_first_replica'."
                )
        replica.group.broadcast(f"{call} of {tuple(value.shape)}", value.view(-1), active[0])
        return value

    def __iadd__(self, delta: Any) -> Self:  # type: ignore[misc]
        return self.assign_add(delta)

    def __isub__(self, delta: Any) -> Self:  # type: ignore[misc]
        return self.assign_sub(delta)


@final
class MirroredVariable(Variable):
    """An on-write variable: its copies are always equal."""


@final
class CentralVariable(Variable):
    """A variable that is stored once. Updates in a step are combined as for an on-write variable."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, cache = kwargs or {}, func.__name__, scope.state.cached_reads
        changes_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        with torch_internals.no_subclass_function():
            if cache is not None and not changes_in_place and name not in ("__get__", "__set__"):
                args = nest.map_leaves(lambda arg: arg._cached_read(cache) if type(arg) is cls else arg, args)
            return func(*args, **kwargs)

    def _cached_read(self, cache: scope.CachedReads) -> torch.Tensor:
        if id(self) not in cache:
            cache[id(self)] = self, self._stored().clone()
        value = cache[id(self)][1]
        return value + (self - self._stored()) if self.requires_grad else value.clone()


@final
class SyncOnReadVariable(Variable):
    """An on-read variable. In a step it holds the replica's copy, and otherwise the copies combined."""

    synchronization = Synchronization.ON_READ
    _parts: tuple[list[torch.Tensor], torch.Tensor]
    """The copies, and the value that they were last combined to."""

    def read_value(self) -> torch.Tensor:
        if self._context() is None and self.aggregation is Aggregation.NONE and len(self.copies()) > 1:
            raise ValueError(
                f"{self.name} has no aggregation, so its copies cannot be read as one value. "
                "Create it with an aggregation, or use strategy.local_results."
            )
        return self.clone()

    def components(self) -> tuple["Component", ...]:
        return tuple(Component.of(self, index, copy.clone()) for index, copy in enumerate(self.copies()))

    def copies(self) -> list[torch.Tensor]:
        """Each replica's copy. A value that was written directly, as `load_state_dict` does, is shared out."""
        value, replicas = self._stored(), 1 if self.strategy is None else self.strategy.num_replicas_in_sync
        copies, combined = getattr(self, "_parts", ([], value))
        if len(copies) == replicas and combined.dtype is value.dtype and digest(combined) == digest(value):
            return copies
        if self.aggregation is not Aggregation.SUM:
            return [value.clone()] * replicas
        each = value / replicas if value.is_floating_point() else value.div(replicas, rounding_mode="trunc")
        return [value - each * (replicas - 1), *[each] * (replicas - 1)]

    def set_copies(self, copies: Sequence[torch.Tensor]) -> None:
        """Sets each replica's copy, outside a step."""
        value = self._stored()
        stacked = torch.stack([copy.to(value.device) for copy in copies])
        if self.aggregation in (Aggregation.SUM, Aggregation.MEAN):
            value.copy_(stacked.sum(0) if self.aggregation is Aggregation.SUM else stacked.mean(0))
        else:
            value.copy_(stacked[0])
        self._parts = list(stacked), value.clone()

    def end_step(self, before: list[torch.Tensor], after: list[torch.Tensor], counts: Counts) -> None:
        """Takes the copies that a step has left, leaving out what idle replicas did."""
        if self.aggregation is Aggregation.MEAN and len(set(counts)) > 1:
            # The plain mean of the copies would overrate the small pieces of the batch.
            start = [torch.zeros_like(copy) for copy in before] if id(self) in _assigned else before
            steps = [
                (new.to(old.device) - old) * count
                for old, new, count in zip(start, after, counts, strict=True)
                if count
            ]
            after = [torch.stack(start).mean(0) + torch.stack(steps).sum(0) / sum(counts)] * len(after)
        elif self.aggregation is Aggregation.SUM and id(self) in _assigned:
            before = [torch.zeros_like(copy) for copy in before]
        _assigned.discard(id(self))
        keeps_idle = self.aggregation is Aggregation.MEAN
        self.set_copies(
            [new if count or keeps_idle else old for old, new, count in zip(before, after, counts, strict=True)]
        )

    def undo_step(self, before: list[torch.Tensor]) -> None:
        """Goes back to the copies from before a step that has failed."""
        _assigned.discard(id(self))
        self.set_copies(before)

    def _start_copies(self, replicas: int) -> None:
        self.set_copies([self._stored()] * replicas)

    def _write(self, call: str, write: Write, value: torch.Tensor, replica: ReplicaContext | None) -> None:
        if replica is not None or write is torch.Tensor.copy_:
            write(self._stored(), value)
            if replica is None:
                self._parts = ([], value)  # The copies may have differed, even if their combination is the same.
            elif (
                write is torch.Tensor.copy_
                and replica.group.size > 1
                and replica.group.rank == replica.strategy._team.own[0]
            ):
                _assigned.add(id(self))
        elif self.aggregation is Aggregation.SUM:
            raise ValueError(
                f"{call} outside strategy.run would count once for each replica, because the variable is on_read "
                "and summed. Make the call inside the step, or write variable.assign(variable + delta)."
            )
        else:
            copies = [copy.clone() for copy in self.copies()]
            for copy in copies:
                write(copy, value)
            self.set_copies(copies)


_assigned: set[int] = set()
"""The on-read variables that the running step has set, rather than only added to."""


@final
class Component(Variable):
    """One stored copy of a variable, as `local_results` and `update` give it."""

    replica_id: int
    _parts: "weakref.ref[Variable]"

    @staticmethod
    def of(container: Variable, index: int, value: torch.Tensor) -> "Component":
        """The copy of `container` that replica `index` has."""
        component: Component = torch_internals.as_subclass(Component, value, False)
        component.aggregation, component._label = Aggregation.NONE, f"{container.name}/replica_{index}"
        component.replica_id, component._parts = index, weakref.ref(container)
        return component

    @property
    def container(self) -> Variable | None:
        """The variable that this is a copy of, if it still exists."""
        reference = getattr(self, "_parts", None)
        return reference and reference()


def _restore(cls: type[Variable], value: torch.Tensor, trainable: bool, attributes: dict[str, Any]) -> Variable:
    variable: Variable = torch_internals.as_subclass(cls, value, trainable)
    variable.__dict__.update(attributes)
    return variable
