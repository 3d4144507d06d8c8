"""Workers that train asynchronously, on variables that parameter servers hold."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self, final

from shoal.cluster.discovery import find_resolver
from shoal.cluster.resolvers import ClusterResolver
from shoal.parameter_server import states
from shoal.parameter_server.driver import Cast, Driver
from shoal.parameter_server.layout import PartitionFunction
from shoal.remote.server import Server
from shoal.runtime.devices import CPU, accelerators
from shoal.strategies.base import Strategy
from shoal.strategies.on_worker import StrategyOnWorker
from shoal.strategies.solo import SoloDriver
from shoal.values.enums import ReduceOp


@final
class ParameterServerStrategy(Strategy):
    """Keeps parameters, buffers, variables and optimizer state on servers, which each worker updates by itself.

    The script runs on the coordinator: the chief, or else worker 0. On the cluster's other tasks, building the
    strategy serves the coordinator, and then exits with status 0. Steps are given to `ClusterCoordinator.schedule`,
    or to `run`, which waits for the result. `close` waits for them, and brings the variables back to this process.

    Args:
        cluster_resolver: By default, that of whatever started this process. With no cluster, one is started here.
        variable_partitioner: Into how many shards each tensor is cut. By default all stay whole.
        num_workers: For a local cluster: by default one for each accelerator, or 2. In a cluster whose workers come
            and go: the number of input pipelines.
        num_ps: For a local cluster: by default 1.
        max_staleness: The most other functions whose updates may land while one runs. With 0 they run in order.
        shared_memory: Whether tensors go through shared memory between a server and a task on its host.
        loss_reduction: It changes nothing with one replica to a step, and is taken so that strategies can be swapped.
    """

    _stores_variables_once = True
    _driver: Driver

    def __init__(
        self,
        cluster_resolver: ClusterResolver | None = None,
        variable_partitioner: PartitionFunction | None = None,
        *,
        num_workers: int | None = None,
        num_ps: int | None = None,
        max_staleness: int | None = None,
        shared_memory: bool = True,
        loss_reduction: ReduceOp | str = "mean",
    ) -> None:
        super().__init__([CPU], loss_reduction)
        _check_options(cluster_resolver, variable_partitioner, num_workers, num_ps, max_staleness)
        resolver = self._cluster_resolver = cluster_resolver or find_resolver()
        task = resolver.task()
        self._is_evaluator = task.type == "evaluator"
        if self._is_evaluator:  # It runs the same script, and must get as far as its own part.
            self._drive_with(SoloDriver(CPU))
            return
        if not task.is_chief:
            Server(resolver).serve_one_job()
            sys.exit(0)
        if task.cluster and num_ps not in (None, task.num_ps):
            raise ValueError(f"num_ps is {num_ps}, and the cluster has {task.num_ps}. Leave it out.")
        local = partial(Cast.on_this_machine, num_workers or len(accelerators()) or 2, num_ps or 1)
        cast = Cast.around(task, num_workers) if task.cluster else local()
        self._description = f"num_workers={cast.pipelines}, num_ps={len(cast.servers)}"
        on_worker = partial(StrategyOnWorker, self.loss_reduction)
        self._drive_with(Driver(self, cast, on_worker, variable_partitioner, max_staleness, shared_memory))
        self._stay_until_closed(self._leave)

    @contextmanager
    def scope(self) -> Iterator[Self]:
        """A block in which new variables belong to this strategy, and large sparse embeddings are made on servers."""
        with super().scope(), self._driver.home.building_tables():
            yield self

    def __repr__(self) -> str:
        return f"ParameterServerStrategy({getattr(self, '_description', '')})"

    def _leave(self, error: BaseException | None) -> None:
        has_bad_status = isinstance(leaving := sys.exception(), SystemExit) and bool(leaving.code)
        self._driver.leave(error, will_resume=self._will_resume or has_bad_status)

    def _check_is_open(self) -> None:
        if self._is_evaluator:
            raise RuntimeError("An evaluator takes no part in training. Give it another strategy, and the checkpoints.")
        super()._check_is_open()

    def _state_of(self, obj: Any) -> Any:
        return states.state_of(self._driver.home, obj)

    def _load_state(self, obj: Any, state: Any) -> None:
        states.load_state(self._driver.home, obj, state)
        self._placement.forget_blanks(obj)


def _check_options(resolver: Any, partitioner: Any, num_workers: Any, num_ps: Any, max_staleness: Any) -> None:
    if not isinstance(resolver, ClusterResolver | None):
        raise TypeError(f"cluster_resolver={resolver!r} is not one. Write shoal.SimpleClusterResolver(cluster).")
    if partitioner is not None and (not callable(partitioner) or isinstance(partitioner, type)):
        raise TypeError(f"variable_partitioner={partitioner!r} is not one. Write shoal.FixedShardsPartitioner(2).")
    for name, value, least in (
        ("num_workers", num_workers, 1),
        ("num_ps", num_ps, 1),
        ("max_staleness", max_staleness, 0),
    ):
        if value is not None and (type(value) is not int or value < least):
            raise ValueError(f"{name}={value!r} is not valid. Give a whole number, at least {least}.")
