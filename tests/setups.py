"""The combinations that this suite adds to those of `shoal.testing`, and the lists that its tests run on."""

import os

import pytest

import shoal
from shoal.testing import Combination, combinations
from shoal.testing import set_virtual_cpus_to_at_least as cpus


def without_shared_memory(*args, **kwargs):
    """As on a platform that lacks memfd_create."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(os, "memfd_create", raising=False)
        return shoal.MirroredStrategy(*args, **kwargs)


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

LOCAL = [
    *combinations(ONE_DEVICE, MIRRORED_3, CENTRAL_2),
    *combinations(DEFAULT, MIRRORED_2, GLOO_3, CENTRAL_3, marks=pytest.mark.slow),
]
"""On the CPUs of one client."""
