"""Makes the buffers that a step wrote alike again: running statistics are averaged, and others follow the first."""

from collections.abc import Iterable
from typing import Any

import torch

from shoal import torch_internals
from shoal.runtime import memory
from shoal.runtime.mirror.graph import Graph
from shoal.runtime.mirror.tensor_nodes import TensorNode
from shoal.values.replica import ReplicaContext

Written = list[tuple[int, str, bool]]
"""For each buffer that changed: its module's position, its name, and whether it was replaced rather than written."""

_STATISTICS = ("running_mean", "running_var")
_CALL = "the end of the step, for buffers"


def find_written(modules: list[torch.nn.Module], graph: Graph) -> Written:
    """The buffers that differ from their snapshots on this replica."""
    written = []
    for position, module in enumerate(modules):
        if buffers := getattr(module, torch_internals.BUFFERS):
            seen = getattr(graph.find_id(id(buffers)), "seen", {})
            for name, buffer in buffers.items():
                if seen.get(name) is not buffer:
                    written.append((position, name, True))
                elif isinstance(node := graph.find_id(id(buffer)), TensorNode) and node.is_written():
                    written.append((position, name, node.has_moved() or not memory.is_ordinary(node.get())))
    return written


def synchronise(modules: list[torch.nn.Module], all_written: Iterable[Written], replica: ReplicaContext) -> None:
    """Every replica calls this, with what `find_written` gave on each."""
    is_replaced: dict[tuple[int, str], bool] = {}
    for written in all_written:
        for position, name, replaced in written:
            is_replaced[position, name] = replaced or is_replaced.get((position, name), False)
    first = next(rank for rank, count in enumerate(replica.counts) if count)
    averaged: dict[int, torch.Tensor] = {}
    copied: dict[int, torch.Tensor] = {}
    for (position, name), replaced in sorted(is_replaced.items()):
        buffers = getattr(modules[position], torch_internals.BUFFERS)
        is_statistic = name in _STATISTICS and isinstance(modules[position], torch_internals.NORMALIZATION_LAYER)
        if replaced:
            buffers[name] = _replacement(buffers.get(name), is_statistic, first, replica)
        else:
            (averaged if is_statistic else copied)[id(buffers[name])] = buffers[name]
    _in_one_piece(averaged.values(), lambda joined: replica.group.sum_into(_CALL, joined, joined, replica.share))
    _in_one_piece(copied.values(), lambda joined: replica.group.broadcast(_CALL, joined, first))


def _replacement(buffer: Any, is_statistic: bool, first: int, replica: ReplicaContext) -> Any:
    if is_statistic and buffer is not None:
        return replica.weighted_sum(_CALL, buffer.detach(), replica.share, 0.0)
    mine = buffer.detach().cpu().clone() if buffer is not None and replica.group.rank == first else None
    theirs = replica.group.exchange(_CALL, mine)[first]
    return None if theirs is None else theirs.clone().to(replica.device if buffer is None else buffer.device)


def _in_one_piece(buffers: Iterable[torch.Tensor], combine: Any) -> None:
    by_dtype: dict[torch.dtype, list[torch.Tensor]] = {}
    for buffer in buffers:
        by_dtype.setdefault(buffer.dtype, []).append(buffer.data)  # A graph that is still held may have saved it.
    for alike in by_dtype.values():
        joined = torch.cat([buffer.reshape(-1) for buffer in alike])
        combine(joined)
        for buffer, values in zip(alike, joined.split([buffer.numel() for buffer in alike]), strict=True):
            buffer.copy_(values.view_as(buffer))
