"""One replica."""

from typing import final

from shoal.runtime.devices import DeviceLike, resolve_device
from shoal.strategies.base import Strategy
from shoal.strategies.solo import SoloDriver
from shoal.values.enums import ReduceOp


@final
class OneDeviceStrategy(Strategy):
    """Runs steps on one device, in this process.

    Args:
        device: Such as `cpu`, `cuda:1` or `/GPU:1`.
        loss_reduction: It changes nothing with one replica, and is taken so that strategies can be swapped.
    """

    def __init__(self, device: DeviceLike, *, loss_reduction: ReduceOp | str = "mean") -> None:
        super().__init__([resolve_device(device)], loss_reduction)
        self._drive_with(SoloDriver(self.device))
