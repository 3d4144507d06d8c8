"""Replicas on the devices of several tasks, each of which runs the script."""

from collections.abc import Iterable
from typing import final

from shoal.cluster.resolvers import ClusterResolver
from shoal.collectives.communication import CommunicationOptions
from shoal.runtime.devices import DeviceLike
from shoal.strategies.base import Strategy
from shoal.strategies.setup import join_cluster
from shoal.values.enums import ReduceOp


@final
class MultiWorkerMirroredStrategy(Strategy):
    """Trains on every task of a cluster, with a copy of the model on each device.

    Building it waits for the other tasks, and gives this one the chief's random state. With no cluster, it is one
    worker. `close()`, or the end of the script, waits for the others too.

    Args:
        cluster_resolver: By default the cluster is read from the environment.
        communication_options: How tensors travel between hosts.
        devices: This task's. By default the tasks on a machine divide its accelerators, or else have one CPU
            replica each.
        loss_reduction: As for `MirroredStrategy`.
    """

    def __init__(
        self,
        cluster_resolver: ClusterResolver | None = None,
        communication_options: CommunicationOptions | None = None,
        *,
        devices: Iterable[DeviceLike] | None = None,
        loss_reduction: ReduceOp | str = "mean",
    ) -> None:
        join_cluster(self, cluster_resolver, communication_options, devices, loss_reduction)
