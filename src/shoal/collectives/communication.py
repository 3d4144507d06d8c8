"""How the tasks of a cluster add up their tensors."""

import math
from dataclasses import dataclass
from enum import auto
from typing import final

from shoal.choices import Choice


class CommunicationImplementation(Choice):
    """What carries tensors between hosts. `RING` is Gloo, and `AUTO` is NCCL if each replica has its own GPU."""

    AUTO = auto()
    RING = auto()
    NCCL = auto()


@final
@dataclass(frozen=True, init=False)
class CommunicationOptions:
    """Options for `MultiWorkerMirroredStrategy`.

    Args:
        bytes_per_pack: Gradients travel in buckets of about this size, while the backward pass goes on. 0 leaves
            the size to Shoal.
        timeout_seconds: A replica that keeps the others waiting for longer counts as lost. By default a slow one
            is waited for, and only a dead, frozen or cut-off one is lost.
        implementation: `auto`, `ring` or `nccl`.
    """

    bytes_per_pack: int
    timeout_seconds: float | None
    implementation: CommunicationImplementation

    def __init__(
        self,
        bytes_per_pack: int = 0,
        timeout_seconds: float | None = None,
        implementation: CommunicationImplementation | str = "auto",
    ) -> None:
        if not (isinstance(bytes_per_pack, int | float) and 0 <= bytes_per_pack < math.inf):
            raise ValueError(f"bytes_per_pack={bytes_per_pack!r} is not a size. Give bytes, or 0 for the default.")
        if not (timeout_seconds is None or (isinstance(timeout_seconds, int | float) and timeout_seconds >= 0)):
            raise ValueError(f"timeout_seconds={timeout_seconds!r} is not valid. Give seconds, or None for no limit.")
        vars(self).update(
            bytes_per_pack=int(bytes_per_pack),
            timeout_seconds=timeout_seconds or None,
            implementation=CommunicationImplementation.parse(implementation, "implementation"),
        )
