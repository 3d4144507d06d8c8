"""A process for each core of a TPU slice."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, islice
from typing import Any, final

import torch

from shoal.cluster.grid import Grid
from shoal.cluster.resolvers import SimpleClusterResolver
from shoal.collectives.communication import CommunicationOptions
from shoal.collectives.group import Group, Plan
from shoal.collectives.wiring import ClusterWiring, Wiring
from shoal.runtime import tpu
from shoal.runtime.pipes import SocketPipe
from shoal.runtime.waiting import Patience
from shoal.strategies import setup
from shoal.strategies.base import Strategy
from shoal.strategies.mesh import MeshedStrategy
from shoal.strategies.solo import SoloDriver
from shoal.values.calls import Arguments, detached
from shoal.values.enums import ReduceOp
from shoal.values.per_replica import Counts


@final
class TPUStrategy(MeshedStrategy):
    """Trains on a TPU slice through TorchTPU. The script runs once on each host. It has never run on a real TPU.

    Build it before anything else uses the TPU, as `torch.manual_seed` does. A process can build only one.

    Args:
        cores: On a single host: how many to use, or a list of their numbers. By default all.
        mesh: As for `MeshStrategy`. By default every core is a replica.
        loss_reduction: As for `MirroredStrategy`.
    """

    def __init__(
        self,
        cores: int | Sequence[int] | None = None,
        *,
        mesh: Mapping[str, int] | None = None,
        loss_reduction: ReduceOp | str = "mean",
    ) -> None:
        if not isinstance(mesh, Mapping | None):
            raise TypeError(f"mesh={mesh!r} is not valid. Write, for example, {{'batch': 2, 'shard': 2}}.")
        loss_reduction, sizes = ReduceOp.parse(loss_reduction, "loss_reduction"), mesh or {"batch": -1}
        tpu_slice = tpu.Slice.find(cores)
        grid, own = Grid.parse(sizes, tpu_slice.size), [tpu.device()] * len(tpu_slice.cores)
        task = setup.trainer(self, _resolver(tpu_slice))
        if task.num_workers > len(tpu_slice.hosts):
            raise ValueError(
                f"The script was started as {task.num_workers} tasks, and TPU_WORKER_HOSTNAMES names no other host. "
                "Start it once on each host, without a launcher: TPUStrategy starts a process for each core."
            )
        tpu_slice.prepare()
        if grid.size == 1:
            with tpu_slice.joining(0):
                torch.accelerator.set_device_index(0)
            Strategy.__init__(self, own, loss_reduction)
            self._drive_with(SoloDriver(own[0]))
            return
        wire = partial(_wire, tpu_slice)
        if len(tpu_slice.hosts) > 1:
            setup.join_job(self, task, own, CommunicationOptions(), sizes, loss_reduction, wire)
        else:
            setup.join_here(self, own, grid, "tpu_dist", loss_reduction, wire)
        try:  # The script's first tensor on the TPU would wait for the helpers, and they for its first step.
            self._run(lambda: None, (), None)
        except BaseException as error:
            self._close(error)
            raise

    def run_steps(self, fn: Callable[[Any], Any], batches: Iterator[Any], steps: int) -> list[Any]:
        """What `run(fn, args=(batch,))` returns for each of the next `steps` batches, or for as many as are left.

        The steps share one call. A batch that is split differently, as a short one is, starts another.
        """
        if not isinstance(batches, Iterator):
            raise TypeError(f"run_steps needs an iterator, and got a {type(batches).__name__}. Pass iter(dataset).")
        if type(steps) is not int or steps < 1:
            raise ValueError(f"steps={steps!r} is not valid. Give a whole number from 1.")

        def counts(batch: Any) -> Counts:
            return Arguments([("batch", batch)], self._team).counts(self.loss_reduction)

        calls = [tuple(alike) for _, alike in groupby(islice(batches, steps), counts)]
        return [result for alike in calls for result in self.run(_call_each, args=(fn, alike))]


def _call_each(fn: Callable[[Any], Any], batches: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(detached(fn(batch), copy=True) for batch in batches)


def _resolver(tpu_slice: tpu.Slice) -> SimpleClusterResolver | None:
    """TorchTPU numbers the processes in the platform's order of hosts, so the tasks must have that order."""
    if len(tpu_slice.hosts) == 1:
        return None
    return SimpleClusterResolver({"worker": list(map(str, tpu_slice.hosts))}, "worker", tpu_slice.host)


def _wire(tpu_slice: tpu.Slice, whole: ClusterWiring, grid: Grid) -> Wiring:
    # Buckets that overlap the backward pass change over the first steps, and each new size would be compiled.
    return _SliceWiring(tpu_slice, setup.in_lanes(replace(whole, engine="tpu_dist", plan=Plan()), grid))


@final
@dataclass(frozen=True)
class _SliceWiring:
    """A process's first group starts its runtime."""

    tpu_slice: tpu.Slice
    inner: Wiring

    @property
    def devices(self) -> Sequence[torch.device]:
        return self.inner.devices

    def connect(self, rank: int, links: Sequence[SocketPipe], patience: Patience) -> Group:
        with self.tpu_slice.joining(rank):
            return self.inner.connect(rank, links, patience)
