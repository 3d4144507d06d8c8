"""Stands in for TorchTPU 0.3, and fails where that would fail or hang. Its tensors are on the CPU.

It imitates how the runtime starts and how groups are formed. It says nothing of kernels, compilation or speed.
"""

import os
from types import SimpleNamespace

import torch
import torch.distributed as dist

REQUIRED = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
    *("TORCH_TPU_SLICEBUILDER_ADDRESSES", "TORCH_TPU_TOPOLOGY"),
)
CORES = int(os.environ["STAND_IN_CORES"])

started_with = None
"""The variables, which the runtime reads once."""
group_sizes = []
calls = []


def load():
    """PyTorch calls it as it is imported."""
    if not CORES:
        return
    torch.tpu = SimpleNamespace(
        is_initialized=lambda: started_with is not None,
        get_device_properties=lambda: SimpleNamespace(topology=topology),
        distributed=SimpleNamespace(set_tpu_launch_env=set_tpu_launch_env),
    )
    torch.accelerator.device_count = lambda: CORES if started_with is None else 1
    torch.accelerator.set_device_index = set_device_index
    dist.Backend.register_backend("tpu_dist", Group, devices=["cpu"])


def topology(cores):
    if cores not in (1, 2, 4):
        raise RuntimeError(f"no topology for {cores} devices")
    return cores, 1, 1


def set_tpu_launch_env(*, nnodes, nproc_per_node):
    assert started_with is None
    hosts = os.environ.get("TPU_WORKER_HOSTNAMES", "localhost").split(",")
    assert len(hosts) == nnodes
    assert nnodes == 1 or "NODE_RANK" in os.environ
    addresses = [f"{host}:{8070 + core}" for host in hosts for core in range(nproc_per_node)]
    os.environ.setdefault("TORCH_TPU_SLICEBUILDER_ADDRESSES", ",".join(addresses))
    os.environ.setdefault("TORCH_TPU_TOPOLOGY", ",".join(map(str, topology(nproc_per_node))))


def start():
    """Without WORLD_SIZE, the process is alone for good."""
    global started_with
    if started_with is None:
        started_with = {name: os.environ[name] for name in REQUIRED} if "WORLD_SIZE" in os.environ else {}


def set_device_index(index):
    assert index == 0, "A process has one device."
    start()


class Group:
    """It has no `send` or `recv`."""

    def __init__(self, store, rank, size, timeout):
        start()
        own, world = int(started_with["RANK"]), int(started_with["WORLD_SIZE"])
        assert len(started_with["TORCH_TPU_SLICEBUILDER_ADDRESSES"].split(",")) == world
        assert "TORCH_TPU_DEVICES_PER_HOST" not in os.environ, "Only processes with one parent would meet."
        assert group_sizes or (rank, size) == (own, world), "The first group is the whole slice."
        # Every process makes its n-th group at once, on one store, and those groups divide the slice evenly.
        root = store.underlying_store
        root.set(f"group {len(group_sizes)} {own}", f"{rank} {size}")
        places = sorted(root.get(f"group {len(group_sizes)} {other}").decode() for other in range(world))
        assert places == sorted(f"{other % size} {size}" for other in range(world))
        group_sizes.append(size)
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        self._gloo = dist.ProcessGroupGloo(store, rank, size, options)

    def allreduce(self, tensors):
        (tensor,) = tensors
        return self._now("allreduce", tensor)

    def broadcast(self, tensor, root):
        return self._now("broadcast", tensor, root)

    def _allgather_base(self, target, source):
        return self._now("_allgather_base", target, source.clone())

    def _reduce_scatter_base(self, target, source):
        return self._now("_reduce_scatter_base", target, source)

    def abort(self):
        pass

    def _now(self, name, tensor, *rest):
        """A TPU runs collectives and other operations in the order in which they were given."""
        calls.append((name, tensor.numel()))
        work = getattr(self._gloo, name)(tensor, *rest)
        work.wait()
        return work
