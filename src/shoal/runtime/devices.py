"""The devices that this machine has."""

from collections.abc import Iterable

import torch

from shoal.cluster.devices import DeviceName

DeviceLike = str | torch.device
CPU = torch.device("cpu")


def accelerators() -> list[torch.device]:
    """Every accelerator that this process can see."""
    kind = torch.accelerator.current_accelerator(check_available=True)
    if kind is None:
        return []
    return [torch.device(kind.type, index) for index in range(torch.accelerator.device_count())]


def resolve_device(device: DeviceLike) -> torch.device:
    """The device that a name means. A CPU's index only tells replicas apart, so any index is valid."""
    name = DeviceName.parse(device)
    if name.kind == "cpu":
        return CPU
    available = accelerators()
    for candidate in available:
        if name.kind in ("gpu", candidate.type) and name.number == candidate.index:
            return candidate
    found = ", ".join(map(str, available)) or "no accelerator"
    raise ValueError(
        f"The device {str(device)!r} does not exist: PyTorch finds {found} on this machine. "
        "Name a device that it has, or use CPU replicas such as ['cpu:0', 'cpu:1']."
    )


def resolve_devices(devices: Iterable[DeviceLike] | DeviceLike | None) -> list[torch.device]:
    """One device for each replica. With none given: every accelerator, or else the CPU."""
    if isinstance(devices, str | torch.device):
        devices = str(devices).split(",")
    if devices is not None and not isinstance(devices, Iterable):
        raise TypeError(f"devices={devices!r} is not a list of names. Write, for example, ['cpu:0', 'cpu:1'].")
    return [resolve_device(device) for device in devices or ()] or accelerators() or [CPU]


def make_current(device: torch.device) -> None:
    """Makes an accelerator the one that a bare `"cuda"` or the like means in this thread."""
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
