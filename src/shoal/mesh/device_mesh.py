"""PyTorch's `DeviceMesh` for a grid, on process groups that go through the running step's own groups.

So FSDP2 and tensor parallelism get the same checks as any collective, and `init_process_group` is left to the user.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial

import torch
from torch.distributed.device_mesh import DeviceMesh

from shoal import torch_internals
from shoal.cluster.grid import Grid
from shoal.collectives.group import Group
from shoal.collectives.process_group import NAME, ProcessGroup
from shoal.values import scope


@cache
def device_mesh(grid: Grid, rank: int, device_type: str) -> DeviceMesh:
    """A grid that splits no models has the one dimension `batch`."""
    names = Grid._fields if grid.splits_models else Grid._fields[:1]
    with distributed(grid, rank):
        groups: list[torch.distributed.ProcessGroup] = [_process_group(grid, rank, name) for name in names]
        ranks = torch.arange(grid.size, device="cpu").view(grid[: len(names)])
        return DeviceMesh.from_group(groups, device_type, ranks, mesh_dim_names=names)


def is_ours(mesh: DeviceMesh) -> bool:
    """Whether `device_mesh` made it, or the mesh that it is a slice of."""
    return all(name.startswith(f"{NAME} ") for name in torch_internals.group_names(mesh))


@contextmanager
def distributed(grid: Grid, rank: int) -> Iterator[None]:
    """A block in which PyTorch knows this position's groups. Other libraries still see no `torch.distributed`."""
    for name in Grid._fields:
        torch_internals.register_group(_process_group(grid, rank, name), NAME, grid.lane(rank, (name,)))
    with torch_internals.hidden_default_group(_process_group(grid, rank, None), NAME):
        yield


@cache
def _process_group(grid: Grid, rank: int, dimension: str | None) -> ProcessGroup:
    members = grid.lane(rank, (dimension,) if dimension else Grid._fields)
    name = f"{NAME} {tuple(grid)} {rank} {dimension}"
    return ProcessGroup(members.index(rank), len(members), partial(_running_group, dimension), name)


def _running_group(dimension: str | None) -> Group:
    if (replica := scope.current_replica()) is None:
        raise RuntimeError(
            "This needs every position of the mesh, which work together only inside strategy.run. "
            "Move it into a step, or get whole tensors with strategy.state_dict."
        )
    return replica.group.along(dimension) if dimension else replica.group.world
