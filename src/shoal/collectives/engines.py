"""`torch.distributed`'s engines: Gloo, NCCL between distinct GPUs, and TorchTPU's between TPU cores.

An engine is private, so it neither needs nor disturbs `init_process_group`. It is entered only after every replica
has agreed to, in a meeting.
"""

import ctypes
import datetime
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, final

import torch
import torch.distributed as dist

from shoal import torch_internals
from shoal.errors import UnavailableError
from shoal.runtime.network.hosts import interface_of
from shoal.runtime.waiting import TICK, Patience

DeviceEngine = Literal["nccl", "tpu_dist"]

FOREVER = datetime.timedelta(days=365)  # A slow replica is waited for. A lost one is noticed by its client.

_A_TICK = datetime.timedelta(seconds=TICK)


@final
class Engine:
    """One replica's end. Tensors are contiguous vectors on `device`."""

    def __init__(
        self,
        kind: Literal["gloo"] | DeviceEngine,
        store: dist.Store,
        place: tuple[int, int],
        device: torch.device,
        ip: str,
        patience: Patience,
    ) -> None:
        """`place` is this replica's rank and the number of replicas. It listens on `ip` alone."""
        self.rank, size = place
        self.is_gloo, self._patience = kind == "gloo", patience
        self.device = torch.device("cpu") if self.is_gloo else device
        self._is_abandoned = False
        if kind == "nccl":
            os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")  # It would end the process.
            if (interface := interface_of(ip)) is not None:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")

        def connect() -> Any:
            group = torch_internals.process_group(kind, store, self.rank, size, ip, FOREVER)
            group.allreduce([torch.zeros(1, device=self.device)]).wait()  # NCCL connects only now.
            return group

        try:
            self._group = patience.during(connect)
        except UnavailableError:
            raise
        except RuntimeError as error:
            raise self._patience.explain(error) from error

    def start_sum(self, vector: torch.Tensor) -> Callable[[], None]:
        """Begins to add up the replicas' vectors in place, and returns what waits for that."""
        if vector.dtype is not torch.int16:  # The one dtype that neither engine adds.
            work = self._group.allreduce([torch.view_as_real(vector) if vector.is_complex() else vector])
            return partial(self._await, work)
        self.start_sum(wider := vector.int())()
        vector.copy_(wider)
        return lambda: None

    def spread(self, parts: Sequence[torch.Tensor]) -> None:
        """Fills `parts[rank]` on every replica with the values that it has on replica `rank`."""
        works = [self._group.broadcast(part.view(torch.uint8), rank) for rank, part in enumerate(parts) if part.numel()]
        for work in works:
            self._await(work)

    def sum_scatter(self, source: torch.Tensor, target: torch.Tensor) -> None:
        self._await(torch_internals.reduce_scatter(self._group, target, source))

    def gather_into(self, source: torch.Tensor, target: torch.Tensor) -> None:
        self._await(torch_internals.all_gather(self._group, target.view(torch.uint8), source.view(torch.uint8)))

    def send(self, vector: torch.Tensor, receiver: int) -> None:
        self._group.send([vector.view(torch.uint8)], receiver, 0).wait()

    def receive(self, vector: torch.Tensor, sender: int) -> None:
        self._group.recv([vector.view(torch.uint8)], sender, 0).wait()

    def abandon(self) -> None:
        """Gives up on a replica that is lost. Any thread may call this."""
        if not self._is_abandoned:
            self._is_abandoned = True
            if self.is_gloo:  # Its destructor would wait for work that never ends.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._group))
            else:  # Whatever waits for the device would wait for good.
                self._group.abort()

    def close(self) -> None:
        if not self.is_gloo:
            self.abandon()

    def _await(self, work: Any) -> None:
        def has_ended() -> bool:
            try:
                return bool(work.wait(_A_TICK))
            except RuntimeError:
                return bool(work.is_completed())

        if self.is_gloo:  # NCCL only queues the work behind the device's stream.
            self._patience.block(has_ended)
        try:
            work.wait()
        except RuntimeError as error:
            raise self._patience.explain(error) from error
