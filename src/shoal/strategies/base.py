"""What every strategy can do. A strategy itself only picks its devices and a driver."""

import atexit
import copy
import sys
import threading
import weakref
from abc import ABC
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, Self, TypeVar, final

import torch

from shoal import nest, plain_data
from shoal.cluster.grid import Grid
from shoal.cluster.resolvers import ClusterResolver
from shoal.collectives.tasks import OneTask, Tasks, Team
from shoal.data.batches import to_device
from shoal.data.datasets import DistributedDataset, InputContext
from shoal.runtime.interrupts import shield
from shoal.runtime.mirror.bindings import ClientOnly
from shoal.strategies import weight_files
from shoal.strategies.keras_import import adapting_keras
from shoal.strategies.placement import Placement
from shoal.training.gradients import Gradient, forget_deferred, gradients_so_far, has_deferred_gradient
from shoal.training.materialising import Materialiser
from shoal.training.randomness import SeedSequence
from shoal.values import combining, scope, structures
from shoal.values.calls import regroup_results
from shoal.values.enums import ReduceOp
from shoal.values.per_replica import DistributedValue
from shoal.values.replica import check_arguments
from shoal.values.variables import SyncOnReadVariable, Variable

M = TypeVar("M", bound=torch.nn.Module)

# A step borrows the process's signals and random generators, so threads take turns.
one_step_at_a_time = threading.Lock()


class Driver(Protocol):
    """Runs steps on a client's replicas."""

    def run(
        self, strategy: "Strategy", fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any: ...

    def close(self) -> None: ...


@final
@dataclass(frozen=True)
class ValueContext:
    """What the function given to `distribute_values_from_function` learns."""

    replica_id_in_sync_group: int
    num_replicas_in_sync: int


class Strategy(ClientOnly, ABC):
    """Says where a training step runs. Leaving a `with` block on it closes it."""

    _not_in_a_step = "The step uses another strategy than the one that runs it. Use shoal.get_strategy() in a step."
    _is_default = _stores_variables_once = False
    _will_resume = False
    """The script is ending because it has been pre-empted, so the job is not over."""
    _driver: Driver
    _cluster_resolver: ClusterResolver | None = None
    _leave_job: Callable[[BaseException | None], None] | None = None
    _running_thread: int | None = None

    def __init__(
        self, devices: Sequence[torch.device], loss_reduction: ReduceOp | str, rank: int = 0, team: Team | None = None
    ) -> None:
        self._devices, self._device, self._rank, self._grid = tuple(devices), devices[rank], rank, Grid(len(devices))
        self._loss_reduction = ReduceOp.parse(loss_reduction, "loss_reduction")
        self._team = team or Team(len(devices), range(len(devices)), OneTask())
        self._tasks: Tasks = self._team.tasks
        self._placement, self._seeds = Placement(self._device), SeedSequence(len(devices), self._device)
        self._is_closed = False

    def _drive_with(self, driver: Driver) -> None:
        self._driver = driver
        self._close_driver = weakref.finalize(self, driver.close)

    def _stay_until_closed(self, leave_job: Callable[[BaseException | None], None]) -> None:
        """Leaving a job waits for the other tasks, so it cannot be left to the garbage collector."""
        self._leave_job = leave_job
        atexit.register(self._close_at_exit)

    @property
    def device(self) -> torch.device:
        """The device of the replica that this process hosts."""
        return self._device

    @property
    def num_replicas_in_sync(self) -> int:
        """The number of replicas over which gradients are combined."""
        return self._team.size

    @property
    def loss_reduction(self) -> ReduceOp:
        """Whether the replicas' gradients are averaged, by their shares of the batch, or added up."""
        return self._loss_reduction

    @property
    def is_chief(self) -> bool:
        """Whether this client is the one that should log and save."""
        return self._tasks.rank == 0

    @property
    def cluster_resolver(self) -> ClusterResolver | None:
        """What describes the cluster. A strategy on one machine has none."""
        return self._cluster_resolver

    @contextmanager
    def scope(self) -> Iterator[Self]:
        """A block in which new modules land on `device`, and new variables belong to this strategy."""
        self._check_is_open()
        self._check_is_not_under_another("scope")
        with scope.in_scope(self), self._placement.placing(), adapting_keras():
            yield self

    def run(self, fn: Callable[..., Any], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None) -> Any:
        """Calls `fn` on every replica, and returns their results, detached.

        Each replica gets its own part of a distributed argument, and its own copy of everything else that `fn`
        refers to. With several replicas the result is a nest of `PerReplica` values.

        If `fn` raises on any replica, that exception is raised here, and the strategy remains usable.

        Raises:
            MismatchError: The replicas disagree.
            UnavailableError: A replica has died or is frozen.
        """
        self._placement.check_none_is_blank()
        return self._run(fn, args, kwargs)

    def _run(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Any:
        self._check_is_open()
        if Strategy._running_thread == threading.get_ident() or scope.current_replica() is not None:
            raise RuntimeError(
                "strategy.run cannot be called inside a step or a merge_call. Call the function directly."
            )
        self._check_is_not_under_another("run")
        if not callable(fn):
            raise TypeError(f"run needs a function, and got a {type(fn).__name__}. Write run(step, args=(batch,)).")
        args, kwargs = check_arguments(args, kwargs)
        with one_step_at_a_time:
            try:
                shield.take_signals()
                Strategy._running_thread = threading.get_ident()
                return self._driver.run(self, fn, args, kwargs)
            finally:
                Strategy._running_thread = None
                shield.release_signals()

    def reduce(self, op: ReduceOp | str, value: Any, axis: int | None = None) -> Any:
        """The sum or mean over replicas of each leaf of a nest, as a detached tensor.

        With no axis, a mean counts each replica by its share of the batch. With an axis, the parts are treated as
        if they had been joined along it. A value that is not distributed counts once for each replica.
        """
        self._check_is_cross_replica("reduce", "all_reduce")
        return combining.reduce(ReduceOp.parse(op, "op"), self._with_parts(value), axis, self._team)

    def gather(self, value: Any, axis: int = 0) -> Any:
        """Each leaf of a nest, joined over replicas along `axis` in the order of the batch, and detached."""
        self._check_is_cross_replica("gather", "all_gather")
        return combining.gather(self._with_parts(value), axis, self._team)

    def local_results(self, value: Any) -> tuple[Any, ...]:
        """One nest for each of this client's replicas, or a variable's stored copies. Anything else is `(value,)`."""
        if structures.is_distributed_variable(value):
            self._check_is_cross_replica("local_results", "all_gather")
            return self._copies_of(value)[self._team.own.start : self._team.own.stop]
        first = next((leaf for leaf in nest.leaves(value) if isinstance(leaf, DistributedValue)), None)
        if first is None:
            return (value,)
        return tuple(structures.select_replica(rank, value) for rank in range(len(first.values)))

    def distribute_dataset(self, batches: Iterable[Any]) -> DistributedDataset:
        """Splits each global batch of a DataLoader, or of any iterable, between the replicas."""
        self._check_is_cross_replica("distribute_dataset")
        return DistributedDataset(batches, self._team, self._device, is_global=True)

    def distribute_datasets_from_function(self, fn: Callable[[InputContext], Iterable[Any]]) -> DistributedDataset:
        """Calls `fn` once on each client for an iterable of per-replica batches, which its replicas take in turn."""
        self._check_is_cross_replica("distribute_datasets_from_function")
        batches = fn(InputContext(self._tasks.size, self._tasks.rank, self._team.size))
        return DistributedDataset(batches, self._team, self._device, is_global=False)

    def distribute_values_from_function(self, fn: Callable[[ValueContext], Any]) -> Any:
        """Calls `fn` here, for each of this client's replicas, and returns the values in the form that `run` takes."""
        self._check_is_cross_replica("distribute_values_from_function")
        replicas = self._team.size
        values = [fn(ValueContext(rank, replicas)) for rank in self._team.own]
        return to_device(values[0], self._device) if len(self._devices) == 1 else regroup_results(values)

    def update(
        self,
        variable: torch.Tensor,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        group: bool = True,
    ) -> Any:
        """Changes every copy of a variable or a parameter with `fn(copy, *args, **kwargs)`, outside a step.

        The arguments must be alike for every replica. Copies that are always equal take one call between them.
        """
        self._check_is_cross_replica("update")
        if not isinstance(variable, torch.Tensor):
            raise TypeError(f"update changes a variable or a parameter, and got a {type(variable).__name__}.")
        args, kwargs = structures.select_replica_mirrored(0, check_arguments(args, kwargs))
        copies = self._copies_of(variable) if structures.is_distributed_variable(variable) else (variable,)
        with torch.no_grad():
            if type(variable) is SyncOnReadVariable:
                results = [fn(component, *args, **kwargs) for component in copies]
                variable.set_copies(copies)
            else:
                result = fn(copies[0], *args, **kwargs)
                results = list(copies) if result is copies[0] else [result] * len(copies)
        own = results[self._team.own.start : self._team.own.stop] if len(results) > 1 else results
        return structures.update_regroup(self, own, group)

    def state_dict(self, obj: Any) -> Any:
        """The `state_dict` of a model, an optimizer or the like: a whole copy, of plain tensors on the CPU."""
        self._check_is_cross_replica("state_dict")
        if not hasattr(obj, "state_dict"):
            raise TypeError(f"A {type(obj).__name__} has no state_dict. Pass a module, an optimizer or a scheduler.")
        state = plain_data.whole(self._state_of(obj))
        tensors = (leaf for leaf in nest.leaves(state) if isinstance(leaf, torch.Tensor))
        return copy.deepcopy(state, {id(tensor): tensor.detach().to("cpu", copy=True) for tensor in tensors})

    def shard(self, model: M, plan: Mapping[str, Any] | None = None) -> M:
        """Splits a model over the `shard` and `model` dimensions of a mesh, in place. Build its optimizer afterwards.

        A model on the meta device gets its memory and initial values here, under any strategy.

        Args:
            plan: For the `model` dimension: the names of layers, in which `*` stands for one part, each with
                `colwise`, `rowwise`, `colwise_gathered`, `rowwise_whole` or a `ParallelStyle`. By default every
                linear layer is `colwise_gathered`.
        """
        self._check_is_cross_replica("shard")
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"shard splits a module, and got a {type(model).__name__}.")
        self._placement.note_blanks(model, self._shard(model, plan))
        return model

    def load_weights(self, model: torch.nn.Module, path: weight_files.Source) -> None:
        """Fills a model, sharded or not, from a safetensors file, a folder of them, or a `state_dict`."""
        self._check_is_cross_replica("load_weights")
        state = weight_files.state_for(model, path)
        if any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers())):
            self.shard(model)
        self._load_state(model, state)

    def close(self) -> None:
        """Waits for any other tasks, and ends the helper processes. Models and optimizers stay usable here."""
        self._check_is_cross_replica("close")
        self._close(sys.exception())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        names = [f"cpu:{rank}" if device.type == "cpu" else str(device) for rank, device in enumerate(self._devices)]
        return f"{type(self).__name__}({names})"

    # What a mesh does otherwise.

    def _shard(self, model: torch.nn.Module, plan: Mapping[str, Any] | None) -> Sequence[str]:
        """Returns the names of the tensors that have no values yet."""
        deque((materialiser := Materialiser(model, self._device)).modules(), maxlen=0)
        return materialiser.blank

    def _call_step(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return shield.exposed(fn, args, kwargs)

    # What a checkpoint needs. Every client calls these, in the same order.

    def _state_of(self, obj: Any) -> Any:
        """Its `state_dict`, to be read before the next step. Tensors that no process holds whole are `Rows`."""
        return obj.state_dict()

    def _load_state(self, obj: Any, state: Any) -> None:
        """The inverse of `_state_of`, under any strategy. Any tensor may be given as `Rows`."""
        obj.load_state_dict(plain_data.whole(state))
        self._placement.forget_blanks(obj)

    def _gradients_of(self, weights: Sequence[torch.Tensor]) -> list[Gradient]:
        """The global gradient of each weight so far, including what `no_sync` has left unreduced."""
        if not self._has_deferred_gradients(weights):
            return [weight.grad for weight in weights]
        return list(self._run_for_client(gradients_so_far, tuple(weights)))

    def _set_gradients(self, weights: Sequence[torch.Tensor], gradients: Sequence[Any]) -> None:
        """The inverse of `_gradients_of`. Each is None, a tensor or `Rows`."""
        if self._has_deferred_gradients(weights):
            self._run_for_client(forget_deferred, tuple(weights))
        for weight, gradient in zip(weights, gradients, strict=True):
            dtype = getattr(weight, "grad_dtype", None) or weight.dtype
            if (gradient := plain_data.whole(gradient)) is None or gradient.is_sparse:
                weight.grad = None if gradient is None else gradient.to(weight.device, dtype)
            else:  # Fused optimizers need it laid out as the weight is.
                weight.grad = torch.empty_like(weight.detach(), dtype=dtype).copy_(gradient)

    def _has_deferred_gradients(self, weights: Sequence[torch.Tensor]) -> bool:
        return any(self._tasks.exchange("a checkpoint's gradients", any(map(has_deferred_gradient, weights))))

    def _run_for_client(self, fn: Callable[..., Any], *args: Any) -> Any:
        """The first local result of a call that leaves the random streams of the script's own calls as they were."""
        state = self._random_state()
        try:
            return self.local_results(self._run(fn, args, None))[0]
        finally:
            self._set_random_state(state)

    def _random_state(self) -> dict[str, Any]:
        """Plain data that decides every later draw of the script and of its steps."""
        return self._seeds.state()

    def _set_random_state(self, state: dict[str, Any]) -> None:
        self._seeds.set_state(state)

    def _close(self, error: BaseException | None) -> None:
        self._is_closed = True
        leave_job, self._leave_job = self._leave_job, None
        try:
            if leave_job is not None:
                atexit.unregister(self._close_at_exit)
                leave_job(None if isinstance(error, SystemExit) else error)
        finally:
            self._close_driver()

    def _close_at_exit(self) -> None:
        self._close(getattr(sys, "last_value", None) if not hasattr(sys, "ps1") else None)

    def _copies_of(self, variable: Any) -> tuple[Any, ...]:
        variable.join(self)
        return tuple(variable.components())

    def _has_created(self, value: object) -> bool:
        return self._placement.has_placed(value)

    def _with_parts(self, value: Any) -> Any:
        own = self._team.own

        def expand(leaf: Any) -> Any:
            if isinstance(leaf, Variable) and structures.is_distributed_variable(leaf):
                leaf.join(self)
            return regroup_results(leaf.copies()[own.start : own.stop]) if type(leaf) is SyncOnReadVariable else leaf

        return nest.map_leaves(expand, value)

    def _check_is_open(self) -> None:
        if self._is_closed:
            raise RuntimeError(f"{self!r} has been closed. Build a new strategy: it adopts existing models.")

    def _check_is_not_under_another(self, method: str) -> None:
        if (current := scope.current_strategy()) is not None and current is not self and not current._is_default:
            raise RuntimeError(f"{self!r}.{method} was called under {current!r}. Leave that strategy's scope first.")

    def _check_is_cross_replica(self, method: str, instead: str | None = None) -> None:
        if scope.current_replica() is not None:
            fix = (
                f"Inside a step, use shoal.get_replica_context().{instead}." if instead else "Call it from the script."
            )
            raise RuntimeError(f"strategy.{method} belongs outside strategy.run, or in a merge_call. {fix}")
