"""The combinations that this suite adds to those of `shoal.testing`, and the lists that its tests run on."""

import os
from functools import partial

import pytest

import shoal
from shoal.runtime.network import hosts
from shoal.testing import Combination, combinations
from shoal.testing import set_virtual_cpus_to_at_least as cpus


def without_shared_memory(*args, **kwargs):
    """As on a platform that lacks memfd_create."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(os, "memfd_create", raising=False)
        return shoal.MirroredStrategy(*args, **kwargs)


def on_a_host_of_its_own(devices):
    """The buckets are so small that even the tests' models have several, which overlap the backward pass."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hosts, "host_identity", lambda: os.environ["TF_CONFIG"])
        return shoal.MultiWorkerMirroredStrategy(None, shoal.CommunicationOptions(bytes_per_pack=300), devices=devices)


DEFAULT, ONE_DEVICE, MIRRORED_1, MIRRORED_2, CENTRAL_2 = combinations(
    "default_strategy",
    "one_device_strategy",
    "mirrored_strategy_with_one_cpu",
    "mirrored_strategy_with_two_cpus",
    "central_storage_strategy_with_two_cpus",
)
MIRRORED_3 = Combination("mirrored_3", lambda: shoal.MirroredStrategy(cpus(3)))
SUMMING_2 = Combination("summing_2", lambda: shoal.MirroredStrategy(cpus(2), loss_reduction="sum"))
CENTRAL_3 = Combination("central_3", lambda: shoal.CentralStorageStrategy(cpus(3)))
GLOO_3 = Combination("gloo_3", lambda: without_shared_memory(cpus(3)))
GLOO_TO_ONE_2 = Combination(
    "gloo_to_one_2", lambda: without_shared_memory(cpus(2), shoal.ReductionToOneDevice(num_packs=0))
)
HIERARCHICAL_5 = Combination(
    "hierarchical_5", lambda: shoal.MirroredStrategy(cpus(5), shoal.HierarchicalCopyAllReduce(num_packs=2))
)

TWO_HOSTS_2X1 = Combination("two_hosts_2x1", lambda: on_a_host_of_its_own(cpus(1)), cluster={"worker": 2})
TWO_HOSTS_2X2 = Combination("two_hosts_2x2", lambda: on_a_host_of_its_own(cpus(2)), cluster={"worker": 2})
on_one_gpu = partial(Combination, required_gpus=1)


def mesh(device="cpu", **sizes):
    name = "_".join(["mesh", *(f"{name}{size}" for name, size in sizes.items()), device])
    return Combination(name, lambda: shoal.MeshStrategy(mesh=sizes, device=device), required_gpus=int(device == "gpu"))


def slow(*choices):
    return combinations(*choices, marks=pytest.mark.slow)


LOCAL = [ONE_DEVICE, MIRRORED_3, CENTRAL_2, *slow(DEFAULT, MIRRORED_2, GLOO_3, CENTRAL_3)]
"""On the CPUs of one client."""

CLUSTERS = [
    TWO_HOSTS_2X2,
    *slow(
        TWO_HOSTS_2X1, "multi_worker_mirrored_2x1_cpu", "multi_worker_mirrored_2x2_cpu", "multi_worker_mirrored_4x1_cpu"
    ),
]

GPUS = slow(
    "one_device_strategy_gpu",
    "mirrored_strategy_with_gpu_and_cpu",
    "central_storage_strategy_with_gpu_and_cpu",
    "multi_worker_mirrored_2x1_gpu",
    on_one_gpu("mirrored_cpu_and_gpu", lambda: shoal.MirroredStrategy(["cpu:0", "gpu:0"])),
    on_one_gpu("mirrored_sharing_a_gpu", lambda: shoal.MirroredStrategy(["gpu:0", "gpu:0"])),
    on_one_gpu("central_sharing_a_gpu", lambda: shoal.CentralStorageStrategy(["gpu:0", "gpu:0"])),
    on_one_gpu("two_hosts_sharing_a_gpu", lambda: on_a_host_of_its_own(["gpu:0"]), cluster={"worker": 2}),
    "mirrored_strategy_with_two_gpus",
    "multi_worker_mirrored_2x1_gpu_noshare",
)

BATCH, SHARD, MODEL, SHARD_AND_MODEL = combinations("mesh_strategies")
BATCH_AND_SHARD = mesh(batch=2, shard=2)
MESHES_ON_A_GPU = slow(mesh("gpu", shard=2), mesh("gpu", shard=2, model=2))
MESHES = [SHARD, *slow(BATCH, MODEL, SHARD_AND_MODEL, BATCH_AND_SHARD), *MESHES_ON_A_GPU]

CONTRACT = [*LOCAL, *CLUSTERS, *MESHES, *GPUS]
"""Every synchronous strategy joins this list, and so passes the contract suite."""
