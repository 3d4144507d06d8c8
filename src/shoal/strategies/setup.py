"""Putting a synchronous strategy together from its parts."""

from collections.abc import Iterable

import torch

from shoal.cluster.discovery import find_resolver
from shoal.cluster.resolvers import ClusterResolver
from shoal.collectives.communication import CommunicationImplementation, CommunicationOptions
from shoal.collectives.cross_device_ops import CrossDeviceOps, FastestAllReduce, NcclAllReduce
from shoal.collectives.tasks import Team
from shoal.collectives.wiring import LocalWiring
from shoal.runtime.devices import DeviceLike, resolve_devices
from shoal.runtime.waiting import usable_cores
from shoal.strategies.base import Driver, Strategy
from shoal.strategies.client import Client
from shoal.strategies.job import Job
from shoal.strategies.protocol import Setup
from shoal.strategies.solo import SoloDriver
from shoal.values.enums import ReduceOp

is_helper_process = False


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
    cores = usable_cores() // len(devices)
    setup = Setup(type(strategy), strategy.loss_reduction, wiring, range(len(devices)), max(1, cores), not cores)
    return Client(strategy, setup)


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
    loss_reduction, options = ReduceOp.parse(loss_reduction, "loss_reduction"), options or CommunicationOptions()
    resolver, own = resolver or find_resolver(), resolve_devices(devices)
    task = resolver.task()
    if task.cluster and task.type in (None, "ps"):
        raise ValueError(
            f"This task is {task.name}, and {type(strategy).__name__} runs on the chief and the workers only. "
            "Give it one of those roles, or use ParameterServerStrategy."
        )
    strategy._cluster_resolver = resolver
    if task.num_workers <= 1:  # An evaluator also works by itself.
        Strategy.__init__(strategy, own, loss_reduction)
        wants_nccl = options.implementation is CommunicationImplementation.NCCL
        strategy._drive_with(local_driver(strategy, own, NcclAllReduce(None) if wants_nccl else None))
        return
    _check_is_not_a_helper()
    job = Job(task, None if devices is None else own, options, strategy=type(strategy).__name__, loss=loss_reduction)
    replicas, layout = job.layout.replicas()[job.rank], job.layout
    team = Team(len(job.wiring.devices), replicas, job)
    Strategy.__init__(strategy, job.wiring.devices, loss_reduction, replicas[0], team)
    strategy._stay_until_closed(job.close)
    setup = Setup(type(strategy), loss_reduction, job.wiring, replicas, layout.threads, layout.is_crowded)
    strategy._drive_with(Client(strategy, setup))


def _check_is_not_a_helper() -> None:
    if is_helper_process:
        raise RuntimeError(
            "A replica imported a module that builds a strategy as it is imported. "
            "Build the strategy in the script, or in a function."
        )
