"""A replica on each device of one machine."""

from collections.abc import Iterable
from typing import final

from shoal.collectives.cross_device_ops import CrossDeviceOps
from shoal.runtime.devices import DeviceLike, resolve_devices
from shoal.strategies.base import Strategy
from shoal.strategies.setup import local_driver
from shoal.values.enums import ReduceOp


@final
class MirroredStrategy(Strategy):
    """Trains on several devices of this machine, each with its own copy of the model.

    Args:
        devices: One for each replica, such as `["cuda:0", "cuda:1"]` or `["cpu:0", "cpu:1"]`. By default every
            accelerator, or else one CPU replica.
        cross_device_ops: How tensors are added up. By default NCCL between distinct GPUs, else shared memory.
        loss_reduction: With `mean`, a step's loss is the mean over its examples, and replicas count by their shares
            of the batch. With `sum`, their gradients are added up, as in TensorFlow.
    """

    def __init__(
        self,
        devices: Iterable[DeviceLike] | None = None,
        cross_device_ops: CrossDeviceOps | None = None,
        *,
        loss_reduction: ReduceOp | str = "mean",
    ) -> None:
        resolved = resolve_devices(devices)
        super().__init__(resolved, loss_reduction)
        self._drive_with(local_driver(self, resolved, cross_device_ops))
