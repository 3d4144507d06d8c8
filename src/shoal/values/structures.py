"""Moving between one nest for each replica and one nest of distributed values, and asking what a value is."""

from collections.abc import Callable, Sequence
from typing import Any

from shoal import nest
from shoal.values.per_replica import DistributedValue, Mirrored, PerReplica
from shoal.values.scope import Owner
from shoal.values.variables import Component, SyncOnReadVariable, Variable

Wrap = Callable[[list[Any]], Any]


def regroup(
    values: Sequence[Any],
    wrap_class: Wrap = PerReplica,
    always_wrap: bool = False,
    *,
    wrap_whole: Callable[[list[Any]], bool] | None = None,
) -> Any:
    """Turns one nest for each replica into one nest whose leaves are `wrap_class(parts)`.

    A leaf that is the very same object on every replica stays bare, unless `always_wrap` is set. So does a
    variable, in any case, and its components turn back into it. Containers must match, except those for which
    `wrap_whole` holds, which count as leaves.
    """
    parts = list(values)
    if not parts:
        raise ValueError("regroup needs a value for each replica, and it was given none.")
    first = parts[0]
    if any(map(nest.kind, parts)) and not (wrap_whole and wrap_whole(parts)):
        if (difference := nest.difference(parts)) is not None:
            raise ValueError(f"The values cannot be regrouped: {difference}. Give each replica the same structure.")
        return nest.map_together(lambda leaves: regroup(leaves, wrap_class, always_wrap, wrap_whole=wrap_whole), parts)
    if (container := value_container(first)) is not first:
        ranks = enumerate(parts, first.replica_id)
        if any(value_container(part) is not container or part.replica_id != rank for rank, part in ranks):
            names = [getattr(part, "name", None) or type(part).__name__ for part in parts]
            raise ValueError(f"{names} are not the components of one variable, in the order of the replicas.")
        return container
    if all(part is first for part in parts) and (not always_wrap or is_distributed_variable(first)):
        return first
    return wrap_class(parts)


def select_replica(replica_id: int, structured: Any) -> Any:
    """The nest with each distributed value replaced by one replica's part. Variables stay whole."""
    if replica_id < 0:
        raise ValueError(f"replica_id is {replica_id}, and replicas are numbered from 0.")

    def select(leaf: Any) -> Any:
        if not isinstance(leaf, DistributedValue):
            return leaf
        if replica_id >= len(leaf.values):
            raise ValueError(f"replica_id is {replica_id}, and the value has parts for {len(leaf.values)} replicas.")
        return leaf.values[replica_id]

    return nest.map_leaves(select, structured)


def assert_mirrored(structured: Any) -> None:
    """Raises `TypeError` if a leaf may differ between replicas."""
    for leaf in nest.leaves(structured):
        if isinstance(leaf, PerReplica | SyncOnReadVariable):
            raise TypeError(
                f"{leaf!r} may differ between replicas, and a value that is alike on all is needed. "
                "Combine it with strategy.reduce first."
            )


def select_replica_mirrored(replica_id: int, structured: Any) -> Any:
    """`assert_mirrored`, and then `select_replica`."""
    assert_mirrored(structured)
    return select_replica(replica_id, structured)


def update_regroup(strategy: Any, updates: Sequence[Any], group: bool = True) -> Any:
    """Combines what an update returned for each copy of a variable.

    Leaves that differ become `Mirrored`. With `group=False`, every leaf becomes a tuple of its local results.
    """
    regrouped = regroup(updates, Mirrored)
    return regrouped if group else nest.map_leaves(strategy.local_results, regrouped)


def value_container(value: Any) -> Any:
    """The variable that a component belongs to. For anything else, `value` itself."""
    container = value.container if type(value) is Component else None
    return value if container is None else container


def is_distributed_variable(value: object) -> bool:
    """Whether `value` is a `Variable`, and not one of its components."""
    return isinstance(value, Variable) and type(value) is not Component


def is_mirrored(value: object) -> bool:
    """Whether `value` is `Mirrored`, or an on-write variable."""
    return type(value) is Mirrored or (is_distributed_variable(value) and not is_sync_on_read(value))


def is_sync_on_read(value: object) -> bool:
    """Whether `value` is an on-read variable."""
    return type(value) is SyncOnReadVariable


def validate_colocate(value: Any, strategy: Owner) -> None:
    """Raises `ValueError` unless `value` is a variable or a parameter that was made in this strategy's scope."""
    variable = value_container(value)
    if not (variable.strategy is strategy if isinstance(variable, Variable) else strategy._has_created(value)):
        what = variable.name if isinstance(variable, Variable) else f"This {type(value).__name__}"
        raise ValueError(f"{what} was not created under {strategy!r}. Create it in that strategy's scope().")


def validate_colocate_distributed_variable(value: Any, strategy: Owner) -> None:
    """Like `validate_colocate`, and `value` must be a `Variable`."""
    if not is_distributed_variable(value):
        raise ValueError(f"A {type(value).__name__} is not a distributed variable. Pass a shoal.Variable.")
    validate_colocate(value, strategy)
