"""Collectives on `torch.distributed`'s engines: Gloo, and NCCL between distinct GPUs.

The group is private, so it neither needs nor disturbs `init_process_group`. Notes go over the star instead,
where a wait can notice a lost replica. The engine is entered only after every replica has agreed to.
"""

import datetime
import os
import tempfile
import time
from collections.abc import Sequence
from typing import Any, Literal, final

import torch
import torch.distributed as dist

from shoal import torch_internals
from shoal.collectives.group import Group, Plan, Route, scale_into
from shoal.collectives.star import Star
from shoal.runtime.waiting import TICK

Engine = Literal["gloo", "nccl"]

_FOREVER = datetime.timedelta(days=365)  # A slow replica is waited for. A lost one is noticed by the client.
_POLL = 50e-6


@final
class TorchDistributedGroup(Group):
    """With Gloo, tensors on accelerators pass through the host."""

    def __init__(self, star: Star, devices: Sequence[torch.device], plan: Plan, engine: Engine) -> None:
        super().__init__(star.rank, devices, plan)
        self._star = star
        self._is_gloo = engine == "gloo"
        self._engine_device = torch.device("cpu") if self._is_gloo else self.device
        star.swap(b"")  # No folder is made until every process has started.
        self._folder = tempfile.TemporaryDirectory(prefix="shoal") if self.rank == 0 else None
        path = star.swap(os.fsencode(self._folder.name) if self._folder else b"")[0]
        store = dist.FileStore(os.path.join(os.fsdecode(path), "store"), -1)
        self._engine = torch_internals.process_group(engine, store, self.rank, self.size, _FOREVER)
        self._await(self._engine.allreduce([torch.zeros(1, device=self._engine_device)]))
        star.swap(b"")
        if self._is_gloo and self._folder:  # Gloo has connected every pair by now, while NCCL does so lazily.
            self._folder.cleanup()

    def close(self) -> None:
        if self._folder:
            self._folder.cleanup()

    def _swap(self, note: bytes) -> list[bytes]:
        return self._star.swap(note)

    def _sum(self, call: str, source: torch.Tensor, target: torch.Tensor, scale: float) -> None:
        scale_into(source, target, scale)
        staged = target.to(self._engine_device)
        if staged.dtype is torch.int16:  # The one dtype that neither engine adds.
            staged = staged.int()
        self.meet(call)
        self._await(self._engine.allreduce([torch.view_as_real(staged) if staged.is_complex() else staged]))
        if staged is not target:
            target.copy_(staged)

    def _spread(self, call: str, parts: Sequence[torch.Tensor]) -> None:
        staged = [part.to(self._engine_device) for part in parts]
        self.meet(call)
        for rank, (part, copy) in enumerate(zip(parts, staged, strict=True)):
            if part.numel():
                self._await(self._engine.broadcast(copy.view(torch.uint8), rank))
                if copy is not part:
                    part.copy_(copy)

    def _add_along(self, call: str, vector: torch.Tensor, routes: Sequence[Route]) -> None:
        staged = vector.to(self._engine_device)
        received = torch.empty_like(staged)
        self.meet(call)
        for sender, receiver in routes if vector.numel() else ():
            if sender == self.rank:
                self._engine.send([staged.view(torch.uint8)], receiver, 0).wait()
            elif receiver == self.rank:
                self._engine.recv([received.view(torch.uint8)], sender, 0).wait()
                vector.add_(received.to(vector.device))

    def _await(self, work: Any) -> None:
        next_tick = time.monotonic() + TICK
        while self._is_gloo and not work.is_completed():  # NCCL only queues the work behind the device's stream.
            time.sleep(_POLL)
            if time.monotonic() > next_tick:
                self._star.patience.on_tick()
                next_tick += TICK
        work.wait()
