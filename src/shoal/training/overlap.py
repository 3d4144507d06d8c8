"""Sends gradients while the backward pass goes on, where a network or a GPU can work meanwhile.

The first replica remembers the order in which gradients came at this line before, and all send buckets in that
order. It is only a guess: a gradient that does not come in time counts as zero in its bucket, and whatever is in
`.grad` after the pass is reduced then, and added.
"""

import sys
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType

import torch
from torch.autograd.graph import get_gradient_edge
from torch.utils.hooks import RemovableHandle

from shoal import torch_internals
from shoal.collectives.group import LIBRARIES, Group, Pack, scale_into
from shoal.runtime import memory
from shoal.runtime.interrupts import shield

_orders: dict[tuple[str, int, int], tuple[list[int], bool]] = {}
"""For each line that calls `backward`: the order at its last pass, and whether the pass before had those weights."""


class Overlap:
    """One backward pass on one replica. Every replica makes one."""

    def __init__(
        self, group: Group, weights: list[torch.Tensor], scale: float, deferred: list[torch.Tensor | None]
    ) -> None:
        """`deferred` has what `no_sync` has left of each weight's gradient, which is weighted already."""
        self.totals: dict[int, torch.Tensor] = {}
        """By the positions of their weights. They are sums over all replicas once the pass has ended."""
        self.taken: set[int] = set()
        """Those to which this replica has contributed."""
        self._group, self._weights, self._scale = group, weights, scale
        self._deferred = deferred if any(local is not None for local in deferred) else None
        self._line = (*_calling_line(), len(weights))
        self._arrived: dict[int, None] = {}
        self._finishes: list[tuple[Callable[[], None], Pack]] = []
        order, is_steady = _orders.get(self._line, ([], False))
        note = array("I", order if is_steady and group.rank == 0 else ()).tobytes()
        with shield:  # Once they have met, the others count on every bucket, even from a step that is interrupted.
            order = array("I", group.meet(f"the start of backward() with {len(weights)} weights", note)[0]).tolist()
            self._unsent = list(_buckets(order, weights, group.bucket or 0))[::-1]
            group.before_meeting = self._finish

    @contextmanager
    def sending(self) -> Iterator[None]:
        """A block for the pass."""
        first_id = RemovableHandle.next_id
        nodes = [get_gradient_edge(weight).node for weight in self._weights]
        hooks = [node.register_hook(partial(self._on_gradient, position)) for position, node in enumerate(nodes)]
        RemovableHandle.next_id = first_id  # The count is one of the settings that helpers are sent.
        try:
            yield
            _orders[self._line] = list(self._arrived), self._arrived.keys() == set(_orders.get(self._line, [()])[0])
        finally:
            with shield:
                for hook in hooks:
                    hook.remove()
                self._finish()

    def _on_gradient(self, position: int, *_: object) -> None:
        gradient = self._weights[position].grad
        if gradient is not None and not gradient.is_sparse:
            self._arrived[position] = None
            with shield:
                while self._unsent and all(map(self._arrived.__contains__, reversed(self._unsent[-1]))):
                    self._send(self._unsent.pop())

    def _send(self, bucket: list[int]) -> None:
        with torch.no_grad():
            self.totals.update((position, self._take(position)) for position in bucket)
            pack = Pack([memory.flat(self.totals[position]) for position in bucket])
            self._finishes.append((self._group.start_sum(pack.joined, 1.0 if self._deferred else self._scale), pack))

    def _take(self, position: int) -> torch.Tensor:
        total = self._take_fresh(position)
        if self._deferred is not None:
            scale_into(total, total, self._scale)
            if (local := self._deferred[position]) is not None:
                total.add_(local)
                self.taken.add(position)
        return total

    def _take_fresh(self, position: int) -> torch.Tensor:
        weight = self._weights[position]
        if (gradient := weight.grad) is None or gradient.is_sparse:
            return dense_like(weight, None)
        weight.grad = None
        if self._scale:
            self.taken.add(position)
        gradient = dense_like(weight, gradient)
        # Autograd may still be going to read it through a view.
        return gradient.clone() if torch_internals.storage_users(gradient.untyped_storage()) > 1 else gradient

    def _finish(self) -> None:
        self._group.before_meeting = None
        while self._unsent:
            self._send(self._unsent.pop())
        finishes, self._finishes = self._finishes, []
        with torch.no_grad():
            for finish, pack in finishes:
                finish()
                pack.split()


def is_worth_it(group: Group, weights: list[torch.Tensor]) -> bool:
    """Whether there are buckets enough to pay for one more meeting."""
    return group.bucket is not None and sum(weight.nbytes for weight in weights) > 2 * group.bucket


def dense_like(weight: torch.Tensor, gradient: torch.Tensor | None) -> torch.Tensor:
    """The gradient with the weight's order in memory, which is alike on every replica."""
    if gradient is None:
        return torch.zeros_like(weight, dtype=getattr(weight, "grad_dtype", None))
    if gradient.is_sparse or gradient.stride() != weight.stride() or not memory.is_dense(gradient):
        return torch.empty_like(weight, dtype=gradient.dtype).copy_(gradient.to_dense())
    return gradient


def _buckets(order: list[int], weights: list[torch.Tensor], size: int) -> Iterator[list[int]]:
    """Runs of one dtype. A large gradient goes by itself, so that it need not be copied."""
    bucket: list[int] = []
    filled = 0
    for position in order:
        weight = weights[position]
        if bucket and (filled + weight.nbytes > size or _dtype(weight) != _dtype(weights[bucket[0]])):
            yield bucket
            bucket, filled = [], 0
        bucket.append(position)
        filled += weight.nbytes
    if bucket:
        yield bucket


def _dtype(weight: torch.Tensor) -> torch.dtype:
    return getattr(weight, "grad_dtype", None) or weight.dtype


def _calling_line() -> tuple[str, int]:
    frame: FrameType = sys._getframe()
    while frame.f_code.co_filename.startswith(LIBRARIES) and frame.f_back is not None:
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno
