"""Putting a synchronous strategy together from its parts."""

import secrets
from collections.abc import Callable, Iterable, Mapping

import torch

from shoal.cluster.discovery import find_resolver
from shoal.cluster.grid import Grid
from shoal.cluster.resolvers import ClusterResolver
from shoal.cluster.spec import Address
from shoal.cluster.task import Task
from shoal.collectives.communication import CommunicationImplementation, CommunicationOptions
from shoal.collectives.cross_device_ops import CrossDeviceOps, FastestAllReduce, NcclAllReduce
from shoal.collectives.engines import DeviceEngine
from shoal.collectives.group import Plan
from shoal.collectives.lanes import MeshWiring
from shoal.collectives.tasks import OneTask
from shoal.collectives.wiring import ClusterWiring, LocalWiring, Wiring, open_store
from shoal.runtime.devices import CPU, DeviceLike, accelerators, resolve_device, resolve_devices
from shoal.runtime.network.hosts import LOOPBACK
from shoal.runtime.shared_memory import has_anonymous_memory
from shoal.runtime.waiting import usable_cores
from shoal.strategies.base import Driver, Strategy
from shoal.strategies.client import Client
from shoal.strategies.job import Job
from shoal.strategies.protocol import Setup
from shoal.strategies.solo import SoloDriver
from shoal.values.enums import ReduceOp

is_helper_process = False


def in_lanes(whole: ClusterWiring, grid: Grid) -> Wiring:
    """The wiring for a mesh of this shape."""
    return MeshWiring(whole, grid) if grid.splits_models else whole


def local_driver(strategy: Strategy, devices: list[torch.device], cross_device_ops: CrossDeviceOps | None) -> Driver:
    """The driver for a replica on each of these devices."""
    if not isinstance(cross_device_ops, CrossDeviceOps | None):
        raise TypeError(
            f"cross_device_ops={cross_device_ops!r} is not a way to reduce. Pass an instance, such as "
            "shoal.NcclAllReduce() or shoal.HierarchicalCopyAllReduce(), or leave it out."
        )
    ops = cross_device_ops or FastestAllReduce()
    wiring = LocalWiring(devices, ops.carrier(devices), ops.plan(devices))
    if len(devices) == 1:
        return SoloDriver(devices[0])
    _check_is_not_a_helper()
    return Client(strategy, _local_setup(strategy, strategy.loss_reduction, wiring, Grid(len(devices))))


def join_cluster(
    strategy: Strategy,
    resolver: ClusterResolver | None,
    options: CommunicationOptions | None,
    devices: Iterable[DeviceLike] | None,
    loss_reduction: ReduceOp | str,
) -> None:
    """Initialises a strategy whose replicas are on every trainer of a cluster."""
    if not isinstance(resolver, ClusterResolver | None):
        raise TypeError(
            f"cluster_resolver={resolver!r} is not a resolver. Leave it out, or pass one such as "
            "shoal.SimpleClusterResolver(cluster, task_type, task_id). Devices go in devices=[...]."
        )
    if not isinstance(options, CommunicationOptions | None):
        raise TypeError(f"communication_options={options!r} is not valid. Pass a shoal.CommunicationOptions.")
    options, own = options or CommunicationOptions(), resolve_devices(devices)
    if (task := trainer(strategy, resolver)).num_workers > 1:
        join_job(strategy, task, None if devices is None else own, options, {"batch": -1}, loss_reduction)
    else:
        Strategy.__init__(strategy, own, loss_reduction)
        wants_nccl = options.implementation is CommunicationImplementation.NCCL
        strategy._drive_with(local_driver(strategy, own, NcclAllReduce(None) if wants_nccl else None))


def join_mesh(
    strategy: Strategy,
    devices: Iterable[DeviceLike] | None,
    cross_device_ops: CrossDeviceOps | None,
    sizes: Mapping[str, int],
    only_device: DeviceLike | None,
    loss_reduction: ReduceOp | str,
) -> None:
    """Initialises a strategy on a mesh, which spans the cluster if there is one."""
    task, least = trainer(strategy, None), Grid.parse(sizes, None)
    tasks, own = max(1, task.num_workers), None if devices is None else resolve_devices(devices)
    if own is None and (only_device is not None or not accelerators()):
        own = [resolve_device(only_device or CPU)] * max(1, least.size // tasks)
    if cross_device_ops is not None and (tasks > 1 or least.splits_models):
        raise ValueError("cross_device_ops applies to a mesh of 'batch' alone, on one machine. Leave it out.")
    if tasks > 1:
        join_job(strategy, task, own, CommunicationOptions(), sizes, loss_reduction)
        return
    grid = Grid.parse(sizes, len(own := own or accelerators()))
    if not grid.splits_models:
        Strategy.__init__(strategy, own, loss_reduction)
        strategy._drive_with(local_driver(strategy, own, cross_device_ops))
        return
    join_here(strategy, own, grid, "nccl" if FastestAllReduce().carrier(own) == "nccl" else None, loss_reduction)


def join_here(
    strategy: Strategy,
    own: list[torch.device],
    grid: Grid,
    engine: DeviceEngine | None,
    loss_reduction: ReduceOp | str,
    wire: Callable[[ClusterWiring, Grid], Wiring] = in_lanes,
) -> None:
    """Initialises a strategy on a mesh that has one client."""
    _check_is_not_a_helper()
    store = None if engine is None and has_anonymous_memory() else open_store(LOOPBACK)
    hosts = [list(range(len(own)))] if has_anonymous_memory() else [[rank] for rank in range(len(own))]
    address = None if store is None else Address(LOOPBACK, store.port)
    wiring = wire(ClusterWiring(secrets.token_hex(16), own, hosts, engine, Plan(), address, LOOPBACK), grid)
    setup = _local_setup(strategy, ReduceOp.parse(loss_reduction, "loss_reduction"), wiring, grid)
    setup.initialise(strategy, 0, OneTask())
    strategy._drive_with(Client(strategy, setup, keep=store))


def _local_setup(strategy: Strategy, loss_reduction: ReduceOp, wiring: Wiring, grid: Grid) -> Setup:
    cores = usable_cores() // grid.size
    return Setup(type(strategy), loss_reduction, wiring, range(grid.size), max(1, cores), not cores, grid)


def trainer(strategy: Strategy, resolver: ClusterResolver | None) -> Task:
    """This process's task. An evaluator, like a task with no cluster, works by itself."""
    strategy._cluster_resolver = resolver or find_resolver()
    task = strategy._cluster_resolver.task()
    if task.cluster and task.type in (None, "ps"):
        raise ValueError(
            f"This task is {task.name}, and {type(strategy).__name__} runs on the chief and the workers only. "
            "Give it one of those roles, or use ParameterServerStrategy."
        )
    return task


def join_job(
    strategy: Strategy,
    task: Task,
    devices: list[torch.device] | None,
    options: CommunicationOptions,
    sizes: Mapping[str, int],
    loss_reduction: ReduceOp | str,
    wire: Callable[[ClusterWiring, Grid], Wiring] = in_lanes,
) -> None:
    """Initialises a strategy on a mesh that has several clients."""
    _check_is_not_a_helper()
    loss_reduction = ReduceOp.parse(loss_reduction, "loss_reduction")
    job = Job(task, devices, options, strategy=type(strategy).__name__, loss=loss_reduction, mesh=dict(sizes))
    layout, ranks = job.layout, job.layout.replicas()[job.rank]
    try:
        grid = Grid.parse(sizes, len(job.wiring.devices))
        if any(len(own) % grid.model for own in layout.devices):
            raise ValueError(
                f"The mesh's 'model' is {grid.model}, and the tasks have {list(map(len, layout.devices))} devices. "
                "Layers are split within a task: give each a multiple of that many."
            )
    except ValueError:
        job.close(None)
        raise
    wiring = wire(job.wiring, grid)
    setup = Setup(type(strategy), loss_reduction, wiring, ranks, layout.threads, layout.is_crowded, grid)
    setup.initialise(strategy, ranks[0], job)
    strategy._stay_until_closed(job.close)
    strategy._drive_with(Client(strategy, setup))


def _check_is_not_a_helper() -> None:
    if is_helper_process:
        raise RuntimeError(
            "A replica imported a module that builds a strategy as it is imported. "
            "Build the strategy in the script, or in a function."
        )
