"""TorchTPU's process set-up.

A process drives one core, and calls it `tpu:0`. Its runtime starts at the first use of that device, reads the
process's place from the environment, and waits for every other process of the slice. It cannot be started again.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, final

import torch

from shoal.cluster import environment
from shoal.cluster.spec import Address
from shoal.errors import UnavailableError

_TORCH: Any = torch  # TorchTPU adds `torch.tpu` as PyTorch is imported, if it finds a TPU.
_ADDRESSES, _TOPOLOGY = "TORCH_TPU_SLICEBUILDER_ADDRESSES", "TORCH_TPU_TOPOLOGY"
_USUAL_PORT = 29500


def device() -> torch.device:
    """What every process calls its own core."""
    return torch.device("tpu", 0)


def missing() -> str | None:
    """What this machine lacks, if anything. Asking does not start the runtime."""
    if hasattr(torch, "tpu") and torch.accelerator.device_count():
        return None
    if find_spec("torch_tpu") is None:
        return "TorchTPU, which is not installed: pip install 'torch-tpu>=0.3'"
    if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        return "TorchTPU, which TORCH_DEVICE_BACKEND_AUTOLOAD keeps PyTorch from loading: unset that variable"
    return "a TPU, and TorchTPU finds none on this machine: use a TPU host, and let a container see /dev/vfio"


@final
@dataclass(frozen=True)
class Slice:
    """The cores that work together, as one of their hosts sees them."""

    hosts: Sequence[Address]
    """Where each host's client meets the others."""
    host: int
    cores: Sequence[int]
    """Those in use on each host."""

    @staticmethod
    def find(cores: int | Sequence[int] | None) -> "Slice":
        """The slice that the platform describes, or else this host alone."""
        if lacking := missing():
            raise RuntimeError(f"TPUStrategy needs {lacking}.")
        _check_has_not_started()
        names = [name.strip() for name in environment.text("TPU_WORKER_HOSTNAMES").split(",") if name.strip()]
        port = environment.master_address("localhost", _USUAL_PORT).port
        if len(names) < 2:
            return Slice([Address("localhost", port)], 0, _choose(cores))
        if cores is not None:
            raise ValueError(f"cores={cores!r} applies to one host, and this slice has {len(names)}. Leave it out.")
        if not environment.text(_TOPOLOGY):  # TorchTPU would take this host's for that of the whole slice.
            raise ValueError(f"This slice has {len(names)} hosts. Set {_TOPOLOGY} to its shape, such as 2,2,4.")
        host = environment.number("TPU_WORKER_ID")
        return Slice([Address(name, port) for name in names], host, _choose(None))

    @property
    def size(self) -> int:
        return len(self.hosts) * len(self.cores)

    def prepare(self) -> None:
        """Sets the variables that are alike for this host's processes, for the helpers to inherit."""
        # With it, processes meet in a file that is named after their parent. A client is its helpers' parent.
        os.environ.pop("TORCH_TPU_DEVICES_PER_HOST", None)
        with _variables(NODE_RANK=self.host):  # Finding it out would start the runtime in one more process.
            _TORCH.tpu.distributed.set_tpu_launch_env(nnodes=len(self.hosts), nproc_per_node=len(self.cores))
        if (listed := len(os.environ[_ADDRESSES].split(","))) != self.size:
            raise ValueError(f"{_ADDRESSES} lists {listed} addresses for {self.size} cores. Unset it.")

    @contextmanager
    def joining(self, rank: int) -> Iterator[None]:
        """The block in which a process must start its runtime.

        The variables do not outlast it: helpers follow their client's environment, and resolvers would take it for
        torchrun's.
        """
        _check_has_not_started()
        with _variables(
            RANK=rank,
            WORLD_SIZE=self.size,
            LOCAL_RANK=self.cores[rank % len(self.cores)],  # This is what picks the core.
            MASTER_ADDR=self.hosts[0].host,
            MASTER_PORT=self.hosts[0].port,
        ):
            yield


def _check_has_not_started() -> None:
    if _TORCH.tpu.is_initialized():
        raise UnavailableError(
            "TorchTPU's runtime has already started in this process, and only a new process can join other cores. "
            "Build one TPUStrategy, before torch.manual_seed, backward() and any tensor on the TPU."
        )


def _choose(cores: int | Sequence[int] | None) -> list[int]:
    present = range(torch.accelerator.device_count())
    chosen = present if cores is None else range(cores) if isinstance(cores, int) else cores
    if not (
        isinstance(chosen, Sequence)
        and 0 < len(chosen) <= len(present)
        and all(type(core) is int and core in present for core in chosen)
        and len(set(chosen)) == len(chosen)
    ):
        raise ValueError(
            f"cores={cores!r} is not valid: this host has {len(present)}. "
            f"Give how many to use, or a list of different numbers from 0 to {present[-1]}."
        )
    try:
        _TORCH.tpu.get_device_properties().topology(len(chosen))
    except RuntimeError as error:
        raise ValueError(
            f"{len(chosen)} cores of this TPU do not form a slice: {error}. Use one, or all {len(present)}."
        ) from error
    return list(chosen)


@contextmanager
def _variables(**values: object) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update({name: str(value) for name, value in values.items()})
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)
