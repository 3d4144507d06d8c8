"""A replica on each device of one machine, and one stored copy of the weights."""

from collections.abc import Iterable
from typing import final

from shoal.collectives.cross_device_ops import SharedMemoryAllReduce
from shoal.runtime.devices import CPU, DeviceLike, resolve_device, resolve_devices
from shoal.runtime.shared_memory import has_anonymous_memory
from shoal.strategies.base import Strategy
from shoal.strategies.setup import local_driver
from shoal.values.enums import ReduceOp


@final
class CentralStorageStrategy(Strategy):
    """Trains on several devices of this machine, which read weights and variables that are stored once.

    Args:
        compute_devices: As `devices` for `MirroredStrategy`.
        parameter_device: Where they are stored: the CPU if there are several replicas, or else the one's device.
        loss_reduction: As for `MirroredStrategy`.
    """

    _stores_variables_once = True

    def __init__(
        self,
        compute_devices: Iterable[DeviceLike] | None = None,
        parameter_device: DeviceLike | None = None,
        *,
        loss_reduction: ReduceOp | str = "mean",
    ) -> None:
        devices = resolve_devices(compute_devices)
        store = devices[0] if len(devices) == 1 else CPU
        if parameter_device is not None and resolve_device(parameter_device) != store:
            raise ValueError(
                f"parameter_device={str(parameter_device)!r} cannot be used. Several replicas share the CPU's memory, "
                f"and a lone one uses its own device: write '{store}', or leave it out."
            )
        if len(devices) > 1 and not has_anonymous_memory():
            raise ValueError(
                "CentralStorageStrategy needs memfd_create, which this platform lacks. Use MirroredStrategy."
            )
        super().__init__(devices, loss_reduction)
        self._drive_with(local_driver(self, devices, SharedMemoryAllReduce() if len(devices) > 1 else None))
